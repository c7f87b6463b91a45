"""What a job is asked to do, before any operation is made or any source is opened."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from beam_envlog._formats import _registry as formats
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._passes._plan import Plan
from beam_envlog._read._planning import Opening, make_plan
from beam_envlog._recipe import _flags
from beam_envlog._system import _files
from beam_envlog._system._flags import PRESET, SWITCH
from beam_envlog._system._globs import covers
from beam_envlog.errors import UsageError
from beam_envlog.operations import _registry
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._registry import READING, OperationFlag

# Lists of ids and labels on the command line speak of the episodes as the sources have them.
_LAST_PLACE_BEFORE_A_FILE = (_registry.PICKING, 25)


class Given(NamedTuple):
    """The value of a flag, and the texts that it was parsed from. Paths in them hold from any folder."""

    value: Any
    texts: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    """An operation as it was written: a flag with its companions. `only` and `written_at` are those of `Operation`."""

    declared: OperationFlag
    operation_class: type[Operation]
    given: Mapping[str, Given]
    only: str | None = None
    written_at: str = ""

    def operations(self, settings: Mapping[str, Any]) -> Iterator[Operation]:
        """A companion that is a setting too, as the seed is, takes that value unless the operation has its own."""
        values = {**settings, **{key: own.value for key, own in self.given.items()}}
        try:
            for arguments in self.declared.arguments(values):
                yield self.operation_class(**arguments, only=self.only, written_at=self.written_at)
        except UsageError as error:
            raise (UsageError(f"{self.written_at}: {error}") if self.written_at else error) from None


@dataclass(frozen=True)
class Stored:
    """An operation as a manifest has it."""

    entry: Mapping[str, Any]
    operation_class: type[Operation]
    written_at: str

    @property
    def only(self) -> str | None:
        return self.entry.get("only")

    def operations(self, settings: Mapping[str, Any]) -> Iterator[Operation]:
        try:
            (operation,) = _registry.from_manifest([self.entry], may_run_code=True)
        except (UsageError, KeyError, TypeError, ValueError, AttributeError) as error:
            cause = error if isinstance(error, UsageError) else f"its entry is wrong ({error}). Restore the manifest."
            raise UsageError(f"{self.written_at}: {cause}") from None
        yield dataclasses.replace(operation, written_at=self.written_at)


@dataclass(frozen=True)
class Recipe:
    """The sources, the operations in their order, and the flags that hold for the whole job.

    Attributes:
        sources: Paths or globs that hold from any folder.
        settings: By the flag's key. `_flags.settings` says which there are.
        written: The operations, without those that settings ask for.
        file: The recipe or manifest that it comes from, if any.
        episodes_read: How many episodes the job read, if it is that of a manifest.
    """

    sources: tuple[str, ...] = ()
    settings: Mapping[str, Given] = field(default_factory=dict)
    written: tuple[Request | Stored, ...] = ()
    file: str = ""
    episodes_read: int | None = None

    @classmethod
    def of_flags(cls, sources: Sequence[str], given: Mapping[str, Given]) -> "Recipe":
        """Flags apply in one order, whatever order they are typed in."""
        settings = {key: given[key] for key in _flags.settings() if key in given}
        written = [request for request in requests_in(given) if request.declared.flag.key not in settings]
        return cls(tuple(_files.locate(source) for source in sources), settings, tuple(written))

    def overridden_by(self, command: "Recipe") -> "Recipe":
        """The command's sources and settings replace these, and its steps are added."""
        settings = dict(self.settings)
        chosen = {key: own.value for key, own in command.settings.items()}
        if _output_of(chosen) not in (None, _output_of(self.values) or "parquet"):
            for key in ("format", PRESET.key, *(flag.key for flag in _flags.of_writers())):
                settings.pop(key, None)
        for rivals in (("num_shards", "shard_size"), ("overwrite", "append")):
            for key in rivals if chosen.keys() & rivals else ():
                settings.pop(key, None)
        early = [own for own in command.written if _place(own) <= _LAST_PLACE_BEFORE_A_FILE]
        written = (*early, *self.written, *command.written[len(early) :])
        is_same = not command.sources and not chosen.keys() & {"episodes", "from_split", "episode_ends", "reader"}
        sources, episodes_read = command.sources or self.sources, self.episodes_read if is_same else None
        return Recipe(sources, settings | dict(command.settings), written, self.file, episodes_read)

    @property
    def values(self) -> dict[str, Any]:
        """Of every setting, with the default for those that are not given."""
        defaults = {key: False if flag.kind is SWITCH else flag.default for key, flag in _flags.settings().items()}
        return defaults | {key: own.value for key, own in self.settings.items()}

    @property
    def flags(self) -> SimpleNamespace:
        return SimpleNamespace(**self.values)

    @property
    def requests(self) -> list[Request | Stored]:
        """All operations in their order, with those that the settings ask for."""
        asked = {own.operation_class for own in self.written}
        implied = dict(self.settings)
        if found := formats.preset(self.values[PRESET.key]):
            keys = {
                declared.flag.key
                for declared, operation_class in _registry.operation_flags()
                if operation_class in asked
            }
            implied |= {key: Given(value) for key, value in found[1].implied_flags(keys).items()}
        first, requests = [], list(self.written)
        for request in requests_in(implied):
            if request.declared.place[0] == READING:
                first.append(request)
            elif request.operation_class not in asked:
                later = (n for n, own in enumerate(requests) if not own.only and _place(own) > request.declared.place)
                requests.insert(next(later, len(requests)), request)
        return [*first, *requests]

    @property
    def runs_user_code(self) -> bool:
        return "reader" in self.settings or any(request.operation_class.runs_user_code for request in self.requests)

    def operations(self) -> list[Operation]:
        """This reads the files that the operations name, and imports the user's code."""
        values = self.values
        return [operation for request in self.requests for operation in request.operations(values)]

    def plan(self) -> Opening:
        flags = self.flags
        plan = make_plan(self.sources, flags.final_step, flags.episode_ends, flags.reader, flags.depends or ())
        requests = {own.only: own for own in reversed(self.written) if own.only}
        plan = plan.with_listing(requests) if requests else plan
        used = {only for source in plan.sources for segment in source.segments for only in segment.listed_as}
        empty = [_files.shown(source.location) for source in plan.sources if not source.segments]
        listed, notes = set(map(_files.shown, self.sources)), []
        for only, request in requests.items():
            if only not in used and not any(covers(only, name) for name in empty):
                if only in listed:
                    raise UsageError(f"{request.written_at}: {only} is read under another path too. List it once.")
                notes.append(f"{request.written_at}: the steps for {only} are not used, as it is no source now.")
        return dataclasses.replace(plan, notes=(*notes, *plan.notes))

    def job_input(self, plan: Opening) -> Plan:
        """It has no steps yet."""
        flags = self.flags
        options = ReadOptions(flags.fields, flags.alignment, flags.skip_damaged, flags.max_episode_steps)
        job_input = plan.job_input(options, flags.episodes, flags.from_split)
        plan.warn()
        return job_input


def requests_in(given: Mapping[str, Given]) -> list[Request]:
    """The operations that these flags ask for, each with its companions, in the order in which flags apply."""
    requests = []
    for declared, operation_class in _registry.asked_for({key: own.value for key, own in given.items()}):
        keys = [flag.key for flag in (declared.flag, *declared.companions)]
        requests.append(Request(declared, operation_class, {key: given[key] for key in keys if key in given}))
    return requests


def _place(request: Request | Stored) -> tuple[_registry.Section, int]:
    if isinstance(request, Request):
        return request.declared.place
    return next(
        declared.place
        for declared, operation_class in _registry.operation_flags()
        if operation_class is request.operation_class
    )


def _output_of(values: Mapping[str, Any]) -> str | None:
    found = formats.preset(values.get(PRESET.key))
    return found[0] if found else values.get("format")
