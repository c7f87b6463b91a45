"""Samples equal plain indexing of `episode.steps`, in every format."""

import contextlib
import os
import pickle
import shutil
import warnings

import h5py
import numpy as np
import pytest
from formats import handmade
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from read.test_rows import READ_ALONE, READ_WHOLE
from support import (
    EXAMPLE,
    LOGS,
    PUBLIC,
    expects,
    flip,
    lerobot,
    minari,
    needs_public,
    recorded,
    rlds,
    shard_file,
    write,
)

from beam_envlog import DamageError, DataWarning, Episode, Error, UsageError, open_episodes, write_episodes
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._model import _columns, _tree
from beam_envlog._training import _fields
from beam_envlog._video import _frames
from beam_envlog.operations import encode_images, resize_images

CAMERA = "observation/images/top"


def columns_of(episode):
    return {name: _tree.get(episode.steps, path) for path, name in _tree.column_names(episode.steps).items()}


def indexed(episode, columns, request, step):
    """One sample, by the rules in the manual."""
    sample = {"episode_index": episode.index, "step_index": step}
    for name, offsets in request.items():
        is_filler = episode.final_step == "filler" and _tree.is_within(name, episode._block.legend.action_fields)
        last, column = episode.num_steps - 1 - is_filler, columns.get(name, np.full(episode.num_steps, None))
        wanted = step + np.array(offsets)
        sample[name] = column[np.clip(wanted, 0, last)]
        if wanted.ndim:
            sample[f"{name}_is_pad"] = (wanted < 0) | (wanted > last)
    return sample


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        # Rows that are ragged in their episode may happen to be regular in a window.
        is_ragged = isinstance(value, np.ndarray) and value.dtype.hasobject
        pair = (list(found[name]), list(value)) if is_ragged else (found[name], value)
        assert _columns.equal(*pair), name
        assert not isinstance(value, np.generic) or found[name].dtype == value.dtype, name


def check(episodes, request=None, positions=None, **options):
    whole = [(episode, columns_of(episode)) for episode in episodes]
    request = request or dict.fromkeys(whole[0][1], (-1, 0, 2))
    rows = [(*own, step) for own in whole for step in range(own[0].num_steps - (own[0].final_step == "filler"))]
    samples = episodes.samples(request, **options)
    assert len(samples) == len(rows)
    positions = range(len(rows)) if positions is None else [position % len(rows) for position in positions]
    for position, among_others in zip(positions, samples.__getitems__(positions)):
        episode, columns, step = rows[position]
        assert_same(samples[position], expected := indexed(episode, columns, request, step))
        assert_same(among_others, expected)
    return samples


def cameras(count=3, side=48, **metadata):
    rng = np.random.default_rng(0)
    for length in range(3, 3 + count):
        observations = {"top": rng.integers(0, 255, (length + 1, side, side, 3), np.uint8), "x": rng.random(length + 1)}
        actions = rng.random((length, 2), np.float32)
        yield Episode.from_rollout(observations, actions, rng.random(length), terminated=True, metadata=metadata)


def written(format, encoding=None, **options):
    def make(path):
        episodes = [encode_images(episode, encoding) if encoding else episode for episode in cameras(task="go")]
        write_episodes(episodes, path := path.with_suffix(""), format=format, **options)
        return path

    return make


def robomimic_with_camera(path):
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(cameras()):
            demo, seen = file.create_group(f"data/demo_{number}"), episode.steps["observation"]["top"]
            demo.create_dataset("obs/top", data=seen[:-1], compression="gzip" if number else None)
            demo.update({"next_obs/top": seen[1:], "actions": episode.steps["action"][:-1]})
    return path


def video(version, **options):
    return lambda path: handmade.build(path.with_suffix(""), version, video=options)


