"""Measures this package beside what it replaces, in one run, and prints Markdown tables. Linux only.

Our times are medians of several runs. A baseline that takes many seconds runs once.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import costs
import earlier
import limits
import on_dask
import parquet_access
import raw_recordings
import ros_bags
import scores
import stores
import trainers
import training_epochs
import training_samples
import updates
import viewing
from converting import HERE, OURS, OUT, Rows, against, convert, cpu, relative, timed, written
from processes import ROOT, medians, python, run
from workloads import HOME, NAMES, repeated, workload


def baseline(environment: str, script: str, log: Path, cores: int | None = None) -> float:
    shutil.rmtree(OUT, ignore_errors=True)
    return run([*python(environment), HERE / script, log, OUT], cores).cpu


def read(way: str, log: Path, cores: int, *limit: int) -> tuple[float, float, int]:
    """CPU seconds for the whole process, seconds for the reading alone, and the steps read."""
    result = run(
        [*python("envlogger" if way == "envlogger" else "ours"), HERE / "read_log.py", way, log, *limit], cores
    )
    steps, seconds = result.output.split()
    return result.cpu, float(seconds), int(steps)


def reading_time(way: str, log: Path, cores: int, steps: int, whole_process: bool) -> Callable[[], float]:
    def measure() -> float:
        whole, inner, found = read(way, log, cores)
        if found != steps:
            sys.exit(f"{way} read {found} steps of {log}, and EnvLogger {steps}")
        return whole if whole_process else inner

    return measure


def parquet(repeat: int) -> Rows:
    """Converting to Parquet on one worker, in CPU time"""
    yield ["workload", "steps", "baseline", "beam_envlog", "ten times the data, against ten times the baseline"]
    for name in NAMES:
        theirs = baseline("envlogger", "baseline_convert.py", workload(name, repeat))
        (ours,) = medians(cpu(workload(name, repeat)), rounds=3)
        steps, larger = written()["steps"], cpu(workload(name, 10 * repeat))()
        yield [name, f"{steps:,}", f"{theirs:.1f} s", against(theirs, ours), against(10 * theirs, larger)]


def reading(repeat: int) -> Rows:
    """Reading every step on one core, in CPU time"""
    yield ["workload", "EnvLogger", "`Reader`", "`open_episodes`"]
    for name in NAMES:
        log = workload(name, repeat)
        theirs, _, steps = read("envlogger", log, 1)
        stepwise, whole = medians(*(reading_time(way, log, 1, steps, True) for way in ("reader", "episodes")), rounds=3)
        yield [name, f"{theirs:.1f} s", against(theirs, stepwise), against(theirs, whole)]


def limit(repeat: int) -> Rows:
    """`open_episodes` on one core, against the time to decompress the log's Brotli and do nothing else"""
    yield ["workload", "Brotli", "ours, both without start-up"]
    for name in NAMES:
        log, pieces = workload(name, repeat), HOME / "pieces"
        steps = read("episodes", log, 1)[2]
        run([*python("ours"), HERE / "extract_brotli.py", log, pieces])
        contenders = (("brotli", pieces), ("episodes", log))
        low, ours = medians(*(reading_time(*way, 1, steps, False) for way in contenders), rounds=3)
        pieces.unlink()
        yield [name, f"{low:.2f} s", relative(low, ours)]


def threads(repeat: int) -> Rows:
    """`open_episodes` on threads, from opening to the last step"""
    yield ["workload", "one thread on one core", "two threads on two", "two processes on two"]
    for name in NAMES[1:]:
        log = workload(name, repeat)
        steps = read("episodes", log, 1)[2]
        # Processes share no GIL, so they show what the machine's second core can give.
        ways = (("episodes", 1), ("threads", 2), ("processes", 2))
        one, *two = medians(*(reading_time(way, log, cores, steps, False) for way, cores in ways), rounds=9)
        yield [name, f"{one:.2f} s", *(against(one, seconds) for seconds in two)]


def loading(repeat: int) -> Rows:
    """Loading 100,000 CartPole episodes on one core, in CPU time"""
    yield ["EnvLogger", "`Reader`", "`open_episodes`"]
    log = workload("cartpole", 25)
    theirs, stepwise, whole = (read(way, log, 1, 100_000)[0] for way in ("envlogger", "reader", "episodes"))
    yield [f"{theirs:.1f} s", against(theirs, stepwise), against(theirs, whole)]


def sampling(repeat: int) -> Rows:
    """Steps a second in batches of 64 sequences of 20, on data that fits the buffer"""
    yield ["workload", "Reverb's `TrajectoryDataset`", "`sample_batches`"]
    for name, episodes in (("walker", 30), ("atari", 9)):
        output = run([*python("reverb"), HERE / "sample_batches.py", workload(name, 1), episodes]).output
        theirs, ours = map(float, output.split()[-2:])
        yield [name, f"{theirs:,.0f}", f"{ours:,.0f}, **{ours / theirs:.1f}x**"]


