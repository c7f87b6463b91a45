"""GR00T's meta/modality.json, which names ranges of the state and the action, the cameras and the annotations."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats.lerobot._features import Feature, as_details, details_of
from beam_envlog._model._legend import Legend

_USUAL_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}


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
