import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import EXAMPLE, convert, manifest, table

from beam_envlog import open_episodes
from beam_envlog._formats import _abilities, _registry, _writer
from beam_envlog._formats._segment import Segment

EPISODES = [{"action": [1, 2, 3], "reward": [0.0, 0.0, 1.0]}, {"action": [4], "reward": [5.0]}]


def cli(*arguments, status=0):
    code = (
        "import toy_format; from beam_envlog._formats import _registry; _registry.FORMATS.append(toy_format.FORMAT); "
    )
    code += "from beam_envlog.pipelines.cli import main; main()"
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run(
        [sys.executable, "-P", "-c", code, *map(str, arguments)], capture_output=True, text=True, env=variables
    )
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def toys(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(_registry, "FORMATS", [*_registry.FORMATS, importlib.import_module("toy_format").FORMAT])
    (tmp_path / "toys").mkdir()
    (tmp_path / "toys" / "a.toy").write_text(json.dumps(EPISODES))
    return tmp_path / "toys"


def test_a_format_is_one_file_and_one_line(toys, tmp_path):
    assert [(episode.id, episode.total_reward) for episode in open_episodes(toys)] == [("a.toy/0", 1), ("a.toy/1", 5)]
    assert "(toy)" in cli("inspect", toys)
    assert "ok, 2 episodes" in cli("verify", toys)
    cli("convert", toys, "-o", tmp_path / "table", "--where", "total_reward > 1")
    assert table(tmp_path / "table")["action"].to_pylist() == [4]
    cli("convert", EXAMPLE, "-o", tmp_path / "again", "--format", "toy", "--num-shards", 2, "--select", "reward")
    assert sum(episode.total_reward for episode in open_episodes(tmp_path / "again")) == 11_987
    (toys / "a.toy").write_text(json.dumps([*EPISODES, 7]))
    assert "this is no episode (episode 2)" in cli("verify", toys, status=1)


def test_a_reading_option_is_declared_once_for_every_way_in(toys, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("sources: [toys]\ntoy-scale: 3\n")
    cli("convert", toys, "-o", tmp_path / "flag", "--toy-scale", 3)
    cli("convert", "--recipe", recipe, "-o", tmp_path / "recipe")
    cli("convert", "--recipe", tmp_path / "flag", "-o", tmp_path / "replay")
    opened = [open_episodes(toys, toy_scale=3), open_episodes(recipe=recipe), open_episodes(recipe=tmp_path / "flag")]
    convert(toys, tmp_path / "transform", read={"toy_scale": 3})
    opened += [open_episodes(tmp_path / name) for name in ("flag", "recipe", "replay", "transform")]
    assert [[episode.total_reward for episode in own] for own in opened] == [[3, 15]] * 7
    assert "--toy-scale was 3.0" in cli("convert", toys, "-o", tmp_path / "flag", "--append", status=2)
    assert "--toy-scale is for the format toy" in cli("inspect", EXAMPLE, "--toy-scale", 3, status=2)


def test_the_base_skips_damage_and_empty_episodes(toys, out):
    (toys / "a.toy").write_text(json.dumps([EPISODES[0], 7, {"reward": []}, EPISODES[1]]))
    cli("convert", toys, "-o", out, status=1)
    cli("convert", toys, "-o", out, "--skip-damaged")
    assert [episode.id for episode in open_episodes(out)] == ["a.toy/0", "a.toy/3"]
    assert [entry["id"] for entry in manifest(out)["damaged"]] == ["a.toy/1"]
    assert manifest(out)["filters"] == [{"name": "no steps", "dropped": 1}]


def test_a_format_appends(toys, out):
    call = ("convert", toys, "-o", out, "--format", "toy", "--append")
    cli(*call)
    (toys / "b.toy").write_text(json.dumps([{"action": [0.5], "reward": [2.0]}]))  # The old part must widen its type.
    cli(*call)
    assert "Nothing to do" in cli(*call)
    actions = [episode.steps["action"] for episode in open_episodes(out)]
    assert [(own.tolist(), own.dtype) for own in actions] == [([1, 2, 3], float), ([4], float), ([0.5], float)]


def test_a_format_resumes(toys, out, tmp_path):
    for number in range(12):
        (toys / f"{number:02d}.toy").write_text(json.dumps([{"action": [number], "reward": [0.0]}]))
    (tmp_path / "mine.py").write_text(
        "import os\n"
        "def stop(episode):\n"
        f"    assert episode.index < 10 or os.path.exists({str(tmp_path / 'mended')!r})\n"
        "    return episode\n"
    )
    call = ("convert", toys, "-o", out, "--format", "toy", "--map", f"{tmp_path}/mine.py:stop", "--workers", 1)
    assert "Kept the work" in cli(*call, status=1)
    (tmp_path / "mended").touch()
    assert "are done already" in cli(*call, "--resume")
    assert [episode.steps["action"][0] for episode in open_episodes(out)] == [*range(12), 1, 4]


def test_a_format_is_imported_only_when_it_is_met():
    code = f"import beam_envlog, sys; beam_envlog.open_episodes({str(EXAMPLE)!r})[0]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    folders = {
        name.split(".")[2] for name in modules if name.startswith("beam_envlog._formats.") and name.count(".") > 2
    }
    assert {name for name in folders if not name.startswith("_")} == {"envlogger"}


def descendants(base):
    return {own for child in base.__subclasses__() for own in (child, *descendants(child))}


@pytest.mark.parametrize(("base", "module"), [(Segment, _abilities), (_writer.Writer, _writer)])
def test_a_format_subclasses_each_ability_whose_members_it_has(base, module):
    """Otherwise nothing would call them, and nothing would fail."""
    for format_ in _registry.FORMATS:
        format_.new_reader()
    for name in _registry.outputs():
        _registry.writer_class(name)
    abilities = {own for own in descendants(base) if own.__module__ == module.__name__}
    owners = {name: own for own in abilities for name in vars(own) if not name.startswith("_")}
    used = [(own, name) for own in descendants(base) - abilities for name in vars(own) if name in owners]
    assert len(used) > len(abilities)
    assert [(own, name) for own, name in used if not issubclass(own, owners[name])] == []
