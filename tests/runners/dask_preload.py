"""Runs in each Dask worker of the tests. It notes which worker does which stage, and dies in one when it is told to."""

import contextlib
import os
import signal
from pathlib import Path

from beam_envlog._system import _files
from beam_envlog._write import _stages
from beam_envlog._write.folder import _swap

FOLDER = Path(os.environ["WATCHED_FOLDER"])


def watch(module, name, worker):
    original = getattr(module, name)

    def watched(*arguments):
        result = original(*arguments)
        with open(FOLDER / "work", "a") as file:
            print(name, worker.name, file=file)
        with contextlib.suppress(FileNotFoundError):
            (FOLDER / f"die-in-{name}").unlink()  # Only one worker can delete it.
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(module, name, watched)


def dask_setup(worker):
    for module, names in {_stages: "begin stage lay_out assemble", _swap: "record", _files: "move"}.items():
        for name in names.split():
            watch(module, name, worker)
