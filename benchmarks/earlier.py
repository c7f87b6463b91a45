"""The checkout beside an earlier commit, run in turn. Unlike a ratio to a codec, this holds from machine to machine."""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import footage
from converting import OUT, Rows
from processes import ROOT, medians, run
from workloads import HOME, NAMES, repeated, shape, workload

COMMIT = "dead380"  # The flag --commit replaces it.
_ROUNDS = 5


@functools.cache
def _built(commit: str) -> Path:
    """The folder in which that commit's package is installed, without its dependencies."""
    name = subprocess.check_output(["git", "-C", ROOT, "rev-parse", f"{commit}^{{commit}}"], text=True).strip()
    if not (target := HOME / "commits" / name).exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["git", "-C", ROOT, "archive", "-o", f"{folder}/sources.tar", name], check=True)
            shutil.unpack_archive(f"{folder}/sources.tar", folder)
            run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", f"{folder}/built", folder])
            shutil.move(f"{folder}/built", target)
    return target


def command(is_earlier: bool) -> list[object]:
    path = [f"PYTHONPATH={_built(COMMIT)}"] if is_earlier else []
    return ["env", *path, sys.executable, "-P", "-m", "beam_envlog.pipelines"]


def _converting(is_earlier: bool, source: Path, *flags: object) -> list[object]:
    shutil.rmtree(OUT, ignore_errors=True)
    return [*command(is_earlier), "convert", source, "-o", OUT, "--workers", 1, *flags]


def _cpu(*job: object) -> Callable[[], float]:
    return lambda: run(_converting(*job)).cpu


def _logs(repeat: int) -> Iterator[tuple[str, Path]]:
    for name in NAMES:
        yield name, workload(name, max(1, repeat // 5) if name == "atari" else repeat)
    yield "a flush after every step", repeated(shape("flush_every_step"), max(1, repeat // 10))


def commit(repeat: int) -> Rows:
    """Conversions on one worker against an earlier commit, in CPU time of the whole process"""
    yield ["job", COMMIT, "the checkout"]
    jobs: dict[str, tuple[object, ...]] = {f"{name} to Parquet": (log,) for name, log in _logs(repeat)}
    jobs["walker to TFRecord"] = (workload("walker", repeat), "--format", "tfrecord")
    jobs["cartpole, filtered and shuffled"] = (
        workload("cartpole", repeat),
        "--where",
        "total_reward > 20",
        "--shuffle",
    )
    jobs["footage to LeRobot"] = (footage.made_up(), "--format", "lerobot")
    for name, job in jobs.items():
        then, now = medians(_cpu(True, *job), _cpu(False, *job), rounds=_ROUNDS)
        yield [name, f"{then:.2f} s", f"{now:.2f} s, **{now / then:.2f}**"]


def instructions(repeat: int) -> Rows:
    """The same for logs in instructions, which no other process can change. It needs valgrind"""
    yield ["workload", COMMIT, "the checkout"]

    def count(is_earlier: bool, log: Path) -> int:
        with tempfile.TemporaryDirectory() as folder:
            counting = ["valgrind", "--trace-children=yes", "--tool=cachegrind", "--cache-sim=no"]
            run([*counting, f"--cachegrind-out-file={folder}/%p", *_converting(is_earlier, log)])
            totals = (re.search(r"^summary: (\d+)", file.read_text(), re.M) for file in Path(folder).iterdir())
            return sum(int(total[1]) for total in totals if total)

    for name, log in _logs(repeat):
        then, now = count(True, log), count(False, log)
        yield [name, f"{then / 1e9:.1f} G", f"{now / 1e9:.1f} G, **{now / then:.2f}**"]
