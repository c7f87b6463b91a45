"""Finds an episode's instruction, in whichever form and under whichever usual name an HDF5 file holds it."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beam_envlog._formats._shared import _hdf5, _names
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._model import _columns, _tasks
from beam_envlog._model._columns import Array
from beam_envlog._system._limits import MAX_NESTING
from beam_envlog.errors import _MalformedError

_INSTRUCTION = "language_instruction"
# The earlier of these names are likelier to hold the instruction.
_NAMES = (
    r"((natural_)?language_|lang_|task_)?instructions?",
    r"lang|language|language_raw|raw_lang|prompt|(task|language)_description",
    r"\w+_instruction",
    r"task",
)
_LANGUAGE_CODE = re.compile(r"(en|de|es|fr|ja|ko|zh)([-_][A-Za-z]{2})?|[Ee]nglish")
_SETTINGS = ("env_args", "env_info", "env_kwargs")  # In these, a task is the name of an environment.
_MOST_TEXT_VALUES = 1 << 16


@functools.lru_cache(maxsize=4096)
def _rank(name: str) -> int | None:
    return next((rank for rank, pattern in enumerate(_NAMES) if re.fullmatch(pattern, name, re.IGNORECASE)), None)


def _decoded(content: bytes) -> str | None:
    with contextlib.suppress(UnicodeDecodeError):
        return content.rstrip(b"\0").decode()
    return None


def _spelt(numbers: Array) -> str | None:
    """The text whose bytes these are. Numbers that only count or label something are none."""
    if numbers.size and (numbers.itemsize == 1 or 0 <= numbers.min() <= numbers.max() <= 255):
        text = _decoded(numbers.astype(np.uint8).tobytes())
        if text is not None and len(set(text)) != 1 and "".join(text.split()).isprintable():
            return text if text.strip() or not text else None
    return None


def text_of(value: Any) -> str | None:
    """The one text that a value holds: alone, as bytes, as letters, or repeated in each row."""
    if isinstance(value, bytes | np.void):
        return _decoded(value if isinstance(value, bytes) else value.tobytes())
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.ndim == 1:
        return _spelt(value)
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind in "iuOV" and value.ndim):
        texts = list(map(text_of, value))
        if len(set(texts)) == 1:
            return texts[0]
        return "".join(filter(None, texts)) if all(text is not None and len(text) < 2 for text in texts) else None
    return str(value) if isinstance(value, str) else None


def parsed(value: Any) -> Any:
    """What a value says, if it is text in JSON. Otherwise it is None."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text_of(value) or "")
    return None


def _plain(value: Any) -> str | None:
    """Without JSON's quotes or brackets, and without the spaces that pad a text of fixed length."""
    text = (text_of(value) or "").strip()
    if text[:1] in ('"', "[", "{") and (inner := parsed(text)) is not None:
        return (text_of(inner) or "").strip() or None
    return text or None


def _instructions(tree: Mapping[Any, Any], path: Names = ()) -> Iterator[tuple[tuple[int, int], str]]:
    for key, value in tree.items():
        rank = _rank(name := str(key))
        is_setting = name.lower() == _tasks.TASK and any(group in _SETTINGS for group in path)
        if rank is not None and not is_setting and (text := _plain(value)):
            if not (name.lower() in ("lang", "language") and _LANGUAGE_CODE.fullmatch(text)):
                yield (rank, len(path)), text
        elif len(path) < MAX_NESTING and isinstance(inner := _as_group(value), dict):
            yield from _instructions(inner, (*path, name))


def _as_group(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        is_bytes = value.dtype == np.uint8 and value.ndim == 1 and value[:1].tobytes() == b"{"
        value = text_of(value) if is_bytes or (value.size == 1 and value.dtype == object) else None
    elif isinstance(value, bytes | np.void):
        value = text_of(value)
    return parsed(value) if isinstance(value, str) and value.lstrip()[:1] == "{" else value


def instruction_in(metadata: Mapping[str, Any]) -> str | None:
    """It looks into JSON too. Where equally likely places disagree, there is none."""
    found = list(_instructions(metadata))
    best = min((rank for rank, _ in found), default=None)
    texts = {text for rank, text in found if rank == best}
    return texts.pop() if len(texts) == 1 else None


def is_unusually_named(names: Names, dataset: Any) -> bool:
    """Whether a field holds instructions under a name that `_tasks` does not look for."""
    return _rank(names[-1]) is not None and not _tasks.can_hold_task(names[-1]) and bool(_first_text(dataset))


def with_instruction(
    metadata: dict[str, Any], fields: Mapping[Names, Any], of_file: str | None = None, rows: slice | None = None
) -> Any:
    """An episode's metadata, with its instruction where `_tasks` finds it, or None if it is empty."""
    in_rows = {
        "/".join(names): {names[-1]: _hdf5.read(dataset, rows)}
        for names, dataset in fields.items()
        if is_unusually_named(names, dataset)
    }
    is_changing = any(text_of(column) is None for own in in_rows.values() for column in own.values())
    text = None if is_changing else instruction_in(in_rows) or instruction_in(metadata) or of_file
    if text is None:
        return metadata or None
    known = next((value for _, value in _tasks.candidates(metadata) if type(value) is str and value.strip()), None)
    if known is not None and known == _plain(known):
        return metadata
    name = _tasks.TASK if isinstance(metadata.get(_tasks.TASK), str) else _INSTRUCTION
    if name in metadata and _plain(metadata[name]) != text:
        metadata = metadata | {_names.free_name(name, metadata): metadata[name]}
    return metadata | {name: text}


def _first_text(dataset: Any) -> str | None:
    shape = dataset.shape
    is_small = bool(shape and shape[0]) and len(shape) < 3 and _hdf5.row_bytes(dataset) <= _MOST_TEXT_VALUES
    return text_of(_hdf5.read(dataset, slice(0, 1))[0]) if is_small and not dataset.dtype.names else None


def is_one_instruction(names: Names, dataset: Any) -> bool:
    """Such a dataset has no row for each step, even if it has as many letters as the episode has steps."""
    if _rank(names[-1]) is None or _hdf5.num_values(dataset) > _MOST_TEXT_VALUES:
        return False
    shape, dtype = dataset.shape or (), dataset.dtype
    is_letters = len(shape) == 1 and (dtype.kind in "iu" or dtype == "S1")
    return (is_letters or shape[:1] in ((), (1,))) and bool(text_of(_hdf5.read(dataset)))


def holds_coded_instructions(names: Names, dataset: Any) -> bool:
    """Whether each row holds an instruction in another form than one string."""
    if _rank(names[-1]) is None or not (text := _first_text(dataset)):
        return False
    return not isinstance(first := _hdf5.read(dataset, slice(0, 1))[0], str) or first != text


def texts(column: Array, names: Names) -> Array:
    found = [text_of(row) if np.size(row) else "" for row in column]
    if None in found:
        raise _MalformedError(f"the first row of {'/'.join(names)} is text in UTF-8, and a later one is not")
    return _columns.object_array(found)
