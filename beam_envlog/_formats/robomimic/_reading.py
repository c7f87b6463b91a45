"""Reads robomimic files. The masks `train` and `valid` are splits, and the others are metadata."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import Locator, NumbersEpisodes, RandomAccess
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import (
    _hdf5,
    _hdf5_fields,
    _hdf5_metadata,
    _hdf5_rows,
    _hdf5_text,
    _names,
    _transitions,
)
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_fields import Coding, Outline
from beam_envlog._formats._shared._hdf5_metadata import Allowance
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._formats.robomimic import _isaac, _meaning
from beam_envlog._formats.robomimic._isaac import INITIAL_STATE, STATES
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import _MalformedError

_DEMO = re.compile(r"demo_(\d{1,18})")
_RENAMED = {"obs": "observation", "next_obs": FOLLOWING, "actions": "action", "rewards": "reward"}
_SPLITS = ("valid", "train")  # A demo that is in both is not trained on.
_NO_SPLIT = "other"
_MADE = (*FLAGS, "observation", FOLLOWING)
_ENDS = (("dones",), ("is_terminal",))  # The first of these that a demo has says how it ended.
_OBSERVED = ("obs", "robot_states")  # LIBERO records these after the action, and all else before it or with it.
_FIRST_ACTION, _LAST_STATE = "first_action", "last_state"
_NEXT_STATES = "next_states"
_TWINS = ("obs", "next_obs")
_SEGMENT_EPISODES = 1024
_NOT_STATED = (KeyError, TypeError, ValueError, ZeroDivisionError, AttributeError, RecursionError)
_COMPARED_ROWS = 256
_ARM_JOINTS = 7


class _FileTraits(NamedTuple):
    """What holds for all demos of a file."""

    once: frozenset[Names]  # These arrays have no row for each step, and are metadata.
    observes_after_acting: bool
    records_states_after_acting: bool
    instruction: str | None
    coding: Coding


class _Demo:
    """The datasets of one, by what their rows are."""

    def __init__(self, data: Any, name: str, layout: _FileTraits, spend: _hdf5.Spend | None = None) -> None:
        self._name, self._layout, self._group = name, layout, _hdf5.child(data, name)
        self._nodes = _nodes_of(self._group, name, spend)
        self._fields = _fields_among(stored := _hdf5.datasets_among(self._nodes), layout.once)
        # Each of these fields moves down a row, after its initial value.
        self._initial = _initial_states(stored) if layout.records_states_after_acting else {}
        self._paths = _paths(self._fields, stored, layout.records_states_after_acting)
        self.closes = _hdf5.same_shapes(self._fields, *_TWINS, layout.coding.pictures)
        self.count = _num_actions(self._fields, name)
        self.length = self.count and self.count + self.closes
        # A row's action then moves up to the observation before it, and the last observation closes the episode.
        self.is_shifted = layout.observes_after_acting and _can_shift(self._fields)

    def _moves(self, names: Names) -> bool:
        return self.is_shifted and names[0] not in _OBSERVED

    def metadata(self, masks: Mapping[str, frozenset[str]], allowance: Allowance) -> Any:
        stored = _hdf5.datasets_among(self._nodes)
        arrays = {
            names: node for names, node in stored.items() if names not in self._fields and _hdf5.num_rows(node) != 0
        }
        stated = dict(_hdf5_metadata.attributes(self._group, allowance))
        if str(stated.get(("num_samples",))) == str(self.count):
            del stated["num_samples",]
        made: dict[str, Any] = (
            {"masks": {mask: self._name in members for mask, members in masks.items()}} if masks else {}
        )
        if self.is_shifted and self.count:  # No observation was stored before it, so it has no row.
            first = self._row(filter(self._moves, self._fields), 0, allowance)
            made[_FIRST_ACTION] = _tree.nested({self._paths[names]: value for names, value in first.items()})
        if self._initial and self.count:  # No observation was stored with it, so it has no row.
            last = self._row(self._initial, self.count - 1, allowance)
            made |= _tree.nested({(_LAST_STATE, *names[1:]): value for names, value in last.items()})
        metadata = _hdf5_metadata.gathered(stated.items(), arrays, self._nodes, allowance, **made)
        return _hdf5_text.with_instruction(metadata, self._fields, self._layout.instruction)

    def _row(self, wanted: Iterable[Names], row: int, allowance: Allowance) -> dict[Names, Any]:
        stored = {names: self._fields[names] for names in wanted}
        allowance.spend(sum(map(_hdf5.row_bytes, stored.values())))
        columns = _hdf5.FieldReader().read(stored, lambda _: slice(row, row + 1))
        return {names: _tree.map_leaves(lambda own: own[0], column) for names, column in columns.items()}

    def _read(self, wanted: Mapping[Names, Any], start: int, stop: int, fields: _hdf5.FieldReader) -> dict[Names, Any]:
        """Some rows of these fields, each of which is brought to our alignment."""

        def rows_of(names: Names) -> slice | None:
            if names in self._initial:
                return slice(max(start - 1, 0), stop - 1)
            if stop - start == self.count:
                return None
            # At least one stored row is read, as the filler takes its type from it.
            shifted = slice(min(start + 1, self.count - 1), min(stop + 1, self.count))
            return shifted if self._moves(names) else slice(start, stop)

        columns = self._layout.coding.read(fields, wanted, rows_of)
        for names in filter(self._moves, columns) if stop == self.count else ():
            columns[names] = _columns.extended(columns[names])[start - stop :]
        for names in columns.keys() & self._initial.keys() if start == 0 else ():
            initial = np.reshape(_hdf5.read(self._initial[names]), (1, *columns[names].shape[1:]))
            columns[names] = np.concatenate([initial, columns[names]])
        return columns

    def _is_terminated(self) -> bool:
        return next(
            (_hdf5.is_set(self._fields[names], self.count - 1) for names in _ENDS if names in self._fields), False
        )

    def rows(self, start: int, stop: int, options: ReadOptions) -> Tree:
        if self.closes:
            return None  # Only the whole demo shows whether it keeps `next_observation`.
        wanted = {names: node for names, node in self._fields.items() if options.enters(self._paths[names])}
        columns = self._read(wanted, start, stop, _hdf5.FieldReader())
        tree = _tree.nested({self._paths[names]: column for names, column in columns.items()})
        return tree | _transitions.flags_of_rows(start, stop, self.length, self._is_terminated())

    def block(self, options: ReadOptions, legend: Legend, fields: _hdf5.FieldReader) -> Block:
        def is_wanted(names: Names) -> bool:
            has_twin = self.closes and names[0] in _TWINS
            twins = [(key, *names[1:]) for key in ("observation", FOLLOWING)] if has_twin else []
            return names in _ENDS or any(map(options.enters, [self._paths[names], *twins]))

        stored = self._read({n: node for n, node in self._fields.items() if is_wanted(n)}, 0, self.count, fields)
        # The last stored flag has moved up a row with its action, or out of a demo that has only one.
        is_terminated = (
            self._is_terminated()
            if self.is_shifted
            else next((bool(np.any(stored[names][-1])) for names in _ENDS if names in stored), False)
        )
        columns = _tree.nested({self._paths[names]: column for names, column in stored.items()})
        if self.closes:
            columns = {"observation": {}, FOLLOWING: {}} | columns
            columns = _transitions.with_closing_row(columns, np.array([0, self.count]))
        endings = _facts.endings_of(np.array([is_terminated]), np.array([True]))
        return _transitions.flagged(columns, np.array([self.length]), endings, self.closes or self.is_shifted, legend)

    def locators(self, stamp: Stamp, wanted: tuple[str, ...]) -> dict[str, Locator]:
        found: dict[str, Locator] = {}
        for names, dataset in self._fields.items():
            twin = ("next_obs", *names[1:]) if self.closes and names[0] == "obs" else None
            # Only the whole demo shows whether it keeps `next_observation`, or which type holds both twins.
            needs_all = (self.closes and names[0] == "next_obs") or (twin and self._fields[twin].dtype != dataset.dtype)
            name, coding = "/".join(self._paths[names]), self._layout.coding
            if name in wanted and coding.can_locate(names, dataset) and not needs_all and names not in self._initial:
                place, first = ("data", self._name), int(self._moves(names))
                closing, picture = (*place, *twin) if twin else None, coding.format_of(names, dataset)
                found[name] = _hdf5_rows.RowLocator(
                    stamp, (*place, *names), self.count - first, closing, picture, first
                )
        return found


@dataclass(frozen=True, eq=False, kw_only=True)
class _Demos(NumbersEpisodes, RandomAccess):
    names: tuple[str, ...]
    masks: dict[str, frozenset[str]]
    layout: _FileTraits

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.location)}/{self.names[number]}"

    def numbers_in_source(self, numbers: Array) -> Array:
        return np.array([int(self.names[number].removeprefix("demo_")) for number in numbers.tolist()], np.int64)

    @contextlib.contextmanager
    def _demos(self, numbers: Iterable[int], spend: _hdf5.Spend | None = None) -> Iterator[Iterator[_Demo]]:
        with _hdf5.opened(self.stamps[0]) as root:
            data = _hdf5.child(root, "data")
            yield (_Demo(data, self.names[number], self.layout, spend) for number in numbers)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        allowance = Allowance(self.stamps[0])
        with self._demos(range(start, stop), allowance.spend) as demos:
            found = [(demo.length, demo.metadata(self.masks, allowance)) for demo in demos]
        return {"num_steps": [length for length, _ in found], "metadata": [metadata for _, metadata in found]}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        fields = _hdf5.FieldReader()
        with self._demos(range(start, stop)) as demos:
            return stacked([demo.block(options, self.legend, fields) for demo in demos])

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree:
        with self._demos([number]) as (demo,):
            return demo.rows(start, stop, options)

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        with self._demos(numbers) as demos:
            return [demo.locators(self.stamps[0], names) for demo in demos]


def _nodes_of(group: Any, name: str, spend: _hdf5.Spend | None) -> dict[Names, Any]:
    if not _hdf5.is_group(group):
        raise _MalformedError(f"{name} is no group")
    return _hdf5.nodes(group, spend)


def _fields_among(stored: Mapping[Names, Any], once: frozenset[Names]) -> dict[Names, Any]:
    """Those with a row for each step. An array without any rows is no field."""
    return {
        names: node
        for names, node in stored.items()
        if names not in once
        and names[0] != INITIAL_STATE
        and (names[0] in _RENAMED or _hdf5.num_rows(node))
        and not _hdf5_text.is_one_instruction(names, node)
    }


def _initial_states(stored: Mapping[Names, Any]) -> dict[Names, Any]:
    """For each of Isaac Lab's states that has one, the dataset with its value before the first action."""
    pairs = ((n, node, stored.get((INITIAL_STATE, *n[1:]))) for n, node in stored.items() if n[0] == STATES)
    return {
        names: first
        for names, node, first in pairs
        if first is not None
        and _hdf5.holds_numbers(node)
        and node.shape[0]
        and first.shape in (node.shape[1:], (1, *node.shape[1:]))
    }


