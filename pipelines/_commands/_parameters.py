"""Turns declared flags into click's options."""

import functools
from typing import TYPE_CHECKING, Any

import click

from beam_envlog._system._flags import SWITCH, Flag, Kind, is_given
from beam_envlog.errors import UsageError
from beam_envlog.pipelines import _console

if TYPE_CHECKING:
    from beam_envlog._recipe._recipe import Given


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
        kind, self.flag, self.section = flag.kind, flag, section
        settings: dict[str, Any] = {"default": flag.default} if flag.default is not None else {}
        if kind is SWITCH:
            settings["is_flag"] = True
        elif kind.choices:
            settings["type"] = click.Choice(kind.choices, case_sensitive=False)
        else:
            settings |= {"type": click.Path(readable=False) if kind.is_path else _Parsed(kind), "metavar": kind.metavar}
        if join := kind.join:
            settings |= {"multiple": True, "callback": lambda ctx, param, values: join(values) or None}
        super().__init__(["-o", flag.name] if flag.name == "--output" else [flag.name], help=flag.help, **settings)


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

    def given(self, ctx: click.Context) -> "dict[str, Given]":
        """The flags that were given, by their keys."""
        from beam_envlog._recipe import _flags
        from beam_envlog._recipe._recipe import Given
        from beam_envlog._system import _files

        (typed, _, order), given = self.make_parser(ctx).parse_args(list(ctx.meta["arguments"])), {}
        for option in (own for own in self.params if isinstance(own, _Option) and own.name in typed):
            own, kind = typed[key := option.flag.key], option.flag.kind
            if order.count(option) > 1 and isinstance(own, str) and key in _flags.by_key().keys() - _flags.settings():
                raise UsageError(
                    f"{option.flag.name} is given twice, and takes one value. For two steps, write a recipe."
                )
            texts = own if isinstance(own, list) else [own] if isinstance(own, str) else []
            if is_given(ctx.params[key]):
                moved = [kind.moved(text, lambda path: _files.shown(_files.locate(path))) for text in texts]
                given[key] = Given(ctx.params[key], moved)
        return given

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        _console.advise_only(name for parameter in self.params for name in parameter.opts)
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
sources_or_recipe = click.argument("sources", metavar="SOURCE...", nargs=-1, type=click.Path(readable=False))
