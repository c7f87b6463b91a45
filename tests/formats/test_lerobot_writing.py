"""tests/consumers has the real LeRobot load what is written."""

import json

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from formats.robots import camera, frames, robot
from support import EXAMPLE, cli, convert, expects, lerobot, manifest, rlds, snapshot
from support import write as write_from

from beam_envlog import DataWarning, UsageError, open_episodes, operations, transforms, write_episodes
from beam_envlog._formats.lerobot.writing import _parts
from beam_envlog._video import _encoding

both_versions = pytest.mark.parametrize("version", ["3.0", "2.1"])


def write(episodes, out, version="3.0", **options):
    write_episodes(episodes, out, format="lerobot", lerobot_version=version, **{"fps": 10} | options)
    return list(open_episodes(out))


def meta(out, name):
    return json.loads((out / "meta" / f"{name}.json").read_text())


def packets(out):
    found = []
    for path in sorted(out.glob("videos/**/*.mp4"), key=lambda path: ("wrist" in str(path), path)):
        with av.open(path) as container:
            found += [bytes(packet) for packet in container.demux() if packet.size]
    return found


@pytest.fixture
def no_encoding(monkeypatch):
    return lambda: monkeypatch.delattr(_encoding, "encode")


@both_versions
@pytest.mark.parametrize("video", ["lossless", "none"])
def test_everything_comes_back(version, video, out):
    cameras = {
        "front": (64, 96, 3),
        "odd": (33, 47, 3),
        "grey": (64, 64),
        "tiny": (8, 8, 1),
        "rgba": (9, 9, 4),
        "mask": (16, 16),
    }
    given = []
    for number, length in enumerate([5, 1, 8]):
        more = {"depth": frames(number, length, (40, 40)).astype(np.uint16) * 300, "note": ["é\n"] * length}
        given.append(robot(number, length, cameras, terminated=number != 1, timestamp=1e9 + np.arange(length), **more))
    for found, episode in zip(write(given, out, version, video=video, num_shards=2), given, strict=True):
        facts = [(e.id, e.metadata, e.ending, e.total_reward, e.final_step) for e in (found, episode)]
        assert facts[0] == facts[1]
        for name in cameras:
            assert np.array_equal(camera(found, name), episode.steps["observation"][name]), name
        for name in ("action", "reward", "discount", "depth", "note", "is_first", "is_last", "is_terminal"):
            assert (found.steps[name].dtype, found.steps[name].tolist()) == (
                episode.steps[name].dtype,
                episode.steps[name].tolist(),
            )
        assert found.steps["source_timestamp"].tolist() == episode.steps["timestamp"].tolist()
        assert set(found.steps["task"]) == {episode.metadata["task"]}
    cli("verify", out)
    (out / "manifest.json").unlink()
    assert [episode.ending for episode in open_episodes(out)] == ["terminated", "truncated", "terminated"]
    cli("verify", out)


def test_a_log_loses_its_filler_and_needs_a_task_and_a_rate(out):
    assert (
        """--set "task='...'\""""
        in cli("convert", EXAMPLE, "-o", out, "--format", "lerobot", "--fps", 50, status=2).stderr
    )
    flags = ["convert", EXAMPLE, "-o", out, "--format", "lerobot", "--set", "task='balance'"]
    assert "--fps" in cli(*flags, status=2).stderr
    cli(*flags, "--fps", 50, "--split", "train=0.8,val=0.2", "--workers", 2, "--num-shards", 2)
    info, episodes = meta(out, "info"), open_episodes(out)
    count = len(open_episodes(out, split="train"))
    assert (info["total_frames"], info["splits"]) == (11_987, {"train": f"0:{count}", "val": f"{count}:100"})
    assert info["features"]["observation.state"] == {"dtype": "float32", "shape": [4], "names": None}
    for original in open_episodes(EXAMPLE)[::9]:
        assert np.array_equal(
            episodes.by_id(original.id).steps["observation"]["state"], original.steps["observation"][:-1]
        )
    rows = pq.read_table(out / "data")
    assert rows["index"].to_pylist() == list(range(11_987))


def test_the_default_is_lossy_and_says_so(out):
    with pytest.warns(DataWarning, match="observation/images/front that became av1 video, which is lossy: 12"):
        found = write([robot(0), robot(1)], out)
    assert meta(out, "info")["features"]["observation.images.front"]["info"]["video.codec"] == "av1"
    assert 0 < np.abs(camera(found[1]).astype(int) - frames(1, 6)).mean() < 6


