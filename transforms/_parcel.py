"""Keeps a job's graph small, however many shards its plan has."""

import hashlib
import pickle
import zlib
from typing import Any, Generic, TypeVar

from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

T = TypeVar("T")
_LARGEST_INLINE_BYTES = 256 << 10


class Parcel(Generic[T]):
    """A value that only the step which needs it unpickles. A large one goes to Beam's staging folder, if any."""

    def __init__(self, value: T, pipeline: Any) -> None:
        self._content, self._location = zlib.compress(pickle.dumps(value, 5), 1), None
        if len(self._content) > _LARGEST_INLINE_BYTES:
            options = pipeline.options.get_all_options()
            if folder := options.get("staging_location") or options.get("temp_location"):
                self._location = FileSystems.join(
                    folder, f"beam_envlog-{hashlib.sha256(self._content).hexdigest()}.plan"
                )
                if not FileSystems.exists(self._location):
                    with FileSystems.create(self._location, compression_type=CompressionTypes.UNCOMPRESSED) as file:
                        file.write(self._content)
                self._content = b""

    def open(self) -> T:
        content = self._content
        if self._location:
            with FileSystems.open(self._location, compression_type=CompressionTypes.UNCOMPRESSED) as file:
                content = file.read()
        value: T = pickle.loads(zlib.decompress(content))
        return value
