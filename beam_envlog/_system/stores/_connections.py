"""Connections to object stores that neither give up on slow work nor wait without end."""

import datetime
import functools
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from beam_envlog.errors import DataWarning, UsageError

T = TypeVar("T")
_RETRY_SECONDS = 60
_S3_ATTEMPTS = 8  # The random pauses between this many attempts add up to about as long.
_SILENT_SECONDS = 60  # A request may go this long without a byte.
_SILENT_COPY_SECONDS = 3600  # A store says nothing while it copies.
_QUIET_WAIT_SECONDS = 10


@functools.lru_cache(maxsize=32)
def _connect(bucket_uri: str, name: str, copies: bool, process: int) -> Any:  # A fork must not share a connection.
    import pyarrow.fs

    try:
        store = pyarrow.fs.FileSystem.from_uri(bucket_uri)[0]
    except (OSError, ValueError) as error:
        cause = str(error).replace(bucket_uri, name)
        raise UsageError(f"{name}: cannot reach the bucket ({cause}). Check its name.") from None
    rebuild, (options,) = store.__reduce__()  # A URI cannot give these options.
    if store.type_name == "s3":
        # Otherwise parts pile up in memory while the store is slower than the encoder.
        options["background_writes"] = False
        options["allow_delayed_open"] = True  # A small file then takes one request, not three.
        options["request_timeout"] = _SILENT_COPY_SECONDS if copies else _SILENT_SECONDS
        options["retry_strategy"] = pyarrow.fs.AwsStandardS3RetryStrategy(_S3_ATTEMPTS)
    else:
        options["retry_time_limit"] = options.get("retry_time_limit") or datetime.timedelta(seconds=_RETRY_SECONDS)
    return rebuild(options)


def connect(bucket_uri: str, name: str, copies: bool = False) -> Any:
    return _connect(bucket_uri, name, copies, os.getpid())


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
