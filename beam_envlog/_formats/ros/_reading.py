"""A recording as a segment. Each of its episodes is read alone, so workers can share a long one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._formats._abilities import HasGlimpse, KeepsState, KnowsSizes, Lister, Listing, Locator, RandomAccess
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._shared import _transitions
from beam_envlog._formats.ros import _aligning, _pictures
from beam_envlog._formats.ros._aligning import Rows
from beam_envlog._formats.ros._choosing import Choice, naming
from beam_envlog._formats.ros._pictures import Film, PictureLocator
from beam_envlog._formats.ros.containers import Recording
from beam_envlog._formats.ros.messages import PICTURE, VIDEO
from beam_envlog._model import _tree
from beam_envlog._model._block import BLOCK_BYTES, Block
from beam_envlog._model._columns import Array
from beam_envlog._model._streams import SECOND, Run
from beam_envlog._system import _cache
from beam_envlog.errors import DamageError

_HELD_BYTES = 128 << 20  # Pictures are read as they are written, so an episode takes no more than about this.
_WHOLE_LOOK_BYTES = 32 << 20
_GLIMPSE = 2 * SECOND


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordedEpisodes(KnowsSizes, KeepsState, RandomAccess, HasGlimpse):
    recording: Recording
    choice: Choice
    runs: Sequence[Run] | None  # Without any, all of it is one episode.
    name: str
    plan_id: str
    is_glimpse: bool = False

    least_episode_bytes = BLOCK_BYTES  # Each episode has a legend of its own, and so a block.

    def episode_id(self, number: int) -> str:
        return self.name if self.runs is None else f"{self.name}/{number}"

    def episode_bytes(self) -> Array:
        start, end = self.recording.start, self.recording.end
        spans = [(end if run.stop is None else run.stop) - run.start for run in self.runs or ()] or [end - start]
        return np.maximum(np.array(spans, np.float64) * (self.stored_bytes / max(end - start, 1)), 1)

    @property
    def largest_episode_bytes(self) -> int:
        largest = int(self.episode_bytes().max())
        return largest if any(own.kind == VIDEO for own in self.choice.fields) else min(largest, _HELD_BYTES)

    def glimpse(self) -> Self:
        return dataclasses.replace(self, is_glimpse=True) if self.stored_bytes > _WHOLE_LOOK_BYTES else self

    def _rows(self, number: int) -> Rows:
        """They are kept, as the checks before a job look at its first episode several times."""
        start, stop = self.runs[number][:2] if self.runs else (None, None)
        earlier = self.runs[:number] if self.runs else ()
        if self.is_glimpse:
            end = max(start or 0, self.choice.begun) + _GLIMPSE
            if stop is None or end < stop:  # A part does not show what the whole episode lacks.
                stop, earlier = end, ()
        rows: Rows | None = _cache.indexes.get(key := (self.plan_id, self.location, start, stop))
        if rows is None:
            with naming(self.recording):
                rows = _aligning.rows_between(self.recording, self.choice, start, stop, earlier)
            _cache.indexes.put(key, rows, rows.nbytes)
        return rows

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        def listing(number: int, stop: int) -> Listing:
            assert stop == number + 1
            rows, run = self._rows(number), self.runs[number] if self.runs else None
            ending = "unfinished" if self.recording.is_cut_off and (not run or run.stop is None) else "truncated"
            metadata: dict[str, Any] = {name: dict(record) for name, record in self.recording.metadata.items()}
            metadata |= rows.metadata | ({"episode_value": run.value} if run and run.value is not True else {})
            facts = {"num_steps": rows.length, "metadata": [metadata], "ending": ending, "has_filler": False}
            return Listing(facts, lambda *_: self._block(rows, ending, options), rows.legend)

        return listing

    def _block(self, rows: Rows, ending: str, options: ReadOptions) -> Block:
        def is_read(name: str) -> bool:
            return options.enters(tuple(name.split("/")))

        fields = [own for own in self.choice.fields if is_read(own.name)]
        film = Film(self.recording, self.stamps, frozenset(own.topic for own in fields if own.kind == PICTURE))
        columns = dict.fromkeys(own.name for own in fields) | {n: own for n, own in rows.columns.items() if is_read(n)}
        with naming(self.recording):
            for cause in (own for own in columns.values() if isinstance(own, str)):
                raise DamageError(cause)
            for own in (own for own in fields if own.kind == PICTURE):
                columns[own.name] = _pictures.pictures(film, own, rows.shots[own.name])
            for own in (own for own in fields if own.kind == VIDEO):
                columns[own.name] = _pictures.video(self.recording, own, rows.keys[own.name], rows.shots[own.name])
        tree = _tree.nested({tuple(name.split("/")): column for name, column in columns.items()})
        block = _transitions.flagged(tree, np.array([rows.length]), np.array([ending], object), False, rows.legend)
        if ending == "unfinished":
            block.trees[0]["is_last"] = _transitions.flags_of_rows(0, rows.length, 0, False)["is_last"]
        return block

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        fields = [own for own in self.choice.fields if own.kind == PICTURE and own.name in names]
        film = Film(self.recording, self.stamps, frozenset())
        return [
            {own.name: PictureLocator(film, own, self._rows(number).shots[own.name]) for own in fields}
            for number in numbers
        ]