LOCATED = {
    "rlds-jpeg": written("tfrecord", "jpeg"),
    "rlds-raw": written("tfrecord"),
    "minari-jpeg": written("minari", "jpeg"),
    "minari-raw": written("minari"),
    "lerobot-jpeg": written("lerobot", "jpeg", fps=10, video="copy"),
    "lerobot-lossless": written("lerobot", fps=10, video="lossless"),
    "robomimic-camera": robomimic_with_camera,
    "h264": video("v3.0"),
    "h264-reordered": video("v3.0", g="6", bf="3", b_strategy="0", sc_threshold="0"),
    "h264-open": video("v3.0", **{"x264-params": "open-gop=1:keyint=6:bframes=3:b-adapt=0:scenecut=0"}),
    "h264-v2.1": video("v2.1", g="4", bf="2", b_strategy="0"),
}
SOURCES = {
    **READ_ALONE,
    **READ_WHOLE,
    **LOCATED,
    **{log.name: log for log in LOGS if log.parent.name.endswith("1.2")},
    "parquet-png": written("parquet", "png"),
    "unlike": [EXAMPLE, lerobot("v30_video"), minari("reach-v0"), rlds("robot")],
}
OFFSETS = st.integers(-3, 3) | st.lists(st.integers(-9, 9), min_size=1, max_size=4)


@pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_samples_equal_plain_indexing(name, tmp_path):
    source = SOURCES[name]
    episodes = open_episodes(source(tmp_path / "a.hdf5") if callable(source) else source)
    splits = " and split != 'none'" * any(e.split for e in episodes)
    episodes = episodes.where(f"num_steps > 1{splits}")  # Where it names the splits, all are sampled.
    if not len(episodes):
        pytest.skip("it has no action")

    @settings(max_examples=4, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def holds(data):
        chosen = episodes[data.draw(st.lists(st.integers(-len(episodes), len(episodes) - 1), min_size=1, max_size=4))]
        names = sorted({name for episode in chosen for name in columns_of(episode)})
        request = data.draw(st.dictionaries(st.sampled_from(names), OFFSETS, min_size=1))
        request = {name: own for name, own in request.items() if not any(n.startswith(f"{name}/") for n in names)}
        positions = data.draw(st.lists(st.integers(-30, 30), min_size=1, max_size=6))
        cache_bytes = data.draw(st.sampled_from([0, None]))
        check(chosen, request, [0, -1, *positions], cache_bytes=cache_bytes, uneven=list(request))

    holds()
    check(episodes[:2], positions=range(-8, 8), cache_bytes=0)


@expects("LeRobot's policies")
@pytest.mark.parametrize("name", LOCATED)
def test_a_picture_is_read_without_its_episode(name, tmp_path, monkeypatch):
    episodes = open_episodes(LOCATED[name](tmp_path / "a.hdf5"))
    monkeypatch.delattr(EpisodeRange, "read_rows")
    samples = check(episodes, cache_bytes=0)
    monkeypatch.delattr(EpisodeRange, "read")
    if os.path.isdir("/proc"):  # A spawned worker shares what has been read.
        assert_same(pickle.loads(pickle.dumps(samples))[-1], samples[-1])


@needs_public
@pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
@pytest.mark.parametrize(
    "name", ["g1_footage", "groot_demo", "rlds_tfds_bridge", "d4rl", "robomimic", "tfds_locomotion"]
)
def test_other_peoples_files(name):
    check(open_episodes(PUBLIC / name)[-1:], positions=[0, 1, 2, 17, 100, -2, -1], cache_bytes=0)


def test_groups_tasks_and_sizes():
    episodes = open_episodes(lerobot("v30_video"))
    sample = episodes.samples({"observation": 0, "observation/images": [-1, 0], "task": 0}, size=(20, 30))[1]
    resized = columns_of(resize_images(episodes[0], 20, 30))
    pictures = [name for name in resized if name.startswith("observation/images/")]
    assert pictures
    assert all(np.array_equal(sample[name], resized[name][:2]) for name in pictures)
    assert np.array_equal(sample["observation/state"], resized["observation/state"][1])
    assert sample["task"] == resized["task"][1]


def test_the_task_is_found_wherever_it_is_kept(tmp_path):
    first, second = cameras(2)
    write_episodes([first.replace(metadata={"language_instruction": "pour"})], tmp_path / "a")
    write_episodes([second.with_steps(instruction=["wipe"] * second.num_steps)], tmp_path / "b")
    assert [sample["task"] for sample in open_episodes(tmp_path).samples(["task"])] == ["pour"] * 3 + ["wipe"] * 4


def test_only_the_frames_that_are_asked_for_are_decoded(tmp_path, monkeypatch):
    samples = open_episodes(handmade.build(tmp_path)).samples({CAMERA: [-4, 0, 0]}, scratch_bytes=0)
    packets, opened = _frames.Clip.packets, []
    monkeypatch.setattr(_frames.Clip, "packets", lambda clip, start: opened.append(len(clip)) or packets(clip, start))
    sample = samples[5 + 7 + 6 + 4 + 6]
    assert list(map(handmade.number_in, sample[CAMERA])) == [66, 70, 70]
    assert opened == [1, 1]


def test_changing_a_sample_changes_no_other(tmp_path):
    for source in (recorded("jagged"), written("tfrecord", "jpeg")(tmp_path / "a"), EXAMPLE):
        with warnings.catch_warnings(action="ignore"):
            samples = open_episodes(source).samples({"observation": 0, "action": [0, 1]})
        before = pickle.loads(pickle.dumps(sample := samples[0]))
        for value in sample.values():
            for numbers in _columns.numbers_in(value) if isinstance(value, np.ndarray) else ():
                numbers[...] = 1
        assert_same(samples[0], before)


def test_checksums_stay_checked(tmp_path):
    samples = open_episodes(folder := written("tfrecord", "jpeg")(tmp_path / "a")).samples(["observation"])
    (file,) = folder.rglob("*.tfrecord*")
    status = file.stat()
    flip(file, file.read_bytes().index(b"\xff\xd8") + 900)
    with pytest.raises(Error, match=r"(replaced|changed or touched) after it was opened"):
        samples[0]
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DamageError, match=r"tfrecord.*fails its checksum"):
        samples[0]
    assert samples[1]["step_index"] == 1


