"""Addresses on object stores, and connections that neither give up on slow work nor wait without end."""

import datetime
import errno
import functools
import os
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from beam_envlog.errors import DataWarning, UsageError

T = TypeVar("T")
# A bucket's name has no colon, so one before the first slash starts a secret, which may hold anything.
URI = re.compile(
    r"(?P<scheme>[a-z][a-z0-9]+)://(?P<user>[^/@:]*:.*?@(?=[\w.-]+(?:[/?]|$))|[^/@]*@)?(?P<path>.*?)(?P<query>\?[a-z_]+=.*)?",
    re.DOTALL | re.IGNORECASE,
)
_RETRY_SECONDS = 60
_S3_ATTEMPTS = 8  # whose random pauses add up to about as long
_SILENT_SECONDS = 60  # for which a request may go without a byte
_SILENT_COPY_SECONDS = 3600  # a store says nothing while it copies
_QUIET_WAIT_SECONDS = 10


def normalised(uri: re.Match[str]) -> str:
    scheme, path = uri["scheme"].lower(), re.sub("/+", "/", uri["path"]).strip("/")
    if scheme not in ("gs", "s3"):
        raise UsageError(f"{scheme}://{path}: {scheme}:// is not supported. Use a local path, gs:// or s3://.")
    user = (
        ":".join(quote(unquote(part), safe="") for part in uri["user"][:-1].split(":", 1)) + "@" if uri["user"] else ""
    )
    return f"{scheme}://{user}{path}{uri['query'] or ''}"


@functools.lru_cache(maxsize=32)
def _connect(bucket_uri: str, name: str, copies: bool, process: int) -> Any:  # a fork must not share a connection
    import pyarrow.fs

    try:
        store = pyarrow.fs.FileSystem.from_uri(bucket_uri)[0]
    except (OSError, ValueError) as error:
        cause = str(error).replace(bucket_uri, name)
        raise UsageError(f"{name}: cannot reach the bucket ({cause}). Check its name.") from None
    rebuild, (options,) = store.__reduce__()  # a URI cannot give these options
    if store.type_name == "s3":
        options["background_writes"] = False  # or parts pile up in memory while the store is slower than the encoder
        options["allow_delayed_open"] = True  # a small file then takes one request, not three
        options["request_timeout"] = _SILENT_COPY_SECONDS if copies else _SILENT_SECONDS
        options["retry_strategy"] = pyarrow.fs.AwsStandardS3RetryStrategy(_S3_ATTEMPTS)
    else:
        options["retry_time_limit"] = options.get("retry_time_limit") or datetime.timedelta(seconds=_RETRY_SECONDS)
    return rebuild(options)


def connect(bucket_uri: str, name: str, copies: bool = False) -> Any:
    return _connect(bucket_uri, name, copies, os.getpid())


def kind(store: Any, path: str) -> str | None:
    import pyarrow.fs

    found = {"File": "file", "Directory": "folder"}.get(store.get_file_info(path).type.name)
    if found is None and store.type_name == "gcs":  # pyarrow also says so if its listing failed; this one raises
        return "folder" if store.get_file_info(pyarrow.fs.FileSelector(path, allow_not_found=True)) else None
    return found


def open_file(store: Any, path: str) -> Any:
    file = store.open_input_file(path)
    if file.closed:  # which is how pyarrow says that a fetch from Google failed, and would be taken for damage
        store.open_input_stream(path, compression=None).close()  # for the cause
        raise OSError(errno.EAGAIN, "The store did not send the file")
    return file


def read(store: Any, path: str, start: int, stop: int | None) -> bytes:
    """Gives less if the file ends before `stop`."""
    if store.type_name == "gcs" and start == 0:  # the one case in which pyarrow does not first ask for the size
        with store.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read(stop))
    with open_file(store, path) as file:
        return bytes(file.read_at(max(0, (file.size() if stop is None else stop) - start), min(start, file.size())))


def write(store: Any, path: str, content: bytes) -> None:
    with store.open_output_stream(path, compression=None) as stream:
        stream.write(content)


def waiting_for(name: str, call: Callable[[], T]) -> T:
    """Makes the call on another thread, as pyarrow does not notice Ctrl-C, and says so if it takes long."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([outcome], _QUIET_WAIT_SECONDS).done:
        bucket = "/".join(name.split("/")[:3])
        warnings.warn(f"Waiting for {bucket}, which is slow to answer or is failing.", DataWarning, stacklevel=1)
    return outcome.result()
