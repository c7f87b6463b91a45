"""Takes rows out of episodes and adds them, with flags, filler and totals kept true."""

from collections.abc import Iterator

import numpy as np

from beam_envlog._model import _columns, _episode_keys, _facts, _tree
from beam_envlog._model._block import Block, spans
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Path, Tree


def marks(rows: Array, count: int) -> Array:
    marked = np.zeros(count, bool)
    marked[rows] = True
    return marked


def new_flags(bounds: Array, terminated: Array) -> dict[str, Array]:
    """RLDS's flags for whole episodes."""
    count, last_rows = int(bounds[-1]), bounds[1:] - 1
    rows = {"is_first": bounds[:-1], "is_last": last_rows, "is_terminal": last_rows[terminated]}
    return {name: marks(places, count) for name, places in rows.items()}


def gather(block: Block, rows: Array, lengths: Array, slots: Array | None = None, **facts: object) -> Block:
    """Episodes of `lengths` made of `rows`, with the facts of those in `slots`. Flags and totals are not touched."""
    known = block.facts if slots is None else {name: values[slots] for name, values in block.facts.items()}
    known |= _facts.as_facts(len(lengths), {"num_steps": lengths, **facts})
    columns = _columns.as_columns(_tree.map_leaves(lambda column: column.take(rows, axis=0), block.columns))
    rewards = None if block.unread_rewards is None else block.unread_rewards[rows]
    return Block(known, columns, block.legend, rewards, block.range_start)


def with_flags(block: Block, opens: Array | bool = True, closes: Array | bool = True) -> Block:
    """Rewrites the flags that the block has. A piece that neither `opens` nor `closes` its episode gets none."""
    flags = new_flags(block.bounds, (block.fact("ending") == "terminated") & closes)
    flags["is_first"][block.bounds[:-1]], flags["is_last"][block.last_rows] = opens, closes
    columns = block.columns
    own = {name: columns[name] for name in flags if isinstance(columns.get(name), np.ndarray)}
    return block.with_columns(columns | {name: flags[name].astype(old.dtype) for name, old in own.items()})


def edges_of(block: Block) -> tuple[Array, Array]:
    """Whether each episode has its beginning, and its end. Only pieces that a reader cut can lack them."""
    whole = block.fact("first_step") == _facts.WHOLE
    opens = _facts.flag_at(block.columns, "is_first", block.bounds[:-1])
    return whole | opens, whole | _facts.flag_at(block.columns, "is_last", block.last_rows)


def cut_short(block: Block) -> Array:
    """Which are pieces that a reader cut, and that a later piece goes on from."""
    first_steps = block.fact("first_step")
    if not (is_piece := first_steps != _facts.WHOLE).any():
        return np.asarray(is_piece)
    lacks_flag = ~_facts.flag_at(block.columns, "is_last", block.last_rows) & ("is_last" in block.columns)
    return np.asarray(is_piece & (block.fact("ending") == "unfinished") & ((first_steps == 0) | lacks_flag))


def blank_filler(block: Block, columns: Tree) -> Tree:
    """The columns with zeros where the block has filler."""
    rows = block.filler_rows

    def blank(path: Path, column: Array) -> Array:
        return _columns.blanked(column, rows) if len(rows) and block.legend.goes_with_action(path) else column

    return _tree.map_paths(blank, columns)


def with_totals(block: Block) -> Block:
    """Sums the rewards again. Where they are not known, a total other than 0 is not known either."""
    rewards = block.row_rewards()
    if rewards is None:
        return block.replace(total_reward=np.where(block.fact("total_reward") == 0, 0, np.nan))
    if block.legend.rows == "logged":  # No action led to an episode's first step.
        rewards = np.where(marks(block.bounds[:-1][block.fact("first_step") <= 0], block.num_rows), 0, rewards)
    has_filler = block.fact("has_filler") & (block.legend.rows == "rlds")
    return block.replace(total_reward=_facts.total_rewards(rewards, block.bounds, has_filler))


def pieces(block: Block, slots: Array, starts: Array, stops: Array, is_cut: Array | None = None) -> Block:
    """Rows `starts` to `stops` of the episodes in `slots`, unchanged. Those that `is_cut` short have no ending."""
    if not all(block.values("key")):  # An episode that was made in Python needs its key now, for its pieces to share.
        block = _episode_keys.settled(block)
    is_end = stops == block.lengths[slots] if is_cut is None else ~is_cut
    is_whole, first_steps = is_end & (starts == 0), block.fact("first_step")[slots]
    cut = gather(
        block,
        spans(block.bounds[slots] + starts, stops - starts),
        stops - starts,
        slots,
        first_step=np.where(is_whole, first_steps, np.maximum(first_steps, 0) + starts),
        ending=np.where(is_end, block.fact("ending")[slots], "unfinished"),
        has_filler=block.fact("has_filler")[slots] & is_end,
    )
    totals = np.where(is_whole, cut.fact("total_reward"), with_totals(cut).fact("total_reward"))
    return cut.replace(total_reward=totals)


def cut_long(block: Block, limit: int) -> Iterator[Block]:
    if block.lengths.max() <= limit:
        yield block
        return
    for run in block.runs():
        counts = -(-run.lengths // limit)
        slots, starts = np.repeat(np.arange(len(run)), counts), spans(np.zeros_like(counts), counts) * limit
        yield pieces(run, slots, starts, np.minimum(starts + limit, run.lengths[slots]))


def whole_slice(block: Block, start: int, stop: int) -> Block:
    """Rows of a block of one, as an episode that begins and ends."""
    piece = pieces(block, np.array([0]), np.array([start]), np.array([stop]))
    return with_flags(piece if stop == block.num_rows else piece.replace(ending="truncated"))


def drop_filler(block: Block) -> list[Block]:
    """Episodes that are nothing but filler are left out."""
    if not len(block.filler_rows):
        return [block]
    result = []
    for acting in block.filter(block.lengths > block.fact("has_filler")):
        lengths = acting.lengths - acting.fact("has_filler")
        shorter = gather(acting, spans(acting.bounds[:-1], lengths), lengths, has_filler=False)
        result.append(with_flags(shorter, *edges_of(acting)))
    return result


def with_closing_rows(block: Block) -> tuple[Block, int]:
    """Makes every episode end in filler, and counts those that lose their last action by it.

    A terminated episode repeats its last observation, whose value never counts. Any other has no observation for its
    last action to lead to.
    """
    is_open = ~block.fact("has_filler")
    if not is_open.any():
        return block, 0
    repeats = is_open & (block.fact("ending") == "terminated")
    lengths = block.lengths + repeats
    rows = np.minimum(spans(block.bounds[:-1], lengths), np.repeat(block.last_rows, lengths))
    closed = with_flags(gather(block, rows, lengths, has_filler=True), *edges_of(block))
    closed, loses = closed.with_columns(blank_filler(closed, closed.columns)), is_open & ~repeats
    totals = np.where(loses, with_totals(closed).fact("total_reward"), closed.fact("total_reward"))
    return closed.replace(total_reward=totals), int(loses.sum())
