"""Which episodes the scores of motion compare with each other, and what is usual among them."""

from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog.operations._scores._joints import ASSUMED_FPS, LEAST_ROWS, Curves, Joint
from beam_envlog.operations._scores._score import REASON, Seen, Summaries, Table, unmeasured

LEAST_PEERS = 3  # Of two episodes that differ, neither is the usual one.
_LEAST_APART, _LEAST_FOR_A_SPREAD = 4, 8


class Peers:
    """Episodes with the same joints and rate. `rows` are theirs in the summaries.

    `judged` marks those whose verdict comes from this comparison. The others only show what is usual.
    """

    def __init__(self, summaries: Summaries, rows: Array, judged: Array) -> None:
        self._summaries, self.rows, self.judged = summaries, rows, judged
        self.joints: tuple[Joint, ...] = summaries["joints"][rows[0]]
        self.is_action = np.array([joint.is_action for joint in self.joints])
        self.fps = None if np.isnan(fps := summaries["fps"][rows[0]]) else float(fps)

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self._summaries[name][self.rows])

    def by_joint(self, name: str) -> Array:
        return self[name][:, : len(self.joints)]

    def rows_in(self, seconds: float) -> float:
        return seconds * (self.fps or ASSUMED_FPS)

    def duration(self, rows: float) -> str:
        return f"{rows:.0f} steps{f' ({rows / self.fps:.2f} s)' if self.fps else ''}"

    def put(self, values: Array, own: Array) -> None:
        values[self.rows[self.judged]] = own[self.judged]

    def suspects(self, marks: Array) -> Iterator[tuple[int, int]]:
        """The place of each among the peers, and its row in the summaries."""
        places = np.flatnonzero(marks & self.judged & (len(self.rows) >= LEAST_PEERS))
        return zip(places.tolist(), self.rows[places].tolist())


def measured(seen: Seen, measure: Callable[[Curves], Table]) -> Table:
    """Adds the joints to what `measure` gives, and the reasons against episodes that cannot be measured."""
    curves = seen.once(Curves)
    if not curves.joints:
        return unmeasured(seen.block, "its state and action are no vectors of joints")
    joints, reasons = np.full((2, len(curves.lengths)), None, object)
    joints.fill(curves.joints)
    reasons[curves.lengths < LEAST_ROWS] = f"it has fewer than {LEAST_ROWS} steps"
    reasons[~curves.is_finite] = "its state or action is not finite"
    with np.errstate(all="ignore"):  # Squares of huge values overflow.
        return {"joints": joints, REASON: reasons} | measure(curves)


def by_source(summaries: Summaries) -> list[Peers]:
    """A source with too few episodes of its own is compared with all that have its joints and rate."""
    distinct, numbers = {id(own): own for own in summaries["joints"]}, dict[Hashable, int]()
    layouts = {key: numbers.setdefault(own, len(numbers)) for key, own in distinct.items()}
    found = []
    for rows in _groups(zip((layouts[id(own)] for own in summaries["joints"]), np.nan_to_num(summaries["fps"]))):
        left = np.ones(len(rows), bool)
        for places in _groups(summaries["source"][rows]):
            if len(places) >= _LEAST_APART:
                left[places] = False
                found.append(Peers(summaries, rows[places], np.ones(len(places), bool)))
        if left.any():
            found.append(Peers(summaries, rows, left))
    return found


def _groups(keys: Iterable[Hashable]) -> list[Array]:
    places: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return [np.array(own) for own in places.values()]


def usual(values: Array) -> tuple[Array, Array]:
    """The median over episodes, and a standard deviation that a few faulty ones do not widen. Few show none."""
    middle = np.quantile(values, 0.5, axis=0, method="lower")
    return middle, 1.48 * np.median(np.abs(values - middle), axis=0) * (len(values) >= _LEAST_FOR_A_SPREAD)