@expects("Episode [345] .* is damaged")
def test_damage_fails_only_its_own_samples_or_is_left_out(tmp_path):
    sorted(handmade.build(tmp_path).rglob("*.mp4"))[1].unlink()
    samples = open_episodes(tmp_path).samples([CAMERA])
    assert handmade.number_in(samples[6][CAMERA]) == 17
    with pytest.raises(DamageError, match=r"file-001\.mp4: missing"):
        samples[-1]
    assert len(open_episodes(tmp_path).samples(["action"])) == 35
    assert len(open_episodes(tmp_path, skip_damaged=True).samples([CAMERA])) == 18


@pytest.mark.parametrize("lost", range(3))
def test_large_episodes_beside_a_lost_video_give_samples(lost, tmp_path, monkeypatch):
    monkeypatch.setattr(_fields, "_SEARCH_BYTES", 1)
    sorted(handmade.build(tmp_path, "v2.1", lengths=(4, 4, 4)).rglob("*.mp4"))[lost].unlink()
    samples = open_episodes(tmp_path).samples({CAMERA: 0, "action": range(2), "task": 0})
    assert failing_episodes(samples, [4, 4, 4]) == [lost]


def test_without_any_whole_episode_the_damage_is_named(tmp_path):
    for video in list(handmade.build(tmp_path).rglob("*.mp4")):
        video.unlink()
    with pytest.raises(DamageError, match=r"\.mp4: missing"):
        open_episodes(tmp_path).samples([CAMERA])


def failing_episodes(samples, lengths):
    assert len(samples) == sum(lengths)
    failing = set()
    for position, number in enumerate(np.repeat(np.arange(len(lengths)), lengths).tolist()):
        try:
            assert samples[position]["episode_index"] == number
        except DamageError:
            failing.add(number)
    return sorted(failing)


