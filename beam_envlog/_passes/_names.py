"""Looks for the fields and metadata that an operation names, and words the refusal of a name that no episode has."""

import difflib
from collections.abc import Iterator, Set
from dataclasses import dataclass

from beam_envlog._model import _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import METADATA
from beam_envlog.errors import UsageError, _suggestion
from beam_envlog.operations._converting._fields import DropFields
from beam_envlog.operations._expressions._expression import not_a_name, parse
from beam_envlog.operations._operation import ANY_IMAGE, ANY_ROTATION, THE_ACTION, THE_STATE, Operation, Uses

# Every episode has a value for these, which stands for nothing where its source has no such thing.
_MEANINGS = {"total_reward": "a reward", "split": "a split"}
_BY_ROLE = {_roles.STATE: THE_STATE, _roles.ACTION: THE_ACTION} | dict.fromkeys(_roles.PICTURES, ANY_IMAGE)
_HINTS = {
    ANY_IMAGE: "Name the fields with `image_fields=`.",
    ANY_ROTATION: "Say which dimensions are one with `SetGroups`.",
    THE_STATE: "Say which field it is with `SetRoles`.",
    THE_ACTION: "Say which field it is with `SetRoles`.",
}
_MOST_SEEN = 2000  # Beyond this many, other names than those looked for are not kept for suggestions.


@dataclass(frozen=True)
class Reading(Operation):
    """Stands for the choice of fields to read."""

    fields: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        return f"`fields={','.join(self.fields)!r}`"

    @property
    def uses(self) -> Uses:
        return Uses(self.fields)


def needed_by(operation: Operation) -> frozenset[str]:
    facts = (fact for text in operation.uses.expressions for fact in parse(text).facts if fact in _MEANINGS)
    return frozenset([*operation.uses.names, *facts])


def look_for(wanted: Set[str], block: Block, operation: Operation, seen: set[str]) -> None:
    """Adds the block's names to those that have been `seen`. It decodes the block only for one that is missing."""
    if missing := wanted - seen:
        found = set(_names_in(block, operation, missing))
        seen.update(found if len(seen) < _MOST_SEEN else found & missing)


def _names_in(block: Block, operation: Operation, missing: Set[str]) -> Iterator[str]:
    of_metadata = {name for name in missing if _tree.is_within(name, [METADATA]) and operation.uses.metadata}
    if of_metadata:
        yield METADATA
        for metadata in block.values("metadata"):
            yield from _tree.all_names(metadata, (METADATA,))
    if "split" in missing and any(block.values("split")):
        yield "split"
    if "total_reward" in missing and (block.fact("total_reward").any() or block.row_rewards() is not None):
        yield "total_reward"
    # A field that its source declares and lacks can be dropped too.
    declared = {name for name, _ in block.legend.notes} if isinstance(operation, DropFields) else set()
    yield from declared
    if missing - of_metadata - _MEANINGS.keys() - declared:
        for tree in block.trees:
            yield from _tree.all_names(tree)
            if not missing.isdisjoint(_BY_ROLE.values()):
                yield from (_BY_ROLE[role] for role in _roles.of_columns(block.legend, tree).values())
            rotated = (
                name
                for name, own in block.legend.groups.items()
                if any(group.is_orientation or group.is_formless for group in own)
            )
            if ANY_ROTATION in missing and any(_tree.find(tree, name) for name in rotated):
                yield ANY_ROTATION


def refuse(operation: Operation, name: str, seen: Set[str], is_certain: bool, is_made_later: bool = False) -> None:
    """Unless it `is_certain` that no episode has the name, this raises only for what looks like a slip."""
    is_metadata = name.startswith(f"{METADATA}/")
    siblings = {known for known in seen if known.startswith(f"{METADATA}/") == is_metadata} - {METADATA}
    has_dots = any(name.replace("/", ".") in text for text in operation.uses.expressions)
    spelt, *valid = (text.replace("/", ".") if has_dots else text for text in (name, *siblings))
    hint = _HINTS.get(name) or _suggestion(spelt, (text for text in valid if text not in _HINTS))
    if is_made_later:
        raise UsageError(
            f"{operation.title}: {spelt} is made by a step that comes later. Flags apply in one order, whatever order "
            "they "
            "are given in. For another, write a recipe."
        )
    word = name.partition("/")[0]
    if word not in seen and any(word in parse(text).unusual_words for text in operation.uses.expressions):
        rare = "" if is_certain else f" If it is a field that few episodes have, write steps.{word}."
        raise UsageError(
            f"{operation.title}: {not_a_name(word, (known for known in siblings if '/' not in known))}{rare}"
        )
    if is_certain and name in _MEANINGS:
        raise UsageError(
            f"{operation.title}: no episode has {_MEANINGS[name]}, so {name} says nothing. Use something else."
        )
    if is_certain:
        raise UsageError(f"{operation.title}: no episode has a value for {spelt}. {hint}")
    group, _, key = name.rpartition("/")
    neighbours = [known.rpartition("/")[2] for known in siblings if known.rpartition("/")[0] == group]
    if difflib.get_close_matches(key, neighbours, cutoff=0.8) or difflib.get_close_matches(name, siblings, cutoff=0.9):
        if has_dots and group:
            rare = f"If it is only rare, write {group.replace('/', '.')}[{key!r}]."
            raise UsageError(f"{operation.title}: no episode tried has {spelt}. {hint} {rare}")
        if not operation.uses.expressions and not group:
            raise UsageError(f"{operation.title}: no episode tried has {spelt}. {hint}")
