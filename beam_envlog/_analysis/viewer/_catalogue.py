"""All that a server knows of the episodes so far, and the changes that bring a page's table up to date."""

import functools
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics import _presentation, _scope
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.statistics._register import KINDS, Explainer
from beam_envlog._analysis.viewer import _episodes, _page, _pictures, _scanning, _summary
from beam_envlog._analysis.viewer._scanning import Key, Rows, Scanned
from beam_envlog._analysis.viewer._ticks import UNMARKED, Ticks
from beam_envlog._lists._id_files import ListRow
from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._passes import _lists
from beam_envlog._passes._plan import Plan
from beam_envlog.errors import UsageError

_EPISODE_BYTES = 24_000_000
_HELD_EPISODES = 3
_MOST_PROBLEMS = 20


class Catalogue:
    """A row's *place* is its position in the order in which rows became known, and never changes."""

    def __init__(self, plan: Plan, ticks: Ticks) -> None:
        self.plan, self._ticks, self._lock = plan, ticks, threading.Lock()
        listing = _lists.Listing([plan])
        ids = functools.cache(lambda: {row.id for row in listing.rows})
        ticks.locate_with(listing.locate, lambda id: id in ids())
        self._marks: dict[int, dict[str, Any]] = {}  # These have been sent, by place.
        self._marked_at, self._file_problem = ticks.edits, ""
        self._keys: list[Key] = []
        self._entries: list[ListRow] = []
        self._places: dict[Key, int] = {}
        self._twins: dict[Key, list[int]] = {}  # A user's function may make further episodes with the same key.
        self._scanned: Counter[Key] = Counter()
        self._changes: list[str] = []
        self._accumulator, self._evidence = Accumulator(), dict[int, Any]()
        self._problems: dict[str, None] = {}
        self._status: dict[str, Any] = {"looked": 0, "total": plan.episodes.count, "counts": {}, "isDone": False}
        self._done_at = 0
        self._block = functools.lru_cache(_HELD_EPISODES)(self._read)
        self._cameras = functools.lru_cache(_HELD_EPISODES)(lambda place: _pictures.cameras_of(self._block(place)))

    def add_listed(self, rows: Rows) -> None:
        with self._lock:
            places = range(len(self._keys), len(self._keys) + len(rows.keys))
            self._places.update(zip(rows.keys, places))
            self._keys += rows.keys
            self._entries += rows.entries
            self._change(places, rows.columns)

    def add_scanned(self, scanned: Scanned, looked: int) -> None:
        self._accumulator.merge(scanned.accumulator)
        with self._lock:
            for rows in scanned.rows:
                self._change(list(map(self._place_of, rows.keys, rows.entries)), rows.columns)
            self._status["looked"] += looked
        for problem in scanned.problems:
            self.add_problem(problem)

    def _place_of(self, key: Key, entry: ListRow) -> int:
        self._scanned[key] += 1
        if key in self._places and self._scanned[key] == 1:
            self._entries[self._places[key]] = entry  # It now has its key.
            return self._places[key]
        if self._places.setdefault(key, len(self._keys)) != len(self._keys):
            self._twins.setdefault(key, []).append(len(self._keys))
        self._keys.append(key)
        self._entries.append(entry)
        return len(self._keys) - 1

    def _change(self, places: Sequence[int], columns: Mapping[str, list[Any]]) -> None:
        """A column that has one value throughout is sent as that value."""
        short = {key: own if own.count(own[0]) < len(own) else {"all": own[0]} for key, own in columns.items()}
        self._changes.append(_page.as_json({"places": list(places), "columns": short}))
        if "name" in columns:
            self._send_marks(places)

    def _send_marks(self, places: Iterable[int]) -> None:
        """Those that have changed."""
        changed = {}
        for place in places:
            piece = _facts.full_id("", self._keys[place][1])
            if (marks := self._ticks.marks_of(self._entries[place], piece)) != self._marks.get(place, UNMARKED):
                changed[place] = self._marks[place] = marks
        if changed:
            self._change(list(changed), {key: [own[key] for own in changed.values()] for key in UNMARKED})

    def _follow_file(self) -> None:
        try:
            self._ticks.refresh()
            self._file_problem = ""
        except (UsageError, OSError) as error:
            self._file_problem = f"The marks that are shown may be old, and none can be saved. {error}"
        if self._marked_at != self._ticks.edits:
            self._marked_at = self._ticks.edits
            self._send_marks(range(len(self._keys)))

    def add_problem(self, text: str) -> None:
        with self._lock:
            if len(self._problems) < _MOST_PROBLEMS:
                self._problems[text] = None

    def judge(self, is_done: bool) -> None:
        """Names the suspects among the episodes so far. Some are suspects only until more have been seen."""
        table, _ = self._accumulator.register.judged()
        explain, rows = Explainer(table), np.flatnonzero(np.logical_or.reduce([table[kind] for kind in KINDS])).tolist()
        evidence = dict[int, Any]()
        for row in rows:
            key = int(table["origin"][row]), int(table["first_step"][row])
            evidence |= dict.fromkeys([self._places[key], *self._twins.get(key, ())], explain.of_row(row))
        changed = [place for place in {*evidence, *self._evidence} if evidence.get(place) != self._evidence.get(place)]
        status: dict[str, Any] = {"counts": {kind: count for kind in KINDS if (count := int(table[kind].sum()))}}
        if is_done:
            statistics = self._accumulator.result(_scope.names_splits([self.plan], self.plan.operations))
            remarks = " ".join(_presentation.remarks(statistics))
            status |= {"isDone": True, "headline": _presentation.headline(statistics), "remarks": remarks}
            status["statistics"] = _summary.as_html(statistics)
        with self._lock:
            self._evidence, self._status = evidence, self._status | status
            if is_done:  # Until then, each score changes as more episodes are seen.
                self._send_scores(*_scanning.scores_of(self._accumulator.register))
            if changed:
                self._change(changed, {"evidence": [evidence.get(place, []) for place in changed]})
            if is_done:
                self._done_at = len(self._changes)
                self._change([], {})

    def _send_scores(self, keys: Sequence[Key], columns: Mapping[str, list[Any]]) -> None:
        if columns:
            self._change([self._places[key] for key in keys], columns)

    def changes_since(self, count: int, more: Mapping[str, Any]) -> str:
        """`more` is added to the status. The statistics are long, and each page gets them once."""
        with self._lock:
            self._follow_file()
            status = self._status | {"problems": list(self._problems), "fileProblem": self._file_problem, **more}
            if count > self._done_at:
                status.pop("statistics", None)
            changes = ",".join(self._changes[count:])
            return f'{{"next":{len(self._changes)},"status":{_page.as_json(status)},"changes":[{changes}]}}'

    def mark(self, places: Sequence[int], cells: Mapping[str, str]) -> None:
        """The pieces of an episode are marked together."""
        with self._lock:
            lacking = np.array([self._keys[place][0] for place in places if not self._entries[place].key], np.int64)
            taken = _lists.with_keys(self.plan.episodes.only(lacking), self.plan.options)
            for place in places:  # A row can be marked before it has been looked at.
                self._entries[place] = taken.get(self._keys[place][0], self._entries[place])
            self._ticks.change(dict.fromkeys(self._entries[place] for place in places), cells)
            self._follow_file()
            self._send_marks(range(len(self._keys)))

    def _read(self, place: int) -> Block:
        key = self._keys[place]
        skipped = [self._places[key], *self._twins.get(key, ())].index(place)
        for number, (_, block) in enumerate(_scanning.read(self.plan, {key}, cached=True)):
            if number == skipped:
                return block
        raise UsageError(f"{self._entries[place].id} cannot be read, as it is damaged or has changed.")

    def details(self, place: int) -> str:
        evidence, cameras = self._evidence.get(place, ()), self._cameras(place)
        return _page.as_json(_episodes.details(self._block(place), _EPISODE_BYTES, False, evidence, cameras))

    def frames(self, place: int, start: int, stop: int) -> bytes:
        """For each camera in turn, the file of each step after four bytes with its length."""
        cameras = self._cameras(place).values()
        files = (_pictures.served_file(own, row) for own in cameras for row in range(len(own.column))[start:stop])
        return b"".join(len(file).to_bytes(4, "little") + file for file in files)
