"""The roles and groups that the HDF5 readers say. The files are made up, in the layouts of the real recorders."""

import json

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from beam_envlog import UsageError, open_episodes, write_episodes

ROWS = 6
FRAMES = np.zeros((ROWS, 16, 16, 3), "u1")


def vectors(prefix="", rows=ROWS, **widths):
    return {prefix + name: np.zeros((rows, width), "f4") for name, width in widths.items()}


def demo(path, arrays, arguments=None, attributes=(), **of_root):
    with h5py.File(path, "w") as file:
        file.create_group("data/demo_0").update(arrays)
        file["data/demo_0"].attrs.update(attributes)
        file["data"].attrs.update({"env_args": json.dumps(arguments)} if arguments else {})
        file.attrs.update(of_root)
    return path


def state_of(episode):
    return sorted(name.removeprefix("observation/") for name, role in episode.roles.items() if role == "state")


def groups_of(episode, name="action"):
    return ", ".join(map(str, episode.groups.get(name, {}).values()))


@pytest.mark.parametrize("width", [14, 7])
def test_alohas_state_is_its_joints(width, tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file.update(vectors("observations/", qpos=width, qvel=width, effort=width) | vectors(action=width))
    (episode,) = open_episodes(tmp_path)
    assert episode.roles == {"action": "action", "observation/qpos": "state"}
    arms = "left_arm=0:6 absolute, left_gripper=6:7 absolute, right_arm=7:13 absolute, right_gripper=13:14 absolute"
    assert groups_of(episode) == groups_of(episode, "observation/qpos") == (arms if width == 14 else "")
    assert state_of(open_episodes(tmp_path, fields=["observation/qvel"])[0]) == []


HAND = {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
OTHER_HAND = {name.replace("0", "1"): width for name, width in HAND.items()}
BASE = {"robot0_base_pos": 3, "robot0_base_quat": 4, "robot0_base_to_eef_pos": 3, "robot0_base_to_eef_quat": 4}
ISAAC_HAND = {"eef_pos": 3, "eef_quat": 4, "gripper_pos": 2}


@pytest.mark.parametrize(
    ("state", "others", "camera"),
    [
        (HAND | {"object": 10}, {"robot0_joint_pos": 7, "robot0_gripper_qvel": 2}, None),
        (HAND, {"object": 10}, FRAMES),
        (HAND, {"object": 10}, np.full((ROWS, 3, 16, 16), 0.5, "f4")),
        (HAND | OTHER_HAND, {"object": 10, "robot1_joint_vel": 7}, FRAMES),
        (BASE | {"robot0_gripper_qpos": 2}, {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "object": 9}, FRAMES),
        ({"ee_states": 6, "gripper_states": 2}, {"ee_pos": 3, "ee_ori": 3, "joint_states": 7}, FRAMES),
        (ISAAC_HAND | {"object": 39}, {"actions": 7, "joint_pos": 9}, None),
        ({"joint_pos": 9, "joint_vel": 9}, {"actions": 7, "last_action": 7}, None),
    ],
)
def test_the_state_of_a_demo_is_what_its_trainers_take(state, others, camera, tmp_path):
    seen = vectors(**state, **others) | ({} if camera is None else {"front": camera})
    arrays = {f"obs/{name}": own for name, own in seen.items()} | vectors(actions=7, states=20)
    arrays |= {f"next_obs/{name}": own + 1 for name, own in seen.items()}
    (episode,) = open_episodes(demo(tmp_path / "a.hdf5", arrays))
    assert "next_observation" in episode.steps and state_of(episode) == sorted(state)
    assert episode.roles.get("observation/front") == (None if camera is None else "camera")


def test_without_observations_the_simulators_state_is_the_state(tmp_path):
    assert state_of(open_episodes(demo(tmp_path / "a.hdf5", vectors(actions=7, states=20)))[0]) == ["states"]


OSC = {"type": "OSC_POSE", "input_max": 1, "input_min": -1, "output_max": [0.05] * 3 + [0.5] * 3}
MOVE, TURN = "eef_position=0:3 delta", "eef_rotation=3:6 delta rotvec"
RELATIVE = f"{MOVE}, {TURN}, gripper=6:7 absolute"
ABSOLUTE = RELATIVE.replace("delta", "absolute")
MOBILE = {"type": "HYBRID_MOBILE_BASE", "body_parts": {"right": OSC, "torso": {"type": "JOINT_POSITION"}}}
ORDER = {"body_part_ordering": ["right", "right_gripper", "base", "torso"]}


def composite(**parts):
    return {"type": "BASIC", "body_parts": parts}


def two_hands(first, second, starts):
    move, grip, other_move, other_grip = starts
    parts = {}
    for name, start, gripper in ((first, move, grip), (second, other_move, other_grip)):
        parts[start] = f"{name}_eef_position={start}:{start + 3} delta"
        parts[start + 3] = f"{name}_eef_rotation={start + 3}:{start + 6} delta rotvec"
        parts[gripper] = f"{name}_gripper={gripper}:{gripper + 1} absolute"
    return ", ".join(parts[start] for start in sorted(parts))


def robosuite(path, robots, config, arrays, **more):
    return demo(path, arrays, {"type": 1, "env_kwargs": {"robots": robots, "controller_configs": config}}, **more)


@pytest.mark.parametrize(
    ("robots", "config", "width", "groups"),
    [
        (["Panda"], OSC, 7, RELATIVE),
        ("Panda", OSC | {"control_delta": False}, 7, ABSOLUTE),
        (["Panda"], OSC, 6, f"{MOVE}, {TURN}"),
        (["Panda"], OSC | {"output_max": [1, 1, 1, 0, 0, 1]}, 7, RELATIVE.replace(" rotvec", "")),
        (["Panda"], {"type": "OSC_POSITION"}, 4, f"{MOVE}, gripper=3:4 absolute"),
        (["UR5e"], {"type": "JOINT_POSITION"}, 7, "arm=0:6 delta, gripper=6:7 absolute"),
        (["Panda"], {"type": "JOINT_VELOCITY"}, 8, "arm=0:7 velocity, gripper=7:8 absolute"),
        (["Panda"], {"type": "JOINT_TORQUE"}, 8, "arm=0:7, gripper=7:8 absolute"),
        (["Panda"] * 2, OSC, 14, two_hands("robot0", "robot1", (0, 6, 7, 13))),
        (["Panda"] * 2, [composite(right=OSC)] * 2, 14, two_hands("robot0", "robot1", (0, 6, 7, 13))),
        (["Baxter"], OSC, 14, two_hands("right", "left", (0, 6, 7, 13))),
        (["Baxter"], composite(right=OSC, left=OSC), 14, two_hands("right", "left", (0, 12, 6, 13))),
        (["Panda"], composite(arms={"right": OSC, "left": OSC}, base={"type": "JOINT_VELOCITY"}), 7, RELATIVE),
        (["Panda"], composite(right=OSC | {"input_type": "absolute", "control_delta": True}), 7, ABSOLUTE),
        ("PandaMobile", OSC, 12, f"{RELATIVE}, base=7:10 velocity, torso=10:11, base_mode=11:12 absolute"),
        (
            "PandaOmron",
            MOBILE | {"composite_controller_specific_configs": ORDER},
            12,
            f"{RELATIVE}, base=7:10 velocity, torso=10:11 delta, base_mode=11:12 absolute",
        ),
        ("PandaOmron", MOBILE, 12, f"{MOVE}, {TURN}"),
        (["Panda"], OSC, 10, ""),
        (["Panda"], OSC | {"impedance_mode": "variable_kp"}, 13, ""),
        (["Panda"], composite(right=OSC | {"input_type": "delta", "control_delta": False}), 7, ""),
        (["GR1"], composite(right=OSC, left=OSC) | {"type": "WHOLE_BODY_IK"}, 14, ""),
        (["Unheard"], {"type": "JOINT_POSITION"}, 7, ""),
        (["Panda"], None, 7, ""),
    ],
)
def test_the_controller_gives_the_groups_of_the_action(robots, config, width, groups, tmp_path):
    assert groups_of(open_episodes(robosuite(tmp_path / "a.hdf5", robots, config, vectors(actions=width)))[0]) == groups


def test_thinned_commands_turn_the_hand_as_far(tmp_path):
    actions = np.random.default_rng(0).uniform(-1, 1, (ROWS, 7))
    path = robosuite(tmp_path / "a.hdf5", ["Panda"], OSC | {"input_max": 2, "input_min": -2}, {"actions": actions})
    assert open_episodes(path)[0].groups["action"]["eef_rotation"].angle_scale == 0.25
    first = open_episodes(path).apply(every=2)[0].steps["action"][0]
    turns = Rotation.from_rotvec(actions[:2, 3:6] / 4)
    assert np.allclose(first, [*actions[:2, :3].sum(0), *(turns[1] * turns[0]).as_rotvec() * 4, actions[0, 6]])


def test_actions_that_were_made_poses_are_absolute_whatever_the_controller_was(tmp_path):
    positions = np.linspace([0, 0, 1], [0.1, 0, 0.8], ROWS)
    actions = np.hstack([positions + 0.02, np.tile([2.2, 2.2, 0, -1], (ROWS, 1))])
    path = robosuite(tmp_path / "a.hdf5", ["Panda"], OSC, {"actions": actions, "obs/robot0_eef_pos": positions})
    assert groups_of(open_episodes(path)[0]) == ABSOLUTE


def test_observed_rotations_have_their_forms(tmp_path, out):
    arrays = vectors("obs/", **HAND) | vectors("next_obs/", **HAND) | vectors(actions=7)
    write_episodes(episodes := open_episodes(demo(tmp_path / "a.hdf5", arrays)), out)
    for episode in (episodes[0], open_episodes(out)[0]):
        assert {name: groups_of(episode, name) for name in episode.groups} == {
            "observation/robot0_eef_pos": "eef_position=0:3 absolute",
            "observation/robot0_eef_quat": "eef_rotation=0:4 absolute quat_xyzw",
            "observation/robot0_gripper_qpos": "gripper=0:2 absolute",
        }
    arrays = vectors("obs/", ee_states=6, gripper_states=2) | vectors(actions=7, robot_states=9)
    (libero,) = open_episodes(demo(tmp_path / "b.hdf5", arrays))
    assert groups_of(libero, "observation/ee_states").endswith("eef_rotation=3:6 absolute rotvec")
    assert groups_of(libero, "robot_states").endswith("eef_rotation=5:9 absolute quat_xyzw")


def isaac(path, turn, **of_root):
    quaternions, poses = np.float32([turn] * ROWS), np.float32([[1, 2, 3, *turn]] * ROWS)
    arrays = {"actions": np.hstack([poses, poses[:, :1]]), "obs/eef_quat": quaternions}
    arrays |= {"obs/cube_orientations": np.tile(quaternions, 3), "obs/actions": arrays["actions"]}
    arrays["obs/object"] = np.hstack([np.tile(poses, 3), np.zeros((ROWS, 18), "f4")])
    arrays |= {"states/rigid_object/cube/root_pose": poses, "initial_state/rigid_object/cube/root_pose": poses[:1]}
    return demo(path, arrays, {"env_name": "Isaac-Stack-Cube-Franka-IK-Abs-v0", "type": 2}, **of_root)


def test_isaacs_two_orders_of_quaternions_become_one(tmp_path, out):
    sources = (
        isaac(tmp_path / "a.hdf5", [0.8, 0.6, 0, 0]),
        isaac(tmp_path / "b.hdf5", [0.6, 0, 0, 0.8], format_version=1),
    )
    write_episodes(open_episodes(list(sources)), out)
    old, new = open_episodes(out)
    assert groups_of(new, "observation/eef_quat") == "eef_rotation=0:4 absolute quat_wxyz"
    for name in ("action", "observation", "states"):
        np.testing.assert_equal(new.steps[name], old.steps[name])
    assert not open_episodes(isaac(tmp_path / "c.hdf5", [1, 0, 0, 0], format_version=2))[0].groups


def maniskill(folder, modes, width, robot="panda"):
    seen = {"agent/qpos": 9, "agent/qvel": 9, "extra/tcp_pose": 7, "extra/goal_pos": 3, "sensor_param/top/focus": 2}
    with h5py.File(folder / "trajectory.h5", "w") as file:
        for number in range(len(modes)):
            group = file.create_group(f"traj_{number}")
            group.update(vectors("obs/", ROWS + 1, **seen) | vectors(actions=width))
            group.update(vectors("env_states/articulations/", ROWS + 1, **{robot: 31}))
    entries = [{"episode_id": number, "control_mode": mode} for number, mode in enumerate(modes)]
    (folder / "trajectory.json").write_text(json.dumps({"episodes": entries}))
    return folder / "trajectory.h5"


@pytest.mark.parametrize(
    ("mode", "width", "robot", "groups"),
    [
        ("pd_joint_pos", 8, "panda", "arm=0:7 absolute, gripper=7:8 absolute"),
        ("pd_joint_target_delta_pos", 8, "panda_wristcam", "arm=0:7 delta, gripper=7:8 absolute"),
        ("pd_joint_vel", 7, "panda_stick", "arm=0:7 velocity"),
        ("pd_ee_delta_pose", 7, "panda", RELATIVE.replace(" rotvec", "")),
        ("pd_ee_delta_pos", 4, "xarm6_robotiq", f"{MOVE}, gripper=3:4"),
        ("pd_joint_delta_pos", 8, "ant", ""),
        ("pd_ee_delta_pose", 12, "fetch", ""),
    ],
)
def test_maniskills_control_mode_gives_the_groups_of_the_action(mode, width, robot, groups, tmp_path):
    (episode,) = open_episodes(maniskill(tmp_path, [mode], width, robot))
    assert groups_of(episode) == groups
    assert state_of(episode) == ["agent/qpos", "agent/qvel", "extra/goal_pos", "extra/tcp_pose"]
    for name in ("observation/extra/tcp_pose", f"env_states/articulations/{robot}"):
        assert groups_of(episode, name).endswith("_rotation=3:7 absolute quat_wxyz")


def test_unlike_control_modes_in_one_file_are_not_merged(tmp_path, out):
    with pytest.raises(UsageError, match=r"arm=0:7 .* cannot be joined"):
        write_episodes(open_episodes(maniskill(tmp_path, ["pd_joint_pos", "pd_joint_delta_pos"], 8)), out)
