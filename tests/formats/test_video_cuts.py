"""A cut video gives the pixels that decoding the whole gives, whatever its codec, key frames and B-frames."""

import random
import warnings

import av
import numpy as np
import pytest
from formats.handmade import CAMERA, FPS, LIST, build, decoded, load, number_in, read
from formats.robots import robot
from support import cli, expects
from updating import update

from beam_envlog import DataWarning, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify


def x264(keys, b, more=""):
    return {"codec": "libx264", "g": keys, "bf": b, "x264-params": f"b-adapt=0:scenecut=0{more}"}


def x265(keys, b, more=""):
    # On a picture that is one block wide, x265 now and then encodes a wrong frame.
    fixed = "b-adapt=0:lossless=1:log-level=none:pools=none:frame-threads=1:ctu=16"
    return {"codec": "libx265", "x265-params": f"keyint={keys}:bframes={b}:{fixed}{more}"}


CODECS = {
    "h264": x264,
    "open h264": lambda keys, b: x264(keys, b, ":open-gop=1"),
    "hevc": lambda keys, b: x265(keys, b, ":open-gop=0"),
    "open hevc": x265,
    "mpeg4": lambda keys, b: {"codec": "mpeg4", "g": keys, "bf": b},
    "av1": lambda keys, _: {"codec": "libsvtav1", "g": keys, "preset": "12"},
}


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("SVT_LOG", "1")


def pixels(episode):
    return episode.steps["observation"]["images"]["top"]


def by_their_times(folder):
    """Each episode's frames as LeRobot finds them, without this package."""
    found = []
    for entry in load(folder / LIST["v3.0"]):
        file, start, stop = (
            entry[f"videos/{CAMERA}/{name}"] for name in ("file_index", "from_timestamp", "to_timestamp")
        )
        with av.open(folder / f"videos/{CAMERA}/chunk-000/file-{file:03d}.mp4") as container:
            frames = list(container.decode(video=0))
        assert [round(frame.time * FPS, 3) for frame in frames] == list(range(len(frames)))
        found.append([own.to_ndarray(format="rgb24") for own in frames[round(start * FPS) : round(stop * FPS)]])
    return found


def random_cuts(codec, seed, folder):
    rng = random.Random(f"{codec}{seed}")
    lengths, keys = [rng.randint(1, 15) for _ in range(4)], rng.choice([1, 2, 3, 5, 30])
    video = CODECS[codec](str(keys), str(rng.choice([0, 1, 3])))
    kept = []
    for episode in open_episodes(build(folder, rng.choice(list(LIST)), lengths, video=video)):
        start = rng.choice([0, *[rng.randrange(episode.num_steps)] * 2])
        kept.append(episode.slice(start, rng.choice([episode.num_steps, rng.randint(start + 1, episode.num_steps)])))
    rng.shuffle(kept)
    return kept, keys, rng.choice([1, 3])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("codec", CODECS)
def test_every_cut_gives_the_frames_that_decoding_gives(codec, seed, tmp_path, out):
    kept, keys, shards = random_cuts(codec, seed, tmp_path / "source")
    # A key frame of an open group cannot follow another episode, so such a cut may be encoded.
    with warnings.catch_warnings(action="ignore" if "open" in codec else "error"):
        write_episodes(kept, out, format="lerobot", num_shards=shards)
    wanted = {episode.id: pixels(episode) for episode in kept}
    assert sorted(read(out)[0]) == sorted(episode.steps["action"][:, 0].tolist() for episode in kept)
    samples = iter(open_episodes(out).samples(["observation/images/top"]))
    for episode, theirs in zip(open_episodes(out), by_their_times(out), strict=True):
        ours = [next(samples)["observation/images/top"] for _ in range(episode.num_steps)]
        for found in (pixels(episode), theirs, ours):
            assert np.abs(wanted[episode.id].astype(int) - found).max() <= 6 * ("open" in codec)
    assert len(decoded(out)) <= sum(own.num_steps + keys - 1 + 3 for own in kept)
    assert [own.problems for own in verify(out)] == [[]]


