"""HDF5 files, read through h5py's low-level calls, which are far quicker. Nothing leads outside a file."""

import contextlib
import functools
import math
import os
import posixpath
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._reader import Found, refuse_pointer
from beam_envlog._formats._segment import episode_memory_limit, too_long
from beam_envlog._model import _columns
from beam_envlog._system import _files, _installation
from beam_envlog._system._limits import MAX_FIELDS, MAX_NESTING
from beam_envlog._system._stamps import Stamp, paged_file
from beam_envlog._system.stores._store import FileInfo, is_access_error
from beam_envlog.errors import DamageError, Error, _MalformedError

MARKERS = (".hdf5", ".h5")
Names = tuple[str, ...]
Spend = Callable[[int], None]  # It is told the bytes that are taken, and raises once they are too many.
LIBRARY_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError)
_SMALL_BYTES = 64 << 20
_NAME_BYTES = 256  # A group, a dataset or an attribute takes about this much besides its name and its values.
_OBJECT_BYTES = 64  # A text or an array takes about this much besides its content.
_CACHE_BYTES = 256 << 10
_types: dict[bytes, tuple[np.dtype[Any], Any]] = {}


def library() -> Any:
    return _installation.require("h5py", "HDF5")


@contextlib.contextmanager
def opened(stamp: Stamp) -> Iterator[Any]:
    """Gives the root group."""
    with naming_damage(stamp), open_file(stamp) as file:
        yield library().h5o.open(file.id, b"/")


def open_file(stamp: Stamp) -> Any:
    h5py = library()
    refuse_pointer(stamp.location, stamp.size)
    limit_cache(file := _open(h5py, stamp))
    return file


