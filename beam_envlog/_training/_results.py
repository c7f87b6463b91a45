"""Keeps the results of a plan's operations for samples: their small fields, and references to the large ones."""

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _columns, _images, _roles, _stand_ins, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._passes._plan import Plan
from beam_envlog._system._scratch import ScratchFile
from beam_envlog._training import _fields
from beam_envlog._training._fields import Fields, Seen, columns_by_name
from beam_envlog._training._loading import compact, is_of
from beam_envlog._training._meanings import Meaning, Meanings
from beam_envlog._training._references import References, ResultLocator
from beam_envlog._training._stepping import CHANGED_ITS_MIND, Context, Listing, Stepping
from beam_envlog._training._store import UNREAD, RowStore
from beam_envlog.errors import UsageError

Columns = Mapping[str, Array | list[References]]  # A field with stand-ins has references for each episode.


class _Look(NamedTuple):
    """What runs with the same fields and types have in common."""

    seen: dict[str, Seen]
    names: list[str]
    roles: _roles.Roles


class _Kept(NamedTuple):
    look: int
    start: int
    size: int


class _Spool:
    """Holds what is asked of each run, until all have been seen and their fields can be decided."""

    def __init__(self, asked: Sequence[str]) -> None:
        self._asked, self._file, self._size = asked, ScratchFile(), 0
        self._numbers: dict[Any, int] = {}
        self.looks: list[_Look] = []

    def keep(self, context: Context, run: Block) -> _Kept:
        columns = columns_by_name(run, self._asked)
        number = self._numbers.setdefault((context, *map(_type_of, columns.items())), len(self.looks))
        if number == len(self.looks):
            names = [*_tree.all_names(run.columns), *_fields.names_of_facts(run)]
            self.looks.append(_Look(_fields.seen_in(context.source_name, run, self._asked), names, _roles.of(run)))
        content = pickle.dumps(_packed(run, columns, self._asked), pickle.HIGHEST_PROTOCOL)
        self._file.write(self._size, content)
        self._size += len(content)
        return _Kept(number, self._size - len(content), len(content))

    def columns(self, kept: _Kept) -> Any:
        return pickle.loads(self._file.read(kept.start, kept.size))


def _type_of(entry: tuple[str, Array]) -> tuple[Any, ...]:
    name, column = entry
    if column.dtype != object:
        return name, column.dtype, column.shape[1:]
    first = _stand_ins.first_in(column) or _images.first_value(column)
    return name, getattr(first, "kind", type(first)), _columns.is_regular(column)


def _packed(run: Block, columns: Mapping[str, Array], asked: Sequence[str]) -> Columns:
    edges = list(itertools.pairwise(run.bounds.tolist()))
    return {
        name: [References.of(column[start:stop]) for start, stop in edges] if _stand_ins.first_in(column) else column
        for name, column in columns.items()
        if _tree.is_within(name, asked)
    }


def prepared(stepping: Stepping, wanted: _fields.Wanted) -> tuple[Plan, Array, Fields, "ResultLoader"]:
    """Runs the operations. It gives the plan and the indices of the source episodes too, by which weights go."""
    spool = _Spool(list(wanted.offsets))
    listing = stepping.listing(spool.keep)
    if not len(chosen := stepping.chosen(listing)):
        raise UsageError(_fields.NO_EPISODES)
    runs = [listing.runs[run] for run in np.unique(listing.run_numbers[chosen]).tolist()]
    fields = _fields_of(stepping, spool, runs, wanted)
    if any(field.offsets.any() for field in fields.each):
        listing.require_one_rate(chosen)
    listing.refuse_unlike_vectors(chosen, [field.name for field in fields.each], wanted.are_apart)
    origins = listing.facts["origin"][chosen]
    plan = dataclasses.replace(stepping.plan, episodes=stepping.plan.episodes.only(origins), operations=())
    return plan, origins, fields, ResultLoader(stepping, listing, spool, chosen, fields)


def _fields_of(stepping: Stepping, spool: _Spool, kept: Sequence[_Kept], wanted: _fields.Wanted) -> Fields:
    looks = [spool.looks[number] for number in dict.fromkeys(own.look for own in kept)]
    seen: dict[str, list[Seen]] = {}
    for name, own in (entry for look in looks for entry in look.seen.items()):
        seen.setdefault(name, []).append(own._replace(is_even=own.is_even and all(name in look.seen for look in looks)))
    for name in (group for group in wanted.offsets if not any(_tree.is_within(name, [group]) for name in seen)):
        raise _fields.unknown(name, {known for look in looks for known in look.names})
    plan = stepping.plan
    fields, holds_all = _fields.of_results(wanted, seen, plan.episodes, plan.options)
    stored = {own.stored for look in spool.looks for own in look.seen.values() if own.stored}
    stepping.stored.open(stored, fields.cache_bytes * holds_all)
    return fields


