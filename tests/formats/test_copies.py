"""A copy keeps everything, or names what it left."""

import json
import random
import re
import shutil

import av
import h5py
import numpy as np
import pyarrow as pa
import pytest
from formats.handmade import CAMERA, LIST, build, change, load, read, save
from formats.planting import SOURCES, Planter
from formats.test_hdf5 import write_d4rl
from support import EXAMPLE, PUBLIC, cli, expects, manifest, minari, needs_public, rlds

from beam_envlog import open_episodes, write_episodes
from beam_envlog._model._json_text import plain

MODALITY = {"state": {"arm": {"start": 0, "end": 1}}, "action": {"all": {"start": 0, "end": 2}}, "video": {"top": {}}}


def copy(source, out, *flags, to="lerobot"):
    done = cli("convert", source, "-o", out, "--format", to, "--workers", 1, *flags)
    return done.stdout + done.stderr


def add_to_hdf5(path, episode, word):
    with h5py.File(path, "r+") as file:
        arrays = []
        file[episode].visit(arrays.append)
        for node in {"/", episode, *(f"{episode}/{name}" for name in arrays[:3])}:
            file[node].attrs[word()] = 7
        file[f"{word()}/values"] = [1, 2, 3]
        file[f"{episode}/{word()}"] = np.arange(2)


def with_unknowns(kind, folder, word):
    """A source to which things have been added under the names that `word` makes up."""
    if kind in LIST:
        column = word()
        build(folder, kind, columns=lambda _, count: {column: np.arange(count)})
        change(folder / "meta/info.json", lambda info: info.update({word(): {"a": 1}}))
        change(folder / "meta/info.json", lambda info: info["features"]["action"].update({word(): "x"}))
        key = word()
        change(folder / LIST[kind], lambda listed: [entry.update({key: 0.5}) for entry in listed])
    elif kind == "minari":
        shutil.copytree(minari("cartpole-v0"), folder)
        change(folder / "data/metadata.json", lambda stated: stated.update({word(): [1]}))
        add_to_hdf5(folder / "data/main_data.hdf5", "episode_1", word)
    elif kind == "rlds":
        shutil.copytree(rlds("labels"), folder)
        change(folder / "dataset_info.json", lambda info: info.update({word(): "x"}))
    elif kind == "log":
        shutil.copytree(EXAMPLE, folder)
    elif kind == "parquet":
        cli("convert", EXAMPLE, "-o", folder, "--episodes", ":3", "--workers", 1)
    elif kind == "d4rl":
        add_to_hdf5(write_d4rl(path := folder.with_suffix(".hdf5")), "infos", word)
        return path
    else:
        with h5py.File(path := folder.with_suffix(".hdf5"), "w") as file:
            file["data/demo_0/actions"], file["data/demo_0/obs/x"] = np.ones((4, 2)), np.ones((4, 3))
            file["data"].attrs[word()] = "x"
        add_to_hdf5(path, "data/demo_0", word)
        return path
    for place in ("", "meta", "extras/deep"):
        (folder / place).mkdir(parents=True, exist_ok=True)
        (folder / place / f"{word()}.txt").write_text("kept")
    return folder


SAME = dict.fromkeys(LIST, "lerobot") | {"minari": "minari", "rlds": "tfrecord", "parquet": "parquet"}


@pytest.mark.parametrize("flags", [(), ("--where", "index != 2")])
@pytest.mark.parametrize("kind", [*SAME, "log", "d4rl", "robomimic"])
def test_whatever_is_added_to_a_source_is_in_the_copy_or_in_a_warning(kind, flags, tmp_path, out):
    words, rng = [], random.Random(f"{kind}{flags}")

    def word():
        words.append("".join(rng.choices("bcdfghjklm", k=9)))
        return words[-1]

    source, to = with_unknowns(kind, tmp_path / "source", word), SAME.get(kind, "parquet")
    copy(source, out, *flags, to=to)
    written = manifest(out)
    kept = [written["files"], written["logs"], written["structure"], written["meaning"]]
    assert [word for word in words if word not in json.dumps([kept, written["warnings"]])] == []
    if kind in SAME and not flags:
        assert [path.read_text() for path in out.rglob("*.txt") if path.stem in words] == ["kept"] * 3
        assert "ok" in cli("verify", out).stdout
    else:
        assert not [path for path in out.rglob("*.txt") if path.stem in words]


OUR_NAMES = [
    *("is_first", "is_last", "is_terminal", "step_type", "discount", "reward", "action", "observation"),
    *("next_observation", "custom_data", "task", "language_instruction", "attributes", "masks", "first_action"),
    *("metadata", "id", "index", "episode_id", "episode_index", "step_index", "split", "num_steps", "timestamp"),
]


