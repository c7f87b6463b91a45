"""Every HDF5 reader on a made-up environment, in which each value is the time that it is from."""

import io
import itertools
import json

import h5py
import numpy as np
import pytest
import raw
from PIL import Image

from beam_envlog import DamageError, UsageError, open_episodes, write_episodes
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _columns, _tasks, _tree
from beam_envlog._model._episode import block_of
from beam_envlog._read._planning import make_plan

ROWS, START = 6, 10
KINDS = ["aloha", "d4rl", "maniskill", "robomimic", "libero", "isaac"]
JOINTS = "articulation/robot/joint_position"


def clock(times):
    return np.stack([times, times], axis=1).astype("f4")


def record(kind, folder, camera=None, add=lambda group, rows: None, lengths=(ROWS,)):
    """Action t is taken at time t, and its reward is t. Each kind stores the rows that its recorder does."""
    for number, length in enumerate(lengths):
        times = START + np.arange(length + 1)
        before, after = times[:-1], times[1:]
        place, observed, others = {
            "aloha": ("/", {"observations": before}, {"action": before, "base_action": before}),
            "d4rl": ("/", {"observations": before, "next_observations": after}, {"infos/qpos": before}),
            "maniskill": (f"traj_{number}", {"obs": times}, {"env_states/actors/cube": times, "effort": before}),
            "robomimic": (f"data/demo_{number}", {"obs": before, "next_obs": after}, {"states": before}),
            "libero": (f"data/demo_{number}", {"obs": after}, {"states": before, "robot_states": after, "aim": before}),
            "isaac": (
                f"data/demo_{number}",
                {"obs": before},
                {f"states/{JOINTS}": after, f"initial_state/{JOINTS}": times[:1], "processed_actions": before},
            ),
        }[kind]
        with h5py.File(folder / (f"episode_{number}.hdf5" if kind == "aloha" else "a.h5"), "a") as file:
            group = file.require_group(place)
            group.update({name: clock(own) for name, own in others.items()})
            group.update({} if kind == "aloha" else {"actions": clock(before), "rewards": before * 1.0})
            for name, own in observed.items():
                group.update({f"{name}/qpos": clock(own)} | ({f"{name}/top": camera(own)} if camera else {}))
            if kind == "d4rl":
                group["terminals"], group["timeouts"] = before < 0, before == before[-1]
            if kind == "libero":
                file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "lift"})
            add(group, length)
    return folder


def leaves(episode):
    return {_tree.name_of(path): column for path, column in _tree.leaves(dict(episode.steps))}


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_of_a_row_is_from_one_time(kind, tmp_path):
    episodes = open_episodes(record(kind, tmp_path))
    fields = {name: own for name, own in leaves(episodes[0]).items() if own.ndim == 2 or name == "reward"}
    times = fields["observation/qpos"][:, 0]
    count = len(times) - (episodes[0].final_step == "filler")
    assert len(fields) > 2 and times.tolist() == list(range(START + (kind == "libero"), int(times[-1]) + 1))
    assert count == ROWS - (kind == "libero")
    samples = episodes.samples(list(fields))
    for name, column in fields.items():
        assert column.reshape(len(times), -1)[:count, 0].tolist() == times[:count].tolist(), name
        assert [np.ravel(sample[name])[0] for sample in samples] == times[:count].tolist(), name
    (segment,) = make_plan(tmp_path).sources[0].segments
    for start, stop in itertools.combinations(range(len(times) + 1), 2):
        if (rows := segment.decode_rows(0, start, stop, ReadOptions())) is not None:
            assert _columns.equal(rows, _tree.sliced(dict(episodes[0].steps), slice(start, stop)))


def test_none_of_isaacs_states_is_lost_or_left_in_a_wrong_row(tmp_path):
    def add(group, rows):
        group["states/rigid_object/cube/root_velocity"] = clock(START + 1 + np.arange(rows))

    (episode,) = open_episodes(record("isaac", tmp_path, add=add))
    assert episode.metadata["last_state"]["articulation"]["robot"]["joint_position"][0] == START + ROWS
    assert list(episode.steps["states"]) == ["articulation"]
    assert leaves(episode)["next_states/rigid_object/cube/root_velocity"][0, 0] == START + 1


def pixels(times, channels=(3,), dtype="u1", scale=1):
    return np.stack([np.full((16, 24, *channels), time * scale, dtype) for time in times])


