"""Requests to the Hugging Face Hub. Only huggingface_hub sees the token, which is in no location and no message."""

import errno
import re
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from beam_envlog._system import _installation
from beam_envlog._system.stores import _connections
from beam_envlog._system.stores._store import DeniedByStoreError, StoreError
from beam_envlog.errors import DataWarning, UsageError

T = TypeVar("T")
_ATTEMPTS = 6
_LONGEST_WAIT_SECONDS = 330  # The Hub counts requests over five minutes.
_SILENT_SECONDS = 60
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class File(NamedTuple):
    size: int
    digest: str


def _library() -> Any:
    return _installation.require("huggingface_hub", "hf://")


def _seconds_to_wait(headers: Any, attempt: int) -> float:
    stated = re.search(r"\bt=(\d+)", headers.get("RateLimit", "")) or re.fullmatch(
        r"(\d+)", headers.get("Retry-After", "")
    )
    return min(int(stated[1]) + 0.5 if stated else 10 * 2.0**attempt, _LONGEST_WAIT_SECONDS)


def _ask(repository: str, call: Callable[[], T]) -> T:
    name = f"hf://datasets/{repository}"
    for attempt in range(_ATTEMPTS):
        try:
            return _connections.waiting_for(name, call)
        except (UsageError, Warning):
            raise
        except Exception as error:  # The types depend on the HTTP library, which differs between releases.
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", None)
            may_pass = status == 429 or (status or 0) >= 500 or (status is None and _is_of_the_network(error))
            if not may_pass or attempt == _ATTEMPTS - 1:
                raise _explained(name, error, status) from None
            seconds = (
                _seconds_to_wait(getattr(response, "headers", {}), attempt) if status == 429 else 0.25 * 2**attempt
            )
        if status == 429:
            message = f"{name}: the Hub's limit on requests is reached, so this waits for {seconds:.0f} s."
            warnings.warn(f"{message} The limit is higher if you {_LOG_IN}.", DataWarning, stacklevel=1)
        time.sleep(seconds)
    raise AssertionError


def _is_of_the_network(error: Exception) -> bool:
    return isinstance(error, _CutShortError) or type(error).__module__.startswith(("httpx", "httpcore", "requests"))


def _explained(name: str, error: Exception, status: int | None) -> Exception:
    kind = type(error).__name__
    if kind == "GatedRepoError":
        return UsageError(f"{name}: this dataset is gated. Accept its terms on its page, and {_LOG_IN}.")
    if kind == "RevisionNotFoundError":
        return UsageError(f"{name}: it has no such branch, tag or commit. Check what follows the @.")
    if kind == "RepositoryNotFoundError" or status in (401, 404):
        return UsageError(
            f"{name}: there is no such dataset, or it is private. Check its name. If it is private, {_LOG_IN}."
        )
    if kind == "HFValidationError":
        return UsageError(f"{name}: this is no name of a dataset. Write it as hf://datasets/USER/NAME.")
    if kind == "OfflineModeIsEnabled":
        return UsageError(f"{name}: HF_HUB_OFFLINE is set. Unset it, or name the folder of a copy that you have.")
    if status is None and not _is_of_the_network(error):
        return error
    # The error's own text may hold a signed address.
    failure = DeniedByStoreError if status == 403 else StoreError
    return failure(errno.EIO, f"The Hub answered {status}" if status else f"The Hub did not answer ({kind})", name)


def commit_of(repository: str, revision: str | None) -> str:
    api = _library().HfApi()
    return str(_ask(repository, lambda: api.dataset_info(repository, revision=revision)).sha)


def list_files(repository: str, commit: str) -> dict[str, File]:
    api = _library().HfApi()
    listed = _ask(
        repository, lambda: list(api.list_repo_tree(repository, recursive=True, revision=commit, repo_type="dataset"))
    )
    files = (item for item in listed if hasattr(item, "blob_id"))
    return {item.path: File(item.size, item.lfs.sha256 if item.lfs else item.blob_id) for item in files}


def cached(repository: str, commit: str, path: str) -> str | None:
    """Where the user's cache has the file, if it does."""
    found = _library().try_to_load_from_cache(repository, path, revision=commit, repo_type="dataset")
    return found if isinstance(found, str) else None


class _CutShortError(Exception):
    """An answer has fewer or other bytes than were asked for."""


def read(repository: str, commit: str, path: str, start: int, stop: int) -> bytes:
    """The file has all of these bytes."""
    hub = _library()
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    url = hub.hf_hub_url(repository, path, repo_type="dataset", revision=commit)

    def request() -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        hf_raise_for_status(response := get_session().get(url, headers=headers, timeout=_SILENT_SECONDS))
        content: bytes = response.content if response.status_code == 206 else response.content[start:stop]
        if len(content) != stop - start:
            raise _CutShortError
        return content

    return _ask(repository, request)
