"""Samples after any steps are those of a converted copy, and read only the frames that are drawn."""

import contextlib
import itertools
import pickle
import random
import re
import shutil

import h5py
import numpy as np
import pytest
from formats import handmade
from read.test_samples import CAMERA, assert_same, check
from support import EXAMPLE, ROOT, expects

from beam_envlog import DamageError, Episode, UsageError, open_episodes, write_episodes
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._model._images import EncodedImage
from beam_envlog._system._scratch import ScratchFile
from beam_envlog._video import _frames
from beam_envlog.operations import encode_images

WRIST = "observation/images/wrist"
pytestmark = pytest.mark.filterwarnings("ignore:.*(are slow|LeRobot's policies):beam_envlog.DataWarning")


def filmed(first, cameras=("top",), count=3, fps=10, **more):
    """Its actions count the rows from `first`, as those of `handmade` do."""
    rng = np.random.default_rng(first)
    for number in range(count):
        rows = np.float32(first + 16 * number + np.arange(7 + number))
        vectors = np.stack([rows, -np.ones_like(rows)], 1)
        images = {name: rng.integers(0, 255, (len(rows), 64, 64, 3), np.uint8) for name in cameras}
        observations = {"images": images, "state": vectors, **{k: make(len(rows)) for k, make in more.items()}}
        metadata = {"task": f"task {number % 2}", "take": number}
        yield Episode.from_rollout(observations, vectors[:-1], id=f"{first}/{number}", metadata=metadata, fps=fps)


def aloha(folder, cameras_by_file):
    folder.mkdir()
    for number, (cameras, episode) in enumerate(zip(cameras_by_file, filmed(200, ("top", "wrist"), 9))):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            seen = episode.steps["observation"]
            file.update({"action": seen["state"], "observations/qpos": seen["state"]})
            file.update({f"observations/images/{name}": seen["images"][name] for name in cameras})
    return folder


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    """Video, raw pixels and PNG files, with and without locators and filler, and with steps of their own."""
    folder = tmp_path_factory.mktemp("mix")
    handmade.build(folder / "video", lengths=(9, 7, 8, 6), video={"g": "4", "bf": "2", "b_strategy": "0"})
    aloha(folder / "aloha", [("top", "wrist"), ("top",), ("top", "wrist")])
    pngs = [encode_images(episode, "png") for episode in filmed(100, ("front", "wrist"), fps=20)]
    write_episodes(pngs, folder / "rlds", format="tfrecord")
    write_episodes(filmed(300, ("top", "wrist")), folder / "table")
    (folder / "mix.yaml").write_text(
        """
sources:
  - path: video
    steps:
      - set: metadata/take=number
  - path: aloha
    steps:
      - source-fps: 10
      - rename: observation/qpos=observation/state
      - set: metadata/take=number
  - path: rlds
    steps:
      - rename: observation/images/front=observation/images/top
      - resample: 10
  - table
steps:
  - fill: observation/images/wrist
"""
    )
    return folder


def halves(episode):
    middle = episode.num_steps // 2
    return [episode.slice(0, middle), episode.slice(middle)] if middle > 1 else episode


def doubled_state(episode):
    seen = episode.steps["observation"]
    swapped = {**seen["images"], "top": seen["images"]["wrist"], "wrist": seen["images"]["top"]}
    return episode.with_steps(observation={**seen, "images": swapped, "state": 2 * seen["state"]})


STEPS = [
    {"trim": "action[:, 0] % 16 > 1"},
    {"keep_steps": "action[:, 0] % 3 != 1"},
    {"every": 2},
    {"cut_at": "action[:, 0] % 5 == 2"},
    {"end_at": "action[:, 0] % 8 == 5"},
    {"drop_filler": True},
    {"where": "number != 1"},
    {"top": "70%", "by": "num_steps"},
    {"set": f"{CAMERA}=shift(observation.images.top, 2)"},
    {"set": f"{WRIST}=shift(observation.images.top, -1)"},
    {"set": f"{CAMERA}=observation.images.top[:, 4:, 2:]"},
    {"set": "action=action + 1"},
    {"resize": "32x40"},
    {"images": "png"},
    {"map": halves},
    {"map": doubled_state},
]


