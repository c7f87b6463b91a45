"""Turns each episode's pictures into a clip, or into files, where the episode is read."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from beam_envlog._formats.lerobot import _statistics
from beam_envlog._formats.lerobot._depth import StoredTiff
from beam_envlog._formats.lerobot.reading import _stated
from beam_envlog._formats.lerobot.writing._cameras import form_of
from beam_envlog._model import _columns, _images, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._tree import Path
from beam_envlog._system import _meter
from beam_envlog._video import _cutting, _encoding, _frames
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import PackedFrame, VideoFrame
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._converting._pictures import Encoder

_USUAL_FPS = 30
_EXACT_SECONDS = 1024  # From here on, float32 times are further apart than LeRobot's tolerance.


@dataclass(frozen=True)
class PackPictures(Encoder):
    is_implied = is_costly = True
    video: str | None
    usual_codec: str = "av1"
    needs_quantiles: bool = True
    may_hide_frames: bool = False  # In v3.0 an episode may start and end at any frame of a file.

    @property
    def description(self) -> str:
        return "encode the videos"

    def edit(self, block: Block) -> Block:
        fps = block.legend.fps or _USUAL_FPS  # A clip counts frames, and gets its rate only in its file.
        roles = _roles.of(block)

        def pack(path: Path, column: Array) -> Array:
            name, first = _tree.name_of(path), column[0]
            if (form := form_of(roles.get(name), column, block.legend.note(name))) == "array":
                return column
            if form == "depth":
                return _columns.object_array(list(map(StoredTiff.of_value, column)))
            is_exact = first.shape[2:] not in ((), (1,), (3,)) or roles[name] == _roles.DEPTH
            if self.video == "none" or (is_exact and not isinstance(first, VideoFrame)):
                return _columns.object_array([_as_file(value) for value in column])
            if not float(fps).is_integer():
                whole = max(1, int(fps * 1.002))  # Video at 29.97 can be brought to 30.
                raise UsageError(
                    f"{block.episode_name(0)} has {fps:g} frames a second. LeRobot's delete_episodes and split_dataset "
                    f"take that for {int(fps)}, and give rows the wrong frames. Use `Resample({whole})`, or store the "
                    "frames as image files with `video='none'`."
                )
            episodes = np.split(column, block.bounds[1:-1])
            packer = dataclasses.replace(self, video="lossless") if is_exact and self.video != "copy" else self
            clips = (packer._clip(name, frames, fps) for frames in episodes)  # noqa: SLF001
            return np.concatenate([_frames.column_of(PackedFrame, c, np.array(c.shown), first.shape) for c in clips])

        _counting.count(
            int((block.lengths > _EXACT_SECONDS * fps).sum()),
            f"Episodes of more than {_EXACT_SECONDS:,} seconds, whose times LeRobot cannot hold within its tolerance",
            "Cut them with `max_episode_steps=`, or load them with a larger tolerance_s.",
        )
        with _meter.timing("encoding"):
            result = block.with_columns(_tree.map_paths(pack, block.columns))
        return result

    def _clip(self, name: str, frames: Array, fps: float) -> Clip:
        shape, source = frames[0].shape, getattr(frames[0], "clip", None)
        if source is not None and any(getattr(frame, "clip", None) is not source for frame in frames):
            source = None
        codec = source and _encoding.codec_of(source)
        is_wanted = self.video in (None, "copy", codec) or (self.video == "lossless" and codec != "mjpeg")
        numbers = np.array([frame.number for frame in frames]) if source and is_wanted else None
        if source and numbers is not None and (clip := _cutting.copied(source, numbers, self.may_hide_frames)):
            is_whole = clip is source or clip.form.codec == "mjpeg"
            return self._measured(clip, frames) if is_whole else _with_colours_of_cut(clip, frames)
        if self.video == "copy":
            if not all(getattr(frame, "encoding", "") == "jpeg" for frame in frames):
                cause = "needs frames that its episode lacks" if source else "is neither a video nor JPEG files"
                raise UsageError(f"{name} {cause}, so it cannot be copied. Use `video='lossless'` or `video='av1'`.")
            return self._measured(_encoding.of_jpegs([frame.data for frame in frames], shape, fps), frames)

        codec = _encoding.codec_for(self.video or (codec if codec in ("h264", "lossless") else self.usual_codec), shape)
        if source and numbers is not None and _cutting.run_in(numbers) and codec != "lossless":
            clip, encoded = _cutting.spliced(source, frames, self.may_hide_frames, fps) or (
                _encoding.encode_finely(frames, codec, fps),
                len(frames),
            )
            what = f"Frames of {name} that were encoded again, as they cannot be copied without the frames around them"
            _counting.count(encoded, what, "That loses a little; `video='lossless'` loses nothing.")
            return _with_colours_of_cut(clip, frames)
        if numbers is not None and codec != "lossless":
            what = f"Episodes whose video {name} was encoded again, as they drop frames"
            _counting.count(1, what, "That is lossy; `video='lossless'` is not.")
        elif self.video is None and codec != "lossless":
            what = f"Frames of {name} that became {self.usual_codec} video, which is lossy"
            _counting.count(len(frames), what, "`video='lossless'` keeps every pixel.")
        colours = _statistics.Colours(len(frames))
        clip = _encoding.encode(map(colours.noted, frames), shape, codec, fps)
        return dataclasses.replace(clip, colours=colours.counts)

    def _measured(self, clip: Clip, frames: Array) -> Clip:
        if clip.colours is not None or clip.measures is not None:
            return clip
        stated = clip.stated() if clip.stated else None
        if stated is not None and _stated.are_usable(stated, frames, self.needs_quantiles):
            return dataclasses.replace(clip, measures=stated)
        return dataclasses.replace(clip, colours=_statistics.colours_of(frames))


def _with_colours_of_cut(clip: Clip, frames: Array) -> Clip:
    return dataclasses.replace(clip, colours=_statistics.colours_of_cut(frames))


def _as_file(value: Array | EncodedImage) -> EncodedImage:
    return (
        EncodedImage(value.data, value.shape, value.dtype) if isinstance(value, EncodedImage) else _images.encode(value)
    )
