"""Reads ManiSkill's trajectories. Each has T actions, and T + 1 observations and states of the simulator."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._locator import Locator
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _hdf5, _hdf5_rows, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, Legend
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import DamageError, _MalformedError

_TRAJECTORY = re.compile(r"traj_(0|[1-9]\d{0,17})")
_RENAMED = {"obs": "observation", "actions": "action", "rewards": "reward"}
_STATES = ("obs", "env_states")  # These have a row more than the actions.
_EVENTS = ("terminated", "truncated", "success", "fail")
_SAMPLED_EPISODES = 8
_SEGMENT_EPISODES = 1024


class _Trajectory:
    """The datasets of one, by what their rows are."""

    def __init__(self, root: Any, number: int) -> None:
        self.name = f"traj_{number}"
        stored = _hdf5.datasets(_hdf5.child(root, self.name))
        rows = {names: _hdf5.num_rows(node) for names, node in stored.items()}
        count = next((own for names, own in rows.items() if names[0] == "actions"), None)
        if count is None:
            raise _MalformedError(f"{self.name} has no actions")
        self.closes = any(names[0] in _STATES and own == count + 1 for names, own in rows.items())
        self.length = count and count + self.closes
        self.fields: dict[Names, Any] = {}
        self.once: dict[Names, Any] = {}  # These arrays have no row for each step, and are metadata.
        for names, node in stored.items():
            wanted = count + self.closes if names[0] in _STATES else count
            if rows[names] == wanted:
                self.fields[names] = node
            elif names[0] in (*_RENAMED, *_STATES, *_EVENTS) and rows[names] and count:
                raise _MalformedError(f"{self.name}/{'/'.join(names)} has {rows[names]:,} rows, and needs {wanted:,}")
            elif rows[names] != 0:
                self.once[names] = node

    def block(self, options: ReadOptions, legend: Legend) -> Block:
        wanted = (names for names in self.fields if options.enters(_path(names)) or names == ("terminated",))
        columns = {names: _hdf5.read(self.fields[names]) for names in wanted}
        is_terminated = bool(np.any(columns["terminated",][-1])) if ("terminated",) in columns else False
        columns["discount",] = np.ones(self.length - self.closes, np.float32)
        columns["discount",][-1] = not is_terminated
        for names in (names for names in columns if self.closes and names[0] not in _STATES):
            columns[names] = _columns.extended(columns[names])
        tree = _tree.nested({_path(names): column for names, column in columns.items()})
        endings = _facts.endings_of(np.array([is_terminated]), np.array([True]))
        return _transitions.flagged(tree, np.array([self.length]), endings, self.closes, legend)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Trajectories(Segment):
    numbers: tuple[int, ...]
    entries: Mapping[int, dict[str, Any]]  # They are from the JSON file, by the trajectory's number.

    def episode_id(self, number: int) -> str:
        """Most of these files have the same name, so the id has their folder's too."""
        folder = _files.basename(_files.parent(self.location))
        return f"{folder}/{_files.basename(self.location)}/traj_{self.numbers[number]}"

    def numbers_in_source(self, numbers: Array) -> Array:
        return np.asarray(np.array(self.numbers)[numbers])

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        lengths, metadata = [], []
        with _hdf5.opened(self.stamps[0]) as root:
            for number in self.numbers[start:stop]:
                lengths.append((trajectory := _Trajectory(root, number)).length)
                arrays = {names: _hdf5.read(node) for names, node in trajectory.once.items()}
                attributes = _hdf5.attributes(_hdf5.child(root, trajectory.name))
                metadata.append(self.entries.get(number, {}) | attributes | _tree.nested(arrays) or None)
        return {"num_steps": lengths, "metadata": metadata}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        with _hdf5.opened(self.stamps[0]) as root:
            return stacked([_Trajectory(root, own).block(options, self.legend) for own in self.numbers[start:stop]])

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        with _hdf5.opened(self.stamps[0]) as root:
            return [
                {
                    name: _hdf5_rows.RowLocator(self.stamps[0], (trajectory.name, *field), node.shape[0])
                    for field, node in trajectory.fields.items()
                    if (name := "/".join(_path(field))) in names and _hdf5_rows.holds_numbers(node)
                }
                for trajectory in (_Trajectory(root, self.numbers[number]) for number in numbers)
            ]


