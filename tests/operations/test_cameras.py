"""A camera is a camera however it is stored. Pillow, on plain frames, is the oracle."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from beam_envlog import Episode, UsageError, open_episodes, operations, write_episodes
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.viewer import _episodes, _pictures
from beam_envlog._model._episode import block_of
from beam_envlog._passes import _unused
from beam_envlog.operations._converting._pictures import ResizeImages

ROWS = 5
FRAMES = (np.random.default_rng(0).integers(0, 60, (ROWS, 24, 32, 3)) + np.array([10, 90, 180])).astype(np.uint8)
DEPTH = np.where(FRAMES[..., 0] > 40, 200, 3).astype(np.uint8)


def first(frames):
    return np.moveaxis(frames, -1, -3)


def stacked(frames, axis):
    return np.stack([np.roll(frames, 1, axis=0), frames], axis)


# Each stores frames of the shape [rows, H, W, 3].
FORMS = {
    "plain": lambda frames: frames,
    "channels_first": first,
    "floats": lambda frames: frames.astype(np.float32),
    "fractions": lambda frames: frames / np.float32(255),
    "fractions_first": lambda frames: first(frames) / 255,
    "stacked": lambda frames: stacked(frames, 1),
    "stacked_first": lambda frames: stacked(first(frames), 1).astype(np.float32),
    "stacked_last": lambda frames: stacked(frames, -1),
    "in_the_channels": lambda frames: np.concatenate([np.roll(first(frames), 1, axis=0), first(frames)], 1),
}
every_form = pytest.mark.parametrize("form", FORMS)


def episode_of(pixels, name="image", **more):
    return Episode.from_rollout({name: pixels, **more}, np.ones((len(pixels), 2)), id="a")


def smaller(frames, height=16, width=20):
    return np.stack([Image.fromarray(frame).resize((width, height), Image.BILINEAR) for frame in frames])


def assert_frames(found, form, frames):
    wanted = FORMS[form](frames)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(found, wanted, atol=1.01 / 255 if "fractions" in form else 0, rtol=0)


def statistics_of(*episodes):
    accumulator = Accumulator()
    for episode in episodes:
        accumulator.add(block_of(episode))
    return accumulator.result()


def shown(file):
    return np.asarray(Image.open(io.BytesIO(file)))


@every_form
def test_resizing_and_samples_keep_layout_and_type(form, out):
    episode = episode_of(FORMS[form](FRAMES))
    resized = operations.resize_images(episode, 16, 20)
    assert_frames(resized.steps["observation"]["image"], form, smaller(FRAMES))
    assert resized.roles["observation/image"] == "camera"
    write_episodes([episode], out)
    samples = open_episodes(out).samples({"observation/image": range(ROWS)}, size=(16, 20))
    assert_frames(samples[0]["observation/image"], form, smaller(FRAMES))
    batch = next(samples.batches(ROWS))
    assert_frames(batch["observation/image"][batch["step_index"].argmin()], form, smaller(FRAMES))


@pytest.mark.parametrize("pixels", [FRAMES, first(FRAMES), DEPTH], ids=["plain", "first", "grey"])
def test_windows_that_are_longer_than_a_side(pixels):
    episode = episode_of(np.concatenate([pixels] * 8))
    early = operations.to_windows(operations.resize_images(episode, 16, 20), 40)
    late = operations.resize_images(windows := operations.to_windows(episode, 40), 16, 20)
    np.testing.assert_array_equal(late.steps["observation"]["image"], early.steps["observation"]["image"], strict=True)
    (camera,) = _pictures.cameras_of(block_of(windows)).values()
    np.testing.assert_array_equal(shown(_pictures.served_file(camera, 0)), (DEPTH if pixels is DEPTH else FRAMES)[-1])


def test_a_float_camera_without_a_telling_name_stays_one():
    episode = episode_of(FRAMES.astype(np.float32), "front")
    for changed in (operations.stack_frames(episode, 2), operations.resize_images(episode, 16, 20)):
        assert changed.roles["observation/front"] == "camera"


@every_form
def test_statistics_and_the_viewer_have_true_colours(form):
    episode = episode_of(FORMS[form](FRAMES))
    found, white = statistics_of(episode), 1 if "fractions" in form else 255
    wanted = FRAMES.mean(axis=(0, 1, 2)) * white / 255
    np.testing.assert_allclose(found["fields"]["observation/image"]["mean"], wanted, rtol=1e-6)
    np.testing.assert_array_equal(shown(base64.b64decode(found["frames"]["observation/image"][0]["png"])), FRAMES[2])
    (camera,) = _pictures.cameras_of(block_of(episode)).values()
    np.testing.assert_array_equal(shown(_pictures.served_file(camera, 3)), FRAMES[3])
    (preview,) = _episodes.details(block_of(episode), 100_000, True)["cameras"]
    colour = shown(base64.b64decode(preview["frames"][0])).mean(axis=(0, 1))
    np.testing.assert_allclose(colour, FRAMES[0].mean(axis=(0, 1)), atol=3)


def test_a_dark_frame_of_floats_stays_dark():
    frames = np.concatenate([FRAMES, FRAMES % 2]).astype(np.float32)
    (camera,) = _pictures.cameras_of(block_of(episode_of(frames))).values()
    assert shown(_pictures.served_file(camera, ROWS)).max() == 1


@every_form
@pytest.mark.parametrize("method", ["standard", "quantile"])
def test_normalizing_goes_by_channel(form, method):
    episode = episode_of(FORMS[form](FRAMES))
    scaled = operations.normalize(episode, statistics_of(episode), "observation/image", method)
    low, high = np.quantile(FRAMES, [0.01, 0.99], axis=(0, 1, 2))
    moments = FRAMES.mean(axis=(0, 1, 2)), FRAMES.std(axis=(0, 1, 2))
    centre, spread = moments if method == "standard" else ((low + high) / 2, (high - low) / 2)
    wanted = FORMS[form]((FRAMES - centre) / spread) * (255 if "fractions" in form else 1)
    np.testing.assert_allclose(scaled.steps["observation"]["image"], wanted, atol=1e-4)


@every_form
def test_camera_suspects(form):
    frozen, blank = FRAMES[[0] * ROWS], np.broadcast_to(FRAMES[:, :1, :1], FRAMES.shape)
    episodes = {"good": FRAMES, "frozen_camera": frozen, "blank_camera": blank}
    found = statistics_of(*(episode_of(FORMS[form](own)).replace(id=name) for name, own in episodes.items()))
    assert {kind: own["ids"] for kind, own in found["suspects"].items()} == {kind: [kind] for kind in [*episodes][1:]}


def test_a_nan_in_a_camera_is_found():
    frames = first(FRAMES).astype(np.float32)
    frames[3, 1, 2, 2] = np.nan
    assert statistics_of(episode_of(frames))["suspects"]["non_finite"]["evidence"][0]["step"] == 3


@every_form
def test_files_hold_the_same_values_or_are_refused(form):
    episode = episode_of(FORMS[form](FRAMES))
    if form in ("plain", "channels_first", "floats"):
        stored = operations.encode_images(episode).steps["observation"]["image"]
        np.testing.assert_array_equal(stored, FRAMES, strict=True)
        return
    for encoding in ("png", "jpeg"):
        with pytest.raises(UsageError, match="floats up to 1" if "fractions" in form else "stacks of frames"):
            operations.encode_images(episode, encoding)


def test_the_remedy_for_fractions_works():
    episode = operations.set_field(
        episode_of(FORMS["fractions"](FRAMES)), "observation/image", "(observation.image * 255 + 0.5) // 1"
    )
    np.testing.assert_array_equal(operations.encode_images(episode).steps["observation"]["image"], FRAMES, strict=True)
    with pytest.raises(UsageError, match="a file holds whole numbers"):
        operations.encode_images(episode_of(FRAMES + 0.5))


def test_stated_roles_are_obeyed(out):
    write_episodes([episode_of(FRAMES, grid=FRAMES, range=DEPTH, mask_view=DEPTH)], out)
    roles = {"observation/grid": "none", "observation/range": "depth", "observation/mask_view": "camera"}
    episodes = open_episodes(out).apply(role=roles)
    resized = operations.resize_images(episodes[0], 16, 20, method="bilinear")
    stored = operations.encode_images(resized, "jpeg", ["observation", "observation/range"])
    sample = episodes.samples(["observation"], size=(16, 20))[0]
    by_name = {name: sample[f"observation/{name}"] for name in ("grid", "range", "mask_view")}
    for seen in (by_name, {name: stored.steps["observation"][name][0] for name in by_name}):
        np.testing.assert_array_equal(seen["grid"], FRAMES[0])
        assert (seen["range"].shape, np.unique(seen["range"]).tolist()) == ((16, 20), [3, 200])
    np.testing.assert_array_equal(by_name["mask_view"], smaller(DEPTH)[0])
    assert "observation/grid" not in {
        *_pictures.cameras_of(block_of(episodes[0])),
        *statistics_of(episodes[0])["frames"],
    }
    with pytest.raises(UsageError, match="has the role none"):
        operations.resize_images(episodes[0], 16, 20, "observation/grid")


def test_a_narrowed_resize_still_changes_a_wanted_camera_of_any_name():
    fields, (resize,) = _unused.only_for(["front"], [ResizeImages(16, 20)])
    (block,) = resize.apply(block_of(Episode({"front": FRAMES, "back": FRAMES})))
    assert "front" in fields and "back" not in fields
    np.testing.assert_array_equal(block.columns["front"], smaller(FRAMES))
    assert block.columns["back"].shape == FRAMES.shape


@pytest.mark.parametrize(
    ("form", "cause"), [("channels_first", r"\[3\] in .* \[3, H, W\] in"), ("fractions", "up to 1 in")]
)
def test_samples_refuse_a_camera_in_two_forms(form, cause, tmp_path):
    write_episodes([episode_of(FRAMES)], tmp_path / "a")
    write_episodes([episode_of(FORMS[form](FRAMES))], tmp_path / "b")
    with pytest.raises(UsageError, match=cause):
        open_episodes([tmp_path / "a", tmp_path / "b"]).samples(["observation"], size=(16, 20))
