"""What the numbers of each sample mean: its source, and that source's roles, groups and names after the operations."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _roles
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._passes._loop import uncounted
from beam_envlog._passes._plan import Plan
from beam_envlog._training._fields import first_whole
from beam_envlog.operations._operation import Operation


class Meaning(NamedTuple):
    source: str  # This is as `Episode.source`, and as a sample's `source`.
    legend: Legend
    roles: _roles.Roles  # These are of all fields, also of those that are not asked for.


class Meanings(NamedTuple):
    each: list[Meaning]  # A source may have several.
    numbers: Array  # For each episode of the samples, this is a place in `each`, or -1 if it cannot be read.


def of_stored(plan: Plan, indices: Array, described: Sequence[Operation]) -> Meanings:
    """For episodes that no operation changes. The first whole one of each source shows its roles."""
    each: list[Meaning] = []
    every = plan.episodes.indices()
    numbers, options = np.full(len(every), -1), dataclasses.replace(plan.options, skip_damaged=True)
    for _, group in itertools.groupby(
        plan.episodes.spans, lambda span: (span.segment.source_name, span.segment.legend)
    ):
        spans = list(group)
        part, known = plan.episodes.part(spans[0].indices.start, spans[-1].indices.stop), dict[str, int]()
        for first in uncounted(described, first_whole(part, options)):
            legend, roles = first.legend, _roles.of(first)
            for block in (item for item in part.read(ReadOptions(fields=(_roles.ACTION,))) if isinstance(item, Block)):
                own = [known.setdefault(source, len(each) + len(known)) for source in block.values("source")]
                numbers[every.searchsorted(block.fact("origin"))] = own
            each += [Meaning(source, legend, roles) for source in known]
    return Meanings(each, numbers[every.searchsorted(indices)])
