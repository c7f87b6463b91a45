"""What a job is asked to do, as flags, a file or keywords say it. Nothing is read until it is made a plan."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from beam_envlog._formats import _registry as formats
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _tree
from beam_envlog._passes import _checking
from beam_envlog._passes._plan import Plan
from beam_envlog._read._discovery import Sources, locations_of
from beam_envlog._read._planning import make_plan, selected
from beam_envlog._recipe import _flags
from beam_envlog._system import _files
from beam_envlog._system._flags import PRESET, SWITCH, is_given
from beam_envlog._system._globs import covers
from beam_envlog.errors import UsageError, _suggestion
from beam_envlog.operations import _registry
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._registry import READING, OperationFlag

# Lists of ids and labels on the command line speak of the episodes as the sources have them.
_LAST_PLACE_BEFORE_A_FILE = (_registry.PICKING, 25)
_READING_KEYWORDS = (
    "episodes",
    "split",
    "fields",
    "alignment",
    "final_step",
    "reader",
    "skip_damaged",
    "max_episode_steps",
)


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
                make = self.declared.make
                for operation in make(**arguments) if make else [self.operation_class(**arguments)]:
                    yield operation.replace(only=self.only, written_at=self.written_at)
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
            operation = self.operation_class.from_json(
                {k: v for k, v in self.entry.items() if k not in ("step", "only")}
            )
        except (UsageError, KeyError, TypeError, ValueError, AttributeError) as error:
            cause = error if isinstance(error, UsageError) else f"its entry is wrong ({error}). Restore the manifest."
            raise UsageError(f"{self.written_at}: {cause}") from None
        yield operation.replace(only=self.only, written_at=self.written_at)


@dataclass(frozen=True)
class Recipe:
    """The sources, the operations in their order, and the flags that hold for the whole job.

    Attributes:
        sources: Paths or globs that hold from any folder.
        settings: By the flag's key. `_flags.settings` says which there are.
        written: The operations, without those that settings ask for.
        file: The recipe or manifest that it comes from, if any.
        episodes_read: How many episodes the job read, if it is that of a manifest.
        source_options: For a source as `_files.shown` gives it, the formats' options that replace those in `settings`.
    """

    sources: tuple[str, ...] = ()
    settings: Mapping[str, Given] = field(default_factory=dict)
    written: tuple[Request | Stored, ...] = ()
    file: str = ""
    episodes_read: int | None = None
    source_options: Mapping[str, Mapping[str, Given]] = field(default_factory=dict)

    @classmethod
    def of_flags(cls, sources: Sequence[str], given: Mapping[str, Given]) -> "Recipe":
        """Flags apply in one order, whatever order they are typed in."""
        settings = {key: given[key] for key in _flags.settings() if key in given}
        written = [request for request in requests_in(given) if request.declared.flag.key not in settings]
        return cls(tuple(_files.locate(source) for source in sources), settings, tuple(written))

    @classmethod
    def of_keywords(cls, sources: Sources | None, **keywords: Any) -> "Recipe":
        """For Python's arguments, which are named as the flags for reading are. None stands for one that is not
        given.
        """
        settings, of_formats = {}, formats.reading_options()
        for name, value in keywords.items():
            if name not in of_formats and name not in _READING_KEYWORDS:
                raise UsageError(
                    f"`{name}=` is no option for reading. {_suggestion(name, [*of_formats, *_READING_KEYWORDS])}"
                )
            value = _tree.as_names(value) if name in ("fields", "split") and value is not None else value
            key = "from_split" if name == "split" else name
            if is_given(value) and value != _flags.settings()[key].default:
                settings[key] = Given(of_formats[name][0].of_python(value) if name in of_formats else value)
        return cls(() if sources is None else tuple(locations_of(sources)), settings)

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
        is_same = not command.sources and not chosen.keys() & {
            "episodes",
            "from_split",
            "reader",
            *formats.reading_options(),
        }
        sources, episodes_read = command.sources or self.sources, self.episodes_read if is_same else None
        return Recipe(
            sources, settings | dict(command.settings), written, self.file, episodes_read, self.source_options
        )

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
        return "reader" in self.settings or any(request.operation_class is MapEpisodes for request in self.requests)

    def operations(self) -> list[Operation]:
        """This reads the files that the operations name, and imports the user's code."""
        values = self.values
        return [operation for request in self.requests for operation in request.operations(values)]

    @property
    def reading_options(self) -> dict[str, Any]:
        """Those of the formats that are given."""
        return {key: own.value for key, own in self.settings.items() if key in formats.reading_options()}

    def open(self) -> Plan:
        return self.completed(self.plan())

    def plan(self) -> Plan:
        """It has no operations yet, as a command starts its workers before it imports the user's code."""
        if not self.sources:
            raise UsageError(f"{self.file} lists no sources. Add them under the key sources.")
        flags = self.flags
        options = ReadOptions(flags.fields, flags.alignment, flags.skip_damaged, flags.max_episode_steps)
        plan = selected(self.whole_plan(), options, flags.episodes, flags.from_split)
        plan.warn()
        return plan

    def completed(self, plan: Plan) -> Plan:
        return _checking.extended(_checking.with_fields_checked(plan), self.operations())

    def whole_plan(self) -> Plan:
        """For every episode of the sources."""
        flags, requests = self.flags, {own.only: own for own in reversed(self.written) if own.only}
        by_source = {
            only: {key: own.value for key, own in given.items()} for only, given in self.source_options.items()
        }
        plan = make_plan(
            self.sources, flags.final_step, flags.reader, flags.depends or (), self.reading_options, requests, by_source
        )
        used = {only for source in plan.sources for segment in source.segments for only in segment.listed_as}
        empty = [_files.shown(source.location) for source in plan.sources if not source.segments]
        listed, notes = set(map(_files.shown, self.sources)), []
        for only, request in requests.items():
            if only not in used and not any(covers(only, name) for name in empty):
                if only in listed:
                    raise UsageError(f"{request.written_at}: {only} is read under another path too. List it once.")
                notes.append(f"{request.written_at}: the steps for {only} are not used, as it is no source now.")
        return dataclasses.replace(plan, notes=(*notes, *plan.notes))


