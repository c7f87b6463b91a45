"""The `diff` command."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis.difference import _comparing, _matching
from beam_envlog._analysis.difference._comparing import Findings
from beam_envlog._analysis.difference._digests import Digests
from beam_envlog._analysis.difference._matching import Side
from beam_envlog._formats import _registry
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._passes import _checking
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog._read._discovery import discover
from beam_envlog._read._planning import make_plan, selected
from beam_envlog._system._flags import is_given
from beam_envlog.errors import UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._console import counted, say
from beam_envlog.pipelines._runners import _computing, _local

_LISTED_IDS, _LISTED_FIELDS, _LISTED_ROWS, _LONGEST_VALUE = 5, 30, 50, 200


def diff(flags: SimpleNamespace) -> bool:
    """Returns whether the two are equal."""
    a, b = _plan(flags.a, flags, flags.reader), _plan(flags.b, flags, None)
    _check_fields(a, b)
    shared = a.episodes.meaning.union(b.episodes.meaning)
    with _computing.computer([a, b], [], flags.workers, flags.beam_options) as computer:

        def side(own: Plan) -> Side:
            # Only the order of dimensions is shared, as labels are compared by their text.
            return Side(computer.planned(own).read_in_order(shared.dimension_names), own.episodes.meaning)

        sides = side(a), side(b)
        found = (_on_beam(computer, sides) if computer.runner else _alone(sides)).as_json()
    if flags.json:
        _console.print_json(found)
    else:
        _show(found)
    return bool(found["equal"])


def _on_beam(computer: _computing.Computer, sides: tuple[Side, Side]) -> Any:
    from beam_envlog.transforms import _difference

    return computer.result(
        _difference.findings(computer.pipeline, sides), sum(own.plan.episodes.count for own in sides)
    )


def _alone(sides: tuple[Side, Side]) -> Findings:
    with _local.working_alone(sum(own.plan.episodes.count for own in sides)) as (advance, _):
        digests = Digests(), Digests()
        for own, (plan, _meaning) in zip(digests, sides):
            for block in Pass(plan.episodes, plan.options, (), Tally()).blocks(functools.partial(advance, "read")):
                own.add(block)
        known, work = _matching.match(sides, *digests)
        findings = Findings(known)
        for pairs in work:
            advance("to compare", len(pairs.ids))
            findings.merge(_comparing.compare(pairs, sides[0].plan.options, functools.partial(advance, "compared")))
    return findings


def _plan(source: str, flags: SimpleNamespace, reader: str | None) -> Plan:
    """The flags that say how to read a format are for whichever side has that format."""
    given = {key: value for key in _registry.reading_options() if is_given(value := getattr(flags, key))}
    formats = {format_.name for format_ in discover(source).by_format()} if given and not reader else set()
    options = {key: value for key, value in given.items() if _registry.reading_options()[key][1].name in formats}
    plan = make_plan(source, reader=reader, options=options)
    if flags.final_step != "auto" and any(own.final_step_is_guessed for own in plan.sources):
        plan = make_plan(source, flags.final_step, options=options)
    plan.warn()
    return selected(plan, ReadOptions(flags.fields))


def _check_fields(a: Plan, b: Plan) -> None:
    """A name that only one side has is a difference, and one that neither has is a mistake."""
    for name in a.options.fields or ():
        options = dataclasses.replace(a.options, fields=(name,))
        try:
            _checking.with_fields_checked(dataclasses.replace(a, options=options))
        except UsageError:
            _checking.with_fields_checked(dataclasses.replace(b, options=options))


def _listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _shown(value: Any) -> str:
    text = "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _show(found: dict[str, Any]) -> None:
    counts = found["episodes"]
    if renamed := found["renamed"]:
        say(f"Ids start with {renamed['a']} in A and with {renamed['b']} in B, and are matched by the rest.")
    if found["equal"]:
        say(f"No difference in {counted(counts['matched'], 'episode')}.")
        return
    say(f"A has {counted(counts['a'], 'episode')} and B has {counts['b']:,}. By id, {counts['matched']:,} are in both.")
    if counts["a"] and counts["b"] and not counts["matched"]:
        say("No values were compared. Ids come from the names of files, and a conversion keeps them.")
    for title, key in (("Removed", "removed"), ("Added", "added"), ("Changed", "changed")):
        if ids := list(found[key]):
            say(f"{title}: {counted(len(ids), 'episode')} ({_listed(ids, _LISTED_IDS)})")
    for side in "AB":
        if names := found["schema"][f"only_in_{side.lower()}"]:
            say(f"Only {side} has: {_listed(names, _LISTED_FIELDS)}")
    described = {f"type of {name}": own for name, own in found["schema"]["types"].items()} | found["meaning"]
    _show_values([*described.items(), *found["attributes"].items()])
    of_episodes = ((id_, key, both) for id_, own in found["episode_meaning"].items() for key, both in own.items())
    _show_values([(f"{key} in {_listed(ids, 1)}", both) for key, both, ids in _grouped(of_episodes)])
    _show_tasks(found["tasks"])
    if found["fields"]:
        say()
        headings = ["field", "episodes", "rows", "max difference", "mean", "first in"]
        _console.table(headings, (_row(name, gap) for name, gap in found["fields"].items()), right=range(1, 5))


def _grouped(changes: Iterable[tuple[str, str, dict[str, Any]]]) -> list[tuple[str, dict[str, Any], list[str]]]:
    """From an id, what differs and both values, gives the last two with the ids of all that differ in just that way."""
    groups: dict[str, tuple[str, dict[str, Any], list[str]]] = {}
    for id_, key, both in changes:
        groups.setdefault(json.dumps([key, both]), (key, both, []))[2].append(id_)
    return list(groups.values())


def _show_values(entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    if entries:
        say()
        _console.table(
            ["", "A", "B"], ([name, _shown(own["a"]), _shown(own["b"])] for name, own in entries[:_LISTED_ROWS])
        )
    if len(entries) > _LISTED_ROWS:
        say(f"--json has {len(entries) - _LISTED_ROWS:,} more.")


def _show_tasks(tasks: dict[str, dict[str, Any]]) -> None:
    """Each text is whole and in quotes, as two may differ only in a space at the end."""
    groups = _grouped((id_, "task", both) for id_, both in tasks.items())
    for _, both, ids in groups[:_LISTED_ROWS]:
        say()
        say(f"Another task in {counted(len(ids), 'episode')} ({_listed(ids, _LISTED_IDS)})")
        for side, text in both.items():
            say(f"  {side.upper()}: {'none' if text is None else json.dumps(text, ensure_ascii=False)}")
    if len(groups) > _LISTED_ROWS:
        say(f"--json has {len(groups) - _LISTED_ROWS:,} more.")


def _row(name: str, gap: dict[str, Any]) -> list[str]:
    first = gap["first"]
    amounts = ["" if gap[key] is None else f"{gap[key]:.4g}" for key in ("max", "mean")]
    place = first["id"] if first["step"] is None else f"{first['id']}, step {first['step']}"
    return [name, f"{gap['episodes']:,}", "" if gap["rows"] is None else f"{gap['rows']:,}", *amounts, place]
