"""Turns declared flags into click's options."""

import functools
from typing import Any

import click

from beam_envlog._system._flags import SWITCH, Flag, Kind


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, kind: Kind) -> None:
        self.name, self._kind = kind.metavar, kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._kind.parse(value) if isinstance(value, str) else value
        except (ValueError, KeyError, TypeError):
            self.fail(f"{value!r} is not {self._kind.expected}.", param, ctx)


class _Option(click.Option):
    def __init__(self, flag: Flag, section: str) -> None:
        kind, self.section = flag.kind, section
        settings: dict[str, Any] = {"default": flag.default} if flag.default is not None else {}
        if kind is SWITCH:
            settings["is_flag"] = True
        elif kind.choices:
            settings["type"] = click.Choice(kind.choices, case_sensitive=False)
        else:
            settings |= {"type": click.Path(readable=False) if kind.is_path else _Parsed(kind), "metavar": kind.metavar}
        if join := kind.join:
            settings |= {"multiple": True, "callback": lambda ctx, param, values: join(values) or None}
        is_output = flag.name == "--output"
        super().__init__(
            ["-o", flag.name] if is_output else [flag.name], help=flag.help, required=is_output, **settings
        )


class DeclaredCommand(click.Command):
    """Takes the flags that `_flags.of_<its name>` gives, and lists them under their headings.

    They are looked up only when the command is used, as their declarations import NumPy.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._arguments = vars(self).pop("params")

    @functools.cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        from beam_envlog._recipe import _flags

        options: dict[str, _Option] = {}
        for section, flags in getattr(_flags, f"of_{self.name}")().items():
            # A flag that several steps share is listed with the first of them.
            options |= {flag.name: _Option(flag, section) for flag in flags if flag.name not in options}
        return [*self._arguments, *options.values()]

    def as_typed(self, ctx: click.Context) -> dict[str, list[str]]:
        """The words of each flag that was given, with paths that hold from any folder."""
        from beam_envlog._system import _files

        texts, words = self.make_parser(ctx).parse_args(list(ctx.meta["arguments"]))[0], {}
        for option in (own for own in self.params if isinstance(own, _Option) and own.name in texts):
            flag, given = option.opts[-1], texts[option.name or ""]
            values = given if isinstance(given, list) else [given] if isinstance(given, str) else []
            values = [_files.shown(_files.locate(v)) for v in values] if isinstance(option.type, click.Path) else values
            words[flag] = [flag] if given is True else [word for value in values for word in (flag, value)]
        return words

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


sources = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False))
