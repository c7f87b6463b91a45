import json
import shutil
import subprocess
import sys

import numpy as np
import oracle
import pytest
from environments import ask
from support import (
    AS_JSON,
    EXAMPLE,
    KILLED,
    LOGS,
    PUBLIC,
    PUBLIC_COUNTS,
    ROOT,
    cli,
    convert,
    expects,
    manifest,
    needs_public,
    recorded,
    rlds,
)

from beam_envlog import open_episodes, transforms

pytestmark = expects(KILLED, AS_JSON, "float32", "dataset is empty")
SOURCES = LOGS + [PUBLIC / name for name in PUBLIC_COUNTS if PUBLIC.is_dir()]
# TFDS's converter needs regular fields, with text for keys.
REGULAR = [recorded(name) for name in ("plain", "images", "many_shards", "appended", "message_lookalike", "constant")]
REGULAR += [EXAMPLE, *(PUBLIC / name for name in PUBLIC_COUNTS if "locomotion" in name and PUBLIC.is_dir())]


def as_tfds_gives(value):
    """TFDS has no text, only bytes."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict) and value.keys() != {"base64"}:
        return {key: as_tfds_gives(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_tfds_gives(item) for item in value]
    return value.encode() if isinstance(value, str) else value


def stored_fields(described, features):
    """(path, type, keys) of each field, from the manifest."""

    def leaves(node, path=()):
        if "kind" in node:
            return [(path, node)] * (node["kind"] != "none")
        return [leaf for key, child in next(iter(node.values())) for leaf in leaves(child, (*path, key))]

    return [(*leaf, keys) for leaf, keys in zip(leaves(described), features, strict=True)]


def dig(tree, keys):
    for key in keys:
        key = tuple(key) if isinstance(key, list) else key
        tree = tree.get(key) if isinstance(tree, dict) else tree[key] if tree and key < len(tree) else None
    return tree


def assert_field(found, wanted, leaf, keys):
    """Undoes the forms that docs/formats/rlds.md describes."""
    value = dig(found, keys["feature"])
    if keys["nulls"] and dig(found, keys["nulls"]):
        value = None
    elif leaf["kind"] == "json" or leaf.get("jagged") or (leaf["kind"] != "number" and None in leaf["shape"]):
        value, wanted = json.loads(value), json.loads(wanted) if type(wanted).__name__ == "JsonText" else wanted
    assert oracle.exact(as_tfds_gives(value)) == oracle.exact(as_tfds_gives(wanted)), keys


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    root = tmp_path_factory.mktemp("tfds")
    folders = {log: root / f"log_{number}" / "1.0.0" for number, log in enumerate(SOURCES)}
    for log, folder in folders.items():
        convert(log, folder, to="tfrecord", read={"num_ranges": 2})
    return dict(zip(folders, zip(folders.values(), ask("tfds", "use_tfds.py", "load", *folders.values()))))


@pytest.mark.parametrize("log", SOURCES, ids=lambda log: f"{log.parent.name[-3:]}-{log.name}")
def test_tfds_loads_our_output_exactly(log, loaded):
    folder, (by_folder, by_name) = loaded[log]
    assert repr(by_folder) == repr(by_name)
    described, episodes = manifest(folder), open_episodes(log)
    fields = {
        part: stored_fields(described["structure"][part], described["features"][part]) for part in ("steps", "metadata")
    }
    for found, episode in zip(by_folder.get("train", []), episodes, strict=True):
        assert (found["episode_index"], len(found["steps"])) == (episode.index, episode.num_steps)
        for path, leaf, keys in fields["metadata"]:
            assert_field(found, dig(episode.metadata, path), leaf, keys)
        for t, step in enumerate(found["steps"]):
            row = row_of(episode.steps, t)
            for path, leaf, keys in fields["steps"]:
                assert_field({"steps": step}, dig(row, path), leaf, keys)


def row_of(tree, t):
    if isinstance(tree, dict):
        return {key: row_of(child, t) for key, child in tree.items()}
    return tuple(row_of(child, t) for child in tree) if isinstance(tree, tuple) else None if tree is None else tree[t]


def test_our_steps_equal_those_of_tfdss_converter(tmp_path):
    """It rounds doubles to float32."""
    folders = [tmp_path / str(number) for number in range(len(REGULAR))]
    for log, folder in zip(REGULAR, folders):
        fields = json.loads(cli("inspect", log, "--json").stdout)["fields"]
        doubles = {name: "float32" for name, field in fields.items() if field["dtype"] == "float64"}
        convert(log, folder, *([transforms.CastFields(doubles)] if doubles else []), to="tfrecord", name="ours")
    ours, theirs = ask("tfds", "use_tfds.py", "read", *folders), ask("tfds", "use_tfds.py", "convert", *REGULAR)
    for log, *pair in zip(REGULAR, ours, theirs):
        steps = [sorted(repr(oracle.exact(episode["steps"])) for episode in found["train"]) for found in pair]
        assert steps[0] == steps[1], log


def test_splits_shards_and_jpeg(tmp_path):
    out = tmp_path / "robot" / "2.0.0"
    written = convert(
        recorded("late_keys"), out, to="tfrecord", splits={"train": 0.7, "val": 0.3}, num_shards=3, shuffle=True
    )
    convert(recorded("images"), tmp_path / "jpeg", transforms.EncodeImages("jpeg"), to="tfrecord")
    split, pictures = ask("tfds", "use_tfds.py", "read", out, tmp_path / "jpeg")
    assert {name: len(found) for name, found in split.items()} == {
        name: s["episodes"] for name, s in written["splits"].items()
    }
    frame = open_episodes(recorded("images"))[0].steps["observation"]["rgb"][0]
    assert np.abs(np.array(pictures["train"][0]["steps"][0]["observation"]["rgb"]) - frame).mean() < 5


def assert_reads_as_tfds(folder, theirs):
    wanted = [(split, episode) for split in sorted(theirs) for episode in theirs[split]]
    for episode, (split, found) in zip(open_episodes(folder), wanted, strict=True):
        steps = [row_of(episode.steps, t) for t in range(episode.num_steps)]
        assert episode.split == split
        ours = (episode.metadata or {}) | {"steps": steps}
        assert oracle.exact(as_tfds_gives(ours)) == oracle.exact(found)


def test_we_read_what_tfds_wrote(tmp_path):
    for name, theirs in ask("tfds", "use_tfds.py", "write", tmp_path)[0].items():
        assert_reads_as_tfds(tmp_path / name, theirs)
        for to in ("parquet", "tfrecord"):
            convert(tmp_path / name, tmp_path / f"{name[:4]}_{to}", to=to, read={"num_ranges": 3})
            assert_reads_as_tfds(tmp_path / f"{name[:4]}_{to}", theirs)
    (again,) = ask("tfds", "use_tfds.py", "read", tmp_path / "rich_tfrecord")
    assert [len(again[split]) for split in ("train", "val")] == [7, 2]


@needs_public
def test_we_read_a_public_dataset():
    folder = PUBLIC / "rlds_tfds_bridge" / "1.0.0"
    assert_reads_as_tfds(folder, ask("tfds", "use_tfds.py", "read", folder)[0])


def test_tfds_loads_the_rollouts_of_the_example(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "from_rollouts.py", tmp_path / "reach" / "1.0.0"], check=True)
    ((found, _),) = ask("tfds", "use_tfds.py", "load", tmp_path / "reach" / "1.0.0")
    assert len({episode["episode_id"] for episode in found["train"]}) == 200
    steps = found["train"][1]["steps"]
    assert [step["action"]["push"] for step in steps] == [0, 1, 2, 0, 1, 2, 0]
    assert [(step["is_first"], step["is_last"], step["is_terminal"]) for step in (steps[0], steps[-1])] == [
        (True, False, False),
        (False, True, True),
    ]


def test_tfds_loads_an_appended_dataset(tmp_path, out):
    for shard in sorted(recorded("late_keys").glob("2*")):
        shutil.copytree(shard, tmp_path / "log" / shard.name)
        cli("convert", tmp_path / "log", "-o", out, "--format", "tfrecord", "--append")
    cli("convert", tmp_path / "log", "-o", tmp_path / "at_once", "--format", "tfrecord")
    appended, at_once = ask("tfds", "use_tfds.py", "read", out, tmp_path / "at_once")
    assert len(appended["train"]) == len(open_episodes(recorded("late_keys")))
    assert repr(appended) == repr(at_once)


@pytest.mark.parametrize("way", ["parquet", "tfrecord"])
def test_tfds_shows_the_meaning_again(way, tmp_path, out):
    convert(rlds("labels"), tmp_path / "between", to=way)
    convert(tmp_path / "between", out, to="tfrecord")
    theirs, ours = ask("tfds", "use_tfds.py", "meaning", rlds("labels"), out)
    assert all(theirs.values())
    assert ours == theirs


@pytest.mark.parametrize("log", [EXAMPLE, recorded("plain")], ids=["cartpole", "plain"])
def test_a_vla_loaders_statistics_are_those_of_stats(log, out):
    convert(log, out, to="tfrecord", preset="vla")
    (theirs,) = ask("tfds", "use_tfds.py", "action_statistics", out)
    ours = json.loads(cli("stats", log, "--json").stdout)["fields"]["action"]
    assert theirs.pop("count") == ours["count"]
    for name, value in theirs.items():
        np.testing.assert_allclose(value, ours[name], rtol=1e-5, atol=1e-6)