@expects("encoded again", "in several codecs")
@pytest.mark.parametrize("seed", range(8, 11))
@pytest.mark.parametrize("codec", CODECS)
def test_version_2_has_no_frame_but_those_of_the_rows(codec, seed, tmp_path, out):
    kept, _, shards = random_cuts(codec, seed, tmp_path / "source")
    write_episodes(kept, out, format="lerobot", num_shards=shards, lerobot_version="2.1")
    assert decoded(out) == [number for numbers in read(out)[0] for number in numbers]
    wanted = {episode.id: pixels(episode) for episode in kept}
    assert max(np.abs(wanted[own.id].astype(int) - pixels(own)).max() for own in open_episodes(out)) <= 6


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    """As LeRobot encodes it."""
    folder = tmp_path_factory.mktemp("filmed")
    write_episodes([robot(0, 12, {"top": (64, 64, 3)})], folder, format="lerobot", fps=FPS, video="av1")
    return open_episodes(folder)


def test_version_2_encodes_only_the_frames_before_the_next_key_frame(filmed, out):
    with pytest.warns(DataWarning, match="the frames around them: 1\\b"):
        write_episodes([filmed[0].slice(3, 9)], out, format="lerobot", lerobot_version="2.1")
    assert np.array_equal(pixels(open_episodes(out)[0])[1:], pixels(filmed[0])[4:9])
    assert np.abs(pixels(open_episodes(out)[0])[0].astype(int) - pixels(filmed[0])[3]).mean() < 1


@pytest.mark.parametrize(("shift", "encoded"), [(3, 3), (-3, 0)])
def test_a_shift_encodes_at_most_the_frames_that_it_repeats(shift, encoded, filmed, out):
    with warnings.catch_warnings(record=True, action="always") as caught:
        write_episodes(
            filmed.apply(set=f"observation/images/top=shift(observation.images.top, {shift})"), out, format="lerobot"
        )
    assert [f"around them: {encoded}." in str(own.message) for own in caught] == [True] * bool(encoded)
    wanted, found = pixels(filmed[0])[(np.arange(12) + shift).clip(0, 11)], pixels(open_episodes(out)[0])
    assert np.array_equal(found[: 12 - encoded], wanted[: 12 - encoded])
    assert np.abs(wanted.astype(int) - found).mean(axis=(1, 2, 3)).max() < 1


@pytest.mark.parametrize(
    ("flags", "first_episodes"),
    [
        (["--trim", "steps.timestamp > 0.15", "--shuffle"], [[2, 3, 4]]),
        (["--cut-at", "action[:, 0] == 1"], None),
        (["--end-at", "action[:, 0] == 1"], [[0, 1]]),
        (["--max-episode-steps", 3], [[0, 1, 2], [3, 4]]),
    ],
)
def test_the_flags_that_cut_encode_nothing(flags, first_episodes, tmp_path, out):
    source = build(tmp_path / "source", video=x264("30", "3"))
    cli("convert", source, "-o", out, "--format", "lerobot", "--video", "copy", *flags)
    found = [numbers for numbers in sorted(read(out)[0]) if numbers[0] < 16]
    assert found == first_episodes if first_episodes else (len(found), sum(map(len, found))) == (2, 5)
    frames = {number_in(frame): frame for episode in open_episodes(source) for frame in pixels(episode)}
    assert all(np.array_equal(frame, frames[number_in(frame)]) for own in open_episodes(out) for frame in pixels(own))


@pytest.mark.parametrize("removed", [[0], [1], [0, 3], [5]])
def test_an_update_removes_an_episode_with_its_hidden_frames(removed, tmp_path, out):
    source = open_episodes(build(tmp_path / "source", "v2.1", video=x264("30", "3")))
    kept = [own.slice(2, own.num_steps - 1) for own in source]
    write_episodes(kept, out, format="lerobot")
    update(out, removed=removed, format="lerobot")
    left = [own for number, own in enumerate(kept) if number not in removed]
    assert all(map(np.array_equal, by_their_times(out), map(pixels, left)))
    assert {number // 16 for number in decoded(out)} == set(range(6)) - set(removed)


def test_the_statistics_of_a_cut_are_of_its_own_frames(tmp_path, out):
    levels = np.repeat(np.uint8([255, 40, 80]), [3, 100, 100])
    camera = np.broadcast_to(levels.reshape(-1, 1, 1, 1), (203, 16, 16, 3))
    episode = robot(0, 203, {})
    episode = episode.replace(steps=episode.steps | {"observation": episode.steps["observation"] | {"top": camera}})
    write_episodes([episode], tmp_path / "whole", format="lerobot", fps=FPS, video="lossless")
    write_episodes([open_episodes(tmp_path / "whole")[0].slice(3, 203)], out, format="lerobot")
    found = load(out / "meta/stats.json")[CAMERA]
    assert [round(found[name][0][0][0] * 255) for name in ("min", "max")] == [40, 80]
    assert found["mean"][0][0][0] * 255 == pytest.approx(60, abs=1)
