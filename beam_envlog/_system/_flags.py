"""How a flag is declared, beside the thing that it sets. The command line is built from these declarations."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from beam_envlog.errors import UsageError, _suggestion

_MOST_DIMENSIONS = 1 << 16
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class Kind:
    """A kind of value. `parse` raises ValueError for a text that is not what `expected` says."""

    metavar: str = ""
    parse: Callable[[str], Any] = str
    expected: str = ""
    choices: tuple[str, ...] = ()
    join: Callable[[tuple[Any, ...]], Any] | None = None  # A flag with this can be repeated. It joins the values.
    is_path: bool = False
    # For a text that holds a path among other things. It gives the text with a function applied to that path.
    with_path: Callable[[str, Callable[[str], str]], str] | None = None

    def moved(self, text: str, move: Callable[[str], str]) -> str:
        """The text with `move` applied to the path in it, if it has one."""
        return move(text) if self.is_path else self.with_path(text, move) if self.with_path else text


@dataclass(frozen=True, eq=False)
class Flag:
    """A flag, and the Python argument that it stands for.

        Flag("--stack-axis", choice("first", "last"), "Where it goes.", "axis", {"first": 0, "last": -1}.get)

    Attributes:
        argument: By default the flag's own name. With several, the value has a part for each.
        convert: Makes the argument of the parsed value, and may read files or import code to do so.
        default: The value if the flag is not given. With None, the argument keeps its own default.
    """

    name: str
    kind: Kind
    help: str
    argument: str | tuple[str, ...] | None = None
    convert: Callable[[Any], Any] = lambda value: value
    default: Any = None

    @property
    def key(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def argument_names(self) -> tuple[str, ...]:
        return self.argument if isinstance(self.argument, tuple) else (self.argument or self.key,)

    def parsed(self, text: str) -> Any:
        """Raises ValueError with what follows the flag's name in a sentence."""
        if self.kind.choices:
            if text.lower() not in self.kind.choices:
                raise ValueError(f"cannot be {text!r}. {_suggestion(text.lower(), self.kind.choices)}")
            return text.lower()
        try:
            return self.kind.parse(text)
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"is {self.kind.expected}, not {text!r}.") from None

    def of_python(self, value: Any) -> Any:
        """As in a recipe, a list repeats the flag and `{a: b}` stands for `a=b`. What has no text is taken as it is."""
        if self.kind is SWITCH:
            if not isinstance(value, bool):
                raise UsageError(f"`{self.key}=` is True or False, not {value!r}.")
            return value
        items = list(value) if self.kind.join and isinstance(value, list | tuple) else [value]
        if self.kind.join and isinstance(value, Mapping):
            items = [f"{name}={_spelt(own, self.key == 'set')}" for name, own in value.items()]
        try:
            values = [self.parsed(str(own)) if isinstance(own, str | Real | os.PathLike) else own for own in items]
        except ValueError as error:
            raise UsageError(f"`{self.key}=` {error}") from None
        return self.kind.join(tuple(values)) if self.kind.join else values[0]

    def arguments(self, value: Any) -> dict[str, Any]:
        if not is_given(value):
            return {}
        converted = self.convert(value)
        return dict(zip(self.argument_names, converted if isinstance(self.argument, tuple) else [converted]))


def _spelt(value: Any, is_expression: bool) -> str:
    if isinstance(value, list | tuple) and not is_expression:
        return ",".join(map(str, value))
    return value.__name__ if isinstance(value, type) else str(value)


def is_given(value: Any) -> bool:
    return value is not None and value is not False


def choice(*choices: str) -> Kind:
    return Kind(choices=choices)


def number(metavar: str, type_: type[float], least: float = -math.inf, most: float = math.inf) -> Kind:
    def parse(text: str) -> float:
        if not least <= (value := whole_number(text) if type_ is int else type_(text)) <= most:
            raise ValueError
        return value

    bounds = f" from {least} to {most}" if most < math.inf else f" from {least} up" if least > -math.inf else ""
    return Kind(metavar, parse, f"a {'whole ' * (type_ is int)}number{bounds}")


def whole_number(text: str) -> int:
    """It may be written as 1e3 or 10.0."""
    if re.fullmatch(r"\s*[+-]?\d+(\.\d*)?([eE]\+?\d{1,2})?\s*", text) and (exact := Decimal(text)) == int(exact):
        return int(exact)
    return int(text)


def dimension_range(text: str) -> range:
    """From 0:6, which leaves out 6, or from one number."""
    start, colon, stop = (part.strip() for part in text.partition(":"))
    found = range(int(start or "0"), int(stop)) if colon else range(int(start), int(start) + 1)
    if not 0 <= found.start < found.stop <= _MOST_DIMENSIONS:
        raise ValueError
    return found


def path(metavar: str) -> Kind:
    return Kind(metavar, is_path=True)


def pairs(metavar: str, parse_value: Callable[[str], Any] = str, example: str = "name=value,other=value") -> Kind:
    def parse(text: str) -> dict[str, Any]:
        items = [[part.strip() for part in item.rsplit("=", 1)] for item in _names(text)]
        if not all(len(item) == 2 and all(item) for item in items) or len({item[0] for item in items}) < len(items):
            raise ValueError
        return {name: parse_value(value) for name, value in items}

    def join(values: tuple[dict[str, Any], ...]) -> dict[str, Any]:
        return {name: value for items in values for name, value in items.items()}

    return Kind(metavar, parse, f"of the form {example}", join=join)


def _names(text: str) -> tuple[str, ...]:
    names = tuple(filter(None, (name.strip().strip("/") for name in text.split(","))))
    if not names:
        raise ValueError
    return names


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"\s*([\d.]+(?:e\d\d?)?)\s*([kmgt]i?)?b?\s*", text.lower())):
        raise ValueError
    return round(float(match[1]) * _UNITS[match[2] or ""])


SWITCH = Kind("no value")
COUNT = number("N", int, 1)
EXPRESSION = Kind("EXPR")
NAMES = Kind("NAMES", _names, "of the form observation/rgb,action", join=lambda values: sum(values, ()))
SIZE = Kind("SIZE", _size, "of the form 200MB or 1GiB")
# Steps and formats both have presets. The command takes the choices and the help from the formats.
PRESET = Flag("--preset", Kind("NAME"), "")
