"""Holds the totals and the splits in info.json against the episodes. Reading depends on none of the totals."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._formats.lerobot import _layouts, _meta
from beam_envlog._formats.lerobot._dataset import Dataset
from beam_envlog._formats.lerobot._findings import Findings
from beam_envlog._formats.lerobot._placing_rows import Placed
from beam_envlog.errors import DamageError


def check(
    dataset: Dataset, info: Mapping[str, Any], placed: Sequence[Placed], splits: Mapping[str, range], findings: Findings
) -> None:
    totals = {"total_episodes": len(placed)}
    if not any(episode.damage for episode in placed):
        totals["total_frames"] = sum(episode.rows.length for episode in placed)
    with contextlib.suppress(DamageError):  # Reading reports it.
        totals["total_tasks"] = len(dataset.tasks())
    if not _meta.is_v3(info):
        chunks = math.ceil(len(placed) / (_meta.count_in(info.get("chunks_size")) or _layouts.CHUNK_FILES))
        optional = {"total_videos": len(placed) * len(_meta.cameras(info)), "total_chunks": chunks}
        totals |= {key: count for key, count in optional.items() if key in info}
    wrong = [
        f"its {key} is {info.get(key)}, and the dataset lists {count:,} {key.removeprefix('total_')}"
        for key, count in totals.items()
        if info.get(key) != count
    ]
    if wrong:
        findings.add(_layouts.INFO, f"{'; '.join(wrong)}.")
    for number, claim, *_ in placed:
        if len(splits) < 2 and not any(number in numbers for numbers in splits.values()):
            findings.add(_layouts.INFO, f"it puts episode {number} in no split. It is written to train.", "splits")
        if claim.own_table != claim.table:
            findings.add(claim.table, f"episode {number} says that it is listed in {claim.own_table}.", "own table")
    last = max((episode.number for episode in placed), default=-1)
    if beyond := [name for name, numbers in splits.items() if numbers and numbers[-1] > last]:
        findings.add(_layouts.INFO, f"its split {beyond[0]} goes on past the last episode, {last}.")
