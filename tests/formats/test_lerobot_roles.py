"""LeRobot's writer goes by roles, and its reader says them."""

import shutil

import numpy as np
import pytest
from formats import handmade
from formats.robots import frames, robot
from support import cli, expects, manifest

from beam_envlog import DataWarning, Episode, UsageError, open_episodes, write_episodes
from beam_envlog._formats.lerobot.writing._arranging import Arrange, Sources

ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)
PIXELS = frames(0, 4, (16, 24, 3))


def episode(number=0, **fields):
    return Episode(fields, final_step="action", id=f"demo/{number}", metadata={"task": "go"}).replace(fps=10)


def write(episodes, out, **options):
    write_episodes(episodes, out, format="lerobot", **options)
    return open_episodes(out)[0]


def features(out):
    stated = handmade.load(out / "meta/info.json")["features"]
    return {key: own for key, own in stated.items() if not key.endswith(("index", "timestamp"))}


def assert_a_copy_changes_nothing(out, tmp_path):
    first, copied = open_episodes(out)[0], write(open_episodes(out), tmp_path / "copy")
    assert (copied, copied.roles, copied.groups, copied.names) == (first, first.roles, first.groups, first.names)
    assert features(tmp_path / "copy") == features(out)
    assert not any("feature of its own" in remark for remark in manifest(tmp_path / "copy")["remarks"])


def test_the_fields_of_a_role_are_joined_and_stay(out, tmp_path):
    observed = {"pos": ROWS, "quat": np.float32([[1, 0, 0, 0]] * 4), "open": np.arange(4) % 2}
    given = episode(observation=observed, action={"move": -ROWS, "grip": np.ones(4, bool)})
    given = given.replace(groups="observation/quat.hand=0:4 quat_wxyz, action/move.step=0:2 delta")
    found = write([given.replace(names={"observation/pos": ["x", "y"]})], out)
    state = found.steps["observation"]["state"]
    assert (state.dtype, state[1].tolist()) == (np.float32, [1, 2, 3, 1, 0, 0, 0])
    assert found.steps["action"][1].tolist() == [1, -2, -3]
    assert features(out)["observation.state"]["names"][:4] == ["open", "pos/x", "pos/y", "quat/0"]
    assert found.roles == {"observation/state": "state", "action": "action"}
    assert str(found.groups["observation/state"]["hand"]) == "hand=3:7 quat_wxyz"
    assert str(found.groups["action"]["step"]) == "step=1:3 delta"
    assert features(out).keys() >= {"observation.pos", "observation.open", "action.move", "action.grip"}
    order = "observation/open (0:1), observation/pos (1:3), observation/quat (3:7), in this order"
    assert order in manifest(out)["remarks"][0]
    assert_a_copy_changes_nothing(out, tmp_path)


@pytest.mark.parametrize(
    ("roles", "state"),
    [
        ({"observation/speed": "state"}, [20, 30, 2, 3]),
        ({"observation/speed": "state", "observation/state": "none"}, [20, 30]),
    ],
)
def test_a_field_that_holds_the_key_and_is_not_all_of_the_role_steps_aside(roles, state, out, tmp_path):
    given = episode(observation={"state": ROWS, "speed": 10 * ROWS}, action=ROWS)
    found = write([given.replace(roles=roles)], out)
    assert found.steps["observation"]["state"][1].tolist() == state
    assert np.array_equal(found.steps["source_observation"]["state"], ROWS)
    assert_a_copy_changes_nothing(out, tmp_path)


@pytest.mark.parametrize(
    "stored",
    [
        PIXELS,
        PIXELS.transpose(0, 3, 1, 2),
        PIXELS.astype(np.float32),
        (PIXELS.transpose(0, 3, 1, 2) / 255).astype(np.float16),
    ],
)
def test_a_camera_is_one_however_and_wherever_it_is_stored(stored, out, tmp_path):
    found = write([episode(img=stored, state=ROWS, actions=-ROWS)], out)
    assert np.array_equal(found.steps["observation"]["images"]["img"], PIXELS)
    assert features(out).keys() == {"observation.images.img", "observation.state", "action", "state", "actions"}
    assert features(out)["observation.images.img"]["dtype"] == "video"
    assert_a_copy_changes_nothing(out, tmp_path)


def test_the_scale_of_floats_is_that_of_the_whole_episode(out):
    dark = PIXELS.astype(np.float32)
    dark[0] = 1
    write([episode(n, img=own, state=ROWS, action=ROWS) for n, own in enumerate([dark, dark / 255])], out)
    assert [np.array_equal(own.steps["observation"]["images"]["img"], dark) for own in open_episodes(out)] == [True] * 2
    with pytest.warns(DataWarning, match="rounded to 256 levels, which is lossy: 4"):
        write([episode(img=dark + 0.3, state=ROWS, action=ROWS)], out, overwrite=True)


@pytest.mark.parametrize("last", [-0.5, 1.3, 300, np.nan])
def test_values_that_are_no_brightness_are_refused(last, out):
    stored = PIXELS / 255
    stored[-1, 0, 0] = last
    with pytest.raises(UsageError, match=r"in the camera img, and brightness.*SetRoles"):
        write([episode(img=stored, state=ROWS, action=ROWS)], out)


@pytest.mark.parametrize(
    "stack",
    [
        lambda parts: np.stack(parts, axis=1),
        lambda parts: np.concatenate(parts, axis=-1),
        lambda parts: np.concatenate(parts, axis=-1).transpose(0, 3, 1, 2) / 255,
    ],
)
def test_each_frame_of_a_stack_gets_a_feature(stack, out):
    parts = [frames(number, 4, (16, 24, 3)) for number in range(3)]
    found = write([episode(observation={"cam": stack(parts), "state": ROWS}, action=ROWS)], out)
    for name, wanted in zip(("cam_before_2", "cam_before_1", "cam"), parts):
        assert np.array_equal(found.steps["observation"]["images"][name], wanted)
    assert "has the newest frame" in manifest(out)["remarks"][0]


