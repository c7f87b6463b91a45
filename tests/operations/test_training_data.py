"""Inputs on which a conversion could write something plausible and wrong. TFDS wrote those in data/rlds."""

import io
import json
import shutil
import struct
import tempfile
import zlib
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from strategies import neighbours, num_actions
from support import EXAMPLE, cli, expects, flip, manifest, pipeline, recorded, rlds, shard_file, table, write

from beam_envlog import DamageError, DataWarning, Episode, UsageError, open_episodes, transforms, write_episodes
from beam_envlog import operations as ops
from beam_envlog._model._images import EncodedImage

both_formats = pytest.mark.parametrize("to", ["parquet", "tfrecord"])
TASK = "metadata/episode_metadata/task"


def stats(*arguments):
    return json.loads(cli("stats", *arguments, "--json").stdout)


@pytest.mark.parametrize(("flags", "name"), [(["--transitions", 1], "reward"), (["--preset", "rllib"], "rewards")])
def test_the_last_action_and_its_reward_survive_transitions(flags, name, out):
    shown = cli("convert", rlds("sparse_reward"), "-o", out, *flags).stdout
    assert table(out)[name].to_pylist() == [0, 0, 0, 1] * 3
    assert name == "rewards" or table(out)["discount"].to_pylist() == [1, 1, 1, 0] * 3
    assert "Final steps: action" in shown


def test_a_last_action_that_leads_nowhere_is_counted(out):
    assert (
        "lost their last action, as they did not terminate and no observation follows it: 3"
        in cli("convert", rlds("stop_action"), "-o", out, "--transitions", 1, "--workers", 2).stderr
    )


@both_formats
def test_zero_actions_are_not_taken_for_filler(to, out):
    write(rlds("stop_action"), out, transforms.FilterEpisodes("index != 1"), to=to)
    assert [stats(source)["fields"]["action"]["count"] for source in (rlds("stop_action"), out)] == [12, 8]
    assert stats(rlds("stop_action"), "--final-step", "filler")["fields"]["action"]["count"] == 9
    assert "Final steps: 3 action" in cli("inspect", rlds("stop_action")).stdout


@pytest.mark.parametrize("steps", [[], [beam.Map(lambda episode: episode)]])
@expects("rounded to float32")
def test_the_vla_preset_has_no_filler(steps, out):
    write(recorded("plain"), out, *steps, to="tfrecord", preset="vla")
    for found, logged in zip(open_episodes(out), open_episodes(recorded("plain")), strict=True):
        assert found.steps["action"].tolist() == logged.steps["action"][:-1].tolist()
        assert all(found.steps[name].tolist() == logged.steps[name][1:].tolist() for name in ("is_last", "is_terminal"))


def test_rounding_that_would_ruin_a_field_is_refused(out):
    message = cli("convert", rlds("robot"), "-o", out, "--preset", "vla", status=2).stderr
    assert all(word in message for word in ("observation/time", "--cast", "--drop", "--set"))
    assert (
        "ruin observation"
        in cli(
            "convert",
            rlds("robot"),
            "-o",
            out,
            "--preset",
            "rllib",
            "--fields",
            "observation/time,action,reward",
            status=2,
        ).stderr
    )
    cli(
        "convert",
        rlds("robot"),
        "-o",
        out,
        "--preset",
        "vla",
        "--set",
        "observation/time=observation.time - observation.time[0]",
    )
    np.testing.assert_allclose(open_episodes(out)[0].steps["observation"]["time"], np.arange(6) / 10, atol=1e-6)


@both_formats
@pytest.mark.parametrize("options", [{}, {"num_shards": 2}])
def test_labels_are_renumbered_by_name(to, options, tmp_path):
    write([rlds("labels"), rlds("labels_b")], tmp_path / "merged", to=to, **options)
    with pipeline() as root:
        parts = [root | name >> transforms.ReadEpisodes(rlds(name)) for name in ("labels", "labels_b")]
        parts | beam.Flatten() | transforms.WriteEpisodesToParquet(tmp_path / "flattened", **options)
    for name in ("merged", "flattened"):
        labels, episodes = (
            manifest(tmp_path / name)["meaning"]["fields"][TASK]["labels"],
            open_episodes(tmp_path / name),
        )
        found = {episode.id: labels[episode.metadata["episode_metadata"]["task"]] for episode in episodes}
        assert [found[id] for id in sorted(found)] == ["pick", "wipe", "pick", "wipe", "pour"]
        assert len(episodes.where("metadata.episode_metadata.task == 'wipe'")) == 2
    assert sorted(table(tmp_path / "flattened", "episodes")["episode_index"].to_pylist()) == list(range(5))


