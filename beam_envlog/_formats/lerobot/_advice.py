"""Foresees what will fail in LeRobot's training and tools, although the dataset is sound."""

from collections.abc import Iterator, Sequence

from beam_envlog._formats._writer import Part
from beam_envlog._formats.lerobot import _joining, _parts
from beam_envlog._formats.lerobot._features import Feature
from beam_envlog._formats.lerobot._info import Codecs
from beam_envlog._model import _tree

_SHOWN_FIELDS = 4


def about_training(features: Sequence[Feature]) -> Iterator[str]:
    """The fields are named as in the dataset that was written, so each flag is for converting that once more."""
    keys = {feature.key for feature in features}
    if texts := [f for f in features if f.key.startswith("observation") and f.leaf.kind in ("text", "json")]:
        names = ",".join(_tree.name_of(feature.path) for feature in texts)
        yield f"LeRobot's training fails on text under observation. To train there, use `drop={names!r}`."
    for key, group in (("observation.state", "observation"), ("action", "action")):
        if key not in keys and (group == "action" or any(other.startswith(group) for other in keys)):
            yield (
                f"LeRobot's policies need one vector called {key}, and this dataset has none. "
                f"{_remedy(key, group, features)}"
            )


def _remedy(key: str, group: str, features: Sequence[Feature]) -> str:
    vectors = [
        f.key for f in features if f.key.startswith(f"{group}.") and f.leaf.kind == "number" and len(f.shape) < 2
    ]
    listed = ", ".join([*vectors[:_SHOWN_FIELDS], *["..."] * (len(vectors) > _SHOWN_FIELDS or not vectors)])
    return f"To train there, make it with `SetField({key.replace('.', '/')!r}, {f'concat({listed})'!r})`."


def about_videos(codecs: Codecs, fps: float) -> Iterator[str]:
    for key in (key for key, own in codecs.items() if len({codec for codec, _ in own}) > 1):
        yield (
            f"The videos of {key} were copied in several codecs, each in files of its own. LeRobot reads them, but "
            "does not merge such a dataset. `video='av1'` encodes them alike."
        )
    if codecs and not fps.is_integer():
        yield (
            f"The rate is {fps:g} frames a second. LeRobot reads that, but its delete_episodes and split_dataset take "
            f"it for {int(fps)}, and give rows the wrong frames. Pick a `KeepEvery` that leaves a whole number, or "
            f"use `fps={max(1, round(fps))}`."
        )


def about_streaming(parts: Sequence[Part], codecs: Codecs) -> Iterator[str]:
    if cameras := [key for key in codecs if len(_joining.videos_of(parts, key)) > 1]:
        limits = (
            f"up to {_parts.VIDEO_FILE_SECONDS:,} seconds and {_joining.MOST_JOINED_BYTES >> 30} GiB of one encoding"
        )
        yield (
            f"The videos of {', '.join(cameras)} are in several files. LeRobot's usual loader reads them, but its "
            f"streaming loader then shows wrong frames. One file holds {limits}, and `append=True` starts another."
        )
