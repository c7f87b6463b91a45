"""Held-out splits reach neither batches nor the statistics that scale them, unless they are named."""

import json
import pickle

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to
from support import cli, pipeline

from beam_envlog import Episode, UsageError, open_episodes, transforms, write_episodes


def dataset(path, *splits, first=0):
    """Every number in an episode is its place among `splits`, counted from `first`."""
    values = (np.full((3, 1), float(number)) for number in range(first, first + len(splits)))
    episodes = (
        Episode({"observation": own, "action": own}, id=f"e{own[0, 0]:g}", final_step="action").replace(split=split)
        for own, split in zip(values, splits)
    )
    write_episodes(episodes, path)
    return path


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("usual") / "data", "test", "train", "train", "valid")


def sampled(episodes):
    """The numbers of the episodes that each way of sampling gives, which must agree."""
    samples = episodes.samples("action")
    ways = samples, samples.batches(1, epochs=1), episodes.sample_batches(1, 1, epochs=1)
    (found,) = {tuple(sorted(int(own["action"].item()) for own in way)[::3]) for way in ways}
    return list(found)


def test_batches_are_of_train_unless_splits_are_named(usual):
    episodes = open_episodes(usual)
    assert len(episodes) == 4
    assert sampled(episodes) == sampled(episodes[::-1]) == sampled(episodes.where("num_steps > 1")) == [1, 2]
    assert sampled(episodes.where("id != 'split'")) == [1, 2]
    assert sampled(episodes[2:]) == sampled(episodes[[True, False, True, True]]) == [2]
    assert sampled(open_episodes(usual, split="valid")) == sampled(episodes[3:]) == sampled(episodes[[3]]) == [3]
    assert sampled(open_episodes(usual, split=["train", "valid"])[[0, 2, 2]]) == [1, 3, 3]
    assert sampled(pickle.loads(pickle.dumps(episodes.where("split != 'test'")))[1:]) == [2, 3]


def test_picks_that_leave_the_split_open_are_refused(usual):
    episodes = open_episodes(usual)
    with pytest.raises(UsageError, match=r"picked by position are of the splits train and valid\. Give `split="):
        episodes[[1, 3]].samples("action")
    with pytest.raises(UsageError, match="splits test and valid, and none is called train"):
        episodes[::3].sample_batches(1, 1)


def test_mixes(usual, tmp_path):
    assert sampled(open_episodes([usual, dataset(tmp_path / "plain", None, first=7)])) == [1, 2, 7]
    assert sampled(open_episodes([usual, dataset(tmp_path / "held", "val", first=7)])) == [1, 2]
    mix = [usual, dataset(tmp_path / "odd", "full", first=7)]
    with pytest.raises(UsageError, match="odd has the split full, and none called train"):
        sampled(open_episodes(mix))
    assert sampled(open_episodes(mix, split=["train", "full"])) == [1, 2, 7]
    assert sampled(open_episodes(mix[1])) == [7]


@pytest.mark.parametrize(
    ("flags", "mean", "splits"),
    [
        ([], 1.5, ["train"]),
        (["--where", "id != 'e1'"], 2, ["train"]),
        (["--from-split", "test"], 0, ["test"]),
        (["--from-split", "train,valid"], 2, ["train", "valid"]),
        (["--where", "split != 'valid'"], 1, ["test", "train"]),
    ],
)
def test_statistics_are_of_train_unless_splits_are_named(usual, flags, mean, splits, tmp_path):
    found = json.loads(cli("stats", usual, "--json", *flags).stdout)
    assert (found["fields"]["action"]["mean"], found["summarised_splits"]) == ([mean], splits)
    found = json.loads(cli("stats", usual, "--json", "--openpi", tmp_path / "norm.json", *flags).stdout)
    assert [own["mean"] for own in found["norm_stats"].values()] == [pytest.approx([mean])] * 2


def test_counts_and_suspects_cover_every_split(tmp_path):
    whole, spoilt = ({"state": np.array(own), "action": np.array(own)} for own in ([[1.0], [3]], [[9], [np.nan]]))
    write_episodes([Episode(whole, id="a"), Episode(spoilt, id="b").replace(split="val")], source := tmp_path / "data")
    found = json.loads(cli("stats", source, "--json").stdout)
    action = found["fields"]["action"]
    assert (found["episodes"], found["suspects"]["non_finite"]["ids"]) == (2, ["b"])
    assert (action["count"], action["nan_count"], action["finite_count"], action["max"]) == (4, [1], [2], [3])
    assert "Fields are summarised over train alone" in cli("stats", source).stdout
    assert "in 1 episode of train" in cli("stats", source, "--openpi", tmp_path / "norm.json").stderr


def test_statistics_for_scaling_are_refused_without_train(tmp_path):
    source = dataset(tmp_path / "data", "a", "b")
    for flags in (["--json"], ["--json", "--where", "num_steps > 1"], ["--openpi", tmp_path / "norm.json"]):
        refused = cli("stats", source, *flags, status=2)
        assert "none is called train" in refused.stderr and "--from-split" in refused.stderr and not refused.stdout
    assert not (tmp_path / "norm.json").exists()
    assert cli("stats", source).stdout.startswith("2 episodes")


@pytest.mark.parametrize(("split", "mean"), [(None, 1.5), (["train", "valid"], 2)])
@pytest.mark.parametrize("is_ours", [True, False])
def test_the_transform_follows_the_rule(usual, split, mean, is_ours):
    with pipeline() as root:
        episodes = root | transforms.ReadEpisodes(usual, split=split)
        episodes = episodes if is_ours else episodes | "Same" >> beam.Map(lambda episode: episode)
        means = episodes | transforms.ComputeStatistics() | beam.Map(lambda found: found["fields"]["action"]["mean"])
        assert_that(means, equal_to([[mean]]))
