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
import zarr
from formats.handmade import build, change
from support import cli, flip, manifest, recorded, snapshot, write

from beam_envlog import Episode, Error, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._system import _files
from beam_envlog._write import _stages

SOURCES = [
    *("d4rl", "robomimic", "minari", "tfrecord", "parquet", "lerobot-3.0", "lerobot-2.1"),
    *("maniskill", "aloha", "zarr", "ogbench", "dreamer"),
]
OUTPUTS = ["parquet", "tfrecord", "lerobot", "minari"]
SUFFIXES = {"d4rl": ".hdf5", "robomimic": ".hdf5", "zarr": ".zarr", "ogbench": ".npz"}
STEPS = 4


def numbers(value):
    """As a sensor gives them, but that the first column has the value."""
    return np.insert(np.random.default_rng(value).normal(size=(STEPS, 6)), 0, value, axis=1).astype(np.float32)


def constant(value):
    return np.full((STEPS, 2), value, np.float32)


def save(kind, path, values, make=numbers):
    """Writes a source anew, with an episode for each value. Their ids go by their places."""
    shutil.rmtree(path, ignore_errors=True)
    (path.parent if kind in SUFFIXES else path).mkdir(parents=True, exist_ok=True)
    actions = list(map(make, values))
    every, ends = np.concatenate(actions), np.arange(STEPS * len(values)) % STEPS == STEPS - 1
    if kind == "d4rl":
        with h5py.File(path, "w") as file:
            file["observations"] = file["actions"] = every
            file["rewards"], file["terminals"] = np.zeros((2, len(every)))
            file["timeouts"] = ends
    elif kind == "robomimic":
        with h5py.File(path, "w") as file:
            for number, own in enumerate(actions):
                demo = file.create_group(f"data/demo_{number}")
                demo["actions"], demo["obs/state"], demo["rewards"] = own, own, np.zeros(STEPS)
    elif kind == "maniskill":
        with h5py.File(path / "trajectory.h5", "w") as file:
            for number, own in enumerate(actions):
                group = file.create_group(f"traj_{number}")
                group["actions"], group["obs"], group["rewards"] = own[1:], own, np.zeros(STEPS - 1)
                group["terminated"] = group["truncated"] = ends[1:STEPS]
    elif kind == "aloha":
        for number, own in enumerate(actions):
            with h5py.File(path / f"episode_{number}.hdf5", "w") as file:
                file["action"] = file["observations/qpos"] = own
    elif kind == "dreamer":
        for number, own in enumerate(actions):
            rest = {"reward": np.zeros(STEPS, np.float32), "discount": np.ones(STEPS, np.float32)}
            np.savez(
                path / f"20260101T{number:06d}-{number:032x}-{STEPS}.npz",
                state=own,
                action=own * (np.arange(STEPS) > 0)[:, None],
                **rest,
            )
    elif kind == "ogbench":
        np.savez(path, observations=every, actions=every, terminals=ends)
    elif kind == "zarr":
        group = zarr.open_group(path, mode="w", zarr_format=2)
        for name, data in {
            "data/action": every,
            "data/state": every,
            "meta/episode_ends": ends.nonzero()[0] + 1,
        }.items():
            group.create_array(name, data=data)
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


def value_of(episode):
    return int(episode.steps["action"][0, 0])


def values_in(out):
    return Counter(map(value_of, open_episodes(out)))


def append(sources, out, to, **lists):
    """It has the same recipe each time, but for its lists."""
    options = {"format": to, "splits": {"train": 0.6, "val": 0.4}, **({"fps": 10} if to == "lerobot" else {})}
    with warnings.catch_warnings(action="ignore"):
        episodes = open_episodes(sources, skip_damaged=True)
        episodes = episodes.apply(exclude_ids=lists["exclude_ids"]) if "exclude_ids" in lists else episodes
        episodes = episodes.apply(set="task='go'")
        episodes = episodes.apply(label=lists["label"]) if "label" in lists else episodes
        write_episodes(episodes, out, append=True, resume=True, **options)


def attempt(job, out):
    """The error of a job that was refused, which must have changed nothing."""
    before = snapshot(out)
    try:
        job()
    except Error as error:
        assert snapshot(out) == before
        return str(error)
    return ""


@contextlib.contextmanager
def cut_short(path):
    """Damages a file of steps, and mends it afterwards."""
    patterns = ("data/**/*.parquet", "data/*.hdf5", "*/data/*.hdf5", "*.tfrecord-*", "*/steps.riegeli")
    patterns += ("*.hdf5", "*.h5", "*.npz", "data/action/0*")
    file = path if path.is_file() else max(file for pattern in patterns for file in path.glob(pattern))
    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 3 // 4])
    yield
    file.write_bytes(content)


