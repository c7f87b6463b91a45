"""The fields of a LeRobot dataset and what they mean, from its description and from a look at its first rows."""

import base64
import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_envlog._formats.lerobot import _features, _layouts, _modality, _texts
from beam_envlog._formats.lerobot._depth import Quantisation
from beam_envlog._formats.lerobot._features import ENDS, IMAGES, INDICES, TASK
from beam_envlog._formats.lerobot._optional import TOLERANCE
from beam_envlog._formats.lerobot.reading import _meta, _rows
from beam_envlog._formats.lerobot.reading._findings import Findings
from beam_envlog._formats.lerobot.reading._placing_rows import Placed
from beam_envlog._model import _images, _tree, _types
from beam_envlog._model._legend import CLOCK, TIMESTAMP, Legend, Note
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError, _MalformedError

_CARD_BYTES = 1 << 16
_SAMPLED_ROWS, _SAMPLED_EPISODES = 32, 4
_RATE_TOLERANCE = 0.02
_MADE_ANEW = re.compile(r"(video|audio)\..*|has_audio|is_depth_map")


class StoredField(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int | None, ...] | None = None  # A picture that we wrote may have been grey.
    depth: Quantisation | None = None


class Sample(NamedTuple):
    """The first rows of an episode."""

    episode: Placed
    schema: Any
    rows: Any


def take_sample(folder: str, episodes: Sequence[Placed]) -> Sample | None:
    """Reading reports any damage."""
    starting = (own for own in episodes if own.rows.length and not own.damage and own.rows.first_row < _SAMPLED_ROWS)
    for _, episode in zip(range(_SAMPLED_EPISODES), starting):
        with (
            contextlib.suppress(DamageError, StopIteration),
            _meta.about(file := _files.join(folder, episode.rows.data)),
        ):
            count = min(episode.rows.length, _SAMPLED_ROWS)
            return Sample(episode, *_rows.first_rows(file, episode.rows.first_row, count))
    return None


def rate(info: Mapping[str, Any], sample: Sample | None, findings: Findings) -> float:
    """The stated rate holds, unless both the videos and evenly spaced times contradict it."""
    stated, measured = _meta.number_in(info.get("fps")), None
    if sample and TIMESTAMP in sample.rows.schema.names and sample.rows.num_rows > 1:
        with contextlib.suppress(TypeError, ValueError):
            gaps = np.diff(np.ravel(_rows.values(sample.rows[TIMESTAMP])).astype(float))
            measured = float(f"{1 / gaps.mean():.5g}") if gaps.min() > 0 and np.ptp(gaps) <= 2 * TOLERANCE else None
    if stated and sample:
        spans = [
            own.end - own.start for own in sample.episode.claim.videos.values() if own.end and own.start is not None
        ]
        of_videos: list[Any] = [sample.episode.rows.length / span for span in spans if span > 0]
        of_videos += [_described(info["features"][key]).get("video.fps") for key in _meta.cameras(info)]
        if any(_meta.number_in(own) and math.isclose(own, stated, rel_tol=_RATE_TOLERANCE) for own in of_videos):
            return stated
    if stated and (not measured or not _meta.cameras(info) or math.isclose(stated, measured, rel_tol=_RATE_TOLERANCE)):
        return stated
    if not measured:
        raise _MalformedError(f"its fps is {info.get('fps')}, and its timestamps show no rate")
    findings.add(
        _layouts.INFO,
        f"its fps is {info.get('fps')}, and its timestamps run at {measured:g}, which is taken. `SetFps` overrules "
        "that.",
    )
    return measured


def _described(feature: Mapping[str, Any]) -> dict[str, Any]:
    return dict(feature.get("info") or feature.get("video_info") or {})


def _is_depth(feature: Mapping[str, Any]) -> bool:
    return any(_described(feature).get(name) for name in ("is_depth_map", "video.is_depth_map"))


def features(info: Mapping[str, Any], sample: Sample | None, findings: Findings) -> dict[str, dict[str, Any]]:
    """Those that info.json declares, corrected by the columns that the rows have."""
    declared = {key: dict(feature) for key, feature in info["features"].items()}
    if sample is None:
        return declared
    for field in sample.schema:
        if field.name in INDICES or field.name.startswith("__index_level_"):
            continue
        if field.name not in declared:
            findings.add(_layouts.INFO, f"it does not declare the column {field.name}, which is read all the same.")
            declared[field.name] = {"dtype": "image" if _rows.is_picture(field.type) else ""}
        elif field.name in sample.rows.schema.names and declared[field.name]["dtype"] != "language":
            values, stated = _rows.values(sample.rows[field.name]), declared[field.name].get("shape")
            if isinstance(values, np.ndarray) and values.dtype != object:
                shape = list(values.shape[1:]) or [1]
                if not isinstance(stated, list) or (stated or [1]) != shape:
                    findings.add(_layouts.INFO, f"it gives {field.name} the shape {stated}, and it has {shape}.")
                declared[field.name]["shape"] = shape
    return declared


def fields(declared: Mapping[str, Mapping[str, Any]], written: Schema | None) -> dict[str, StoredField]:
    """By LeRobot's keys. `written` is the schema in our manifest."""
    leaves, found = dict(_types.leaf_types(written.steps)) if written else {}, {}
    for key, path in _features.paths_of(key for key in declared if key not in INDICES).items():
        feature = declared[key]
        path = (f"source_{TASK}", *path[1:]) if path[0] == TASK else path
        depth = Quantisation.of(_described(feature)) if feature["dtype"] == VIDEO and _is_depth(feature) else None
        found[key] = StoredField(path, feature["dtype"], leaves[path].shape if path in leaves else None, depth)
    return found


