"""Writes what describes a whole dataset: meta/info.json, and the card that Hugging Face shows."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._formats._writer import Part
from beam_envlog._formats.lerobot import _features
from beam_envlog._formats.lerobot._features import TASK_INDEX, Feature
from beam_envlog._formats.lerobot._layouts import CHUNK_FILES, LAYOUTS
from beam_envlog._formats.lerobot.writing import _parts
from beam_envlog._model import _tree
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._video import _encoding

Codecs = Mapping[str, Sequence[Sequence[str]]]  # Each camera has its codecs, each with a pixel format.


def describe(schema: Schema, parts: Sequence[Part], codecs: Codecs, version: str, rate: float) -> dict[str, Any]:
    layout, episodes = LAYOUTS[version], sum(part.episodes for part in parts)
    fps = int(rate) if rate.is_integer() else rate
    starts = {part.place.split: part.place.first_episode for part in reversed(parts)}
    stops = {part.place.split: part.place.first_episode + part.episodes for part in parts}
    if version == "3.0":
        sizes = {"data_files_size_in_mb": 100, "video_files_size_in_mb": _parts.VIDEO_FILE_BYTES >> 20}
    else:
        sizes = {"total_videos": episodes * len(codecs), "total_chunks": math.ceil(episodes / CHUNK_FILES)}
    return {
        "codebase_version": f"v{version}",
        "robot_type": ", ".join(schema.legend.values("robot_type")) or None,
        "fps": fps,
        "total_episodes": episodes,
        "total_frames": sum(part.steps for part in parts),
        "total_tasks": len(schema.legend.note(TASK_INDEX).labels),
        "chunks_size": CHUNK_FILES,
        **sizes,
        "splits": {name: f"{starts[name]}:{stop}" for name, stop in stops.items()},
        "data_path": layout.data,
        "video_path": layout.video if codecs else None,
        "features": {f.key: _feature(f, schema, version, fps, codecs) for f in _features.features_of(schema)},
    }


def _feature(feature: Feature, schema: Schema, version: str, fps: float, codecs: Codecs) -> dict[str, Any]:
    others, info = dict(feature.details.get("others", {})), dict(feature.details.get("info", {}))
    depth = "is_depth_map" if version == "3.0" else "video.is_depth_map"
    if feature.key in codecs:
        sizes = dict(zip(("height", "width", "channels"), feature.shape))
        video = sizes | _encoder(feature, *codecs[feature.key][0]) | {"fps": fps}
        info |= {f"video.{name}": value for name, value in video.items()} | {depth: False, "has_audio": False}
    elif feature.is_depth:
        info[depth] = True
    described = {"dtype": feature.dtype, "shape": list(feature.shape), "names": _names(feature, schema)}
    return described | others | ({"fps": fps} if "fps" in others else {}) | ({"info": info} if info else {})


def _names(feature: Feature, schema: Schema) -> Any:
    """In the source's own form, such as groups or the axes of a matrix, for as long as that fits."""
    if feature.leaf.kind == "image":
        return ["height", "width", "channels"]
    names = list(schema.legend.note(_tree.name_of(feature.path)).dimensions or ())
    shape, read_names, as_stated = feature.details.get("names", (None, None, None))
    if (shape, read_names) == (list(feature.shape), names):
        return as_stated
    return names if (len(names),) == feature.shape else None


def _encoder(feature: Feature, codec: str, pixel_format: str) -> dict[str, Any]:
    """LeRobot's tools encode by these entries when they edit a video, and raise for what they cannot encode."""
    if codec != "mjpeg" and pixel_format != "gbrp":
        return {"codec": codec, "pix_fmt": pixel_format}
    if codec == "mjpeg" and _encoding.codec_for("av1", feature.shape) == "av1":
        return {}
    return {"codec": "h264", "pix_fmt": "yuv444p", "crf": 0}


def carried_keys(logs: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """The sources' own keys of info.json on which all agree, and the names of the others."""
    stated = [log["metadata"] if isinstance(log["metadata"], dict) else {} for log in logs]
    stated = [own if "codebase_version" in own else {} for own in stated]
    every = {key: value for own in stated for key, value in own.items() if key != "codebase_version"}
    agreed = {key: value for key, value in every.items() if all(key in own and own[key] == value for own in stated)}
    return agreed, sorted(every.keys() - agreed.keys())


def render(legend: Legend, info: dict[str, Any]) -> str:
    licence = legend.text("license")
    is_known = re.fullmatch(
        r"mit|(apache|bsd|cc0|cc|gpl|lgpl|mpl|odc)(-[a-z0-9.]+)+", name := licence.lower().replace(" ", "-")
    )
    header = {"license": name if is_known else "other"} if licence else {}
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        'task_categories: ["robotics"]',
        'tags: ["LeRobot"]',
        'configs: [{"config_name": "default", "data_files": "data/*/*.parquet"}]',
        "---",
        "",
        f"A LeRobot {info['codebase_version']} dataset of {info['total_episodes']:,} episodes and "
        f"{info['total_frames']:,} frames, at {info['fps']:g} frames a second. "
        f"[meta/info.json](meta/info.json) lists its features.",
    ]
    for key in ("description", "license", "citation"):
        if text := legend.text(key):
            # The fence is longer than any in the text, so that it stays text.
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            lines += ["", f"## {key.capitalize()}", "", fence, text, fence]
    return "\n".join(lines) + "\n"
