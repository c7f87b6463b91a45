"""Writes commands.md from the help of each command."""

from pathlib import Path

from click.testing import CliRunner

from beam_envlog.pipelines import cli

COMMANDS = cli._cli  # noqa: SLF001


def help_of(*words: str) -> str:
    shown = CliRunner().invoke(COMMANDS, [*words, "--help"], prog_name="beam-envlog", terminal_width=110)
    return f"```text\n{shown.output}```"


def render() -> str:
    parts = ["# Command reference", "This is what `--help` prints for each command.", help_of()]
    for name in COMMANDS.commands:
        parts += [f"## {name}", help_of(name)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(render(), encoding="utf-8")
