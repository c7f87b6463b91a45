"""Runs in full the tests of which the quick suite runs a seeded part, or which it runs in forks."""

import os
import re
import subprocess
import sys

from support import ROOT


def test_whole_sweeps_and_the_manual_in_new_processes():
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.thorough", path.read_text())]
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-n", "auto", "-m", "thorough", *files]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"THOROUGH": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
