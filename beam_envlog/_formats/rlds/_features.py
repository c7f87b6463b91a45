"""features.json, to and from a flat list of features."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._system._limits import MAX_FIELDS, MAX_NESTING, MAX_TENSOR_BYTES
from beam_envlog.errors import _MalformedError

STEPS = "steps"
Key = tuple[str, ...]
_MODULE = "tensorflow_datasets.core.features."
_STRINGS = ("string", "object", "str", "bytes")


class Feature(NamedTuple):
    key: Key
    kind: str  # It is "tensor", "text", "image", or "unknown" with the reason as its encoding.
    dtype: str  # Text and bytes have "string".
    shape: tuple[int | None, ...] = ()
    encoding: str = "none"  # It may also be "bytes" or "zlib", or for an image "png", "jpeg" or empty.
    depth: int = 0  # This many sequences hold it, that of the steps included.
    description: str = ""
    classes: int | None = None  # A ClassLabel has this many, or 0 if that is not known.

    @property
    def name(self) -> str:
        return "/".join(self.key)

    @property
    def labels_file(self) -> str:
        return "-".join(part.replace("/", ".") for part in self.key) + ".labels.txt"


def to_json(features: Iterable[Feature]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for feature in features:
        group = nested
        for part in feature.key[:-1]:
            group = group.setdefault(part, {})
        group[feature.key[-1]] = feature
    described = _describe(nested)
    members = described["featuresDict"]["features"]
    members[STEPS] = _node("dataset_feature.Dataset", sequence={"feature": members[STEPS], "length": "-1"})
    return described


def _node(class_name: str, **payload: Any) -> dict[str, Any]:
    return {"pythonClassName": _MODULE + class_name, **payload}


def _describe(item: dict[str, Any] | Feature) -> dict[str, Any]:
    if isinstance(item, dict):
        members = {name: _describe(child) for name, child in item.items()}
        return _node("features_dict.FeaturesDict", featuresDict={"features": members})
    return _describe_leaf(item) | ({"description": item.description} if item.description else {})


def _describe_leaf(item: Feature) -> dict[str, Any]:
    if item.classes:
        return _node("class_label_feature.ClassLabel", classLabel={"numClasses": str(item.classes)})
    if item.kind == "text":
        return _node("text_feature.Text", text={})
    shape = {"dimensions": [str(-1 if size is None else size) for size in item.shape]} if item.shape else {}
    if item.kind == "image":
        encoding = {"encodingFormat": item.encoding} if item.encoding else {}
        return _node("image_feature.Image", image={"dtype": item.dtype, "shape": shape, **encoding})
    return _node("tensor_feature.Tensor", tensor={"dtype": item.dtype, "shape": shape, "encoding": item.encoding})


def from_json(described: Any) -> list[Feature]:
    features = []
    try:
        for feature in _parse(described, (), 0):
            features.append(feature)
            if len(features) > MAX_FIELDS:
                raise _MalformedError(f"has more than the limit of {MAX_FIELDS:,} features")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _MalformedError(f"does not describe TFDS features ({error!r})") from None
    steps = [feature for feature in features if feature.key[:1] == (STEPS,)]
    if not steps or not all(feature.depth and len(feature.key) > 1 for feature in steps):
        raise _MalformedError("has no sequence of dicts called 'steps', so this is not an RLDS dataset")
    return features


def _parse(node: dict[str, Any], key: Key, depth: int) -> Iterator[Feature]:
    if len(key) + depth > MAX_NESTING:
        raise _MalformedError(f"nests features past the limit of {MAX_NESTING} levels")
    # Before TFDS 4.5 a node was {"type", "content"}.
    class_name = (node.get("pythonClassName") or node["type"]).rpartition(".")[2]
    content = node.get("content") or (json.loads(node["jsonFeature"]["json"]) if "jsonFeature" in node else {})
    if class_name == "FeaturesDict":
        is_proto = "pythonClassName" in node or "proto_cls" in node
        members = (node.get("featuresDict") or content).get("features", {}) if is_proto else content
        for name, child in members.items():
            yield from _parse(child, (*key, name), depth)
    elif class_name in ("Dataset", "Sequence"):
        yield from _parse((node.get("sequence") or content)["feature"], key, depth + 1)
    elif class_name == "Translation":
        yield from (
            Feature((*key, name), "text", "string", depth=depth)
            for name in (node.get("translation") or content)["languages"]
        )
    else:
        yield _leaf(class_name, node, content, key, depth)._replace(description=node.get("description", ""))


def _leaf(class_name: str, node: dict[str, Any], content: dict[str, Any], key: Key, depth: int) -> Feature:
    described = next(
        (node[name] for name in ("tensor", "image", "audio", "video", "classLabel") if name in node), content
    )
    if class_name == "Text":
        return Feature(key, "text", "string", depth=depth)
    if class_name == "ClassLabel":
        classes = int(described.get("numClasses") or described.get("num_classes") or 0)
        return Feature(key, "tensor", "int64", depth=depth, classes=max(classes, 0))
    if class_name == "BBoxFeature":
        return Feature(key, "tensor", "float32", (4,), depth=depth)
    if class_name == "Video" and "shape" in described:  # A video is a sequence of images.
        frames = _array(True, {"dtype": "uint8"} | described, key, depth + 1)
        return frames._replace(shape=frames.shape[1:])
    if class_name in ("Tensor", "Scalar", "Image", "Audio") and "dtype" in described:
        return _array(class_name == "Image", described, key, depth)
    return _unknown(key, class_name, depth)


def _unknown(key: Key, type_name: str, depth: int) -> Feature:
    return Feature(key, "unknown", "", encoding=type_name, depth=depth)


def _array(is_image: bool, described: dict[str, Any], key: Key, depth: int) -> Feature:
    sizes = described.get("shape", {})
    sizes = sizes.get("dimensions", []) if isinstance(sizes, dict) else sizes
    shape = tuple(None if size is None or int(size) < 0 else int(size) for size in sizes)
    dtype = "string" if described["dtype"] in _STRINGS else described["dtype"].rstrip("_")
    if dtype != "string" and (dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biuf"):
        return _unknown(key, f"Tensor of {dtype}", depth)
    if math.prod(size or 1 for size in shape) > MAX_TENSOR_BYTES or len(shape) > 30:
        raise _MalformedError(f"gives {'/'.join(key)} a shape past the limit of {MAX_TENSOR_BYTES:,} bytes")
    if described.get("optional") and not depth:
        return _unknown(key, "optional Tensor", depth)
    if is_image:
        if dtype == "uint16" and shape[-1:] != (1,):  # Pillow would keep only the high bytes
            return _unknown(key, "Image of uint16 with several channels", depth)
        encoding = described.get("encodingFormat") or described.get("encoding_format") or ""
        return Feature(key, "image", dtype, shape, encoding, depth)
    if (encoding := described.get("encoding", "none").lower()) not in ("none", "bytes", "zlib"):
        return _unknown(key, f"Tensor with encoding {encoding}", depth)
    return Feature(key, "tensor", dtype, shape, encoding, depth)
