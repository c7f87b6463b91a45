"""Reads ManiSkill's trajectories. Each has T actions, and T + 1 observations and states of the simulator."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import Locator, NumbersEpisodes, RandomAccess
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import LostSegment, ReadOptions, Segment
from beam_envlog._formats._shared import (
    _hdf5,
    _hdf5_fields,
    _hdf5_meaning,
    _hdf5_metadata,
    _hdf5_rows,
    _hdf5_text,
    _names,
    _transitions,
)
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_fields import Coding, Outline
from beam_envlog._formats._shared._hdf5_metadata import Allowance
from beam_envlog._formats.maniskill import _meaning
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS, Legend
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, _MalformedError

_TRAJECTORY = re.compile(r"traj_(0|[1-9]\d{0,17})")
_RENAMED = {"obs": "observation", "actions": "action", "rewards": "reward"}
_STATES = ("obs", "env_states")  # These have a row more than the actions.
_SENSED = ("agent", "extra", "sensor_data", "image")  # These observations always have a row for each step.
_EVENTS = ("terminated", "truncated", "success", "fail")
_MADE = (*FLAGS, "discount", "observation")
_ENDS = (("terminated",), ("is_terminal",))  # The first of these that a trajectory has says how it ended.
_SEGMENT_EPISODES = 1024


class _FileTraits(NamedTuple):
    """What holds for all trajectories of a file."""

    once: frozenset[Names] = frozenset()  # These arrays have no row for each step, even where their length fits.
    coding: Coding = Coding({}, frozenset())
    instruction: str | None = None


class _Trajectory:
    """The datasets of one, by what their rows are."""

    def __init__(self, root: Any, number: int, traits: _FileTraits, spend: _hdf5.Spend | None = None) -> None:
        self.name, self._traits = f"traj_{number}", traits
        self._group = _hdf5.child(root, self.name)
        self._nodes = _hdf5.nodes(self._group, spend) if _hdf5.is_group(self._group) else {}
        stored = _hdf5.datasets_among(self._nodes)
        rows = {names: _hdf5.num_rows(node) for names, node in stored.items()}
        count = next((own for names, own in rows.items() if names[0] == "actions"), None)
        if count is None:
            raise _MalformedError(f"{self.name} has no actions")
        once = traits.once | {names for names, node in stored.items() if _hdf5_text.is_one_instruction(names, node)}
        self.closes = any(n[0] in _STATES and own == count + 1 and n not in once for n, own in rows.items())
        self.length = count and count + self.closes
        self.fields: dict[Names, Any] = {}
        self.once: dict[Names, Any] = {}  # These arrays have no row for each step, and are metadata.
        for names, node in stored.items():
            wanted = count + self.closes if names[0] in _STATES else count
            if names in once and rows[names] != 0:
                self.once[names] = node
            elif rows[names] == wanted:
                self.fields[names] = node
            elif names[0] in (*_RENAMED, *_STATES, *_EVENTS) and rows[names] and count:
                raise _MalformedError(f"{self.name}/{'/'.join(names)} has {rows[names]:,} rows, and needs {wanted:,}")
            elif rows[names] != 0:
                self.once[names] = node
        self.called = _names.field_names([names[0] for names in self.fields], _RENAMED, _MADE)

    def path(self, names: Names) -> Names:
        return (self.called[names[0]], *names[1:])

    def metadata(self, entry: Mapping[str, Any], allowance: Allowance) -> Any:
        stated = [
            *(((key,), value) for key, value in entry.items()),
            *_hdf5_metadata.attributes(self._group, allowance),
        ]
        metadata = _hdf5_metadata.gathered(stated, self.once, self._nodes, allowance)
        return _hdf5_text.with_instruction(metadata, self.fields, self._traits.instruction)

    def block(self, options: ReadOptions, legend: Legend, fields: _hdf5.FieldReader) -> Block:
        wanted = {n: node for n, node in self.fields.items() if n in _ENDS or options.enters(self.path(n))}
        stored = self._traits.coding.read(fields, wanted)
        is_terminated = next((bool(np.any(stored[names][-1])) for names in _ENDS if names in stored), False)
        columns = {
            self.path(names): _columns.extended(column) if self.closes and names[0] not in _STATES else column
            for names, column in stored.items()
        }
        discount = columns["discount",] = np.ones(self.length, np.float32)
        discount[-1], discount[-1 - self.closes] = 0, not is_terminated
        tree = _tree.nested(columns)
        endings = _facts.endings_of(np.array([is_terminated]), np.array([True]))
        return _transitions.flagged(tree, np.array([self.length]), endings, self.closes, legend)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Trajectories(NumbersEpisodes, RandomAccess):
    numbers: tuple[int, ...]
    entries: Mapping[int, dict[str, Any]]  # They are from the JSON file, by the trajectory's number.
    traits: _FileTraits

    def episode_id(self, number: int) -> str:
        return _episode_id(self.location, self.numbers[number])

    def numbers_in_source(self, numbers: Array) -> Array:
        return np.asarray(np.array(self.numbers)[numbers])

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        lengths, metadata, allowance = [], [], Allowance(self.stamps[0])
        with _hdf5.opened(self.stamps[0]) as root:
            for number in self.numbers[start:stop]:
                lengths.append((trajectory := _Trajectory(root, number, self.traits, allowance.spend)).length)
                metadata.append(trajectory.metadata(self.entries.get(number, {}), allowance))
        return {"num_steps": lengths, "metadata": metadata}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        with _hdf5.opened(self.stamps[0]) as root:
            fields = _hdf5.FieldReader()
            trajectories = (_Trajectory(root, own, self.traits) for own in self.numbers[start:stop])
            return stacked([trajectory.block(options, self.legend, fields) for trajectory in trajectories])

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        coding = self.traits.coding
        with _hdf5.opened(self.stamps[0]) as root:
            return [
                {
                    name: _hdf5_rows.RowLocator(
                        self.stamps[0], (trajectory.name, *field), node.shape[0], picture=coding.format_of(field, node)
                    )
                    for field, node in trajectory.fields.items()
                    if (name := "/".join(trajectory.path(field))) in names and coding.can_locate(field, node)
                }
                for trajectory in (_Trajectory(root, self.numbers[number], self.traits) for number in numbers)
            ]


def _episode_id(location: str, number: int) -> str:
    """Most of these files have the same name, so the id has their folder's too."""
    return f"{_files.basename(_files.parent(location))}/{_files.basename(location)}/traj_{number}"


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