def requests_in(given: Mapping[str, Given]) -> list[Request]:
    """The operations that these flags ask for, each with its companions, in the order in which flags apply."""
    requests = []
    for declared, operation_class in _registry.asked_for({key: own.value for key, own in given.items()}):
        keys = [flag.key for flag in (declared.flag, *declared.companions)]
        requests.append(Request(declared, operation_class, {key: given[key] for key in keys if key in given}))
    return requests


def operations_of_keywords(keywords: Mapping[str, Any]) -> list[Operation]:
    """For one step of a recipe, such as `resample=15, sum_fields="action"`."""
    flags, declared = _flags.by_key(), {own.flag.key: own for own, _ in _registry.operation_flags()}
    main = [key for key in keywords if key in declared]
    if len(main) != 1:
        hint = _suggestion(next(iter(keywords), ""), declared) if not main else "Apply them one after the other."
        raise UsageError(
            f"apply takes one step, with its companions, and {', '.join(main or keywords) or 'nothing'} is not that. "
            f"{hint}"
        )
    valid = [main[0], *(flag.key for flag in declared[main[0]].companions)]
    for key in sorted(keywords.keys() - set(valid)):
        raise UsageError(f"{key} does not go with {main[0]}. {_suggestion(key, valid)}")
    given = {key: Given(flags[key].of_python(value)) for key, value in keywords.items() if value is not None}
    if not (requests := requests_in(given)) and keywords[main[0]] is not False:
        raise UsageError(f"{main[0]}={keywords[main[0]]!r} is no step.")
    return [operation for request in requests for operation in request.operations({})]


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
