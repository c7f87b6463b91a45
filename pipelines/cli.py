"""The `beam-envlog` command. Each command imports what it needs only when it runs, so that help comes at once."""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
import warnings
from types import SimpleNamespace
from typing import Any, NoReturn

import click

from beam_envlog._version import __version__
from beam_envlog.errors import DataWarning, Error, UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _parameters
from beam_envlog.pipelines._failures import Interrupted, describe, exit_at_once

__all__ = ["main"]

_CLEAN_UP_SECONDS = 20  # The clean-up gets this long, as it may be waiting for a store that is down.


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="beam-envlog")
def _cli() -> None:
    """Inspect, curate and convert trajectory data.

    A SOURCE is an EnvLogger log or a dataset, a folder with such at any depth, or a glob. It can be local, or on gs://,
    s3:// or hf://.

    \b
    For shell completion, add this to ~/.bashrc (zsh_source for zsh, fish_source for fish):
      eval "$(_BEAM_ENVLOG_COMPLETE=bash_source beam-envlog)"
    """


class _TakesBeamOptions(_parameters.DeclaredCommand):
    """Keeps what follows `--` apart from the sources."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        place = args.index("--") if "--" in args else len(args)
        if self.name == "stats" and not any(word.startswith("--") for word in args[place + 1 :]):
            place = len(args)  # There, sources whose names start with a dash may follow too.
        ctx.meta["beam_options"] = args[place + 1 :]
        return super().parse_args(ctx, args[:place])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        if self.name == "train":
            return ["SOURCE...", "[OPTIONS]", "-- ARGS"]
        arguments = {"convert": "SOURCE... -o OUT", "stats": "SOURCE...", "diff": "A B"}[self.name or ""]
        return [arguments, "[OPTIONS]", "[-- BEAM OPTIONS]"]


@_cli.command(cls=_TakesBeamOptions)
@_parameters.sources_or_recipe
@click.pass_context
def convert(ctx: click.Context, /, **flags: Any) -> None:
    """Curate episodes, and write them as a dataset.

    The flags apply in the order in which they are listed, whatever order you give them in. A recipe's steps apply
    in the order in which they are written.

    \b
    Examples:
      beam-envlog convert logs/run1 -o out
      beam-envlog convert 'logs/*' -o out --where 'total_reward > 100' --transitions 3 --gamma 0.99 \\
          --split train=0.9,val=0.1 --shuffle --num-shards 64
      beam-envlog convert --recipe merge.yaml
      beam-envlog convert logs -o tfds/my_task/1.0.0 --format tfrecord
      beam-envlog convert gs://b/logs -o gs://b/out -- --runner=DataflowRunner --project=p \\
          --region=us-central1 --temp_location=gs://b/tmp
    """
    started = time.perf_counter()
    from beam_envlog.pipelines._commands import _convert, _recipe

    assert isinstance(ctx.command, _parameters.DeclaredCommand)
    recipe = _recipe.of_command(flags["sources"], ctx.command.given(ctx))
    _convert.convert(recipe, flags["save_recipe"], ctx.meta["beam_options"], started)


@_cli.command(cls=_parameters.DeclaredCommand)
@_parameters.sources
@click.pass_context
def inspect(ctx: click.Context, /, **flags: Any) -> None:
    """Show counts, fields, metadata, and where the specs disagree with the data.

    \b
    Example:
      beam-envlog inspect logs/run1
    """
    from beam_envlog.pipelines._commands._inspect import inspect

    assert isinstance(ctx.command, _parameters.DeclaredCommand)
    inspect(SimpleNamespace(**flags), ctx.command.given(ctx))


@_cli.command(cls=_TakesBeamOptions)
@_parameters.sources_or_recipe
@click.pass_context
def stats(ctx: click.Context, /, **flags: Any) -> None:
    """Compute statistics of every field, and of returns and lengths.

    \b
    Examples:
      beam-envlog stats logs/run1 --report run1.html
      beam-envlog stats logs/run1 --json > stats.json
    """
    from beam_envlog.pipelines._commands._stats import stats

    assert isinstance(ctx.command, _parameters.DeclaredCommand)
    stats(SimpleNamespace(**flags, beam_options=ctx.meta["beam_options"]), ctx.command.given(ctx))


@_cli.command(cls=_parameters.DeclaredCommand)
@_parameters.sources_or_recipe
@click.pass_context
def view(ctx: click.Context, /, **flags: Any) -> None:
    """Play every frame of every episode in a browser, and tick or relabel episodes.

    \b
    Example:
      beam-envlog view logs/run1 --ticks ticks.csv
    """
    from beam_envlog.pipelines._commands._view import view

    assert isinstance(ctx.command, _parameters.DeclaredCommand)
    view(SimpleNamespace(**flags), ctx.command.given(ctx))


@_cli.command(cls=_TakesBeamOptions)
@_parameters.sources_or_recipe
@click.pass_context
def train(ctx: click.Context, /, **flags: Any) -> None:
    """Run lerobot-train ARGS on episodes of any sources, without writing a copy.

    The policy gets what it would from convert --format lerobot, but for the splits that are held out. LeRobot 0.7
    must be installed beside this package.

    \b
    Example:
      beam-envlog train aloha so100 --resample 10 --weights aloha=0.7,so100=0.3 -- --policy.type=act
    """
    from beam_envlog.pipelines._commands import _recipe, _train

    assert isinstance(ctx.command, _parameters.DeclaredCommand)
    recipe = _recipe.of_command(flags["sources"], ctx.command.given(ctx))
    _train.train(recipe, flags["weights"], ctx.meta["beam_options"])


@_cli.command(cls=_TakesBeamOptions)
@click.argument("a", type=click.Path(readable=False))
@click.argument("b", type=click.Path(readable=False))
@click.pass_context
def diff(ctx: click.Context, /, **flags: Any) -> None:
    """Compare two sources of any formats, episode by episode.

    Episodes are matched by id. The exit status is 0 if nothing differs, and otherwise 1.

    \b
    Example:
      beam-envlog diff logs/run1 out
    """
    from beam_envlog.pipelines._commands._diff import diff

    ctx.exit(0 if diff(SimpleNamespace(**flags, beam_options=ctx.meta["beam_options"])) else 1)


@_cli.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option("--reader", metavar="MODULE:FUNCTION", help="Read every path of a format of your own with this function.")
def verify(paths: tuple[str, ...], as_json: bool, reader: str | None) -> None:
    """Check a log's hashes and index, or a dataset's files against its manifest.

    \b
    Example:
      beam-envlog verify logs/run1 out
    """
    from beam_envlog._analysis._verification import verify

    verdicts = []
    for verdict in verify(paths, reader):
        verdicts.append(verdict._asdict())
        if not as_json:
            for line in verdict.problems or [f"{verdict.path}: ok, {_console.counted(verdict.episodes, 'episode')}"]:
                _console.say(line)
    if as_json:
        _console.print_json(verdicts)
    if count := sum(len(verdict["problems"]) for verdict in verdicts):
        raise Error(f"Found {_console.counted(count, 'problem')}. Restore these files, or convert with --skip-damaged.")


def _give_up() -> None:
    _console.note("error: Interrupted, and the clean-up did not end. The next run on this output will finish it.")
    os._exit(1)


def _interrupt(number: int, frame: object) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):  # The clean-up is short, and a second signal must not cut it off.
        signal.signal(each, signal.SIG_IGN)
    deadline = threading.Timer(_CLEAN_UP_SECONDS, _give_up)
    deadline.daemon = True
    deadline.start()
    raise Interrupted(signal.Signals(number).name)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, DataWarning):
        _console.warn(message)


def _run() -> int:
    try:
        _cli.main(prog_name="beam-envlog")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(bool(stop.code))
    except Interrupted as interruption:
        _console.error(f"Interrupted by {interruption}.", "", getattr(interruption, "__notes__", ()))
    except Exception as error:
        _console.error(*describe(error), getattr(error, "__notes__", ()))
        return 2 if isinstance(error, UsageError) else 1
    return 1


def main() -> NoReturn:
    """Runs the command in `sys.argv` and ends the process: 0 for success, 1 for a failed job, 2 for a wrong call."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = _show_warning
    threading.excepthook = lambda _: None  # Beam's threads all raise when a worker dies, and the runner says why
    logging.getLogger().addHandler(logging.NullHandler())  # Otherwise importing Beam installs a handler of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # A thread for each core in each worker only slows the start.
    gc.set_threshold(50_000)  # Plans and blocks are many objects, and little of them is garbage.
    status = 1
    try:
        status = _run()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        exit_at_once(status)
