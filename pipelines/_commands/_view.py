"""The `view` command. It does not import Beam."""

import contextlib
import multiprocessing
import os
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

from beam_envlog._analysis.statistics import _suspects
from beam_envlog._analysis.viewer import _page
from beam_envlog._analysis.viewer._catalogue import Catalogue
from beam_envlog._analysis.viewer._ticks import Ticks
from beam_envlog._lists._id_files import TICKED
from beam_envlog._passes import _checking
from beam_envlog._recipe._recipe import Given
from beam_envlog._system import _files, _installation
from beam_envlog.errors import UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _curating, _recipe
from beam_envlog.pipelines._failures import Interrupted
from beam_envlog.pipelines._runners import _local
from beam_envlog.pipelines._viewing import _scanner

_USUAL_TICKS = "ticks.csv"


def view(flags: SimpleNamespace, given: Mapping[str, Given]) -> None:
    for module in ("starlette", "uvicorn"):
        _installation.require(module, "view")
    from beam_envlog.pipelines._viewing import _server

    recipe, ticks = _recipe.of_command(flags.sources, given), _open_ticks(flags.ticks or _USUAL_TICKS)
    plan = _checking.checked(recipe.open())
    # The page's command has the file of ticks in place of --exclude-ids, so that file needs those rows too.
    excluded = _suspects.excluded(plan) if "exclude_ids" in given else []
    if excluded or (flags.ticks and not ticks.exists):
        ticks.change(excluded, {TICKED: "yes"})
    command = _curating.command(flags.sources, given, recipe, plan, ticks.path)
    page = _page.render(_page.title_of(plan), command, {"isServed": True, "ticksFile": ticks.path})
    try:
        listening = socket.create_server((_server.LOOPBACK, flags.port or 0))
    except OSError as error:
        raise UsageError(
            f"Port {flags.port} cannot be used ({os.strerror(error.errno or 0)}). Give --port another."
        ) from None
    catalogue, token, port = Catalogue(plan, ticks), secrets.token_urlsafe(24), listening.getsockname()[1]
    count = recipe.flags.workers or _local.choose_workers(plan, is_plain=not plan.has_reader)
    workers = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _scanner.start_worker)
    threading.Thread(target=_scanner.scan, args=(catalogue, workers), daemon=True).start()

    _console.say(address := f"http://{_server.LOOPBACK}:{port}/{token}/")
    sys.stdout.flush()
    _console.note(f"Ticks, tasks and notes are saved to {ticks.path}. Ctrl-C stops the server.")
    if "SSH_CONNECTION" in os.environ:
        _console.note(f"To reach it, run on your own machine: ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}")
    if _has_browser():
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    with contextlib.suppress(Interrupted):
        _server.serve(listening, token, page, catalogue)
    for worker in multiprocessing.active_children():
        worker.kill()


def _open_ticks(path: str) -> Ticks:
    location = _files.locate(path)
    if not _files.store_of(location).opens_by_path or os.path.isdir(location):
        raise UsageError(f"{_files.shown(location)}: --ticks needs a file on this machine, such as ticks.csv.")
    return Ticks(location)


def _has_browser() -> bool:
    """Without a desktop, Python would start a browser for text, which takes over the terminal."""
    return sys.platform != "linux" or any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