@expects("are slow")
@pytest.mark.parametrize("cache_bytes", [None, 0])
@pytest.mark.parametrize("hit", range(3))
@pytest.mark.parametrize("format", ["tfrecord", "parquet", "robomimic"])
def test_a_flipped_bit_fails_only_its_episode(format, hit, cache_bytes, tmp_path):
    episodes, lengths = list(cameras()), [3, 4, 5]
    if format == "robomimic":
        with h5py.File(source := tmp_path / "a.hdf5", "w") as file:
            for number, episode in enumerate(episodes):
                for name, values in {
                    "obs/top": episode.steps["observation"]["top"],
                    "actions": episode.steps["action"],
                }.items():
                    file.create_dataset(f"data/demo_{number}/{name}", data=values[:-1], fletcher32=True)
    else:
        shards = {"num_shards": 3} if format == "parquet" else {}
        write_episodes(episodes, source := tmp_path / "a", format=format, **shards)
    steps = episodes[hit].steps
    mark = (steps["action"][1] if format == "tfrecord" else steps["observation"]["top"][1, 2, :5]).tobytes()
    (file,) = (own for own in tmp_path.rglob("*") if own.is_file() and mark in own.read_bytes())
    flip(file, file.read_bytes().index(mark))
    if format == "tfrecord":  # The record holds the length too.
        lengths[hit] = 1
    samples = open_episodes(source).samples(["observation/top", "action"], cache_bytes=cache_bytes)
    assert failing_episodes(samples, lengths) == [hit]


def test_a_damaged_shard_of_a_log_fails_only_its_samples(tmp_path):
    for name in "abc":
        shutil.copytree(EXAMPLE, tmp_path / name)
    lengths = [episode.num_steps - 1 for episode in open_episodes(tmp_path)]
    flip(shard_file(tmp_path / "b"), 500)
    damaged = set(range(300)) - set(whole_indices(tmp_path))
    samples = open_episodes(tmp_path).samples(["action"])
    assert damaged
    assert len(samples) == sum(lengths)
    for number, first in enumerate(np.cumsum(lengths) - lengths):
        with pytest.raises(DamageError) if number in damaged else contextlib.nullcontext():
            assert samples[first]["episode_index"] == number


def whole_indices(source):
    with warnings.catch_warnings(action="ignore"):
        return [episode.index for episode in open_episodes(source, skip_damaged=True)]


@expects("are slow", "LeRobot's policies")
@pytest.mark.parametrize("cache_bytes", [None, 0])
@pytest.mark.parametrize("name", ["parquet", "zarr", "rlds-raw", "minari-raw", "robomimic-camera", "lerobot-lossless"])
@pytest.mark.parametrize("offsets", [0, [-1, 0, 1]], ids=["one", "window"])
def test_pictures_are_resized_wherever_they_are_kept(name, cache_bytes, offsets, tmp_path):
    episodes = open_episodes((LOCATED.get(name) or written(name))(tmp_path / "a.hdf5"))
    (camera,) = (own for own in columns_of(episodes[0]) if own.endswith("top") and not own.startswith("next"))
    resized = [(episode, columns_of(resize_images(episode, 20, 30))) for episode in episodes]
    samples = episodes.samples(request := {camera: offsets}, size=(20, 30), cache_bytes=cache_bytes)
    (batch,) = samples.batches(len(samples), epochs=1)
    batched = [{key: values[row] for key, values in batch.items()} for row in range(len(samples))]
    for sample in (*samples, *samples.__getitems__([0, 4]), *batched):
        assert_same(sample, indexed(*resized[sample["episode_index"]], request, sample["step_index"]))


def test_a_window_has_its_own_frames_beside_a_field_of_another_type(tmp_path):
    frames = np.arange(9, dtype="u1")[:, None, None, None] * np.ones((1, 16, 16, 3), "u1")
    for name, dtype in (("a", "f8"), ("b", "f4")):
        write_episodes([Episode({"image": frames, "action": np.ones((9, 2), dtype)}, id=name)], tmp_path / name)
    check(open_episodes(tmp_path), {"image": range(6), "action": 0})