def _dimension_names(feature: Mapping[str, Any]) -> tuple[str, ...]:
    names: Any = feature.get("names") or []
    if isinstance(names, dict) and all(type(position) is int for position in names.values()):
        names = sorted(names, key=names.__getitem__)
    elif isinstance(names, dict):  # Names may be listed by group.
        names = [name for key, own in names.items() for name in (own if isinstance(own, list) else [key])]
    elif len(names) == 1 and isinstance(names[0], list):
        names = names[0]
    fits = isinstance(names, list) and [len(names)] == feature.get("shape") and all(type(name) is str for name in names)
    return tuple(names) if fits else ()


def _without_extensions(type_: Any) -> Any:
    if pa.types.is_struct(type_):
        return pa.struct([field.with_type(_without_extensions(field.type)) for field in type_])
    if pa.types.is_list(type_) or pa.types.is_large_list(type_):
        return pa.list_(_without_extensions(type_.value_type))
    return getattr(type_, "storage_type", type_)


def _note(key: str, feature: Mapping[str, Any], sample: Sample | None) -> Note:
    """Its details are what a copy needs in order to describe the feature as this dataset does."""
    is_picture, shape = feature["dtype"] in (VIDEO, "image"), feature.get("shape")
    dimensions = () if is_picture else _dimension_names(feature)
    others = {
        name: value for name, value in feature.items() if name not in ("dtype", "shape", "names", "info", "video_info")
    }
    info = {
        name: value for name, value in _described(feature).items() if not (is_picture and _MADE_ANEW.fullmatch(name))
    }
    details: dict[str, Any] = {"others": others, "info": info}
    if not is_picture and feature.get("names") and feature["names"] != list(dimensions):
        details["names"] = [shape, list(dimensions), feature["names"]]
    if _is_depth(feature):
        details["depth"] = "float32" if feature["dtype"] != VIDEO and info.get("depth_unit") == "m" else "uint16"
        details["info"] = info | ({"depth_unit": "mm"} if feature["dtype"] == VIDEO else {})
    if feature["dtype"] == "language" and sample and key in sample.schema.names:
        type_ = _without_extensions(sample.schema.field(key).type)
        details["language"] = base64.b64encode(pa.schema([(key, type_)]).serialize()).decode()
    details["is_array"] = (
        not is_picture and isinstance(shape, list) and _images.can_encode(tuple(shape), np.dtype("u1"))
    )
    return Note(
        dimensions=dimensions, details=_features.as_details({k: value for k, value in details.items() if value})
    )


def legend(
    folder: str,
    info: Mapping[str, Any],
    declared: Mapping[str, Mapping[str, Any]],
    own_fields: Mapping[str, StoredField],
    sample: Sample | None,
    files: Mapping[str, FileInfo],
) -> Legend:
    """Of someone else's dataset, and without its rate."""
    notes = {}
    for key, field in own_fields.items():
        note = _note(key, declared[key], sample)
        subject = _texts.subject_of(key) if "int" in field.dtype or not field.dtype else None
        if subject and (table := _texts.table_file(subject, _meta.is_v3(info), files)) in files:
            with contextlib.suppress(DamageError):  # A table of another form is a file that we do not know.
                note = note._replace(labels=_texts.as_labels(_meta.read_texts(_files.join(folder, table), subject)))
        notes[_tree.name_of(field.path)] = note
    size = min(files[_layouts.CARD].size, _CARD_BYTES) if _layouts.CARD in files else 0
    card = _files.read(_files.join(folder, _layouts.CARD), 0, size).decode("utf-8-sig", "replace") if size else ""
    licence = re.search(r"""\A---\s(?:(?!---).*\n)*?license: *["']?([\w.-]+)""", card)
    citation = re.search(r"```bibtex\s+(@.*?)\s*```", card, re.DOTALL)
    robot = info.get("robot_type")
    return Legend.of(
        notes, robot_type=robot and str(robot), license=licence and licence[1], citation=citation and citation[1]
    )


def with_clock(known: Legend, own_fields: Mapping[str, StoredField], fps: float) -> Legend:
    events = tuple(_tree.name_of(own_fields[key].path) for key in ENDS if key in own_fields)
    return known.with_notes({TIMESTAMP: CLOCK}).with_value("fps", fps).replace(event_fields=events)


def modality(folder: str, files: Mapping[str, FileInfo]) -> dict[str, Any]:
    """GR00T's file, if there is one that can be understood."""
    content = _files.read(_files.join(folder, _layouts.MODALITY)) if _layouts.MODALITY in files else b"{}"
    return _modality.parsed(content) or {}


def unused_cameras(
    info: Mapping[str, Any], of_groot: Mapping[str, Any], files: Mapping[str, FileInfo], findings: Findings
) -> list[str]:
    """Those that have no file, and that GR00T's modality.json does not use. Any other without files is damage."""
    if of_groot.get("video") is None:
        return []
    absent = [key for key in _meta.cameras(info) if not any(f"/{key}/" in path for path in files)]
    used = {own.get("original_key") or f"{IMAGES}.{name}" for name, own in (of_groot["video"] or {}).items()}
    unused = [key for key in absent if key not in used]
    for key in unused:
        findings.add(_layouts.INFO, f"it declares the camera {key}, which has no videos and is left out.")
    return unused
