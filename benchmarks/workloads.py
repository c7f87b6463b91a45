"""The logs that the benchmarks read. They are recorded once, and made larger with links to their shard."""

import os
import shutil
from pathlib import Path

from processes import ROOT, python, run

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "beam_envlog", "workloads")
NAMES = ("cartpole", "walker", "atari")


def workload(name: str, repeat: int) -> Path:
    recorded = HOME / "recorded"
    if not (recorded / "ready").exists():
        shutil.rmtree(recorded, ignore_errors=True)
        run([*python("envlogger"), ROOT / "benchmarks" / "record_workloads.py", recorded])
        (recorded / "ready").touch()
    return repeated(recorded / name, repeat)


def _made(target: Path, environment: str, script: str, *arguments: object) -> Path:
    if not target.with_suffix(".ready").exists():
        shutil.rmtree(target, ignore_errors=True)
        helpers = f"PYTHONPATH={ROOT / 'tests' / 'recording'}"
        run(["env", helpers, "NO_GCE_CHECK=true", *python(environment), ROOT / "benchmarks" / script, *arguments])
        target.with_suffix(".ready").touch()
    return target


def shape(name: str) -> Path:
    return _made(HOME / "shapes" / name, "envlogger", "record_shapes.py", HOME / "shapes", name)


def robot() -> Path:
    return _made(HOME / "robot", "tfds", "make_robot_workload.py", HOME / "robot")


def repeated(log: Path, times: int) -> Path:
    """A log with `times` shards that are each the first of `log`, as record_workloads.py --repeat makes."""
    target = HOME / f"{log.name}-{times}"
    if not (target / "metadata.riegeli").exists():
        shutil.rmtree(target, ignore_errors=True)
        shard = source = min(log.glob("*/steps.riegeli")).parent
        for number in range(times):
            copy = target / f"{shard.name}{number:06d}"
            if number % 10_000:  # a file can have only so many links
                shutil.copytree(source, copy, copy_function=os.link)
            else:
                source = shutil.copytree(shard, copy)
        shutil.copy(log / "metadata.riegeli", target)
    return target
