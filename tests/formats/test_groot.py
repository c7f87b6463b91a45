"""`--preset groot`. GR00T's own loader is not run; these tests do the lookups that its source does."""

import json
import shutil
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
from formats import handmade
from formats.robots import robot
from support import cli, convert, expects, lerobot, manifest

from beam_envlog import Episode, UsageError, open_episodes, operations, write_episodes

ARM = {"arm": {"start": 0, "end": 1}, "gripper": {"start": 1, "end": 2}}


def meta(folder, name):
    return json.loads((folder / "meta" / f"{name}.json").read_text())


def assert_groot_finds_everything(folder):
    info, modality, statistics = (meta(folder, name) for name in ("info", "modality", "stats"))
    assert info["codebase_version"] == "v2.1"
    lines = {name: (folder / "meta" / f"{name}.jsonl").read_text().splitlines() for name in ("episodes", "tasks")}
    tasks = {task["task_index"] for task in map(json.loads, lines["tasks"])}
    tables = []
    for episode in map(json.loads, lines["episodes"]):
        place = {"episode_chunk": 0, "episode_index": episode["episode_index"]}
        tables.append(table := pq.read_table(folder / info["data_path"].format(**place)).to_pydict())
        for camera in modality["video"].values():
            assert info["features"][camera["original_key"]]["dtype"] == "video"
            assert (folder / info["video_path"].format(**place, video_key=camera["original_key"])).is_file()
        for annotation in modality["annotation"].values():
            assert set(table[annotation["original_key"]]) <= tasks
    for name, key in (("state", "observation.state"), ("action", "action")):
        values = np.concatenate([table[key] for table in tables])
        assert set(statistics[key]) == {"mean", "std", "min", "max", "q01", "q99"}
        for group in modality[name].values():
            places = np.arange(group["start"], group["end"])
            np.testing.assert_allclose(np.array(statistics[key]["mean"])[places], values[:, places].mean(axis=0), 1e-5)


@pytest.fixture
def source(tmp_path):
    write_episodes([robot(0), robot(1)], tmp_path / "source")
    return tmp_path / "source"


def test_groups_are_written_kept_by_a_copy_and_replayed(source, tmp_path):
    flags = "--preset=groot", "--fps=10", "--groups=arm=0:1,gripper=1,state.base=2:3"
    cli("convert", source, "-o", out := tmp_path / "out", *flags)
    assert_groot_finds_everything(out)
    modality = meta(out, "modality")
    assert (modality["state"], modality["action"]) == (ARM | {"base": {"start": 2, "end": 3}}, ARM)
    assert modality["video"] == {"front": {"original_key": "observation.images.front"}}
    assert meta(out, "info")["features"]["observation.images.front"]["info"]["video.codec"] == "h264"
    cli("verify", out)
    for name, more in {"copy": [out, "--preset=groot", "--where=index > 0"], "replay": ["--recipe", out]}.items():
        assert "modality" not in cli("convert", *more, "-o", tmp_path / name).stderr
        assert meta(tmp_path / name, "modality") == modality


def test_an_append_keeps_the_file(source, tmp_path):
    flags = "-o", tmp_path / "out", "--preset=groot", "--fps=10", "--groups=arm=0:1,gripper=1:2", "--append"
    cli("convert", source, *flags)
    write_episodes([robot(2)], tmp_path / "more")
    cli("convert", source, tmp_path / "more", *flags)
    assert manifest(tmp_path / "out")["episodes"]["written"] == 3 and meta(tmp_path / "out", "modality")["state"] == ARM
    assert_groot_finds_everything(tmp_path / "out")


def test_the_groups_of_a_source_stay_while_its_fields_do(tmp_path):
    source = shutil.copytree(lerobot("v21_video"), tmp_path / "source")
    (source / "meta" / "modality.json").write_text(json.dumps({"state": ARM, "action": ARM}))
    result = cli("convert", source, "-o", tmp_path / "out", "--preset=groot", "--set=action=concat(action, action)")
    assert_groot_finds_everything(tmp_path / "out")
    width = meta(tmp_path / "out", "info")["features"]["action"]["shape"][0]
    modality = meta(tmp_path / "out", "modality")
    again = {"arm~2": {"start": 3, "end": 4}, "gripper~2": {"start": 4, "end": 5}}
    rest = {"action_2_3": {"start": 2, "end": 3}, "action_5_6": {"start": 5, "end": 6}}
    assert (modality["state"], modality["action"]) == (ARM, ARM | again | rest)
    assert width == 6 and "in no group as action_2_3, action_5_6" in result.stdout + result.stderr


