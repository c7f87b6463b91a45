"""Runs scores: `measured` on each block, and `judged` on the tables that gave, once they are `joined` and in order."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _columns, _roles, _vectors
from beam_envlog._model._block import Block, all_groups
from beam_envlog._model._columns import Array
from beam_envlog.operations._scores._evidence import Evidence
from beam_envlog.operations._scores._score import REASON, Score, Seen, Summaries, Table, unmeasured

_FACTS = ("id", "source", "split", "num_steps")


class Scored(NamedTuple):
    """A `Verdict` for all episodes. Each has either a value or a reason."""

    values: Array
    reasons: Array
    suspects: dict[int, Evidence]
    pooled: dict[str, Any]


def _prefix(score: Score) -> str:
    return f"{score.measure.__module__}.{score.measure.__qualname__}:"


def groups_of(block: Block) -> list[Block]:
    """The blocks to measure. An episode that lacks the state or a camera must not hide those of the others."""
    found = []
    for group in block.groups():
        columns = [own for _, own in _vectors.called(group.columns, list(_roles.of(group))) if own.dtype == object]
        is_whole = [np.logical_and.reduceat(_columns.is_present(own), group.bounds[:-1]) for own in columns]
        if np.all(is_whole):
            found.append(group)
            continue
        kinds = np.unique(np.transpose(is_whole), axis=0, return_inverse=True)[1].ravel()
        found += all_groups(group.take(np.flatnonzero(kinds == kind)) for kind in range(kinds.max() + 1))
    return found


def measured(scores: Iterable[Score], seen: Seen) -> Table:
    block = seen.block
    table = {name: block.fact(name) for name in _FACTS} | {"fps": np.full(len(block), block.legend.fps or np.nan)}
    present = set(seen.once(_roles.of).values())
    for prefix, score in {_prefix(score): score for score in scores}.items():
        if block.legend.rows != "rlds":
            own = unmeasured(block, f"its rows are {block.legend.rows}, not steps")
        elif missing := [choice for choice in score.choices if present.isdisjoint(choice)]:
            own = unmeasured(block, f"it has no {' or '.join(missing[0])}")
        else:
            own = score.measure(seen)
        table |= {prefix + name: column for name, column in own.items()}
    return table


def joined(tables: Sequence[Table]) -> Table:
    """The rows of all, with columns filled up to the same shape."""
    if len(tables) == 1:
        return tables[0]
    bounds, whole = np.cumsum([0, *(len(table["id"]) for table in tables)]).tolist(), {}
    for name in dict.fromkeys(name for table in tables for name in table):
        parts = [(start, table[name]) for start, table in zip(bounds, tables) if name in table]
        shape = np.max(list({part.shape[1:] for _, part in parts}), axis=0).astype(int).tolist()
        dtype = np.result_type(*{part.dtype for _, part in parts})
        whole[name] = np.full((bounds[-1], *shape), {"f": np.nan, "O": None}.get(dtype.kind, 0), dtype)
        for start, part in parts:
            whole[name][(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
    return whole


def judged(scores: Iterable[Score], table: Table) -> dict[str, Scored]:
    count, shared, results = len(table["id"]), dict[str, Summaries](), {}
    for score in scores:
        prefix = _prefix(score)
        values, reasons = np.full(count, np.nan), table.get(prefix + REASON, np.full(count, None, object)).copy()
        if not len(rows := np.flatnonzero(~_columns.is_present(reasons))):
            results[score.name] = Scored(values, reasons, {}, {})
            continue
        if prefix not in shared:
            names = [*_FACTS, "fps", *(name for name in table if name.startswith(prefix))]
            picked = rows if len(rows) < count else slice(None)
            shared[prefix] = Summaries({name.removeprefix(prefix): table[name][picked] for name in names})
        verdict = score.judge(shared[prefix])
        values[rows], reasons[rows] = verdict.values, verdict.reasons
        values[np.isinf(values)] = np.nan  # Neither JSON nor a table of labels could hold it.
        reasons[~np.isnan(values)] = None
        suspects = {int(rows[row]): evidence for row, evidence in verdict.suspects.items()}
        results[score.name] = Scored(values, reasons, suspects, dict(verdict.pooled))
    return results