def _unmatched(location: str, beside: str, stored: set[int], listed: set[int]) -> list[Segment]:
    """A trajectory that only one of the two files has was not recorded to its end, or is of another recording."""
    name, remedy = _files.basename(beside), "Mend that file, or remove it to go without"
    causes = {"lists {:,} trajectories that this file lacks": listed - stored}
    causes["has no entry for {:,} of its trajectories"] = stored - listed
    return [
        LostSegment.of(
            location,
            len(numbers),
            None,
            f"{name} {cause.format(len(numbers))}, first traj_{min(numbers)}. {remedy}",
            ids=[_episode_id(location, number) for number in sorted(numbers)],
        )
        for cause, numbers in causes.items()
        if numbers
    ]


def _rate(described: Mapping[str, Any]) -> float | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return float(described["env_info"]["env_kwargs"]["sim_config"]["control_freq"])
    return None


def _setting(described: Mapping[str, Any], name: str) -> Any:
    with contextlib.suppress(KeyError, TypeError):
        return described["env_info"]["env_kwargs"][name]
    return None


def _outline(group: Any, spend: _hdf5.Spend) -> Outline:
    def may_be_constant(names: Names) -> bool:
        if names[0] == "obs":
            return len(names) > 1 and names[1] not in _SENSED
        return names[0] not in (*_RENAMED, *_STATES, *_EVENTS) and names not in _ENDS

    with contextlib.suppress(_MalformedError):  # Reading will say so, or skip it.
        stored = _hdf5.datasets_among(_hdf5.nodes(group, spend)) if _hdf5.is_group(group) else {}
        rows = {names: _hdf5.num_rows(node) for names, node in stored.items()}
        if count := next((own for names, own in rows.items() if names[0] == "actions"), None):
            closes = any(names[0] in _STATES and own == count + 1 for names, own in rows.items())
            return {
                names: (node.shape or (), count + (closes and names[0] in _STATES))
                for names, node in stored.items()
                if may_be_constant(names)
            }
    return {}


def _sample(root: Any, numbers: Sequence[int], traits: _FileTraits) -> list[_Trajectory]:
    found = []
    for number in _hdf5_metadata.sample_of(numbers):
        with contextlib.suppress(_MalformedError):  # Reading will say so, or skip it.
            found.append(_Trajectory(root, number, traits))
    return found


