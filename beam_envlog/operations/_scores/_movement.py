"""Scores of how an episode moves: whether it waits, shakes, or leaves out a joint that the others use."""

import numpy as np

from beam_envlog._model import _roles
from beam_envlog._model._columns import Array
from beam_envlog.operations._scores import _peers, _rest
from beam_envlog.operations._scores._evidence import Evidence
from beam_envlog.operations._scores._joints import LEAST_ROWS_OF_NOISE, Curves, ratio
from beam_envlog.operations._scores._peers import Peers, usual
from beam_envlog.operations._scores._score import Score, Seen, Summaries, Suspect, Table, Verdict

_PARTS = 8  # Jitter is located to one of this many parts of an episode.
_TO_DEVIATION = 1.4  # This turns the mean lasting shake of white noise into about its standard deviation.
_LONG_IDLE_SECONDS = 2
_LEAST_NOISE = 5e-4  # Less than this share of a joint's range troubles nobody.
# A state is allowed more than a command, as contact shakes it and may hold it still.
_JITTER_IN_ACTION, _JITTER_IN_STATE = 4, 10
_UNUSED_IN_ACTION, _UNUSED_IN_STATE = 0.25, 0.12
_PURE_NOISE, _CLEAR = 15, 500  # These are clarities: ranges over noise.
_NO_JOINT = "no joint moves in the usual episode"


def _measure(seen: Seen) -> Table:
    return _peers.measured(seen, _summary)


def _summary(curves: Curves) -> Table:
    edges = np.arange(_PARTS) * curves.lengths[:, np.newaxis] // _PARTS
    lasting = np.empty_like(curves.shakes)  # A single wrong value gives one shake, and is a jump and no jitter.
    lasting[:, 0] = 0
    np.minimum(curves.shakes[:, 1:], curves.shakes[:, :-1], out=lasting[:, 1:])
    lasting[:, curves.starts] = 0
    parts = np.add.reduceat(lasting, (curves.starts[:, np.newaxis] + edges).ravel(), axis=1)
    parts = parts.reshape(len(curves.joints), -1, _PARTS)
    is_shaky = parts > parts.max(axis=2, keepdims=True) / 3
    idle, rows = _rest.idle_rows(curves), np.arange(len(curves.positions))
    runs = rows - np.maximum.accumulate(np.where(idle, np.where(curves.positions == 0, rows - 1, -1), rows))
    longest = curves.most(runs)
    return {
        "ranges": curves.ranges.T,
        "noise": (_TO_DEVIATION * parts.sum(axis=2) / curves.live_rows).T,
        "moves": curves.moves.T,
        "shaky_parts": np.packbits(is_shaky, axis=2)[..., 0].T,
        "idle": curves.total(idle) / curves.lengths,
        "pause": longest,
        "pause_end": curves.most(np.where(runs == curves.by_row(longest), curves.positions, 0)),
    }


def _working(peers: Peers) -> Array:
    """Marks the joints that do the work in the usual episode. Others only drift, or are of an object that is pushed."""
    ranges, noise = (np.median(peers.by_joint(name), axis=0) for name in ("ranges", "noise"))
    working, is_action = (peers.by_joint("moves").mean(axis=0) >= 0.5) & (ranges > 0), peers.is_action
    clarity = np.where(noise > 0, np.minimum(ratio(ranges, noise), _CLEAR), _CLEAR)
    lead = working & (is_action if (working & is_action).any() else True)
    if (lead & (noise > 0)).any():
        working &= clarity >= np.quantile(clarity[lead & (noise > 0)], 0.75) / 2
    if 2 * is_action.sum() == len(is_action):
        working[~is_action] &= working[is_action] | ~(lead & is_action).any()
    elif (working & is_action).any():
        working &= is_action | np.array([_roles.is_gripper(str(joint)) for joint in peers.joints])
    return np.asarray(working)


def _judge_idle(summaries: Summaries) -> Verdict:
    values, suspects = np.full(len(summaries), np.nan), {}
    for peers in summaries.once(_peers.by_source):
        # By its own noise alone, an episode that only drifts seems to move.
        ranges, lengths = peers.by_joint("ranges")[:, _working(peers)], peers["num_steps"]
        drifts = (ranges < _UNUSED_IN_STATE * np.median(ranges, axis=0)).all(axis=1) & bool(ranges.size)
        # And a joint that chatters through its whole usual range seems to be noise.
        spans, moves = peers.by_joint("ranges"), peers.by_joint("moves")
        is_wide = (spans > np.median(spans, axis=0) / 2) & (moves.mean(axis=0) >= 0.5)
        is_calm = ~(is_wide & ~moves & _working(peers)).any(axis=1)
        peers.put(values, np.where(drifts, 1, peers["idle"] * is_calm))
        pauses, ends = (
            np.where(drifts, lengths, peers["pause"] * is_calm),
            np.where(drifts, lengths - 1, peers["pause_end"]),
        )
        middle, spread = usual(pauses)
        limit = max(peers.rows_in(_LONG_IDLE_SECONDS), float(middle + max(peers.rows_in(1.5), middle / 2, 5 * spread)))
        for place, row in peers.suspects(pauses >= limit):
            first, last = int(ends[place] - pauses[place] + 1), int(ends[place])
            text = (
                f"nothing moves for {peers.duration(pauses[place])}, from step {first} to {last}; "
                f"the usual episode's longest pause is {peers.duration(float(middle))}"
            )
            suspects[row] = Evidence(text, step=first, last_step=last)
    return Verdict(values, suspects)


