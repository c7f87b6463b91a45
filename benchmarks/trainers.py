"""LeRobot's and Minari's formats, against those libraries."""

import shutil
from pathlib import Path

from converting import HERE, OUT, Rows, against, convert, converted, cpu, relative, timed
from processes import medians, python, run
from workloads import HOME, robot, workload

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._model._block import merge
from beam_envlog._model._episode import block_of

LEROBOT = ("--format", "lerobot", "--fps", 10)


def lerobot(repeat: int) -> Rows:
    """The robot workload to LeRobot, against only decoding its JPEGs and encoding AV1, in CPU time"""
    parquet, videos = converted(robot(), "robot-parquet"), converted(robot(), "robot-lerobot", *LEROBOT)

    def baseline(environment: str, way: str) -> float:
        shutil.rmtree(OUT, ignore_errors=True)
        return run([*python(environment), HERE / "baseline_lerobot.py", way, parquet, OUT]).cpu

    floor, loop, ours = baseline("ours", "floor"), baseline("lerobot", "loop"), convert(robot(), *LEROBOT)
    filtering = cpu(videos, "--where", "index % 10 > 0", "--format", "lerobot")
    copied, filtered = medians(cpu(robot(), *LEROBOT, "--video", "copy"), filtering, rounds=3)
    yield ["", "time"]
    yield ["that floor", f"{floor:.1f} s"]
    yield ["LeRobot's `add_frame` loop", relative(floor, loop)]
    yield ["ours, as AV1", f"{relative(floor, ours.cpu)}; {loop / ours.cpu:.1f}x faster than the loop"]
    yield ["`--video copy`", relative(floor, copied)]
    yield ["filtering a LeRobot dataset into another", relative(floor, filtered)]
    peak = convert(robot(), *LEROBOT, workers=2, memory=True).peak_bytes / 2**30
    two = against(ours.seconds, timed(robot(), *LEROBOT, workers=2)())
    yield ["two workers against one, by the clock", f"{two}; {peak:.2f} GiB at the peak"]
    peak = convert(_as_two_episodes(parquet), *LEROBOT, workers=2, memory=True).peak_bytes / 2**30
    yield ["the same steps as two episodes of 2,000, on two workers", f"{peak:.2f} GiB at the peak"]


def _as_two_episodes(dataset: Path) -> Path:
    blocks = [block_of(episode) for episode in open_episodes(dataset)]
    halves = (merge(blocks[start : start + len(blocks) // 2]).columns for start in (0, len(blocks) // 2))
    joined = (Episode({name: own[name] for name in own if not name.startswith("is_")}) for own in halves)
    write_episodes(joined, HOME / "robot-long", format="tfrecord", overwrite=True)
    return HOME / "robot-long"


def minari(repeat: int) -> Rows:
    """Two shards of cartpole as a Minari dataset, in CPU time: our whole process, against Minari's calls alone"""
    log = workload("cartpole", 2)
    dataset = converted(log, "cartpole-v0", "--format", "minari")
    shutil.rmtree(scratch := HOME / "minari", ignore_errors=True)
    theirs = run([*python("minari"), HERE / "baseline_minari.py", dataset / "data", scratch]).output.split()[-2:]
    reading = [*python("ours"), HERE / "read_log.py", "episodes", scratch / "copy-v0"]
    ours = medians(cpu(log, "--format", "minari"), lambda: run(reading).cpu, rounds=3)
    yield ["", "Minari", "beam_envlog"]
    for name, before, now in zip(("writing", "reading"), map(float, theirs), ours):
        yield [name, f"{before:.1f} s", against(before, now)]
