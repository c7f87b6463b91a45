"""Foresees what will fail in LeRobot's training and tools, although the dataset is sound."""

from collections.abc import Iterator, Sequence

from beam_envlog._formats.lerobot._features import Feature
from beam_envlog._formats.lerobot._info import Codecs

_SHOWN_FIELDS = 4


def about_training(features: Sequence[Feature]) -> Iterator[str]:
    """The fields are named as in the dataset that was written, so each flag is for converting that once more."""
    keys = {feature.key for feature in features}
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


def about_videos(codecs: Codecs) -> Iterator[str]:
    for key in (key for key, own in codecs.items() if len({codec for codec, _ in own}) > 1):
        yield (
            f"The videos of {key} were copied in several codecs, each in files of its own. LeRobot reads them, but "
            "does not merge such a dataset. `video='av1'` encodes them alike."
        )
