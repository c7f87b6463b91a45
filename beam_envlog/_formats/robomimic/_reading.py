"""Reads robomimic files. The masks `train` and `valid` are splits, and the others are metadata."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _hdf5, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._model import _facts
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._legend import ACTION_FIELDS, Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import _MalformedError

_DEMO = re.compile(r"demo_(\d{1,18})")
_RENAMED = {"obs": "observation", "next_obs": FOLLOWING, "actions": "action", "rewards": "reward"}
_SPLITS = ("valid", "train")  # A demo that is in both is not trained on.
_NO_SPLIT = "other"
_SAMPLED_DEMOS = 8
_SEGMENT_EPISODES = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class _Demos(Segment):
    names: tuple[str, ...]
    masks: dict[str, frozenset[str]]

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.location)}/{self.names[number]}"

    @contextlib.contextmanager
    def _demos(self, start: int, stop: int) -> Iterator[list[tuple[Any, str]]]:
        """The group and the name of each."""
        with _hdf5.opened(self.stamps[0]) as root:
            data = _hdf5.child(root, "data")
            yield [(_hdf5.child(data, name), name) for name in self.names[start:stop]]

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        with self._demos(start, stop) as demos:
            lengths = [_length(_hdf5.datasets(group), name) for group, name in demos]
            return {"num_steps": lengths, "metadata": [self._metadata(*demo) for demo in demos]}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        with self._demos(start, stop) as demos:
            return stacked([self._decode(*demo, options) for demo in demos])

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree:
        with self._demos(number, number + 1) as ((demo, name),):
            stored = _hdf5.datasets(demo)
            if _hdf5.same_shapes(stored, "obs", "next_obs"):
                return None  # Only the whole demo shows whether it keeps `next_observation`.
            length, wanted = _length(stored, name), [names for names in stored if options.enters(_path(names))]
            is_done = ("dones",) in stored and bool(_hdf5.read(stored["dones",], slice(length - 1, length)).any())
            columns = _hdf5.nested({_path(names): _hdf5.read(stored[names], slice(start, stop)) for names in wanted})
        return columns | _transitions.flags_of_rows(start, stop, length, is_done)

    def _metadata(self, demo: Any, name: str) -> Any:
        masks = {"masks": {mask: name in members for mask, members in self.masks.items()}} if self.masks else {}
        return _hdf5.attributes(demo, frozenset(["num_samples"])) | masks or None

    def _decode(self, demo: Any, name: str, options: ReadOptions) -> Block:
        stored = _hdf5.datasets(demo)
        closes, length = _hdf5.same_shapes(stored, "obs", "next_obs"), _length(stored, name)

        def is_wanted(names: Names) -> bool:
            twins = [(key, *names[1:]) for key in ("observation", FOLLOWING)] if closes and "obs" in names[0] else []
            return names == ("dones",) or any(map(options.enters, [_path(names), *twins]))

        columns = _hdf5.nested({_path(names): _hdf5.read(node) for names, node in stored.items() if is_wanted(names)})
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
            metadata = _hdf5.attributes(data)
        fps = None
        with contextlib.suppress(KeyError, TypeError, ValueError):
            metadata["env_args"] = json.loads(metadata["env_args"])
            fps = float(metadata["env_args"]["env_kwargs"]["control_freq"])
        extras = sorted({_path(field)[0] for demo in sample for field in demo} - {"observation", *ACTION_FIELDS})
        legend = Legend.of({}, fps=fps).replace(
            action_fields=(*ACTION_FIELDS, *extras)
        )  # The other fields have a row for each action.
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
                    legend=legend,
                )
            )
        final_step = _facts.FINAL_STEPS[closes.pop()] if len(closes) == 1 else None
        return Source(stamp.location, segments, legend, final_step, metadata or None)