@contextlib.contextmanager
def naming_damage(stamp: Stamp) -> Iterator[None]:
    name = _files.shown(stamp.location)
    try:
        yield
    except _MalformedError as error:
        raise DamageError(f"{name}: {error}") from None
    except Error:
        raise
    except LIBRARY_ERRORS as error:
        if is_access_error(error):
            raise
        raise DamageError(f"{name}: the HDF5 file is damaged: {str(error).rstrip('.')}") from None


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """h5py raises an error of any type when the system refuses a write, with the system's number only in its text."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        if (match := re.search(r"errno = (\d+)", str(error))) is None:
            raise
        raise OSError(int(match[1]), os.strerror(int(match[1])), path) from None


def _open(h5py: Any, stamp: Stamp) -> Any:
    file = stamp.location if _files.store_of(stamp.location).opens_by_path else paged_file(stamp)
    try:  # Many shared file systems have no locks.
        return h5py.File(file, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(stamp.location, "r")  # The caller has the file open too, with a lock.


def limit_cache(file: Any) -> None:
    """Each episode is visited once, so a large cache of objects is only slower. It still grows for one large object."""
    settings = file.id.get_mdc_config()
    settings.set_initial_size, settings.initial_size, settings.min_size = True, _CACHE_BYTES, _CACHE_BYTES
    settings.lower_hr_threshold = 0.0  # The cache would grow when its share of hits fell below this.
    file.id.set_mdc_config(settings)


def is_group(node: Any) -> bool:
    return type(node).__name__ == "GroupID"


def names_in(group: Any) -> list[str]:
    names: list[bytes] = []
    group.links.iterate(names.append, order=library().h5.ITER_NATIVE)
    return sorted(name.decode(errors="surrogateescape") for name in names)


def child(group: Any, name: str, depth: int = 0) -> Any:
    """The group or dataset, or None."""
    key = name.encode(errors="surrogateescape")
    return (
        _follow(group, key, group.links.get_info(key).type, depth)
        if is_group(group) and group.links.exists(key)
        else None
    )


def at(group: Any, names: Names) -> Any:
    return functools.reduce(child, names, group)


def _follow(group: Any, key: bytes, kind: int, depth: int = 0) -> Any:
    h5py = library()
    # A soft link is followed by hand, as HDF5 would follow it into other files.
    if kind == h5py.h5l.TYPE_SOFT and depth < 8:
        target = group.links.get_val(key).decode(errors="surrogateescape")
        node = h5py.h5o.open(group, b"/") if posixpath.isabs(target) else group
        for step in filter(None, target.split("/")):
            node = child(node, step, depth + 1)
        return node
    name = key.decode(errors="replace")
    if kind != h5py.h5l.TYPE_HARD:
        raise _MalformedError(f"{name} is a link that leads out of the file, or in a circle. Copy its data in")
    node = h5py.h5o.open(group, key)
    # A dataset with an offset lies in one piece in this file.
    if isinstance(node, h5py.h5d.DatasetID) and node.get_offset() is None:
        layout = node.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
            raise _MalformedError(f"{name} keeps its values in other files, which are not read. Copy its data in")
    return node


def nodes(
    group: Any,
    spend: Spend | None = None,
    is_passed_over: Callable[[Names], bool] | None = None,
    path: Names = (),
    found: dict[Names, Any] | None = None,
) -> dict[Names, Any]:
    """Every dataset and group in a group, at any depth."""
    every: dict[Names, Any] = {} if found is None else found
    links: list[tuple[bytes, int]] = []
    group.links.iterate(lambda key, link: links.append((key, link.type)), info=True)
    path_bytes = _NAME_BYTES + sum(map(len, path))  # HDF5 keeps the whole path of each open object.
    for key, kind in links:
        names = (*path, key.decode(errors="surrogateescape"))
        if is_passed_over and is_passed_over(names):
            continue
        if len(path) >= MAX_NESTING or len(every) >= MAX_FIELDS:
            raise _MalformedError(f"it has more than {MAX_NESTING} levels or {MAX_FIELDS:,} fields, which is the limit")
        if spend:  # Links can give one group so many paths that the names alone fill the memory.
            spend(path_bytes + len(key))
        node = every[names] = _follow(group, key, kind)
        if is_group(node):
            nodes(node, spend, is_passed_over, names, every)
    return every


def datasets_among(found: Mapping[Names, Any]) -> dict[Names, Any]:
    return {names: node for names, node in found.items() if type(node).__name__ == "DatasetID"}


def datasets(group: Any) -> dict[Names, Any]:
    return datasets_among(nodes(group))


def num_rows(dataset: Any) -> int | None:
    shape = dataset.shape
    return int(shape[0]) if shape else None


def row_bytes(dataset: Any) -> int:
    return int(math.prod(dataset.shape[1:]) * dataset.dtype.itemsize)


def _type_of(dataset: Any) -> tuple[np.dtype[Any], Any]:
    """NumPy's, and for numbers HDF5's in memory. Working them out takes longer than reading a small dataset."""
    stored = dataset.get_type()
    if (key := stored.encode()) not in _types:
        dtype = stored.dtype
        if dtype.kind not in "biuf" or len(_types) > 256:
            return dtype, None
        _types[key] = dtype, library().h5t.py_create(dtype)
    return _types[key]


def num_values(dataset: Any) -> int:
    """An empty row counts as one, since it becomes a list of its own."""
    return math.prod(max(size, 1) for size in dataset.shape or ())


def bytes_when_read(dataset: Any) -> int:
    return num_values(dataset) * _value_bytes(dataset, _type_of(dataset)[0])


def _value_bytes(dataset: Any, dtype: np.dtype[Any]) -> int:
    if dtype.kind not in "SOV":
        return dtype.itemsize
    h5py, fill = library(), b""
    # Each text that was never written is read as a copy of the fill value.
    if (
        h5py.check_string_dtype(dtype)
        and dataset.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    ):
        fill = h5py.Dataset(dataset, readonly=True).fillvalue
    return dtype.itemsize + _OBJECT_BYTES + len(fill)


class _Wanted(NamedTuple):
    """Some rows of a dataset, whose size is known before they are read."""

    dataset: Any
    rows: slice | None
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]
    in_memory: Any
    num_rows: int
    size: int

    def read(self) -> Any:
        h5py, (dataset, rows, shape, dtype, in_memory, _, _) = library(), self
        if shape is None:
            return None
        if rows is None and shape and dtype.kind in "biuf":
            values = np.empty(shape, dtype)
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values, in_memory)
            return values
        return natural(h5py.Dataset(dataset, readonly=True)[() if rows is None else rows])


def _wanted(dataset: Any, rows: slice | None) -> _Wanted:
    shape, (dtype, in_memory) = dataset.shape, _type_of(dataset)
    count = (shape[0] if shape else 1) if rows is None else rows.stop - rows.start
    size = count * math.prod(shape[1:] if shape else ()) * _value_bytes(dataset, dtype)
    return _Wanted(dataset, rows, shape, dtype, in_memory, count, size)


def check_room(dataset: Any, size: int, count: int) -> None:
    """Raises if `count` rows of this dataset, with those that are read beside them, take too much memory."""
    if size > _SMALL_BYTES and size > episode_memory_limit():
        name = library().h5i.get_name(dataset).decode(errors="replace")
        raise too_long(f"{name}, with the other fields,", size, max(count, 1))


class FieldReader:
    """Reads the fields of some episodes, and refuses them before their total outgrows the memory."""

    def __init__(self) -> None:
        self._size = 0

    def reserve(self, stored: Mapping[Names, Any], rows_of: Callable[[Names], slice | None]) -> dict[Names, _Wanted]:
        every = {names: _wanted(dataset, rows_of(names)) for names, dataset in stored.items()}
        self._size += sum([wanted.size for wanted in every.values()])
        if self._size > _SMALL_BYTES and every:
            largest = max(every.values(), key=lambda wanted: wanted.size)
            check_room(largest.dataset, self._size, largest.num_rows)
        return every

    def read(
        self, stored: Mapping[Names, Any], rows_of: Callable[[Names], slice | None] = lambda _: None
    ) -> dict[Names, Any]:
        return {names: wanted.read() for names, wanted in self.reserve(stored, rows_of).items()}


def read(dataset: Any, rows: slice | None = None) -> Any:
    """Numbers as an array, and strings as text. A dataset without rows gives its one value."""
    wanted = _wanted(dataset, rows)
    check_room(dataset, wanted.size, wanted.num_rows)
    return wanted.read()


def is_set(flag: Any, row: int) -> bool:
    return holds_numbers(flag) and bool(read(flag, slice(row, row + 1)).any())


def holds_numbers(dataset: Any) -> bool:
    return bool(dataset.dtype.kind in "biuf" and dataset.dtype.itemsize <= 8 and dataset.shape)


def natural(value: Any) -> Any:
    """With text for strings that are UTF-8, and a dict for a compound value."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
        return bytes(value)
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {name: natural(value[name]) for name in value.dtype.names}
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        return _columns.object_array(list(map(natural, value.flat))).reshape(value.shape)
    return value if isinstance(value, np.ndarray | np.generic | str) else None


