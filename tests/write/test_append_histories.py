"""Whatever happens to sources and output between runs, each episode is there once, or the job is refused untouched."""

import contextlib
import functools
import os
import random
import shutil
import time
import warnings
from collections import Counter

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.handmade import build, change
from support import cli, flip, manifest, recorded, snapshot, write

from beam_envlog import Episode, Error, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._system import _files

SOURCES = ["d4rl", "robomimic", "minari", "tfrecord", "parquet", "lerobot-3.0", "lerobot-2.1"]
OUTPUTS = ["parquet", "tfrecord", "lerobot", "minari"]
STEPS = 4


def save(kind, path, values):
    """Writes a source anew, with an episode for each value. That is all of its actions."""
    shutil.rmtree(path, ignore_errors=True)
    actions = [np.full((STEPS, 2), value, np.float32) for value in values]
    if kind == "d4rl":
        with h5py.File(path, "w") as file:
            file["observations"] = file["actions"] = np.concatenate(actions)
            file["rewards"], file["terminals"] = np.zeros((2, STEPS * len(values)))
            file["timeouts"] = np.arange(STEPS * len(values)) % STEPS == STEPS - 1
    elif kind == "robomimic":
        with h5py.File(path, "w") as file:
            for number, own in enumerate(actions):
                demo = file.create_group(f"data/demo_{number}")
                demo["actions"], demo["obs/state"], demo["rewards"] = own, own, np.zeros(STEPS)
    else:
        made = [
            Episode.from_rollout({"state": own}, own[1:], np.zeros(STEPS - 1), metadata={"task": "go"})
            for own in actions
        ]
        to, _, version = kind.partition("-")
        options = {"fps": 10, "lerobot_version": version} if version else {}
        write_episodes(made, path, format=to, **options)
        if to in ("lerobot", "minari"):  # It is then read as someone else's.
            (path / "manifest.json").unlink()
            shutil.rmtree(path / ("meta/beam_envlog" if version else "beam_envlog"))


def values_in(out):
    return Counter(int(episode.steps["action"][0, 0]) for episode in open_episodes(out))


def stop_if_asked(episode):
    if os.environ.get("STOP"):
        raise RuntimeError("stopped")
    return episode


def append(sources, out, to):
    steps = transforms.SetField("task", "'go'"), transforms.MapEpisodes(stop_if_asked)
    with warnings.catch_warnings(action="ignore"):
        return write(
            sources,
            out,
            *steps,
            to=to,
            read={"skip_damaged": True},
            append=True,
            resume=True,
            **{"fps": 10} if to == "lerobot" else {},
        )


def attempt(sources, out, to):
    """The error of a job that was refused, which must have changed nothing."""
    before = snapshot(out)
    try:
        append(sources, out, to)
    except Error as error:
        assert snapshot(out) == before
        return str(error)
    return ""


@contextlib.contextmanager
def cut_short(path):
    """Damages a file of steps, and mends it afterwards."""
    patterns = ("data/**/*.parquet", "data/*.hdf5", "*/data/*.hdf5", "*.tfrecord-*", "*/steps.riegeli")
    file = path if path.is_file() else max(file for pattern in patterns for file in path.glob(pattern))
    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 3 // 4])
    yield
    file.write_bytes(content)


