"""tests/consumers/test_tfds.py holds this format against the real TFDS."""

import json
import shutil

import apache_beam as beam
import numpy as np
import oracle
import pytest
from support import (
    DATA,
    EXAMPLE,
    PUBLIC,
    cli,
    every_log,
    flip,
    manifest,
    named_logs,
    needs_public,
    pipeline,
    recorded,
    table,
    write,
)

from beam_envlog import DamageError, DataWarning, Episode, UsageError, open_episodes, transforms
from beam_envlog._model import _images


@every_log
def test_log_to_parquet_to_tfrecord_to_parquet(log, tmp_path):
    first, middle, last = (tmp_path / name for name in ("first", "middle", "last"))
    write(log, first)
    write(first, middle, to="tfrecord", read={"num_ranges": 2})
    write(middle, last, read={"num_ranges": 3})
    for dataset in (first, middle):
        oracle.assert_episodes(list(open_episodes(dataset)), log)
    facts = [
        [(e.final_step, e.ending, e.total_reward, e.id) for e in open_episodes(at)] for at in (log, first, middle, last)
    ]
    assert facts == [facts[0]] * 4
    oracle.assert_tables(table(last), table(last, "episodes"), log)
    assert table(last).schema.equals(table(first).schema, check_metadata=True)
    assert table(last, "episodes") == table(first, "episodes")
    assert [manifest(last)[key] for key in ("structure", "logs")] == [
        manifest(first)[key] for key in ("structure", "logs")
    ]


@pytest.mark.parametrize("name", named_logs("nested", "dtypes", "ragged", "jagged", "clashing", "images", "abandoned"))
@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
@pytest.mark.parametrize("alignment", ["rlds", "logged"])
def test_episodes_read_back_equal(name, to, alignment, out):
    write(recorded(name), out, to=to, read={"alignment": alignment})
    wanted, found = open_episodes(recorded(name), alignment=alignment), open_episodes(out)
    assert list(found) == list(wanted)
    assert found[-1] == wanted[-1]
    assert list(open_episodes(out, fields="reward")) == list(
        open_episodes(recorded(name), fields="reward", alignment=alignment)
    )


@pytest.mark.parametrize("change", [{"format_version": 99}, {"format": "hologram"}])
def test_a_later_format_is_refused(tmp_path, change):
    folder = shutil.copytree(DATA / "format-1" / "parquet", tmp_path / "new")
    (folder / "manifest.json").write_text(json.dumps(manifest(folder) | change))
    with pytest.raises(UsageError, match="written by a newer release"):
        open_episodes(folder)


def test_names_and_versions(tmp_path):
    out = tmp_path / "My Task" / "2.1.0"
    cli("convert", recorded("plain"), "-o", out, "--format", "tfrecord", "--num-shards", 2)
    info = json.loads((out / "dataset_info.json").read_text())
    assert (info["name"], info["version"], info["splits"][0]["shardLengths"]) == ("my_task", "2.1.0", ["3", "2"])
    assert (out / "my_task-train.tfrecord-00001-of-00002").exists()
    for options in ({"name": "My Task"}, {"version": "1"}, {"preset": "octo"}):
        with pytest.raises(UsageError):
            transforms.WriteEpisodesToTFRecord(tmp_path / "other", **options)


def test_the_vla_preset_says_what_it_rounded(out):
    with pytest.warns(DataWarning, match="rounded to float32: reward.$"):
        write(recorded("plain"), out, to="tfrecord", preset="vla")
    found, wanted = open_episodes(out)[1], open_episodes(recorded("plain"))[1]
    np.testing.assert_array_equal(found.steps["reward"], wanted.steps["reward"][:-1].astype(np.float32), strict=True)
    assert found.metadata == wanted.metadata
    assert json.loads((out / "features.json").read_text())["featuresDict"]["features"].keys() == {
        "steps",
        "episode_metadata",
    }


def test_an_episode_too_large_for_a_record(out):
    def grow(episode):  # the zeros are never touched, so they take no memory
        return Episode({"observation": np.zeros((3, 2**26 * 3), np.float32)}, id=episode.id)

    with (
        pytest.raises(Exception, match=r"Episode 0 \(\S+/0\) takes 2.\d GiB.*max_episode_steps=1`"),
        pipeline() as root,
    ):
        episodes = root | transforms.ReadEpisodes(EXAMPLE, episodes=range(1))
        episodes | beam.Map(grow).with_output_types(Episode) | transforms.WriteEpisodesToTFRecord(out)


@pytest.fixture
def foreign(tmp_path):
    """Without its manifest, a dataset of ours is read like anyone's."""
    folder = tmp_path / "foreign"
    write(recorded("images"), folder, transforms.EncodeImages("jpeg"), to="tfrecord", num_shards=1)
    (folder / "manifest.json").unlink()
    return folder


def test_encoded_images_pass_through_untouched(foreign, tmp_path, monkeypatch):
    record = next(foreign.glob("*.tfrecord-*")).read_bytes()
    write(
        foreign, tmp_path / "looked at", beam.Map(lambda e: e.replace(steps={**e.steps, "reward": e.steps["discount"]}))
    )
    monkeypatch.delattr(_images.EncodedImage, "pixels")
    write(foreign, tmp_path / "transitions", transforms.ToTransitions(), shuffle=True)
    for name in ("looked at", "transitions"):
        images = [image["bytes"] for image in table(tmp_path / name)["observation/rgb"].to_pylist()]
        assert len(images) >= 27
        assert all(image.startswith(b"\xff\xd8") and image in record for image in images)


def test_an_unsupported_feature_is_named(foreign):
    path = foreign / "features.json"
    path.write_text(path.read_text().replace("image_feature.Image", "custom.Hologram"))
    with pytest.raises(UsageError, match=r"steps/observation/depth of type Hologram.*fields="):
        open_episodes(foreign)[0]
    assert open_episodes(foreign, fields="action")[0].steps["action"].shape == (18,)


def test_checksums_are_verified(foreign, out):
    flip(next(foreign.glob("*.tfrecord-*")), 500)
    with pytest.raises(
        DamageError, match=r"tfrecord-00000-of-00001: the record at byte 0 fails its checksum \(episode 0\)"
    ):
        open_episodes(foreign)[0]
    assert write(foreign, out, read={"skip_damaged": True})["episodes"]["written"] == 2
    assert "byte 0" in cli("verify", foreign, status=1).stdout


def test_counts_that_are_missing_or_wrong(foreign):
    path = foreign / "dataset_info.json"
    info = json.loads(path.read_text())
    for lengths, error in ((["2"], UsageError), (["4"], DamageError)):
        path.write_text(json.dumps(info | {"splits": [{"name": "train", "shardLengths": lengths}]}))
        with pytest.raises(error):
            list(open_episodes(foreign))
    path.write_text(json.dumps(info | {"splits": []}))
    assert [episode.num_steps for episode in open_episodes(foreign)] == [18, 3, 9]


@needs_public
def test_a_public_rlds_dataset_goes_to_parquet(out):
    cli("convert", PUBLIC / "rlds_tfds_bridge", "-o", out)
    assert list(open_episodes(out)) == list(open_episodes(PUBLIC / "rlds_tfds_bridge"))
    assert open_episodes(out)[0].steps["observation"]["image"].shape == (3, 480, 640, 3)
