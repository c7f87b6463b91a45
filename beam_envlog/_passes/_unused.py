"""Finds the fields that need not be read, as a step drops them before any other looks at them."""

from collections.abc import Sequence
from dataclasses import replace

from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _tree
from beam_envlog.operations._step import Step


def without_unused(options: ReadOptions, steps: Sequence[Step], source: str) -> ReadOptions:
    """Only parts of the observation are left unread, as totals, endings and filler follow from the other fields."""
    needed: list[str] = []
    unused: list[str] = []
    for step in (own for own in steps if own.applies_to(source)):
        unused += [
            name
            for name in step.removed_fields
            if name.startswith("observation/")
            and not any(_tree.is_within(name, [own]) or _tree.is_within(own, [name]) for own in needed)
        ]
        if not step.reads_only_its_names:
            break
        needed += step.names
    return replace(options, unused=tuple(unused)) if unused else options