def by_position(episodes, samples):
    """A copy numbers its episodes anew."""
    lengths = [episode.num_steps - (episode.final_step == "filler") for episode in episodes]
    positions = np.repeat(np.arange(len(lengths)), lengths)
    return [sample | {"episode_index": position} for sample, position in zip(samples, positions, strict=True)]


@pytest.mark.parametrize("seed", range(8))
def test_samples_after_random_steps_are_those_of_a_copy(seed, mix, tmp_path):
    rng, episodes = random.Random(seed), open_episodes(recipe=mix / "mix.yaml")
    for step in rng.sample([STEPS[seed], STEPS[-1 - seed], *rng.sample(STEPS, seed % 3)], 2 + seed % 3):
        episodes = episodes.apply(**step)
    size = (24, 24) if seed % 2 else None
    write_episodes(episodes.apply(resize="24x24") if size else episodes, tmp_path / "copy", format="parquet")
    request = {CAMERA: [-2, 0, 1], WRIST: 0, f"{WRIST}_is_null": 0, "observation/state": 0, "action": range(4)}
    request |= {"source": 0, "metadata/take": 0}
    copy = open_episodes(tmp_path / "copy")
    expected = list(copy.samples(request, scratch_bytes=0))
    for scratch_bytes, cache_bytes in ((None, None), (0, 0), (200_000, None)):
        samples = episodes.samples(request, size=size, scratch_bytes=scratch_bytes, cache_bytes=cache_bytes)
        order = rng.sample(range(len(samples)), len(samples))
        shuffled = dict(zip(order, samples.__getitems__(order)))
        for given in (map(shuffled.get, range(len(samples))), samples):
            for found, wanted in zip(by_position(copy, given), expected, strict=True):
                assert_same(found, wanted)


def test_the_example_recipe_gives_its_episodes():
    episodes = open_episodes(recipe=ROOT / "examples/merge/recipe.yaml")
    check(episodes, {"observation/images/front": [-1, 0], WRIST: 0, "action": range(3)}, range(0, 2000, 97))


def test_no_frame_is_read_before_it_is_drawn(tmp_path, monkeypatch):
    episodes = open_episodes(handmade.build(tmp_path, video={"g": "1"}))
    episodes = episodes.apply(resize="32x32").apply(map=halves).apply(every=2).apply(resize="64x64")
    decoded, frame = [], _frames._Cursor.frame
    monkeypatch.setattr(_frames._Cursor, "frame", lambda own, number: decoded.append(number) or frame(own, number))
    samples = episodes.samples([CAMERA, "action"])
    assert not decoded
    for sample in (samples[4], samples[4], samples[9]):
        assert handmade.number_in(sample[CAMERA]) == sample["action"][0]
    assert len(decoded) == 2


def test_raw_pictures_and_files_stay_unread(mix, monkeypatch):
    episodes = open_episodes([mix / "rlds"]).apply(resize="8x8").apply(map=halves)
    with monkeypatch.context() as patch:
        patch.delattr(EncodedImage, "picture")
        episodes.samples([WRIST])
    episodes, frames = open_episodes(mix / "aloha").apply(every=2), []
    blocks = EpisodeRange.read

    def noted(own, options, cached=False):
        frames.extend([own.count] * options.enters(("observation", "images", "top")))
        return blocks(own, options, cached)

    monkeypatch.setattr(EpisodeRange, "read", noted)
    assert episodes.samples([CAMERA])[-1][CAMERA].shape == (64, 64, 3)
    assert frames == [1]  # The first episode shows what the source has.


