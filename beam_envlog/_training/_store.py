"""Keeps what has been read of each episode, in scratch files that all workers on a machine share.

The table has a record for each row, with the fields that are numbers of one shape. It is mapped into memory if it fits
the cache. All else is an episode's extras: text, ragged fields, fields of another type than the table's, and locators.
"""

import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats._abilities import Locator
from beam_envlog._model._columns import Array
from beam_envlog._system._cache import Cache
from beam_envlog._system._scratch import PerProcess, ScratchFile

# An episode is unread, is read, or is read and has among its extras a field that others have in the table.
UNREAD, READ, UNUSUAL = range(3)
_PLACE = np.dtype([("start", "<i8"), ("size", "<i8")])  # This says where an episode's extras are.
_UNPICKLED_GROWTH = 2
# Arrays that outlive the frames decoded around them keep the allocator from using that memory again.
_MOST_HELD_WITH_LOCATORS = 128
_ALIGNMENT = 64


class RowStore:
    """An episode is known by its slot, which is its place among the `count` episodes.

    Episodes can be put in from the start, and taken out after `open`.
    """

    def __init__(self, dtypes: Mapping[str, np.dtype[Any]], count: int, cache_bytes: int) -> None:
        self.dtypes, self._count, self._cache_bytes = dict(dtypes), count, cache_bytes
        # NumPy gathers plain bytes faster than it does arrays of numbers.
        self._record = np.dtype([(name, f"V{dtype.itemsize}") for name, dtype in dtypes.items()])
        self._typed_record = np.dtype(list(dtypes.items()))
        self._states_start = count * _PLACE.itemsize
        self._table_start = ((self._states_start + count) // _ALIGNMENT + 1) * _ALIGNMENT
        self._table_file, self._extras_file = ScratchFile(), ScratchFile()
        self._table_file.write(0, bytes(self._table_start))

    def open(self, num_rows: int) -> None:
        self._num_rows, size = num_rows, self._table_start + num_rows * self._record.itemsize
        self._table_file.extend_to(size)
        fits = 4 * size <= 3 * self._cache_bytes
        memory = self._table_file.mapped(size if fits else self._table_start)
        self._places = np.ndarray(self._count, _PLACE, memory)
        self.states: Array = np.ndarray(self._count, np.uint8, memory, self._states_start)
        self._table = np.ndarray(num_rows, self._record, memory, self._table_start) if fits and self.dtypes else None
        self._typed_table = None if self._table is None else self._table.view(self._typed_record)
        self._held = PerProcess(functools.partial(Cache, self._cache_bytes - len(memory)))

    def __reduce__(self) -> tuple[Any, ...]:
        addresses = self._table_file.address, self._extras_file.address
        return RowStore, (self.dtypes, self._count, self._cache_bytes), (self._num_rows, addresses)

    def __setstate__(self, state: Any) -> None:
        num_rows, addresses = state
        table_file, extras_file = map(ScratchFile.at, addresses)
        if table_file and extras_file:
            self._table_file, self._extras_file = table_file, extras_file
        self.open(num_rows)

    def put(
        self, slots: Array, rows: range, columns: Mapping[str, Array], extras: Sequence[Mapping[str, Any]] | None
    ) -> None:
        """Some episodes whose rows follow each other. `columns` has those that are of the table's types."""
        if columns:
            records = np.zeros(len(rows), self._record)
            for name, column in columns.items():
                records[name] = np.ascontiguousarray(column).reshape(len(rows), -1).view(self._record[name])[:, 0]
            self._table_file.write(self._table_start + rows.start * self._record.itemsize, records.view(np.uint8))
        pickles = [pickle.dumps(own, pickle.HIGHEST_PROTOCOL) for own in extras or ()]
        first, count = int(slots[0]), int(slots[-1] - slots[0]) + 1
        with self._table_file.locked():
            states = np.frombuffer(self._table_file.read(self._states_start + first, count), np.uint8).copy()
            is_new = states[slots - first] == UNREAD  # Another worker may have been quicker.
            if pickles and is_new.any():
                self._put_extras(slots[is_new], [own for own, new in zip(pickles, is_new) if new])
            states[slots[is_new] - first] = READ if len(columns) == len(self.dtypes) else UNUSUAL
            self._table_file.write(self._states_start + first, states)  # Readers take no lock, so this comes last.

    def _put_extras(self, slots: Array, pickles: list[bytes]) -> None:
        start = self._extras_file.size
        self._extras_file.write(start, b"".join(pickles))
        for slot, content in zip(slots.tolist(), pickles):
            self._table_file.write(slot * _PLACE.itemsize, np.array([start, len(content)], "<i8"))
            start += len(content)

    def extras(self, slot: int) -> dict[str, Any]:
        found: dict[str, Any] | None = self._held.value.get(slot)
        if found is None:
            start, size = self._places.item(slot)
            found = pickle.loads(self._extras_file.read(start, size)) if size else {}
            has_locators = any(isinstance(own, Locator) for own in found.values())
            least = self._cache_bytes // _MOST_HELD_WITH_LOCATORS * has_locators
            self._held.value.put(slot, found, max(_UNPICKLED_GROWTH * size, least))
        return found

    def records(self, start: int, stop: int) -> Array:
        """These rows of the table, read-only, with a member for each of its fields."""
        if self._typed_table is not None:
            return self._typed_table[start:stop]
        size = self._record.itemsize
        content = self._table_file.read(self._table_start + start * size, (stop - start) * size)
        return np.ndarray(stop - start, self._typed_record, content)

    def take(self, first_rows: Array, wanted: Mapping[str, Array]) -> dict[str, Array]:
        """Gives fields of the table, for samples whose episodes start at these rows.

        `wanted` has, by field, the rows within each sample's episode: one for each sample, or a list.
        """
        table = self._table
        if table is None and wanted:
            table, first_rows = self._read(first_rows, wanted)
        taken = {}
        for name, rows in wanted.items():
            assert table is not None
            dtype, records = (
                self.dtypes[name],
                table[name][rows + (first_rows if rows.ndim == 1 else first_rows[:, None])],
            )
            taken[name] = records.view(dtype.base).reshape(rows.shape + dtype.shape)
        return taken

    def _read(self, first_rows: Array, wanted: Mapping[str, Array]) -> tuple[Array, Array]:
        """A table of just the rows around each sample, and where each episode would start in it."""
        every = np.column_stack(list(wanted.values()))
        lowest, size = every.min(axis=1), self._record.itemsize
        counts = every.max(axis=1) + 1 - lowest
        spans = zip((first_rows + lowest).tolist(), counts.tolist())
        content = b"".join(
            [self._table_file.read(self._table_start + row * size, count * size) for row, count in spans]
        )
        return np.frombuffer(content, self._record), counts.cumsum() - counts - lowest
