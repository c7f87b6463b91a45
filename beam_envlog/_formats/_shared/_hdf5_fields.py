"""Tells which arrays of an episode have a row for each step, and reads those whose rows hold files or spelt text."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from beam_envlog._formats._shared import _hdf5, _hdf5_pictures, _hdf5_text
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_pictures import PictureFormat
from beam_envlog.errors import _MalformedError

Shape = tuple[int, ...]
Outline = Mapping[Names, tuple[Shape, int]]  # It has each array's shape, and the rows that a field would have there.
_MATRICES = ((3, 3), (3, 4), (4, 4))
_FEW_ROWS = 64  # A calibration or a pose has no more, and few episodes are as short.


def stated_once(episodes: Iterable[Outline], observed: Collection[str]) -> frozenset[Names]:
    """The arrays that keep their shape whatever an episode's length, and so are no field even where that fits.

    In the `observed` groups, an array that may as well be a field that was cut short is not among them.
    """
    seen: dict[Names, list[tuple[Shape, int]]] = {}
    for episode in episodes:
        for names, entry in episode.items():
            seen.setdefault(names, []).append(entry)
    return frozenset(names for names, own in seen.items() if _is_constant(own, names[0] in observed))


def _is_constant(seen: list[tuple[Shape, int]], is_observed: bool) -> bool:
    shape = seen[0][0]
    misses = [length for _, length in seen if shape[:1] != (length,)]
    if not misses or any(other != shape for other, _ in seen):
        return False
    if shape in ((), (1,), *_MATRICES):
        return True
    if not is_observed:
        return shape[0] <= _FEW_ROWS or 2 * len(misses) >= len(seen)
    is_a_row_off = len(shape) > 1 and all(abs(length - shape[0]) == 1 for length in misses)
    is_shown = (len(seen) > 1 and not is_a_row_off) or 4 * shape[0] <= min(misses)
    return 0 < shape[0] <= _FEW_ROWS and len(shape) < 3 and is_shown


class Coding(NamedTuple):
    """The fields whose stored rows stand for something else."""

    pictures: Mapping[Names, PictureFormat]
    texts: frozenset[Names]

    @classmethod
    def of(cls, fields: Mapping[Names, Any]) -> "Coding":
        pictures = {names: own for names, node in fields.items() if (own := _hdf5_pictures.format_of(node))}
        return cls(pictures, frozenset(n for n, node in fields.items() if _hdf5_text.holds_coded_instructions(n, node)))

    @classmethod
    def of_sample(cls, episodes: Iterable[Mapping[Names, Any]]) -> "Coding":
        found = cls({}, frozenset())
        for fields in episodes:
            with contextlib.suppress(_MalformedError, *_hdf5.LIBRARY_ERRORS):  # Reading will say so, or skip it.
                own = cls.of(fields)
                found = cls({**own.pictures, **found.pictures}, found.texts | own.texts)
        return found

    def has(self, names: Names) -> bool:
        return names in self.pictures or names in self.texts

    def format_of(self, names: Names, dataset: Any) -> PictureFormat | None:
        """Each episode's pictures may have a size of their own."""
        if (usual := self.pictures.get(names)) is None:
            return None
        return (_hdf5_pictures.format_of(dataset) or usual)._replace(image_type=usual.image_type)

    def can_locate(self, names: Names, dataset: Any) -> bool:
        if names in self.pictures:
            return bool(dataset.shape[1:] != (1,))
        return names not in self.texts and _hdf5.holds_numbers(dataset)

    def read(
        self,
        fields: _hdf5.FieldReader,
        stored: Mapping[Names, Any],
        rows_of: Callable[[Names], slice | None] = lambda _: None,
    ) -> dict[Names, Any]:
        if not self.pictures and not self.texts:
            return fields.read(stored, rows_of)
        encoded = {names: node for names, node in stored.items() if names in self.pictures}
        fields.reserve(encoded, rows_of)
        columns = fields.read({names: node for names, node in stored.items() if names not in encoded}, rows_of)
        for names, node in encoded.items():
            rows, own = rows_of(names) or slice(0, node.shape[0]), self.format_of(names, node)
            assert own
            columns[names] = _hdf5_pictures.pictures(node, names, own, rows)
        return {n: _hdf5_text.texts(columns[n], n) if n in self.texts else columns[n] for n in stored}