def test_meaning_reaches_every_output(tmp_path):
    write(rlds("labels"), tmp_path / "table", transforms.RenameFields({"action": "speed"}))
    assert table(tmp_path / "table").schema.field("speed").metadata == {b"description": b"Vertical speed, in m/s."}
    write(tmp_path / "table", tmp_path / "records", to="tfrecord")
    (tmp_path / "records" / "manifest.json").unlink()
    found = json.loads(cli("inspect", tmp_path / "records", "--json").stdout)
    assert found["dataset"] == {
        "description": "A made-up arm doing made-up tasks.",
        "license": "CC0-1.0",
        "citation": "@misc{made_up_arm}",
    }
    assert found["fields"]["speed"]["description"] == "Vertical speed, in m/s."
    assert found["episode_metadata"][TASK]["labels"] == ["pick", "wipe"]


@both_formats
def test_merged_episodes_get_distinct_ids_and_copies_share_a_split(to, out):
    write([rlds("robot"), rlds("robot_b")], out, to=to, splits={"a": 0.5, "b": 0.5})
    splits = {episode.id: (episode.key, episode.split) for episode in open_episodes(out)}
    assert len(splits) == 14
    write([out, rlds("robot_b")], out.with_name("again"), splits={"a": 0.5, "b": 0.5})
    again = {episode.id: (episode.key, episode.split) for episode in open_episodes(out.with_name("again"))}
    assert len(again) == 20
    assert set(again.values()) == set(splits.values()) == set(dict(splits.values()).items())


def test_merging_two_widths_warns(tmp_path, out):
    for name, width in (("arm", 7), ("arms", 14)):
        write_episodes([Episode.from_rollout(np.ones(3), np.ones((3, width)))], tmp_path / name, format="tfrecord")
        (tmp_path / name / "manifest.json").unlink()
    with pytest.warns(
        DataWarning, match=rf"action has the shape \[14\] in {tmp_path}/arms and \[7\] in {tmp_path}/arm\."
    ):
        write([tmp_path / "arm", tmp_path / "arms"], out)
    assert [episode.steps["action"].shape for episode in open_episodes(out)] == [(3, 7), (3, 14)]


def test_resizing_makes_up_no_depth_or_class(out):
    cli("convert", rlds("depth"), "-o", out, "--resize", "16x16", "--images", "jpeg")
    seen = open_episodes(out)[0].steps["observation"]
    assert {name: np.unique(seen[name]).tolist() for name in seen if name != "image"} == {
        "depth_mm": [500, 3000],
        "depth_m": [0.5, 3],
        "segmentation": [0, 7],
    }
    assert {column.shape[1:3] for column in seen.values()} == {(16, 16)}
    blended = ops.resize_images(open_episodes(rlds("depth"))[0], 16, 16, method="bilinear")
    assert len(np.unique(blended.steps["observation"]["depth_mm"])) > 2


@pytest.mark.parametrize(("flags", "encoding"), [([], "jpeg"), (["--images", "png"], "png")])
def test_a_resized_jpeg_stays_jpeg(flags, encoding, out):
    cli("convert", rlds("robot"), "-o", out, "--resize", "16x16", "--format", "tfrecord", *flags)
    assert f'"encodingFormat": "{encoding}"' in (out / "features.json").read_text()
    exact = ops.resize_images(open_episodes(rlds("robot"))[0], 16, 16).steps["observation"]["image"]
    error = np.abs(open_episodes(out)[0].steps["observation"]["image"] - exact.astype(float)).mean()
    assert error == 0 if encoding == "png" else 0 < error < 6