class History:
    def __init__(self, kind, folder, rng):
        self.kind, self.folder, self.rng, self.count = kind, folder, rng, 0
        self.sources = {}
        self.add_source()

    def new_value(self):
        self.count += 1
        return self.count

    def new_path(self):
        return self.folder / f"source{self.new_value()}{'.hdf5' * (self.kind in ('d4rl', 'robomimic'))}"

    def rewrite(self, edit):
        path = self.rng.choice(sorted(self.sources))
        edit(self.sources[path])
        save(self.kind, path, self.sources[path])

    def add_source(self):
        self.sources[path := self.new_path()] = [self.new_value() for _ in range(4)]
        save(self.kind, path, self.sources[path])

    def add_episode(self):
        self.rewrite(lambda values: values.append(self.new_value()))

    def delete_and_add(self):
        self.rewrite(lambda values: (values.pop(0), values.append(self.new_value())))

    def reorder(self):
        self.rewrite(self.rng.shuffle)

    def edit_metadata(self):
        path = self.rng.choice(sorted(self.sources))
        if path.is_file():
            with h5py.File(path, "r+") as file:
                file.attrs["note"] = self.new_value()
        elif self.kind.startswith("lerobot"):
            change(path / "meta/info.json", lambda info: info.update(splits={"val": "0:1", "train": "1:99"}))
        else:
            name = "data/metadata.json" if self.kind == "minari" else "manifest.json"
            change(path / name, lambda stated: stated.update(note=self.new_value()))

    def touch(self):
        path = self.rng.choice(sorted(self.sources))
        for file in [path, *path.rglob("*")]:
            os.utime(file, (time.time() - 50,) * 2)

    def move(self):
        path = self.rng.choice(sorted(self.sources))
        self.sources[path.rename(self.new_path())] = self.sources.pop(path)

    def replace_by_a_copy(self):
        path, copy = self.rng.choice(sorted(self.sources)), self.new_path()
        (shutil.copytree if path.is_dir() else shutil.copyfile)(
            path, copy, **{"copy_function": shutil.copyfile} if path.is_dir() else {}
        )
        self.sources[copy] = self.sources.pop(path)


CHANGES = [
    "add_source",
    "add_episode",
    "delete_and_add",
    "reorder",
    "edit_metadata",
    "touch",
    "move",
    "replace_by_a_copy",
]


@pytest.mark.parametrize(("kind", "to"), [(kind, to) for n, kind in enumerate(SOURCES) for to in OUTPUTS[n % 2 :: 2]])
def test_every_episode_is_there_once_whatever_the_history(kind, to, tmp_path, out, monkeypatch):
    rng = random.Random(f"{kind} {to}")
    history, wanted = History(kind, tmp_path, rng), set()
    for name in [None, *rng.sample(CHANGES, 5)]:
        if name:
            getattr(history, name)()
        now = {value for values in history.sources.values() for value in values}
        if now - wanted and rng.random() < 0.3:
            with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stopped"):
                patch.setenv("STOP", "1")
                append(list(history.sources), out, to)
        if now - wanted and rng.random() < 0.5:
            with cut_short(rng.choice(sorted(history.sources))):
                attempt(list(history.sources), out, to)
                assert not wanted or Counter(wanted) <= values_in(out) <= Counter(wanted | now), name
        elif wanted and rng.random() < 0.3:
            with cut_short(out):
                assert "cannot build on it" in attempt(list(history.sources), out, to)
        wanted |= now
        append(list(history.sources), out, to)
        assert values_in(out) == Counter(wanted), name
    history.rewrite(lambda values: values.__setitem__(0, history.new_value()))
    if refusal := attempt(list(history.sources), out, to):
        assert "has changed" in refusal
    else:  # Under a name that was never seen, an edited episode cannot be told from a new one.
        assert values_in(out) == Counter(wanted | {history.count})


@pytest.mark.parametrize("to", OUTPUTS)
def test_every_episode_of_a_log_is_there_once_whatever_the_history(to, tmp_path, out):
    rng, log, shards = random.Random(to), tmp_path / "log", sorted(recorded("many_shards").glob("2*"))
    ids, wanted = [episode.id for episode in open_episodes(recorded("many_shards"))], []
    for number, happening in enumerate(rng.sample(["delete", "move", "copy", "touch", "damage", "damage"], 6)):
        shard = shards.pop(rng.randrange(len(shards)))
        shutil.copytree(shard, log / shard.name)
        wanted += [id for id in ids if shard.name in id]
        if happening == "damage":
            with cut_short(log / shard.name / "steps.riegeli"):
                attempt(log, out, to)
        elif happening == "move":
            log = log.rename(tmp_path / f"log{number}")
        elif happening == "copy":
            log = shutil.copytree(log, tmp_path / f"log{number}", copy_function=shutil.copyfile)
        for file in log.rglob("*") if happening == "touch" else ():
            os.utime(file, (7, 7))
        append(log, out, to)
        assert sorted(episode.id for episode in open_episodes(out)) == sorted(wanted), happening
        if happening == "delete":
            shutil.rmtree(log / shard.name)


