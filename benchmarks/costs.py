"""What our own options and awkward inputs cost, against a plain conversion in the same run."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from converting import OURS, OUT, Rows, convert, converted, cpu, relative, written
from processes import ROOT, medians, run
from workloads import HOME, shape, workload

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._read._planning import make_plan

SHAPES = ("sparse_info", "random_keys", "contacts", "wide_metadata", "int_or_float_reward", "flush_every_step")


def _labels(log: Path) -> Path:
    """A row for every episode."""
    rows = (f"{episode.id},task {episode.index % 7},{episode.index % 2}\n" for episode in open_episodes(log))
    (path := HOME / "labels.csv").write_text("episode_id,task,success\n" + "".join(rows))
    return path


def _title(call: list[object]) -> str:
    function = re.search(r"=(pad|shift)\(", str(call[-1]))
    return f"`{call[0]}` with `{function[1]}`" if function else f"`{call[0]}`"


def openpi(repeat: int) -> Rows:
    """`stats --openpi --horizon 50` on a million rows of 14 numbers in LeRobot's format, on one worker"""
    rng, dataset = np.random.default_rng(0), HOME / "joints"
    walks = (rng.normal(0, 0.01, (400, 14)).cumsum(axis=0).astype(np.float32) for _ in range(2500))
    episodes = (Episode({"observation": {"state": own}, "action": own + 0.01}, metadata={"task": "t"}) for own in walks)
    write_episodes(episodes, dataset, format="lerobot", fps=50, overwrite=True)
    yield ["actions", "CPU time", "peak memory"]
    for name, flags in (("absolute", []), ("relative", ["--relative", "0:6,7:13"])):
        call = [OURS, "stats", dataset, "--openpi", HOME / "norm_stats.json", "--horizon", 50, "--workers", 1, *flags]
        yield [name, f"{run(call).cpu:.1f} s", f"{run(call, memory=True).peak_bytes / 2**20:.0f} MiB"]


def operations(repeat: int) -> Rows:
    """Operations on cartpole, against the plain conversion, in CPU time"""
    log, saved = workload("cartpole", repeat), HOME / "statistics.json"
    saved.write_text(run([OURS, "stats", log, "--json"]).output)
    calls = [
        ["--normalize", saved],
        ["--returns-to-go"],
        ["--where", "max(abs(observation[:, 2])) < 9"],
        ["--keep-steps", "observation[:, 0] > -0.02"],
        ["--every", 2],
        ["--set", "reward=clip(reward, 0, 0.5)"],
        ["--set", "observation=pad(observation, 8)"],
        ["--set", "next=shift(observation, 1)"],
        ["--label", _labels(log)],
        ["--terminate-at", "observation[:, 0] > 0.1"],
        ["--fill", "observation"],
        ["--trim", "observation[:, 0] > -0.02"],
        ["--resample", 20, "--source-fps", 50],
        ["--transitions", 3],
        ["--stack-frames", 4],
        ["--top", "50%"],
        ["--dedupe"],
        ["--shuffle", "--num-shards", 1000],
    ]
    contenders = {_title(call): cpu(log, *call) for call in calls}
    contenders["a TFRecord source"] = cpu(converted(log, "tfrecord", "--format", "tfrecord"))
    plain, *others = medians(cpu(log), *contenders.values(), rounds=3)
    yield ["", "time"]
    yield ["plain", f"{plain:.2f} s"]
    yield from ([name, relative(plain, seconds)] for name, seconds in zip(contenders, others))


def images(repeat: int) -> Rows:
    """Atari to TFRecord, against Parquet, in CPU time"""
    log = workload("atari", repeat)
    parquet, tfrecord = medians(cpu(log), cpu(log, "--format", "tfrecord"), rounds=3)
    yield ["Parquet", "TFRecord"]
    yield [f"{parquet:.2f} s", relative(parquet, tfrecord)]


def _logged_bytes(log: Path) -> int:
    return make_plan(log).episodes.decoded_bytes


def shapes(repeat: int) -> Rows:
    """Irregular logs against their regular twin, in CPU time for each step, without start-up"""
    names = ("regular", *SHAPES)
    counts = [sum(episode.num_steps for episode in open_episodes(shape(name), fields="reward")) for name in names]
    start, *times = medians(
        cpu(ROOT / "examples" / "cartpole", "--episodes", ":1"), *(cpu(shape(name)) for name in names), rounds=3
    )
    costs = [(seconds - start) / count * 1e6 for seconds, count in zip(times, counts)]
    yield ["shape", "cost"]
    yield from ([name, f"{cost:.1f} µs, **{cost / costs[0]:.2f}**"] for name, cost in zip(names, costs))
    wide, per_byte = shape("many_fields"), (times[0] - start) / _logged_bytes(shape("regular"))
    cost = (medians(cpu(wide), rounds=3)[0] - start) / _logged_bytes(wide)
    yield ["many_fields, for each logged byte", f"{cost * 1e9:.1f} ns, **{cost / per_byte:.2f}**"]
    shards = len(list(shape("episode_per_shard").glob("*/steps.riegeli")))
    (seconds,) = medians(cpu(shape("episode_per_shard")), rounds=3)
    yield ["episode_per_shard", f"{shards / (seconds - start):,.0f} shards a second"]
    yield ["early_frames", f"{convert(shape('early_frames'), memory=True).peak_bytes / 2**20:,.0f} MiB at the peak"]


def _digest() -> str:
    digest = hashlib.sha256(repr(written()["episodes"]).encode())
    for episode in open_episodes(OUT):
        digest.update(episode.id.encode() + b"".join(column.tobytes() for column in episode.steps.values()))
    return digest.hexdigest()


def _kill_at(log: Path, seconds: float) -> None:
    """Once the job has had this much CPU time."""
    shutil.rmtree(OUT)
    job = psutil.Popen([OURS, "convert", log, "-o", OUT, "--workers", "1"], stdout=subprocess.DEVNULL, process_group=0)
    with contextlib.suppress(psutil.NoSuchProcess):
        while sum(sum(each.cpu_times()[:2]) for each in (job, *job.children())) < seconds and job.poll() is None:
            time.sleep(0.02)
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()


def resuming(repeat: int) -> Rows:
    """Atari killed 70% of the way through its episodes and resumed, and with its last shard appended, in CPU time"""
    log, shorter = workload("atari", repeat), workload("atari", repeat - 1)
    (whole,), wanted = medians(cpu(log), rounds=3), _digest()

    (start,) = medians(cpu(log, "--episodes", ":0"), rounds=3)

    def resumed() -> float:
        _kill_at(log, start + 0.7 * (whole - start))
        return convert(log, "--resume", keep=True).cpu

    def appended() -> float:
        convert(shorter)
        return convert(log, "--append", keep=True).cpu

    cells = []
    for contender in (resumed, appended):
        cells.append(relative(whole, *medians(contender, rounds=3)))
        if _digest() != wanted:
            sys.exit(f"The dataset that was {contender.__name__} differs from that of an unbroken run.")
    yield ["unbroken", "`--resume`", "`--append`"]
    yield [f"{whole:.2f} s", *cells]
