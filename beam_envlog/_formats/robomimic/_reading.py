"""Reads robomimic files. The masks `train` and `valid` are splits, and the others are metadata."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats import _segment
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import Empty, ReadOptions, Segment
from beam_envlog._formats._shared import _hdf5, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._model import _facts
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._legend import ACTION_FIELDS, Legend
from beam_envlog._system import _files
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import DamageError, _MalformedError

_DEMO = re.compile(r"demo_(\d{1,18})")
_RENAMED = {"obs": "observation", "next_obs": FOLLOWING, "actions": "action", "rewards": "reward"}
_SPLITS = ("valid", "train")  # a demo that is in both is not trained on
_NO_SPLIT = "other"
_SAMPLED_DEMOS = 8
_SEGMENT_EPISODES = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class _Demos(Segment):
    names: tuple[str, ...]
    masks: dict[str, frozenset[str]]
    legend: Legend

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.location)}/{self.names[number]}"

    def group(self, start: int, stop: int, first_index: int, options: ReadOptions) -> Iterator[Block | Empty]:
        @contextlib.contextmanager
        def demos(low: int, high: int) -> Iterator[list[Any]]:
            try:
                with _hdf5.opened(self.stamps[0]) as root:
                    yield [_hdf5.child(_hdf5.child(root, "data"), name) for name in self.names[low:high]]
            except DamageError as error:
                raise _segment.damage(error, first_index + low, first_index + high - 1) from None

        def decode(low: int, high: int) -> Block:
            with demos(low, high) as groups:
                return stacked(
                    [self._decode(group, name, options) for group, name in zip(groups, self.names[low:high])]
                )

        with demos(start, stop) as groups:
            lengths = [_length(_hdf5.datasets(group), name) for group, name in zip(groups, self.names[start:stop])]
            metadata = [self._metadata(group, name) for group, name in zip(groups, self.names[start:stop])]
        for has_steps, run in itertools.groupby(range(start, stop), lambda number: lengths[number - start] > 0):
            numbers = list(run)
            if not has_steps:
                yield from (Empty(first_index + number, self.episode_id(number)) for number in numbers)
                continue
            facts = _facts.new_facts(
                len(numbers),
                index=np.array(numbers) + first_index,
                id=list(map(self.episode_id, numbers)),
                source=_files.shown(self.location),
                split=self.split,
                num_steps=[lengths[number - start] for number in numbers],
                metadata=[metadata[number - start] for number in numbers],
            )
            yield Block.lazy(facts, self.legend, _segment.loader(decode, numbers[0], numbers[-1] + 1))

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
        )  # they have a row for each action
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