@pytest.mark.parametrize("method", ["standard", "quantile"])
def test_a_constant_dimension_becomes_zero(method, tmp_path, out):
    rng = np.random.default_rng(0)
    write_episodes(
        (Episode({"action": np.c_[np.full(n, 0.7), np.full(n, 0.04), rng.random(n)]}) for n in range(3, 40)),
        tmp_path / "in",
    )
    (tmp_path / "stats.json").write_text(json.dumps(stats(tmp_path / "in")))
    write(tmp_path / "in", out, transforms.Normalize(tmp_path / "stats.json", method=method))
    assert not np.array(table(out)["action"].to_pylist())[:, :2].any()
    older = {"fields": {"action": {"mean": 0.7000000000000001, "std": 1.1e-16}}}
    assert ops.normalize(Episode({"action": [0.7]}), older).steps["action"].tolist() == [0]


def test_quantile_scaling_of_a_rare_gripper():
    known = {"fields": {"action": {"q01": [0, 0], "q99": [0, 0.05], "min": [0, 0], "max": [40, 1]}}}
    episode = Episode({"action": [[0.0, 0], [40, 1]]})
    with pytest.warns(DataWarning, match="beyond ±5: 1"):
        assert ops.normalize(episode, known, method="quantile").steps["action"].round().tolist() == [[-1, -1], [1, 39]]
    assert ops.normalize(episode, known, method="quantile", clip=True).steps["action"].tolist() == [[-1, -1], [1, 1]]


@pytest.mark.parametrize(
    "field",
    [
        {"mean": [0], "std": [1]},
        {"type": "float32", "mean": 0, "std": 1},
        {"type": "float32[3, 4]", "mean": [0] * 4, "std": [1] * 4},
        {"mean": [0, 0, 0, None], "std": [1, 1, 1, None]},
    ],
)
def test_statistics_that_do_not_fit_exit_2(field, tmp_path, out):
    (tmp_path / "stats.json").write_text(json.dumps({"fields": {"observation": field}}))
    assert (
        "statistics of observation"
        in cli("convert", EXAMPLE, "-o", out, "--normalize", tmp_path / "stats.json", status=2).stderr
    )


@pytest.mark.parametrize("steps", [[], [beam.Map(lambda episode: episode)]])
def test_normalize_takes_a_side_input(steps, out):
    with pipeline() as root:
        episodes = root | transforms.ReadEpisodes(EXAMPLE)
        statistics = episodes | transforms.ComputeStatistics()
        episodes = episodes | steps[0] if steps else episodes
        episodes | transforms.Normalize(beam.pvalue.AsSingleton(statistics)) | transforms.WriteEpisodesToParquet(out)
    np.testing.assert_allclose(np.std(table(out)["observation"].to_pylist(), axis=0), 1, atol=1e-5)


@pytest.mark.parametrize("rows", [slice(2, None), slice(None, -1), slice(None, None, 2), slice(1, 3)])
@pytest.mark.parametrize("with_flags", [False, True])
def test_dropping_rows_by_hand_moves_the_flags(rows, with_flags):
    episode = open_episodes(EXAMPLE)[0]
    kept = {name: column[rows] for name, column in episode.steps.items() if with_flags or not name.startswith("is_")}
    found = episode.with_steps(**kept)
    last = [found.num_steps - 1]
    assert [found.steps[name].nonzero()[0].tolist() for name in ("is_first", "is_last", "is_terminal")] == [
        [0],
        last,
        last,
    ]
    assert found.total_reward == num_actions(found) == kept["reward"].sum()


def test_text_and_labels_in_expressions():
    assert len(open_episodes(rlds("robot")).where("'drawer' in steps.language_instruction")) == 3
    labels = open_episodes(rlds("labels"))
    for test, count in (("== 'wipe'", 1), ("== 1", 1), ("!= 'wipe'", 2), ("in ('wipe', 'pick')", 3)):
        assert len(labels.where(f"metadata.episode_metadata.task {test}")) == count
    with pytest.raises(UsageError, match="Did you mean 'wipe'"):
        labels.where("metadata.episode_metadata.task == 'wip'")
    assert len(open_episodes(rlds("media")).where("'grasp' in observation.phase")) == 2


def test_a_median_over_episodes_points_to_top(out):
    assert (
        "--top"
        in cli("convert", EXAMPLE, "-o", out, "--where", "total_reward >= median(total_reward)", status=2).stderr
    )


