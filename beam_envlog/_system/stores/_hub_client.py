"""Requests to the Hugging Face Hub. The token goes to the Hub alone, and is in no location and no message."""

import contextlib
import errno
import importlib
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

from beam_envlog._system import _cache, _installation
from beam_envlog._system.stores import _connections
from beam_envlog._system.stores._store import DeniedByStoreError, MissingInStoreError, StoreError
from beam_envlog.errors import DataWarning, UsageError

T = TypeVar("T")
_ATTEMPTS = 6
_LONGEST_WAIT_SECONDS = 330  # The Hub counts requests over five minutes.
_SILENT_SECONDS = 60
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_WHOLE_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class Place(NamedTuple):
    repository: str
    commit: str
    path: str


class File(NamedTuple):
    size: int
    digest: str


def library(module: str) -> Any:
    _installation.require("huggingface_hub", "hf://")
    return importlib.import_module(f"huggingface_hub.{module}")


def settings() -> Any:
    return library("constants")


def name_of(repository: str) -> str:
    return f"hf://datasets/{repository}"


def is_offline() -> bool:
    return bool(settings().HF_HUB_OFFLINE)


class _RefusalError(Exception):
    def __init__(self, status: int, headers: Mapping[str, str], had_token: bool) -> None:
        self.status, self.headers, self.had_token = status, headers, had_token


class _CutShortError(Exception):
    """An answer has fewer or other bytes than were asked for."""


