"""What `--preset groot` adds to a LeRobot v2.1 dataset. The facts are from the source of NVIDIA's Isaac-GR00T."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beam_envlog._formats.lerobot import _features, _modality
from beam_envlog._formats.lerobot._features import IMAGES, TASK_INDEX, VECTORS, Feature
from beam_envlog._formats.lerobot._layouts import MODALITY
from beam_envlog._formats.lerobot._modality import Entries
from beam_envlog._model import _groups, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._schema import Schema
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Edit

PRESET = "groot"
Stated = Mapping[str, Any]  # This is the content of a modality.json.
_MEASURES = ("mean", "std", "min", "max", "q01", "q99")
# GR00T's own configurations use one of these names or the other.
_TASK_ANNOTATIONS = ("human.task_description", "human.action.task_description")
_PREFIXES = {"video": IMAGES, "annotation": "annotation"}


@dataclass(frozen=True)
class RequireVectors(Edit):
    """It runs on the arranged episodes, so that a dataset which GR00T could not use is refused before the work."""

    is_implied = ignores_pictures = True

    @property
    def description(self) -> str:
        return "check the state and the action for GR00T"

    def edit(self, block: Block) -> Block:
        features = {own.key: own for own in _features.features_of(Schema(block.type, _types.NONE, block.legend))}
        for role, key in VECTORS.items():
            feature, name = features.get(key), key.replace(".", "/")
            if feature is None or feature.leaf.kind != "number" or len(feature.leaf.shape) != 1:
                raise UsageError(
                    f"GR00T needs a vector of two or more numbers called {name}. Say which fields are the {role} with "
                    f"`SetRoles`, or make it with `SetField({name!r}, 'concat(...)')`."
                )
            if feature.leaf.dtype.kind != "f":
                raise UsageError(f"GR00T needs floats in {name}, which holds {feature.dtype}. Use `CastFields`.")
        return block


def statistics(of_lerobot: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """GR00T slices every measure by a group's range, which would fail on LeRobot's count."""
    return {key: {name: measures[name] for name in _MEASURES} for key, measures in of_lerobot.items()}


def with_groups_of(old: Legend, new: Legend) -> Legend:
    """For more episodes of the same robot, which say nothing of groups, and name their dimensions as before."""
    if not set(new.values("robot_type")) <= set(old.values("robot_type")):
        return new
    pairs = ((name, old.note(name), new.note(name)) for name in old.groups)
    return new.with_groups(
        {name: a.groups for name, a, b in pairs if b.groups == () and a.dimensions and a.dimensions == b.dimensions}
    )


def modality(
    schema: Schema, of_sources: Sequence[Stated], is_complete: bool, warnings: list[str], remarks: list[str]
) -> dict[str, Any]:
    """The vectors' entries are made from their groups. Any others are the sources', wherever those agree.

    A file that `is_complete` has all that GR00T needs.
    """
    features = {feature.key: feature for feature in _features.features_of(schema)}
    keys = dict.fromkeys(key for own in of_sources for key in own)
    found = {key: of_sources[0].get(key) for key in keys}
    found = {key: value for key, value in found.items() if all(own.get(key) == value for own in of_sources)}
    for section, prefix in _PREFIXES.items():
        if entries := found.get(section):
            found[section] = {
                n: e for n, e in entries.items() if (e.get("original_key") or f"{prefix}.{n}") in features
            }
    for section in VECTORS:
        entries = _section(section, features, schema.legend, of_sources, is_complete, warnings, remarks)
        found |= {section: entries} if entries or section in keys else {}
    if is_complete:
        _complete(found, list(features.values()), warnings)
    lost = dict.fromkeys(
        f"{section}.{name}"
        for section in (*VECTORS, *_PREFIXES)
        if not _is_given_anew(section, schema.legend)
        for own in of_sources
        for name in own.get(section) or ()
        if name not in (found.get(section) or ())
    )
    if lost:
        warnings.append(
            f"{MODALITY} is carried without {', '.join(lost)}, whose fields are gone or changed, or which do not hold "
            "for every source."
        )
    return found


def _is_given_anew(section: str, legend: Legend) -> bool:
    return section in VECTORS and "is_all" in _modality.stated_of(legend.note(VECTORS[section].replace(".", "/")))


def _section(
    section: str,
    features: Mapping[str, Feature],
    legend: Legend,
    of_sources: Sequence[Stated],
    is_complete: bool,
    warnings: list[str],
    remarks: list[str],
) -> Entries:
    """Other features than the usual one are in it if a source has put them there."""
    vectors = {key: own for key, own in features.items() if own.leaf.kind == "number" and len(own.shape) == 1}
    notes = {key: legend.note(_tree.name_of(own.path)) for key, own in vectors.items()}
    listed = [key for own in of_sources for key, parts in _modality.by_feature(own).items() if section in parts]
    listed += [key for key, note in notes.items() if section in _modality.stated_of(note)["entries"]]
    usual, found = VECTORS[section], Entries()
    others = [] if _is_given_anew(section, legend) else [key for key in listed if key != usual]
    for key in (key for key in dict.fromkeys([*others, usual]) if key in vectors):
        note, width = notes[key], vectors[key].shape[0]
        fills = is_complete and key == usual and (not found or key in listed)
        said, entries = (_modality.entries(note, key, width, section, own) for own in (False, fills))
        found |= dict(zip(_tree.unique_names(entries, found), entries.values()))
        warnings += _about_groups(key, note, said)
        added = [name for name in entries if name not in said]
        if added == [section]:
            warnings.append(
                f"GR00T's modality.json has all of {key} as one group, called {section}. Name its parts with `groups=`."
            )
        elif added:
            remarks.append(
                f"GR00T's modality.json has the dimensions of {key} that are in no group as {', '.join(added)}."
            )
        elif is_complete and entries and (left := _left_out(note, width, entries)):
            remarks.append(f"GR00T will not see the dimensions {left} of {key}, which are in no group.")
    return found


def _left_out(note: Note, width: int, entries: Entries) -> list[int]:
    taken = {place for entry in entries.values() for place in range(entry["start"], entry["end"])}
    return sorted(set(range(width)) - taken - {place for own in note.groups or () for place in own.dimensions})


def _about_groups(key: str, note: Note, entries: Entries) -> Iterator[str]:
    for group in _groups.named(note.groups):
        if group.name not in entries:
            yield (
                f"The dimensions of {group} in {key} are no neighbours, so GR00T's modality.json has them as "
                f"{group.name}_1, {group.name}_2 and so on. Bring them together with `SetField`."
            )
        elif group.is_orientation and not entries[group.name].get("rotation_type"):
            yield (
                f"GR00T would misread the rotation {group} of {key}, so modality.json gives it no rotation_type. "
                "`ConvertRotations('quat_wxyz')` brings it to a form that GR00T knows."
            )


def _complete(found: dict[str, Any], features: Sequence[Feature], warnings: list[str]) -> None:
    cameras = found["video"] = dict(found.get("video") or {})
    named = {entry.get("original_key") or f"{IMAGES}.{name}" for name, entry in cameras.items()}
    for key in (feature.key for feature in features if feature.dtype == VIDEO and feature.key not in named):
        name = key.removeprefix(f"{IMAGES}.")
        cameras[key if name in cameras else name] = {"original_key": key}
    if not cameras:
        warnings.append("GR00T needs a camera, and this dataset has no video.")
    found["annotation"] = found.get("annotation") or {name: {"original_key": TASK_INDEX} for name in _TASK_ANNOTATIONS}
