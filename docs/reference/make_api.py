"""Writes api.md from the docstrings of everything public."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = (
    "beam_envlog",
    "beam_envlog.reader",
    "beam_envlog.transforms",
    "beam_envlog.operations",
    "beam_envlog.pipelines",
)


def signature(item: Any) -> str:
    if isinstance(item, property) or (inspect.isclass(item) and "__init__" not in vars(item)):
        return ""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def text(item: Any) -> str:
    arguments = re.sub(r"^    (\w+): ", r"- `\1`: ", inspect.cleandoc(item.__doc__ or ""), flags=re.MULTILINE)
    prose, _, listed = arguments.partition("Args:\n")
    # The formatter takes the indent off an example that is all there is after a docstring's first line.
    prose = re.sub(r"\n\n *((?:\w+ = )?[\w.]+(?:\(| \| ).*)(?=\n\n|\Z)", r"\n\n    \1", prose)
    return prose + re.sub(r"^ {8}", "  ", listed, flags=re.MULTILINE)


def describe(name: str, item: Any, level: int) -> Iterator[str]:
    call = "" if name == "Episodes" else signature(item)  # only open_episodes makes one
    yield f"{'#' * level} `{name}{call}`"
    if item.__doc__:
        yield text(item)
    if inspect.isclass(item) and not issubclass(item, tuple):
        for member in vars(item):
            is_argument = member in getattr(item, "__dataclass_fields__", ())
            if not member.startswith("_") and member != "expand" and not is_argument:
                yield from describe(f"{name}.{member}", getattr(item, member), level + 1)


def render() -> str:
    parts = ["# API reference", "Everything that is public. `beam-envlog COMMAND --help` describes the command line."]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", text(module)]
        for name in module.__all__:
            if not name.startswith("_"):
                parts += describe(name, getattr(module, name), 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render(), encoding="utf-8")