@pytest.mark.parametrize("first_flags", [(), ("--append",)])
def test_an_edit_in_a_large_file_is_refused_and_a_touch_is_not(first_flags, tmp_path, out):
    save("d4rl", path := tmp_path / "walk.hdf5", range(20_000))
    cli("convert", path, "-o", out, *first_flags)
    os.utime(path, (5, 5))
    assert "Nothing to do" in cli("convert", path, "-o", out, "--append").stdout
    episodes = open_episodes(path)
    with h5py.File(path, "r+") as file:
        file["observations"][20_000] = -1
    assert "was rewritten" in cli("convert", path, "-o", out, "--append", status=2).stderr
    with pytest.raises(Error, match="changed or touched after it was opened"):
        episodes[5000].steps["observation"]
    assert "new, 20,000 episodes" in cli("convert", edited_twin(path), "-o", out, "--append").stdout


def edited_twin(path):
    """The start, the middle and the end of the two files are the same, and the rewards are not."""
    with h5py.File(twin := shutil.copyfile(path, path.with_name("twin.hdf5")), "r+") as file:
        file["rewards"][:] = 1
    return twin


def test_with_nothing_new_no_source_is_read_in_full(tmp_path, out, monkeypatch):
    save("d4rl", path := tmp_path / "walk.hdf5", range(20_000))
    write(path, out, append=True)
    hashed, sha256 = [], _files.sha256
    monkeypatch.setattr(_files, "sha256", lambda *given: hashed.append(given[0]) or sha256(*given))
    monkeypatch.setattr("beam_envlog._formats.d4rl._reading._TableEpisodes.decode", None)
    write(path, out, append=True)
    write(path.rename(tmp_path / "moved.hdf5"), out, append=True)
    assert (hashed, manifest(out)["episodes"]["read"]) == ([], 20_000)


@pytest.mark.parametrize("first_flags", [(), ("--append",)])
def test_other_splits_in_the_source_repeat_nothing(first_flags, tmp_path, out):
    source = build(tmp_path / "source", video=None)
    cli("convert", source, "-o", out, *first_flags)
    change(source / "meta/info.json", lambda info: info.update(splits={"train": "0:4", "val": "4:6"}))
    said = cli("convert", source, "-o", out, "--append", status=0 if first_flags else 2)
    assert ("Nothing to do" in said.stdout or "was rewritten" in said.stderr, len(open_episodes(out))) == (True, 6)


@pytest.mark.parametrize("kind", ["log", "lerobot"])
def test_a_skipped_episode_is_added_once_it_is_mended(kind, tmp_path, out):
    if kind == "log":
        source = shutil.copytree(recorded("many_shards"), tmp_path / "source")
        harmed = max(source.glob("*/steps.riegeli"))
    else:
        harmed = max((source := build(tmp_path / "source", "v2.1")).glob("videos/**/*.mp4"))
    whole, content = sorted(episode.id for episode in open_episodes(source)), harmed.read_bytes()
    flip(harmed, len(content) - 20) if kind == "log" else harmed.write_bytes(b"")
    call = ("convert", source, "-o", out, "--skip-damaged", "--append")
    cli(*call)
    assert manifest(out)["damaged"]
    assert "Nothing to do" in cli(*call).stdout
    harmed.write_bytes(content)
    cli(*call)
    assert sorted(episode.id for episode in open_episodes(out)) == whole
    assert manifest(out)["episodes"] == {"read": len(whole), "written": len(whole), "filtered": 0, "damaged": 0}


def raise_rewards(out):
    table = pq.read_table(path := next(out.glob("data/*/*")))
    place = table.schema.get_field_index("next.reward")
    pq.write_table(table.set_column(place, "next.reward", pa.array(np.ones(len(table)))), path)


