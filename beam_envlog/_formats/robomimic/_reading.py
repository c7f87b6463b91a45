"""Reads robomimic files. The masks `train` and `valid` are splits, and the others are metadata."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._locator import Locator
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _hdf5, _hdf5_rows, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._formats.robomimic import _meaning
from beam_envlog._model import _facts, _tree
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import _MalformedError

_DEMO = re.compile(r"demo_(\d{1,18})")
_RENAMED = {"obs": "observation", "next_obs": FOLLOWING, "actions": "action", "rewards": "reward"}
_SPLITS = ("valid", "train")  # A demo that is in both is not trained on.
_INITIAL_STATE = "initial_state"  # Isaac Lab gives it one row.
_NO_SPLIT = "other"
_SAMPLED_DEMOS = 8
_SEGMENT_EPISODES = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class _Demos(Segment):
    names: tuple[str, ...]
    masks: dict[str, frozenset[str]]
    once: frozenset[Names]  # These arrays have no row for each step, and are metadata.
    instruction: str | None

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.location)}/{self.names[number]}"

    def numbers_in_source(self, numbers: Array) -> Array:
        return np.array([int(self.names[number].removeprefix("demo_")) for number in numbers.tolist()], np.int64)

    @contextlib.contextmanager
    def _demos(self, start: int, stop: int) -> Iterator[list[tuple[Any, str]]]:
        """The group and the name of each."""
        with _hdf5.opened(self.stamps[0]) as root:
            data = _hdf5.child(root, "data")
            yield [(_hdf5.child(data, name), name) for name in self.names[start:stop]]

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        with self._demos(start, stop) as demos:
            found = [(group, name, _hdf5.nodes(group)) for group, name in demos]
            lengths = [_length(self._fields(nodes), name) for _, name, nodes in found]
            return {"num_steps": lengths, "metadata": [self._metadata(*demo) for demo in found]}

    def _fields(self, nodes: Mapping[Names, Any]) -> dict[Names, Any]:
        """Those with a row for each step. An array without any rows is no field."""
        return {
            names: node
            for names, node in _hdf5.datasets_among(nodes).items()
            if names not in self.once and names[0] != _INITIAL_STATE and (names[0] in _RENAMED or _hdf5.num_rows(node))
        }

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        with self._demos(start, stop) as demos:
            return stacked([self._decode(*demo, options) for demo in demos])

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree:
        with self._demos(number, number + 1) as ((demo, name),):
            stored = self._fields(_hdf5.nodes(demo))
            if _hdf5.same_shapes(stored, "obs", "next_obs"):
                return None  # Only the whole demo shows whether it keeps `next_observation`.
            length, wanted = _length(stored, name), [names for names in stored if options.enters(_path(names))]
            is_done = ("dones",) in stored and bool(_hdf5.read(stored["dones",], slice(length - 1, length)).any())
            columns = _tree.nested({_path(names): _hdf5.read(stored[names], slice(start, stop)) for names in wanted})
        return columns | _transitions.flags_of_rows(start, stop, length, is_done)

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        with _hdf5.opened(self.stamps[0]) as root:
            data = _hdf5.child(root, "data")
            return [self._locators(data, self.names[number], names) for number in numbers]

    def _locators(self, data: Any, demo: str, wanted: tuple[str, ...]) -> dict[str, Locator]:
        stored, found = self._fields(_hdf5.nodes(_hdf5.child(data, demo))), dict[str, Locator]()
        closes = _hdf5.same_shapes(stored, "obs", "next_obs")
        count = _length(stored, demo) - closes
        for names, dataset in stored.items():
            twin = ("next_obs", *names[1:]) if closes and names[0] == "obs" else None
            # Only the whole demo shows whether it keeps `next_observation`, or which type holds both twins.
            needs_all = (closes and names[0] == "next_obs") or (twin and stored[twin].dtype != dataset.dtype)
            if (name := "/".join(_path(names))) in wanted and _hdf5_rows.holds_numbers(dataset) and not needs_all:
                closing = ("data", demo, *twin) if twin else None
                found[name] = _hdf5_rows.RowLocator(self.stamps[0], ("data", demo, *names), count, closing)
        return found

    def _metadata(self, demo: Any, name: str, nodes: Mapping[Names, Any]) -> Any:
        fields, stored = self._fields(nodes), _hdf5.datasets_among(nodes)
        arrays = {n: _hdf5.read(node) for n, node in stored.items() if n not in fields and _hdf5.num_rows(node) != 0}
        metadata = {"language_instruction": self.instruction} if self.instruction else {}
        metadata |= _hdf5.attributes(demo, frozenset(["num_samples"])) | _tree.nested(
            arrays | _hdf5.inner_attributes(nodes)
        )
        masks = {"masks": {mask: name in members for mask, members in self.masks.items()}} if self.masks else {}
        return metadata | masks or None

    def _decode(self, demo: Any, name: str, options: ReadOptions) -> Block:
        stored = self._fields(_hdf5.nodes(demo))
        closes, length = _hdf5.same_shapes(stored, "obs", "next_obs"), _length(stored, name)

        def is_wanted(names: Names) -> bool:
            twins = [(key, *names[1:]) for key in ("observation", FOLLOWING)] if closes and "obs" in names[0] else []
            return names == ("dones",) or any(map(options.enters, [_path(names), *twins]))

        columns = _tree.nested({_path(names): _hdf5.read(node) for names, node in stored.items() if is_wanted(names)})
        is_done = np.array([np.any(columns["dones"][-1]) if "dones" in columns else False])
        if closes:
            columns = _transitions.with_closing_row(
                {"observation": {}, FOLLOWING: {}} | columns, np.array([0, length - 1])
            )
        endings = _facts.endings_of(is_done, np.array([True]))
        return _transitions.flagged(columns, np.array([length]), endings, closes, self.legend)


def _path(names: Names) -> Names:
    return (_RENAMED.get(names[0], names[0]), *names[1:])


def _length(stored: Mapping[Names, Any], name: str) -> int:
    """With the closing row, if there is one."""
    lengths = {_hdf5.num_rows(node): "/".join(names) for names, node in stored.items()}
    if len(lengths) > 1 or None in lengths:
        found = " but ".join(f"{field} has {length or 0}" for length, field in list(lengths.items())[:2])
        raise _MalformedError(f"the fields of {name} differ in their rows: {found}")
    count = next(iter(lengths), 0) or 0
    return count and count + _hdf5.same_shapes(stored, "obs", "next_obs")


def _stated_once(sample: Sequence[Mapping[Names, Any]]) -> frozenset[Names]:
    """The arrays that in most demos have other rows than the actions. In only a few demos, that is damage."""
    votes: Counter[Names] = Counter()
    for demo in sample:
        rows = {names: _hdf5.num_rows(node) for names, node in demo.items()}
        steps = [count for names, count in rows.items() if names[0] in _RENAMED]
        for names, count in rows.items() if steps else ():
            if names[0] not in (*_RENAMED, "dones"):
                votes[names] += 1 if count not in steps or names[0] == _INITIAL_STATE else -1
    return frozenset(names for names, balance in votes.items() if balance > 0)


def _demo_names(root: Any) -> list[str]:
    data = _hdf5.child(root, "data")
    matches = filter(None, map(_DEMO.fullmatch, _hdf5.names_in(data) if _hdf5.is_group(data) else ()))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


class RobomimicReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, Entry]) -> Sequence[Found]:
        return _hdf5.files_with(folder, files, lambda root: bool(_demo_names(root)))

    def plan(self, found: Found, planning: Planning) -> Source:
        stamp = found.detail
        with _hdf5.opened(stamp) as root:
            names, data, listed = _demo_names(root), _hdf5.child(root, "data"), _hdf5.child(root, "mask")
            stored = _hdf5.datasets(listed) if _hdf5.is_group(listed) else {}
            masks = {"/".join(mask): frozenset(np.ravel(_hdf5.read(node)).tolist()) for mask, node in stored.items()}
            sample = [
                _hdf5.datasets(_hdf5.child(data, name)) for name in names[:: max(1, len(names) // _SAMPLED_DEMOS)]
            ]
            size = sum((_hdf5.num_rows(d) or 0) * _hdf5.row_bytes(d) for demo in sample for d in demo.values())
            closes = {_hdf5.same_shapes(demo, "obs", "next_obs") for demo in sample}
            once = _stated_once(sample)
            cameras = [n[1] for n, node in sample[0].items() if n[0] == "obs" and len(node.shape or ()) == 4]
            beside = _hdf5.inner_attributes({("/",): root, **{("mask", *n): node for n, node in stored.items()}})
            metadata = _meaning.parsed(_hdf5.attributes(data)) | _tree.nested(beside)
            unread = sorted(set(_hdf5.names_in(root)) - {"data", "mask"})
            unread += [f"data/{name}" for name in sorted(set(_hdf5.names_in(data)) - set(names))]
        planning.notes += _hdf5.unread_note(stamp.location, unread)
        if (instruction := _meaning.libero_instruction(metadata)) is not None:
            planning.notes.append(_meaning.libero_warning(_files.shown(stamp.location), cameras))
        # The other fields have a row for each action.
        extras = {_path(field)[0] for demo in sample for field in demo.keys() - once} - {"observation", *ACTION_FIELDS}
        legend = Legend.of({}, fps=_meaning.rate(metadata)).replace(action_fields=(*ACTION_FIELDS, *sorted(extras)))
        splits = {split: masks.pop(split) for split in _SPLITS if split in masks}

        def split_of(name: str) -> str | None:
            return next((split for split in splits if name in splits[split]), _NO_SPLIT if "train" in splits else None)

        segments = []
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
                    decoded_bytes=max(1, size // len(sample)) * len(own),
                    split=split,
                    names=own,
                    masks={mask: members.intersection(own) for mask, members in masks.items()},
                    once=once,
                    instruction=instruction,
                    legend=legend,
                )
            )
        final_step = _facts.FINAL_STEPS[closes.pop()] if len(closes) == 1 else None
        return Source(stamp.location, segments, legend, final_step, metadata or None)
