"""The ways a job ends early, each put into one message."""

import errno
import re
import traceback

from beam_envlog._system import _files
from beam_envlog.errors import Error


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM."""


class JobError(Error):
    """A job failed while it ran. `details` is a traceback, where one helps."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def _store_remedy(error: BaseException) -> str | None:
    """pyarrow gives a store's own code for an error only in its text."""
    if not _files.is_store_error(error):
        return None
    if re.search("ACCESS_DENIED|ACCESS_KEY|SIGNATURE|Token|PERMISSION_DENIED|UNAUTHENTICATED", str(error)):
        return "Check the credentials, and what they allow on the bucket."
    if re.search("NO_SUCH_BUCKET|bucket does not exist", str(error)):
        return "Create the bucket, or check its name."
    return "Check the address and the network, and try again."


def _describe_os_error(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{place}{error.strerror}. Free some space, or write to another disk."
    remedy = "Check its permissions." if isinstance(error, PermissionError) else "Check the path, and try again."
    remedy = _store_remedy(error) or remedy
    return f"{place}{str(error.strerror or error).rstrip('.')}. {remedy}"


def describe(error: BaseException) -> tuple[str, str]:
    """The message and details of a `JobError` for any exception."""
    while getattr(error, "_tagged_with_step", False) and error.__context__:  # Beam's copy, with the step's name added
        error = error.__context__
    if isinstance(error, Error):
        return str(error), getattr(error, "details", "")
    if isinstance(error, OSError):
        return _describe_os_error(error), ""
    if remedy := _store_remedy(error):
        return f"The object store failed: {error}. {remedy}", ""
    if isinstance(error, MemoryError):
        return "Out of memory. Use `max_episode_steps=`, `fields=` or fewer `workers=`.", ""
    return f"Unexpected {error!r}. Please report this.", "".join(traceback.format_exception(error))
