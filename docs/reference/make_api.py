"""Writes api.md from the docstrings of everything public."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

MODULES = ("", ".reader", ".transforms", ".operations", ".pipelines")


def signature(name: str, item: Any) -> str:
    # Only open_episodes makes Episodes, and only those make Samples and their Normalizer.
    function = item.__init__ if isinstance(item, type) else item
    if not getattr(function, "__module__", "").startswith("beam_envlog") or name in (
        "Episodes",
        "Normalizer",
        "Samples",
    ):
        return ""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters if own.name != "self"]))


def text(item: Any) -> Iterator[str]:
    for section in griffe.Docstring(item.__doc__).parse("google", warnings=False) if item.__doc__ else ():
        if isinstance(section.value, str):
            # The formatter takes the indent off an example that is all there is after a docstring's first line.
            yield re.sub(r"\n\n *((?:\w+ = )?[\w.]+(?:\(| \| ).*)(?=\n\n|\Z)", r"\n\n    \1", section.value)
        else:
            yield "\n".join(f"- `{own.name}`: {' '.join(own.description.split())}" for own in section.value)


def describe(name: str, item: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}{signature(name, item)}`"
    yield from text(item)
    for key, member in vars(item).items() if isinstance(item, type) else ():
        member = member.__func__ if isinstance(member, classmethod) else member
        is_called = inspect.isfunction(member) or isinstance(member, property)
        if is_called and not key.startswith("_") and key != "expand":
            shown = getattr(item, key) if isinstance(vars(item)[key], classmethod) else member
            yield from describe(f"{name}.{key}", shown, level + 1)


def render() -> str:
    parts = ["# API reference", "Everything that is public in Python. The [commands](commands.md) have a page too."]
    for module in (importlib.import_module(f"beam_envlog{name}") for name in MODULES):
        parts += [f"## {module.__name__}", *text(module)]
        for name in (name for name in module.__all__ if not name.startswith("_")):
            parts += describe(name, getattr(module, name), 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render(), encoding="utf-8")
