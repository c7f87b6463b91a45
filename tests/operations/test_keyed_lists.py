"""A row's key decides which episode it means, and its id only tells equal episodes apart."""

import json

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to
from formats.handmade import LENGTHS, build
from support import cli

from beam_envlog import Episode, UsageError, open_episodes, operations, transforms, write_episodes
from beam_envlog._analysis.viewer._ticks import Ticks
from beam_envlog._formats.lerobot.reading._data_file import DataFile
from beam_envlog._lists._id_files import ListRow, read_list
from beam_envlog._lists._locating import rows_of
from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._passes import _lists
from beam_envlog.operations._picking._filtering import FilterByIds
from beam_envlog.operations._picking._labelling import LabelEpisodes

NO_KEY = "k" + "0" * 16


def made(value, id):
    return Episode({"action": np.full((4, 2), float(value))}, id=id)


def key(value):
    return made(value, "").key


def ids(episodes):
    return [episode.id for episode in episodes]


@pytest.fixture
def listing(tmp_path):
    def write(*lines):
        (path := tmp_path / "list.csv").write_text("\n".join(lines))
        return path

    return write


@pytest.fixture
def grid(tmp_path):
    """The episodes 1 and 3 are equal."""
    write_episodes([made(value, f"new/{n}") for n, value in enumerate([0, 1, 2, 1])], tmp_path / "grid")
    return open_episodes(tmp_path / "grid")


@pytest.fixture
def arm(tmp_path):
    """It stores no keys."""
    return open_episodes(build(tmp_path / "arm", video=None))


@pytest.fixture
def decoded(monkeypatch):
    numbers, decode = [], DataFile.decode

    def counting(self, start, stop, options):
        numbers.extend(episode.number for episode in self.episodes[start:stop])
        return decode(self, start, stop, options)

    monkeypatch.setattr(DataFile, "decode", counting)
    return numbers


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        (["episode_id,key", f"new/0,{key(2)}"], ["new/2"]),
        (["episode_id,source,num_steps,key", f"old/9,/gone/old,77,{key(2).upper()}"], ["new/2"]),
        (["episode_id,key", f"new/3,{key(1)}"], ["new/3"]),
        (["episode_id,key", f"old/3,{key(1)}", "new/0,"], ["new/0", "new/3"]),
        ([key(1)], ["new/1", "new/3"]),
        (["Key;note", f"{key(0)};x", "Key;note"], ["new/0"]),
        (["episode_id,source,key", f"new/0,other,{NO_KEY}", f"new/2,grid,{key(2)}"], ["new/2"]),
        (["episode_id,key", "new/2,red"], ["new/2"]),
        (["2"], ["new/2"]),
    ],
)
def test_what_a_row_means(lines, wanted, grid, listing):
    assert ids(grid.apply(ids=listing(*lines))) == wanted
    assert sorted(ids(grid.apply(exclude_ids=listing(*lines))) + wanted) == ids(grid)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["episode_id,key", f"new/0,{NO_KEY}"], "1 match no episode, such as 'new/0'. No episode has their keys"),
        ([NO_KEY], f"such as '{NO_KEY}'"),
        (["episode_id,key", f"old/7,{key(1)}"], r"several episodes.*\(new/1, new/3\). They have the same key"),
        (["episode_id,key", f"new/0,{key(0)}", f"new/2,{key(2)[:9]}"], "is no key"),
        (["ew/2"], "match no episode"),
    ],
)
def test_what_is_refused(lines, cause, grid, listing):
    with pytest.raises(UsageError, match=cause):
        len(grid.apply(exclude_ids=listing(*lines)))


def test_the_end_of_an_id_must_name_one_episode_and_a_whole_id_wins(tmp_path, listing):
    names = ["day1/pick/0", "day2/pick/0", "pick/1", "day2/pick/1", "day2/pick/2"]
    write_episodes([made(n, name) for n, name in enumerate(names)], tmp_path / "in")
    episodes = open_episodes(tmp_path / "in")
    assert ids(episodes.apply(ids=listing("pick/1", "pick/2"))) == ["pick/1", "day2/pick/2"]
    assert ids(map(episodes.by_id, ["pick/1", "pick/2", key(1)])) == ["pick/1", "day2/pick/2", "day2/pick/0"]
    for attempt in (lambda: len(episodes.apply(ids=listing("pick/0"))), lambda: episodes.by_id("pick/0")):
        with pytest.raises(UsageError, match="day1/pick/0, day2/pick/0"):
            attempt()
    with pytest.raises(KeyError, match="No episode has the key"):
        episodes.by_id(NO_KEY)


def test_an_id_may_have_more_of_the_folders_above_it(arm, tmp_path, listing):
    assert ids(arm.apply(ids=listing(f"{tmp_path.name}/arm/2"))) == ["arm/2"]


def test_only_episodes_with_a_rows_id_or_length_are_decoded(arm, listing, decoded):
    wanted, header = arm[3].key, "episode_id,num_steps,key"
    alike = {n for n, length in enumerate(LENGTHS) if length == LENGTHS[3]}
    assert len(alike) < len(LENGTHS) - 2
    for row, needed in (("arm/3,,", set()), (f"arm/3,,{wanted}", {3}), (f"old/1,{LENGTHS[3]},{wanted}", alike)):
        operation = FilterByIds(listing(header, row))
        decoded.clear()
        operation = _lists.located(operation, arm.__plan__()[0])
        assert set(decoded) == needed
        decoded.clear()
        blocks = arm.__plan__()[0].episodes.read(arm.__plan__()[0].options)
        assert [id for block in blocks for kept in operation.apply(block) for id in kept.ids] == ["arm/3"]
        assert not decoded


