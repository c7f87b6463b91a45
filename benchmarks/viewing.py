"""How soon the server of `view` answers, while its workers look for suspects. No browser is involved."""

import contextlib
import json
import os
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import footage
from converting import OURS, Rows
from workloads import HOME, workload

_FRAMES_IN_A_REQUEST = 8  # The page asks for as many.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def _server(source: Path) -> Iterator[str]:
    without_browser = {name: own for name, own in os.environ.items() if "DISPLAY" not in name and name != "BROWSER"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([OURS, "view", source], text=True, cwd=HOME, env=without_browser, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def _get(address: str) -> bytes:
    with _opener.open(address) as answer:
        return answer.read()


def _wait_for_all_rows(address: str) -> int:
    seen, places = 0, set()
    while True:
        answer = json.loads(_get(f"{address}changes/{seen}"))
        seen = answer["next"]
        places.update(*(change["places"] for change in answer["changes"]))
        if len(places) == answer["status"]["total"]:
            return len(places)
        time.sleep(0.05)


def _visit(source: Path, frames: int) -> tuple[int, float, float, float]:
    started = time.perf_counter()
    with _server(source) as address:
        count, listed = _wait_for_all_rows(address), time.perf_counter()
        _get(episode := f"{address}episodes/{count // 2}")
        _get(f"{episode}/frames/0/{_FRAMES_IN_A_REQUEST}")
        opened = time.perf_counter()
        for start in range(_FRAMES_IN_A_REQUEST, frames, _FRAMES_IN_A_REQUEST):
            _get(f"{episode}/frames/{start}/{start + _FRAMES_IN_A_REQUEST}")
        rate = (frames - _FRAMES_IN_A_REQUEST) / (time.perf_counter() - opened)
        return count, listed - started, opened - listed, rate


def view(repeat: int) -> Rows:
    """The server of `view`, by the clock, while it looks for suspects"""
    yield ["source", "episodes", "all rows, from the command's start", "opening an episode", "steps served a second"]
    sources = (("cartpole", workload("cartpole", 24), 0), ("two cameras", footage.many_episodes(), footage.LENGTH))
    for name, source, frames in sources:
        count, listing, opening, rate = map(statistics.median, zip(*(_visit(source, frames) for _ in range(3))))
        yield [name, f"{count:,}", f"{listing:.1f} s", f"{opening:.2f} s", f"{rate:.0f}" if frames else ""]
