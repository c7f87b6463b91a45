"""Reads D4RL files. One table has the rows of all episodes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._abilities import KnowsSizes, RandomAccess
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._shared import _hdf5, _hdf5_metadata, _hdf5_text, _names, _transitions
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_fields import Coding
from beam_envlog._formats._shared._hdf5_metadata import Allowance
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._formats.d4rl import EPISODE_ENDS, _ends
from beam_envlog._model import _facts, _tree
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS, Legend
from beam_envlog._system import _files
from beam_envlog._system._limits import MAX_TABLE_ROWS
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import _MalformedError

_FLAGS = (("terminals",), ("timeouts",))
_RENAMED = {
    "observations": "observation",
    "next_observations": FOLLOWING,
    "actions": "action",
    "rewards": "reward",
    "infos": "custom_data",
}
_TWINS = ("observations", "next_observations")
_SEGMENT_EPISODES = 4096  # This keeps each range a small element.


@dataclass(frozen=True, eq=False, kw_only=True)
class _TableEpisodes(KnowsSizes, RandomAccess):
    bounds: Array  # These are among the rows of the file.
    endings: Array
    first_number: int
    fields: Mapping[Names, Names]  # It has the path of each dataset with a row for each step.
    closes: bool  # The file has the observation that each action led to.
    coding: Coding
    instruction: str | None
    instruction_fields: tuple[Names, ...]

    def episode_bytes(self) -> Array:
        return np.asarray(np.diff(self.bounds) * (self.decoded_bytes / (self.bounds[-1] - self.bounds[0])))

    def episode_id(self, number: int) -> str:
        return super().episode_id(self.first_number + number)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        lengths = np.diff(self.bounds[start : stop + 1]) + self.closes
        facts = {"num_steps": lengths, "ending": self.endings[start:stop], "has_filler": self.closes}
        if self.instruction or self.instruction_fields:
            with _hdf5.opened(self.stamps[0]) as root:
                fields = {names: _hdf5.at(root, names) for names in self.instruction_fields}
                spans = itertools.starmap(slice, itertools.pairwise(self.bounds[start : stop + 1].tolist()))
                facts["metadata"] = [_hdf5_text.with_instruction({}, fields, self.instruction, rows) for rows in spans]
        return facts

    def _columns(self, start_row: int, stop_row: int, options: ReadOptions) -> dict[str, Any]:
        with _hdf5.opened(self.stamps[0]) as root:
            stored, rows = _hdf5.datasets(root), slice(start_row, stop_row)
            wanted = (n for n, path in self.fields.items() if options.enters(path) or (self.closes and n[0] in _TWINS))
            read = self.coding.read(_hdf5.FieldReader(), {names: stored[names] for names in wanted}, lambda _: rows)
        columns = _tree.nested({self.fields[names]: column for names, column in read.items()})
        if isinstance(reward := columns.get("reward"), np.ndarray) and reward.shape[1:] == (1,):
            columns["reward"] = reward[:, 0]
        return columns

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> _tree.Tree:
        if self.closes:  # Only the whole episode shows whether it keeps `next_observation`.
            return None
        first, end = self.bounds[number : number + 2].tolist()
        flags = _transitions.flags_of_rows(start, stop, end - first, self.endings[number] == "terminated")
        discount = _transitions.discounts(flags["is_terminal"])
        return self._columns(first + start, first + stop, options) | flags | {"discount": discount}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        bounds, endings = self.bounds[start : stop + 1] - self.bounds[start], self.endings[start:stop]
        columns = self._columns(int(self.bounds[start]), int(self.bounds[stop]), options)
        columns["discount"] = np.ones(bounds[-1], np.float32)
        columns["discount"][bounds[1:] - 1] = endings != "terminated"
        if not self.closes or _transitions.repeats(columns, bounds).all():
            return self._block(columns, bounds, endings)
        return stacked(  # Each episode keeps `next_observation` or not, whoever its neighbours are.
            [
                self._block(_tree.sliced(columns, slice(low, high)), np.array([0, high - low]), endings[[slot]])
                for slot, (low, high) in enumerate(zip(bounds[:-1], bounds[1:]))  # noqa: RUF007
            ]
        )

    def _block(self, columns: dict[str, Any], bounds: Array, endings: Array) -> Block:
        columns = _transitions.with_closing_row(columns, bounds) if self.closes else columns
        return _transitions.flagged(columns, np.diff(bounds) + self.closes, endings, self.closes, self.legend)


class D4rlReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        return _hdf5.files_with(
            folder, files, lambda root: {"observations", "actions", "terminals"} <= set(_hdf5.names_in(root))
        )

    def plan(self, found: Found, planning: Planning) -> Source:
        stamp, allowance = found.detail, Allowance(found.detail, planning)
        with _hdf5.opened(stamp) as root:
            stored = _hdf5.datasets_among(nodes := _hdf5.nodes(root, allowance.spend))
            count = _hdf5.num_rows(stored[_FLAGS[0]]) or 0
            if count > MAX_TABLE_ROWS:
                raise _MalformedError(f"it claims {count:,} rows, and the limit is {MAX_TABLE_ROWS:,}")
            fields = {n: d for n, d in stored.items() if n[0] != "metadata" and _hdf5.num_rows(d) == count}
            fields = {names: node for names, node in fields.items() if not _hdf5_text.is_one_instruction(names, node)}
            required = {*_RENAMED, "timeouts"} - {"infos"}
            if uneven := [names for names in stored if names not in fields and names[0] in required]:
                raise _MalformedError(
                    f"{'/'.join(uneven[0])} does not have the {count:,} rows of terminals. Restore the file"
                )
            # What is under metadata/ comes first, and so keeps its name.
            rest = sorted((names for names in stored if names not in fields), key=lambda names: names[0] != "metadata")
            others = [(names[names[0] == "metadata" and len(names) > 1 :], stored[names]) for names in rest]
            metadata = _hdf5_metadata.of_dataset((), others, {("/",): root, **nodes}, allowance)
            terminals, timeouts = (fields.pop(names, None) for names in _FLAGS)
            coding = Coding.of(fields)
            instruction_fields = tuple(n for n, node in fields.items() if _hdf5_text.is_unusually_named(n, node))
            closes = _hdf5.same_shapes(fields, *_TWINS, coding.pictures)
            compared = (names for names in fields if closes and names[0] == _TWINS[0] and not coding.has(names))
            twins = [(fields[names], fields[_TWINS[1], *names[1:]]) for names in compared]
            table = _ends.Table(_files.shown(stamp.location), count, terminals, timeouts, twins, allowance.spend)
            ends = _ends.find(table, planning.options.get(EPISODE_ENDS.key))
            fields |= {names: stored[names] for names in _FLAGS if names[0] in ends.kept_flags}
            row_bytes = sum(map(_hdf5.row_bytes, fields.values()))
            row_bytes = max(row_bytes, stamp.size // count) if coding.pictures else row_bytes
        called = _names.field_names((names[0] for names in fields), _RENAMED, (*FLAGS, "discount"))
        paths = {names: (called[names[0]], *names[1:]) for names in fields}
        extras = sorted(set(called.values()) - {"observation", *ACTION_FIELDS})
        legend = Legend(action_fields=(*ACTION_FIELDS, *extras))  # The other fields have a row for each action.
        instruction = _hdf5_text.instruction_in(metadata)
        segments, bounds, endings = [], ends.bounds, ends.endings
        for first in range(0, len(endings), _SEGMENT_EPISODES):
            own = bounds[first : first + _SEGMENT_EPISODES + 1]
            rows = int(own[-1] - own[0])
            segments.append(
                _TableEpisodes(
                    location=stamp.location,
                    stamps=(stamp,),
                    num_episodes=len(own) - 1,
                    num_steps=rows + closes * (len(own) - 1),
                    stored_bytes=stamp.size * rows // count,
                    decoded_bytes=rows * row_bytes,
                    bounds=own,
                    endings=endings[first : first + _SEGMENT_EPISODES],
                    first_number=first,
                    fields=paths,
                    closes=closes,
                    coding=coding,
                    instruction=instruction,
                    instruction_fields=instruction_fields,
                    legend=legend,
                )
            )
        return Source(stamp.location, segments, legend, _facts.FINAL_STEPS[closes], metadata or None, moved=ends.remark)
