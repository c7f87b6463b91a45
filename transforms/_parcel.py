"""Keeps a job's graph small, however many shards its plan has."""

import hashlib
import pickle
import zlib
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

T = TypeVar("T")
SCRATCH = "beam_envlog_scratch"  # A pipeline with this attribute has a folder that all of its workers see.
_QUICK_BYTES = 64 << 10  # Beam compresses all that is in a graph again, slowly
_GRAPH_BYTES = 1 << 20


class Parcel(Generic[T]):
    """A value that only the step which needs it unpickles. A large one stays out of a `pipeline`'s graph."""

    def __init__(self, value: T, pipeline: Any = None) -> None:
        self._content, self._location = zlib.compress(pickle.dumps(value, 5), 1), None
        if pipeline and len(self._content) > _QUICK_BYTES and (folder := _folder(pipeline, len(self._content))):
            self._location = FileSystems.join(folder, f"plan-{hashlib.sha256(self._content).hexdigest()}")
            with FileSystems.create(self._location, compression_type=CompressionTypes.UNCOMPRESSED) as file:
                file.write(self._content)
            self._content = b""

    def open(self) -> T:
        content = self._content
        if self._location:
            with FileSystems.open(self._location, compression_type=CompressionTypes.UNCOMPRESSED) as file:
                content = b"".join(iter(lambda: file.read(16 << 20), b""))
        value: T = pickle.loads(zlib.decompress(content))
        return value


def _folder(pipeline: Any, size: int) -> str | None:
    """Dataflow limits the graph, and has a folder on a store. A local folder may be out of the workers' reach."""
    options = pipeline.options.get_all_options()
    folder = options.get("staging_location") or options.get("temp_location") or ""
    return folder if "://" in folder and size > _GRAPH_BYTES else getattr(pipeline, SCRATCH, None)


def parcels(values: Iterable[T], pipeline: Any) -> Parcel[list[Parcel[T]]]:
    return Parcel(list(map(Parcel, values)), pipeline)