@expects("lossy")
def test_the_sink_takes_the_preset(source, tmp_path):
    convert(source, tmp_path / "out", to="lerobot", fps=10, preset="groot", groups={"arm": (0, 1), "gripper": "1:2"})
    assert meta(tmp_path / "out", "modality")["action"] == ARM


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--preset=groot", "--groups=arm=0:3"], "arm ends at 3, and action has 2 dimensions"),
        (["--preset=groot", "--groups=arm=3:1"], "arm is a range such as 0:6"),
        (["--preset=groot", "--drop=observation/state"], "a vector of two or more numbers called observation/state"),
        (["--preset=groot", "--lerobot-version=3.0"], "GR00T reads no later one"),
        (["--preset=groot", "--video=none"], "only from videos"),
        (["--format=lerobot", "--groups=arm=0:1"], "--groups does nothing without --preset groot"),
    ],
)
def test_what_groot_could_not_use_is_refused_before_any_work(flags, cause, source, tmp_path):
    assert cause in cli("convert", source, "-o", tmp_path / "out", "--fps=10", *flags, status=2).stderr
    assert not (tmp_path / "out").exists()


POSES = np.float32([[1, 2, 3, 1, 0, 0, 0, 9]] * 3)
POSE_GROUPS = "action.move=0:3 delta, action.turn=3:7 delta quat_wxyz, action.grip=7 velocity"


def poses(groups=None, names=None, number=0, **observed):
    steps = {"observation": observed or {"state": POSES}, "action": POSES + np.float32([number, *[0] * 7])}
    made = Episode(steps, final_step="action", id=f"demo/{number}", metadata={"task": "go"})
    made = made.replace(fps=10, names={"action": names} if names else {})
    return made.replace(groups=groups) if groups else made


def for_groot(episodes, out, **options):
    """The file, and all that the job has said."""
    with warnings.catch_warnings(action="ignore"):
        write_episodes(episodes, out, format="lerobot", **{"preset": "groot"} | options)
    return meta(out, "modality"), " ".join(manifest(out)["warnings"] + manifest(out)["remarks"])


def ranges(entries):
    return {name: (entry["start"], entry["end"]) for name, entry in entries.items()}


def groups_of(folder, field="action"):
    return list(map(str, open_episodes(folder)[0].groups.get(field, {}).values()))


def foreign(folder, stated, **options):
    write_episodes([poses(**options)], folder, format="lerobot")
    (folder / "manifest.json").unlink()
    shutil.rmtree(folder / "meta/beam_envlog")
    handmade.save(folder / "meta/modality.json", stated)
    return folder


@pytest.mark.parametrize("way", ["of the source", "of the output"])
def test_kinds_and_rotations_are_written_and_read(way, out):
    given, options = (poses(POSE_GROUPS), {}) if way == "of the source" else (poses(), {"groups": POSE_GROUPS})
    modality, said = for_groot([given], out, **options)
    assert modality["action"] == {
        "move": {"start": 0, "end": 3, "absolute": False},
        "turn": {"start": 3, "end": 7, "absolute": False, "rotation_type": "quaternion"},
        "grip": {"start": 7, "end": 8, "absolute": False, "kind": "velocity"},
    }
    assert modality["state"] == {"state": {"start": 0, "end": 8}} and "all of observation.state as one group" in said
    wanted = ["move=0:3 delta", "turn=3:7 delta quat_wxyz", "grip=7:8 velocity"]
    assert (groups_of(out), groups_of(out, "observation/state")) == (wanted, [])
    (out / "manifest.json").unlink()
    shutil.rmtree(out / "meta/beam_envlog")
    assert groups_of(out) == wanted


@pytest.mark.parametrize(
    ("form", "type_"),
    [("rotvec", "axis_angle"), ("euler_xyz", "euler_angles_rpy"), ("matrix", "matrix"), ("quat_xyzw", 0), ("6d", 0)],
)
def test_a_rotation_that_groot_would_misread_gets_no_type(form, type_, out):
    modality, said = for_groot([operations.convert_rotations(poses(POSE_GROUPS), form)], out)
    assert (modality["action"]["turn"].get("rotation_type", 0), "would misread" in said) == (type_, not type_)
    assert open_episodes(out)[0].groups["action"]["turn"].rotation == form