def _paths(fields: Mapping[Names, Any], stored: Mapping[Names, Any], is_isaac: bool) -> dict[Names, Names]:
    """A demo that has no `obs` may have its observations under our names."""
    tops = {names[0] for names in fields}
    # Isaac Lab's states cannot move without an initial value, and then their name says when they are from.
    later = {names for names in fields if names[0] == STATES} - _initial_states(stored).keys() if is_isaac else ()
    made = (*(_MADE if "obs" in tops else FLAGS), *([_NEXT_STATES] if later else ()))
    called = _names.field_names(tops, _RENAMED, made)
    return {names: (_NEXT_STATES if names in later else called[names[0]], *names[1:]) for names in fields}


def _can_shift(fields: Mapping[Names, Any]) -> bool:
    """robomimic's own script, which adds `next_obs`, puts each observation before its action."""
    return {names[0] for names in fields} & {"obs", "next_obs"} == {"obs"}


def _num_actions(stored: Mapping[Names, Any], name: str) -> int:
    lengths = {_hdf5.num_rows(node): "/".join(names) for names, node in stored.items()}
    if len(lengths) > 1 or None in lengths:
        found = " but ".join(f"{field} has {length or 0}" for length, field in list(lengths.items())[:2])
        raise _MalformedError(f"the fields of {name} differ in their rows: {found}")
    return next(iter(lengths), 0) or 0