def dimmed(episode):
    with contextlib.suppress(Exception):
        return episode.with_steps(observation={"top": episode.steps["observation"]["images"]["top"] // 2})
    return episode


@pytest.mark.parametrize(
    "step",
    [{"map": dimmed}, {"set": "dim=observation.images.top // 2"}, {"stack_frames": 2}, {"window": 2}],
    ids="".join,
)
def test_a_step_that_needs_pixels_is_refused(step, mix):
    episodes = open_episodes(mix / "table").apply(**step)
    command = re.escape(f"beam-envlog convert {mix / 'table'} -o OUT")
    with pytest.raises(UsageError, match=rf"needs the values of observation/images/(top|wrist) .*{command}"):
        episodes.samples(["action"])
    (batch,) = episodes.sample_batches(99, 1, epochs=1)
    assert len(batch["action"]) == sum(episode.num_steps for episode in episodes)


def test_the_refusal_names_the_recipe(mix, tmp_path):
    (recipe := tmp_path / "a.yaml").write_text(f"sources: [{mix / 'table'}]\nsteps:\n  - stack-frames: 2\n")
    with pytest.raises(UsageError, match=r"a\.yaml:3: stack 2 .* convert --recipe \S*a\.yaml -o OUT"):
        open_episodes(recipe=recipe).samples(["action"])


def test_filters_may_look_at_pictures(mix):
    episodes = open_episodes(mix / "table").apply(every=2)
    level = np.median([episode.steps["observation"]["images"]["top"].mean() for episode in episodes])
    assert len(check(episodes.apply(where=f"mean(observation.images.top) > {level + 1e-6}"), {CAMERA: 0})) in (3, 4)
    assert len(check(episodes.apply(dedupe=True), {CAMERA: 0})) == 11


def test_raw_fields_keep_their_layout_and_are_never_passed_over(tmp_path):
    rng = np.random.default_rng(0)
    more = {"cam": lambda n: rng.integers(0, 255, (n, 3, 40, 48), np.uint8), "cloud": lambda n: rng.random((n, 600, 3))}
    write_episodes(filmed(0, **more), tmp_path / "a", format="tfrecord")
    episodes = open_episodes(tmp_path / "a").apply(every=2)
    samples = check(episodes.apply(resize="16x20"), {"observation/cam": [0, 1], "observation/cloud": 0})
    assert samples[0]["observation/cam"].shape == (2, 3, 16, 20)
    statistics = {name: {"mean": [1, 1], "std": [2, 2]} for name in ("observation/state", "action")}
    statistics["observation/cloud"] = {"mean": [1, 1, 1], "std": [2, 2, 2]}
    (file := tmp_path / "stats.json").write_text(str({"fields": statistics}).replace("'", '"'))
    with pytest.raises(UsageError, match="needs the values of observation/cloud"):
        episodes.apply(normalize=file).samples(["observation/cloud"])
    check(episodes.apply(drop="observation/cloud").apply(normalize=file), {CAMERA: 0, "action": 0})


@pytest.mark.parametrize("source", ["video", "aloha", "table", EXAMPLE])
def test_pieces_that_reading_cuts(source, mix):
    episodes = open_episodes(mix / source, max_episode_steps=4, episodes=(0, 3))
    check(episodes, {"action": [0, 1]} | ({"observation": 0} if source == EXAMPLE else {CAMERA: [0, 1]}))


def test_picks_and_other_processes(mix, monkeypatch):
    episodes = open_episodes(mix / "table").apply(map=halves)
    check(episodes[[4, 1, 4]], {CAMERA: 0, "action": [0, 1]})
    check(open_episodes(mix / "table").apply(cut_at="action[:, 0] % 4 == 1")[1::2], {WRIST: 0})
    samples, local = (
        episodes.samples([CAMERA, "action"]),
        episodes.apply(map=lambda own: own).samples([CAMERA, "action"]),
    )
    assert_same(pickle.loads(pickle.dumps(local))[5], samples[5])
    monkeypatch.setattr(ScratchFile, "at", lambda address: None)  # This stands in for another machine.
    for found, expected in zip(pickle.loads(pickle.dumps(samples)), samples, strict=True):
        assert_same(found, expected)
    with pytest.raises(UsageError, match="cannot be pickled"):
        pickle.loads(pickle.dumps(local))[5]


def actions(episodes, **options):
    """The first number of each action, which both ways of sampling must agree on."""
    sampled = sorted(sample["action"][0] for sample in episodes.samples(["action"]))
    batches = episodes.sample_batches(4, 1, epochs=1, mask=True, **options)
    assert sampled == sorted(value for own in batches for value in own["action"][own["mask"]][:, 0])
    return sampled


def test_held_out_splits_are_those_after_the_steps(tmp_path):
    for name, first in (("a", 0), ("b", 100)):
        first, second = filmed(first, count=2)
        write_episodes([first.replace(split="train"), second.replace(split="val")], tmp_path / name)
    episodes = open_episodes(tmp_path / "a").apply(every=2)
    assert actions(episodes) == [0, 2, 4]
    assert actions(episodes[1:]) == actions(episodes.apply(where="split == 'val'")) == [16, 18, 20, 22]
    assert actions(episodes.apply(map=lambda own: own.replace(split="train" if own.index else "val"))) == [
        16,
        18,
        20,
        22,
    ]
    with pytest.raises(UsageError, match="picked by position"):
        episodes[[0, 1]].samples(["action"])
    (recipe := tmp_path / "a.yaml").write_text(
        "sources:\n  - path: a\n    steps:\n      - where: split == 'val'\n  - b\n"
    )
    assert actions(open_episodes(recipe=recipe)) == [*range(16, 23), *range(100, 106)]


def test_learners_share_the_pieces_of_episodes(mix):
    episodes = (
        open_episodes(mix / "video")
        .apply(cut_at="action[:, 0] % 2 == 1")
        .apply(drop_filler=True)[[0, 1, 2, 2, 3, 6, 7]]
    )
    shares = [episodes.sample_batches(1, 1, epochs=1, share=(rank, 2)) for rank in range(2)]
    found = [(own["action"][0, 0, 0], own["observation"]["images"]["top"][0, 0]) for own in itertools.chain(*shares)]
    assert sorted(action for action, _ in found) == actions(episodes)
    assert all(handmade.number_in(frame) == action for action, frame in found)


@expects("is damaged")
def test_damage_after_steps(mix, tmp_path):
    sorted(shutil.copytree(mix / "video", tmp_path / "a").rglob("*.mp4"))[1].unlink()
    samples = open_episodes(tmp_path / "a").apply(every=2).samples([CAMERA])
    assert handmade.number_in(samples[6][CAMERA]) == 18
    with pytest.raises(DamageError, match=r"file-001\.mp4: missing"):
        samples[-1]
    episodes = open_episodes(tmp_path / "a", skip_damaged=True).apply(every=2)
    assert (len(episodes.samples([CAMERA])), len(episodes.samples(["action"]))) == (13, 16)


def test_unlike_sources_are_judged_after_the_steps(tmp_path):
    for name, fps, names in (("a", 10, ["x", "y"]), ("b", 20, ["u", "v"])):
        write_episodes([own.replace(names={"action": names}) for own in filmed(0, (), 1, fps)], tmp_path / name)
    episodes, request = open_episodes(tmp_path), {"observation/state": range(2)}
    for attempt in (lambda own: own.samples(request), lambda own: own.apply(drop="action").sample_batches(1, 2)):
        with pytest.raises(UsageError, match=r"different rates: 5 in .*a, 10 in .*apply\(resample=5\)"):
            attempt(episodes.apply(every=2))
        attempt(episodes.apply(resample=10))
    for own in (episodes, episodes.apply(resample=10)):
        with pytest.raises(UsageError, match=r"action has \[u, v\] in .*b, and \[x, y\]"):
            own.samples(["action", "source"])
        samples = own.samples(["action"], normalize="standard", per_source=True)
        ((rows, small),) = samples._lots(np.arange(len(samples)))
        numbers = samples._meanings.numbers[samples._episodes_of(rows)]
        meanings = [samples._meanings.each[number] for number in numbers]
        assert [meaning.source for meaning in meanings] == [sample["source"] for sample in samples]
        assert [meanings[at].legend.note("action").dimensions for at in (0, -1)] == [("x", "y"), ("u", "v")]
        assert meanings[0].roles == {"observation/state": "state", "action": "action"}
        assert small["action"].tolist() == [sample["action"].tolist() for sample in samples]


def test_dimensions_that_steps_leave_in_other_orders_are_aligned(tmp_path):
    write_episodes(filmed(0, (), 2), tmp_path / "a")
    episodes = open_episodes(tmp_path / "a").apply(
        map=lambda e: e.replace(names={"action": ["xy", "yx"][:: 1 - 2 * e.index]})
    )
    assert episodes.samples(["action"])[-1]["action"].tolist() == [-1, 22]


def test_steps_that_leave_nothing_are_refused():
    episodes = open_episodes(EXAMPLE).apply(every=2)
    for own in (episodes.apply(where="num_steps < 0"), episodes[:0]):
        with pytest.raises(UsageError, match="no episodes"):
            own.samples(["action"])
        with pytest.raises(UsageError, match="no episodes"):
            own.sample_batches(1, 2)
