"""Runs scripts in the environments of the heavy consumers, which cannot share one."""

import functools
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

from support import ROOT

SCRIPTS = Path(__file__).parent / "scripts"
OFFLINE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}


@functools.cache
def python(name):
    if name.startswith("envlogger-"):
        return [ROOT / "tests" / "recording" / "with-envlogger", name.removeprefix("envlogger-")]
    if name.startswith(("lerobot", "minari", "together", "torchcodec")):
        return [ROOT / "tests" / "recording" / "with-peer", name]
    return [Path(subprocess.check_output([ROOT / ".ci" / "environment", name], text=True).strip(), "bin", "python")]


def run(name, script, *arguments):
    variables = os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "benchmarks")])}
    command = [*python(name), script, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=variables, cwd=tempfile.gettempdir()
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def ask(name, script, *arguments):
    """Runs one of `scripts/`, which pickles its answer into the file that is its first argument."""
    with tempfile.TemporaryDirectory() as folder:
        run(name, SCRIPTS / script, Path(folder, "answer"), *arguments)
        return pickle.loads(Path(folder, "answer").read_bytes())