def test_a_fragmented_video_is_read_the_slow_way(tmp_path):
    def fragment(container, stream):
        container.container_options["movflags"] = "frag_keyframe+empty_moov"

    episodes = open_episodes(handmade.build(tmp_path, video={"prepare": fragment, "g": "2", "bf": "0"}))
    with pytest.warns(DataWarning, match="are slow"):
        check(episodes, {CAMERA: [0, 1]}, cache_bytes=0)


def test_a_slow_layout_gets_the_command_that_mends_it(tmp_path):
    source = written("parquet")(tmp_path / "raw frames")
    with pytest.warns(DataWarning) as caught:
        list(open_episodes(source).samples(["observation"], cache_bytes=1000))
    assert [str(own.message).partition("fast: ")[2] for own in caught] == [
        f"beam-envlog convert '{source}' -o OUT --images png --format tfrecord"
    ]
    write(source, tmp_path / "fast", to="tfrecord")
    check(open_episodes(tmp_path / "fast"), cache_bytes=1000)
    long = handmade.build(tmp_path / "long", lengths=(16, 16, 16), video={"g": "99", "sc_threshold": "0"})
    with pytest.warns(DataWarning, match="few key frames"):
        open_episodes(long)[2:].samples([CAMERA], scratch_bytes=100_000)
    open_episodes(long)[2:].samples([CAMERA])  # Where all frames are kept, each is decoded only once.


def test_unlike_sources_are_refused_until_the_fields_are_named(tmp_path):
    first, second = cameras(2)
    write_episodes([first], tmp_path / "a")
    write_episodes([resize_images(second, 32, 32).with_steps(action=np.zeros((5, 3)), more=np.ones(5))], tmp_path / "b")
    episodes = open_episodes(tmp_path)
    for request, options, message in [
        (["action"], {}, r"action has the shapes \[2\] in .*`uneven='action'`"),
        (["reward", "more"], {}, "a: its first episode has no more.*`uneven='more'`"),
        (["observation"], {}, r"top has the shapes \[48, 48, 3\] in .* Give `size=`"),
        (["reward"], {"uneven": "rewad"}, "Did you mean 'reward'"),
    ]:
        with pytest.raises(UsageError, match=message):
            episodes.samples(request, **options)
    samples = episodes.samples(["action", "more", "observation"], size=(8, 8), uneven=["action", "more"])
    (batch,) = samples.batches(7, epochs=1)
    assert sorted(map(len, batch["action"])) == [2] * 3 + [3] * 4
    assert list(batch["more"]).count(None) == 3
    assert batch["observation/top"].shape == (7, 8, 8, 3)


def test_neighbouring_rows_of_different_rates_are_refused(tmp_path):
    for name, fps, episode in zip("abc", (10, 30, 29.97), cameras()):
        write_episodes([episode.replace(fps=fps)], tmp_path / name)
    episodes = open_episodes(tmp_path)
    for attempt in (
        lambda: episodes.samples({"action": range(2)}),
        lambda: episodes.samples({"action": 0, "reward": 1}),
        lambda: episodes.sample_batches(1, 2),
    ):
        with pytest.raises(UsageError, match=r"different rates: 10 in .* --resample 10 "):
            attempt()
    assert len(episodes.samples({"action": [0]})) == 12
    assert len(episodes[1:].samples({"action": range(2)})) == 9
    assert len(list(episodes.sample_batches(1, 1, epochs=1))) == 15
    assert len(list(episodes.sample_batches(1, 2, epochs=1, weights={"a": 1, "b": 0, "c": 0}))) == 3


def test_a_late_member_of_a_group_must_be_named():
    episodes = open_episodes(recorded("late_keys"))
    with pytest.raises(UsageError, match=r"has custom_data/success, and the first has not\. Ask for it"):
        list(episodes.samples(["custom_data"]))
    members = {name for episode in episodes for name in columns_of(episode) if name.startswith("custom_data/")}
    assert members < episodes.samples(["custom_data", *members])[0].keys()


