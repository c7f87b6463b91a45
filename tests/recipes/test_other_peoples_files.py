"""A file that comes with a dataset runs no code, and does not say where to write, whatever its form."""

import base64
import json
import shutil
import zlib

import pytest
from support import EXAMPLE, cli, lerobot, manifest, minari, recorded, rlds, snapshot

from beam_envlog import DamageError, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._formats._manifest import checksum
from beam_envlog._recipe import _loading

HELPER = "open(__file__ + '.ran', 'w').close()\ndef f(episode):\n    return episode\n"
NAMING_CODE = [
    {"steps": [{"map": "helper.py:f"}]},
    {"steps": [{"--Map": ["helper:f"]}]},
    {"reader": "helper.py:f"},
    {"sources": [{"path": str(EXAMPLE), "steps": [{"map": "helper.py:f"}]}]},
]


@pytest.fixture
def dataset(tmp_path):
    write_episodes(open_episodes(recorded("plain")), tmp_path / "dataset")
    (tmp_path / "dataset" / "helper.py").write_text(HELPER)
    yield tmp_path / "dataset"
    assert not list(tmp_path.rglob("*.ran"))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize("content", NAMING_CODE)
@pytest.mark.parametrize("name", ["manifest.json", "recipe.yaml", "docs/deep/recipe.yaml"])
def test_a_recipe_in_a_dataset_runs_no_code(dataset, name, content):
    path = put(dataset / name, {"sources": str(EXAMPLE)} | content)
    (link := dataset.with_name("mine.yaml")).symlink_to(path)
    for given in (path, link, *[dataset] * (name == "manifest.json")):
        with pytest.raises(UsageError, match=r"this would run '.*helper.*:f'.*run_code=True"):
            transforms.ReadRecipe(given)
    assert _loading.load(path, may_run_code=True).runs_user_code


@pytest.mark.parametrize("section", ["read", "write", "layout"])
def test_a_manifest_runs_no_reader_wherever_it_names_it(dataset, section):
    content, reference = manifest(dataset), f"{dataset}/helper.py:f"
    content["recipe"][section]["reader"] = {"sha256": "", "value": reference} if section == "read" else reference
    for path in (put(dataset / "manifest.json", content), put(dataset.with_name("copied.json"), content)):
        with pytest.raises(UsageError, match="run_code=True"):
            transforms.ReadRecipe(path)


@pytest.mark.parametrize("command", ["stats", "view", "convert -o out --append", "convert -o out --resume"])
def test_no_command_runs_it(dataset, command):
    path = put(dataset / "recipe.yaml", {"sources": str(EXAMPLE)} | NAMING_CODE[0])
    assert "add --run-code" in cli(*command.split(), "--recipe", path, cwd=dataset.parent, status=2).stderr


def test_going_on_with_a_dataset_runs_nothing_that_its_manifest_names(dataset):
    content = manifest(dataset)
    function = {"function": "f", "sha256": "", "value": f"{dataset}/helper.py:f"}
    content["recipe"]["steps"] = [{"step": "MapEpisodes", "function": function, "only": "/elsewhere"}]
    put(dataset / "manifest.json", content)
    write_episodes(open_episodes(recorded("plain")), dataset, resume=True)
    write_episodes(open_episodes([recorded("plain"), recorded("many_shards")]), dataset, append=True)


@pytest.mark.parametrize("source", [EXAMPLE, rlds("robot"), lerobot("v21_image"), minari("reach-v0")])
def test_the_folder_of_any_dataset_is_known(source, tmp_path):
    shutil.copytree(source, tmp_path / "theirs")
    assert _loading.why_foreign(str(tmp_path / "theirs" / "r.yaml")) == f"it lies in the dataset {tmp_path / 'theirs'}"
    assert _loading.why_foreign(str(tmp_path / "r.yaml")) is None


def test_so_are_stores_and_downloads(tmp_path):
    for location in ("s3://a/r.yaml", "hf://datasets/a/b/r.yaml", f"{tmp_path}/datasets--a--b/snapshots/0/r.yaml"):
        assert _loading.why_foreign(location)


def test_it_neither_chooses_the_output_nor_replaces_one(dataset, tmp_path):
    write_episodes(open_episodes(recorded("plain")), mine := tmp_path / "mine")
    before = snapshot(mine)
    path = put(dataset / "recipe.yaml", {"sources": str(EXAMPLE), "output": "../mine", "overwrite": True})
    assert "Add -o OUT" in cli("convert", "--recipe", path, "--run-code", status=2).stderr
    assert "not empty" in cli("convert", "--recipe", path, "-o", mine, status=2).stderr
    assert snapshot(mine) == before


def test_a_manifest_is_held_to_the_limits_of_a_recipe(dataset):
    content = manifest(dataset)
    put(dataset / "manifest.json", content | {"options": {"sources": ["a"] * 200_001}})
    with pytest.raises(UsageError, match="at most 200,000 values"):
        _loading.load(dataset)
    content["recipe"]["steps"] = [{"step": "DedupeEpisodes"}] * 201
    put(dataset / "manifest.json", content)
    with pytest.raises(UsageError, match="step 201: a recipe has at most 200 steps"):
        _loading.load(dataset)


def test_a_small_ledger_does_not_fill_the_memory(dataset):
    content = manifest(dataset) | {"ledger": base64.b64encode(zlib.compress(b" " * (40 << 20))).decode()}
    put(dataset / "manifest.json", content | {"checksum": checksum(content)})
    with pytest.raises(DamageError, match="unpacks to over 100 times its size"):
        write_episodes(open_episodes(recorded("plain")), dataset, append=True)
