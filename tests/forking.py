"""Runs the command, or Python, in forks of one process that has imported Beam, which is most of a small job's time."""

import contextlib
import functools
import gc
import importlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_IMPORTED_AHEAD = (
    *("av", "h5py", "numpy.ma", "PIL.JpegImagePlugin", "PIL.PngImagePlugin", "rich.table", "yaml", "zarr"),
    *("grpc._channel", "grpc._interceptor", "grpc._server", "grpc._utilities", "multiprocessing.popen_fork"),
)


@functools.cache
def _server():
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE"}
    return subprocess.Popen([sys.executable, "-P", __file__, "serve"], stdin=-1, stdout=-1, text=True, env=variables)


def run(arguments, cwd, program="command", pipes=None):
    """The program is "python", "command", or "command with one worker" unless its arguments ask for more."""
    requests, replies = pipes or (_server().stdin, _server().stdout)
    with tempfile.TemporaryDirectory() as folder:
        request = [program, arguments, str(cwd or Path.cwd()), dict(os.environ), folder]
        print(json.dumps(request), file=requests, flush=True)
        status = int(replies.readline())
        return subprocess.CompletedProcess(arguments, status, *(Path(folder, n).read_text() for n in ("1", "2")))


def shell(code, **options):
    """Runs a shell script in which `beam-envlog` is such a fork."""
    pipes = _server().stdin.fileno(), _server().stdout.fileno()
    relay = shlex.join([sys.executable, "-IS", __file__, "relay", *map(str, pipes)])
    script = f'beam-envlog() {{ {relay} "$@"; }}\n{code}'
    return subprocess.run(["bash", "-ec", script], pass_fds=pipes, **options)


def _relay(requests, replies, *arguments):
    result = run(arguments, None, pipes=(os.fdopen(int(requests), "w"), os.fdopen(int(replies))))
    sys.stdout.write(result.stdout)
    sys.stderr.write(result.stderr)
    sys.exit(result.returncode)


def _be_python(arguments):
    """The process then ends as Python does, with the traceback of any exception."""
    import types

    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if arguments[0] == "-c":
        code, name, folder, sys.argv = arguments[1], "<string>", "", ["-c", *arguments[2:]]
    else:
        main.__file__ = name = os.path.abspath(arguments[0])
        code, folder, sys.argv = Path(name).read_text(), os.path.dirname(name), arguments
    sys.path.insert(0, folder)
    exec(compile(code, name, "exec"), vars(main))
    sys.exit()


def _at_most_one(choose, *arguments, **keywords):
    return min(1, choose(*arguments, **keywords))


def _rehearse():
    """Fills the caches of code, patterns and flags that each fork would otherwise fill again. It runs no pipeline, as
    Beam would keep threads that a fork lacks.
    """
    from beam_envlog import open_episodes, transforms, write_episodes
    from beam_envlog._formats import _segment
    from beam_envlog._system import _cache, _meter
    from beam_envlog.pipelines import cli
    from beam_envlog.pipelines._runners import _beam_internals

    [command.params for command in cli._cli.commands.values()]
    episodes = open_episodes(Path(__file__).parents[1] / "examples" / "cartpole")[:2].apply(set="task='go'")
    with tempfile.TemporaryDirectory() as folder:
        for name, options in {"parquet": {}, "tfrecord": {}, "lerobot": {"fps": 10}}.items():
            write_episodes(episodes, output := Path(folder, name), format=name, **options)
            list(open_episodes(output))
        root = _beam_internals.make_pipeline([], "", [], lambda: None)
        root | transforms.ReadEpisodes(output) | transforms.WriteEpisodesToParquet(Path(folder, "unwritten"))
        root.to_runner_api()
    _cache.chunks.clear(), _cache.indexes.clear(), _meter.drain()
    tempfile.tempdir = None  # A test may name another folder, or another limit.
    _segment.episode_memory_limit.cache_clear()


def _serve():
    import logging
    import signal
    import warnings

    logging.getLogger().addHandler(logging.NullHandler())
    from beam_envlog._formats import _registry
    from beam_envlog.pipelines import cli
    from beam_envlog.pipelines._commands import _convert, _diff, _inspect, _recipe, _stats  # noqa: F401
    from beam_envlog.pipelines._runners import _local

    _local.import_beam(is_shared=False)
    for module in _IMPORTED_AHEAD:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for format_ in _registry.FORMATS:
        format_.new_reader()
    [_registry.writer_class(name) for name in _registry.outputs()]
    os.fsync = lambda descriptor: None  # as in conftest.py
    with warnings.catch_warnings(action="ignore"):
        _rehearse()
    gc.collect()
    gc.freeze()
    for line in sys.stdin:
        program, arguments, cwd, variables, folder = json.loads(line)
        if not (child := os.fork()):
            signal.alarm(300)
            os.chdir(cwd)
            os.environ.update(variables)
            for stream in (1, 2):
                os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT), stream)
            if program == "python":
                _be_python(arguments)
            if program == "command with one worker":
                _local.choose_workers = functools.partial(_at_most_one, _local.choose_workers)
            sys.argv[1:] = arguments
            cli.main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    {"serve": _serve, "relay": _relay}[sys.argv[1]](*sys.argv[2:])
