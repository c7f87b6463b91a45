"""GR00T's meta/modality.json, which names ranges of the state and the action, the cameras and the annotations."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats.lerobot._features import Feature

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