def _legend(sample: Sequence[_Trajectory], described: Mapping[str, Any], mode: str, coding: Coding) -> Legend:
    extras = {new for own in sample for old, new in own.called.items() if old not in _STATES}
    legend = Legend.of({}, fps=_rate(described)).replace(
        action_fields=(*ACTION_FIELDS, *sorted(extras - {*ACTION_FIELDS})),
        event_fields=tuple(event for event in _EVENTS if event in extras),
    )
    widths = _hdf5_meaning.widths_of(((own.fields, {n: own.path(n) for n in own.fields}) for own in sample), coding)
    return _meaning.described(legend, widths, mode, _setting(described, "robot_uids"))


class ManiSkillReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        return _hdf5.files_with(folder, files, lambda root: bool(_numbers_in(root)))

    def plan(self, found: Found, planning: Planning) -> Source:
        stamps, name = [found.detail], _files.shown(found.location)
        beside = _files.child(_files.parent(found.location), f"{_files.basename(name).rpartition('.')[0]}.json")
        described: dict[str, Any] = {}
        entries: dict[int, dict[str, Any]] = {}
        if _files.kind(beside):
            stamps.append(Stamp.of(beside, _files.entry(beside)))
            described, entries = _read_json(beside)
        allowance = Allowance(stamps[0], planning)
        with _hdf5.opened(stamps[0]) as root:
            stored, spend = _numbers_in(root), Allowance(stamps[0]).spend
            groups = (_hdf5.child(root, f"traj_{number}") for number in _hdf5_metadata.sample_of(stored))
            traits = _FileTraits(_hdf5_fields.stated_once((_outline(group, spend) for group in groups), _STATES))
            metadata_bytes = allowance.spend_on_episodes(
                stored, lambda number, own: _Trajectory(root, number, traits, own.spend).metadata({}, own)
            )
            sample = _sample(root, stored, traits)
            sizes = [own.length * sum(map(_hdf5.row_bytes, own.fields.values())) + metadata_bytes for own in sample]
            rest, strays = _hdf5_metadata.beside_episodes(
                root, lambda names: len(names) == 1 and bool(_TRAJECTORY.fullmatch(names[0])), allowance
            )
            stated = [((key,), value) for key, value in described.items()]
            arrays = _hdf5.datasets_among(rest).items()
            metadata = _hdf5_metadata.of_dataset(stated, arrays, {("/",): root, **rest}, allowance)
            coding = Coding.of_sample(own.fields for own in sample)
            traits = traits._replace(coding=coding, instruction=_hdf5_text.instruction_in(metadata))
            listed = set(entries if len(stamps) > 1 else stored)
            usual = _setting(described, "control_mode")
            modes = {n: str(entries.get(n, {}).get("control_mode") or usual) for n in stored if n in listed}
            legends = {}
            for mode in dict.fromkeys(modes.values()):
                own_numbers = [number for number in modes if modes[number] == mode]
                own_sample = sample if own_numbers == stored else _sample(root, own_numbers, traits)
                legends[mode] = _legend(own_sample, described, mode, coding)
        size = max(sum(sizes) // max(len(sizes), 1), stamps[0].size // len(stored) if coding.pictures else 1)
        segments: list[Segment] = []
        for (mode, _), run in itertools.groupby(enumerate(modes), lambda n: (modes[n[1]], n[0] // _SEGMENT_EPISODES)):
            numbers = tuple(number for _, number in run)
            segments.append(
                _Trajectories(
                    location=found.location,
                    stamps=tuple(stamps),
                    num_episodes=len(numbers),
                    stored_bytes=stamps[0].size * len(numbers) // len(stored),
                    decoded_bytes=size * len(numbers),
                    legend=legends[mode],
                    numbers=numbers,
                    entries={number: entries[number] for number in numbers if number in entries},
                    traits=traits,
                )
            )
        legend = functools.reduce(Legend.union, legends.values()) if legends else Legend()
        segments += _unmatched(found.location, beside, set(stored), listed)
        segments += _hdf5_metadata.misnamed(found.location, strays, "traj_N")
        closes = {own.closes for own in sample}
        final_step = _facts.FINAL_STEPS[closes.pop()] if len(closes) == 1 else None
        moved = "obs, actions and rewards are called observation, action and reward. No row is moved."
        moved += "" if len(stamps) > 1 else " No JSON file lies beside it to give seeds and a rate."
        return Source(found.location, segments, legend, final_step, metadata or None, moved=moved)
