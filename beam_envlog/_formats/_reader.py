"""The first of the two protocols: how a format is recognised, planned and verified."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beam_envlog._formats._segment import Damaged, ReadOptions, Segment
from beam_envlog._formats._segment_reading import read_episodes
from beam_envlog._model._legend import Legend
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, UsageError

_POINTER_START = b"version https://git-lfs"
_MOST_POINTER_BYTES = 1024


class Found(NamedTuple):
    """A log or dataset, or a part of a log."""

    location: str
    detail: Any = None  # The format's reader keeps here what it wants of the listing.
    manifest: dict[str, Any] | None = None  # Only a dataset that we wrote has one.


class SideFile(NamedTuple):
    path: str  # This is its path within its source.
    location: str
    size: int


def _as_it_is(metadata: Any) -> dict[str, Any]:
    return {"metadata": metadata, "specs": None}


class Source(NamedTuple):
    """A log or dataset as a whole.

    Attributes:
        final_step: That of its episodes, if all have the same.
        logs: For a dataset of ours, the manifest's entries for the sources that it was made from.
        specs: Gives, for each field, zeros of the type that the source claims for it.
        describe: Makes its entry in a manifest from its metadata in JSON's types.
        is_edited: Its manifest, if it has one, no longer describes it.
        listed_files: The paths of the files that it uses and that no pattern or stamp shows.
        side_files: The files in its folder that its reader does not use. The plan fills them in.
        other_files: By location, the files that its reader uses besides those with stamps. The plan fills them in.
        moved: What its reader renames, or moves to another row, for `inspect`.
        history: For a dataset of ours, the runs that have changed it.
        overview: Gives what `inspect` says of its topics, and of those planned with it. It is told whether to read all.
        refusal: Why it cannot be read with these options, although `inspect` can show it.
    """

    location: str
    segments: Sequence[Segment]
    legend: Legend = Legend()
    final_step: str | None = None
    metadata: Any = None
    logs: list[dict[str, Any]] | None = None
    version: str = ""
    specs: Callable[[], Mapping[str, Any]] = dict
    describe: Callable[[Any], dict[str, Any]] = _as_it_is
    format: str = ""
    is_log: bool = False
    final_step_is_guessed: bool = False
    is_edited: bool = False
    listed_files: frozenset[str] = frozenset()
    side_files: tuple[SideFile, ...] = ()
    other_files: tuple[tuple[str, FileInfo], ...] = ()
    moved: str = ""
    history: Sequence[Mapping[str, Any]] = ()
    overview: Callable[[bool], dict[str, Any]] | None = None
    refusal: str = ""


@dataclass
class Planning:
    """What holds for one opening of some sources."""

    id: str  # It keeps the caches of two openings of one folder apart.
    final_step: str = "auto"
    notes: list[str] = field(default_factory=list)
    options: Mapping[str, Any] = field(default_factory=dict)  # The formats' reading options that are given, by key.
    is_thorough: bool = False  # Claims are checked even where that takes a look at every episode.
    flaws: list[str] = field(default_factory=list)  # These are the notes that `verify` counts as problems.


class Verdict(NamedTuple):
    path: str
    kind: str
    episodes: int
    problems: list[str]


class Reader:
    """A format supplies `recognise` and `plan`."""

    is_log = False  # A log has both alignments, and datasets among its files are taken for earlier outputs.

    # These are the files that it uses besides those that its segments have stamps of, by their paths in a source.
    own_files = re.compile("(?!)")

    def __init__(self, name: str) -> None:
        self.name = name

    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        """What a folder with one of the format's markers holds, or belongs to. Our own outputs are not shown."""
        return []

    def plan(self, found: Found, planning: Planning) -> Source:
        raise NotImplementedError

    def plan_all(self, found: Sequence[Found], planning: Planning) -> list[Source]:
        threads = _files.threads_to_look_at([one.location for one in found])
        return _files.in_parallel(lambda one: self.plan(one, planning), found, threads)

    def remains(self, folder: str, files: Mapping[str, FileInfo]) -> set[str]:
        """The files here that only this package can have written, should their manifest be lost."""
        return set()

    def verify(self, found: Sequence[Found]) -> Iterator[Verdict]:
        """By default, reads every episode."""
        for one in found:
            planning = Planning(uuid.uuid4().hex, is_thorough=True)
            yield verdict_on(one.location, lambda: [self.plan(one, planning)], planning)  # noqa: B023


def verdict_on(location: str, plan: Callable[[], Sequence[Source]], planning: Planning) -> Verdict:
    """Reads every episode of the sources that `plan` gives."""
    count, problems = 0, {}
    try:
        for segment in (segment for source in plan() for segment in source.segments):
            for item in read_episodes(segment, 0, segment.num_episodes, count, ReadOptions(skip_damaged=True)):
                if isinstance(item, Damaged):
                    problems[item.cause] = True
            count += segment.num_episodes
    except DamageError as error:
        problems[str(error)] = True
    return Verdict(_files.shown(location), "dataset", count, [*planning.flaws, *problems])


class DroppedStepsError(UsageError):
    """A log lacks steps within its episodes, and can be read only as it was logged."""


class Loss(str):
    """A plan's note on data that a source should have, and lacks. Only a job that skips damage goes on without it."""


def refuse_pointer(location: str, size: int | None = None) -> None:
    size = _files.size(location) if size is None else size
    if len(_POINTER_START) < size < _MOST_POINTER_BYTES and _files.read(location).startswith(_POINTER_START):
        raise DamageError(
            f"{_files.shown(location)}: this is a Git LFS pointer, not the file, so the download is incomplete. "
            "Run git lfs pull, or download it again."
        )