HARMS = {
    "it was edited": raise_rewards,
    "info.json: it was edited": lambda out: change(out / "meta/info.json", lambda info: info.update(robot_type="arm")),
    "it is damaged": lambda out: flip(next(out.glob("data/*/*")), 60),
    "it is missing": lambda out: next(out.glob("data/*/*")).unlink(),
}


@pytest.mark.parametrize("cause", HARMS)
def test_a_changed_output_is_refused_untouched_and_can_be_replaced(cause, tmp_path, out):
    save("minari", tmp_path / "in/a", [1, 2])
    call = ("convert", tmp_path / "in", "-o", out, "--format", "lerobot", "--fps", 10)
    cli(*call, "--append")
    HARMS[cause](out)
    save("minari", tmp_path / "in/b", [3])
    before = snapshot(out)
    assert (cause in cli(*call, "--append", status=2).stderr, snapshot(out)) == (True, before)
    assert cause.rpartition("it ")[2].removeprefix("is ") in cli("verify", out, status=1).stdout
    cli(*call, "--overwrite")
    assert values_in(out) == Counter([1, 2, 3])


def test_an_edited_output_gives_the_return_of_its_own_rows(tmp_path, out):
    save("minari", tmp_path / "in", [1, 2])
    write(tmp_path / "in", out, to="lerobot", fps=10)
    raise_rewards(out)
    with pytest.warns(UserWarning, match="another program has changed"):
        assert [episode.total_reward for episode in open_episodes(out)] == [STEPS - 1] * 2


def test_an_edited_card_stays_through_appends(tmp_path, out):
    for number in range(3):
        save("minari", tmp_path / f"in/{number}", [number])
        write(tmp_path / "in", out, to="lerobot", fps=10, append=True)
        (out / "README.md").write_text("Ours.") if number == 0 else None
    assert ((out / "README.md").read_text(), len(open_episodes(out))) == ("Ours.", 3)


FACTOR = 2


def scale(factor, episode):
    return episode.with_steps(action=episode.steps["action"] * factor * FACTOR)


def shift(amount, episode):
    return episode.with_steps(action=episode.steps["action"] + amount)


@pytest.mark.parametrize("difference", ["function", "global", "file"])
def test_another_function_a_changed_global_and_a_changed_file_are_seen(difference, tmp_path, out, monkeypatch):
    def run(function):
        step = transforms.MapEpisodes(functools.partial(function, 2), depends=tmp_path / "sheet.csv")
        write(tmp_path / "in", out, step, append=True)

    save("parquet", tmp_path / "in", [1])
    (tmp_path / "sheet.csv").write_text("a")
    run(scale), run(scale)
    (tmp_path / "sheet.csv").write_text("b" if difference == "file" else "a")
    monkeypatch.setitem(globals(), "FACTOR", 3 if difference == "global" else 2)
    with pytest.raises(
        UsageError, match=f"MapEpisodes.{'depends' if difference == 'file' else 'function'}` has changed"
    ):
        run(shift if difference == "function" else scale)


@pytest.mark.parametrize("file", ["meta/tasks.jsonl", "meta/info.json", "videos"])
def test_resuming_sees_every_file_of_a_source(file, tmp_path, out):
    source = build(tmp_path / "source", "v2.1")
    cli("convert", source, "-o", out, "--resume")
    assert "Nothing to do" in cli("convert", source, "-o", out, "--resume").stdout
    if file == "videos":
        shutil.copyfile(*sorted(source.glob("videos/**/*.mp4"))[::5])
    else:
        (source / file).write_text((source / file).read_text().replace("pour", "stir").replace("0:6", "0:5"))
    assert "not empty" in cli("convert", source, "-o", out, "--resume", status=2).stderr


def test_an_append_whose_episodes_are_all_filtered_leaves_the_features(tmp_path, out):
    for number in (1, 2):
        save("minari", tmp_path / f"in/{number}", [number])
        write(tmp_path / "in", out, transforms.FilterEpisodes("max(action) < 2"), to="lerobot", fps=10, append=True)
    (episode,) = open_episodes(out)
    assert (episode.steps["next"]["done"].tolist(), manifest(out)["episodes"]["filtered"]) == ([False] * 3, 1)
