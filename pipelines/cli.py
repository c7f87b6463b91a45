"""The `beam-envlog` command. Each command imports what it needs only when it runs, so that help comes at once."""

import atexit
import contextlib
import logging
import os
import signal
import sys
import time
import warnings
from types import SimpleNamespace
from typing import Any, NoReturn

import click

from beam_envlog._version import __version__
from beam_envlog.errors import DataWarning, Error, UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _parameters
from beam_envlog.pipelines._commands._parameters import PAIRS, POSITIVE, SHARES, SIDES, SIZE, join_pairs, names_option
from beam_envlog.pipelines._failures import Interrupted, describe

__all__ = ["main"]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="beam-envlog")
def _cli() -> None:
    """Inspect, filter and convert EnvLogger logs and RLDS datasets.

    A SOURCE is a log, a Parquet or RLDS dataset, a folder with such at any depth, or a glob. It can be local, or on
    gs:// or s3://.

    \b
    For shell completion, add this to ~/.bashrc (zsh_source for zsh, fish_source for fish):
      eval "$(_BEAM_ENVLOG_COMPLETE=bash_source beam-envlog)"
    """


class _TakesBeamOptions(click.Command):
    """Keeps what follows `--` apart from the sources."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        place = args.index("--") if "--" in args else len(args)
        ctx.meta["beam_options"] = args[place + 1 :]
        return super().parse_args(ctx, args[:place])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["SOURCE...", "-o OUT", "[OPTIONS]", "[-- BEAM OPTIONS]"]


@_cli.command(cls=_TakesBeamOptions)
@_parameters.sources
@click.option(
    "-o", "--output", required=True, metavar="OUT", type=click.Path(readable=False), help="The folder to write."
)
@click.option(
    "--format", type=click.Choice(["parquet", "tfrecord"]), help="By default parquet. tfrecord is RLDS for TFDS."
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier dataset in OUT, once the new one is whole.")
@click.option("--dry-run", is_flag=True, help="Show the schema, the plan and the workers, and write nothing.")
@_parameters.reading
@click.option(
    "--end-at", metavar="EXPRESSION", help='End each episode after the first step where this holds: "reward > 0".'
)
@click.option("--cut-at", metavar="EXPRESSION", help="Cut episodes after every step where this holds.")
@click.option(
    "--map", "maps", multiple=True, metavar="MODULE:FUNCTION", help="Apply your function to each Episode. Repeatable."
)
@click.option("--returns-to-go", is_flag=True, help="Add the field return_to_go.")
@click.option(
    "--gamma", type=click.FloatRange(0, 1), metavar="G", help="Discount for returns and transitions. By default 1."
)
@click.option("--resize", type=SIDES, help="Resize images to this height and width.")
@click.option(
    "--normalize", metavar="STATS.json", type=click.Path(readable=False), help="Scale by what stats --json printed."
)
@names_option("--normalize-fields", help="By default the floats in observation and action.")
@click.option(
    "--normalize-method",
    type=click.Choice(["standard", "quantile"]),
    help="By mean and deviation (default), or q01 and q99.",
)
@names_option("--flatten", help="Join each of these groups into one vector.")
@click.option("--stack-frames", type=POSITIVE, metavar="N", help="Replace each observation by the last N.")
@names_option("--stack-fields", help="What to stack. By default observation.")
@click.option("--stack-axis", type=click.Choice(["first", "last"]), help="Where the new axis goes. By default first.")
@click.option("--transitions", type=POSITIVE, metavar="N", help="Make N-step transitions.")
@click.option(
    "--preset",
    type=click.Choice(["rllib", "vla"]),
    help="rllib: Parquet for RLlib. vla: TFRecord for Octo and OpenVLA.",
)
@click.option("--window", type=POSITIVE, metavar="N", help="Make windows of N rows, with a mask.")
@click.option("--stride", type=POSITIVE, metavar="N", help="Rows between windows. By default their length.")
@click.option("--pad", is_flag=True, help="Keep the windows that run past an episode's end, padded with zeros.")
@names_option("--select", help="Keep only these fields, after the steps above.")
@names_option("--drop", help="Remove these fields.")
@click.option("--rename", type=PAIRS, multiple=True, callback=join_pairs, metavar="OLD=NEW,...", help="Rename fields.")
@click.option("--cast", type=PAIRS, multiple=True, callback=join_pairs, metavar="FIELD=DTYPE,...", help="Cast fields.")
@click.option("--images", type=click.Choice(["png", "jpeg"]), help="Store images as files of this kind.")
@click.option("--jpeg-quality", type=click.IntRange(1, 100), metavar="Q", help="By default 95.")
@names_option("--image-fields", help="What --resize and --images take. By default, all that looks like an image.")
@click.option(
    "--split", "splits", type=SHARES, multiple=True, callback=join_pairs, help="Split by episode id: train=0.9,val=0.1."
)
@click.option("--shuffle", is_flag=True, help="Write the episodes in a random order.")
@click.option("--num-shards", type=POSITIVE, metavar="N", help="Write exactly N balanced files for each split.")
@click.option("--shard-size", type=SIZE, help="Write files of about this size, such as 200MB.")
@click.option("--name", help="The dataset's name in TFDS. By default from OUT.")
@click.option(
    "--dataset-version", metavar="X.Y.Z", help="The dataset's version in TFDS. By default from OUT, or 1.0.0."
)
@click.pass_context
def convert(ctx: click.Context, /, **flags: Any) -> None:
    """Convert episodes to Parquet or TFRecord.

    The flags apply in the order in which they are listed below, whatever order you give them in.

    \b
    Examples:
      beam-envlog convert logs/run1 -o out
      beam-envlog convert 'logs/*' -o out --where 'total_reward > 100' --transitions 3 --gamma 0.99 \\
          --split train=0.9,val=0.1 --shuffle --num-shards 64
      beam-envlog convert logs -o tfds/my_task/1.0.0 --format tfrecord
      beam-envlog convert gs://b/logs -o gs://b/out -- --runner=DataflowRunner --project=p \\
          --region=us-central1 --temp_location=gs://b/tmp
    """
    started = time.perf_counter()
    from beam_envlog.pipelines._commands._convert import convert

    convert(SimpleNamespace(**flags), ctx.meta["beam_options"], started)


@_cli.command()
@_parameters.sources
@_parameters.as_json
@click.option("--all", "everything", is_flag=True, help="Take the types from every episode, not from 512 MB of them.")
def inspect(sources: tuple[str, ...], as_json: bool, everything: bool) -> None:
    """Show counts, fields, metadata, and where the specs disagree with the data.

    \b
    Example:
      beam-envlog inspect logs/run1
    """
    from beam_envlog.pipelines._commands._inspect import inspect

    inspect(sources, as_json, everything)


@_cli.command()
@_parameters.sources
@_parameters.as_json
@click.option(
    "--report", metavar="FILE.html", type=click.Path(readable=False), help="Write a page with plots and frames."
)
@_parameters.reading
def stats(**flags: Any) -> None:
    """Compute statistics of every field, and of returns and lengths.

    \b
    Examples:
      beam-envlog stats logs/run1 --report run1.html
      beam-envlog stats logs/run1 --json > stats.json
    """
    from beam_envlog.pipelines._commands._stats import stats

    stats(SimpleNamespace(**flags))


@_cli.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@_parameters.as_json
def verify(paths: tuple[str, ...], as_json: bool) -> None:
    """Check a log's hashes and index, or a dataset's files against its manifest.

    \b
    Example:
      beam-envlog verify logs/run1 out
    """
    from beam_envlog._analysis._verification import verify

    verdicts = []
    for verdict in verify(paths):
        verdicts.append(verdict._asdict())
        if not as_json:
            for line in verdict.problems or [f"{verdict.path}: ok, {_console.counted(verdict.episodes, 'episode')}"]:
                _console.say(line)
    if as_json:
        _console.print_json(verdicts)
    if count := sum(len(verdict["problems"]) for verdict in verdicts):
        raise Error(f"Found {_console.counted(count, 'problem')}. Restore these files, or convert with --skip-damaged.")


def _interrupt(number: int, frame: object) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):  # the clean-up is short, and a second signal must not cut it off
        signal.signal(each, signal.SIG_IGN)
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
        _console.note(f"error: Interrupted by {interruption}.")
    except Exception as error:
        message, details = describe(error)
        _console.note(f"{details}error: {_console.printable(message)}", keep_lines=True)
        return 2 if isinstance(error, UsageError) else 1
    return 1


def main() -> NoReturn:
    """Runs the command in `sys.argv` and ends the process: 0 for success, 1 for a failed job, 2 for a wrong call."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = _show_warning
    logging.getLogger().addHandler(logging.NullHandler())  # or importing Beam installs a handler of its own
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a thread for each core in each worker only slows the start
    status = 1
    try:
        status = _run()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        # A normal exit would wait for ever on Beam's threads after a failure. Its job servers still need stopping.
        atexit._run_exitfuncs()
        os._exit(status)
