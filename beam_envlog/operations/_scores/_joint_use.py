"""Whether an episode leaves out a joint that the others use."""

import numpy as np

from beam_envlog._model import _roles, _vectors
from beam_envlog.operations._scores._score import Score, Seen, Summaries, Table, Verdict, unmeasured


def _measure(seen: Seen) -> Table:
    block = seen.block
    leaves = _vectors.called(block.columns, _roles.fields(seen.once(_roles.of), _roles.STATE))
    if not (leaves := [(path, column) for path, column in leaves if column.dtype.kind == "f" and column.ndim < 3]):
        return unmeasured(block, "its state is no vector of floats")
    values, starts = _vectors.joined(leaves), block.bounds[:-1]
    with np.errstate(all="ignore"):
        return {"ranges": np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)}


def _judge(summaries: Summaries) -> Verdict:
    ranges, values = np.ma.masked_invalid(summaries["ranges"]), np.full(len(summaries), np.nan)
    for source in set(summaries["source"]):
        own = ranges[rows := summaries["source"] == source]
        values[rows] = (own / np.ma.median(own, axis=0)).min(axis=1).filled(np.nan)  # type: ignore[no-untyped-call]
    return Verdict(values, reasons="no joint moves in the usual episode")


JOINT_USE = Score(
    "joint_use",
    "ratio",
    "The least range of any joint, over that joint's range in the usual episode.",
    (_roles.STATE,),
    _measure,
    _judge,
    worst="low",
)
