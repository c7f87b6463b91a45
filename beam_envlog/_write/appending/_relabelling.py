"""Makes the patches that give published episodes other labels, so that their pictures are not encoded again."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._writer import WritesDirectly
from beam_envlog._lists._id_files import ListRow
from beam_envlog._lists._label_files import key_of
from beam_envlog._model import _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import METADATA
from beam_envlog._passes._loop import uncounted
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._tally import Tally
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._roster import Roster
from beam_envlog._write.layout import _patches, _published
from beam_envlog.operations._converting._pictures import ResizeImages
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Filter, Operation
from beam_envlog.operations._picking._labelling import LabelEpisodes
from beam_envlog.operations._picking._listed import ByListedIds


def _after_labels(operations: Sequence[Operation]) -> list[Operation]:
    """The user's other operations from the first labels on. Labels that were left out may have stood anywhere."""
    first = next((n for n, operation in enumerate(operations) if isinstance(operation, LabelEpisodes)), 0)
    return [own for own in operations[first:] if not own.is_implied and not isinstance(own, ByListedIds)]


def _looks_at_labels(operation: Operation) -> bool:
    """Most of the operations that may use any field only move rows about, and have no condition or function."""
    uses = operation.uses
    has_function = isinstance(operation, MapEpisodes) or (uses.anything and uses.metadata)
    return has_function or any(_tree.is_within(name, [METADATA]) or _tasks.can_hold_task(name) for name in uses.names)


def may_change_pictures(operations: Sequence[Operation]) -> bool:
    """Whether labels can decide which rows an episode has, or what its fields are computed from."""
    is_spread = False
    for operation in (own for own in _after_labels(operations) if not isinstance(own, Filter)):
        is_spread = is_spread or _looks_at_labels(operation)
        if is_spread and (isinstance(operation, MapEpisodes) or operation.uses.expressions or operation.uses.anything):
            return True
    return False


def dependent_operation(operations: Sequence[Operation]) -> Operation | None:
    """The first whose result may depend on the labels."""
    return next(filter(_looks_at_labels, _after_labels(operations)), None)


def is_labelled(operation: Operation, operations: Sequence[Operation]) -> bool:
    """Whether it uses a value for which one of these has a column of labels."""
    columns = [name for own in operations if isinstance(own, LabelEpisodes) for name in own.names]
    return any(
        _tree.is_within(key_of(name), columns) or (_tasks.TASK in columns and _tasks.can_hold_task(name))
        for name in operation.uses.names
    )


def from_sources(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> Iterator[Block]:
    """What the recipe makes of the episodes, but for the work that only changes pictures."""
    last = max(
        (n for n, own in enumerate(operations) if own.uses.expressions or isinstance(own, MapEpisodes)), default=-1
    )
    cheap = [
        own
        for n, own in enumerate(operations)
        if not (own.is_implied and own.is_costly) and not (isinstance(own, ResizeImages) and n > last)
    ]
    return Pass(episodes, dataclasses.replace(options, checks_pictures=False), cheap, Tally()).blocks()


def fitting_origins(blocks: Iterator[Block], parts: Sequence[Receipt]) -> list[int]:
    """Those of the episodes that still have all their pieces, at the same lengths."""
    counts, misfits = Counter[int](), set[int]()
    for block in blocks:
        counts.update(block.values("origin"))
        if _patches.as_patch(block, parts) is None:
            singles = (block.take([slot]) for slot in range(len(block)))
            misfits.update(own.values("origin")[0] for own in singles if _patches.as_patch(own, parts) is None)
    origins = Roster.join([Roster.unpack(part.roster) for part in parts]).origins
    published = Counter(origins[np.isin(origins, list(counts))].tolist())
    return [origin for origin, count in counts.items() if count == published[origin] and origin not in misfits]


def from_output(
    job: Job, parts: Sequence[Receipt], origins: Array, labels: Sequence[tuple[LabelEpisodes, Mapping[int, list[int]]]]
) -> Iterator[Block]:
    """For episodes whose source is gone. Each list comes with the rows that mean each origin."""
    again = () if isinstance(job.writer, WritesDirectly) else job.writer.operations()
    cheap = [operation for operation in again if not operation.is_costly]
    for part in parts:
        roster = Roster.unpack(part.roster)
        for slot in np.flatnonzero(np.isin(roster.origins, origins)).tolist():
            origin, blocks = int(roster.origins[slot]), _published.as_read(job, part, slot, slot + 1)
            for operation, rows in labels:
                if own := rows.get(origin):
                    episode = ListRow(blocks[0].values("id")[0], blocks[0].values("source")[0])
                    blocks = uncounted([operation.for_one(episode, own)], blocks)
            for block in uncounted(cheap, blocks):
                legend = block.legend.with_value("fps", float(roster.rates[slot]) or None)
                patch = _patches.as_patch(block.replace(origin=origin, legend=legend), parts)
                assert patch is not None
                yield patch.compacted()
