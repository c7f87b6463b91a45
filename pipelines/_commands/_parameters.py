"""The kinds of value that flags take, and their sections in the help."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from beam_envlog._formats import _registry

F = TypeVar("F", bound=Callable[..., Any])
POSITIVE = click.IntRange(min=1)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], Any], example: str) -> None:
        self.name, self._parse, self._example = name, parse, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except (ValueError, KeyError, TypeError):
            self.fail(f"{value!r} is not of the form {self._example}.", param, ctx)


def _episodes(text: str) -> slice:
    start, stop = (int(part) if part.strip() else None for part in text.split(":"))
    if start is not None and stop is not None and 0 <= stop < start:
        raise ValueError
    return slice(start, stop)


def _names(text: str) -> tuple[str, ...]:
    names = tuple(filter(None, (name.strip().strip("/") for name in text.split(","))))
    if not names:
        raise ValueError
    return names


def _pairs(text: str) -> dict[str, str]:
    pairs = [[part.strip() for part in item.rsplit("=", 1)] for item in _names(text)]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise ValueError
    return dict(pairs)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"\s*([\d.]+)\s*([kmgt]i?)?b?\s*", text.lower())):
        raise ValueError
    return round(float(match[1]) * _UNITS[match[2] or ""])


def _sides(text: str) -> tuple[int, int]:
    height, width = map(int, text.lower().split("x"))
    return height, width


def _assignment(text: str) -> tuple[str, str]:
    name, expression = text.split("=", 1)
    if not name.strip() or not expression.strip() or expression.startswith("="):
        raise ValueError
    return name.strip(), expression.strip()


ASSIGNMENT = _Parsed("NAME=EXPR", _assignment, "'reward=clip(reward, -1, 1)'")
EPISODES = _Parsed("A:B", _episodes, "100:200, :50 or 1000:")
NAMES = _Parsed("NAMES", _names, "observation/rgb,action")
PAIRS = _Parsed("PAIRS", _pairs, "name=value,other=value")
SHARES = _Parsed("SHARES", lambda text: {k: float(v) for k, v in _pairs(text).items()}, "train=0.9,val=0.1")
SIZE = _Parsed("SIZE", _size, "200MB or 1GiB")
SIDES = _Parsed("HxW", _sides, "84x84")


def join_names(ctx: click.Context, param: click.Parameter, values: tuple[tuple[str, ...], ...]) -> Any:
    """Lets a list be given in one flag or in several."""
    return tuple(name for names in values for name in names) or None


def join_pairs(ctx: click.Context, param: click.Parameter, values: tuple[dict[str, Any], ...]) -> Any:
    return {key: value for pairs in values for key, value in pairs.items()} or None


def names_option(*flags: str, help: str) -> Callable[[F], F]:
    return click.option(*flags, type=NAMES, multiple=True, callback=join_names, help=help)


def combined(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def section(title: str, *decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Flags that the help lists under one heading."""

    def decorate(function: F) -> F:
        function = combined(*decorators)(function)
        for option in function.__click_params__[-len(decorators) :]:  # type: ignore[attr-defined]
            option.section = title
        return function

    return decorate


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class OutputFormats(click.Choice):  # type: ignore[type-arg,unused-ignore]
    """Whatever the registry has when the command runs."""

    def __init__(self) -> None:
        self.case_sensitive = False

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(_registry.outputs())


sources = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False))
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
