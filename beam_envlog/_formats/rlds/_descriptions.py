"""Descriptions, label names, the licence and the citation, where TFDS keeps them."""

from collections.abc import Container, Sequence
from typing import Any

from beam_envlog._formats.rlds._features import STEPS, Feature
from beam_envlog._formats.rlds._mapping import Mapping
from beam_envlog._model import _tree
from beam_envlog._model._legend import METADATA, Legend, Note
from beam_envlog._system import _files


def read_legend(folder: str, features: Sequence[Feature], info: dict[str, Any], present: Container[str]) -> Legend:
    notes = {}
    for feature in features:
        labels: tuple[str, ...] = ()
        if feature.classes is not None and feature.labels_file in present:
            lines = _files.read(_files.join(folder, feature.labels_file)).decode(errors="replace").split("\n")
            labels = tuple(filter(None, map(str.strip, lines)))
        path = feature.key[1:] if feature.key[0] == STEPS else (METADATA, *feature.key)
        notes[_tree.name_of(path)] = Note(feature.description, labels)
    licence = (info.get("redistributionInfo") or {}).get("license")
    return Legend.of(notes, description=info.get("description"), license=licence, citation=info.get("citation"))


def annotated(mapping: Mapping, legend: Legend) -> tuple[list[Feature], dict[str, bytes]]:
    """The features with their meaning, and the files that name their labels."""
    notes = {
        item.feature: legend.note(_tree.name_of((*prefix, *item.path)))
        for prefix, items in (((), mapping.steps), ((METADATA,), mapping.metadata))
        for item in items
    }
    features, files = [], {}
    for feature in mapping.features:
        note = notes.get(feature, Note())
        dimensions = f"Dimensions: {', '.join(note.dimensions)}." if note.dimensions else ""
        feature = feature._replace(description=note.description or dimensions)
        fits = all(label and label == label.strip() and "\n" not in label for label in note.labels)
        if note.labels and fits and (feature.dtype, feature.shape) == ("int64", ()):
            feature = feature._replace(classes=len(note.labels))
            files[feature.labels_file] = "".join(f"{label}\n" for label in note.labels).encode()
        features.append(feature)
    return features, files


def dataset_info(legend: Legend) -> dict[str, Any]:
    info: dict[str, Any] = {key: text for key in ("description", "citation") if (text := legend.text(key))}
    return info | ({"redistributionInfo": {"license": legend.text("license")}} if legend.values("license") else {})
