"""Reads YAML as texts with their lines, and those texts as the values of flags.

YAML's own types are never used. They would make `no` false and `3:4` a number, and each flag knows what it takes.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from beam_envlog._recipe._recipe import Given
from beam_envlog._system import _files
from beam_envlog._system._flags import SWITCH, Flag
from beam_envlog.errors import UsageError

_MOST_BYTES = 1 << 20
# These hold for the whole recipe. An alias counts each time that it is used, and so does each name between commas.
MOST_VALUES, _MOST_CHARACTERS = 200_000, 4 << 20
_MOST_STEPS, _MOST_STEPS_FOR_ONE = 10_000, 200
_MOST_REPEATS = 10_000  # This limits the list that one flag is given.
_TOO_LARGE = (
    f"a recipe has at most {MOST_VALUES:,} values and 4 MiB of text, with its aliases written out. Use globs, files "
    "for lists, and fewer aliases."
)
_NOTHING = ("", "~", "null", "Null", "NULL")
_SWITCHED = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "0"), False
)
_QUOTE = (
    "Indent with spaces, and put a value in quotes if it holds ': ', ends in a colon or starts with a sign such as "
    "* ! [ { % or a quote."
)


class KeyAndValue(NamedTuple):
    """One key of a mapping."""

    key: str  # This is spelt as `Flag.key` is.
    name: ScalarNode
    node: Node


class StepCount:
    """Holds the steps of a recipe or a manifest to their limits."""

    def __init__(self) -> None:
        self._by_source, self._total = Counter[str | None](), 0

    def add(self, only: str | None, place: str, count: int = 1) -> None:
        self._by_source[only] += count
        self._total += count
        if self._by_source[only] > _MOST_STEPS_FOR_ONE or self._total > _MOST_STEPS:
            limits = f"{_MOST_STEPS_FOR_ONE} steps in one list, and {_MOST_STEPS:,} in all"
            raise UsageError(f"{place}: a recipe has at most {limits}. Use --map, or two runs.")


class _Composer(yaml.BaseLoader):
    """Stops at the limit, as a node takes hundreds of times the bytes that it may be written in."""

    nodes_left = MOST_VALUES

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes_left -= 1
        if self.nodes_left < 0:
            raise OverflowError
        return super().compose_node(parent, index)


class Document:
    def __init__(self, location: str) -> None:
        self.name, self._folder = _files.shown(location), _files.parent(location)
        self._values_left, self._characters_left = MOST_VALUES, _MOST_CHARACTERS
        if _files.size(location) > _MOST_BYTES:
            raise UsageError(f"{self.name}: a recipe has at most 1 MiB. Use globs for sources, and files for lists.")
        try:
            self.root: Node | None = yaml.compose(_files.read(location, 0, _MOST_BYTES), _Composer)
        except yaml.MarkedYAMLError as error:
            marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
            since = f" It is in what starts on line {marks[-1]}." if marks[-1] != marks[0] else ""
            cause = ", ".join(filter(None, [error.context, error.problem]))
            raise UsageError(f"{self.name}:{marks[0]}: this is not YAML ({cause}).{since} {_QUOTE}") from None
        except yaml.YAMLError as error:
            raise UsageError(f"{self.name}: not text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
        except OverflowError:
            raise UsageError(f"{self.name}: {_TOO_LARGE}") from None
        except RecursionError:
            raise UsageError(f"{self.name}: its lists are nested far more deeply than a recipe's are.") from None

    def place(self, node: Node) -> str:
        return f"{self.name}:{node.start_mark.line + 1}"

    def error(self, node: Node, cause: str) -> UsageError:
        return UsageError(f"{self.place(node)}: {cause}")

    def _visit(self, node: Node) -> None:
        text = node.value if isinstance(node, ScalarNode) else ""
        self._values_left -= 1 + text.count(",")
        self._characters_left -= len(text)
        if min(self._values_left, self._characters_left) < 0:
            raise self.error(node, _TOO_LARGE)
        if node.tag not in ("tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"):
            raise self.error(node, f"{node.tag} is a YAML tag, and a recipe has none. Put the value in quotes.")

    def items(self, node: Node) -> list[Node]:
        """Those of a list. Anything else stands for a list of one."""
        if not isinstance(node, SequenceNode) and not is_nothing(node):
            return [node]
        self._visit(node)
        return node.value or []

    def _pairs(self, node: Node) -> Iterator[tuple[ScalarNode, Node]]:
        self._visit(node)
        for name, value in node.value:
            self.text(name, "A key")
            yield name, value

    def entries(self, node: MappingNode) -> dict[str, KeyAndValue]:
        found: dict[str, KeyAndValue] = {}
        for name, value in self._pairs(node):
            if (key := key_of(name.value)) in found:
                line = found[key].name.start_mark.line + 1
                raise self.error(
                    name, f"{name.value} is on line {line} too. Keep one, or start each step with a dash of its own."
                )
            found[key] = KeyAndValue(key, name, value)
        return found

    def text(self, node: Node, what: str) -> str:
        self._visit(node)
        if not isinstance(node, ScalarNode):
            held = "list" if isinstance(node, SequenceNode) else "mapping"
            raise self.error(node, f"{what} takes one text, and this is a {held}. {_QUOTE}")
        if is_nothing(node):
            raise self.error(node, f"{what} has no value. Give one, in quotes if it starts with #, or leave it out.")
        return str(node.value).strip()

    def located(self, path: str) -> str:
        """Paths are relative to the file."""
        return _files.shown(_files.locate_from(self._folder, path))

    def given(self, flag: Flag, entry: KeyAndValue) -> Given:
        what, kind = entry.name.value, flag.kind
        if kind is SWITCH:
            text = "true" if is_nothing(entry.node) else self.text(entry.node, what)
            if text.lower() not in _SWITCHED:
                raise self.error(entry.node, f"{what} is true or false, not {text!r}.")
            return Given(_SWITCHED[text.lower()])
        if not kind.join and not isinstance(entry.node, ScalarNode):
            expected = kind.expected or " or ".join(kind.choices) or f"one {kind.metavar}"
            raise self.error(entry.node, f"{what} is {expected}, not a list or mapping. {_QUOTE}")
        texts, values = list[str](), []
        for node, text in self._texts(entry.node, what, takes_pairs="=" in kind.metavar + kind.expected):
            if len(texts) == _MOST_REPEATS:
                raise self.error(node, f"{what} takes a list of at most {_MOST_REPEATS:,}. Name groups, or use a file.")
            texts.append(kind.moved(text, self.located))
            values.append(self._parsed(flag, texts[-1], node, what))
        return Given(kind.join(tuple(values)) if kind.join else values[0], texts)

    def _texts(self, node: Node, what: str, takes_pairs: bool) -> Iterator[tuple[Node, str]]:
        """A list stands for a flag that is repeated, and `a: b` for `a=b`."""
        for item in self.items(node) or [node]:
            if not (takes_pairs and isinstance(item, MappingNode) and item.value):
                yield item, self.text(item, what)
                continue
            seen = set()
            for name, value in self._pairs(item):
                if name.value in seen:
                    raise self.error(name, f"{what} has {name.value} twice. Keep one.")
                seen.add(name.value)
                listed = ",".join(self.text(own, name.value) for own in self.items(value) or [value])
                is_expression = isinstance(value, SequenceNode) and what == "set"
                yield name, f"{name.value}={f'[{listed}]' if is_expression else listed}"

    def _parsed(self, flag: Flag, text: str, node: Node, what: str) -> Any:
        try:
            return flag.parsed(text)
        except ValueError as error:
            raise self.error(node, f"{what} {error}") from None


def key_of(name: str) -> str:
    return name.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")


def is_nothing(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.style is None and node.value in _NOTHING
