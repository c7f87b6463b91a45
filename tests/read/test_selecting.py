import itertools
import pickle

import numpy as np
import pytest
from support import EXAMPLE, convert, rlds

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._formats.parquet._reading import PartReader

SELECTIONS = {
    "expression": (lambda episodes: episodes.where("metadata.policy == 'expert'"), range(4, 100, 5)),
    "function": (lambda episodes: episodes[50:].where(lambda episode: episode.index % 20 == 0), [60, 80]),
    "list": (lambda episodes: episodes[[3, 1, -1]], [3, 1, 99]),
    "booleans": (lambda episodes: episodes[np.arange(100) > 97], [98, 99]),
    "backwards": (lambda episodes: episodes[::-1].where("index < 3"), [2, 1, 0]),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_can_be_pickled_tabled_sampled_written_and_read_by_beam(name, tmp_path):
    (select, indices), everything = SELECTIONS[name], list(open_episodes(EXAMPLE))
    chosen, wanted = pickle.loads(pickle.dumps(select(open_episodes(EXAMPLE)))), [everything[n] for n in indices]
    ids = [episode.id for episode in wanted]
    assert (list(chosen), chosen[-1], chosen.by_id(ids[0])) == (wanted, wanted[-1], wanted[0])
    assert chosen.table()["episode_id"].to_pylist() == ids
    batches = chosen.sample_batches(64, 1, epochs=1)
    assert sum(batch["reward"].sum() for batch in batches) == sum(episode.total_reward for episode in wanted)
    write_episodes(chosen, tmp_path / "written")
    assert [episode.id for episode in open_episodes(tmp_path / "written")] == ids
    assert convert(chosen, tmp_path / "read")["episodes"]["read"] == len(ids)
    assert {episode.id for episode in open_episodes(tmp_path / "read")} == set(ids)


def test_on_parquet_the_table_ids_and_facts_need_no_steps(out, monkeypatch):
    convert(EXAMPLE, out, num_shards=3)
    episodes, wanted = open_episodes(out), open_episodes(EXAMPLE)
    with monkeypatch.context() as patch:
        patch.delattr(PartReader, "_steps")
        good = episodes.where("total_reward > 100 and ending == 'truncated' and metadata.policy == 'expert'")
        assert (
            good.table().select(["total_reward", "split", "metadata/policy"]).to_pylist()
            == [{"total_reward": 500, "split": "train", "metadata/policy": "expert"}] * 20
        )
        found = episodes.by_id(wanted[7].id)
        assert (found.index, found.total_reward) == (7, wanted[7].total_reward)
        with pytest.raises(KeyError, match="No episode has the id"):
            episodes.by_id("nobody")
    assert found == wanted[7]
    assert episodes[[]].table().num_rows == 0


def test_splits_are_chosen():
    assert [episode.split for episode in open_episodes(rlds("robot"), split="val")] == ["val"] * 2
    assert [episode.index for episode in open_episodes([rlds("robot"), rlds("robot_b")], split="train")][5:7] == [5, 8]
    with pytest.raises(UsageError, match="Did you mean 'val'"):
        open_episodes(rlds("robot"), split="valid")


def test_the_mask_is_false_on_filler_and_padding():
    episodes = open_episodes(EXAMPLE)[:3]
    (batch,) = episodes.sample_batches(1000, 5, epochs=1, mask=True)
    np.testing.assert_array_equal(batch["mask"], ~batch["is_last"])
    (batch,) = episodes.sample_batches(1000, 30, epochs=1, pad=True)
    assert sorted(batch["mask"].sum(axis=1)) == sorted(min(n, 30) for e in episodes for n in range(e.num_steps))
    np.testing.assert_array_equal(batch["reward"], batch["mask"])
    (batch,) = open_episodes(rlds("stop_action")).sample_batches(9, 4, epochs=1, mask=True)
    assert batch["mask"].all()


@pytest.mark.parametrize("is_merged", [False, True])
def test_weights_hold_for_sources_that_differ_a_hundredfold(is_merged, tmp_path):
    sources = [tmp_path / "big" / "1.0.0", tmp_path / "small"]
    for number, (folder, count) in enumerate(zip(sources, (500, 5))):
        write_episodes(
            (Episode({"x": np.full(20, number), "is_last": np.arange(20) == 19}) for _ in range(count)),
            folder,
            format="tfrecord",
        )
        (folder / "manifest.json").unlink()
    if is_merged:
        convert(sources, tmp_path / "merged")
    episodes = open_episodes(tmp_path / "merged" if is_merged else sources)
    batches = episodes.sample_batches(64, 4, seed=0, weights={"big": 0.3, "small": 0.7})
    shares = [batch["x"].mean() for batch in itertools.islice(batches, 20)]
    assert np.mean(shares) == pytest.approx(0.7, abs=0.02)
    assert min(shares) > 0.4
    epoch = episodes.sample_batches(64, 4, epochs=1, weights={"big": 1, "small": 1})
    assert sum((batch["x"][:, 0] == 0).sum() for batch in epoch) == 500 * 17
    for weights, message in [({"big": 1}, "small has no weight"), ({"big": 1, "smal": 1}, "ends in 'smal'")]:
        with pytest.raises(UsageError, match=message):
            episodes.sample_batches(1, 1, weights=weights)