def test_metadata_can_be_renamed_dropped_and_cast(out):
    cli(
        "convert",
        EXAMPLE,
        "-o",
        out,
        "--set",
        "metadata/n=num_steps",
        "--rename",
        "metadata/policy=metadata/who",
        "--cast",
        "metadata/n=int16",
    )
    assert open_episodes(out)[4].metadata == {"who": "expert", "n": 501}
    assert str(table(out, "episodes")["metadata/n"].type) == "int16"
    assert ops.drop_fields(open_episodes(out)[4], "metadata/n").metadata == {"who": "expert"}
    assert (
        "--set" in cli("convert", EXAMPLE, "-o", out, "--overwrite", "--rename", "metadata/policy=who", status=2).stderr
    )
    assert (
        "no episode has"
        in cli("convert", EXAMPLE, "-o", out, "--overwrite", "--flatten", "metadata/policy", status=2).stderr
    )


def test_a_misspelt_name_in_python_gives_the_nearest(out):
    with pytest.raises(UsageError, match="Did you mean 'observation'"):
        open_episodes(EXAMPLE, fields=["obsrvation"])
    with pytest.raises(UsageError, match="Did you mean 'observation'"):
        transforms.ReadEpisodes(EXAMPLE, fields=["obsrvation"])
    with pytest.raises(UsageError, match=r"Did you mean 'metadata\.policy'"):
        write(EXAMPLE, out, transforms.FilterEpisodes("metadata.polcy == 'expert'"))
    with pytest.raises(UsageError, match="no episode has a value for camera"):
        open_episodes(EXAMPLE, fields=["camera", "reward"])


def test_flattening_says_its_order(tmp_path, out):
    action = {"world_vector": np.ones((2, 2)), "gripper": np.ones(2)}
    write_episodes([Episode({"action": action})], tmp_path / "in")
    names = ["gripper", "world_vector/0", "world_vector/1"]
    assert (
        f"dimensions of action are: {', '.join(names)}."
        in cli("convert", tmp_path / "in", "-o", out, "--flatten", "action").stdout
    )
    assert manifest(out)["meaning"]["fields"]["action"] == {"dimensions": names}


def test_a_missing_shard_can_be_skipped(out):
    assert "--skip-damaged" in cli("convert", rlds("missing_shard"), "-o", out, status=1).stderr
    assert write(rlds("missing_shard"), out, read={"skip_damaged": True})["episodes"] == {
        "read": 6,
        "written": 4,
        "filtered": 0,
        "damaged": 2,
    }


def test_an_empty_episode_is_filtered_with_its_reason(out):
    found = write(rlds("empty_episode"), out)
    assert (found["episodes"]["written"], found["filters"]) == (2, [{"name": "no steps", "dropped": 1}])
    with pytest.warns(DataWarning, match="Episode 1 .* has no steps"):
        assert [episode.index for episode in open_episodes(rlds("empty_episode"))] == [0, 2]


@both_formats
def test_audio_video_and_empty_rows_come_back_as_they_were(to, out):
    write(rlds("media"), out, to=to)
    assert list(open_episodes(out)) == list(open_episodes(rlds("media")))
    seen = open_episodes(out)[1].steps["observation"]
    assert (seen["sound"][1].tolist(), seen["clip"].shape, seen["phrase"]["fr"][0]) == (
        [1, 2, 3, 4],
        (3, 2, 8, 8, 3),
        "halte",
    )
    for name, shape in (("contacts", (2,)), ("points", (2,)), ("views", (8, 8, 3))):
        assert [row.shape for row in seen[name]] == [(t, *shape) for t in range(3)]


def test_is_last_that_is_never_set(out):
    write_episodes([Episode({"action": [1, 2], "is_last": [False, False]})], out, format="tfrecord")
    (out / "manifest.json").unlink()
    with pytest.warns(DataWarning, match="is_last is never set"):
        assert open_episodes(out)[0].ending == "truncated"


def test_a_shard_length_of_zero_over_records(tmp_path):
    folder = shutil.copytree(rlds("robot"), tmp_path / "robot")
    (folder / "dataset_info.json").write_text((folder / "dataset_info.json").read_text().replace('"6"', '"0"'))
    assert len(list(open_episodes(folder))) == 8


