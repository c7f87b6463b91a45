"""How a dataset is made, as data for its manifest, and what differs between two such records."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._formats._manifest import SOURCE_OPTIONS
from beam_envlog._model._json_text import plain
from beam_envlog._passes._plan import Plan
from beam_envlog._system._globs import covers
from beam_envlog._write._job import Job
from beam_envlog.operations._operation import Operation, is_digest
from beam_envlog.operations._picking._filtering import FilterByIds
from beam_envlog.operations._picking._labelling import LabelEpisodes


def describe(job: Job, operations: Sequence[Operation], plan: Plan | None) -> dict[str, Any]:
    """`read` is None if the episodes come through code that is not ours."""
    layout = job.sharding.as_json()
    # An append may lay its files out in another way, but must split as before.
    splits: dict[str, Any] = {name: layout.pop(name) for name in ("splits", "split_by") if name in layout}
    recipe = {
        "read": plan and plan.options.as_json() | plan.selection,
        "steps": [operation.as_json() for operation in operations if not operation.is_implied],
        "write": {"format": job.writer.format.output_name, **job.writer.options(), **splits},
        "layout": layout,
    }
    described: dict[str, Any] = plain(recipe, strict=True)
    return described


def for_sources(recipe: dict[str, Any], sources: Sequence[str]) -> dict[str, Any]:
    """Without the operations and reading options that are for other sources than these."""
    recipe = _with_source_options(recipe, [own for own in _source_options(recipe) if _is_for_any(own, sources)])
    return recipe | {"steps": [operation for operation in recipe["steps"] if _is_for_any(operation, sources)]}


def with_steps_of_absent(new: dict[str, Any], old: dict[str, Any], sources: Sequence[str]) -> dict[str, Any]:
    """The recipe of an append, which must still show how the sources that it does not list were treated."""
    options = {own["only"]: own for own in _source_options(old) if not _is_for_any(own, sources)}
    options |= {own["only"]: own for own in _source_options(new)}
    new = _with_source_options(new, [options[only] for only in sorted(options)])
    absent = [operation for operation in old["steps"] if not _is_for_any(operation, sources)]
    place = next((place for place, operation in enumerate(new["steps"]) if "only" in operation), None)
    if place is None:
        place = next((place for place, operation in enumerate(old["steps"]) if "only" in operation), 0)
    return new | {"steps": [*new["steps"][:place], *absent, *new["steps"][place:]]}


def _source_options(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    return list((recipe["read"] or {}).get(SOURCE_OPTIONS, ()))


def _with_source_options(recipe: dict[str, Any], entries: list[dict[str, Any]]) -> dict[str, Any]:
    if recipe["read"] is None:
        return recipe
    read = {name: value for name, value in recipe["read"].items() if name != SOURCE_OPTIONS}
    return recipe | {"read": read | ({SOURCE_OPTIONS: entries} if entries else {})}


def _difference_of_source_options(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    before, now = (
        {(own["only"], name): own[name] for own in _source_options(recipe) for name in own if name != "only"}
        for recipe in (old, new)
    )
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            return f"`{key[1]}=` for {key[0]} was {_shown(before.get(key))} and is now {_shown(now.get(key))}"
    return None


def _is_for_any(operation: dict[str, Any], sources: Sequence[str]) -> bool:
    return "only" not in operation or any(
        covers(operation["only"], own) or covers(own, operation["only"]) for own in sources
    )


def is_list(step: Mapping[str, Any]) -> bool:
    return step["step"] in (FilterByIds.__name__, LabelEpisodes.__name__)


def without_lists(recipe: dict[str, Any]) -> dict[str, Any]:
    """An append follows those, unless its episodes come through code that is not ours."""
    return recipe | {"steps": [step for step in recipe["steps"] if recipe["read"] is None or not is_list(step)]}


def comparable_step(step: Mapping[str, Any]) -> dict[str, Any]:
    """With only the checksum of each large argument. Its value serves a replay, and may be a path that has moved."""

    def shortened(argument: Any) -> Any:
        return {key: value for key, value in argument.items() if key != "value"} if is_digest(argument) else argument

    return {name: shortened(value) for name, value in step.items()}


def comparable(recipe: dict[str, Any]) -> dict[str, Any]:
    read = recipe["read"] and comparable_step(recipe["read"])
    return recipe | {"read": read, "steps": list(map(comparable_step, recipe["steps"]))}


def difference(old: dict[str, Any], new: dict[str, Any], appending: bool) -> str | None:
    """The first argument or operation that differs, as a clause."""
    old, new = comparable(old), comparable(new)
    if (old["read"] is None) != (new["read"] is None):
        return "one of the two reads its episodes with `ReadEpisodes` alone, and the other does not"
    if cause := _difference_of_source_options(old, new):
        return cause
    old, new = _with_source_options(old, []), _with_source_options(new, [])
    for section in ("read", "write") if appending else ("read", "write", "layout"):
        before, now = old[section] or {}, new[section] or {}
        for name in sorted(before.keys() | now.keys(), key=lambda name: (name != "format", name != "splits", name)):
            may_differ = name == "skip_damaged" and (appending or now[name])
            if before.get(name) != now.get(name) and not may_differ:
                if is_digest(before.get(name)) or is_digest(now.get(name)):
                    return f"`{name}=` has changed"
                return f"`{name}=` was {_shown(before.get(name))} and is now {_shown(now.get(name))}"
    kinds = [list(map(_kind, recipe["steps"])) for recipe in (old, new)]
    for kind in dict.fromkeys([*kinds[0], *kinds[1]]):
        own = [[operation for operation in recipe["steps"] if _kind(operation) == kind] for recipe in (old, new)]
        for extra, change in ((own[0][len(own[1]) :], "left out"), (own[1][len(own[0]) :], "added")):
            if extra:
                return f"{_step_name(extra[0])} has been {change}"
        for before, now in zip(*own):
            for name in before.keys() | now.keys():
                if before.get(name) != now.get(name):
                    changed = (
                        "has changed"
                        if is_digest(now.get(name))
                        else f"was {_shown(before.get(name))} and is now {_shown(now.get(name))}"
                    )
                    return f"{_step_name(now, name)} {changed}"
    # The order in which the sources are listed changes nothing.
    orders = [sorted(own, key=lambda kind: kind[1]) for own in kinds]
    return None if orders[0] == orders[1] else "the operations are in another order"


def _kind(operation: dict[str, Any]) -> tuple[str, str]:
    return operation["step"], operation.get("only", "")


def _step_name(operation: dict[str, Any], argument: str | None = None) -> str:
    switch = next((name for name in ("first_only", "exclude") if operation.get(name)), None)
    name = f"`{'.'.join(filter(None, [operation['step'], switch or argument]))}`"
    return f"{name} for {operation['only']}" if "only" in operation else name


def _shown(value: Any) -> str:
    return "not given" if value is None or value is False else json.dumps(value, ensure_ascii=False)
