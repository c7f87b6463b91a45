"""A command, its saved recipe and the replay of its manifest make the same dataset."""

import importlib
import itertools
import json
import shutil
import sys

import click
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support import DATA, EXAMPLE, ROOT, cli, convert, manifest

from beam_envlog import UsageError, open_episodes, transforms, write_episodes
from beam_envlog._recipe import _loading, _saving
from beam_envlog._write import _recipes
from beam_envlog.operations import _registry
from beam_envlog.pipelines import cli as command_line
from beam_envlog.pipelines._commands import _convert, _recipe

TEXTS = st.sampled_from(["no", "1e3", "null", "~", "a: b", "x #y", "é", "*", "'", "3:4", "- a", "{a}", "010"])
CONDITIONS = st.sampled_from(["reward > 0", "'a: b' in id", "not is_last  # ?", "action[:, 0] != 1e3", "True"])
NAMES = st.sampled_from(["action", "observation/a,reward", "no"])


def flag(name, values=None, *companions):
    own = st.just([name]) if values is None else values.map(lambda value: [name, str(value)])
    return st.tuples(own, *(st.just([]) | other for other in companions)).map(
        lambda words: list(itertools.chain(*words))
    )


def one_of(*values):
    return st.sampled_from(values)


SUM, GAMMA, IMAGES = flag("--sum-fields", NAMES), flag("--gamma", one_of(0, 0.9)), flag("--image-fields", NAMES)
FLAGS = {
    "--source-fps": (one_of(7.5, 30),),
    "--names": (TEXTS.map("action=a,{}".format),),
    "--role": (one_of("action=none", "observation/a=STATE,no=camera"),),
    "--source-groups": (one_of("action.a=0:3 delta rotvec, no=3", "action="),),
    "--rotation": (one_of("6d", "quat_xyzw"),),
    "--robot-type": (TEXTS,),
    "--ids": (st.just("ids.txt"),),
    "--exclude-ids": (st.just("ids.txt"),),
    "--label": (st.just("labels.csv"),),
    "--ticks": (st.just("ticks.csv"),),
    "--sample": (one_of(0.5, "1e-1"),),
    "--where": (one_of("num_steps > 3", "id != 'no'"),),
    "--dedupe": (None, flag("--near")),
    "--top": (one_of(3, "10%"), flag("--by", st.just("num_steps")), flag("--per", st.just("ending"))),
    **dict.fromkeys(["--end-at", "--terminate-at", "--cut-at"], (CONDITIONS,)),
    "--set": (TEXTS.map("x={!r}".format),),
    "--fill": (NAMES,),
    "--trim": (CONDITIONS, flag("--trim-margin", one_of(0, 2))),
    "--keep-steps": (CONDITIONS, SUM),
    "--every": (one_of(2, 3), SUM),
    "--resample": (one_of(2.5, 5), SUM),
    "--map": (one_of("mine:same", "mine.py:same", "copy:copy"), flag("--depends", st.just("ids.txt"))),
    "--returns-to-go": (None, GAMMA),
    "--drop-filler": (None,),
    "--resize": (st.just("8x9"), IMAGES, flag("--resize-method", st.just("NEAREST"))),
    "--normalize": (st.just("stats.json"), flag("--normalize-fields", NAMES)),
    **dict.fromkeys(["--flatten", "--select", "--drop", "--fields"], (NAMES,)),
    "--stack-frames": (st.just(2), flag("--stack-axis", st.just("last"))),
    "--transitions": (one_of(1, 3), GAMMA),
    "--preset": (one_of("rllib", "vla"),),
    "--window": (st.just(4), flag("--pad"), flag("--stride", st.just(2))),
    "--rename": (one_of("a=b", "c=no,d=e"),),
    "--cast": (st.just("action=float16"),),
    "--images": (one_of("png", "jpeg"), IMAGES),
    "--episodes": (one_of("3:4", ":5", "2:"),),
    "--seed": (one_of(0, 7),),
    "--split": (st.just("no=0.5,val=0.5"), flag("--split-by", one_of("id", "index % 3"))),
    **dict.fromkeys(["--shuffle", "--skip-damaged"], (None,)),
    "--num-shards": (st.just(2),),
}
COMMANDS = st.lists(
    st.one_of([flag(name, *rest) for name, rest in FLAGS.items()]), max_size=8, unique_by=lambda words: words[0]
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path / "log")
    shutil.copy(ROOT / "examples" / "merge" / "labels.csv", tmp_path)
    (tmp_path / "ids.txt").write_text(open_episodes(EXAMPLE)[1].id)
    (tmp_path / "ticks.csv").write_text(f"episode_id,ticked,note\n{open_episodes(EXAMPLE)[2].id},no,slow\n")
    (tmp_path / "mine.py").write_text("def same(episode):\n    return episode\n")
    numbers = {"mean": 0.0, "std": 1.0, "shape": [], "dtype": "float32"}
    (tmp_path / "stats.json").write_text(json.dumps({"fields": {"action": numbers}}))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    yield tmp_path
    sys.modules.pop("mine", None)


def described(recipe):
    """As a manifest has it. A function may be named by its module or by its file."""
    described = _recipes.describe(_convert._make_job(recipe.flags), recipe.operations(), recipe.plan())
    for step in described["steps"]:
        step.get("function", {}).pop("function", None)
    return described


