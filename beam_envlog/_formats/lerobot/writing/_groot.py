"""What `--preset groot` adds to a LeRobot v2.1 dataset. The facts are from the source of NVIDIA's Isaac-GR00T."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats.lerobot import _features
from beam_envlog._formats.lerobot._features import TASK_INDEX, Feature, as_details, details_of
from beam_envlog._model import _types
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system._flags import dimension_range
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Edit

PRESET = "groot"
VECTORS = {"state": "observation.state", "action": "action"}  # Each modality has the key of its feature.
Groups = tuple[tuple[str, str], ...]  # Each is a name, perhaps after "state." or "action.", and a range such as 0:6.
_MEASURES = ("mean", "std", "min", "max", "q01", "q99")
# GR00T's own configurations use one of these names or the other.
_TASK_ANNOTATIONS = ("human.task_description", "human.action.task_description")
_USUAL_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}


def checked_groups(groups: Any) -> Groups:
    """From a mapping of names to texts such as "0:6", or to `(start, end)`."""

    def text(name: str, dimensions: Any) -> str:
        try:
            own = dimension_range(dimensions if isinstance(dimensions, str) else "{}:{}".format(*dimensions))
        except (ValueError, TypeError, IndexError):
            raise UsageError(f"In `groups=`, {name} is a range such as 0:6, not {dimensions!r}.") from None
        return f"{own.start}:{own.stop}"

    return tuple((name, text(name, dimensions)) for name, dimensions in dict(groups).items())


def _ranges(groups: Groups, modality: str) -> dict[str, range]:
    found = {}
    for name, text in groups:
        prefix, _, rest = name.partition(".")
        if prefix == modality or not (rest and prefix in VECTORS):
            found[rest if rest and prefix == modality else name] = dimension_range(text)
    return found


@dataclass(frozen=True)
class RequireVectors(Edit):
    """It runs on the arranged episodes, so that a dataset which GR00T could not use is refused before the work."""

    is_implied = ignores_pictures = True
    groups: Groups

    @property
    def description(self) -> str:
        return "check the state and the action for GR00T"

    def edit(self, block: Block) -> Block:
        features = {own.key: own for own in _features.features_of(Schema(block.type, _types.NONE, block.legend))}
        for modality, key in VECTORS.items():
            feature, name = features.get(key), key.replace(".", "/")
            if feature is None or feature.leaf.kind != "number" or len(feature.leaf.shape) != 1:
                raise UsageError(
                    f"GR00T needs a vector of two or more numbers called {name}. Make it with "
                    f"`SetField({name!r}, 'concat(...)')`."
                )
            if feature.leaf.dtype.kind != "f":
                raise UsageError(f"GR00T needs floats in {name}, which holds {feature.dtype}. Use `CastFields`.")
            for group, dimensions in _ranges(self.groups, modality).items():
                if dimensions.stop > feature.shape[0]:
                    raise UsageError(
                        f"In `groups=`, {group} ends at {dimensions.stop}, and {name} has {feature.shape[0]} "
                        f"dimensions. Where the two differ, give each its own, as state.{group} and action.{group}."
                    )
        return block


def statistics(of_lerobot: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """GR00T slices every measure by a group's range, which would fail on LeRobot's count."""
    return {key: {name: measures[name] for name in _MEASURES} for key, measures in of_lerobot.items()}


def modality(
    features: Sequence[Feature], groups: Groups, of_sources: Sequence[bytes], warnings: list[str]
) -> dict[str, Any]:
    """`of_sources` has what still holds of the sources' own files. It is taken wherever they agree."""
    stated = [json.loads(content) for content in of_sources]
    found: dict[str, Any] = {}
    for key in dict.fromkeys(key for own in stated for key in own):
        if all(own.get(key) == stated[0].get(key) for own in stated):
            found[key] = stated[0][key]
    widths = {feature.key: feature.shape[0] for feature in features}
    for name, key in VECTORS.items():
        if given := _ranges(groups, name):
            found[name] = {group: {"start": own.start, "end": own.stop} for group, own in given.items()}
        elif not found.get(name) and key in widths:
            found[name] = {name: {"start": 0, "end": widths[key]}}
            warnings.append(
                f"GR00T's modality.json has all of {key} as one group, called {name}. Name its parts with `groups=`."
            )
    cameras = found["video"] = dict(found.get("video") or {})
    named = {entry.get("original_key", f"observation.images.{name}") for name, entry in cameras.items()}
    for key in (feature.key for feature in features if feature.dtype == VIDEO and feature.key not in named):
        name = key.removeprefix("observation.images.")
        cameras[key if name in cameras else name] = {"original_key": key}
    if not cameras:
        warnings.append("GR00T needs a camera, and this dataset has no video.")
    found["annotation"] = found.get("annotation") or {name: {"original_key": TASK_INDEX} for name in _TASK_ANNOTATIONS}
    return found


def still_true(content: bytes, features: Sequence[Feature]) -> tuple[bytes | None, list[str]]:
    """The file without the entries whose feature is gone or has changed, and the names of those entries."""
    by_key = {feature.key: feature for feature in features}
    try:
        stated = json.loads(content)
        groups = {group: stated[group] for group in _USUAL_KEYS if group in stated}
        false = [(g, name) for g in groups for name, entry in groups[g].items() if not _holds(g, name, entry, by_key)]
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None, []
    for group, name in false:
        del stated[group][name]
    return json_bytes(stated) if false else content, [f"{group}.{name}" for group, name in false]


def _holds(group: str, name: str, entry: Mapping[str, Any], features: Mapping[str, Feature]) -> bool:
    feature = features.get(entry.get("original_key") or _USUAL_KEYS[group].format(name))
    if feature is None or group in ("video", "annotation"):
        return feature is not None
    return bool(feature.details.get("is_in_modality")) and entry.get("end", 0) <= feature.shape[0]


def with_vectors_marked(legend: Legend) -> Legend:
    """For a dataset of ours that has the file, which holds for its state and its action as they are stored."""
    notes = {name: legend.note(name) for name in ("observation/state", "action")}
    details = {name: as_details(details_of(note) | {"is_in_modality": True}) for name, note in notes.items()}
    return legend.with_notes({name: note._replace(details=details[name]) for name, note in notes.items()})
