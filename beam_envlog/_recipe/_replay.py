"""Makes a recipe of what a manifest says of how its dataset was made, and refuses to make another dataset of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from beam_envlog._formats import _manifest, _manifest_paths, _upgrading
from beam_envlog._formats import _registry as formats
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe import _flags
from beam_envlog._recipe._nodes import MOST_VALUES, StepCount
from beam_envlog._recipe._recipe import Given, Recipe, Stored
from beam_envlog._system import _files
from beam_envlog._system._flags import is_given
from beam_envlog.errors import UsageError
from beam_envlog.operations import _registry
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Operation, is_digest

_READ_KEYS = {"split": "from_split"}
_WRITE_KEYS = {"splits": "split"}
# A file that is not the user's own has no say in where the job writes, or in what it replaces.
LEFT_TO_THE_USER = ("output", "overwrite", "append", "resume", "dry_run", "workers")


@dataclass(frozen=True)
class _StoredFunction(Stored):
    def operations(self, settings: Mapping[str, Any]) -> Iterator[Operation]:
        (operation,) = super().operations(settings)
        _check_code(self.written_at, "function", self.entry, operation.as_json())
        yield operation


@dataclass(frozen=True)
class _Replay(Recipe):
    read: Mapping[str, Any] | None = None  # This is how the manifest's job read, unless a command names a reader.

    def overridden_by(self, command: Recipe) -> Recipe:
        read = None if command.settings.keys() & {"reader", "depends"} else self.read
        return _Replay(**vars(super().overridden_by(command)), read=read)

    def plan(self) -> Plan:
        plan = super().plan()
        if self.read and self.read.get("reader"):
            _check_code(self.file, "reader", self.read, plan.selection)
        # An append is there to take what the sources have gained.
        if self.episodes_read not in (None, count := plan.episodes.count) and not self.flags.append:
            raise UsageError(
                f"{self.file}: its dataset was made of {self.episodes_read:,} episodes, and its sources now have "
                f"{count:,}. To take them as they are now, name them in the command too."
            )
        return plan


def _check_code(place: str, key: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both entries have a function under `key`, and perhaps the files that it depends on."""

    def checksum(entry: Mapping[str, Any], name: str) -> Any:
        return entry[name]["sha256"] if is_digest(entry.get(name)) else None

    reference = then[key]["value"]
    if any(checksum(then, name) != checksum(now, name) for name in (key, "depends")):
        raise UsageError(
            f"{place}: {reference!r}, or a file that it uses, has changed, so this would make another dataset. Restore "
            "it, or ask for that dataset with flags or a recipe of your own."
        )


def is_manifest(location: str) -> bool:
    if _manifest.is_zip(location):
        return _manifest.is_manifest(location)
    return b'"format_version"' in (start := _files.read(location, 0, 4096)) and start.lstrip().startswith(b"{")


def function_of(operation: Stored) -> Any:
    """How an operation that runs the user's code names it."""
    function = operation.entry.get("function")
    return function.get("value") or function.get("function") if isinstance(function, dict) else function


def load(location: str) -> Recipe:
    read = _manifest.manifest_json if _manifest.is_zip(location) else _manifest.read_json
    name, manifest = _files.shown(location), read(location)
    output = location if _manifest.is_zip(location) else _files.parent(location)
    try:
        return _recipe_of(_manifest_paths.restored(_upgrading.upgraded(manifest), output), name)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{name}: an entry is missing or wrong ({error}). Restore it from a copy.") from None


def _recipe_of(manifest: Mapping[str, Any], name: str) -> Recipe:
    if (stored := manifest.get("recipe")) is None:
        raise UsageError(f"{name}: an earlier release wrote this, and it does not show how. Write the recipe yourself.")
    if stored["read"] is None:
        raise UsageError(f"{name}: its episodes came through a program's own code. Run that program again.")
    operations = tuple(_steps_of(stored["steps"], name))
    if (reader := stored["read"].get("reader")) and not reader["value"]:
        raise UsageError(f"{name}: its reader was a function of a program. Run that program again.")
    values = {_READ_KEYS.get(key, key): own["value"] if is_digest(own) else own for key, own in stored["read"].items()}
    values |= {_WRITE_KEYS.get(key, key): value for key, value in (stored["write"] | stored["layout"]).items()}
    entries = values.pop(_manifest.SOURCE_OPTIONS, ())
    by_source = {str(entry["only"]): {key: own for key, own in entry.items() if key != "only"} for entry in entries}
    unknown = values.keys() - (_flags.settings().keys() - set(LEFT_TO_THE_USER))
    if unknown := unknown | ({key for own in by_source.values() for key in own} - formats.reading_options().keys()):
        raise UsageError(f"{name}: its recipe has {min(unknown)!r}, which is not known here. Upgrade beam_envlog.")
    listed, commits = manifest["options"]["sources"], manifest["options"].get("commits", {})
    counted = (
        listed,
        by_source,
        *values.values(),
        *(own for options in by_source.values() for own in options.values()),
    )
    if sum(len(own) for own in counted if isinstance(own, list | dict)) > MOST_VALUES:
        raise UsageError(f"{name}: a recipe has at most {MOST_VALUES:,} values. Write one with globs and groups.")
    settings = {key: _given(own) for key, own in values.items() if is_given(own)}
    options = {only: {key: _given(value) for key, value in own.items()} for only, own in by_source.items()}
    sources = tuple(_files.at_commit(_files.locate(own), commits.get(own)) for own in listed)
    return _Replay(sources, settings, operations, name, int(manifest["episodes"]["read"]), options, read=stored["read"])


def _given(value: Any) -> Given:
    return Given(tuple(value) if isinstance(value, list) else value)


def _steps_of(entries: list[Mapping[str, Any]], name: str) -> Iterator[Stored]:
    count = StepCount()
    for number, entry in enumerate(entries, 1):
        operation_class, place = _registry.class_named(entry["step"]), f"{name}, step {number}"
        count.add(entry.get("only"), place)
        yield (_StoredFunction if operation_class is MapEpisodes else Stored)(entry, operation_class, place)
