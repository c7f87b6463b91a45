"""The library's messages name Python arguments and transforms, in backticks. The command names its flags."""

import functools
import re

_MENTION = re.compile(
    r'`(?P<name>\w+)(?P<argument>\.\w+)?(?:=(?P<value>[^`]*)|\("(?P<field>[\w/]+)", "(?P<to>[^`]*)"\))?`'
)


@functools.cache
def _spellings() -> dict[str, str]:
    """The flag for each `argument`, `Step` and `Step.argument`."""
    from beam_envlog._recipe import _flags
    from beam_envlog.operations import _registry

    of_steps = {flag.name for declared, _ in _registry.step_flags() for flag in (declared.flag, *declared.companions)}
    every = [flag for flags in _flags.of_convert().values() for flag in flags]
    spellings = {flag.key: flag.name for flag in every}
    spellings |= {flag.argument_names[0]: flag.name for flag in every if flag.name not in of_steps}
    for declared, step_class in _registry.step_flags():
        name = step_class.__name__
        spellings |= {f"{name}.{flag.argument_names[0]}": flag.name for flag in declared.companions}
        spellings |= dict.fromkeys([f"{name}.{argument}" for argument in declared.fixed] or [name], declared.spelling)
    return spellings


def with_flags(message: str) -> str:
    def translate(match: re.Match[str]) -> str:
        flag = _spellings().get(match["name"] + (match["argument"] or "")) or _spellings().get(match["name"])
        if not flag:
            return match[0]
        if match["field"]:
            return f'{flag} "{match["field"]}={match["to"]}"'
        return flag if match["value"] in (None, "", "True") else f"""{flag} {match["value"].strip("'")}"""

    return _MENTION.sub(translate, message)
