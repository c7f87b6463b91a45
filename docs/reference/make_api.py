"""Writes api.md from the docstrings of everything public."""

import inspect
import pkgutil
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[2]
MODULES = ("", ".reader", ".transforms", ".operations", ".pipelines")


def load() -> Any:
    """griffe reads the sources, and wants the three folders nested as they are installed."""
    with tempfile.TemporaryDirectory() as folder:
        package, skipped = Path(folder, "beam_envlog"), shutil.ignore_patterns("__pycache__", "*.so", "*.c")
        shutil.copytree(ROOT / "beam_envlog", package, ignore=skipped)
        for name in ("transforms", "pipelines"):
            shutil.copytree(ROOT / name, package / name, ignore=skipped, dirs_exist_ok=True)
        return griffe.load("beam_envlog", search_paths=[folder], allow_inspection=False, try_relative_path=False)


def signature(item: Any) -> str:
    """It comes from the running code, where the source has only the names of some defaults."""
    function = item.all_members.get("__init__") if item.is_class else item
    # Only open_episodes makes Episodes, and only those make Samples.
    if function is None or not function.is_function or item.name in ("Episodes", "Samples"):
        return ""
    parameters = inspect.signature(pkgutil.resolve_name(item.canonical_path)).parameters.values()
    return str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters if own.name != "self"]))


def text(item: Any) -> Iterator[str]:
    for section in item.docstring.parse("google", warnings=False) if item.docstring else ():
        if isinstance(section.value, str):
            # The formatter takes the indent off an example that is all there is after a docstring's first line.
            yield re.sub(r"\n\n *((?:\w+ = )?[\w.]+(?:\(| \| ).*)(?=\n\n|\Z)", r"\n\n    \1", section.value)
        else:
            yield "\n".join(f"- `{own.name}`: {' '.join(own.description.split())}" for own in section.value)


def describe(name: str, item: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}{signature(item)}`"
    yield from text(item)
    for member in item.members.values() if item.is_class else ():
        is_called = member.is_function or "property" in member.labels
        if is_called and not member.name.startswith("_") and member.name != "expand":
            yield from describe(f"{name}.{member.name}", member, level + 1)


def render() -> str:
    package = load()
    parts = ["# API reference", "Everything that is public in Python. The [commands](commands.md) have a page too."]
    for module in (package[name[1:]] if name else package for name in MODULES):
        parts += [f"## {module.path}", *text(module)]
        for name in (str(name) for name in module.exports if not str(name).startswith("_")):
            parts += describe(name, module[name], 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render(), encoding="utf-8")
