"""The library's messages name Python arguments and transforms, in backticks. The command names its flags.

A value in such a mention is a Python literal, as in `drop='a b'` or `SetField('x', 'y + 1')`. Its flag is quoted for a
shell, because names come from other people's files.
"""

import ast
import functools
import re
import shlex
from collections.abc import Collection

_TEXT = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_MENTION = re.compile(
    rf"`(?P<name>\w+)(?P<argument>\.\w+)?"
    rf"(?:=(?P<value>{_TEXT}|[^`]*)|\((?P<number>[\d.e+]+)\)|\((?P<field>{_TEXT})(?:, (?P<to>{_TEXT}))?\))?`"
)
_SENTENCE = re.compile(rf"(?:{_MENTION.pattern}|.)+?(?:\. +(?=[A-Z`])|\Z)", re.DOTALL)


@functools.cache
def _spellings() -> dict[str, str]:
    """The flag for each `argument`, `Step` and `Step.argument`."""
    from beam_envlog._recipe import _flags
    from beam_envlog.operations import _registry

    of_steps = {
        flag.name for declared, _ in _registry.operation_flags() for flag in (declared.flag, *declared.companions)
    }
    every = [flag for flags in _flags.of_convert().values() for flag in flags]
    spellings = {flag.key: flag.name for flag in every}
    spellings |= {flag.argument_names[0]: flag.name for flag in every if flag.name not in of_steps}
    for declared, operation_class in _registry.operation_flags():
        if declared.make:  # The class has a flag of its own.
            continue
        name = operation_class.__name__
        spellings |= {f"{name}.{flag.argument_names[0]}": flag.name for flag in declared.companions}
        spellings |= dict.fromkeys([f"{name}.{argument}" for argument in declared.fixed] or [name], declared.spelling)
    return spellings


def _flag_of(mention: re.Match[str]) -> str | None:
    return _spellings().get(mention["name"] + (mention["argument"] or "")) or _spellings().get(mention["name"])


def _unquoted(value: str) -> str:
    try:
        return str(ast.literal_eval(value)) if re.fullmatch(_TEXT, value) else value
    except (SyntaxError, ValueError):
        return value


def _one_word(text: str) -> str:
    """Double quotes are easier to read around an expression, and are used where a shell expands nothing in them."""
    return shlex.quote(text) if shlex.quote(text) == text or re.search(r'[$`"\\!]', text) else f'"{text}"'


def _as_flag(mention: re.Match[str]) -> str:
    if not (flag := _flag_of(mention)):
        return mention[0]
    if mention["number"]:
        return f"{flag} {mention['number']}"
    if mention["field"]:
        return f"{flag} {_one_word('='.join(map(_unquoted, filter(None, mention.group('field', 'to')))))}"
    return flag if mention["value"] in (None, "", "True") else f"{flag} {_one_word(_unquoted(mention['value']))}"


def with_flags(message: str, available: Collection[str] | None = None) -> str:
    """After the first sentence, one is left out if it advises only flags that are not among the `available` ones."""

    def is_usable(sentence: str) -> bool:
        flags = [flag.split()[0] for flag in map(_flag_of, _MENTION.finditer(sentence)) if flag]
        return available is None or not flags or any(flag in available for flag in flags)

    if "`" not in message:
        return message
    first, *others = (match[0] for match in _SENTENCE.finditer(message))
    return _MENTION.sub(_as_flag, "".join([first, *filter(is_usable, others)]).rstrip(" "))
