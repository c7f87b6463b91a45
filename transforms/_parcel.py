"""What Beam has to encode: episodes, and plans that would make a job's graph too large."""

import hashlib
import pickle
import zlib
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from beam_envlog._model._episode import Episode, place_of

T = TypeVar("T")
SCRATCH = "beam_envlog_scratch"  # A pipeline with this attribute has a folder that all of its workers see.
_QUICK_BYTES = 64 << 10  # Beam compresses all that is in a graph again, slowly
_GRAPH_BYTES = 1 << 20


class Parcel(Generic[T]):
    """A value that only the stage which needs it unpickles. A large one stays out of a `pipeline`'s graph."""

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


class EpisodeCoder(beam.coders.Coder):
    def encode(self, value: Episode) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Episode:
        episode: Episode = pickle.loads(encoded)
        return episode

    def estimate_size(self, value: Episode) -> int:
        """Beam measures samples even inside a fused stage, which must neither encode nor decode them."""
        block, _ = place_of(value)
        size = block.nbytes * value.num_steps // block.num_rows if block.is_loaded else 64 * value.num_steps
        return min(200 + size, 1 << 30)  # Beam keeps it in 32 bits

    def to_type_hint(self) -> type[Episode]:
        return Episode


beam.coders.registry.register_coder(Episode, EpisodeCoder)