def files(frames, kind):
    def one(frame):
        Image.fromarray(frame).save(file := io.BytesIO(), kind)
        return file.getvalue()

    return list(map(one, frames))


def padded(contents):
    return (
        np.array(contents, f"S{max(map(len, contents)) + contents[0][-20] % 7}").view("u1").reshape(len(contents), -1)
    )


def ragged(contents):
    return np.fromiter((np.frombuffer(own, "u1") for own in contents), object).astype(h5py.vlen_dtype("u1"))


CAMERAS = {
    "channels first": (lambda times: pixels(times).transpose(0, 3, 1, 2), "camera", 1),
    "floats": (lambda times: pixels(times, dtype="f4", scale=1 / 32), "camera", 1 / 32),
    "padded JPEG": (lambda times: padded(files(pixels(times), "jpeg")), "camera", 1),
    "PNG strings": (lambda times: np.array(files(pixels(times), "png")), "camera", 1),
    "ragged PNG": (lambda times: ragged(files(pixels(times), "png")), "camera", 1),
    "depth PNG": (lambda times: padded(files(pixels(times, (), "u2", 1000), "png")), "depth", 1000),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", CAMERAS)
def test_a_camera_is_one_however_it_is_stored(kind, way, tmp_path):
    camera, role, scale = CAMERAS[way]
    episodes = open_episodes(record(kind, tmp_path, camera))
    seen, frames = leaves(episodes[0]), episodes.samples({"observation/top": [0, 1]})
    assert episodes[0].roles == {"action": "action", "observation/qpos": "state", "observation/top": role}
    shown = seen["observation/top"][:, 0, 0, 0]
    assert (shown / scale).tolist() == seen["observation/qpos"][:, 0].tolist()
    assert "next_observation" not in episodes[0].steps
    assert np.array_equal(frames[len(shown) - 2]["observation/top"], seen["observation/top"][-2:])


def test_next_pictures_that_say_more_are_kept(tmp_path, out):
    def add(group, rows):
        group["next_obs/qpos"][2] = 0

    write_episodes(open_episodes(record("robomimic", tmp_path, CAMERAS["ragged PNG"][0], add) / "a.h5"), out)
    assert leaves(open_episodes(out)[0])["next_observation/top"][:, 0, 0, 0].tolist() == [11, 12, 13, 14, 15, 16, 0]


@pytest.mark.parametrize("kind", ["aloha", "maniskill", "robomimic"])
def test_a_png_that_is_cut_short_is_damage(kind, tmp_path):
    source = record(kind, tmp_path, lambda t: ragged([*files(pixels(t[1:]), "png"), files(pixels(t), "png")[0][:-9]]))
    with pytest.raises(DamageError, match="top is no whole PNG file"):
        [episode.steps for episode in open_episodes(source)]


def test_any_floats_among_alohas_images_are_a_camera(tmp_path):
    def add(group, rows):
        group["observations/images/top"] = pixels(range(1, rows + 1), dtype="f4", scale=20.5)

    assert open_episodes(record("aloha", tmp_path, add=add))[0].roles["observation/images/top"] == "camera"


@pytest.mark.parametrize(
    ("cameras", "colours", "is_true"), [("padded", "bgr", True), ("padded", "rgb", False), ("strings", "bgr", False)]
)
def test_the_order_of_alohas_colours_can_be_overruled(cameras, colours, is_true, tmp_path):
    (episode,) = open_episodes(raw.aloha(tmp_path / "raw", [3], cameras), encoded_colours=colours)
    wanted = raw.frames(3, 4)[..., :: 1 if is_true else -1]
    assert np.abs(leaves(episode)["observation/images/top"].astype(int) - wanted).max() < 4
    with pytest.raises(UsageError, match="hold no JPEG or PNG"):
        open_episodes(raw.aloha(tmp_path / "plain", [3]), encoded_colours=colours)


def test_alohas_mirrored_episodes_are_read(tmp_path):
    source = raw.aloha(tmp_path / "raw", [0, 1])
    (source / "episode_1.hdf5").rename(source / "mirror_episode_0.hdf5")
    assert [episode.id for episode in open_episodes(source)] == ["raw/episode_0", "raw/mirror_episode_0"]


@pytest.mark.parametrize("kind", ["aloha", "maniskill", "robomimic"])
@pytest.mark.parametrize("lengths", [(12, 14), (14, 14, 12), (3, 2, 9)])
def test_an_array_that_is_stated_once_is_metadata_whatever_the_length(kind, lengths, tmp_path):
    observed = "observations" if kind == "aloha" else "obs"
    once = {"home_pose": np.arange(14.0), f"{observed}/intrinsics": np.eye(3), f"{observed}/bias": np.ones(12)}
    episodes = list(open_episodes(record(kind, tmp_path, add=lambda group, _: group.update(once), lengths=lengths)))
    assert len(episodes) == len(lengths)
    for episode in episodes:
        assert list(episode.steps["observation"]) == ["qpos"] and "home_pose" not in episode.steps
        np.testing.assert_equal({name: _tree.get(episode.metadata, tuple(name.split("/"))) for name in once}, once)


@pytest.mark.parametrize("kind", ["aloha", "maniskill", "robomimic"])
@pytest.mark.parametrize("lengths", [(9,), (9, 12)])
def test_an_observation_that_was_cut_short_is_still_damage(kind, lengths, tmp_path):
    def add(group, rows):
        group["observations/force" if kind == "aloha" else "obs/force"] = np.ones((rows - 2, 6))

    with pytest.raises(DamageError, match="force has"):
        list(open_episodes(record(kind, tmp_path, add=add, lengths=lengths)))


TEXT = "tür zu"  # It has as many letters as an episode has steps, and as many bytes as ManiSkill has observations.
SPELT = np.frombuffer(TEXT.encode(), "u1")
FORMS = {
    "variable": ("language_instruction", TEXT),
    "fixed": ("instruction", np.array(TEXT.encode(), "S20")),
    "spaces": ("task", np.bytes_(TEXT.encode().ljust(20))),
    "one element": ("task", np.array([TEXT], h5py.string_dtype())),
    "one fixed element": ("language_raw", np.array([TEXT.encode()])),
    "opaque": ("prompt", np.void(TEXT.encode())),
    "uint8": ("language_instruction", SPELT),
    "JSON": ("ep_meta", json.dumps({"layout_id": 1, "lang": TEXT})),
    "JSON in bytes": ("info", np.frombuffer(json.dumps({"about": {"instruction": TEXT}}).encode(), "u1")),
    "JSON as the task": ("task", json.dumps({"instruction": TEXT, "id": 3})),
}
ROW_FORMS = {
    "variable": lambda texts: np.array(texts, h5py.string_dtype()),
    "fixed": lambda texts: np.array([text.encode() for text in texts]),
    "one element": lambda texts: np.array([[text.encode()] for text in texts]),
    "uint8": lambda texts: np.array([text.encode() for text in texts], "S30").view("u1").reshape(len(texts), -1),
}


def tasks(source):
    return _tasks.tasks_of(block_of(open_episodes(source)[0])).by_row.tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("aloha", "."),
        ("d4rl", "."),
        ("maniskill", "."),
        ("maniskill", "/"),
        *(("robomimic", at) for at in (".", "/data", "/")),
    ],
)
def test_an_instruction_is_found_in_any_form(kind, place, form, tmp_path):
    name, value = FORMS[form]
    adders = {
        "attribute": lambda group, _: group[place].attrs.create(name, value),
        "dataset": lambda group, _: group[place].update({name: value}),
    }
    for way, add in adders.items():
        (tmp_path / way).mkdir()
        assert set(tasks(record(kind, tmp_path / way, add=add, lengths=[len(SPELT)]))) == {TEXT}, way


@pytest.mark.parametrize("form", ROW_FORMS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["instruction", "lang"])
def test_an_instruction_is_found_in_each_row(kind, form, name, tmp_path):
    texts = [TEXT] * 3 + [TEXT if name == "lang" else "let go"] * 3
    source = record(kind, tmp_path, add=lambda group, _: group.update({name: ROW_FORMS[form](texts)}))
    assert tasks(source)[:5] == (texts[1:] if kind == "libero" else texts[:5])


def test_a_demos_instruction_overrules_its_files_and_other_text_is_none(tmp_path):
    def add(group, rows):
        group.parent.attrs.update(instruction="tidy up", env_args=json.dumps({"env_kwargs": {"task": "Lift"}}))
        group.attrs.update({"ep_meta": json.dumps({"lang": TEXT})} if rows == 4 else {"language": "en"})

    episodes = open_episodes(record("robomimic", tmp_path, add=add, lengths=(4, 5)))
    assert [episode.metadata["language_instruction"] for episode in episodes] == [TEXT, "tidy up"]
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        del file["data"].attrs["instruction"]
    assert open_episodes(tmp_path)[1].metadata == {"language": "en"}
