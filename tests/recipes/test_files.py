"""Recipe files as people write them."""

import pytest
from support import EXAMPLE, cli

from beam_envlog import UsageError
from beam_envlog._recipe import _loading


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
        return _loading.load(tmp_path / "r.yaml")

    return load


def entries(recipe):
    return [step.as_json() for step in recipe.operations()]


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("name: no", "name", "no"),
        ("robot-type: on", "robot_type", "on"),
        ("shuffle: no", "shuffle", False),
        ("shuffle: Yes", "shuffle", True),
        ("num-shards: 1e3", "num_shards", 1000),
        ("shard-size: 1e3", "shard_size", 1000),
        ("num_shards: 010", "num_shards", 10),
        ("--Num-Shards: 1_000", "num_shards", 1000),
        ("fps: 1e1", "fps", 10.0),
        ("episodes: 3:4", "episodes", slice(3, 4)),
        ("episodes: :50", "episodes", slice(None, 50)),
        ("lerobot-version: 3.0", "lerobot_version", "3.0"),
        ("dataset-version: 1.10.0", "dataset_version", "1.10.0"),
        ("name: 2024-01-02", "name", "2024-01-02"),
        ("name: 'null'", "name", "null"),
        ("format: LeRobot", "format", "lerobot"),
        ("split: {train: .9, no: 1e-1}", "split", {"train": 0.9, "no": 0.1}),
        ("fields: [action, observation/a]", "fields", ("action", "observation/a")),
        ("output: gs://bucket/out", "output", "gs://bucket/out"),
    ],
)
def test_a_value_means_what_its_writer_meant(load, line, key, value):
    assert load(line).values[key] == value


