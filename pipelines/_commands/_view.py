"""The `view` command. It does not import Beam."""

import contextlib
import multiprocessing
import os
import secrets
import socket
import sys
import threading
import time
import webbrowser
import zlib
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis.viewer import _page
from beam_envlog._analysis.viewer._catalogue import Catalogue
from beam_envlog._analysis.viewer._ticks import Ticks
from beam_envlog._passes import _checking
from beam_envlog._recipe._recipe import Given
from beam_envlog._system import _files, _installation
from beam_envlog.errors import UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands._curating import Command
from beam_envlog.pipelines._failures import Interrupted
from beam_envlog.pipelines._runners import _local
from beam_envlog.pipelines._viewing import _review, _scanner

_USUAL_PORTS = range(20_000, 30_000)
_WATCHING_SECONDS = 0.5


def view(flags: SimpleNamespace, given: Mapping[str, Given]) -> None:
    for module in ("starlette", "uvicorn"):
        _installation.require(module, "view")
    from beam_envlog.pipelines._viewing import _server

    review = _review.of_command(flags.sources, given)
    recipe, ticks = review.recipe, _open_ticks(review.ticks)
    plan = _checking.checked(recipe.open())
    if (flags.ticks or review.is_applied_by_recipe) and not ticks.exists:
        ticks.change([], {})
    setup = {"isServed": True, "ticksFile": ticks.path, "name": ticks.path, "firstShown": review.first_shown}
    page, listening = _page.render(_page.title_of(plan), "", setup), _listen(_server.LOOPBACK, flags.port, ticks.path)
    catalogue, token, port = Catalogue(plan, ticks), secrets.token_urlsafe(24), listening.getsockname()[1]
    count = recipe.flags.workers or _local.choose_workers(plan, is_plain=not plan.has_reader)
    workers = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _scanner.start_worker)
    threading.Thread(target=_scanner.scan, args=(catalogue, workers), daemon=True).start()
    command = _TriedCommand(Command(flags.sources, review.given, recipe, plan), ticks, review.is_applied_by_recipe)
    threading.Thread(target=command.keep_trying, daemon=True).start()

    _console.say(address := f"http://{_server.LOOPBACK}:{port}/{token}/")
    sys.stdout.flush()
    _console.note(f"Ticks, tasks and notes are saved to {ticks.path}. Ctrl-C stops the server.")
    if review.first_shown == "ticked":
        _console.note("The table starts with the ticked episodes. The page's command writes all that are not ticked.")
    if "SSH_CONNECTION" in os.environ:
        _console.note(f"To reach it, run on your own machine: ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}")
    if _has_browser():
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    with contextlib.suppress(Interrupted):
        _server.serve(listening, token, page, catalogue, command.status)
    for worker in multiprocessing.active_children():
        worker.kill()


class _TriedCommand:
    """The page's command. A dry run shows beforehand if it would be refused, as for a row that fits no episode."""

    def __init__(self, command: Command, ticks: Ticks, is_applied_by_recipe: bool) -> None:
        self._command, self._ticks, self._is_applied_by_recipe = command, ticks, is_applied_by_recipe
        self._is_settled, self._refusal = False, ""

    def _file(self) -> str | None:
        return self._ticks.path if self._ticks.exists and not self._is_applied_by_recipe else None

    def keep_trying(self) -> None:
        """Our own marks may mend a refusal, and cause none."""
        self._command.settle_format()
        self._is_settled, tried_at = True, None
        while True:
            if (state := (self._ticks.edits, self._refusal and self._ticks.version())) != tried_at:
                tried_at, self._refusal = state, self._command.refusal(self._file())
            time.sleep(_WATCHING_SECONDS)

    def status(self) -> dict[str, Any]:
        text = self._command.text(self._file()) if self._is_settled else ""
        return {"command": text, "commandRemark": self._command.remark, "refusal": self._refusal}


def _listen(host: str, port: int | None, ticks: str) -> socket.socket:
    """A browser keeps unsaved text by the port, so one file of ticks gets the same port each time if that is free."""
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((host, _USUAL_PORTS[zlib.crc32(os.fsencode(ticks)) % len(_USUAL_PORTS)]))
    try:
        return socket.create_server((host, port or 0))
    except OSError as error:
        raise UsageError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Give --port another."
        ) from None


def _open_ticks(location: str) -> Ticks:
    if not _files.store_of(location).opens_by_path or os.path.isdir(location):
        raise UsageError(f"{_files.shown(location)}: --ticks needs a file on this machine, such as ticks.csv.")
    return Ticks(location)


def _has_browser() -> bool:
    """Without a desktop, Python would start a browser for text, which takes over the terminal."""
    return sys.platform != "linux" or any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
