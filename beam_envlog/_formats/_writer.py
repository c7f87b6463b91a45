"""The second of the two protocols: how a format is written."""

import functools
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from beam_envlog._formats import _manifest
from beam_envlog._formats._format import Format
from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._formats._range import EpisodeRange, spans_of
from beam_envlog._formats._reader import Found, Planning
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo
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
    """The fields are the format's options. A format supplies `open`, `path` and `claims`."""

    format: ClassVar[Format]
    # Its files depend on the part's place or on the whole schema, so episodes are spilled first and written once.
    needs_place: ClassVar[bool] = False
    one_part: ClassVar[bool] = False  # Each split is one part.
    joins_files: ClassVar[bool] = False  # After `joined`, a part may have no file of its own for a table.
    refuses_some_schemas: ClassVar[bool] = False  # Several sources are then tried with `check` before the work.
    part_bytes: ClassVar[int] = 512 << 20

    @property
    def output(self) -> str:
        """What `format=` and a manifest call it."""
        return self.format.output or self.format.name

    @classmethod
    def create(cls, location: str, **options: Any) -> Self:
        """Checks the options that the format declares, and fills in those that are not given."""
        return cls(**options)

    def options(self) -> dict[str, Any]:
        """For the manifest, under the names of their flags."""
        return {flag.key: getattr(self, name) for name, flag in self.format.writer_arguments.items()}

    def for_sources(self, meaning: Legend) -> Self:
        """The writer for a job whose sources have this meaning, taken together."""
        return self

    def schema_of_all(self, old: Schema | None, new: Schema) -> Schema:
        """The schema of a dataset, from that of the parts that it has already and that of the new episodes."""
        return old.union(new) if old else new

    def check(self, schema: Schema) -> None:
        """Raises if the format cannot hold episodes of this schema, which its `operations` have prepared."""

    def operations(self) -> Sequence[Operation]:
        """What it does to episodes where they are read, after the recipe."""
        return ()

    def tables(self, schema: Schema) -> tuple[str, ...]:
        return (DATA,)

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        """Equal where the same episodes give the same files."""
        return schema

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> PartWriter:
        """The place is known only if the writer `needs_place`."""
        raise NotImplementedError

    def read_part(self, folder: str, part: Part, schema: Schema, with_steps: bool) -> Callable[[int, int], list[Block]]:
        """Returns a function that reads back a range of the part's episodes.

        A writer that `needs_place` is only asked for published parts, which by default the format's reader gives. Its
        `operations` are then applied again. Any other writer gives what it was given, with the indices as they were.
        """
        manifest = _files.entry(_files.join(folder, _manifest.MANIFEST))
        episodes, first = _published(folder, self.format, manifest), part.place.first_episode

        def read(start: int, stop: int) -> list[Block]:
            items = episodes.part(first + start, first + stop).read(ReadOptions())
            return [item for item in items if isinstance(item, Block)]

        return read

    def path(self, key: str, place: Place) -> str:
        raise NotImplementedError

    @staticmethod
    def claims(path: str) -> bool:
        """Whether readers would take a file at this path for a piece of the dataset."""
        raise NotImplementedError

    def joined(self, folder: str, schema: Schema, parts: Sequence[Part], appends: bool, outputs: Outputs) -> list[Part]:
        """The parts as they are published. It may join files of theirs, into `outputs` or into the first part."""
        return list(parts)

    def still_true(self, path: str, content: Callable[[], bytes], schema: Schema) -> tuple[bytes | None, list[str]]:
        """What holds of a source's side file once its episodes have changed, and the names of the entries that do not.

        It gives None for a file that the format does not understand.
        """
        return None, []

    @property
    def completed_files(self) -> tuple[str, ...]:
        """The side files that it writes itself, from whatever the sources have at these paths."""
        return ()

    def completed(self, path: str, of_sources: Sequence[bytes], schema: Schema, warnings: list[str]) -> bytes:
        """`of_sources` has what is `still_true` of each source's file."""
        raise NotImplementedError

    def describe(
        self, folder: str, schema: Schema, parts: Sequence[Part], manifest: dict[str, Any]
    ) -> Mapping[str, bytes]:
        """Adds the format's own entries and warnings to the manifest, and returns the small files that go with it."""
        return {}


@functools.lru_cache(maxsize=1)
def _published(folder: str, format_: Format, _manifest_entry: FileInfo) -> EpisodeRange:
    """A dataset is planned once for all of its parts that move, and anew once its manifest has changed."""
    found = Found(folder, manifest=_manifest.read_checked_manifest(folder))
    source = format_.new_reader().plan(found, Planning(uuid.uuid4().hex))
    return EpisodeRange(spans_of(source.segments), source.legend)


def table_of(key: str) -> str:
    return key.partition("/")[0]