CLEAN = (
    "sources:\n  - é\nsteps:\n  - dedupe: true\n  - set: a=1\n  - set: b=[1,2]\n  - rename: a=c,b=d\n  - sample: 0.5\n"
)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (f"# Title\n---\n\n{CLEAN}\n\n...\n".replace("  - ", "- "), "utf-8"),
        (CLEAN.replace("dedupe: true", "dedupe").replace("steps", "Steps"), "utf-8"),
        (CLEAN.replace("dedupe: true", "dedupe:\n  - drop-filler: false"), "utf-8"),
        ('{"sources": "é", "steps": [{"dedupe": true}, {"set": ["a=1", "b=[1,2]"]}, {"rename": {"a": "c", "b": "d"}},'
         '{"sample": 0.5}]}', "utf-8"),
        (CLEAN.replace("set: a=1\n  - set: b=[1,2]", "set:\n      a: 1\n      b: [1, 2]"), "utf-8"),
    ],
)  # fmt: skip
def test_other_ways_to_write_a_recipe_give_the_same(load, tmp_path, text, encoding):
    recipe = load(text, encoding)
    assert recipe.sources == (str(tmp_path / "é"),)
    assert entries(recipe) == entries(load(CLEAN))
    assert len(entries(recipe)) == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"r.yaml: a recipe is a mapping"),
        ("- a", r":1: a recipe is a mapping"),
        ("sources: a\nouput: b", r":2: ouput is no key of the top of a recipe. Did you mean 'output'"),
        ("steps:\n  - every: 2\n  - resampel: 15", r":3: resampel is no key of a step. Did you mean 'resample'"),
        ("steps:\n  - trim: x\n    margin: 2", r":3: margin is no key of trim. Did you mean 'trim-margin'"),
        ("steps:\n  - trim: x\n  - trim-margin: 2", r":3: .* It goes with trim: put it below that"),
        ("steps:\n  - trim: x\n    every: 2", r":3: trim and every are two steps"),
        ("steps:\n  every: 2\n  every: 3", r":3: every is on line 2 too"),
        ("format: parquet\nFormat: lerobot", r":2: Format is on line 1 too"),
        ("steps:\n  - rename:\n      a: b\n      a: c", r":4: rename has a twice"),
        ("resize: 8x8", r":1: .* It is a step: list it under steps"),
        ("steps:\n  - format: lerobot", r":2: .* move it to the top"),
        ("steps:\n  - preset: vla", r":2: this preset is no step"),
        ("steps:\n  - --every 2", r":2: a step is a key, a colon, a space and a value: every: 2"),
        ("steps:\n  - every:2", r":2: a step is .*: every: 2"),
        ("steps:\n  - every", r":2: every has no value"),
        ("steps:\n  - every: 2.5", r":2: every is a whole number from 1 up, not '2.5'"),
        ("steps:\n  - resize: [8, 8]", r":2: resize is of the form 84x84, not a list"),
        ("steps:\n  - where: reward >\n", r":2: .*reward >"),
        ("steps:\n  - where: !done", r":2: !done is a YAML tag"),
        ("steps:\n  - where: 'a' in task", r":2: this is not YAML .* put a value in quotes"),
        ("steps:\n\t- dedupe", r":2: this is not YAML .* Indent with spaces"),
        ("steps:\n  - label: labels.csv", r":2: .*labels.csv"),
        ("sources:\n  - *.hdf5", r":2: this is not YAML .* in quotes"),
        ("sources:\n  - steps: [dedupe]", r":2: this source has no path"),
        ("sources:\n  - path: a\n    episodes: 0:5", r":3: .* 'where: number < 10'"),
        ("sources:\n  - a\n  - {path: ./a, steps: [dedupe]}", r":3: .* is listed twice"),
        ("format: lerobt", r":1: format cannot be 'lerobt'. Did you mean 'lerobot'"),
        ("episodes: 50:", r":1: this is not YAML .* ends in a colon"),
        ("shuffle: maybe", r":1: shuffle is true or false"),
        ("name: #1", r":1: name has no value"),
        ("run-code: true", r":1: .* Give it on the command line"),
        ("name: !!python/object/apply:os.getcwd []", r":1: "),
        ("name: a\n---\nname: b", r":2: this is not YAML .*single document"),
        ("sources: " + "[" * 5000 + "]" * 5000, r"nested far more deeply"),
        ("sources: &a [*a]", r":1: A source takes one text"),
        ("steps: [" + "dedupe, " * 201 + "]", r"at most 200 steps"),
        ("steps:\n  - set: [" + "a=1, " * 201 + "]", r":2: .*at most 200 steps"),
        (f"fields: [&a {'a' * 100_000}{', *a' * 50}]", r":1: .*4 MiB of text, with its aliases written out"),
        (f"fields: [&a '{'a,' * 1000}'{', *a' * 300}]", r":1: .*at most 200,000 values"),
        (f"fields: [&a a{', *a' * 10_000}]", r":1: fields takes a list of at most 10,000"),
        ("#" * 2**20 + "\n", r"at most 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text).operations()


def test_text_in_an_old_encoding_is_not_guessed_at(load):
    with pytest.raises(UsageError, match=r"r\.yaml: not text .* Save it as UTF-8"):
        load("name: é", "cp1252")


def test_sources_share_steps_by_an_alias(load, tmp_path):
    recipe = load("sources:\n  - {path: a, steps: &both [dedupe]}\n  - {path: b, steps: *both}")
    assert entries(recipe) == [{"step": "DedupeEpisodes", "only": str(tmp_path / name)} for name in "ab"]


def test_a_step_takes_the_recipes_seed_unless_it_has_its_own(load):
    recipe = load("seed: 5\nsteps:\n  - sample: 0.5\n  - {sample: 0.5, seed: 6}")
    assert [entry["seed"] for entry in entries(recipe)] == [5, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recipe", "r.yaml"], "r.yaml does not say where to write"),
        (["--recipe", "r.yml", "-o", "out"], "r.yaml?"),
        (["--recipe", "r.yaml", "-o", "out", "--gamma", "0.5"], "A step of the recipe takes it only there"),
        ([EXAMPLE, "-o", "out", "--save-recipe", "notes.txt"], "notes.txt: this file is there, and is no recipe"),
        (
            [EXAMPLE, "-o", "out", "--save-recipe", "new.yaml", "--drop", "nothing"],
            "no episode has a value for nothing",
        ),
    ],
)
def test_a_wrong_call_writes_nothing(tmp_path, arguments, message):
    (tmp_path / "r.yaml").write_text(f"sources: {EXAMPLE}")
    (tmp_path / "notes.txt").write_text("mine")
    assert message in cli("convert", *arguments, cwd=tmp_path, status=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "r.yaml"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
