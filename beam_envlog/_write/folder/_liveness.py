"""Whether the job that has claimed a folder is still running, perhaps on another machine."""

import contextlib
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil

from beam_envlog._system import _files
from beam_envlog._write._job import Job
from beam_envlog.errors import DataWarning

_HEARTBEAT = "heartbeat"
_BEAT_SECONDS = 5.0
# A job that has written nothing for this many seconds is taken for dead.
_SILENCE_WITH_HEARTBEAT, _SILENCE_WITHOUT = 60.0, 3600.0


@contextlib.contextmanager
def beating(staging: str, has_claim: Callable[[], bool]) -> Iterator[list[float]]:
    """Rewrites a small file every few seconds. It gives the times at which it has done so."""
    stop, beats = threading.Event(), list[float]()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                if has_claim():
                    beats.append(time.time())
                    _files.write(_files.join(staging, _HEARTBEAT), str(beats[-1]).encode())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield beats
    finally:
        stop.set()
        thread.join(_BEAT_SECONDS)


def is_alive(owner: Mapping[str, Any], staging: str, last_write: float, asking: Job) -> bool:
    """For a job on another machine, it may wait up to a minute for a sign of life."""
    if owner["host"] == socket.gethostname() and not owner["detached"]:
        # In our own process it is a pipeline that failed. If it does still run, it will refuse to publish.
        return owner["pid"] != asking.owner["pid"] and _is_running(owner["pid"], owner["started"])
    silence = max(0.0, time.time() - last_write)
    if not owner.get("heartbeat"):
        return silence < _SILENCE_WITHOUT
    if _SILENCE_WITH_HEARTBEAT > silence > 2 * _BEAT_SECONDS:
        message = f"Waiting up to a minute, to see whether the job on {owner['host']} is still writing here."
        warnings.warn(message, DataWarning, stacklevel=1)
    first, deadline = _last_beat(staging), time.monotonic() + _SILENCE_WITH_HEARTBEAT - silence
    while time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 5)
        if _last_beat(staging) != first:
            return True
    return False


def _last_beat(staging: str) -> bytes:
    """The file is read, as a network file system may show its old time for long."""
    try:
        return _files.read(_files.join(staging, _HEARTBEAT))
    except FileNotFoundError:
        return b""


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