def attributes(node: Any, spend: Spend, passed_over: frozenset[str] = frozenset()) -> dict[str, Any]:
    h5py = library()
    names: list[bytes] = []
    h5py.h5a.iterate(node, names.append)
    wanted = [name for name in map(bytes.decode, names) if name not in passed_over]
    stored = (h5py.Group if is_group(node) else h5py.HLObject)(node).attrs if wanted else {}
    values = {}
    for name in wanted:
        value = natural(stored[name])
        values[name] = value.item() if isinstance(value, np.generic) else value
        spend(_OBJECT_BYTES + len(name) + _columns.size_in_bytes(value))
    return values


def same_shapes(stored: Mapping[Names, Any], first: str, second: str, encoded: Container[Names] = ()) -> bool:
    """Whether two groups, or two datasets, have the same fields with the same shapes, but for the padding of files."""
    left, right = (
        {n[1:]: node.shape[:1] if n in encoded else node.shape for n, node in stored.items() if n[0] == name}
        for name in (first, second)
    )
    return bool(left) and left == right


def files_with(folder: str, files: Mapping[str, FileInfo], is_wanted: Callable[[Any], bool]) -> list[Found]:
    """The HDF5 files in a folder whose root group passes a test, each with its stamp."""
    found = []
    for name in sorted(files):
        # macOS leaves a file that starts with ._ beside each real one.
        if name.lower().endswith(MARKERS) and not name.startswith("._"):
            stamp = Stamp.of(_files.join(folder, name), files[name])
            with opened(stamp) as root:
                found += [Found(stamp.location, stamp)] if is_wanted(root) else []
    return found