def test_statistics_are_true_ones(out):
    given = [robot(number, 5 + 60 * number) for number in range(4)]
    write(given, out, video="h264", num_shards=3)
    actions, found = [episode.steps["action"] for episode in given], meta(out, "stats")
    rows = pq.read_table(out / "meta" / "episodes").to_pylist()

    def check(own, values, shape):
        wanted = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
        wanted |= {f"q{q:02d}": np.quantile(values, q / 100, axis=0) for q in (1, 10, 50, 90, 99)}
        for name, value in wanted.items():
            np.testing.assert_allclose(own(name), value.reshape(shape), atol=1e-9, strict=True)

    sampled = [
        frames(n, len(a))[np.round(np.linspace(0, len(a) - 1, min(len(a), 100))).astype(int)]
        for n, a in enumerate(actions)
    ]
    pixels = [own.reshape(-1, 3) / 255 for own in sampled]
    for key, parts, shape in (("action", actions, (2,)), ("observation.images.front", pixels, (3, 1, 1))):
        check(found[key].get, np.concatenate(parts), shape)
        for row, values in zip(rows, parts, strict=True):
            check(lambda name: row[f"stats/{key}/{name}"], values, shape)  # noqa: B023
    assert (found["action"]["count"], found["observation.images.front"]["count"]) == ([380], [270])


@both_versions
@pytest.mark.parametrize("name", ["v30_video", "v21_video"])
def test_packets_are_copied(name, version, out, tmp_path, no_encoding):
    no_encoding()
    write_from(lerobot(name), out, to="lerobot", lerobot_version=version, num_shards=2)
    assert packets(out) == packets(lerobot(name))
    assert list(open_episodes(out)) == list(open_episodes(lerobot(name)))
    assert meta(out, "info")["features"].keys() == meta(lerobot(name), "info")["features"].keys()
    write_from(
        [out, lerobot(name)], tmp_path / "again", transforms.FilterEpisodes("num_steps > 5"), to="lerobot", shuffle=True
    )
    wanted = sorted(camera(e).tobytes() for e in open_episodes(out) if e.num_steps > 5) * 2
    assert sorted(camera(e).tobytes() for e in open_episodes(tmp_path / "again")) == sorted(wanted)


def test_frames_that_cannot_be_copied_are_counted(out, tmp_path):
    episodes = open_episodes(lerobot("v30_video"))
    assert np.array_equal(camera(write([episodes[1].slice(2, 7)], tmp_path / "at_a_key")[0]), camera(episodes[1])[2:7])
    thinned = episodes[1:2].apply(drop="timestamp").apply(source_fps=30).apply(every=3)
    with pytest.warns(DataWarning, match="encoded again, as they drop frames: 1"):
        (found,) = write(thinned, out)
    assert np.abs(camera(found).astype(int) - camera(episodes[1])[::3]).mean() < 3
    with pytest.raises(UsageError, match="cannot be copied"):
        write(thinned, tmp_path / "never", video="copy")
    with pytest.raises(UsageError, match="cannot be copied"):
        write([episodes[1].slice(1)], tmp_path / "never", "2.1", video="copy")


def test_dropping_rows_keeps_the_end_and_slows_the_clock(out):
    convert(lerobot("v30_image"), out, transforms.KeepEvery(4), to="lerobot", video="none")
    assert meta(out, "info")["fps"] == 2.5
    for episode in open_episodes(out):
        assert episode.steps["timestamp"].tolist() == (np.arange(episode.num_steps) / 2.5).astype(np.float32).tolist()
        assert (episode.steps["next"]["done"].tolist(), episode.total_reward) == (episode.steps["is_last"].tolist(), 1)


def test_video_with_reordered_frames(out, tmp_path, monkeypatch, no_encoding):
    monkeypatch.setitem(
        _encoding._CODECS, "h264", ("libx264", "yuv420p", {"g": "12", "bf": "3", "crf": "10", "b_strategy": "0"})
    )
    given = write([robot(number, 20 + number) for number in range(3)], tmp_path / "first", video="h264")
    with av.open(next((tmp_path / "first").glob("videos/**/*.mp4"))) as container:
        assert container.streams.video[0].codec_context.has_b_frames
        decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert np.array_equal(np.concatenate(list(map(camera, given))), decoded)
    assert np.abs(camera(given[2]).astype(int) - frames(2, 22)).mean() < 4
    no_encoding()
    assert list(map(np.ndarray.tobytes, map(camera, write(given[::-1], out, "2.1")))) == [
        camera(e).tobytes() for e in given[::-1]
    ]


