"""LeRobot's scores are read as fields, and stay with their frames. The files here are made in LeRobot's form by
hand.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from robots import robot
from support import manifest
from updating import update

from beam_envlog import DataWarning, UsageError, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify

OPTIONS = {"format": "lerobot", "fps": 10}


def demo(number):
    """Its frames are known by the first number of their action."""
    action = np.stack([100 * number + np.arange(4), np.ones(4)], axis=1).astype("f4")
    return robot(number, 4, {}, action=action).replace(split="val" if number == 3 else "train")


def frames_of(folder):
    return pa.concat_tables(map(pq.read_table, sorted(folder.glob("data/*/*.parquet")))).to_pylist()


def score(folder, is_scored=lambda mark: True, model="m"):
    frames = frames_of(folder)
    rows = [row for row in frames if is_scored(row["action"][0])]
    columns = {key: [row[key] for row in rows] for key in ("index", "episode_index", "frame_index")}
    marks = np.array([row["action"][0] for row in rows], "f4")
    totals = {"total_episodes": frames[-1]["episode_index"] + 1, "total_frames": len(frames)}
    said = {"format": "lerobot.scores", "schema_version": "1", "info": json.dumps({"model": model})}
    said["dataset"] = json.dumps({"repo_id": "lab/arm", "revision": None} | totals)
    table = pa.table(columns | {"is.odd": marks % 2 == 1, "mark": marks})
    (folder / "scores").mkdir(exist_ok=True)
    metadata = {f"lerobot.scores.{key}": value for key, value in said.items()}
    pq.write_table(table.replace_schema_metadata(metadata), folder / "scores/progress.parquet", row_group_size=3)


def recorded(folder, numbers, *arguments, **options):
    write_episodes(map(demo, numbers), folder, **OPTIONS)
    (folder / "manifest.json").unlink()
    for path in folder.glob("meta/beam_envlog/*"):
        path.unlink()
    score(folder, *arguments, **options)
    return folder


def scored_marks(folder, repo_id="lab/arm"):
    """Each row must point to the frame whose mark it has."""
    frames, table = frames_of(folder), pq.read_table(folder / "scores/progress.parquet")
    for row in table.to_pylist():
        frame = frames[row["index"]]
        assert (row["episode_index"], row["frame_index"]) == (frame["episode_index"], frame["frame_index"])
        assert (row["mark"], row["is.odd"]) == (frame["action"][0], frame["action"][0] % 2 == 1)
    assert table["index"].to_pylist() == sorted(set(table["index"].to_pylist()))
    assert (table["mark"].type, table["is.odd"].type) == (pa.float32(), pa.bool_())
    dataset = json.loads(table.schema.metadata[b"lerobot.scores.dataset"])
    assert (dataset["repo_id"], dataset["total_frames"]) == (repo_id, len(frames))
    assert not any(key.startswith("scores") for key in frames[0])
    assert [verdict.problems for verdict in verify([folder])] == [[]]
    return sorted(table["mark"].to_pylist())


def some(mark):
    return mark < 100 or mark in (201, 203, 302)


def test_scores_are_fields_without_a_role_and_no_part_of_the_key(tmp_path):
    source = recorded(tmp_path / "source", range(4), some)
    whole, unscored, partly, _ = episodes = list(open_episodes(source))
    assert whole.steps["scores"]["progress"]["mark"].tolist() == [0, 1, 2, 3]
    assert partly.steps["scores"]["progress"]["mark"].tolist() == [None, 201, None, 203]
    assert "scores" not in unscored.steps
    assert whole.roles == {"observation/state": "state", "action": "action"}
    keys = [own.key for own in episodes]
    (source / "scores/progress.parquet").unlink()
    assert [own.key for own in open_episodes(source)] == keys


def test_samples_have_the_scores_of_their_rows(tmp_path):
    samples = open_episodes(recorded(tmp_path / "source", range(2))).samples({"scores/progress/mark": 0, "action": 0})
    assert [samples[n]["scores/progress/mark"] for n in (2, 5)] == [2, 101]


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_they_follow_a_filter_a_cut_and_a_shuffle(version, tmp_path, out):
    episodes = open_episodes(recorded(tmp_path / "source", range(4), some))
    episodes = episodes.apply(where="index != 3").apply(keep_steps="action[:, 0] % 100 > 0").apply(drop="timestamp")
    write_episodes(episodes, out, **OPTIONS, shuffle=True, seed=1, lerobot_version=version)
    assert [own.index for own in episodes] != [int(own.steps["action"][0, 0]) // 100 for own in open_episodes(out)]
    assert scored_marks(out) == [1, 2, 3, 201, 203]
    assert any("opened as lab/arm" in remark for remark in manifest(out)["remarks"])


def test_they_come_back_from_another_format_under_a_new_name(tmp_path, out):
    write_episodes(open_episodes(recorded(tmp_path / "source", range(3), some)), tmp_path / "table")
    write_episodes(open_episodes(tmp_path / "table"), out, **OPTIONS, repo_id="me/mine")
    assert scored_marks(out, "me/mine") == [0, 1, 2, 3, 201, 203]


def test_an_append_adds_the_scores_of_its_episodes(tmp_path, out):
    first, second = recorded(tmp_path / "a", [0, 3], some), recorded(tmp_path / "b", [1, 2], some)
    write_episodes(open_episodes(first), out, **OPTIONS, append=True)
    write_episodes(open_episodes([first, second]), out, **OPTIONS, append=True)
    assert scored_marks(out) == [0, 1, 2, 3, 201, 203, 302]
    assert not (out / "stale").exists()


def test_scores_that_lerobot_gave_our_output_follow_its_updates(out):
    write_episodes(map(demo, range(4)), out, **OPTIONS)
    score(out, some)
    assert [verdict.problems for verdict in verify([out])] == [[]]
    update(out, removed=[0], patched=[demo(2).replace(metadata={"task": "wipe"})], added=[demo(4)], **OPTIONS)
    assert scored_marks(out) == [201, 203, 302]
    score(out, lambda mark: mark in (100, 303, 401), model="better")
    assert [verdict.problems for verdict in verify([out])] == [[]]
    update(out, removed=[1], **OPTIONS)
    assert scored_marks(out) == [303, 401]
    assert (out / "stale/scores/progress.parquet").exists() and (out / "stale/2/scores/progress.parquet").exists()


def test_the_values_of_two_scorers_never_share_a_file(tmp_path, out):
    first, second = recorded(tmp_path / "a", [0]), recorded(tmp_path / "b", [1], model="other")
    with pytest.raises(UsageError, match="are of different scorers"):
        write_episodes(open_episodes([first, second]), out, **OPTIONS)
    write_episodes(open_episodes(first), out, **OPTIONS, append=True)
    with pytest.warns(DataWarning, match="is of another scorer"):
        write_episodes(open_episodes(second), out, **OPTIONS, append=True)
    assert scored_marks(out) == [0, 1, 2, 3]


def test_a_file_that_no_longer_fits_is_not_read(tmp_path):
    larger, source = recorded(tmp_path / "a", range(3), lambda mark: mark < 100), recorded(tmp_path / "b", [1, 2])
    (larger / "scores/progress.parquet").replace(source / "scores/progress.parquet")
    with pytest.warns(DataWarning, match="made for a dataset with more episodes or frames, so it is not read"):
        assert not any("scores" in own.steps for own in open_episodes(source))


def test_an_append_brings_the_scores_that_a_source_got_later(tmp_path, out):
    source = recorded(tmp_path / "source", range(3))
    (source / "scores/progress.parquet").unlink()
    write_episodes(open_episodes(source), out, **OPTIONS)
    score(source, some)
    write_episodes(open_episodes(source), out, **OPTIONS, append=True)
    assert sorted(own.id for own in open_episodes(out)) == ["source/0", "source/1", "source/2"]
    assert scored_marks(out) == [0, 1, 2, 3, 201, 203]
    score(source, lambda mark: mark in (1, 102), model="better")
    write_episodes(open_episodes(source), out, **OPTIONS, append=True)
    assert (scored_marks(out), len(open_episodes(out))) == ([1, 102], 3)
    job = manifest(out)["job"]
    write_episodes(open_episodes(source), out, **OPTIONS, append=True)
    assert manifest(out)["job"] == job
