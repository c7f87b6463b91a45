"""The second of the two protocols: how a format is written."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from beam_envlog._formats._format import Format
from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog.operations._operation import Operation

DATA = "data"  # The files of this table add up to the dataset's episodes and steps.


class Place(NamedTuple):
    """Where a part stands in the whole dataset."""

    split: str
    number: int  # This counts among the parts of its split.
    total: int
    serial: int  # This counts among all parts.
    first_episode: int  # This is the number of episodes in all parts before it.
    first_row: int
    only_split: bool = True
    shift: int = 0  # A file that is named for an episode adds this to the number, and so takes no published name.


class Part(NamedTuple):
    """Some episodes of one split, in a file or more for each of the format's tables."""

    place: Place
    episodes: int
    steps: int
    decoded_bytes: int
    files: dict[str, StoredFile]  # Each key is a table's name, or starts with that and a slash.
    summary: Any = None  # This is what the part's writer returned.


class PartWriter(Protocol):
    def write(self, blocks: Sequence[Block], schema: Schema) -> None:
        """Appends episodes that have been brought to `schema`, which has the signatures of the first ones."""

    def close(self) -> Any:
        """Writes what is left, and returns whatever `Writer.describe` needs of this part."""


@dataclass(frozen=True)
class Writer:
    """The fields are the format's options. A format supplies `open`, `path` and `claims`.

    Episodes are spilled first and written once, so each part knows its place and the schema of the whole dataset.
    A format that can do more, or holds less, subclasses some of the classes below in place of this one.
    """

    format: ClassVar[Format]
    part_bytes: ClassVar[int] = 512 << 20

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> PartWriter:
        """Begins a part. Only a format that `WritesDirectly` is given no place."""
        raise NotImplementedError

    def path(self, key: str, place: Place) -> str:
        """Where one of a part's files goes in the dataset."""
        raise NotImplementedError

    @staticmethod
    def claims(path: str) -> bool:
        """Whether readers would take a file at this path for a piece of the dataset."""
        raise NotImplementedError

    @classmethod
    def create(cls, location: str, **options: Any) -> Self:
        """Checks the options that the format declares, and fills in those that are not given."""
        return cls(**options)

    def options(self) -> dict[str, Any]:
        """For the manifest, under the names of their flags."""
        return {flag.key: getattr(self, name) for name, flag in self.format.writer_arguments.items()}

    def operations(self) -> Sequence[Operation]:
        """What it does to episodes where they are read, after the recipe."""
        return ()

    def tables(self, schema: Schema) -> tuple[str, ...]:
        return (DATA,)

    def most_episodes(self, schema: Schema) -> float:
        """Of a part whose size the user has not chosen."""
        return math.inf

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        """Equal where the same episodes give the same files."""
        return schema

    def describe(
        self, folder: str, schema: Schema, parts: Sequence[Part], manifest: dict[str, Any]
    ) -> Mapping[str, bytes]:
        """Adds the format's own entries and warnings to the manifest, and returns the small files that go with it."""
        return {}


class WritesDirectly(Writer):
    """Its files depend neither on their place nor on other parts, so episodes go into them where they are read."""

    def read_part(self, part: Part, schema: Schema, with_steps: bool) -> Callable[[int, int], list[Block]]:
        """Returns a function that gives back a range of the part's episodes, with the indices as they were."""
        raise NotImplementedError


class RefusesSchemas(Writer):
    """It cannot hold every schema, so several sources are tried together before the work. It supplies `check`."""

    def check(self, schema: Schema) -> None:
        """Raises if the format cannot hold episodes of this schema, which its `operations` have prepared."""
        raise NotImplementedError

    def for_sources(self, meaning: Legend, earlier: Schema | None) -> Self:
        """The writer for a job whose sources together have this meaning, and that may append to an `earlier`
        dataset.
        """
        return self

    def schema_of_all(self, old: Schema | None, new: Schema) -> Schema:
        """The schema of a dataset, from that of the parts that it has already and that of the new episodes."""
        return old.union(new) if old else new


class OnePartPerSplit(Writer):
    """A split cannot be spread over several parts, however large it is."""


class FitsInZip(Writer):
    """Its readers also open one split as a zip file, which an output that is called *.zip becomes."""


class Earlier(NamedTuple):
    """The episodes of the dataset that is updated, in its order."""

    lengths: Array
    numbers: Array  # Each has its number in the new dataset, or -1.


class JoinsParts(Writer):
    """It joins the files of neighbouring parts, so a published part may have no file of its own for a table."""

    def joined(
        self,
        folder: str,
        schema: Schema,
        parts: Sequence[Part],
        earlier: Earlier | None,
        outputs: Outputs,
        notes: Mapping[str, list[str]],
    ) -> list[Part]:
        """The parts as they are published. It joins their files into `outputs`, or into the first part.

        It may add to the `notes`, which are the "warnings" and "remarks" for the manifest.
        """
        raise NotImplementedError


class Change(NamedTuple):
    """What becomes of a published part. The arrays have a bool for each of its episodes."""

    part: Part
    place: Place | None  # It has none if no episode stays.
    stays: Array
    is_patched: Array


class Revision(Protocol):
    """How a published part becomes a final one without its videos being read back. It is sent to a worker."""

    @property
    def kept(self) -> dict[str, StoredFile]:
        """The published files that the part goes on with, under their new keys."""

    def read(self) -> Iterator[Block]:
        """The episodes that stay, without their videos."""

    def open(self, outputs: Outputs, schema: Schema) -> PartWriter:
        """It takes those episodes, and writes all other files of the part."""


class Reviser(Protocol):
    """Plans the changes to a published dataset. Its episodes are numbered through its parts."""

    def note_patches(self, numbers: Array, patches: Block) -> None:
        """These episodes are to be patched so."""

    def with_used_labels(self, schema: Schema, staying: Array, added: Sequence[Schema]) -> Schema:
        """With the labels that a new dataset would have, of the `staying` episodes in this order and the added."""

    def revisions(self, schema: Schema, changes: Sequence[Change]) -> Sequence[Revision | None] | None:
        """For each part, or None for one that stays as it is. Without any, all parts are written again."""

    def shift(self, first_episode: int) -> int:
        """That of the places of new parts, the first of which starts here."""


class RevisesParts(Writer):
    """It decides itself which files of the published parts stay, so that a change to their rows spares the videos."""

    def reviser(self, folder: str, schema: Schema, parts: Sequence[Part]) -> Reviser:
        raise NotImplementedError


class KnowsSideFiles(Writer):
    """It understands some of its sources' side files, and so can carry them along even where the episodes change."""

    @property
    def known_files(self) -> Mapping[str, bool]:
        """The path of each, and whether it is written even where no source has it."""
        raise NotImplementedError

    def rewritten(
        self, path: str, of_sources: Sequence[bytes], earlier: bytes | None, schema: Schema, manifest: dict[str, Any]
    ) -> bytes | None:
        """The file as it holds for the written episodes, or None. `earlier` is that of a dataset that is appended to.

        It says in the manifest what it has left out.
        """
        raise NotImplementedError


def table_of(key: str) -> str:
    return key.partition("/")[0]