def _stated_once(sample: Sequence[Mapping[Names, Any]]) -> frozenset[Names]:
    """The arrays that in most demos have other rows than the actions. In only a few demos, that is damage."""
    votes: Counter[Names] = Counter()
    for demo in sample:
        rows = {names: _hdf5.num_rows(node) for names, node in demo.items()}
        steps = [count for names, count in rows.items() if names[0] in _RENAMED]
        for names, count in rows.items() if steps else ():
            if names[0] not in (*_RENAMED, "dones"):
                votes[names] += 1 if count not in steps or names[0] == INITIAL_STATE else -1
    usual = frozenset(names for names, balance in votes.items() if balance > 0)
    return usual | _hdf5_fields.stated_once(map(_outline, sample), _TWINS)


def _outline(demo: Mapping[Names, Any]) -> Outline:
    def may_be_constant(names: Names) -> bool:
        if names[0] in _TWINS:
            return len(names) > 1 and not _meaning.is_sensed(names[1])
        return names[0] not in (*_RENAMED, *_OBSERVED, STATES) and names not in _ENDS

    count = next((_hdf5.num_rows(node) for names, node in demo.items() if names[0] == "actions"), None)
    return {names: (node.shape or (), count) for names, node in demo.items() if count and may_be_constant(names)}


