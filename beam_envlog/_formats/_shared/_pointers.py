"""Git LFS leaves a few lines of text in place of each file that it has not downloaded."""

from beam_envlog._system import _files
from beam_envlog.errors import DamageError

_START = b"version https://git-lfs"
_MOST_BYTES = 1024


def refuse_pointer(location: str, size: int | None = None) -> None:
    size = _files.size(location) if size is None else size
    if len(_START) < size < _MOST_BYTES and _files.read(location).startswith(_START):
        raise DamageError(
            f"{_files.shown(location)}: this is a Git LFS pointer, not the file, so the download is incomplete. "
            "Run git lfs pull, or download it again."
        )