@pytest.mark.parametrize(
    ("request_", "options", "message"),
    [
        ({"acton": 0}, {}, "Did you mean 'action'"),
        ({"next_observation": 0}, {}, r'ask for {"observation": \[0, 1\]}'),
        ({"action": [0.1]}, {}, "whole numbers of rows"),
        ({"action": []}, {}, "from 1 to 65,536 offsets"),
        ({"action": range(10**12)}, {}, "from 1 to 65,536 offsets"),
        ({}, {}, "No field is named"),
        (["action"], {"size": (8, 8)}, "none of the fields is one"),
        (["action"], {"size": 224}, r"size is \(height, width\)"),
    ],
)
def test_wrong_requests(request_, options, message):
    with pytest.raises(UsageError, match=message):
        open_episodes(EXAMPLE).samples(request_, **options)


def test_positions_and_alignment():
    samples = open_episodes(EXAMPLE)[:1].samples("action")
    with pytest.raises(IndexError, match="There is no sample"):
        samples[len(samples)]
    with pytest.raises(UsageError, match="leave `alignment=` out"):
        open_episodes(EXAMPLE, alignment="logged").samples("action")


@pytest.mark.parametrize("step", [None, {"every": 1}])
def test_the_source_and_metadata_are_like_fields(step, tmp_path):
    for name, episode in zip("ab", cameras(2)):
        metadata = {"scene": {"room": name, "light": 0.5}} | ({"pose": [1, 2]} if name == "a" else {})
        write_episodes([episode.replace(metadata=metadata)], tmp_path / name)
    episodes = open_episodes(tmp_path).apply(**step) if step else open_episodes(tmp_path)
    samples = episodes.samples({"source": 0, "metadata": 0, "metadata/scene/room": [0, 1]}, uneven="metadata/pose")
    assert [sample["source"] for sample in samples] == [str(tmp_path / name) for name in "aaabbbb"]
    assert (samples[0]["metadata/scene/room"], samples[3]["metadata/scene/light"]) == (["a", "a"], 0.5)
    assert (samples[0]["metadata/pose"].tolist(), samples[3]["metadata/pose"]) == ([1, 2], None)
    with pytest.raises(UsageError, match="Did you mean 'metadata/scene/room'"):
        episodes.samples(["metadata/scene/rom"])


def test_values_have_the_types_that_pytorch_collates(tmp_path):
    write_episodes([own.with_steps(count=np.ones(own.num_steps, "u2")) for own in cameras(task="go")], tmp_path / "a")
    sample = open_episodes(tmp_path / "a").samples({"task": [0, 1], "is_first": 0, "count": 0, "observation": 0})[0]
    assert (type(sample), sample["task"]) == (dict, ["go", "go"])
    assert [(type(sample[name]), sample[name].dtype) for name in ("is_first", "count")] == [
        (np.ndarray, bool),
        (np.ndarray, "u2"),
    ]
    assert all(value.flags.writeable for value in sample.values() if isinstance(value, np.ndarray))


@pytest.mark.filterwarnings("ignore:Samples of observation/top are slow")
@pytest.mark.parametrize("cache_bytes", [None, 0])
@pytest.mark.parametrize("offsets", [0, 2, -9, [0], range(3), range(-2, 0), range(1, 3), [1, 0], [-1, -1, 1]], ids=str)
def test_a_sample_alone_is_as_among_others_and_is_the_callers_own(offsets, cache_bytes, tmp_path):
    episodes = open_episodes(written("parquet")(tmp_path / "a"))
    request = dict.fromkeys(["observation/x", "action", "observation/top"], offsets) | {"reward": 0}
    samples = check(episodes, request, cache_bytes=cache_bytes, scratch_bytes=0)
    for position, wanted in enumerate(samples.__getitems__(range(len(samples)))):
        for _ in range(2):
            found = samples[position]
            assert list(found) == list(wanted)
            for name, value in found.items():
                assert type(value) is type(wanted[name]) and value.dtype == wanted[name].dtype
                assert np.array_equal(value, wanted[name]) and value.flags.c_contiguous and value.flags.aligned
                if value.ndim:
                    value[...] = 1