def _demo_names(root: Any) -> list[str]:
    data = _hdf5.child(root, "data")
    matches = filter(None, map(_DEMO.fullmatch, _hdf5.names_in(data) if _hdf5.is_group(data) else ()))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _lists_demos(dataset: Any) -> bool:
    return dataset.dtype.kind in "SO" or _hdf5.num_rows(dataset) == 0


def _is_demo(names: Names) -> bool:
    return len(names) == 2 and names[0] == "data" and bool(_DEMO.fullmatch(names[1]))


def _moved(layout: _FileTraits, fields: Collection[str], metadata: Mapping[str, Any]) -> str:
    after = "Isaac Lab stores each state after its action, so"
    remarks = {
        "LIBERO stores each observation after its action, so the actions, and all that is stored with them, are moved "
        f"up a row. The first is the metadata {_FIRST_ACTION}.": layout.observes_after_acting,
        f"{after} the states are moved down a row, after {INITIAL_STATE}. The last is the metadata {_LAST_STATE}.": (
            layout.records_states_after_acting and STATES in fields
        ),
        f"{after} states without an {INITIAL_STATE} are called {_NEXT_STATES}.": (
            layout.records_states_after_acting and _NEXT_STATES in fields
        ),
        "Frames stay as stored, which is upside down, as the simulator gives them.": (
            _hdf5_text.text_of(metadata.get("macros_image_convention")) == "opengl"
        ),
    }
    return " ".join(remark for remark, holds in remarks.items() if holds)


def _simulator(
    root: Any, stated: Mapping[str, Any], demo: Any, sample: Sequence[Mapping[Names, Any]]
) -> _meaning.Simulator:
    h5py = _hdf5.library()
    arguments = own if isinstance(own := stated.get("env_args"), dict) else {}
    version = _hdf5.natural(h5py.Group(root).attrs.get("format_version"))
    version = stated.get("format_version") if version is None else version
    is_kitchen = _hdf5.is_group(demo) and h5py.h5a.exists(demo, b"ep_meta")
    is_isaac = _isaac.is_isaac(arguments, version, itertools.chain.from_iterable(sample))
    return _meaning.Simulator(arguments, version, is_isaac, bool(is_kitchen))


class RobomimicReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        return _hdf5.files_with(folder, files, lambda root: bool(_demo_names(root)))

    def plan(self, found: Found, planning: Planning) -> Source:
        stamp, allowance = found.detail, Allowance(found.detail, planning)
        with _hdf5.opened(stamp) as root:
            names, data = _demo_names(root), _hdf5.child(root, "data")
            rest, strays = _hdf5_metadata.beside_episodes(root, _is_demo, allowance)
            arrays = _hdf5.datasets_among(rest)
            lists = {
                n: arrays.pop(n) for n in list(arrays) if n[0] == "mask" and len(n) > 1 and _lists_demos(arrays[n])
            }
            allowance.spend(sum(map(_hdf5.bytes_when_read, lists.values())))
            masks = {"/".join(n[1:]): frozenset(np.ravel(_hdf5.read(node)).tolist()) for n, node in lists.items()}
            stated = _with_parsed_arguments(_hdf5.attributes(rest.pop(("data",)), allowance.spend))
            entries = [((key,), value) for key, value in stated.items()]
            metadata = _hdf5_metadata.of_dataset(entries, arrays.items(), {("/",): root, **rest}, allowance)
            spend = Allowance(stamp).spend
            groups = (_hdf5.child(data, name) for name in _hdf5_metadata.sample_of(names))
            stored = [
                _hdf5.datasets_among(_hdf5.nodes(group, spend) if _hdf5.is_group(group) else {}) for group in groups
            ]
            once, simulator = _stated_once(stored), _simulator(root, stated, _hdf5.child(data, names[0]), stored)
            sample = [_fields_among(demo, once) for demo in stored]
            is_shifted = any(map(_can_shift, sample)) and _observes_after_acting(stated, sample[0])
            instruction = _libero_instruction(stated) or _hdf5_text.instruction_in(metadata)
            layout = _FileTraits(once, is_shifted, simulator.is_isaac, instruction, Coding.of_sample(sample))
            size = sum((_hdf5.num_rows(d) or 0) * _hdf5.row_bytes(d) for demo in sample for d in demo.values())
            size += len(sample) * allowance.spend_on_episodes(
                names, lambda name, own: _Demo(data, name, layout, own.spend).metadata({}, own)
            )
            closes = {
                _hdf5.same_shapes(demo, *_TWINS, layout.coding.pictures) or (is_shifted and _can_shift(demo))
                for demo in sample
            }
            paths = [_paths(fields, demo, simulator.is_isaac) for fields, demo in zip(sample, stored)]
            fields = {path[0] for own in paths for path in own.values()}
            # The other fields have a row for each action. Without observations, the simulator's states stand for them.
            observed = {"observation" if "observation" in fields else STATES, *(_OBSERVED if is_shifted else ())}
            moving = (*ACTION_FIELDS, *sorted(fields - {*observed, *ACTION_FIELDS}))
            legend = Legend.of({}, fps=_rate(metadata)).replace(action_fields=moving)
            legend = _meaning.described(legend, list(zip(sample, paths)), layout.coding, simulator)
        size = max(size // len(sample), stamp.size // len(names) if layout.coding.pictures else 1)
        splits = {split: masks.pop(split) for split in _SPLITS if split in masks}

        def split_of(name: str) -> str | None:
            return next((split for split in splits if name in splits[split]), _NO_SPLIT if "train" in splits else None)

        segments: list[Segment] = []
        for (split, _), run in itertools.groupby(
            enumerate(names), lambda n: (split_of(n[1]), n[0] // _SEGMENT_EPISODES)
        ):
            own = tuple(name for _, name in run)
            segments.append(
                _Demos(
                    location=stamp.location,
                    stamps=(stamp,),
                    num_episodes=len(own),
                    stored_bytes=stamp.size * len(own) // len(names),
                    decoded_bytes=size * len(own),
                    split=split,
                    names=own,
                    masks={mask: members.intersection(own) for mask, members in masks.items()},
                    layout=layout,
                    legend=legend,
                )
            )
        segments += _hdf5_metadata.misnamed(stamp.location, strays, "data/demo_N")
        final_step = _facts.FINAL_STEPS[closes.pop()] if len(closes) == 1 else None
        moved = _moved(layout, fields, stated)
        return Source(stamp.location, segments, legend, final_step, metadata or None, moved=moved)


def _with_parsed_arguments(attributes: Mapping[str, Any]) -> dict[str, Any]:
    arguments = _hdf5_text.parsed(attributes.get("env_args"))
    return dict(attributes) if arguments is None else {**attributes, "env_args": arguments}


def _rate(metadata: Mapping[str, Any]) -> float | None:
    with contextlib.suppress(*_NOT_STATED):
        return float(metadata["env_args"]["env_kwargs"]["control_freq"])
    with contextlib.suppress(*_NOT_STATED):
        simulation = metadata["env_args"]["sim_args"]
        return round(1 / float(simulation["dt"] * simulation["decimation"]), 3)
    return None


def _libero_instruction(metadata: Mapping[str, Any]) -> str | None:
    """Some files have it in quotes, or in pieces."""
    with contextlib.suppress(*_NOT_STATED):
        return "".join(_hdf5_text.parsed(metadata["problem_info"])["language_instruction"]).strip('"')
    return None


def _observes_after_acting(metadata: Mapping[str, Any], demo: Mapping[Names, Any]) -> bool:
    """LIBERO stores beside each action the observation that it led to.

    Some who record it again keep its attributes and store the earlier one. Their joints are then those of `states`.
    """
    if _libero_instruction(metadata) is None:
        return False
    with contextlib.suppress(*_NOT_STATED, IndexError):
        stored = demo["obs", "joint_states"], demo["states",]
        rows = slice(0, min(_COMPARED_ROWS, *map(_hdf5.num_rows, stored)))  # type: ignore[type-var]
        joints, states = (_hdf5.read(node, rows) for node in stored)
        simulated = states[:, 1 : 1 + _ARM_JOINTS]  # The simulator's state starts with the time.
        same_row, next_row = (np.abs(joints[:-1] - own).sum() for own in (simulated[:-1], simulated[1:]))
        return not 2 * same_row < next_row
    return True
