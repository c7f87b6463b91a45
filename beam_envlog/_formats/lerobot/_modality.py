"""Turns the state and action entries of GR00T's modality.json into groups of dimensions, and back.

An entry can say more than a group, and entries may overlap. So a note's details keep them as they were stated, and they
are written again for as long as the groups are the same. The facts are from the source of NVIDIA's Isaac-GR00T.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_envlog._formats.lerobot._features import VECTORS, details_of, with_details
from beam_envlog._model import _groups, _tree
from beam_envlog._model._groups import ABSOLUTE, DELTA, FORMS, KINDS, VELOCITY, DimensionGroup, Groups
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._roles import ACTION

Entries = dict[str, dict[str, Any]]  # These go by their names.
Sections = dict[str, Entries]  # The keys are "state" and "action".
# GR00T decodes with PyTorch3D, whose quaternions start with w. Its rotation_6d is two rows, where ours is two columns.
_FORMS = {
    "quaternion": "quat_wxyz",
    "axis_angle": "rotvec",
    "matrix": "matrix",
    "euler_angles_rpy": "euler_xyz",
    "euler_angles_ypr": "euler_xyz",
}
_BACKWARDS = "euler_angles_ypr"


def parsed(content: bytes) -> dict[str, Any] | None:
    """None for a file that is not of this kind."""
    try:
        stated = json.loads(content)
        sections = [stated.get(name) or {} for name in (*VECTORS, "video", "annotation")]
        keys = [entry.get("original_key") or "" for section in sections for entry in section.values()]
    except (ValueError, AttributeError, RecursionError):
        return None
    return stated if all(isinstance(key, str) for key in keys) else None


def by_feature(stated: Mapping[str, Any]) -> dict[str, Sections]:
    found: dict[str, Sections] = {}
    for section, usual in VECTORS.items():
        for name, entry in (stated.get(section) or {}).items():
            found.setdefault(entry.get("original_key") or usual, {}).setdefault(section, {})[name] = entry
    return found


def with_file(legend: Legend, stated: Mapping[str, Any], vectors: Mapping[str, tuple[str, int]]) -> Legend:
    """`vectors` has the name and the width of each by its key. A manifest knows more than a file made from it."""
    for key, sections in by_feature(stated).items():
        if key not in vectors:
            continue
        name, width = vectors[key]
        note = legend.note(name)
        ours = ({own: entries(note, key, width, own, fills) for own in sections} for fills in (False, True))
        if sections in ours:
            continue
        sound = {s: {n: e for n, e in own.items() if _dimensions(e, width)} for s, own in sections.items()}
        groups = [_group(n, e, section, note, width) for section, own in sound.items() for n, e in own.items()]
        legend = legend.with_notes({name: with_entries(note, sound, groups)})
        changes = [entry for entry in sound.get(ACTION, {}).values() if entry.get("absolute") is False]
        if changes and not _tree.is_within(name, (*legend.action_fields, "observation")):
            legend = legend.replace(action_fields=(*legend.action_fields, name))
        if not all(map(_can_be_folded, changes)):
            legend = legend.replace(difference_fields=(*legend.difference_fields, name))
    return legend


def with_entries(note: Note, sections: Sections, groups: Iterable[DimensionGroup], **more: Any) -> Note:
    """Of groups that overlap, the narrower say more."""
    kept: dict[str, DimensionGroup] = {}
    taken: set[int] = set()
    for group in sorted(groups, key=lambda own: len(own.dimensions)):
        if group.name and group.name not in kept and taken.isdisjoint(group.dimensions):
            kept[group.name] = group
            taken.update(group.dimensions)
    ordered = _groups.in_order(kept.values())
    listed = {section: list(own.items()) for section, own in sections.items()}  # A list keeps its order.
    return with_details(note._replace(groups=ordered), modality={"entries": listed, "groups": _texts(ordered), **more})


def stated_of(note: Note) -> dict[str, Any]:
    return dict(details_of(note).get("modality") or {"entries": {}, "groups": []})


def _texts(groups: Groups | None) -> list[str]:
    return list(map(str, _groups.named(groups)))


def _dimensions(entry: Mapping[str, Any], width: int) -> tuple[int, ...]:
    start, end = entry.get("start"), entry.get("end")
    return tuple(range(start, end)) if type(start) is int and type(end) is int and 0 <= start < end <= width else ()


def _can_be_folded(entry: Mapping[str, Any]) -> bool:
    """Whether the changes of several rows can be made one. Those of an unknown form of rotation cannot."""
    type_ = str(entry.get("rotation_type") or "")
    return not type_ or type_.startswith(("euler", "axis")) or bool(_form(entry))


def _form(entry: Mapping[str, Any]) -> str | None:
    form = _FORMS.get(str(entry.get("rotation_type")))
    return form if form and len(FORMS[form]) == entry["end"] - entry["start"] else None


def _group(name: str, entry: Mapping[str, Any], section: str, note: Note, width: int) -> DimensionGroup:
    dimensions, form = _dimensions(entry, width), _form(entry)
    # Many files leave `absolute` out for deltas too, so GR00T's default says nothing.
    kind = ABSOLUTE if entry.get("absolute") is True else None
    if entry.get("absolute") is False:
        kind = DELTA if section == ACTION and _can_be_folded(entry) else None
        kind = entry["kind"] if entry.get("kind") in KINDS else kind
    names = (note.dimensions or ())[dimensions[0] : dimensions[-1] + 1]
    if form == "quat_wxyz" and tuple(own[-1:].lower() for own in names) == FORMS["quat_xyzw"]:
        form = "quat_xyzw"
    is_backwards = form and entry["rotation_type"] == _BACKWARDS
    return DimensionGroup(name, dimensions[::-1] if is_backwards else dimensions, kind, form)


def entries(note: Note, key: str, width: int, section: str, fills: bool) -> Entries:
    """For one feature. If it `fills`, dimensions in no group get entries too, as GR00T sees no others."""
    stated, groups = stated_of(note), _groups.named(note.groups)
    known: Entries = dict(stated["entries"].get(section, ()))
    is_whole = bool(known) and stated["groups"] == _texts(groups) and all(e["end"] <= width for e in known.values())
    pairs = list(known.items()) if is_whole else []
    for group in () if is_whole else groups:
        is_same = str(group) in stated["groups"] and group.name in known
        pairs += [(group.name, known[group.name])] if is_same else of_group(group, section)
    if fills and not is_whole:
        pairs += _of_the_rest(note, width, section)
    names = _tree.unique_names(name for name, _ in pairs)
    found = {
        name: entry | ({"original_key": key} if key != VECTORS[section] or entry.get("original_key") else {})
        for name, (_, entry) in zip(names, pairs)
    }
    return found if is_whole else dict(sorted(found.items(), key=lambda item: item[1]["start"]))


def of_group(group: DimensionGroup, section: str) -> list[tuple[str, dict[str, Any]]]:
    """An entry is one range, so a scattered group has several. None of them has its name, as none is all of it."""
    said: dict[str, Any] = {"absolute": group.kind == ABSOLUTE} if group.kind else {}
    if group.kind == VELOCITY or (group.kind == DELTA and section != ACTION):
        said["kind"] = group.kind  # GR00T passes over keys that it does not know.
    if group.rotation == "euler_xyz" and group._replace(dimensions=group.dimensions[::-1]).is_a_run:
        said["rotation_type"] = _BACKWARDS
    elif group.is_a_run and group.rotation in _FORMS.values():
        said["rotation_type"] = next(type_ for type_, form in _FORMS.items() if form == group.rotation)
    runs = _runs(sorted(group.dimensions))
    return [
        (f"{group.name}_{number}" if len(runs) > 1 else group.name, {"start": run[0], "end": run[-1] + 1} | said)
        for number, run in enumerate(runs, 1)
    ]


def _runs(places: Sequence[int]) -> list[list[int]]:
    neighbours = itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    return [[place for _, place in run] for _, run in neighbours]


def joined_fields(note: Note, width: int) -> dict[str, range]:
    """Where each field lies in a vector that the writer has made of it."""
    widths = dict(details_of(note).get("joined", ()))
    ends = list(itertools.accumulate(widths.values(), initial=0))
    return {name: range(*pair) for name, pair in zip(widths, itertools.pairwise(ends))} if ends[-1] == width else {}


def _of_the_rest(note: Note, width: int, section: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Padding needs none. In a vector that was joined from several fields, they give the names."""
    taken = {place for group in note.groups or () for place in group.dimensions}
    fields = joined_fields(note, width)
    for field, places in (fields if len(fields) > 1 else {section: range(width)}).items():
        name = field.removeprefix("observation/").removeprefix("action/").replace("/", "_")
        for run in _runs([place for place in places if place not in taken]):
            start, end = run[0], run[-1] + 1
            yield name if len(run) == len(places) else f"{name}_{start}_{end}", {"start": start, "end": end}
