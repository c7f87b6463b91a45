"""Operations on images."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _images, _roles, _stand_ins, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import DEFAULT_QUALITY, EncodedImage
from beam_envlog._model._picture_layout import Layout, PictureField, white_of
from beam_envlog._model._tree import Path
from beam_envlog._system._flags import NAMES, Flag, Kind, choice, number
from beam_envlog._system._limits import MAX_IMAGE_SIDE
from beam_envlog._video._frames import ScaledFrame, VideoFrame
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one, optional_names, rebuilt, require_room
from beam_envlog.operations._operation import ANY_IMAGE, Edit, Operation, Uses, portions
from beam_envlog.operations._registry import CONVERTING, OperationFlag, register

RESIZE_METHODS = ("bilinear", "nearest")
_MOST_FOR_FRACTIONS = 2  # Floats that stay below this have 1 for white, even if some overshoot it.
_IMAGE_FIELDS = Flag(
    "--image-fields", NAMES, "What --resize and --images take. By default, all cameras and depth maps.", "fields"
)


class Encoder(Edit):
    """It turns pictures into files or video, one after another."""

    def encodes(self, fields: tuple[str, ...] | None) -> bool:
        """Whether it does so to those in these fields, or in all."""
        return True


def _sides(text: str) -> tuple[int, int]:
    height, width = map(int, text.lower().split("x"))
    return height, width


class _OnPictures(Edit):
    """It takes each of its `fields` that is named itself, and the cameras and depth maps in those groups or
    anywhere.
    """

    is_costly = True
    fields: tuple[str, ...] | None
    wanted: tuple[str, ...] | None = None  # If it has been narrowed, only these fields will be looked at.

    @property
    def uses(self) -> Uses:
        return Uses(self.fields or ((ANY_IMAGE,) if self.wanted is None else ()))

    def narrowed(self, wanted: Collection[str]) -> Operation | None:
        if self.fields and not any(_tree.overlaps(name, wanted) for name in self.fields):
            return None
        return self.replace(wanted=tuple(sorted(wanted)))

    def _pictures(self, block: Block) -> dict[Path, PictureField]:
        by_role, found = _roles.pictures(block.legend, block.columns), {}
        for path, name in _tree.column_names(block.columns).items():
            if self.wanted is not None and not _tree.is_within(name, self.wanted):
                continue
            if path in by_role and (self.fields is None or _tree.is_within(name, self.fields)):
                found[path] = by_role[path]
            elif name in (self.fields or ()):
                value = _images.first_value(_tree.get(block.columns, path))
                found |= {} if value is None else {path: _roles.as_picture(block.legend, name, value)}
        return found

    def _changed(
        self, block: Block, pictures: Mapping[Path, PictureField], change: Callable[[PictureField, Any], Any]
    ) -> Block:
        def apply(path: Path, column: Array) -> Array:
            if (field := pictures.get(path)) is None:
                return column
            return _stand_ins.changed(column, (repr(self._arguments()), field), functools.partial(change, field))

        return rebuilt(block, _tree.map_paths(apply, block.columns)) if pictures else block


def _layout(field: PictureField, value: Any) -> Layout:
    if not (layout := field.layout(value)):
        raise UsageError(f"{field.name} is not an image in every row. Name only images in `image_fields=`.")
    return layout


def _as_bytes(pixels: Array) -> Array | None:
    """The same values as uint8, if that holds them."""
    if white_of(pixels) is None:
        return None
    whole = pixels.astype(np.uint8)
    return whole if (whole == pixels).all() else None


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
class ResizeImages(_OnPictures):
    """Resizes cameras and depth maps. They keep their type, and their axes of channels and of stacked frames.

    `method` is "bilinear", which also smooths when it shrinks, or "nearest", which makes up no values. The first is
    Pillow's filter, or for lossy video FFmpeg's, in the video's own colour space. By default it is "nearest" for depth
    and masks, and always so where the source or `SetRoles` says that role. Writers store a camera's JPEG as JPEG again.

        ResizeImages(224, 224)
    """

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

    def before(self, later: Iterable[Operation]) -> "ResizeImages":
        following = next((operation for operation in later if not operation.ignores_pictures), None)
        is_picture = min(self.height, self.width) >= _images.LEAST_SIDE
        return self.replace(defers=is_picture and isinstance(following, Encoder) and following.encodes(self.fields))

    def apply(self, block: Block) -> Iterator[Block]:
        for run in block.runs():
            pictures = self._pictures(run)
            columns = ((own, _tree.get(run.columns, path)) for path, own in pictures.items())
            values = [(own, _images.first_value(column)) for own, column in columns if not _stand_ins.first_in(column)]
            row_bytes = sum(math.prod(self.shape_of(own, one)) * np.dtype(one.dtype).itemsize for own, one in values)
            require_room(row_bytes * int(run.lengths.max()), "Resizing")
            for portion in portions(run, row_bytes) if pictures else [run]:
                result = self._changed(portion, pictures, self._resized)
                if pictures and min(self.height, self.width) >= _images.LEAST_SIDE:  # Smaller ones become tables.
                    result = result.replace(legend=_roles.with_pictures_kept(portion, result.legend, result.columns))
                yield result

    def shape_of(self, field: PictureField, value: Any) -> tuple[int, ...]:
        """The one that the value has once it is resized."""
        layout = _layout(field, value)
        return (*layout.before, self.height, self.width, *layout.after)

    def _resized(self, field: PictureField, value: Any) -> Any:
        if self.shape_of(field, value) == value.shape:
            return value
        can_wait = self.defers and isinstance(value, VideoFrame) and value.can_scale(self.height, self.width)
        if can_wait and self._is_smooth(field):
            return ScaledFrame(value, self.height, self.width)
        resized = self.resized_pixels(field, value)
        stays_jpeg = getattr(value, "encoding", "") == "jpeg" and not field.is_depth
        return _images.FutureJpeg(resized) if stays_jpeg else resized

    def _is_smooth(self, field: PictureField) -> bool:
        if field.is_depth:
            return self.method == "bilinear" and not field.is_stated
        return self.method != "nearest"

    def resized_pixels(self, field: PictureField, value: Any) -> Array:
        is_smooth, layout = self._is_smooth(field), _layout(field, value)
        scaled = value.scaled(self.height, self.width, True) if is_smooth and isinstance(value, EncodedImage) else None
        if scaled is not None:
            return scaled
        pixels: Array = _images.pixels_of(value)
        dtype = pixels.dtype
        if not is_smooth:
            sizes = (layout.height, self.height), (layout.width, self.width)
            for axis, (old, new) in enumerate(sizes, len(layout.before)):
                pixels = pixels.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
            return pixels
        # Floats that hold bytes stay whole, so that they can still be stored as files without loss.
        holds_levels = dtype.kind == "f" and not field.is_depth and pixels.max() > 1
        if holds_levels and (whole := _as_bytes(pixels)) is not None:
            pixels = whole
        if layout.is_usual:
            return self._blended(pixels).astype(dtype, copy=False)
        frames = layout.frames(pixels)
        blended = [np.atleast_3d(self._blended(own)) for own in (frames[..., 0] if layout.channels == 1 else frames)]
        return np.ascontiguousarray(layout.restored(np.stack(blended)), dtype)

    def _blended(self, pixels: Array) -> Array:
        from PIL import Image

        def resized(plane: Array) -> Array:
            return np.asarray(Image.fromarray(plane).resize((self.width, self.height), Image.Resampling.BILINEAR))

        if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)):
            return resized(np.ascontiguousarray(pixels))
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
class EncodeImages(_OnPictures, Encoder):
    """Has writers store cameras and depth maps as PNG or JPEG files. `Episode.steps` still gives their pixels.

    A file has its channels last, and floats from 0 to 255 become its bytes. A camera that no file holds is refused,
    such as a stack of frames or floats up to 1. Such depth stays numbers. With "jpeg", images that JPEG cannot hold (16
    bits, or four channels) become PNG. So do depth and masks, unless their role is a guess and they are named
    themselves.

        EncodeImages("jpeg", quality=90)
    """

    def __init__(self, encoding: str = "png", fields: Names | None = None, quality: int = DEFAULT_QUALITY) -> None:
        self.encoding, self.fields, self.quality = encoding, optional_names(fields), quality
        if self.encoding not in ("png", "jpeg") or not 1 <= self.quality <= 100:
            given = f"{self.encoding!r} with {self.quality}"
            raise UsageError(f"Images are 'png' or 'jpeg' with a quality of 1 to 100, not {given}.")

    @property
    def description(self) -> str:
        return f"encode {','.join(self.fields or ['images'])} as {self.encoding}"

    def encodes(self, fields: tuple[str, ...] | None) -> bool:
        return self.fields in (None, fields)

    def edit(self, block: Block) -> Block:
        stored = {}
        for path, field in self._pictures(block).items():
            column = _tree.get(block.columns, path)
            first = _images.first_value(column)
            is_file = _layout(field, first).is_usual and _images.can_encode(first.shape, np.dtype(first.dtype))
            if is_file or not field.is_depth or field.name in (self.fields or ()):
                _refuse_fractions(field, column)
                stored[path] = field
        return self._changed(block, stored, self._encoded)

    def _encoded(self, field: PictureField, value: Any) -> EncodedImage:
        is_exact = field.is_depth and (field.is_stated or field.name not in (self.fields or ()))

        def encoding_of(image: Any) -> str | None:
            fits = _images.can_encode(image.shape, np.dtype(image.dtype), self.encoding)
            return self.encoding if fits and not is_exact else None

        if type(value) is EncodedImage and encoding_of(value) in (None, value.encoding):
            return value
        pixels = self._as_in_a_file(field, _images.pixels_of(value))
        return _images.encode(pixels, encoding_of(pixels) or "png", self.quality)

    def _as_in_a_file(self, field: PictureField, pixels: Array) -> Array:
        layout, others = _layout(field, pixels), "name only other fields in `image_fields=`"
        if layout.num_frames > 1 or field.is_windowed:
            raise UsageError(
                f"{field.name} has stacks of frames, of shape {list(pixels.shape)}, and a file holds one frame. Stack "
                f"them as you load them, or {others}."
            )
        frame = pixels if layout.is_usual else np.ascontiguousarray(layout.newest(pixels))
        if _images.can_encode(frame.shape, frame.dtype):
            return frame
        may_round = self.encoding == "jpeg" and frame.dtype.kind == "f" and layout.channels != 4
        whole = None if field.is_depth else _as_bytes(np.rint(frame) if may_round else frame)
        if whole is None:
            raise UsageError(
                f"{field.name} is {frame.dtype} from {frame.min():g} to {frame.max():g}, and a file holds whole "
                "numbers "
                f"up to 255, or one channel of uint16. Make it so with `SetField`, or {others}."
            )
        return whole


def _refuse_fractions(field: PictureField, column: Array) -> None:
    """As bytes, they would be black, or 255 times as large. One dark frame does not show that, so all rows are
    asked.
    """
    floats = (value for value in column if isinstance(value, np.ndarray) and value.dtype.kind == "f")
    if not field.is_depth and 0 < max((value.max() for value in floats), default=0) < _MOST_FOR_FRACTIONS:
        scaled = f"({field.name.replace('/', '.')} * 255 + 0.5) // 1"
        raise UsageError(
            f"{field.name} has floats up to 1, and a file holds whole numbers up to 255. Scale it with "
            f"`SetField({field.name!r}, {scaled!r})`, or name only other fields in `image_fields=`."
        )