class ResultLoader:
    """As `Loader`, with a slot for each result. The chosen ones are in the store from the start."""

    def __init__(self, stepping: Stepping, listing: Listing, spool: _Spool, chosen: Array, fields: Fields) -> None:
        self._stepping: Stepping | None = stepping
        self._fields, self._stored, self._target, self.chosen = fields, stepping.stored, listing.target, chosen
        self.episodes, self._origins = stepping.plan.episodes, listing.facts["origin"]
        self.indices, self._context_numbers = listing.facts["index"], listing.context_numbers
        self._action_fields = [own.legend.action_fields for own in listing.contexts]
        has_steps = np.array([own.legend.rows == "rlds" for own in listing.contexts])[listing.context_numbers]
        self._all_lengths, self.has_filler = listing.facts["num_steps"], listing.facts["has_filler"] & has_steps
        self.lengths = np.where(np.isin(np.arange(len(self.indices)), chosen), self._all_lengths, 0)
        self.meanings = _meanings(listing, spool, chosen)
        is_stored = np.isin(listing.run_numbers, runs := np.unique(listing.run_numbers[chosen]))
        self.first_rows = (stored_lengths := self._all_lengths * is_stored).cumsum() - stored_lengths
        dtypes = {field.name: field.dtype for field in fields.each if field.dtype and field.dtype.itemsize}
        self.store = RowStore(dtypes, len(self.indices), fields.cache_bytes)
        for run in runs.tolist():
            self._put(np.arange(*listing.run_numbers.searchsorted([run, run + 1])), spool.columns(listing.runs[run]))
        self.store.open(int(stored_lengths.sum()))

    def __getstate__(self) -> dict[str, Any]:
        """A worker that shares the store needs no operation, so a function that cannot be pickled is no obstacle."""
        try:
            pickle.dumps(self._stepping and self._stepping.plan.operations)
        except (pickle.PicklingError, AttributeError, TypeError):
            return vars(self) | {"_stepping": None}
        return vars(self)

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(span.segment.requests_are_slow for span in self.episodes.spans)

    def action_fields(self) -> tuple[list[tuple[str, ...]], Array]:
        return self._action_fields, self._context_numbers

    def extras(self, slot: int) -> dict[str, Any]:
        extras = self.store.extras(slot).items()
        return {name: ResultLocator(own, self._stored) if type(own) is References else own for name, own in extras}

    def load(self, slots: Array) -> None:
        """Only a process that cannot share the store has anything to do, as on another machine."""
        if not len(origins := np.unique(self._origins[slots[self.store.states[slots] == UNREAD]])):
            return
        if not self._stepping:
            raise UsageError(
                "This process cannot share the samples' scratch files, and their steps have a function that cannot be "
                "pickled. Define it at the top of a module, or start the workers with fork."
            )
        due = np.flatnonzero(np.isin(self._origins, origins))
        for run in self._stepping.again(origins, self._target):
            own, due = due[: len(run)], due[len(run) :]
            if not np.array_equal(self._all_lengths[own], run.lengths):
                raise UsageError(CHANGED_ITS_MIND)
            for slot in np.flatnonzero(self.lengths[own]).tolist():
                one, asked = run.take([slot]), self._fields.asked
                self._put(own[slot : slot + 1], _packed(one, columns_by_name(one, asked), asked))
        if len(due):
            raise UsageError(CHANGED_ITS_MIND)

    def _put(self, slots: Array, columns: Columns) -> None:
        edges = list(itertools.pairwise([0, *self._all_lengths[slots].cumsum().tolist()]))
        fitting: dict[str, Array] = {}
        others: dict[str, list[Any]] = {}
        for name, field in ((field.name, field) for field in self._fields.each):
            if isinstance(column := columns.get(name), list):
                others[name] = column
            elif not field.is_kept:
                own = np.full(edges[-1][1], None) if column is None else column
                others[name] = [References.of(own[start:stop]) for start, stop in edges]
            elif column is not None and is_of(column, self.store.dtypes.get(name)):
                fitting[name] = column
            else:
                others[name] = [compact(column, start, stop) for start, stop in edges]
        extras, first = [dict(zip(others, own)) for own in zip(*others.values())], int(self.first_rows[slots[0]])
        self.store.put(slots, range(first, first + edges[-1][1]), fitting, extras)


def _meanings(listing: Listing, spool: _Spool, chosen: Array) -> Meanings:
    numbers: dict[tuple[str, int, int], int] = {}
    looks = (listing.runs[run].look for run in listing.run_numbers[chosen].tolist())
    keys = zip(listing.facts["source"][chosen].tolist(), listing.context_numbers[chosen].tolist(), looks)
    by_episode = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    each = [Meaning(source, listing.contexts[own].legend, spool.looks[look].roles) for source, own, look in numbers]
    return Meanings(each, by_episode)