def _judge_roughness(summaries: Summaries) -> Verdict:
    values, suspects = np.full(len(summaries), np.nan), {}
    for peers in summaries.once(_peers.by_source):
        ranges, noise = peers.by_joint("ranges"), peers.by_joint("noise")
        scale, working = np.median(ranges, axis=0), _working(peers)
        shares = ratio(noise, scale)
        if (counted := working if working.any() else scale > 0).any():
            peers.put(values, shares[:, counted].mean(axis=1))
        middle, spread = usual(np.log(np.maximum(shares, _LEAST_NOISE)))
        times = shares / np.exp(middle)
        least = np.where(peers.is_action, _JITTER_IN_ACTION, _JITTER_IN_STATE)
        # A joint that goes further than usual shakes more too, and that is no jitter.
        is_dull = (ratio(ranges, scale) < times / 2.5) | (ranges < _PURE_NOISE * noise)
        shakes = (times > np.maximum(least, np.exp(np.minimum(4 * spread, np.log(5 * least))))) & is_dull
        parts, lengths = peers.by_joint("shaky_parts"), peers["num_steps"]
        for place, row in peers.suspects(shakes.any(axis=1) & (lengths >= LEAST_ROWS_OF_NOISE)):
            commands = shakes[place] & peers.is_action
            line = int(np.where(commands if commands.any() else shakes[place], times[place], 0).argmax())
            joint, shaky = peers.joints[line], np.flatnonzero(np.unpackbits(parts[place, line : line + 1]))
            first, stop = (int(part * lengths[place] // _PARTS) for part in (shaky[0], shaky[-1] + 1))
            text = (
                f"{joint} shakes by {noise[place, line]:.2g} from step {first} to {stop - 1}, "
                f"{times[place, line]:.0f} times what is usual{_others(shakes[place])}"
            )
            suspects[row] = Evidence(text, joint.field, joint.place, first, last_step=stop - 1)
    return Verdict(values, suspects, _NO_JOINT)


def _judge_joint_use(summaries: Summaries) -> Verdict:
    values, suspects = np.full(len(summaries), np.nan), {}
    for peers in summaries.once(_peers.by_source):
        if not len(lines := np.flatnonzero(_working(peers))):
            continue
        ranges = peers.by_joint("ranges")[:, lines]
        scale = np.median(ranges, axis=0)
        use = ranges / scale
        peers.put(values, use.min(axis=1))
        least = np.where(peers.is_action[lines], _UNUSED_IN_ACTION, _UNUSED_IN_STATE)
        unused = use < least * np.quantile(use, 0.25, axis=0, method="higher")
        # A joint that many episodes do without is one that the task does not always need.
        unused &= unused.sum(axis=0) <= max(3, len(use) / 10)
        for place, row in peers.suspects(unused.any(axis=1)):
            line = int(np.where(unused[place], use[place], np.inf).argmin())
            joint = peers.joints[lines[line]]
            text = (
                f"{joint} has a range of {ranges[place, line]:.2g}, and of {scale[line]:.2g} in the usual episode"
                f"{_others(unused[place])}"
            )
            suspects[row] = Evidence(text, joint.field, joint.place)
    return Verdict(values, suspects, _NO_JOINT)


def _others(marks: Array) -> str:
    return f"; likewise {count} more" if (count := int(marks.sum()) - 1) else ""


_EITHER = ((_roles.STATE, _roles.ACTION),)
IDLE = Score(
    "idle",
    "share of rows",
    "The share of rows in which nothing moves beyond the data's own noise.",
    _EITHER,
    _measure,
    _judge_idle,
    Suspect("long_idle", "long idle time"),
)
ROUGHNESS = Score(
    "roughness",
    "share of range",
    "How much the joints shake from row to row, over their range in the usual episode.",
    _EITHER,
    _measure,
    _judge_roughness,
    Suspect("jitter", "jitter"),
)
JOINT_USE = Score(
    "joint_use",
    "ratio",
    "The least range of any working joint, over that joint's range in the usual episode.",
    _EITHER,
    _measure,
    _judge_joint_use,
    Suspect("unused_joint", "unused joint"),
    worst="low",
)
