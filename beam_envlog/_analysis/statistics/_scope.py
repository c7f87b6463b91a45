"""What a job says, before it runs, of the splits that its statistics are of."""

from collections.abc import Sequence

from beam_envlog._model import _splits
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._passes._plan import Plan
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._picking._filtering import FilterEpisodes


def names_splits(plans: Sequence[Plan], operations: Sequence[Operation]) -> bool:
    """Whether a filter picks episodes by their split, or splits were named wherever any but `train` is read."""
    shared_filters = (
        operation for operation in operations if isinstance(operation, FilterEpisodes) and not operation.only
    )
    if _splits.are_named_in([text for operation in shared_filters for text in operation.uses.expressions]):
        return True
    unnamed = [own for own in plans if own.selection["split"] is None]
    splits = {span.segment.split or DEFAULT_SPLIT for own in unnamed for span in own.episodes.spans}
    return len(unnamed) < len(plans) and splits <= {DEFAULT_SPLIT}


def trained_splits(plan: Plan) -> list[str]:
    """Raises where the data does not settle them."""
    found = ((span.segment.source_name, span.segment.split) for span in plan.episodes.spans)
    return _splits.for_training(found, names_splits([plan], plan.operations))