def lost_in_a_copy(kind, names, folder):
    """What was planted under these names, and has a number that the copy lacks."""
    (folder / "source").mkdir()
    SOURCES[kind](folder / "source", planter := Planter(names))
    write_episodes(open_episodes(folder / "source"), folder / "out")
    kept = [(dict(episode.steps), episode.metadata) for episode in open_episodes(folder / "out")]
    text = json.dumps([plain(kept), *(manifest(folder / "out")[key] for key in ("logs", "meaning"))])
    found = set(map(int, re.findall(r"\d+", text)))
    assert planter.planted
    return [place for place, numbers in planter.planted if not found.issuperset(numbers)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", SOURCES)
@expects("")
def test_a_copy_has_every_number_whatever_its_name(kind, seed, tmp_path):
    names = random.Random(kind).sample(OUR_NAMES, len(OUR_NAMES))[seed::4]
    assert lost_in_a_copy(kind, [*names, f"source_{names[0]}", "unheard_of"], tmp_path) == []


@pytest.mark.parametrize("version", LIST)
def test_lerobots_descriptions_come_through_other_formats(version, tmp_path, out):
    def columns(_, count):
        touch = pa.array([[[t] * 8] * 8 for t in range(count)], pa.list_(pa.list_(pa.uint8())))
        return {"observation.skin": touch, "grip": np.ones(count, np.float32)}

    features = {
        "observation.skin": {"dtype": "uint8", "shape": [8, 8], "names": ["row", "column"]},
        "grip": {"dtype": "float32", "shape": [1], "names": ["force"], "unit": "N"},
        "action": {"dtype": "float32", "shape": [2], "names": {"motors": ["arm", "hand"]}},
    }
    source = build(tmp_path / "source", version, columns=columns, features=features, video=None)
    change(source / "meta/info.json", lambda info: info.update(lab={"room": 3}))
    change(source / LIST[version], lambda listed: [e.update(success=e["length"] > 5, score=[0.5, 1.0]) for e in listed])
    copy(source, tmp_path / "between", to="parquet")
    copy(tmp_path / "between", out, "--lerobot-version", version[1:], "--where", "metadata.success")
    info = load(out / "meta/info.json")
    assert ({key: info["features"][key] for key in features}, info["lab"]) == (features, {"room": 3})
    assert info["features"].keys() == load(source / "meta/info.json")["features"].keys()
    assert [(entry["success"], entry["score"]) for entry in load(out / LIST[version])] == [(True, [0.5, 1.0])] * 3


def test_columns_that_index_a_table_keep_their_texts_in_a_merge(tmp_path, out):
    wanted = []
    for name, texts in (("a", ["pour", "stir"]), ("b", ["wipe", "pour"])):

        def columns(episode, count):
            return {"annotation.human.action": np.full(count, 1 - episode), "subtask_index": np.arange(count) % 2}

        source = build(tmp_path / "in" / name, "v2.1", (3, 3), texts, columns, video=None)
        save(
            source / "meta/subtasks.jsonl",
            [{"subtask_index": n, "subtask": f"{t} slowly"} for n, t in enumerate(texts)],
        )
        wanted += [(texts[e], texts[1 - e], f"{texts[t % 2]} slowly") for e in range(2) for t in range(3)]
    assert "warning" not in copy(tmp_path / "in", out, "--lerobot-version", "2.1")
    tasks, subtasks = ([row[key] for row in load(out / f"meta/{key}s.jsonl")] for key in ("task", "subtask"))
    rows = [row for path in sorted(out.glob("data/*/*")) for row in load(path)]
    assert [
        (tasks[r["task_index"]], tasks[r["annotation.human.action"]], subtasks[r["subtask_index"]]) for r in rows
    ] == wanted


def test_language_columns_stay_as_they_are(tmp_path, out):
    kind = pa.list_(pa.struct([("role", pa.string()), ("timestamp", pa.float32())]))

    def columns(_, count):
        return {"language_events": pa.array([[{"role": "é", "timestamp": 0.1}] * (t % 2) for t in range(count)], kind)}

    source = build(
        tmp_path / "source",
        lengths=(3,),
        columns=columns,
        features={"language_events": {"dtype": "language", "shape": [1]}},
    )
    copy(source, out)
    before, after = ([row["language_events"] for row in load(next(f.glob("data/*/*")))] for f in (source, out))
    assert (after, load(out / "meta/info.json")["features"]["language_events"]["dtype"]) == (before, "language")


def test_recorded_times_stay_beside_lerobots_own(tmp_path, out):
    times = np.float32([0, 0.11, 0.19, 0.32])
    build(tmp_path / "in/a", lengths=(4,), video=None)
    copy(tmp_path / "in", out, "--append")
    assert "source_timestamp" not in load(out / "meta/info.json")["features"]
    build(tmp_path / "in/b", lengths=(4,), columns=lambda *_: {"timestamp": times}, video=None)
    assert "stay as source_timestamp: 1" in copy(tmp_path / "in", out, "--append")
    clock = np.float32([0, 0.1, 0.2, 0.3]).tolist()
    assert [e.steps["source_timestamp"].tolist() for e in open_episodes(out)] == [clock, times.tolist()]


def test_modality_json_loses_the_entries_that_no_longer_hold(tmp_path, out):
    source = build(tmp_path / "source")
    save(source / "meta/modality.json", MODALITY)
    (source / "README.md").write_text("Recorded by us.")
    assert "warning" not in copy(source, out, "--where", "index > 1")
    assert (load(out / "meta/modality.json"), (out / "SOURCE_README.md").read_text()) == (MODALITY, "Recorded by us.")
    said = copy(source, out, "--overwrite", "--set", "action=1.0", "--drop", "observation/images")
    assert "without action.all, video.top" in said
    assert load(out / "meta/modality.json") == MODALITY | {"action": {}, "video": {}}
    copy(source, out, "--overwrite", "--set", "observation/state=observation.state[:, ::-1]")
    assert load(out / "meta/modality.json") == MODALITY | {"state": {"arm": {"start": 1, "end": 2}}}


def test_an_append_keeps_what_was_carried_and_no_one_elses_file_is_replaced(tmp_path, out):
    save(build(tmp_path / "in/a", video=None) / "meta/modality.json", {"state": MODALITY["state"]})
    (tmp_path / "in/a/LICENSE").write_text("theirs")
    copy(tmp_path / "in/a", out, "--append")
    (out / "notes.txt").write_text("mine")
    (build(tmp_path / "in/b", video=None, first_number=128) / "notes.txt").write_text("theirs")
    assert "lacks notes.txt" in copy(tmp_path / "in/b", out, "--append")
    assert [(out / name).read_text() for name in ("LICENSE", "notes.txt")] == ["theirs", "mine"]
    assert load(out / "meta/modality.json") == {"state": MODALITY["state"]}


def test_audio_and_rotation_are_named(tmp_path, out):
    source = build(tmp_path / "source", "v2.1", (3,), video={"prepare": add_silence})
    video = next(source.glob("videos/**/*.mp4"))
    content = bytearray(video.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -(1 << 16), 0], ">i4").tobytes()
    video.write_bytes(content)
    said = copy(source, out)
    assert (f"{CAMERA} have an audio track" in said, "rotation by 90" in said) == (True, True)
    found, said = read(out)
    assert (found, "audio track" in said, "rotation by 90" in said) == ([[0, 1, 2]], False, True)


