"""The counts that a pass over some episodes keeps."""

import uuid
from collections import Counter
from dataclasses import dataclass, field

from beam_envlog._formats._segment import Damaged
from beam_envlog.operations._counting import Counts


@dataclass
class Tally:
    """What became of the episodes of one range, or of one bundle in one transform."""

    key: object = field(default_factory=lambda: uuid.uuid4().hex)  # a replay has the same, and counts once
    read: int = 0
    written: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by the description of the step
    damaged: list[Damaged] = field(default_factory=list)
    counts: Counts = field(default_factory=Counter)
    found_ids: dict[str, set[str]] = field(default_factory=dict)
    outcomes: dict[int, str] = field(default_factory=dict)  # by origin, of episodes that are still being recorded
    fillers: Counter[bool] = field(default_factory=Counter)  # episodes written, by whether they end in filler
    shapes: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # some sources, by field and shape
