"""Says what a source has lost, where no segment can stand in for it."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from beam_envlog._system import _files
from beam_envlog.errors import DamageError, UsageError

_START = b"version https://git-lfs"
_MOST_BYTES = 1024


class DroppedStepsError(UsageError):
    """A log lacks steps within its episodes, and can be read only as it was logged."""


class Loss(str):
    """A plan's note on data that a source should have, and lacks. Only a job that skips damage goes on without it."""


@runtime_checkable
class PartlyLost(Protocol):
    """A segment that can be read as long as its lost fields are not asked for."""

    def losses(self) -> Iterable[str]:
        """Names the files, without opening any."""


def refuse_pointer(location: str, size: int | None = None) -> None:
    size = _files.size(location) if size is None else size
    if len(_START) < size < _MOST_BYTES and _files.read(location).startswith(_START):
        raise DamageError(
            f"{_files.shown(location)}: this is a Git LFS pointer, not the file, so the download is incomplete. "
            "Run git lfs pull, or download it again."
        )
