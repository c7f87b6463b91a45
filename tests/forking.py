"""Runs the command in forks of one process that has imported Beam, which is most of the time of a small job."""

import contextlib
import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_IMPORTED_AHEAD = ("av", "h5py", "numpy.ma", "PIL.JpegImagePlugin", "PIL.PngImagePlugin", "rich.table", "yaml", "zarr")


@functools.cache
def _server():
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE"}
    return subprocess.Popen([sys.executable, "-P", __file__], stdin=-1, stdout=-1, text=True, env=variables)


def run(arguments, cwd):
    with tempfile.TemporaryDirectory() as folder:
        request = [arguments, str(cwd or Path.cwd()), dict(os.environ), folder]
        print(json.dumps(request), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        return subprocess.CompletedProcess(arguments, status, *(Path(folder, n).read_text() for n in ("1", "2")))


def _serve():
    import logging
    import signal

    logging.getLogger().addHandler(logging.NullHandler())
    from beam_envlog._formats import _registry
    from beam_envlog.pipelines import cli
    from beam_envlog.pipelines._commands import _convert, _diff, _inspect, _stats  # noqa: F401
    from beam_envlog.pipelines._runners._local import import_beam

    import_beam(is_shared=False)
    for module in _IMPORTED_AHEAD:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for format_ in _registry.FORMATS:
        format_.new_reader()
    [_registry.writer_class(name) for name in _registry.outputs()]
    gc.freeze()
    os.fsync = lambda descriptor: None  # as in conftest.py
    for line in sys.stdin:
        arguments, cwd, variables, folder = json.loads(line)
        if not (child := os.fork()):
            signal.alarm(300)
            os.chdir(cwd)
            os.environ.update(variables)
            for stream in (1, 2):
                os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT), stream)
            sys.argv[1:] = arguments
            cli.main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