class Lab:
    """Day folders whose ids collide, a file of ticks, a file of tasks, and what the output must then hold."""

    def __init__(self, kind, to, folder, rng):
        self.kind, self.to, self.folder, self.rng, self.count = kind, to, folder, rng, 0
        self.out = folder / "out0" / "out"
        self.sources, self.recorded, self.ticked, self.tasks = {}, set(), set(), {}
        self.published = {}  # It has each episode as it first appeared in the output, by its value.
        self.add_day()

    def new_value(self):
        self.count += 1
        return self.count

    def new_path(self, name="pick"):
        (day := self.folder / f"day{self.new_value()}").mkdir()
        return day / f"{name}{SUFFIXES.get(self.kind, '')}"

    def any_source(self):
        return self.rng.choice(sorted(self.sources))

    @property
    def present(self):
        return {value for values in self.sources.values() for value in values}

    def rewrite(self, edit):
        edit(self.sources[path := self.any_source()])
        save(self.kind, path, self.sources[path])

    def add_day(self):
        self.sources[path := self.new_path()] = [self.new_value() for _ in range(4)]
        save(self.kind, path, self.sources[path])

    def replace_a_day(self):
        shutil.rmtree((path := self.any_source()).parent)
        del self.sources[path]
        self.add_day()

    def add_episode(self):
        self.rewrite(lambda values: values.append(self.new_value()))

    def delete_and_add(self):
        self.rewrite(lambda values: (values.pop(0), values.append(self.new_value())))

    def reorder(self):
        self.rewrite(self.rng.shuffle)

    def touch(self):
        for file in [path := self.any_source(), *path.rglob("*")]:
            os.utime(file, (time.time() - 50,) * 2)

    def rename(self):
        path = self.any_source()
        self.sources[path.rename(self.new_path(f"named{self.count}"))] = self.sources.pop(path)

    def replace_by_a_copy(self):
        path, copy = self.any_source(), self.new_path()
        shutil.copytree(path, copy, copy_function=shutil.copyfile) if path.is_dir() else shutil.copyfile(path, copy)
        self.sources[copy] = self.sources.pop(path)

    def tick(self):
        self.ticked.add(self.rng.choice(sorted(self.present - self.ticked)))

    def untick(self):
        self.ticked -= set(sorted(self.ticked & self.present)[:1])

    def relabel(self):
        for value in self.rng.sample(sorted(self.recorded - self.ticked), 2):
            self.tasks[value] = f"task {self.new_value()}"

    def unlabel(self):
        self.tasks.pop(min(self.tasks.keys() & self.present, default=None), None)

    def copy_the_output(self):
        source, self.out = self.out, self.folder / f"out{self.new_value()}" / "out"
        options = {"fps": 10} if self.to == "lerobot" else {}
        with warnings.catch_warnings(action="ignore"):
            write_episodes(open_episodes(source), self.out, format=self.to, **options)

    def update(self, out=None):
        """Another output is a fresh one, whose lists can name only what the sources have."""
        known, lists = self.present if out else self.recorded, {}
        names = {value: f"{episode.id},{episode.key}" for value, episode in self.published.items() if value in known}
        ticks = [names[value] for value in sorted(self.ticked & known)]
        tasks = [f"{names[value]},{task}" for value, task in self.tasks.items() if value in known]
        for name, heading, rows in (("exclude_ids", "episode_id,key", ticks), ("label", "episode_id,key,task", tasks)):
            if rows:
                lists[name] = self.folder / f"{name}.csv"
                lists[name].write_text("\n".join([heading, *rows]))
        append(list(self.sources), out or self.out, self.to, **lists)

    def check(self):
        self.recorded |= self.present
        self.update(fresh := self.folder / f"fresh{self.new_value()}" / "out")
        episodes, expected = list(open_episodes(self.out)), {value_of(own): own for own in open_episodes(fresh)}
        assert sorted(map(value_of, episodes)) == sorted(self.recorded - self.ticked)
        for episode in episodes:
            if (first := self.published.get(value := value_of(episode))) is None:
                assert episode.id not in {own.id for own in self.published.values()}
                first = self.published[value] = episode
            assert (episode.id, episode.split, episode.key) == (first.id, first.split, first.key)
            assert set(episode.steps["task"][:-1]) == {self.tasks.get(value, "go")}
            if other := expected.get(value):
                assert (episode.replace(index=0, id=other.id), episode.split) == (other.replace(index=0), other.split)
        assert (
            manifest(self.out)["episodes"]["written"] == len(episodes) == manifest(self.out)["history"][-1]["episodes"]
        )


