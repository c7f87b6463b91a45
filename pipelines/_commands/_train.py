"""The `train` command."""

import importlib
import importlib.metadata
import re
import tempfile
import threading
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from beam_envlog._model import _splits
from beam_envlog._passes import _checking
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe._recipe import Recipe
from beam_envlog._training.lerobot._mixture import Mixture
from beam_envlog._write._sharding import Sharding
from beam_envlog._write._splitting import BY_KEY, DrawSplits
from beam_envlog.errors import Error, JobError, UsageError
from beam_envlog.operations._picking._filtering import FilterEpisodes
from beam_envlog.pipelines import _console

_SUPPORTED = re.compile(r"0\.7\.[1-9]")
_INSTALL = "In an environment of Python 3.12, install this package and: pip install 'lerobot[training]>=0.7.1,<0.8'"
_REPO_ID = "local/beam-envlog"
_SOURCES_DECIDE = "The sources before -- are the dataset."
_NEEDS_A_COPY = "That needs a stored dataset, so write one with convert --format lerobot."
# Each argument of lerobot-train that cannot work here has the values that are harmless, and the cause.
_REFUSED = {
    "dataset.root": ((), _SOURCES_DECIDE),
    "dataset.subfolder": ((), _SOURCES_DECIDE),
    "dataset.streaming": (("false",), "Sources on a store are read in place without it."),
    "job.target": (("local",), _NEEDS_A_COPY),
    "sample_weighting.score_name": ((), _NEEDS_A_COPY),
}


def train(recipe: Recipe, weights: Mapping[str, float] | None, arguments: Sequence[str]) -> None:
    said = _values(arguments)
    for name, (harmless, cause) in _REFUSED.items():
        if name in said and said[name] not in harmless:
            raise UsageError(f"Leave out --{name}. {cause}")
    if not arguments:
        raise UsageError("Give the arguments of lerobot-train after --, as in: -- --policy.type=act")
    _require_lerobot()
    mixture = Mixture(_plan(recipe), recipe.values["fps"])
    weighted = mixture.weighted(weights) if weights else []
    counts = _console.counted(len(mixture.lengths), "episode"), _console.counted(len(mixture), "frame")
    for line in (*mixture.remarks(), f"Training on {' with '.join(counts)}, at {mixture.fps:g} a second."):
        _console.note(line)
    trainer, hook = _imported("lerobot.scripts.lerobot_train"), _imported("beam_envlog._training.lerobot._hook")
    # By default LeRobot puts ImageNet's colours in the place of the dataset's, so decoding for them would be wasted.
    needs_colours = said.get("dataset.use_imagenet_stats", "" if "config_path" in said else "true") != "true"
    with tempfile.TemporaryDirectory(prefix="beam_envlog-train-") as folder:
        hook.serve(mixture, Path(folder), needs_colours)
        named = [] if "dataset.repo_id" in said else [f"--dataset.repo_id={_REPO_ID}"]
        _show_lerobots_warnings()
        try:
            hook.train(trainer, [*arguments, *named, f"--dataset.root={folder}"], weighted)
        except Error:
            raise
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]
            details = "".join(traceback.format_exception(error))
            raise JobError(f"lerobot-train failed with {type(error).__name__}: {cause}", details) from None


def _values(arguments: Sequence[str]) -> dict[str, str]:
    """By name, of `--name=value` and of `--name value`."""
    pairs = (
        (word[2:].partition("="), after) for word, after in zip(arguments, [*arguments[1:], ""]) if word[:2] == "--"
    )
    return {name: (value if equals else after).lower() for (name, equals, value), after in pairs}


def _require_lerobot() -> None:
    try:
        version = importlib.metadata.version("lerobot")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(f"train runs LeRobot, which is not installed. {_INSTALL}") from None
    if not _SUPPORTED.match(version):
        raise UsageError(
            f"train works with LeRobot 0.7, and {version} is installed. {_INSTALL} For any other release, write a "
            "copy with convert --format lerobot."
        )


def _imported(module: str) -> Any:
    try:
        importlib.import_module("accelerate")
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"LeRobot cannot train here ({error}). {_INSTALL}") from None


def _plan(recipe: Recipe) -> Plan:
    """Splits are drawn as `convert` draws them, so that its copy holds out the same episodes."""
    plan, values = recipe.open(), recipe.values
    sharding = Sharding(splits=values["split"], split_by=values["split_by"])
    if not sharding.splits:
        return plan
    drawing = DrawSplits(dict(sharding.splits), sharding.split_by or BY_KEY)
    return _checking.extended(
        plan, [drawing, FilterEpisodes(f"split in {list(_splits.not_held_out(sharding.splits))}")]
    )


def _show_lerobots_warnings() -> None:
    """The command otherwise shows only its own."""
    warnings.showwarning = lambda *given: _console.note(warnings.formatwarning(*given[:4]).rstrip(), keep_lines=True)
    threading.excepthook = threading.__excepthook__
