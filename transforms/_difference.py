"""The two passes of `diff` as Beam transforms. Only ids and digests cross a shuffle."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from beam_envlog._analysis.difference import _comparing, _matching
from beam_envlog._analysis.difference._comparing import Findings
from beam_envlog._analysis.difference._digests import Digests
from beam_envlog._analysis.difference._matching import Pairs, Side
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._tally import Tally
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import _flow, _metrics, _passes, _shapes
from beam_envlog.transforms._parcel import Parcel
from beam_envlog.transforms._shapes import call


def findings(pipeline: Any, sides: tuple[Side, Side]) -> Any:
    """Gives one `Findings`."""
    digests = []
    for name, (plan, _) in zip("AB", sides):
        flow = _passes.flow_of_job(pipeline, plan)
        digests.append(_flow.spread_ranges(pipeline, name, flow) | f"{name}Digests" >> _passes.over(flow, _digests))
    both = _shapes.one(pipeline, "Sides", functools.partial(Parcel, sides, pipeline))
    work = _shapes.spread(_shapes.gather(both, digests, "Match", _match, many=True), "Spread")
    return _shapes.merged(work | "Compare" >> call(_compare, sides[0].plan.options), "Merge", Findings)


def _digests(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> Parcel[Digests]:
    digests = Digests()
    for block in Pass(episodes, options, operations, Tally()).blocks(_metrics.advancing("read")):
        digests.add(block)
    return Parcel(digests)


def _match(sides: Parcel[tuple[Side, Side]], *parts: Iterable[Parcel[Digests]]) -> Iterator[Parcel[Findings | Pairs]]:
    a, b = Digests(), Digests()
    for whole, own in zip((a, b), parts):
        for part in own:
            whole.merge(part.open())
    known, work = _matching.match(sides.open(), a, b)
    yield Parcel(Findings(known))
    for pairs in work:
        _metrics.advance("to compare", len(pairs.ids))
        yield Parcel(pairs)


def _compare(parcel: Parcel[Findings | Pairs], options: ReadOptions) -> Findings:
    if isinstance(item := parcel.open(), Findings):
        return item
    return _comparing.compare(item, options, _metrics.advancing("compared"))