def test_a_large_source_is_left_to_the_job(arm, listing, monkeypatch):
    monkeypatch.setattr(_lists, "_MOST_DECODED", 0)
    assert ids(arm.apply(ids=listing("episode_id,num_steps,key", f"arm/1,{LENGTHS[3]},{arm[3].key}"))) == ["arm/3"]
    with pytest.raises(UsageError, match="match no episode"):
        len(arm.apply(ids=listing("episode_id,key", f"arm/1,{NO_KEY}")))


def test_a_key_holds_after_other_steps_and_for_pieces(arm, listing, out):
    path = listing("episode_id,num_steps,key", f"arm/1,{LENGTHS[1]},{arm[1].key}")
    renamed = arm.apply(every=2).apply(
        map=lambda episode: episode.replace(id=f"arm/{(episode.index + 1) % len(LENGTHS)}")
    )
    assert ids(renamed.apply(ids=path)) == ["arm/2"]
    write_episodes(open_episodes(arm[0].source, max_episode_steps=4), out)
    assert ids(open_episodes(out).apply(ids=path)) == ["arm/1#0", "arm/1#4"]
    assert ids(open_episodes(out).apply(ids=listing("episode_id,key", f"old/1#4,{arm[1].key}"))) == ["arm/1#4"]


def test_labels_go_by_keys_and_must_agree(grid, listing):
    rows = ["episode_id,key,grade", f"old/1,{key(1)},a", f"old/3,{key(1)},b", f",{key(0)},c"]
    assert [(e.metadata or {}).get("grade") for e in grid.apply(label=listing(*rows))] == ["c", "a", None, "b"]
    with pytest.raises(UsageError, match="disagree"):
        len(grid.apply(label=listing(*rows, "new/0,,d")))
    assert operations.label_episode(grid[0], listing(*rows)).metadata == {"grade": "c"}
    assert grid.apply(label=listing("episode_id,key", "new/0,red"))[0].metadata == {"key": "red"}


def test_a_pipeline_of_ones_own_keeps_the_original_of_a_duplicate(grid, listing):
    exclude = transforms.FilterByIds(listing("episode_id,key", f"new/3,{key(1)}"), exclude=True)
    with beam.Pipeline("FnApiRunner") as pipeline:
        kept = pipeline | transforms.ReadEpisodes(grid) | exclude | beam.Map(lambda episode: episode.id)
        assert_that(kept, equal_to(["new/0", "new/1", "new/2"]))


def test_the_effect_follows_from_the_facts_alone(listing):
    names, keys = ["new/0", "new/1", "new/2", "new/3"], [key(0), key(1), key(1), ""]
    facts = _facts.as_facts(4, {"id": names, "key": keys, "source": "/in", "first_step": -1, "num_steps": 4})
    path, block = (
        listing("episode_id,key,good", f"old/2,{key(1)},yes", f"new/3,{key(3)},no"),
        Block(facts, {}, Legend()),
    )

    def effect(operation):
        return operation.located(rows_of(block, keys), lambda places: {}).effect(block)

    assert effect(FilterByIds(path, exclude=True)) == [False, False, True, True]
    assert effect(FilterByIds(path)) == [True, True, False, False]
    assert effect(LabelEpisodes(path)) == [(), (), (("good", "True"),), (("good", "False"),)]


def test_lists_without_keys_are_stored_as_earlier_releases_stored_them(listing):
    path = listing("episode_id,source,num_steps,key,task", "a/1,x,5,,go")
    assert FilterByIds(path).as_json()["entries"]["value"] == [["a/1", "x", 5]]
    assert LabelEpisodes(path).table == '{"id":["a/1"],"labels":{"task":["go"]},"num_steps":[5],"source":["x"]}'
    path = listing("episode_id,key,task", f"a/1,{key(1)},go", "a/2,,stop")
    for operation in (FilterByIds(path), LabelEpisodes(path)):
        entry = json.loads(json.dumps(operation.as_json()))
        assert set(type(operation).from_json(entry).listed) == {ListRow("a/1", key=key(1)), ListRow("a/2")}


def test_suspects_of_one_dataset_leave_anothers_alone(tmp_path):
    for name, values in (("a/data", [1, 2]), ("b/data", [3, np.nan])):
        write_episodes([made(value, str(n)) for n, value in enumerate(values)], tmp_path / name)
    cli("stats", "a/data", "b/data", "--suspects", "bad.csv", "--workers", 1, cwd=tmp_path)
    both = open_episodes([tmp_path / "a/data", tmp_path / "b/data"]).apply(exclude_ids=tmp_path / "bad.csv")
    assert [episode.key for episode in both] == [key(1), key(2), key(3)]


def test_ticks_show_on_the_episode_that_has_their_key(grid, listing):
    ticks = Ticks(str(path := listing("episode_id,key,ticked", f"new/0,{key(2)},yes", f"old/3,{key(1)},yes")))
    ticks.locate_with(_lists.Listing([grid.__plan__()[0]]).locate)
    rows = [ListRow(episode.id, episode.source, 4, episode.key) for episode in grid]
    assert [ticks.marks_of(row)["ticked"] for row in rows] == [False, False, True, True]
    ticks.change([rows[3]], {"ticked": ""}), ticks.change(rows[:2], {"ticked": "yes"})
    assert read_list(path)[1] == {ListRow("new/0", key=key(2)), *rows[:2]}
    assert ids(grid.apply(exclude_ids=path)) == ["new/3"]


def test_key_is_a_name_in_expressions(grid, arm):
    assert ids(grid.where(f"key == '{key(1)}'")) == ["new/1", "new/3"]
    assert ids(arm.where(f"key == '{arm[2].key}'")) == ["arm/2"]
    assert operations.matches(Episode({"key": np.array([3, 4])}), "max(steps.key) == 4 and startswith(key, 'k')")
