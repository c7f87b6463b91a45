"""One writing of one dataset, and the small records that its stages pass on."""

import dataclasses
import os
import socket
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from beam_envlog._formats._manifest import MANIFEST, STAGING, is_named_zip
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._writer import FitsInZip, Place, Writer, WritesDirectly
from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _files, _stored_paths
from beam_envlog._write._sharding import Sharding
from beam_envlog.errors import UsageError


@dataclass(frozen=True)
class Job:
    output: str
    writer: Writer
    sharding: Sharding
    overwrite: bool = False
    resume: bool = False
    append: bool = False
    id: str = "unclaimed"
    owner: Mapping[str, Any] = field(default_factory=dict)  # This describes the process that started the job.
    adopted: tuple[str, ...] = ()  # The job uses the finished work of these others.
    kept_markers: tuple[str, ...] = ()  # These mark the ranges that the adopted jobs have done.
    outlived: tuple[str, ...] = ()  # These others were found dead when the job was planned.
    extends: str | None = None  # When appending, this is the job that wrote the dataset.
    inherited: Mapping[str, Any] = field(default_factory=dict)  # These entries replace those of that job's manifest.

    def __post_init__(self) -> None:
        if not _files.store_of(self.output).is_writable:
            raise UsageError(f"{_files.shown(self.output)}: the Hub is only read. Write to a folder, and upload that.")
        if self.overwrite and self.append:
            raise UsageError("`append=True` keeps the earlier dataset and `overwrite=True` replaces it. Give one.")
        if self.is_zip and not isinstance(self.writer, FitsInZip):
            raise UsageError(
                f"{_files.shown(self.output)}: {self.writer.format.output_name} is written as a folder, and not as a "
                "zip file. Choose a name without .zip, or `format='zarr'`."
            )
        if self.is_zip and self.append:
            raise UsageError(
                f"{_files.shown(self.output)}: a zip file is written whole, so it cannot go with `append=True`. Use "
                "`overwrite=True`, or append to a folder and convert that."
            )

    @property
    def is_zip(self) -> bool:
        return is_named_zip(self.output)

    @property
    def folder(self) -> str:
        """Where the job works. For a zip file, that is a hidden folder beside it."""
        if not self.is_zip:
            return self.output
        return _files.child(_files.parent(self.output), f".{_files.basename(self.output)}.work")

    @property
    def manifest_location(self) -> str:
        """A zip file holds its manifest, and is taken for it."""
        return self.output if self.is_zip else _files.join(self.output, MANIFEST)

    def started(self, detached: bool, has_heartbeat: bool = False) -> "Job":
        """A `detached` job can outlive this process."""
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        return dataclasses.replace(
            self, id=uuid.uuid4().hex, owner=owner | {"detached": detached, "heartbeat": has_heartbeat}
        )

    @property
    def needs_places(self) -> bool:
        """Whether the files of a part depend on where it stands, or on the schema of the whole dataset."""
        return not isinstance(self.writer, WritesDirectly)

    @property
    def spills(self) -> bool:
        """Whether the files can only be laid out once every episode is known."""
        return self.sharding.regroups or self.needs_places

    def with_stored_sources(self, block: Block) -> Block:
        """As the output keeps them. An episode whose source is the output itself keeps none."""

        def stored(source: str) -> str:
            return "" if source == _files.shown(self.output) else _stored_paths.stored(source, self.output)

        return block.replace(source=_facts.mapped(block.fact("source"), stored))

    def staging_of(self, job_id: str) -> str:
        return _files.join(self.folder, STAGING, job_id)

    @property
    def staging(self) -> str:
        return self.staging_of(self.id)

    def new_staged_name(self) -> str:
        """Never the same twice, so a replayed bundle cannot write over one that counted."""
        return _files.join(self.staging, uuid.uuid4().hex)


class Receipt(NamedTuple):
    """A run of one split's episodes, already in their final order among themselves."""

    split: str
    schema: Schema
    files: dict[str, StoredFile]  # These are the files of a part, or the one spill file.
    frames: Array | None  # A spill has each frame's first episode and position, then the ends of both.
    roster: bytes
    episodes: int
    steps: int
    decoded_bytes: int
    stored_bytes: float  # This is its size in the final format, which for a spill is an estimate.
    place: Place | None = None  # Only a part that the dataset has already has a place.
    summary: Any = None


class Staged(NamedTuple):
    receipts: Sequence[Receipt]
    tally: Tally
    indices: range | None = None  # With this, the range of these indices is done.
