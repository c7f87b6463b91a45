"""Decides which episodes are trained on, and refuses those that must not be mixed."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._model import _facts, _splits, _tree
from beam_envlog._model._legend import Legend
from beam_envlog._passes import _dimensions
from beam_envlog._passes._plan import Plan
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._picking._filtering import FilterEpisodes

_LIKE_RATES = 1.01  # Rates within this factor, such as 29.97 and 30, are one rate.
Found = tuple[str, str | None]  # This is a source with one of its splits.


class Picking(NamedTuple):
    """How some episodes were picked, as far as that decides which of their splits are trained on."""

    by_split: bool = False
    one_by_one: bool = False


def names_splits(operation: Operation) -> bool:
    return isinstance(operation, FilterEpisodes) and _splits.are_named_in(operation.uses.expressions)


def trained_splits(picked: Collection[Found], whole: Plan, picking: Picking) -> Collection[str] | None:
    """Of the splits that the picked episodes have. It is None for all of them."""
    every = {split or _facts.DEFAULT_SPLIT for _, split in picked}
    if len(every) < 2 or picking.by_split or whole.selection["split"] is not None:
        return None
    if picking.one_by_one:
        raise UsageError(
            f"The episodes that were picked by position are of the splits {' and '.join(sorted(every))}. Give "
            f"`split={_facts.DEFAULT_SPLIT!r}` to open_episodes and pick among those, or name all that you mean."
        )
    sources, segments = {source for source, _ in picked}, (span.segment for span in whole.episodes.spans)
    found = [*picked, *((own.source_name, own.split) for own in segments if own.source_name in sources)]
    return every.intersection(_splits.for_training(found)) or _splits.for_training(("", own) for own in every)


def require_one_rate(rates: Mapping[float | None, str]) -> None:
    """Neighbouring rows would otherwise lie further apart in time in some samples than in others."""
    by_rate = {rate: source for rate, source in rates.items() if rate}
    if by_rate and max(by_rate) > _LIKE_RATES * min(by_rate):
        listed, least = ", ".join(f"{rate:g} in {source}" for rate, source in sorted(by_rate.items())), min(by_rate)
        raise UsageError(
            f"The episodes have different rates: {listed}. The same number of rows would span different times. "
            f"Resample them first, as apply(resample={least:g}) or convert --resample {least:g} does, or open each "
            "rate alone."
        )


def stored_rates(parts: Iterable[EpisodeRange]) -> dict[float | None, str]:
    return {rate: source for part in parts for rate, source in part.rates().items()}


def refuse_unlike_vectors(
    legends: Iterable[tuple[str, Legend]], target: Legend, fields: Collection[str] | None, are_apart: bool = False
) -> None:
    """Where sources `are_apart`, each sample says which it is from, and only each source must agree with itself."""
    by_source: dict[str, list[_dimensions.Named]] = {}
    for field, note, source in _dimensions.of_legends(legends):
        if fields is None or _tree.is_within(field, fields):
            by_source.setdefault(source * are_apart, []).append((field, note.aligned_to(target.note(field)), source))
    for named in by_source.values():
        _dimensions.refuse(named)
