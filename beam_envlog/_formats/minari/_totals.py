"""Holds the counts that Minari's metadata claims against the episodes that are there."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._formats._reader import Planning
from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats.minari._reading import group_of
from beam_envlog._system import _files

_COUNTED_EPISODES = 512  # The steps of more are counted only by `verify`, or where an episode may be lost.
_MOST_LOST = 100_000


def lost_episodes(
    root: Any, location: str, numbers: Sequence[int], metadata: Mapping[str, Any], claimant: str, planning: Planning
) -> list[int]:
    """The numbers of the episodes that are missing. A count that is merely wrong gets a warning."""

    def flaw(file: str, text: str) -> None:
        planning.notes.append(message := f"{_files.shown(file)}: {text} What is there is read.")
        planning.flaws.append(message)

    episodes, steps = metadata.get("total_episodes"), metadata.get("total_steps")
    # Without a count of the episodes, gaps in their numbers show how many there were.
    expected = episodes if type(episodes) is int else numbers[-1] + 1 if numbers and type(steps) is int else 0
    may_lack = expected > len(numbers)
    is_cheap = len(numbers) <= _COUNTED_EPISODES and not _files.store_of(location).requests_are_slow
    counted = None
    if may_lack or is_cheap or planning.is_thorough:
        lengths, wrong = zip(*(_length(root, number) for number in numbers)) if numbers else ((), ())
        counted = sum(lengths)
        if any(wrong):
            first = numbers[wrong.index(True)]
            flaw(location, f"the id or total_steps of {sum(wrong):,} episodes is wrong, first of episode_{first}.")
    if may_lack and steps != counted:
        absent = itertools.filterfalse(set(numbers).__contains__, itertools.count())
        return list(itertools.islice(absent, min(expected - len(numbers), _MOST_LOST)))
    if episodes != len(numbers):
        flaw(claimant, f"its total_episodes is {episodes}, and there are {len(numbers):,}.")
    if counted is not None and steps != counted:
        flaw(claimant, f"its total_steps is {steps}, and there are {counted:,}.")
    return []


def _length(root: Any, number: int) -> tuple[int, bool]:
    """An episode's actions, and whether its attributes say otherwise."""
    group = group_of(root, number)
    rewards, stated = _hdf5.child(group, "rewards"), _hdf5.library().Group(group).attrs
    length = 0 if rewards is None or _hdf5.is_group(rewards) else _hdf5.num_rows(rewards) or 0
    return length, str(stated.get("total_steps", length)) != str(length) or str(stated.get("id", number)) != str(number)
