"""Statistics in LeRobot's form, for each episode and for the dataset. Those of the dataset are of all its values."""

import array
import functools
import io
import math
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.lerobot._features import Feature
from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._model._numbers import Numbers, dimensions_of
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import ScaledFrame, VideoFrame

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MEASURES = ("min", "max", "mean", "std", *QUANTILES)
Statistics = dict[str, Array]  # Each measure has a row for each episode.
_MEASURED_OF_A_CUT = 16
_LEVELS = np.arange(256) / 255


def is_measured(feature: Feature) -> bool:
    """LeRobot takes any key with "image" in it for a picture, and refuses other statistics under it."""
    return feature.leaf.kind == "image" or (feature.leaf.kind == "number" and "image" not in feature.key)


def sampled_rows(length: int) -> Array:
    """As LeRobot picks the frames for its statistics."""
    count = max(min(100, length), min(int(length**0.75), 10_000))
    return np.round(np.linspace(0, length - 1, count)).astype(np.int64)


def depths_of(frames: Array) -> Array:
    """The pixels of an episode's sampled depth maps, as `[pixels, 1, 1, 1]`."""
    step = _images.thinning_step(frames[0].shape)
    return np.concatenate(
        [frame.pixels()[::step, ::step].reshape(-1, 1, 1, 1) for frame in frames[sampled_rows(len(frames))]]
    )