def test_jpegs_are_copied_as_they_are(out, tmp_path, no_encoding):
    no_encoding()
    write_from(rlds("robot"), out, to="lerobot", fps=5, video="copy")
    write_from(out, tmp_path / "back"), write_from(rlds("robot"), tmp_path / "direct")
    key = next(key for key, feature in meta(out, "info")["features"].items() if feature["dtype"] == "video")
    back, direct = (pq.read_table(tmp_path / name / "data" / "train") for name in ("back", "direct"))
    assert back[key.replace(".", "/")] == direct[key.replace(".images.", "/")]
    with pytest.raises(UsageError, match="neither a video nor JPEG"):
        write([robot(0)], tmp_path / "never", video="copy")


def test_the_remedy_for_several_codecs_works_for_frames_too_small_for_av1(out, tmp_path):
    copied = open_episodes(EXAMPLE.with_name("merge") / "raw" / "alice")[0].slice(0, 4)
    name = "observation/images/front"
    black = operations.set_field(copied, name, "observation.images.front * 0").replace(id="black", index=1)
    with pytest.warns(DataWarning, match="several codecs.*video='h264'"):
        write([copied, black], tmp_path / "mixed", fps=30, video="av1")
    write([copied, black], out, fps=30, video="h264")
    (path,) = out.glob("videos/*/*/*")
    with av.open(path) as video:
        assert (video.streams.video[0].codec_context.name, video.streams.video[0].frames) == ("h264", 8)


def test_files_are_cut_by_time_and_by_codec(out, tmp_path, monkeypatch):
    monkeypatch.setattr(_parts, "VIDEO_FILE_SECONDS", 1.3)
    mixed = [e for video in ("av1", "h264") for e in write([robot(n) for n in range(3)], tmp_path / video, video=video)]
    with pytest.warns(DataWarning, match="copied in several codecs.*video='av1'"):
        found = write(mixed, out)
    assert [path.stem for path in sorted(out.glob("videos/*/*/*"))] == ["file-000", "file-002", "file-003", "file-005"]
    assert [camera(e).tobytes() for e in found] == [camera(e).tobytes() for e in mixed]


@both_versions
@pytest.mark.parametrize("splits", [None, {"train": 0.5, "val": 0.5}], ids=["one split", "two"])
def test_appending_equals_one_run(version, splits, out, tmp_path):
    given = [robot(number, 3 + number).replace(metadata={"task": f"task {number // 2}"}) for number in range(8)]
    options = {"to": "lerobot", "lerobot_version": version, "fps": 10, "video": "lossless", "splits": splits}
    for name, episodes in (("a", given[:5]), ("b", given[5:])):
        before = snapshot(out)
        write_episodes(episodes, tmp_path / "sources" / name)
        write_from(tmp_path / "sources", out, append=True, **options)
    write_from(tmp_path / "sources", tmp_path / "at_once", **options)
    assert list(open_episodes(out)) == list(open_episodes(tmp_path / "at_once"))
    np.testing.assert_allclose(*(meta(folder, "stats")["action"]["q10"] for folder in (out, tmp_path / "at_once")))
    assert splits or all(snapshot(out)[path] == before[path] for path in before if path.parts[0] in ("data", "videos"))
    cli("verify", out)
    (out / "manifest.json").unlink()
    cli("verify", out)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ([1, None, 2], "odd is missing in some steps"),
        ([[1], [1, 2], [3]], "odd varies in shape"),
        ([b"a", b"b", b"c"], "odd is neither numbers nor one text"),
    ],
)
def test_a_field_that_cannot_be_stored_is_named(field, message, out):
    with pytest.raises(UsageError, match=f"{message}.*DropFields"):
        write([robot(0, 3, {}, odd=field)], out)
    assert not list(out.glob("*"))


def test_meaning_reaches_the_card_and_comes_back(out, tmp_path):
    first = convert(rlds("labels"), tmp_path / "first")["meaning"]
    convert(rlds("labels"), out, to="lerobot", fps=3, video="none")
    card, again = (out / "README.md").read_text(), convert(out, tmp_path / "again")["meaning"]
    assert all(first[key] in card and first[key] == again[key] for key in ("description", "license", "citation"))
    assert {note["labels"][0] for note in first["fields"].values() if "labels" in note} == {
        note["labels"][0] for note in again["fields"].values() if "labels" in note
    }
    assert "wipe" in {episode.steps["task"][0] for episode in open_episodes(out)}


@expects("dataset is empty")
@both_versions
def test_an_empty_dataset(version, out):
    assert write([], out, version) == []


def test_a_dataset_that_lerobot_has_changed_is_read_by_its_own_files(out):
    write([operations.drop_fields(robot(0), "observation/front")], out)
    (out / "meta" / "info.json").write_text(json.dumps(meta(out, "info") | {"robot_type": "arm"}))
    with pytest.warns(DataWarning, match="another program has changed"):
        assert [episode.id for episode in open_episodes(out)] == ["out/0"]
    assert manifest(out)["format"] == "lerobot"
