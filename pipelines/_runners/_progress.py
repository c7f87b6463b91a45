"""The progress bar, for a terminal."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

# Each has the names of the counts of episodes that are due and done.
_LATER_STAGES = {"Assembling files": ("to assemble", "assembled"), "Comparing": ("to compare", "compared")}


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
