"""Says what a source has lost, where no segment can stand in for it."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from beam_envlog.errors import UsageError


class DroppedStepsError(UsageError):
    """A log lacks steps within its episodes, and can be read only as it was logged."""


class Loss(str):
    """A plan's note on data that a source should have, and lacks. Only a job that skips damage goes on without it."""


@runtime_checkable
class PartlyLost(Protocol):
    """A segment that can be read as long as its lost fields are not asked for."""

    def losses(self) -> Iterable[str]:
        """Names the files, without opening any."""
