"""Where a manifest has paths. They are stored relative to the output, and are locations again once it is read."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from beam_envlog._system import _stored_paths

Json = dict[str, Any]
Change = Callable[[str], str]
_EACH = "*"
_OF_A_STEP = ("recipe", "steps", _EACH)
_PATHS = (
    ("logs", _EACH, "path"),
    ("options", "sources"),
    ("recipe", "read", "reader", "value"),
    ("recipe", "read", "depends", "value"),
    ("recipe", "read", "source_options", _EACH, "only"),
    (*_OF_A_STEP, "only"),
    (*_OF_A_STEP, "function", "value"),
    (*_OF_A_STEP, "depends", "value"),
)
_MESSAGES = (
    ("warnings",),
    ("remarks",),
    ("damaged", _EACH, "cause"),
    ("filters", _EACH, "name"),
    ("options", "transforms"),
    ("history",),
)


def stored(manifest: Json, output: str) -> Json:
    """It may have only some of its entries."""
    known: list[str] = []

    def store(location: str) -> str:
        known.append(location)
        return _stored_paths.stored(location, output)

    manifest = _changed(manifest, _PATHS, store)
    return _with_texts(manifest, _stored_paths.TextStorer(output, known))


def restored(manifest: Json, output: str) -> Json:
    manifest = _changed(manifest, _PATHS, functools.partial(_stored_paths.restored, output=output))
    return _with_texts(manifest, functools.partial(_stored_paths.restored_text, output=output))


def _with_texts(manifest: Json, change: Change) -> Json:
    """A list or a condition may name sources. Any other path in an argument is a value, which must stay as it is."""

    def if_about_sources(text: str) -> str:
        return change(text) if "source" in text else text

    def in_labels(table: str) -> str:
        """It keeps each source as the end of a path, without a slash at its start."""
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            stated = json.loads(table)
            changed = {end: change(f"/{end}").lstrip("/") for end in set(stated["source"])}
            if list(changed) != list(changed.values()):
                stated["source"] = [changed[end] for end in stated["source"]]
                return json.dumps(stated, sort_keys=True, separators=(",", ":"))
        return table

    manifest = _changed(manifest, [*_MESSAGES, (*_OF_A_STEP, "entries")], change)
    manifest = _changed(manifest, [(*_OF_A_STEP, "table", "value")], in_labels)
    return _changed(manifest, [(*_OF_A_STEP, name) for name in ("condition", "by", "per")], if_about_sources)


def _changed(manifest: Json, routes: Sequence[Sequence[str]], change: Change) -> Json:
    for route in routes:
        manifest = _along(manifest, route, change)
    return manifest


def _along(value: Any, route: Sequence[str], change: Change) -> Any:
    """Changes every text at the route's end, or below it. These entries are free to annotate, so may be anything."""
    if isinstance(value, str):
        return value if route else change(value)
    key, rest = route[0] if route else _EACH, route[1:]
    if isinstance(value, dict):
        return {name: _along(own, rest, change) if key in (_EACH, name) else own for name, own in value.items()}
    if isinstance(value, list | tuple) and key == _EACH:
        return [_along(own, rest, change) for own in value]
    return value