def _path(names: Names) -> Names:
    return (_RENAMED.get(names[0], names[0]), *names[1:])


def _numbers_in(root: Any) -> list[int]:
    return sorted(int(match[1]) for match in map(_TRAJECTORY.fullmatch, _hdf5.names_in(root)) if match)


def _read_json(location: str) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """What it says of the whole file, and of each trajectory."""
    try:
        described = dict(json.loads(_files.read(location)))
        listed = described.pop("episodes")
        entries = {int(entry["episode_id"]): dict(entry) for entry in listed}
        if len(entries) < len(listed):
            raise ValueError("an episode_id repeats")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it is damaged, or an entry is missing or wrong ({error})"
        raise DamageError(f"{_files.shown(location)}: {cause}. Mend it, or remove it to go without.") from None
    return described, entries


def _rate(described: Mapping[str, Any]) -> float | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return float(described["env_info"]["env_kwargs"]["sim_config"]["control_freq"])
    return None


class ManiSkillReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, Entry]) -> Sequence[Found]:
        return _hdf5.files_with(folder, files, lambda root: bool(_numbers_in(root)))

    def plan(self, found: Found, planning: Planning) -> Source:
        stamps, name = [found.detail], _files.shown(found.location)
        beside = _files.child(_files.parent(found.location), f"{_files.basename(name).rpartition('.')[0]}.json")
        described: dict[str, Any] = {}
        entries: dict[int, dict[str, Any]] = {}
        if _files.kind(beside):
            stamps.append(Stamp.of(beside, _files.entry(beside)))
            described, entries = _read_json(beside)
        sizes, extras, closes = [], set[str](), set[bool]()
        with _hdf5.opened(stamps[0]) as root:
            numbers = _numbers_in(root)
            unread = [own for own in _hdf5.names_in(root) if not _TRAJECTORY.fullmatch(own)]
            for number in numbers[:: max(1, len(numbers) // _SAMPLED_EPISODES)]:
                with contextlib.suppress(_MalformedError):  # Reading will say so, or skip it.
                    fields = (trajectory := _Trajectory(root, number)).fields
                    sizes.append(trajectory.length * sum(map(_hdf5.row_bytes, fields.values())))
                    extras.update(names[0] for names in fields)
                    closes.add(trajectory.closes)
        planning.notes += _hdf5.unread_note(found.location, unread)
        if unlisted := len(set(numbers) - entries.keys()):
            planning.notes.append(
                f"{name}: {unlisted:,} of its trajectories have no entry in {_files.basename(beside)}, so they lack "
                "their seed and their other metadata."
            )
        if lost := len(entries.keys() - set(numbers)):
            planning.flaws.append(f"{name}: {_files.basename(beside)} lists {lost:,} trajectories that it lacks.")
            planning.notes.append(planning.flaws[-1])
        action_fields = (*ACTION_FIELDS, *sorted(extras - {*_RENAMED, *_STATES}))
        events = tuple(event for event in _EVENTS if event in extras)
        legend = Legend.of({}, fps=_rate(described)).replace(action_fields=action_fields, event_fields=events)
        segments = [
            _Trajectories(
                location=found.location,
                stamps=tuple(stamps),
                num_episodes=len(own),
                stored_bytes=stamps[0].size * len(own) // len(numbers),
                decoded_bytes=max(1, sum(sizes) // max(len(sizes), 1)) * len(own),
                legend=legend,
                numbers=own,
                entries={number: entries[number] for number in own if number in entries},
            )
            for first in range(0, len(numbers), _SEGMENT_EPISODES)
            if (own := tuple(numbers[first : first + _SEGMENT_EPISODES]))
        ]
        final_step = _facts.FINAL_STEPS[closes.pop()] if len(closes) == 1 else None
        moved = "obs, actions and rewards are called observation, action and reward. No row is moved."
        return Source(found.location, segments, legend, final_step, described or None, moved=moved)
