"""The one rule for which splits are trained on, and give the statistics that scale training data."""

import ast
import re
from collections.abc import Collection, Iterable

from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog.errors import UsageError

_HELD_OUT = re.compile(r"(.*[_-])?(val|valid|validation|test|testing|eval|evaluation|dev|holdout)([_\d-].*)?", re.I)


def for_training(found: Iterable[tuple[str, str | None]], is_named: bool = False) -> list[str]:
    """`found` has each source with each of its splits. An episode without a split is in `train`."""
    by_source: dict[str, set[str]] = {}
    for source, split in found:
        by_source.setdefault(source, set()).add(split or DEFAULT_SPLIT)
    every = sorted(set().union(*by_source.values()))
    if is_named or len(every) < 2:
        return every
    if DEFAULT_SPLIT not in every:
        raise UsageError(
            f"The data has the splits {' and '.join(every)}, and none is called {DEFAULT_SPLIT}. Name those that are "
            "trained on with `split=`."
        )
    for source, own in sorted(by_source.items()):
        # A source of held-out episodes alone is a file of the others' dataset. Any other would vanish from the mix.
        if DEFAULT_SPLIT not in own and (unclear := sorted(name for name in own if not _HELD_OUT.fullmatch(name))):
            raise UsageError(
                f"{source or 'A source'} has the split {unclear[0]}, and none called {DEFAULT_SPLIT} as other sources "
                "have. Name those that are trained on with `split=`."
            )
    return [DEFAULT_SPLIT]


def is_held_out(split: str | None) -> bool:
    return bool(split and _HELD_OUT.fullmatch(split))


def not_held_out(splits: Collection[str]) -> Collection[str]:
    """For a dataset that is being written, of which the user cannot name any."""
    others = [name for name in splits if not _HELD_OUT.fullmatch(name)]
    return [DEFAULT_SPLIT] if DEFAULT_SPLIT in splits else others or splits


def are_named_in(conditions: Collection[str]) -> bool:
    """Whether one of these expressions picks episodes by their split."""
    nodes = (node for text in conditions for node in ast.walk(ast.parse(text.strip(), mode="eval")))
    return any(isinstance(node, ast.Name) and node.id == "split" for node in nodes)
