"""Output for people. Text from a log is never taken for markup, and never reaches the terminal as control codes."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from beam_envlog.pipelines._flag_names import with_flags

_warned: set[str] = set()
_available: set[str] | None = None
_MOST_WARNINGS = 40
_LEAST_COLUMN = 14
# Each has the names of the counts of episodes that are due and done.
_LATER_STAGES = {"Assembling files": ("to assemble", "assembled"), "Comparing": ("to compare", "compared")}


def advise_only(flags: Iterable[str]) -> None:
    """Advice then names no flag that the running command lacks."""
    global _available
    _available = set(flags)


def printable(text: object, keep_lines: bool = False) -> str:
    return "".join(
        letter if letter.isprintable() or (keep_lines and letter == "\n") else letter.encode("unicode_escape").decode()
        for letter in str(text)
    )


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str, keep_lines: bool = False) -> None:
    print(printable(text, keep_lines), file=sys.stderr)


def warn(message: object) -> None:
    """Says each thing once, however many workers say it."""
    if str(message) not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(str(message))
        note(f"warning: {with_flags(str(message), _available)}")


def error(message: str, details: str, notes: Iterable[str]) -> None:
    note(f"{details}error: {printable(with_flags(message, _available))}", keep_lines=True)
    for line in notes:
        note(line)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid, cells = Table(box=None, pad_edge=False, header_style="bold"), [list(map(printable, row)) for row in rows]
    for place, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if place in right else "left", overflow="fold", no_wrap=place in right)
    for row in cells:
        grid.add_row(*map(Text, row))
    # Numbers are never split or cut. Where they do not fit, the terminal wraps the whole line.
    widths = [max(map(len, column)) + 2 for column in zip(headings, *cells)]
    least = sum(width if place in right else min(width, _LEAST_COLUMN) for place, width in enumerate(widths))
    console = Console(width=max(Console().width, least) if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def progress_bar(episodes: int | None) -> Iterator[Callable[[Counter[str]], None]]:
    if not sys.stderr.isatty():
        yield lambda counts: None
        return
    from rich import progress
    from rich.console import Console

    columns: Any = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn(), "episodes")
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        reading, later = bar.add_task("Reading", total=episodes), {}

        def show(counts: Counter[str]) -> None:
            bar.update(reading, completed=min(counts["read"], episodes or counts["read"]))
            for title, (due, done) in _LATER_STAGES.items():
                if counts[due]:
                    if title not in later:
                        later[title] = bar.add_task(title)
                    bar.update(later[title], total=counts[due], completed=counts[done])

        yield show
