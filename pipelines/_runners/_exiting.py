"""Ends a process in which Beam's threads may be stuck."""

import atexit
import os
from typing import NoReturn


def exit_at_once(status: int) -> NoReturn:
    """A normal exit would wait for ever on those threads after a failure. Beam's job servers still need stopping."""
    atexit._run_exitfuncs()
    os._exit(status)
