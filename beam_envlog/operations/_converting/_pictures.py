"""Operations on images."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import DEFAULT_QUALITY, EncodedImage
from beam_envlog._model._tree import Path
from beam_envlog._system._flags import NAMES, Flag, Kind, choice, number
from beam_envlog._system._limits import MAX_IMAGE_SIDE
from beam_envlog._video._frames import ScaledFrame, VideoFrame
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one, optional_names, rebuilt, require_room
from beam_envlog.operations._operation import ANY_IMAGE, Edit, Operation, Uses, portions
from beam_envlog.operations._registry import CONVERTING, OperationFlag, register

RESIZE_METHODS = ("bilinear", "nearest")
_IMAGE_FIELDS = Flag(
    "--image-fields", NAMES, "What --resize and --images take. By default, all that looks like an image.", "fields"
)


class Encoder(Edit):
    """It turns pictures into files or video, one after another."""

    def encodes(self, fields: tuple[str, ...] | None) -> bool:
        """Whether it does so to those in these fields, or in all."""
        return True


def _sides(text: str) -> tuple[int, int]:
    height, width = map(int, text.lower().split("x"))
    return height, width


def _may_change(fields: tuple[str, ...] | None, wanted: Collection[str]) -> bool:
    """Without names, an operation chooses pictures, and the fields that are always numbers hold none."""
    if fields:
        return any(_tree.overlaps(name, wanted) for name in fields)
    return any(name.startswith("observation") and name != "observation/state" for name in wanted)


def _pictures(block: Block, named: tuple[str, ...] | None, looks_right: Callable[[str, Any], bool]) -> list[Path]:
    """Each field that is named itself, and whatever looks right in the named groups or anywhere."""
    return [
        path
        for path, name in _tree.column_names(block.columns).items()
        if name in (named or ())
        or (
            (named is None or _tree.is_within(name, named))
            and looks_right(name, _images.first_value(_tree.get(block.columns, path)))
        )
    ]


def _changed(block: Block, paths: list[Path], change: Callable[[str, Any], Any]) -> Block:
    def apply(path: Path, column: Array) -> Array:
        if path not in paths:
            return column
        name = _tree.name_of(path)
        return _columns.object_array([None if value is None else change(name, value) for value in column])

    return rebuilt(block, _tree.map_paths(apply, block.columns))


@register(
    OperationFlag(
        Flag(
            "--resize",
            Kind("HxW", _sides, "of the form 84x84"),
            "Resize images to this height and width.",
            ("height", "width"),
        ),
        (CONVERTING, 30),
        [
            Flag(
                "--resize-method",
                choice(*RESIZE_METHODS),
                "By default nearest for depth and masks, else bilinear.",
                "method",
            ),
            _IMAGE_FIELDS,
        ],
    )
)
class ResizeImages(Edit):
    """Resizes images `[H, W]` or `[H, W, C]`. Writers store a resized JPEG as JPEG again.

    `method` is "bilinear", which also smooths when it shrinks, or "nearest", which makes up no values. The first is
    Pillow's filter, or for lossy video FFmpeg's, in the video's own colour space.
    By default it is "nearest" for depth and masks: those named so, and those of one channel that are not uint8.

        ResizeImages(224, 224)
    """

    is_costly = True
    defers = False  # Video that is only going to be encoded again is scaled then, frame by frame.

    def __init__(self, height: int, width: int, fields: Names | None = None, method: str | None = None) -> None:
        self.height, self.width, self.fields, self.method = height, width, optional_names(fields), method
        at_least_one(MAX_IMAGE_SIDE, height=self.height, width=self.width)
        if self.method not in (None, *RESIZE_METHODS):
            raise UsageError(f"The method is one of {', '.join(RESIZE_METHODS)}, not {self.method!r}.")

    @property
    def description(self) -> str:
        method = f" ({self.method})" if self.method else ""
        return f"resize {','.join(self.fields or ['images'])} to {self.height}x{self.width}{method}"

    @property
    def uses(self) -> Uses:
        return Uses(self.fields or (ANY_IMAGE,))

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _may_change(self.fields, wanted) else None

    def before(self, later: Iterable[Operation]) -> "ResizeImages":
        following = next((operation for operation in later if not operation.ignores_pictures), None)
        is_picture = min(self.height, self.width) >= _images.LEAST_SIDE
        return self.replace(defers=is_picture and isinstance(following, Encoder) and following.encodes(self.fields))

    def apply(self, block: Block) -> Iterator[Block]:
        for run in block.runs():
            paths = _pictures(run, self.fields, _images.looks_like_picture)
            row_bytes = 3 * self.height * self.width * len(paths)
            require_room(row_bytes * int(run.lengths.max()), "Resizing")
            yield from (_changed(portion, paths, self._resized) for portion in portions(run, row_bytes))

    def _resized(self, name: str, value: Any) -> Any:
        if getattr(value, "shape", ())[:2] == (self.height, self.width):
            return value
        can_wait = self.defers and isinstance(value, VideoFrame) and value.can_scale(self.height, self.width)
        if can_wait and self._is_smooth(name, value):
            return ScaledFrame(value, self.height, self.width)
        resized = self.resized_pixels(name, value)
        return _images.FutureJpeg(resized) if getattr(value, "encoding", "") == "jpeg" else resized

    def _is_smooth(self, name: str, value: Any) -> bool:
        return self.method == "bilinear" if self.method else not _images.is_measurement(name, value)

    def resized_pixels(self, name: str, value: Any) -> Array:
        is_smooth = self._is_smooth(name, value)
        scaled = value.scaled(self.height, self.width, True) if is_smooth and isinstance(value, EncodedImage) else None
        if scaled is not None:
            return scaled
        pixels = _images.pixels_of(value)
        if not isinstance(pixels, np.ndarray) or pixels.ndim not in (2, 3) or pixels.dtype == object:
            raise UsageError(f"{name} is not an image of shape [H, W] or [H, W, C]. Name only images.")
        if is_smooth:
            return self._blended(pixels)
        sizes = zip(pixels.shape, (self.height, self.width))
        return np.asarray(pixels[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sizes))])

    def _blended(self, pixels: Array) -> Array:
        from PIL import Image

        def resized(plane: Array) -> Array:
            return np.asarray(Image.fromarray(plane).resize((self.width, self.height), Image.Resampling.BILINEAR))

        if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)):
            return resized(pixels)
        # The channels are resized apart, so that none acts as alpha.
        planes = np.moveaxis(np.atleast_3d(pixels).astype(np.float32), 2, 0)
        stacked = np.stack([resized(plane) for plane in planes], axis=2)
        stacked = stacked.reshape(self.height, self.width, *pixels.shape[2:])
        return (stacked if pixels.dtype.kind == "f" else np.rint(stacked)).astype(pixels.dtype)


@register(
    OperationFlag(
        Flag("--images", choice("png", "jpeg"), "Store images as files of this kind.", "encoding"),
        (CONVERTING, 140),
        [Flag("--jpeg-quality", number("Q", int, 1, 100), f"By default {DEFAULT_QUALITY}.", "quality"), _IMAGE_FIELDS],
    )
)
class EncodeImages(Encoder):
    """Has writers store images as PNG or JPEG files. `Episode.steps` still gives their pixels.

    With "jpeg", images that JPEG cannot hold (16 bits, or four channels) become PNG. So do depth and masks, unless
    they are named themselves.

        EncodeImages("jpeg", quality=90)
    """

    is_costly = True

    def __init__(self, encoding: str = "png", fields: Names | None = None, quality: int = DEFAULT_QUALITY) -> None:
        self.encoding, self.fields, self.quality = encoding, optional_names(fields), quality
        if self.encoding not in ("png", "jpeg") or not 1 <= self.quality <= 100:
            given = f"{self.encoding!r} with {self.quality}"
            raise UsageError(f"Images are 'png' or 'jpeg' with a quality of 1 to 100, not {given}.")

    @property
    def description(self) -> str:
        return f"encode {','.join(self.fields or ['images'])} as {self.encoding}"

    @property
    def uses(self) -> Uses:
        return Uses(self.fields or (ANY_IMAGE,))

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        return self if _may_change(self.fields, wanted) else None

    def encodes(self, fields: tuple[str, ...] | None) -> bool:
        return self.fields in (None, fields)

    def edit(self, block: Block) -> Block:
        paths = _pictures(block, self.fields, lambda _, value: _images.looks_like_image(value))
        return _changed(block, paths, self._encoded)

    def _encoded(self, name: str, value: Any) -> EncodedImage:
        is_exact = _images.is_measurement(name, value) and name not in (self.fields or ())
        fits = hasattr(value, "shape") and _images.can_encode(value.shape, np.dtype(value.dtype), self.encoding)
        encoding = self.encoding if fits and not is_exact else "png"
        if type(value) is EncodedImage and (value.encoding == self.encoding or not fits or is_exact):
            return value
        value = _images.pixels_of(value)
        if not isinstance(value, np.ndarray) or not _images.can_encode(value.shape, value.dtype):
            raise UsageError(f"{name} is not uint8 with 1, 3 or 4 channels, or uint16 with one. Name only such images.")
        return _images.encode(value, encoding, self.quality)
