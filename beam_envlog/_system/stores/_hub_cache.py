"""What huggingface_hub and LeRobot have downloaded. It is only read, and offline it stands in for the Hub."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from beam_envlog._system.stores._hub_client import File, Place, name_of, settings
from beam_envlog.errors import UsageError

# A dataset with one of these says which files it has, so one that was not downloaded is noticed.
_DESCRIPTIONS = ("meta/info.json", "manifest.json", "dataset_info.json")


def _folders(repository: str) -> list[Path]:
    of_lerobot = Path(os.environ.get("HF_LEROBOT_HOME") or Path(settings().HF_HOME, "lerobot")).expanduser() / "hub"
    return [
        Path(cache, f"datasets--{repository.replace('/', '--')}") for cache in (settings().HF_HUB_CACHE, of_lerobot)
    ]


def _copies(place: Place) -> list[Path]:
    if ".." in (*place.path.split("/"), place.commit):
        return []
    return [folder / "snapshots" / place.commit / place.path for folder in _folders(place.repository)]


def path_of(file: Place, size: int | None) -> str | None:
    """Where a cache has the file, with this size if that is known."""
    return next((str(own) for own in _copies(file) if own.is_file() and size in (None, own.stat().st_size)), None)


def lacks(what: str) -> UsageError:
    return UsageError(f"{what}: HF_HUB_OFFLINE is set, and your cache lacks this. Unset it, or name a copy's folder.")


def revisions(repository: str) -> set[str]:
    return {ref.name for folder in _folders(repository) for ref in folder.glob("refs/*")}


def commit_of(repository: str, revision: str) -> str:
    """As it was when it was last downloaded."""
    refs = [ref for folder in _folders(repository) if (ref := folder / "refs" / revision).is_file()]
    if refs:
        return max(refs, key=lambda ref: ref.stat().st_mtime).read_text().strip()
    if any(map(Path.is_dir, _copies(Place(repository, revision, "")))):
        return revision
    raise lacks(f"{name_of(repository)}@{revision}")


def listed(folder: Place) -> Iterator[tuple[str, File]]:
    """Every file at or under this path. A download may have been of some files only, which must not pass for all."""
    for cache in _folders(folder.repository):
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            files = json.loads((cache / "trees" / f"{folder.commit}.json").read_bytes())["files"]
            return iter(
                [(path, File(own["size"], own.get("lfs_sha256", own["blob_id"]))) for path, own in files.items()]
            )
    copies = [own for own in _copies(folder) if own.exists()]
    if any(own.is_dir() for own in copies) and not any((own / n).is_file() for own in copies for n in _DESCRIPTIONS):
        raise UsageError(
            f"{name_of(folder.repository)}: HF_HUB_OFFLINE is set, and nothing shows whether your cache has all of it. "
            f"Unset that, or name the folder {copies[0]} to read what is there."
        )
    paths = ((own, path) for own in copies for path in (own, *own.rglob("*")) if path.is_file())
    return (_entry(folder, path.relative_to(own).as_posix(), path) for own, path in paths)


def _entry(folder: Place, relative: str, path: Path) -> tuple[str, File]:
    """A link in the cache leads to a file that is named by its digest."""
    name = folder.path if relative == "." else f"{folder.path}/{relative}".lstrip("/")
    digest = path.resolve().name if path.is_symlink() else hashlib.sha256(f"{folder.commit}{name}".encode()).hexdigest()
    return name, File(path.stat().st_size, digest)