def tfrecord(repeat: int) -> Rows:
    """Converting walker to TFRecord on one core, in CPU time"""
    yield ["TFDS's converter", "beam_envlog"]
    theirs = baseline("tfds", "tfds_convert.py", workload("walker", repeat), cores=1)
    yield [
        f"{theirs:.1f} s",
        against(theirs, *medians(cpu(workload("walker", repeat), "--format", "tfrecord", cores=1))),
    ]


def shuffling(repeat: int) -> Rows:
    """Shuffling atari into 3 files on 2 workers"""
    yield ["plain conversion", "shuffled", "shuffled / plain", "peak memory of all processes"]
    log, flags = workload("atari", repeat), ("--shuffle", "--num-shards", 3)
    plain, shuffled = medians(timed(log, workers=2), timed(log, *flags, workers=2), rounds=3)
    peak = convert(log, *flags, workers=2, memory=True).peak_bytes
    yield [f"{plain:.2f} s", f"{shuffled:.2f} s", f"**{shuffled / plain:.2f}**", f"{peak / 2**30:.2f} GiB"]


def scaling(repeat: int) -> Rows:
    """Ten times the data on two workers: memory, and by the clock against one worker"""
    yield ["workload", "peak memory", "one worker", "two workers", "two commands, each with half of the data"]
    for name in NAMES:
        small, half, large = (workload(name, times * repeat) for times in (1, 5, 10))
        low, high = (convert(log, workers=2, memory=True).peak_bytes / 2**20 for log in (small, large))
        halves = [[OURS, "convert", half, "-o", OUT / str(number), "--workers", 1] for number in range(2)]

        def apart(commands: list[list[object]] = halves) -> float:
            shutil.rmtree(OUT, ignore_errors=True)
            with ThreadPoolExecutor(2) as pool:
                return max(result.seconds for result in pool.map(run, commands))

        one, *two = medians(timed(large), timed(large, workers=2), apart, rounds=1 if name == "atari" else 3)
        growth = f"{low:.0f} to {high:.0f} MiB, **{high / low:.2f}x**"
        yield [name, growth, f"{one:.1f} s", *(against(one, seconds) for seconds in two)]


def shards(repeat: int) -> Rows:
    """Many shard folders of two episodes, on 2 workers, under a limit of 256 open files"""
    yield ["shards", "episodes written", "time", "peak memory"]
    for count in (10_000, 100_000):
        log = repeated(ROOT / "tests" / "data" / "recorded" / "envlogger-1.2" / "many_shards", count)
        result = convert(log, workers=2, open_files=256, memory=True)
        episodes = written()["episodes"]["written"]
        yield [f"{count:,}", f"{episodes:,}", f"{result.seconds:.1f} s", f"{result.peak_bytes / 2**20:.0f} MiB"]


def example(repeat: int) -> Rows:
    """The README's example, whole process"""
    yield ["time"]
    yield [f"{medians(timed(ROOT / 'examples' / 'cartpole'))[0]:.2f} s"]


def main() -> None:
    every = (parquet, reading, limit, threads, loading, sampling, tfrecord, shuffling, scaling, shards, example)
    own = (limits.logs, limits.video, costs.operations, costs.openpi, costs.images, costs.shapes, costs.resuming)
    others = (parquet_access.access, trainers.lerobot, trainers.minari, stores.latency, on_dask.dask, viewing.view)
    training = (
        training_epochs.epochs,
        training_samples.samples,
        training_samples.transitions,
        training_samples.many_episodes,
    )
    raw = (raw_recordings.raw, raw_recordings.aloha, ros_bags.bags)
    kept = (updates.keys, updates.updating, updates.updating_v21)
    paired = (scores.scores, earlier.commit, earlier.instructions)
    sections = {section.__name__: section for section in (*every, *own, *others, *training, *raw, *kept, *paired)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}; by default all")
    parser.add_argument("--repeat", type=int, default=10, help="how many shards each workload has")
    parser.add_argument("--commit", default=earlier.COMMIT, help="what commit and instructions compare with")
    flags = parser.parse_args()
    earlier.COMMIT = flags.commit
    HOME.mkdir(parents=True, exist_ok=True)
    for name in flags.sections or sections:
        if name not in sections:
            parser.error(f"there is no section {name}")
        print(f"\n### {sections[name].__doc__}\n")
        for number, row in enumerate(sections[name](flags.repeat)):
            print(f"| {' | '.join(row)} |" + f"\n|{'---|' * len(row)}" * (number == 0), flush=True)
    shutil.rmtree(OUT, ignore_errors=True)


if __name__ == "__main__":
    main()