def test_depth_masks_and_plain_data_stay_exact(out, tmp_path):
    big = frames(0, 4, (64, 64, 3))
    observed = {"state": ROWS, "depth": big[..., :1] / 7, "mask": big.transpose(0, 3, 1, 2), "ids": big, "skin": big}
    roles = {"observation/ids": "depth", "observation/skin": "none"}
    found = write([episode(observation=observed, action=ROWS).replace(roles=roles)], out)
    stored = found.steps["observation"]
    assert all(np.array_equal(stored[name], observed[name]) for name in ("depth", "mask", "skin"))
    assert np.array_equal(stored["images"]["ids"], big) and not (out / "videos").exists()
    depths = dict.fromkeys(("observation/depth", "observation/mask", "observation/images/ids"), "depth")
    assert found.roles == depths | {"observation/state": "state", "action": "action"}
    assert_a_copy_changes_nothing(out, tmp_path)


@expects("encoded again")
def test_a_video_with_another_role(out, tmp_path):
    source = open_episodes(handmade.build(tmp_path / "source", lengths=(4,)))
    wanted, name = source[0].steps["observation"]["images"]["top"], "observation/images/top"
    for role, dtype in (("none", "uint8"), ("depth", "video")):
        found = write([source[0].replace(roles={name: role}).slice(1)], out, video="av1", overwrite=True)
        assert (features(out)[handmade.CAMERA]["dtype"], found.roles.get(name, "none")) == (dtype, role)
        assert np.array_equal(found.steps["observation"]["images"]["top"], wanted[1:])


def test_the_next_frame_is_not_shown_to_a_policy(out):
    write([episode(observation={"cam": PIXELS, "state": ROWS}, next_observation={"cam": PIXELS}, action=ROWS)], out)
    assert [key for key in features(out) if "cam" in key] == ["observation.images.cam", "next_observation.cam"]


def test_another_observation_is_no_state_until_the_advice_is_followed(out, tmp_path):
    source = handmade.build(tmp_path / "source", lengths=(4,), columns=lambda *_: {"observation.force": ROWS[:, 0]})
    said = cli("convert", source, "-o", out, "--format=lerobot", "--drop=observation/state", "--workers=1").stderr
    assert "the state with --role observation/force=state" in said and "observation.state" not in features(out)
    assert open_episodes(out)[0].roles == {"action": "action", "observation/images/top": "camera"}
    found = write(open_episodes(out).apply(role="observation/force=state"), tmp_path / "again")
    assert np.array_equal(found.steps["observation"]["state"], ROWS[:, 0])


@expects("policies need", "another program")
def test_a_copy_keeps_the_keys_that_openpi_reads(out, tmp_path):
    source = tmp_path / "source"
    given = episode(image=PIXELS, state=ROWS, actions=ROWS)
    with pytest.MonkeyPatch.context() as patch:
        _as_earlier_releases_did(patch, cameras=("image",), arrays={"state", "actions"})
        write([given], source)
    (source / "manifest.json").unlink()
    shutil.rmtree(source / "meta/beam_envlog")
    assert write(open_episodes(source), out).roles == {"image": "camera", "state": "state", "actions": "action"}
    assert features(out).keys() == {"image", "state", "actions"}


def _as_earlier_releases_did(patch, cameras, arrays):
    """Stands in for their writer, which kept these keys."""
    edit, sources = Arrange.edit, Sources(False, cameras, frozenset(arrays))
    patch.setattr(Arrange, "edit", lambda self, block: edit(Arrange(self.fps, sources), block))


@expects("policies need")
def test_an_append_keeps_the_features_of_the_output(out, tmp_path):
    for number in range(2):
        fields = {"img": PIXELS + number, "head": PIXELS.transpose(0, 3, 1, 2), "state": ROWS + number, "action": ROWS}
        write_episodes([episode(number, **fields)], tmp_path / str(number))
    with pytest.MonkeyPatch.context() as patch:
        _as_earlier_releases_did(patch, cameras=("img",), arrays={"head", "state", "action"})
        write(open_episodes(tmp_path / "0"), out, append=True)
    before = features(out)
    write(open_episodes([tmp_path / "0", tmp_path / "1"]), out, append=True)
    assert features(out) == before and before.keys() == {"img", "head", "state", "action"}
    assert np.array_equal(open_episodes(out)[1].steps["img"], PIXELS + 1)


def test_an_append_joins_as_the_first_run_did(out, tmp_path):
    for number in range(2):
        given = episode(number, observation=PIXELS, joints=ROWS + number, actions=ROWS)
        write_episodes([given.replace(roles={"joints": "state"})], tmp_path / str(number))
        write(open_episodes(tmp_path / str(number)), out, append=True)
    stored = open_episodes(out)[1].steps["observation"]
    assert np.array_equal(stored["state"], ROWS + 1) and np.array_equal(stored["images"]["main"], PIXELS)


def test_another_storage_is_refused_by_name(out):
    write([robot(0, cameras={})], out, fps=10)
    (out / "manifest.json").unlink()
    shutil.rmtree(out / "meta/beam_envlog")
    handmade.change(out / "meta/info.json", lambda info: info.update(storage_format="lance"))
    with pytest.raises(UsageError, match="storage_format 'lance'"):
        open_episodes(out)