def _is_the_hub(url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(str(settings().ENDPOINT))[:2]


def _get(url: str, **headers: str) -> Any:
    """huggingface_hub's own calls have no timeout, so only its session and its headers are used."""
    sent = library("utils").build_hf_headers(token=None if _is_the_hub(url) else False) | headers
    response = library("utils").get_session().get(url, headers=sent, timeout=_SILENT_SECONDS)
    if response.status_code >= 300:
        raise _RefusalError(response.status_code, response.headers, "authorization" in sent)
    return response


def _seconds_to_wait(headers: Mapping[str, str], attempt: int) -> float:
    stated = re.search(r"\bt=(\d+)", headers.get("RateLimit", "")) or re.fullmatch(
        r"(\d+)", headers.get("Retry-After", "")
    )
    return min(int(stated[1]) + 0.5 if stated else 10 * 2.0**attempt, _LONGEST_WAIT_SECONDS)


def _ask(repository: str, call: Callable[[], T]) -> T:
    name = name_of(repository)
    for attempt in range(_ATTEMPTS):
        is_last, seconds = attempt == _ATTEMPTS - 1, 0.25 * 2**attempt
        try:
            return _connections.waiting_for(name, call)
        except _RefusalError as refusal:
            if is_last or (refusal.status != 429 and refusal.status < 500):
                raise _explained(name, refusal) from None
            if refusal.status == 429:
                seconds = _seconds_to_wait(refusal.headers, attempt)
                message = f"{name}: the Hub's limit on requests is reached, so this waits for {seconds:.0f} s."
                warnings.warn(f"{message} The limit is higher if you {_LOG_IN}.", DataWarning, stacklevel=1)
        except Exception as error:
            # The types depend on the HTTP library, which differs between releases of huggingface_hub.
            is_of_the_network = type(error).__module__.startswith(("httpx", "httpcore", "requests"))
            if not is_of_the_network and not isinstance(error, _CutShortError):
                raise
            if is_last:  # The error's own text may hold a signed address.
                raise StoreError(errno.EIO, f"The Hub did not answer ({type(error).__name__})", name) from None
        time.sleep(seconds)
    raise AssertionError


def _explained(name: str, refusal: _RefusalError) -> Exception:
    status, code = refusal.status, refusal.headers.get("X-Error-Code")
    if code == "GatedRepo":
        return UsageError(f"{name}: this dataset is gated. Accept its terms on its page, and {_LOG_IN}.")
    if code == "RevisionNotFound":
        return UsageError(f"{name}: it has no such branch, tag or commit. Check what follows the @.")
    if code == "EntryNotFound":
        return MissingInStoreError(errno.ENOENT, "No such file", name)
    if status == 401 and refusal.had_token and code != "RepoNotFound":
        return UsageError(
            f"{name}: the Hub refuses your token, which is invalid or has expired. Replace HF_TOKEN, or log in again "
            "with `hf auth login`. A public dataset needs no token."
        )
    if status in (401, 404):
        return UsageError(
            f"{name}: there is no such dataset, or it is private. Check its name. If it is private, {_LOG_IN}."
        )
    said = refusal.headers.get("X-Error-Message", "").rstrip(".")[:300]
    failure = DeniedByStoreError if status in (402, 403) else StoreError
    error = failure(errno.EIO, f"The Hub answered {status}{f' ({said})' * bool(said)}", name)
    if status == 402:
        error.remedy = "Your download allowance is used up. Wait for it to renew, or raise it in your account."
    elif status == 403 and refusal.had_token:
        error.remedy = "Give your token the permission to read this dataset, in its settings on the Hub."
    elif status == 403:
        error.remedy = f"To be let in, {_LOG_IN}."
    return error


def _api(repository: str, *parts: str) -> str:
    try:
        library("utils").validate_repo_id(repository)
    except ValueError:
        cause = "this is no name of a dataset. Write it as hf://datasets/USER/NAME."
        raise UsageError(f"{name_of(repository)}: {cause}") from None
    return "/".join([settings().ENDPOINT, "api", "datasets", repository, *filter(None, parts)])


def _json(repository: str, url: str) -> tuple[Any, str | None]:
    """The answer, and the address of its next page."""

    def request() -> tuple[Any, str | None]:
        response = _get(url)
        try:
            return response.json(), response.links.get("next", {}).get("url")
        except ValueError:
            raise _CutShortError from None

    return _ask(repository, request)


def revisions(repository: str) -> set[str]:
    """The names of its branches and tags."""
    found = _json(repository, _api(repository, "refs"))[0]
    return {ref["name"] for kind in ("branches", "tags") for ref in found.get(kind, ())}


def commit_of(repository: str, revision: str) -> str:
    # Without `expand`, the answer would list every file.
    return str(_json(repository, _api(repository, "revision", quote(revision, safe="")) + "?expand=sha")[0]["sha"])


def listed(folder: Place, is_recursive: bool) -> Iterator[tuple[str, File | None]]:
    """The paths in a folder, with None for a folder. It gives nothing for a file, or a path that is not there."""
    first = _api(folder.repository, "tree", folder.commit, quote(folder.path))
    url: str | None = f"{first}?recursive={str(is_recursive).lower()}"
    with contextlib.suppress(MissingInStoreError):
        while url:
            page, url = _json(folder.repository, url)
            for item in page:
                is_file = item["type"] == "file"
                yield item["path"], File(item["size"], (item.get("lfs") or item)["oid"]) if is_file else None


def read(file: Place, start: int, stop: int) -> tuple[bytes, int]:
    """These bytes, as far as the file has them, and its size.

    The Hub rations the requests that lead to a file's signed address, which serves any range until it expires.
    """
    url = f"{settings().ENDPOINT}/datasets/{file.repository}/resolve/{file.commit}/{quote(file.path)}"
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

    def fetch() -> Any:
        if signed := _cache.indexes.get(url):
            try:
                return _get(signed, **headers)
            except _RefusalError:
                _cache.indexes.discard(url)
        response = _get(url, **headers)
        if not _is_the_hub(signed := str(response.url)):
            _cache.indexes.put(url, signed, len(signed))
        return response

    def request() -> tuple[bytes, int]:
        try:
            response = fetch()
        except _RefusalError as refusal:
            if refusal.status == 416 and not start:  # An empty file has no range.
                return b"", 0
            raise
        content: bytes = response.content
        if response.status_code != 206:
            return content[start:stop], len(content)
        stated = _WHOLE_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not stated or int(stated[1]) != start or len(content) != min(stop, int(stated[2])) - start:
            raise _CutShortError
        return content, int(stated[2])

    return _ask(file.repository, request)
