"""Our conversions over their limit, which is the time that the codecs alone would take."""

from collections.abc import Callable
from pathlib import Path

import footage
from converting import HERE, OURS, OUT, Rows, convert, cpu, relative
from processes import ROOT, medians, python, run
from workloads import HOME, NAMES, workload

_ROUNDS = 3


def alone(work: str, dataset: Path) -> Callable[[], float]:
    return lambda: float(run([*python("ours"), HERE / "codecs_alone.py", work, dataset]).output)


def start_up() -> float:
    return convert(ROOT / "examples" / "cartpole", "--episodes", ":1").cpu


def logs(repeat: int) -> Rows:
    """Logs to Parquet over their limit, in CPU time without start-up"""
    yield ["workload", "Brotli alone", "Arrow's writer alone", "ours, over their sum"]
    for name in NAMES:
        log, pieces = workload(name, repeat // 2 if name == "atari" else 3 * repeat), HOME / "pieces"
        run([*python("ours"), HERE / "extract_brotli.py", log, pieces])

        def brotli(pieces: Path = pieces) -> float:
            return float(run([*python("ours"), HERE / "read_log.py", "brotli", pieces]).output.split()[1])

        start, ours, arrow, unpacking = medians(start_up, cpu(log), alone("parquet", OUT), brotli, rounds=_ROUNDS)
        pieces.unlink()
        yield [name, f"{unpacking:.2f} s", f"{arrow:.2f} s", relative(unpacking + arrow, ours - start)]


def video(repeat: int) -> Rows:
    """Video over its limit, in CPU time without start-up"""
    resize, lerobot, columns = ("--resize", "224x224"), ("--format", "lerobot"), []
    for dataset in (every := footage.every()).values():
        start, decoding, transcoding, *ours = medians(
            start_up,
            alone("decode", dataset),
            alone("transcode", dataset),
            lambda dataset=dataset: run([OURS, "stats", dataset, "--workers", 1]).cpu,
            cpu(dataset, *lerobot, *resize, "--images", "jpeg", "--video", "copy"),
            cpu(dataset, *lerobot),
            cpu(dataset, *lerobot, *resize),
            cpu(dataset, *lerobot, "--trim", "steps.timestamp > 0.49"),
            rounds=_ROUNDS,
        )
        over_decoding = [relative(decoding, seconds - start) for seconds in ours[:3]]
        trimming, resizing = relative(ours[2] - start, ours[4] - start), relative(transcoding, ours[3] - start)
        columns.append([f"{decoding:.2f} s", *over_decoding, trimming, f"{transcoding:.2f} s", resizing])
    names = (
        "the limit: decoding, without converting colours",
        "`stats`, with its suspects",
        "`--resize 224x224 --images jpeg --video copy`",
        "a copy as LeRobot",
        "`--trim` of half a second, over that copy",
        "the limit: decoding, scaling and encoding AV1",
        "`--resize 224x224` to AV1",
    )
    yield ["footage", *every]
    yield from map(list, zip(names, *columns))
