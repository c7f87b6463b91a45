"""Runs `beam-envlog view`."""

import contextlib
import os
import subprocess

from support import COMMAND


@contextlib.contextmanager
def view(*arguments, cwd):
    """Gives the address. The server must end cleanly when it is told to."""
    variables = {
        name: value for name, value in os.environ.items() if name not in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    }
    command = [*COMMAND, "view", *map(str, arguments)]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True, cwd=cwd, env=variables) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, process.stderr.read()
            yield address
        finally:
            process.terminate()
            errors = process.communicate(timeout=30)[1]
        assert (process.returncode, "Traceback" in errors) == (0, False), errors
