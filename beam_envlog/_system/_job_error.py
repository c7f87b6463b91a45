"""The error of a job that failed while it ran."""

from beam_envlog.errors import Error, UsageError


class JobError(Error):
    """A job failed while it ran. `details` is a traceback, where one helps."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class RefusedJobError(JobError, UsageError):
    """A wrong call that showed only while the job ran."""
