"""The ways a job ends early, each put into one message."""

import atexit
import errno
import os
import traceback
from typing import NoReturn

from beam_envlog._system.stores._store import StoreError
from beam_envlog.errors import Error, JobError, RefusedJobError, UsageError


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM."""


def _describe_os_error(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{place}{error.strerror}. Free some space, or write to another disk."
    remedy = "Check its permissions." if isinstance(error, PermissionError) else "Check the path, and try again."
    remedy = error.remedy if isinstance(error, StoreError) else remedy
    return f"{place}{str(error.strerror or error).rstrip('.')}. {remedy}"


def _original(error: BaseException) -> BaseException:
    """Beam raises a copy, with the name of its step added."""
    while getattr(error, "_tagged_with_step", False) and error.__context__:
        error = error.__context__
    return error


def as_job_error(error: BaseException) -> JobError:
    return (RefusedJobError if isinstance(_original(error), UsageError) else JobError)(*describe(error))


def describe(error: BaseException) -> tuple[str, str]:
    """The message and details of a `JobError` for any exception."""
    if isinstance(error := _original(error), Error):
        return str(error), getattr(error, "details", "")
    if isinstance(error, OSError):
        return _describe_os_error(error), ""
    if isinstance(error, MemoryError):
        return "Out of memory. Use `max_episode_steps=`, `fields=` or fewer `workers=`.", ""
    return f"Unexpected {error!r}. Please report this.", "".join(traceback.format_exception(error))


def exit_at_once(status: int) -> NoReturn:
    """A normal exit would wait for ever on those threads after a failure. Beam's job servers still need stopping."""
    atexit._run_exitfuncs()
    os._exit(status)
