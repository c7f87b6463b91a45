"""Makes a recipe of what a manifest says of how its dataset was made."""

from collections.abc import Mapping
from typing import Any

from beam_envlog._formats import _manifest
from beam_envlog._recipe import _flags
from beam_envlog._recipe._recipe import Given, Recipe, Stored
from beam_envlog._system import _files
from beam_envlog._system._flags import is_given
from beam_envlog.errors import UsageError
from beam_envlog.operations import _registry
from beam_envlog.operations._step import is_digest

_READ_KEYS = {"split": "from_split"}
_WRITE_KEYS = {"splits": "split"}
# A manifest is not the user's own file, so it has no say in where the job writes, or in what it replaces.
_NEVER_REPLAYED = ("output", "overwrite", "append", "resume", "dry_run", "workers")


def is_manifest(location: str) -> bool:
    return b'"format_version"' in (start := _files.read(location, 0, 4096)) and start.lstrip().startswith(b"{")


def load(location: str, may_run_code: bool) -> Recipe:
    name, manifest = _files.shown(location), _manifest.read_json(location)
    if "recipe" not in manifest:
        raise UsageError(f"{name}: an earlier release wrote this, and it does not show how. Write the recipe yourself.")
    try:
        return _recipe_of(manifest, name, may_run_code)
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{name}: an entry is missing or wrong ({error}). Restore it from a copy.") from None


def _recipe_of(manifest: Mapping[str, Any], name: str, may_run_code: bool) -> Recipe:
    stored = manifest["recipe"]
    if stored["read"] is None:
        raise UsageError(f"{name}: its episodes came through a program's own code. Run that program again.")
    steps = [
        Stored(entry, _registry.class_named(entry["step"]), f"{name}, step {number}")
        for number, entry in enumerate(stored["steps"], 1)
    ]
    reader = stored["read"].get("reader")
    if reader and not reader["value"]:
        raise UsageError(f"{name}: its reader was a function of a program. Run that program again.")
    if (code := ", ".join(filter(None, [reader and repr(reader["value"]), _code_in(steps)]))) and not may_run_code:
        raise UsageError(
            f"{name}: replaying it would run {code}, and a dataset may come from anyone. If you trust that code, add "
            "`run_code=True`."
        )
    values = {_READ_KEYS.get(key, key): own["value"] if is_digest(own) else own for key, own in stored["read"].items()}
    values |= {_WRITE_KEYS.get(key, key): value for key, value in (stored["write"] | stored["layout"]).items()}
    if unknown := values.keys() - (_flags.settings().keys() - set(_NEVER_REPLAYED)):
        raise UsageError(f"{name}: its recipe has {min(unknown)!r}, which is not known here. Upgrade beam_envlog.")
    settings = {
        key: Given(tuple(own) if isinstance(own, list) else own) for key, own in values.items() if is_given(own)
    }
    commits = manifest["options"].get("commits", {})
    sources = tuple(_files.at_commit(_files.locate(own), commits.get(own)) for own in manifest["options"]["sources"])
    return Recipe(sources, settings, tuple(steps), name, manifest["episodes"]["read"])


def _code_in(steps: list[Stored]) -> str:
    functions = [step.entry["function"] for step in steps if step.step_class.runs_user_code]
    return ", ".join(repr(function.get("value") or function["function"]) for function in functions)