def test_damaged_metadata_prints_no_traceback(copy_of, out):
    log = copy_of("plain")
    flip(shard_file(log, "episode_metadata.riegeli"), 110)
    for command in (
        ["convert", log, "-o", out, "--where", "metadata.x == 1"],
        ["convert", log, "-o", out],
        ["stats", log],
    ):
        (line,) = cli(*command, status=1).stderr.splitlines()
        assert "episode_metadata.riegeli" in line


def test_a_column_with_a_suffix_can_be_selected(tmp_path):
    cli("convert", recorded("clashing"), "-o", tmp_path / "all")
    for flag in ("--select", "--fields"):
        cli("convert", recorded("clashing"), "-o", tmp_path / flag[2:], flag, "observation/a/b~2")
        found = table(tmp_path / flag[2:])
        assert (found.num_columns, found["observation/a/b"]) == (6, table(tmp_path / "all")["observation/a/b~2"])


@pytest.mark.parametrize(
    "flags",
    [
        ["--resize", "99999x99999"],
        ["--window", "1000000000", "--pad"],
        ["--stack-frames", "1000000"],
        ["--where", "sum([[[1] * 99999] * 99999]) > 0"],
    ],
)
def test_absurd_requests_are_refused_by_a_stated_limit(flags, out):
    assert "limit of" in cli("convert", recorded("images"), "-o", out, *flags, status=2).stderr


@pytest.mark.parametrize("size", [(8, 2), (9000, 9000)])
def test_a_png_of_another_shape_is_refused_before_it_is_decoded(size):
    file = io.BytesIO()
    Image.new("RGB", (8, 2)).save(file, "png")
    header = b"IHDR" + struct.pack(">II", *size) + file.getvalue()[24:29]
    data = file.getvalue()[:12] + header + zlib.crc32(header).to_bytes(4) + file.getvalue()[33:]
    with pytest.raises(DamageError, match=f"header says {size[1]} by {size[0]}"):
        EncodedImage(data, (4, 4, 3), "uint8").pixels()


@both_formats
def test_pieces_have_their_totals_although_reward_is_not_read(to, tmp_path):
    write(EXAMPLE, tmp_path / "in", to=to)
    for number, (read, steps) in enumerate(
        [({"max_episode_steps": 100}, []), ({}, [transforms.CutEpisodes("observation[:, 0] > 0.1")])]
    ):
        write(tmp_path / "in", tmp_path / str(number), *steps, read=read | {"fields": "observation"})
        totals = table(tmp_path / str(number), "episodes")["total_reward"].to_numpy()
        assert (len(totals) > 100, totals.sum()) == (True, 11_987)


KEEPING = {
    "cut": lambda episode: ops.cut_episode(episode, "reward > 0.5"),
    "drop filler": lambda episode: [ops.drop_filler(episode)],
    "returns": lambda episode: [ops.add_returns_to_go(episode, 0.9)],
    "stack": lambda episode: [ops.stack_frames(episode, 2)],
    "flatten": lambda episode: [ops.flatten_field(episode)],
    "set": lambda episode: [ops.set_field(episode, "action", "action + 1")],
    "halves": lambda episode: [episode.slice(0, 1), episode.slice(1)] if episode.num_steps > 1 else [episode],
}


@expects("the dataset is empty")
@settings(max_examples=80, deadline=None, derandomize=True)
@given(neighbours, st.lists(st.sampled_from([*KEEPING, "parquet", "tfrecord"]), max_size=5))
def test_rewards_and_real_actions_add_up_through_every_conversion(given, chain):
    episodes = list(given)
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(chain):
            if name in KEEPING:
                episodes = [result for episode in episodes for result in KEEPING[name](episode) if result]
            else:
                write_episodes(episodes, Path(folder, str(number)), format=name, shuffle=number % 2 == 1)
                episodes = list(open_episodes(Path(folder, str(number))))
    total = sum(episode.total_reward for episode in given)
    assert sum(e.total_reward for e in episodes) == total == sum(e.steps["reward"].sum() for e in episodes)
    assert sum(map(num_actions, episodes)) == sum(map(num_actions, given))
    ending = [e for e in episodes if e.ending == "terminated" or e.final_step == "filler"]
    transitions = list(filter(None, map(ops.to_transitions, ending)))
    assert sum(e.num_steps for e in transitions) == sum(map(num_actions, ending))
    assert sum(e.steps["reward"].sum() for e in transitions) == sum(e.total_reward for e in ending)