def add_silence(container, _):
    sound, frame = container.add_stream("aac", 8000), av.AudioFrame.from_ndarray(np.zeros((2, 4096), "f4"), "fltp")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*sound.encode(frame), *sound.encode()])


def test_minari_keeps_short_infos_its_people_and_its_namespace(tmp_path, out):
    source = shutil.copytree(minari("cartpole-v0"), tmp_path / "source-v0")
    people = {"author": ["The lab"], "algorithm_name": "random"}
    change(source / "data/metadata.json", lambda stated: stated.update(people, dataset_id="toys/poles/source-v0"))
    with h5py.File(source / "data/main_data.hdf5", "r+") as file:
        for episode in file.values():
            episode.require_group("infos")["paid"] = episode["actions"][:] + 5
    assert "warning" not in copy(source, out, to="minari")
    with h5py.File(out / "data/main_data.hdf5") as file:
        assert all(np.array_equal(episode["infos/paid"], episode["actions"][:] + 5) for episode in file.values())
    assert list(open_episodes(out)) == list(open_episodes(source))
    stated = load(out / "data/metadata.json")
    assert ({key: stated[key] for key in people}, stated["dataset_id"]) == (people, "toys/poles/out-v0")


@needs_public
def test_groots_demo_comes_through(out):
    source = next((PUBLIC / "groot_demo").rglob("modality.json")).parents[1]
    copy(source, out, "--lerobot-version", "2.1")

    def texts(folder):
        tasks = {row["task_index"]: row["task"] for row in load(folder / "meta/tasks.jsonl")}
        rows = (row for path in sorted(folder.glob("data/*/*")) for row in load(path))
        return [
            {key: tasks[np.ravel(row[key])[0]] for key in row if key.startswith(("annotation", "task"))} for row in rows
        ]

    assert texts(out) == texts(source)
    assert load(out / "meta/modality.json") == load(source / "meta/modality.json")
