import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compatibility import growing
from support import DATA, EXAMPLE, ROOT, cli, lerobot, manifest

from beam_envlog import UsageError, open_episodes, transforms, write_episodes
from beam_envlog._formats import _registry as formats
from beam_envlog._recipe import _loading
from beam_envlog._recipe._recipe import Given, Recipe, Stored, requests_in
from beam_envlog._write._sharding import ShardingOptions
from beam_envlog.operations import _registry
from beam_envlog.pipelines._commands import _convert
from beam_envlog.pipelines._flag_names import with_flags

FOLDER = Path(__file__).parent


def with_toy(code, *arguments, status=0):
    """The toy is registered in a process of its own, so that no other test sees its flag."""
    command = [sys.executable, "-P", "-c", f"import toy_operation\n{code}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(FOLDER)})
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def toy_cli(*arguments, status=0):
    return with_toy("from beam_envlog.pipelines.cli import main; main()", *arguments, status=status)


def test_an_operation_is_one_file(out, tmp_path):
    for command in ("convert", "stats"):
        assert re.search(r"--set .*--add X +Add this.*--add-fields NAMES .*--keep-steps", toy_cli(command, "-h"), re.S)
    call = ("convert", EXAMPLE, "-o", out, "--episodes", ":2")
    assert "--add-fields does nothing without --add" in toy_cli(*call, "--add-fields", "reward", status=2)
    assert "--add of 0 changes none of --add-fields" in toy_cli(*call, "--add", 0, status=2)
    assert "Did you mean 'reward'" in toy_cli(*call, "--add", 1, "--add-fields", "rewad", status=2)
    assert "needs whole episodes" in toy_cli(*call, "--add", 1, "--max-episode-steps", 5, status=2)

    toy_cli(*call, "--add", 2, "--add-fields", "action", "--set", "action=action * 10")
    entry = {"step": "AddNumber", "amount": 2.0, "fields": ["action"]}
    assert manifest(out)["recipe"]["steps"][1] == entry
    np.testing.assert_array_equal(
        open_episodes(out)[0].steps["action"], open_episodes(EXAMPLE)[0].steps["action"] * 10 + 2
    )
    replay = f"""
import beam_envlog
written = beam_envlog.open_episodes({str(out)!r})[0]
applied = beam_envlog.open_episodes({str(EXAMPLE)!r}).apply(set="action=action * 10").apply(add=2, add_fields="action")
print(beam_envlog.open_episodes(recipe={str(out)!r})[0] == written == applied[0])
"""
    assert with_toy(replay) == "True\n"


def test_flags_apply_in_the_order_that_the_manual_gives():
    table = re.search(r"## The order of flags.*?\n\n(\|.*?)\n\n", (ROOT / "docs/transforms.md").read_text(), re.S)[1]
    listed = [flag for line in table.splitlines() for flag in re.findall(r"`(--[\w-]+)", line.split(" | ")[0])]
    declared = [flag.flag.name for flag, _ in _registry.operation_flags()]
    assert [flag for flag in listed if flag in declared] == declared
    assert len({flag.place for flag, _ in _registry.operation_flags()}) == len(declared)


def restored(entries):
    stored = (Stored(entry, _registry.class_named(entry["step"]), "here") for entry in entries)
    return [operation for own in stored for operation in own.operations({})]


def test_every_step_comes_back_from_its_entry(tmp_path, monkeypatch):
    growing.lay_out_sources(tmp_path, shards=1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    values = {"ids": "ids.txt", "exclude_ids": ["ids.txt"], "sample": 0.5, "seed": 3, "where": ["index > 1", "True"]}
    values |= {"dedupe": True, "near": True, "top": "10%", "by": "num_steps", "per": "ending", "end_at": "reward > 1"}
    values |= {"cut_at": "reward > 2", "set": [("a", "1")], "keep_steps": "reward > 0", "every": 2}
    values |= {"sum_fields": ("action",), "map": ["mine.py:same"], "returns_to_go": True, "gamma": 0.5}
    values |= {"drop_filler": True, "resize": (8, 9), "image_fields": ("a", "b"), "normalize": "stats.json"}
    values |= {"flatten": ("a", "b"), "stack_frames": 2, "stack_axis": "last", "transitions": 2, "preset": "rllib"}
    values |= {"window": 3, "pad": True, "select": ("a",), "drop": ("b",), "rename": {"a": "c"}}
    values |= {"source_fps": 5.0, "names": [("a", ("x", "y"))], "robot_type": "arm", "terminate_at": "reward > 3"}
    values |= {"fill": ("a",), "trim": "reward > 0", "trim_margin": 2, "resample": 7.5}
    values |= {"role": {"a": "state"}, "source_groups": {"a.turn": "0:3 delta rotvec"}, "rotation": "6d"}
    values |= {"label": [ROOT / "examples/merge/labels.csv"]}
    values |= {"ticks": "ticks.csv"}
    (tmp_path / "ticks.csv").write_text("episode_id,ticked,task\na/1,yes,\na/2,no,wipe\n")
    values |= {"cast": {"c": "f4"}, "images": "jpeg", "jpeg_quality": 80}
    values |= {flag.flag.key: values[flag.flag.key] for flag, _ in _registry.operation_flags()}  # None may be missing.
    requests = requests_in({key: Given(value) for key, value in values.items()})
    entries = json.loads(json.dumps([own.as_json() for request in requests for own in request.operations({})]))
    assert [own.as_json() for own in restored(entries)] == entries


def test_a_manifest_replays_without_the_files_that_its_flags_named(tmp_path, out, monkeypatch):
    growing.lay_out_sources(tmp_path, shards=4)
    cli("convert", "log", "-o", out, *growing.DATASETS["steps"], cwd=tmp_path)
    for name in ("ids.txt", "stats.json"):
        (tmp_path / name).unlink()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    replayed, written = list(open_episodes(recipe=out, run_code=True)), list(open_episodes(out))
    assert [episode.replace(index=0) for episode in replayed] == [episode.replace(index=0) for episode in written]
    assert len(written) == 7


def test_an_entry_that_holds_too_little_says_so():
    with pytest.raises(UsageError, match=r"only a checksum of `FilterByIds.ids`"):
        restored(manifest(DATA / "format-2" / "growing" / "steps")["recipe"]["steps"])
    with pytest.raises(UsageError, match=r"only a checksum of `FilterEpisodes.condition`"):
        restored([transforms.FilterEpisodes(lambda episode: True)._operation.as_json()])


@pytest.mark.parametrize(
    "options",
    [
        {"format": "tfrecord", "name": "arm", "version": "2.0.1", "preset": "vla"},
        {"format": "lerobot", "fps": 10, "video": "none", "lerobot_version": "v2.1"},
        {"format": "parquet"},
    ],
    ids=lambda options: options["format"],
)
def test_a_writer_comes_back_from_its_entry(options, out):
    write_episodes(open_episodes(lerobot("v30_image")), out, **options)
    expected = formats.writer(options.pop("format"), str(out), **options)
    assert (
        _convert._make_job(_loading.load(out).overridden_by(Recipe(settings={"output": Given("other")})).flags).writer
        == expected
    )


def test_every_writer_has_the_declared_arguments_in_its_signature():
    shared = {name: parameter.default for name, parameter in inspect.signature(ShardingOptions).parameters.items()}
    sinks = [getattr(transforms, name) for name in transforms.__all__ if name.startswith("WriteEpisodesTo")]
    assert {sink._format for sink in sinks} == set(formats.outputs())
    for writer in (write_episodes, *sinks):
        parameters = inspect.signature(writer).parameters
        assert {name: parameters[name].default for name in shared} == shared
        assert writer is write_episodes or formats.output(writer._format).writer_arguments.keys() <= parameters.keys()


@pytest.mark.parametrize(
    ("message", "translated"),
    [
        ("`CutEpisodes`, `CutEpisodes.first_only`", "--cut-at, --end-at"),
        ("`FilterByIds.exclude`, `ToRLlib`, `StackFrames.axis`", "--exclude-ids, --preset rllib, --stack-axis"),
        ("`split=`, `splits=`, `version=`, `fields=`", "--from-split, --split, --dataset-version, --fields"),
        ("`Normalize.method='quantile'`, `clip=True`", "--normalize-method quantile, --clip"),
        ("`image_fields=`, `open_episodes`", "--image-fields, `open_episodes`"),
    ],
)
def test_messages_name_flags_on_the_command_line(message, translated):
    assert with_flags(message) == translated


@pytest.mark.parametrize("name", ["x;touch ran", "it's", 'a"b', "$(ls) `id`", "back\\slash. Next", "plain/name"])
def test_a_name_in_advice_is_one_word_for_a_shell(name):
    assert shlex.split(with_flags(f"`drop={name!r}`")) == ["--drop", name]
    assert shlex.split(with_flags(f"`SetField({name!r}, {'a + 1'!r})`")) == ["--set", f"{name}=a + 1"]


def test_advice_names_only_the_flags_that_a_command_has():
    message = "a.mp4: it is missing. Use `drop='a. B'`. Or use `fields=`. Or restore it."
    assert with_flags(message, {"--fields"}) == "a.mp4: it is missing. Or use --fields. Or restore it."