@pytest.mark.parametrize(
    ("entry", "names", "group"),
    [
        ({"end": 7, "rotation_type": "quaternion", "absolute": True}, None, "turn=3:7 absolute quat_wxyz"),
        ({"end": 7, "rotation_type": "quaternion"}, list("abcxyzwd"), "turn=3:7 quat_xyzw"),
        ({"end": 6, "rotation_type": "euler_angles_ypr", "absolute": False}, None, "turn=5+4+3 delta euler_xyz"),
        ({"start": 0, "end": 6, "rotation_type": "rotation_6d", "range": [-1, 1]}, None, "turn=0:6"),
    ],
)
def test_entries_are_read_and_written_as_they_were(entry, names, group, out, tmp_path):
    stated = {"action": {"all": {"start": 0, "end": 8}, "turn": {"start": 3} | entry}}
    source = foreign(tmp_path / "source", stated, names=names)
    assert groups_of(source) == [group]
    assert for_groot(open_episodes(source), out)[0]["action"] == stated["action"]


def test_deltas_of_an_unknown_rotation_are_not_thinned_silently(tmp_path):
    turn = {"start": 0, "end": 6, "rotation_type": "rotation_6d", "absolute": False}
    with pytest.raises(UsageError, match="action"):
        list(open_episodes(foreign(tmp_path / "source", {"action": {"turn": turn}})).apply(every=2))


def test_entries_of_other_features_follow_their_groups(out, tmp_path):
    hand = {"start": 3, "end": 7, "rotation_type": "quaternion", "original_key": "observation.eef"}
    source = foreign(tmp_path / "source", {"state": {"hand": hand}}, state=POSES, eef=POSES)
    modality, _ = for_groot(open_episodes(source).apply(rotation="rotvec"), out)
    assert modality["state"] == {"hand": hand | {"end": 6, "rotation_type": "axis_angle"}}


def test_scattered_ungrouped_and_padded_dimensions(out):
    given = operations.set_field(poses("action.arm=0:3 delta"), "action", "pad(action[:, [0, 7, 1, 2]], 6)")
    modality, said = for_groot([given], out)
    assert ranges(modality["action"]) == {"arm_1": (0, 1), "action_1_2": (1, 2), "arm_2": (2, 4)}
    assert modality["action"]["arm_2"]["absolute"] is False and "are no neighbours" in said
    assert groups_of(out) == ["arm=0+2+3 delta"]


def test_joined_fields_name_their_entries_and_take_groups(out):
    given = poses(pos=POSES[:, :3], quat=POSES[:, 3:7], tool=POSES[:, 7])
    modality, _ = for_groot([given], out, groups="observation/quat.hand=0:4 quat_wxyz")
    assert ranges(modality["state"]) == {"pos": (0, 3), "hand": (3, 7), "tool": (7, 8)}
    assert modality["state"]["hand"]["rotation_type"] == "quaternion"
    with pytest.raises(UsageError, match="observation/quot, which is no field"):
        for_groot([given], out, groups="observation/quot.hand=0:4", overwrite=True)


def test_bare_ranges_are_all_entries_and_keep_what_is_known(out):
    groups = {"left.arm": "0:7", "wrist": (3, 7), "state.base": "7"}
    modality, said = for_groot([poses(POSE_GROUPS)], out, groups=groups)
    assert ranges(modality["state"]) == {"left.arm": (0, 7), "wrist": (3, 7), "base": (7, 8)}
    assert modality["action"] == {
        "left.arm": {"start": 0, "end": 7},
        "wrist": {"start": 3, "end": 7, "absolute": False, "rotation_type": "quaternion"},
    }
    assert "will not see the dimensions [7] of action" in said


def test_entries_follow_a_reordering_and_are_not_claimed_for_another_robot(out, tmp_path):
    names, stated = list("abcdefgh"), {"action": {"grip": {"start": 7, "end": 8}}}
    first = foreign(tmp_path / "first", stated, names=names)
    second = foreign(tmp_path / "second", {"action": {"grip": {"start": 0, "end": 1}}}, names=names[::-1])
    grip = for_groot(open_episodes([second, first]), out, preset=None)[0]["action"]["grip"]
    assert list(open_episodes(out)[0].names["action"][grip["start"] : grip["end"]]) == ["h"]
    write_episodes([poses(number=1)], other := tmp_path / "other", format="lerobot")
    modality, said = for_groot(open_episodes([first, other]), out, preset=None, overwrite=True)
    assert modality == {"action": {}} and "without action.grip" in said
    assert for_groot(open_episodes(first), tmp_path / "grown", preset=None, append=True)[0] == stated
    assert for_groot(open_episodes([first, other]), tmp_path / "grown", preset=None, append=True)[0] == modality


def test_a_file_that_was_edited_overrules_the_manifest(out):
    for_groot([poses(POSE_GROUPS)], out)
    handmade.change(out / "meta/modality.json", lambda stated: stated.update(action={"all": {"start": 0, "end": 8}}))
    assert groups_of(out) == ["all=0:8"]