def test_every_step_is_among_the_commands():
    assert {declared.flag.name for declared, _ in _registry.operation_flags()} <= FLAGS.keys()


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(COMMANDS)
def test_any_command_asks_for_the_same_as_its_saved_recipe_and_its_manifest(folder, monkeypatch, flags):
    monkeypatch.chdir(folder)
    names = [word for own in flags for word in own if word.startswith("--")]
    assume(len(set(names)) == len(names))  # A flag that takes one value is refused if it is repeated.
    words = ["log", "-o", "out", *(word for own in flags for word in own)]
    context = command_line.convert.make_context("convert", words, click.Context(command_line._cli))
    command = _recipe.of_command(context.params["sources"], command_line.convert.given(context))
    expected = described(command)
    saved = folder / "elsewhere" / "saved.yaml"
    saved.write_bytes(_saving.as_yaml(command, str(saved)))
    assert str(folder) not in saved.read_text()
    stored = _recipes.describe(_convert._make_job(command.flags), command.operations(), command.plan())
    content = {"format_version": 2, "recipe": stored, "options": {"sources": command.sources}}
    read = command.plan().episodes.count
    (folder / "manifest.json").write_text(json.dumps(content | {"episodes": {"read": read}}))

    monkeypatch.chdir(folder / "elsewhere")
    assert described(_loading.load("saved.yaml")) == expected
    output = _recipe.Recipe(settings={"output": command.settings["output"]._replace(value=str(folder / "out"))})
    assert described(_loading.load(folder, may_run_code=True).overridden_by(output)) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--top 50% --sample 0.9 --seed 4 --shuffle --split a=0.5,b=0.5 --transitions 2 --gamma 0.9 --episodes 2:",
        "--exclude-ids ids.txt --map mine:same --window 3 --set task='a' --preset vla --name no --num-shards 2",
    ],
)
def test_a_command_its_saved_recipe_and_its_manifest_write_the_same_files(folder, flags):
    cli("convert", "log", "-o", "out", *flags.split(), "--workers", 1, "--save-recipe", "saved.yaml", cwd=folder)
    cli("convert", "--recipe", "../saved.yaml", "-o", "../saved", "--workers", 1, cwd=folder / "elsewhere")
    (folder / "ids.txt").unlink()
    replay = ["convert", "--recipe", "../out/manifest.json", "-o", "../replayed", "--workers", 1]
    if "--map" in flags:
        assert "mine.py:same" in (error := cli(*replay, cwd=folder / "elsewhere", status=2).stderr)
        assert "add --run-code" in error
    cli(*replay, "--run-code", cwd=folder / "elsewhere")
    for other in ("saved", "replayed"):
        assert manifest(folder / other)["files"] == manifest(folder / "out")["files"]
    assert manifest(folder / "out")["steps"]


def test_a_replay_of_other_episodes_is_refused_until_they_are_asked_for(folder):
    write_episodes(list(open_episodes(EXAMPLE)[:3]), folder / "source")
    write_episodes(open_episodes(folder / "source"), folder / "out", append=True)
    write_episodes(list(open_episodes(EXAMPLE)[:5]), folder / "source", overwrite=True)
    replay = ["convert", "--recipe", "out", "--workers", 1, "-o"]
    assert "made of 3 episodes, and its sources now have 5" in cli(*replay, "again", status=2).stderr
    assert not (folder / "again").exists()
    cli(*replay, "again", "source"), cli(*replay, "out", "--append")
    assert len(open_episodes(folder / "again")) == len(open_episodes(folder / "out")) == 5


@pytest.mark.parametrize("changed", ["mine.py", "ids.txt"])
@pytest.mark.parametrize("flags", [["log", "--map", "mine:same"], ["labels.csv", "--reader", "mine:read"]])
def test_a_replay_of_other_code_is_refused(folder, flags, changed):
    with (folder / "mine.py").open("a") as file:
        file.write("def read(path):\n    import beam_envlog\n    return beam_envlog.Episode({'action': [1]})\n")
    cli("convert", *flags, "--depends", "ids.txt", "-o", "out", "--workers", 1)
    replay = ["convert", "--recipe", "out", "--run-code", "-o", "again", "--dry-run"]
    cli(*replay)
    with (folder / changed).open("a") as file:
        file.write("\nscale = 2\n")
    assert ", or a file that it uses, has changed" in cli(*replay, status=2).stderr


def test_a_function_that_a_program_has_passed_is_replayed(folder):
    sys.path.append(str(folder))
    convert(folder / "log", folder / "out", transforms.MapEpisodes(importlib.import_module("mine").same))
    cli("convert", "--recipe", "out", "--run-code", "-o", "again", "--dry-run")


def test_a_manifest_that_cannot_be_replayed_says_why(out):
    write_episodes(list(open_episodes(EXAMPLE)[:2]), out)
    with pytest.raises(UsageError, match="came through a program's own code"):
        _loading.load(out)
    with pytest.raises(UsageError, match="an earlier release wrote this"):
        _loading.load(next((DATA / "format-1").rglob("manifest.json")))


def test_a_manifest_has_no_say_in_where_a_job_writes(out):
    write_episodes(open_episodes(EXAMPLE), out)
    content = manifest(out)
    content["recipe"]["write"] |= {"output": "mine", "overwrite": True}
    (out / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match="'output', which is not known here"):
        _loading.load(out)
