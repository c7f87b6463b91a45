import json

import imagecodecs.numcodecs
import numpy as np
import pytest
import raw
import zarr
from support import EXAMPLE, cli, expects, lerobot

from beam_envlog import DamageError, DataWarning, Episode, UsageError, open_episodes, operations, write_episodes
from beam_envlog._formats.zarr import _writing


@pytest.mark.parametrize(("version", "key"), [(2, "filters"), (2, "compressor"), (3, "codecs"), (3, "shards")])
def test_a_codec_that_runs_code_is_refused(version, key, tmp_path):
    source = raw.replay_buffer(tmp_path / "a.zarr", version=version, state={"shards": (6, 2)} if version == 3 else {})
    path = source / "data" / "state" / (".zarray" if version == 2 else "zarr.json")
    described = json.loads(path.read_text())
    if version == 2:
        described[key] = [{"id": "pickle"}] if key == "filters" else {"id": "pickle"}
    else:
        codecs = described["codecs"] if key == "codecs" else described["codecs"][0]["configuration"]["codecs"]
        codecs.append({"name": "numcodecs.pickle", "configuration": {}})
    path.write_text(json.dumps(described))
    with pytest.raises(UsageError, match=r"data/state: it uses the codec 'pickle'"):
        open_episodes(source)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_umis_frames_in_jpeg_xl(tmp_path, out):
    imagecodecs.numcodecs.register_codecs(["imagecodecs_jpegxl"], verbose=False)
    lossy = {"chunks": (1, 16, 24, 3), "compressors": imagecodecs.numcodecs.Jpegxl(level=99, numthreads=1)}
    source = raw.replay_buffer(tmp_path / "a.zarr.zip", img=lossy)
    cli("convert", source, "-o", out)  # That process has registered no codec.
    stored = zarr.open_group(zarr.storage.ZipStore(source), mode="r")["data/img"][:]
    assert np.array_equal(np.concatenate([episode.steps["img"] for episode in open_episodes(out)]), stored)
    assert [episode.metadata for episode in open_episodes(out)] == [{"seed": seed} for seed in (1, 2, 3, 11)]


def test_edits_by_hand_are_named(tmp_path):
    source = raw.replay_buffer(tmp_path / "a.zarr")
    (source / "data" / "state" / "1.0").unlink()
    with pytest.warns(DataWarning, match="1 of the 7 chunks of data/state are not stored"):
        open_episodes(source)
    root = zarr.open_group(raw.replay_buffer(source))
    root["meta/episode_ends"][-1] -= 2
    with pytest.warns(DataWarning, match="2 rows of data/.* follow the last episode"):
        assert open_episodes(source)[-1].num_steps == 3
    root["meta/episode_ends"][-1] += 3
    with pytest.raises(DamageError, match="has only 20 rows, and episode_ends goes on to 21"):
        open_episodes(source)[-1].steps["action"]
    root["meta/episode_ends"][0] = 12
    with pytest.raises(DamageError, match="does not rise"):
        open_episodes(source)


@expects("")
@pytest.mark.parametrize("source", [EXAMPLE, lerobot("v30_video")])
def test_what_is_written_is_a_replay_buffer_and_reads_back(source, out, monkeypatch):
    monkeypatch.setattr(_writing, "_MOST_CHUNK_ROWS", 1000 if source == EXAMPLE else 7)
    write_episodes(open_episodes(source), out, format="zarr")
    wanted, root = list(map(operations.drop_filler, open_episodes(source))), zarr.open_group(out, mode="r")
    assert list(open_episodes(out)) == wanted
    assert np.array_equal(root["meta/episode_ends"][:], np.cumsum([episode.num_steps for episode in wanted]))
    assert np.array_equal(root["data/action"][:], np.concatenate([episode.steps["action"] for episode in wanted]))
    assert {array.shape[0] for _, array in root["data"].arrays()} == {int(root["meta/episode_ends"][-1])}
    assert not list(root["data"].groups())
    next(out.glob("data/action/0*")).unlink()
    with pytest.raises(DamageError, match=r"the chunk data/action/0\S* is missing"):
        open_episodes(out)[0].steps["action"]


def test_splits_and_appending(tmp_path, out):
    for numbers in (range(6), range(12)):
        source = raw.aloha(tmp_path / "raw", numbers)
        cli("convert", source, "-o", out, "--format", "zarr", "--split", "train=0.5,val=0.5", "--append")
    assert sorted(episode.id for episode in open_episodes(out)) == sorted(own.id for own in open_episodes(source))
    assert sum(len(open_episodes(out / f"{split}.zarr")) for split in ("train", "val")) == 12
    cli("verify", out)
    assert set(map(tuple, json.loads(cli("diff", source, out, "--json", status=1).stdout)["changed"].values())) == {
        ("split",)
    }


def test_a_field_with_gaps_is_refused(out):
    with pytest.raises(UsageError, match="needs a value of one shape in every row, and hit is"):
        write_episodes([Episode({"action": [1, 2], "hit": [None, 3]})], out, format="zarr")
