"""Tries the transforms on a few episodes first, so that a wrong name fails the call and not an hour's work."""

import difflib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from beam_envlog._analysis import _inspection
from beam_envlog._analysis._inspection import Survey
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _images, _tree
from beam_envlog._model._episode import Episode
from beam_envlog._read._plan import Plan
from beam_envlog.errors import UsageError, _suggestion
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands._user_code import UserFunction
from beam_envlog.transforms._operation import ANY_IMAGE, Operation

_SEARCH_BYTES = 256 << 20
_SURVEY_BYTES = 32 << 20
_MOST_EPISODES = 20_000


def _sample(plan: Plan, indices: range, options: ReadOptions, budget: int) -> tuple[Iterator[Episode], bool]:
    """Some episodes from all over, and whether they are all."""
    total = plan.decoded_bytes(indices.start, indices.stop)
    ranges = _inspection.spread_sample(plan, indices, min(budget, total * _MOST_EPISODES // max(len(indices), 1)))
    limit = options.max_episode_steps or _inspection.safe_piece_steps(plan)
    options = replace(options, skip_damaged=True, max_episode_steps=limit)
    items = (item for episodes in ranges for item in episodes.read(options, object()))
    complete = sum(episodes.stop - episodes.start for episodes in ranges) >= len(indices)
    return (item for item in items if isinstance(item, Episode)), complete


def _names(tree: object, prefix: _tree.Path = ()) -> Iterator[str]:
    """Every field and group that has a value."""
    for path, _ in _tree.leaves(tree, prefix):
        yield from (_tree.name_of(path[:depth]) for depth in range(1, len(path) + 1))


def _has_image(episode: Episode) -> bool:
    return any(_images.holds_images(column) for _, column in _tree.leaves(episode._loaded().columns))


def check_names(plan: Plan, indices: range, options: ReadOptions, operations: Sequence[Operation]) -> None:
    """Reads until every name in the flags has been seen. It stops before the user's own code."""
    if options.fields and (found := _search(plan, indices, replace(options, fields=None), [_reading(options.fields)])):
        _report(*found)
    own = next((n for n, operation in enumerate(operations) if isinstance(operation._function, UserFunction)), None)
    if operations[:own] and (found := _search(plan, indices, options, operations[:own])):
        _report(*found)


def _reading(fields: Sequence[str]) -> Operation:
    return Operation(f"--fields {','.join(fields)}", lambda episode: episode, fields)


def _search(
    plan: Plan, indices: range, options: ReadOptions, operations: Sequence[Operation]
) -> tuple[Operation, str, set[str], bool] | None:
    episodes, complete = _sample(plan, indices, options, _SEARCH_BYTES)
    seen: list[set[str]] = [set() for _ in operations]
    for episode in episodes:
        passed = True
        for operation, names in zip(operations, seen):
            if not names or not names.issuperset(operation._names):
                names.update(_names(episode.metadata, ("metadata",)), ["metadata"])
                if any(not name.startswith("metadata/") for name in operation._names):
                    names.update(_names(episode._loaded().columns))
                if ANY_IMAGE in operation._names and _has_image(episode):
                    names.add(ANY_IMAGE)
            try:
                with warnings.catch_warnings(action="ignore"):
                    result = operation._function(episode)
            except UsageError:
                if passed:
                    raise
                break  # the job would never get this far with it
            passed = passed and bool(result)
            if result:
                episode = result[0] if isinstance(result, list) else result
            elif not operation._description.startswith(("where", "sample")):
                break
        if all(names and names.issuperset(operation._names) for operation, names in zip(operations, seen)):
            return None
    missing = (
        (op, name, names) for op, names in zip(operations, seen) if names for name in op._names if name not in names
    )
    return next(((*found, complete) for found in missing), None)


def _report(operation: Operation, name: str, seen: set[str], complete: bool) -> None:
    in_expression = operation._description.startswith(("where", "cut at", "end at"))
    siblings = {known for known in seen if known.startswith("metadata/") == name.startswith("metadata/")} - {"metadata"}
    name, *valid = (text.replace("/", ".") if in_expression else text for text in (name, *siblings))
    description = operation._description
    hint = "Name the fields with --image-fields." if name == ANY_IMAGE else _suggestion(name, valid)
    if complete:
        raise UsageError(f"{description}: no episode has a value for {name}. {hint}")
    group, _, key = name.rpartition(".")
    neighbours = [known.rpartition(".")[2] for known in valid if known.rpartition(".")[0] == group]
    if in_expression and group and name in description and difflib.get_close_matches(key, neighbours, cutoff=0.8):
        raise UsageError(
            f"{description}: no episode tried has {name}. {hint} If it is only rare, write {group}[{key!r}]."
        )
    _console.warn(f"{description}: no episode tried has {name}. It may be rare, or misspelt. {hint}")


def survey_output(
    plan: Plan, indices: range, options: ReadOptions, operations: Sequence[Operation]
) -> tuple[Survey, bool]:
    """The types of what the transforms give, and whether every episode was tried."""
    episodes, complete = _sample(plan, indices, options, _SURVEY_BYTES)
    survey = Survey()
    for episode in episodes:
        current = [episode]
        for operation in operations:
            results = map(operation._function, current)
            current = [
                item for result in results for item in ([result] if isinstance(result, Episode) else result or [])
            ]
        for item in current:
            survey.add(item)
    return survey, complete