def _histogram(frame: Any) -> Array:
    from PIL import Image

    if _images.thinning_step(frame.shape) == 1 and type(frame) is _images.EncodedImage and frame.shape[2:] == (3,):
        image = frame.picture()  # This spares two copies of its pixels.
    else:
        thinned = np.atleast_3d(_images.thinned(frame))
        image = Image.fromarray(thinned[..., :3] if thinned.shape[2] >= 3 else thinned[..., 0])
    counts = image.histogram()
    return np.frombuffer(array.array("q", counts * (768 // len(counts))), np.int64).reshape(3, 256)


class Colours:
    """Counts the values in an episode's sampled frames, as all its frames go by."""

    def __init__(self, length: int) -> None:
        self._rows, self._row = set(sampled_rows(length).tolist()), 0
        self.counts = np.zeros((3, 256), np.int64)

    def noted(self, frame: Any) -> Any:
        """Gives the frame in a form that need not be decoded again."""
        if isinstance(frame, VideoFrame):
            frame = frame.unconverted()
        else:
            frame = frame.decoded() if isinstance(frame, ScaledFrame) else _images.pixels_of(frame)
        if self._row in self._rows:
            self.counts += _histogram(_images.pixels_of(frame))
        self._row += 1
        return frame


def colours_of(frames: Array) -> Array:
    return np.asarray(sum(map(_histogram, frames[sampled_rows(len(frames))])))


def colours_of_cut(frames: Array) -> Array:
    """For frames of one video. A few stand for those near them, as to decode all would cost far more than the cut."""
    rows, clip = sampled_rows(len(frames)), frames[0].clip
    is_key = np.isin([frame.number for frame in frames[rows]], clip.frames[clip.is_key])
    counts = np.zeros((3, 256), np.int64)
    for own in np.array_split(np.arange(len(rows)), min(len(rows), _MEASURED_OF_A_CUT)):
        chosen = own[np.argmin(np.abs(own - own.mean()) + len(own) * ~is_key[own])]
        counts += len(own) * _histogram(frames[rows[chosen]])
    return counts


def measures_of(counts: Array) -> Array:
    """`[..., MEASURES, 3]`, from `[..., 3, 256]`."""
    ends, totals = counts.cumsum(axis=-1), counts.sum(axis=-1)

    def at(ranks: Array) -> Array:
        return np.asarray(_LEVELS[(ends <= ranks[..., np.newaxis]).sum(axis=-1)])

    mean = counts @ _LEVELS / totals
    found = {"min": at(0 * totals), "max": at(totals - 1), "mean": mean}
    found["std"] = np.sqrt((counts * np.square(_LEVELS - mean[..., np.newaxis])).sum(axis=-1) / totals)
    for name, fraction in QUANTILES.items():
        ranks = fraction * (totals - 1)
        found[name] = at(np.floor(ranks)) + (at(np.ceil(ranks)) - at(np.floor(ranks))) * (ranks % 1)
    return np.stack([found[name] for name in MEASURES], axis=-2)


def of_pictures(measures: Array, frames: Array) -> Statistics:
    """From `[episodes, MEASURES, 3]`, and the number of frames behind each."""
    found = {name: measures[:, place].reshape(-1, 3, 1, 1) for place, name in enumerate(MEASURES)}
    return found | {"count": frames.reshape(-1, 1)}


def stored_form(clip: Clip) -> bytes:
    """What we keep of an episode's video: its colours, or else the measures that its source has stated."""
    if clip.colours is not None:
        return clip.colours.astype("<i8").tobytes()
    return b"" if clip.measures is None else clip.measures.astype("<f8").tobytes()


def stored_colours(content: bytes) -> Array | None:
    return np.frombuffer(content, "<i8").reshape(3, 256) if len(content) == 3 * 256 * 8 else None


def stored_measures(content: bytes) -> Array | None:
    return np.frombuffer(content, "<f8").reshape(-1, 3) if len(content) == len(MEASURES) * 3 * 8 else None


class Pooled(NamedTuple):
    """The measures of some frames whose values were not counted."""

    measures: Array
    frames: int

    def merged(self, other: "Pooled") -> "Pooled":
        """Quantiles can only be averaged, which is what LeRobot does too."""
        both, frames = np.stack([self.measures, other.measures]), self.frames + other.frames
        weights = np.array([self.frames, other.frames]) / frames
        measures = np.tensordot(weights, both, 1)
        measures[0], measures[1] = both[:, 0].min(axis=0), both[:, 1].max(axis=0)
        measures[3] = np.sqrt(weights @ (np.square(both[:, 3]) + np.square(both[:, 2] - measures[2])))
        return Pooled(measures, frames)


def of_numbers(values: Array, bounds: Array) -> Statistics:
    """Episodes of equal length are done together."""
    shape, lengths = dimensions_of(values.shape[1:]) or (1,), np.diff(bounds)
    found = {name: np.zeros((len(lengths), math.prod(shape))) for name in MEASURES}
    for length in np.unique(lengths).tolist():
        slots = np.flatnonzero(lengths == length)
        own = values[bounds[slots, np.newaxis] + np.arange(length)].reshape(len(slots), -1, math.prod(shape))
        with np.errstate(all="ignore"):
            ordered = np.sort(own, axis=1).astype(np.float64)
            is_constant = ordered[:, 0] == ordered[:, -1]
            found["min"][slots], found["max"][slots] = ordered[:, 0], ordered[:, -1]
            found["mean"][slots] = np.where(is_constant, ordered[:, 0], ordered.mean(axis=1))
            found["std"][slots] = np.where(is_constant, 0, ordered.std(axis=1))
            for name, fraction in QUANTILES.items():
                rank = fraction * (ordered.shape[1] - 1)
                low, high = ordered[:, math.floor(rank)], ordered[:, math.ceil(rank)]
                found[name][slots] = low + (high - low) * (rank % 1)
    return {name: table.reshape(-1, *shape) for name, table in found.items()} | {"count": lengths.reshape(-1, 1)}


class Totals:
    """Of a part, or of several."""

    def __init__(self) -> None:
        self._numbers: dict[str, Numbers] = {}
        self._colours: dict[str, Array] = {}
        self._counts: dict[str, int] = {}
        self._stated: dict[str, Pooled] = {}

    def add_numbers(self, key: str, values: Array, frames: int | None = None) -> None:
        self._numbers.setdefault(key, Numbers(dimensions_of(values.shape[1:]) or (1,))).add(values)
        self._counts[key] = self._counts.get(key, 0) + (frames or len(values))

    def add_colours(self, key: str, counts: Array, frames: int) -> None:
        self._colours[key] = self._colours.get(key, 0) + counts
        self._counts[key] = self._counts.get(key, 0) + frames

    def add_stated(self, key: str, stated: Pooled) -> None:
        """For frames whose measures are those of their source."""
        self.add_colours(key, np.zeros((3, 256), np.int64), 0)
        self._stated[key] = self._stated[key].merged(stated) if key in self._stated else stated

    def stated(self, key: str) -> Pooled:
        return self._stated[key]

    def to_bytes(self, keys: Iterable[str]) -> bytes:
        arrays: dict[str, Any] = {}
        for place, key in enumerate(keys):
            if key in self._counts:
                own = self._numbers[key].to_arrays() if key in self._numbers else {"colours": self._colours[key]}
                own |= self._stated[key]._asdict() if key in self._stated else {}
                arrays |= {f"{place}.{name}": values for name, values in (own | {"rows": self._counts[key]}).items()}
        file = io.BytesIO()
        np.savez_compressed(file, **arrays)
        return file.getvalue()

    def add_bytes(self, content: bytes, keys: Iterable[str], only: Container[str] | None = None) -> None:
        stored = np.load(io.BytesIO(content), allow_pickle=False)
        for place, key in ((place, key) for place, key in enumerate(keys) if only is None or key in only):
            own = {name.partition(".")[2]: stored[name] for name in stored.files if name.startswith(f"{place}.")}
            if "measures" in own:
                self.add_stated(key, Pooled(own["measures"], int(own["frames"])))
            if "colours" in own:
                self.add_colours(key, own["colours"], int(own["rows"]))
            elif own:
                self._counts[key] = self._counts.get(key, 0) + int(own.pop("rows"))
                numbers = Numbers.from_arrays(own)
                self._numbers[key] = self._numbers.get(key, Numbers(numbers.shape)).merged(numbers)

    def to_json(self) -> dict[str, dict[str, Any]]:
        found = {}
        for key, count in self._counts.items():
            if key in self._colours:
                counted = [Pooled(measures_of(self._colours[key]), count)] if count else []
                every = functools.reduce(Pooled.merged, [*counted, *filter(None, [self._stated.get(key)])])
                measures = of_pictures(every.measures[np.newaxis], np.array([every.frames]))
                found[key] = {name: own[0].tolist() for name, own in measures.items() if not np.isnan(own).any()}
            else:
                numbers = self._numbers[key]
                measures = numbers.moments() | dict(zip(QUANTILES, numbers.sketch.quantiles(tuple(QUANTILES.values()))))
                found[key] = {name: values.reshape(numbers.shape).tolist() for name, values in measures.items()}
                found[key]["count"] = [count]
        return found
