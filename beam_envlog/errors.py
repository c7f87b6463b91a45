"""The errors and the warning that this package raises. Each message names the file, the cause and the remedy."""

import difflib
from collections.abc import Iterable

_SKIP_ADVICE = "Use `skip_damaged=True` to convert the rest."


class Error(Exception):
    """Base of every error that comes from data, files or options rather than from a bug."""


class UsageError(Error, ValueError):
    """A wrong call: a path that holds no episodes, a bad expression, options that contradict each other."""


class DamageError(Error):
    """Stored data fails a checksum, cannot be parsed or is past a limit."""


class DataWarning(UserWarning):
    """The data was read or written, but not in the plainest way."""


class _MalformedError(Exception):
    """A parser's complaint, before the file's name is known. The text completes "the chunk at byte N ..."."""


def _suggestion(name: str, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the valid name nearest to `name`, or else lists the valid ones."""
    names = sorted(set(valid))
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The names are: {', '.join(names[:20])}{', ...' * (len(names) > 20)}." if names else "There are none."


class JobError(Error):
    """A job failed while it ran. `details` is a traceback, where one helps."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class RefusedJobError(JobError, UsageError):
    """A wrong call that showed only while the job ran."""