CHANGES = [
    *("add_day", "replace_a_day", "add_episode", "delete_and_add", "reorder", "touch", "rename", "replace_by_a_copy"),
    *("tick", "untick", "relabel", "unlabel", "copy_the_output"),
]


@pytest.mark.parametrize(("kind", "to"), [(kind, OUTPUTS[n % len(OUTPUTS)]) for n, kind in enumerate(SOURCES)])
def test_the_output_equals_a_fresh_conversion_whatever_the_history(kind, to, tmp_path, monkeypatch):
    rng = random.Random(f"{kind} {to} {os.environ.get('HISTORY_SEED', '')}")
    lab = Lab(kind, to, tmp_path, rng)
    for number, name in enumerate([None, "tick", "relabel", *rng.sample(CHANGES, len(CHANGES))]):
        print(name)
        getattr(lab, name)() if name else None
        if lab.present - lab.recorded and rng.random() < 0.3:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(_stages, "lay_out", lambda *_: 1 / 0)
                lab.update()
        elif number and name != "copy_the_output" and rng.random() < 0.2:
            with cut_short(lab.any_source()):
                attempt(lab.update, lab.out)
                assert max(values_in(lab.out).values()) == 1
        elif number and rng.random() < 0.1:
            with cut_short(lab.out):
                assert "cannot build on it" in attempt(lab.update, lab.out)
        lab.update()
        lab.check()
    lab.rewrite(lambda values: values.__setitem__([own in lab.ticked for own in values].index(False), 1000))
    assert "has changed" in attempt(lab.update, lab.out)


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
                attempt(functools.partial(append, log, out, to), out)
        elif happening == "move":
            log = log.rename(tmp_path / f"log{number}")
        elif happening == "copy":
            log = shutil.copytree(log, tmp_path / f"log{number}", copy_function=shutil.copyfile)
        for file in log.rglob("*") if happening == "touch" else ():
            os.utime(file, (7, 7))
        append(log, out, to)
        ticked, labelled = rng.sample([id for id in wanted if (log / id).parent.exists()], 2)
        (tmp_path / "ticks.txt").write_text(ticked)
        (tmp_path / "tasks.csv").write_text(f"episode_id,task\n{labelled},stop")
        for lists in ({"exclude_ids": tmp_path / "ticks.txt", "label": tmp_path / "tasks.csv"}, {}):
            append(log, out, to, **lists)
            tasks = [(id, "stop" if lists and id == labelled else "go") for id in wanted if not lists or id != ticked]
            assert sorted((own.id, own.steps["task"][0]) for own in open_episodes(out)) == sorted(tasks), happening
        if happening == "delete":
            shutil.rmtree(log / shard.name)


@pytest.mark.parametrize("first_flags", [(), ("--append",)])
def test_an_edit_in_a_large_file_is_refused_and_a_touch_is_not(first_flags, tmp_path, out):
    save("d4rl", path := tmp_path / "walk.hdf5", range(20_000), constant)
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
    save("d4rl", path := tmp_path / "walk.hdf5", range(20_000), constant)
    write(path, out, append=True)
    hashed, sha256 = [], _files.sha256
    monkeypatch.setattr(_files, "sha256", lambda *given: hashed.append(given[0]) or sha256(*given))
    monkeypatch.setattr("beam_envlog._formats.d4rl._reading._TableEpisodes.decode", lambda *_, **__: 1 / 0)
    write(path, out, append=True)
    write(path.rename(tmp_path / "moved.hdf5"), out, append=True)
    assert (hashed, manifest(out)["episodes"]["read"]) == ([], 20_000)


@pytest.mark.parametrize("first_flags", [(), ("--append",)])
def test_other_splits_in_the_source_repeat_nothing(first_flags, tmp_path, out):
    source = build(tmp_path / "source", video=None)
    cli("convert", source, "-o", out, *first_flags)
    change(source / "meta/info.json", lambda info: info.update(splits={"train": "0:4", "val": "4:6"}))
    said = cli("convert", source, "-o", out, "--append")
    assert ("Nothing to do" in said.stdout, len(open_episodes(out))) == (True, 6)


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
        write(
            tmp_path / "in", out, transforms.FilterEpisodes("max(action[:, 0]) < 2"), to="lerobot", fps=10, append=True
        )
    (episode,) = open_episodes(out)
    assert (episode.steps["next"]["done"].tolist(), manifest(out)["episodes"]["filtered"]) == ([False] * 3, 1)
