"""What `view` shows where its flags or its recipe name the very file that it saves its marks to.

The page must hold the ticked episodes too, and must not change as they are ticked. So those operations are taken out.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from beam_envlog._lists._tick_files import MARKS
from beam_envlog._recipe._recipe import Given, Recipe, Request, Stored
from beam_envlog._system import _files
from beam_envlog._write.appending import _relabelling
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Filter, Operation, Survey
from beam_envlog.operations._picking._labelling import LabelEpisodes
from beam_envlog.pipelines._commands import _recipe

_USUAL_TICKS = "ticks.csv"
_LISTS = ("ids", "exclude_ids", "label", "ticks")
_FIRST_SHOWN = {"ids": "ticked", "exclude_ids": "kept"}


class Review(NamedTuple):
    recipe: Recipe
    given: dict[str, Given]  # These are the flags for the page's command.
    ticks: str
    first_shown: str | None  # It names the episodes that the table lists at first, if not all.
    is_applied_by_recipe: bool


def of_command(sources: Sequence[str], typed: Mapping[str, Given]) -> Review:
    others = {key: own for key, own in typed.items() if key != "ticks"}
    whole = _recipe.of_command(sources, others)
    last = (whole.written or [None])[-1]
    of_recipe = last.given["ticks"].value if isinstance(last, Request) and "ticks" in last.given else None
    ticks = _files.locate(typed["ticks"].value if "ticks" in typed else of_recipe or _USUAL_TICKS)
    for request in whole.written:
        if isinstance(request, Request) and not request.written_at and _without(request.given, ticks) != request.given:
            _refuse_in_flags(request, whole, ticks)
    given, first_shown = _without(others, ticks), None
    for key in _FIRST_SHOWN.keys() & others.keys():
        first_shown = first_shown if given.get(key) == others[key] else _FIRST_SHOWN[key]
    recipe, written = _recipe.of_command(sources, given), list[Request | Stored]()
    for request in recipe.written:
        if not isinstance(request, Request) or (left := _without(request.given, ticks)) == request.given:
            written.append(request)
            continue
        _refuse_dependence(request, recipe, ticks)
        written += [dataclasses.replace(request, given=left)] * (request.declared.flag.key in left)
    is_applied = of_recipe is not None and _is_same(of_recipe, ticks)
    return Review(dataclasses.replace(recipe, written=tuple(written)), given, ticks, first_shown, is_applied)


def _is_same(path: str, ticks: str) -> bool:
    return _files.resolved(_files.locate(path)) == _files.resolved(ticks)


def _without(given: Mapping[str, Given], ticks: str) -> dict[str, Given]:
    """The flags without any mention of the file of ticks."""
    left = dict(given)
    for key in (key for key in _LISTS if key in given):
        paths = given[key].value if isinstance(given[key].value, list | tuple) else [given[key].value]
        kept = [(path, text) for path, text in zip(paths, given[key].texts) if not _is_same(path, ticks)]
        if not kept:
            del left[key]
        elif len(kept) < len(paths):
            left[key] = Given(*zip(*kept))
    return left


def _dependent(request: Request, recipe: Recipe, ticks: str) -> Operation | None:
    """The first later operation that would do something else without this use of the file of ticks."""
    requests, key = recipe.requests, request.declared.flag.key
    later = requests[next(n for n, own in enumerate(requests) if own is request) + 1 :]
    others = [own for own in later if not isinstance(own, Request) or _without(own.given, ticks) == own.given]
    for operation in (operation for own in others for operation in own.operations(recipe.values)):
        compares = isinstance(operation, Filter) and (isinstance(operation, Survey) or operation.uses.scores)
        decides = isinstance(operation, Filter | MapEpisodes) or operation.uses.expressions
        if key != "label" and compares:
            return operation
        if key in ("label", "ticks") and decides and _relabelling.dependent_operation([operation]):
            return operation
    return None


def _refuse_in_flags(request: Request, recipe: Recipe, ticks: str) -> None:
    """The page and its command leave the flag out and apply the file last, which must come to the same."""
    flag, name = request.declared.flag, _files.shown(ticks)
    remedy = f"Leave {flag.name} out, give it a copy of the file, or give --ticks another file."
    if dependent := _dependent(request, recipe, ticks):
        raise UsageError(
            f"{flag.name} reads {name} before the step {dependent.description!r}, and view saves its marks there, so "
            f"a mark would change what that step does. {remedy}"
        )
    if flag.key == "label" and _files.kind(ticks) == "file":
        for column in (own for own in LabelEpisodes(ticks).names if own not in MARKS):
            raise UsageError(
                f"{flag.name} would make metadata of the column {column} of {name}, and view takes only ticks, tasks "
                f"and notes from the file that it saves its marks to. {remedy}"
            )


def _refuse_dependence(request: Request, recipe: Recipe, ticks: str) -> None:
    """The command runs the recipe as it stands, so a mark there must change nothing but its own episode."""
    dependent = _dependent(request, recipe, ticks)
    if request.declared.flag.key == "ids" or dependent:
        cause = f"before the step {dependent.description!r}" if dependent else "to pick its episodes"
        raise UsageError(
            f"{request.written_at}: the recipe reads {_files.shown(ticks)} {cause}, so a mark would change which "
            f"episodes there are. Make '- ticks: {_files.basename(ticks)}' its last step in place of this one, or give "
            "--ticks another file."
        )
