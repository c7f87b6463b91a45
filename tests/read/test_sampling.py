import itertools
import threading
from collections import Counter

import numpy as np
import pytest
from support import EXAMPLE, expects, recorded

from beam_envlog import DataWarning, Episode, UsageError, open_episodes, write_episodes
from beam_envlog._training import _sequences


@pytest.fixture(scope="module")
def episodes():
    return open_episodes(EXAMPLE)


def windows(episodes, length, stride=1):
    return Counter(
        (episode.steps["observation"][start : start + length].tobytes(), episode.steps["action"][start])
        for episode in episodes
        for start in range(0, episode.num_steps - length + 1, stride)
    )


def sampled(batches):
    return [(seen.tobytes(), act[0]) for batch in batches for seen, act in zip(batch["observation"], batch["action"])]


@expects("hardly mixed")
@pytest.mark.parametrize(("buffer_bytes", "stride"), [(1 << 30, 1), (50_000, 3), (1, 20)])
def test_an_epoch_gives_each_sequence_once(episodes, buffer_bytes, stride):
    batches = list(episodes.sample_batches(64, 20, epochs=2, stride=stride, buffer_bytes=buffer_bytes))
    assert {batch["observation"].shape for batch in batches[:-1]} == {(64, 20, 4)}
    assert Counter(sampled(batches)) == windows(episodes, 20, stride) + windows(episodes, 20, stride)


def test_a_seed_fixes_the_batches_for_any_threads(episodes):
    def first(**options):
        return sampled(itertools.islice(episodes.sample_batches(32, 5, **options), 1000))  # more than two epochs

    assert first(seed=1, threads=1) == first(seed=1, threads=4) != first(seed=2)


def test_batches_mix_episodes(episodes):
    owner = {row.tobytes(): episode.index for episode in episodes for row in episode.steps["observation"]}
    batch = next(itertools.islice(episodes.sample_batches(64, 2, seed=0), 100, None))
    assert len({owner[row.tobytes()] for row in batch["observation"][:, 0]}) >= 12


def test_shares_are_disjoint_and_complete(episodes):
    parts = [sampled(episodes.sample_batches(16, 4, epochs=1, share=(rank, 3))) for rank in range(3)]
    assert all(parts)
    assert Counter(itertools.chain(*parts)) == windows(episodes, 4)
    assert Counter(sampled(episodes[::2].sample_batches(16, 4, epochs=1))) == windows(episodes[::2], 4)


def numbered(folder, lengths, first=0):
    """Each row's observation is its own number."""
    ends = first + np.cumsum(lengths)
    rows = (np.arange(end - length, end) for end, length in zip(ends, lengths))
    write_episodes([Episode.from_rollout(own, own, 0.0 * own) for own in rows], folder)
    return open_episodes(folder)


def drawn_by(episodes, learners, batch_size, **options):
    shares = (episodes.sample_batches(batch_size, 1, share=(rank, learners), **options) for rank in range(learners))
    return [[batch["observation"][:, 0].tolist() for batch in batches] for batches in shares]


def test_eight_learners_share_twelve_episodes_evenly(out):
    drawn = drawn_by(numbered(out, [72] * 12), 8, 4, epochs=2)
    assert [len(batches) for batches in drawn] == [54] * 8
    assert Counter(np.ravel(drawn).tolist()) == dict.fromkeys(range(12 * 72), 2)


@pytest.mark.parametrize(("learners", "batch_size", "epochs"), [(3, 11, 1), (4, 1, 3), (7, 2, 2), (34, 1, 1)])
def test_learners_get_equally_many_batches_of_unequal_episodes(out, learners, batch_size, epochs):
    drawn = drawn_by(numbered(out, [1, 20, 3, 7])[[0, 1, 2, 2, 3]], learners, batch_size, epochs=epochs)
    assert len({len(batches) for batches in drawn}) == 1
    counts = Counter(row for batches in drawn for batch in batches for row in batch)
    assert counts >= Counter([*range(31), 21, 22, 23] * epochs)
    assert counts.total() < (34 + learners) * epochs


def test_learners_end_together_with_weights(tmp_path):
    numbered(tmp_path / "a", [10, 7])
    numbered(tmp_path / "b", [5, 3, 3], 100)
    drawn = drawn_by(open_episodes(tmp_path), 3, 1, epochs=2, weights={"a": 1, "b": 3})
    assert len({len(batches) for batches in drawn}) == 1
    assert set(np.ravel(drawn)) == {*range(17), *range(100, 111)}


def test_a_buffer_that_cannot_mix_is_refused_unless_it_was_asked_for(out, monkeypatch):
    episodes = numbered(out, [1000] * 20)
    monkeypatch.setattr(_sequences, "BUFFER_BYTES", 110_000)
    with pytest.raises(UsageError, match=r"holds only 2\. .* give `buffer_bytes`"):
        next(episodes.sample_batches(16, 1))
    with pytest.warns(DataWarning, match=r"holds only 2\. Use `episodes.samples`"):
        next(episodes.sample_batches(16, 1, buffer_bytes=110_000))
    assert len(next(episodes.sample_batches(2, 1, buffer_bytes=110_000))["action"]) == 2


@expects("hardly mixed")
def test_the_first_batch_comes_early_and_the_buffer_stays_bounded(episodes, monkeypatch):
    alive, loads, peak, lock = {}, [], [0], threading.RLock()

    class Counted(_sequences._Unit):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            with lock:
                alive[id(self)] = self.nbytes
                loads.append(self.nbytes)
                peak[0] = max(peak[0], sum(alive.copy().values()))

        def __del__(self):
            del alive[id(self)]

    monkeypatch.setattr(_sequences, "_Unit", Counted)
    batches = episodes.sample_batches(8, 5, seed=0, epochs=1, buffer_bytes=100_000, threads=1)
    next(batches)
    early = sum(loads)
    for _ in batches:
        pass
    assert early < sum(loads) / 4
    assert peak[0] <= 100_000 + 4 * max(loads) < sum(loads) / 2


def test_fields_that_differ_between_episodes():
    batches = list(open_episodes(recorded("late_keys")).sample_batches(7, 5, seed=0, epochs=1))
    assert sum(len(batch["reward"]) for batch in batches) == 40
    assert sum(np.count_nonzero(batch["custom_data"].get("success", 0)) for batch in batches) == 1
    rewards = [batch["reward"] for batch in open_episodes(recorded("mixed_numbers")).sample_batches(4, 5, epochs=1)]
    assert sum(reward.sum() for reward in rewards) == 0.5


def test_impossible_requests(episodes):
    with pytest.raises(UsageError, match="No episode has 600 steps"):
        next(episodes.sample_batches(1, 600))
    with pytest.raises(UsageError, match="batch_size"):
        episodes.sample_batches(0, 1)


def test_an_episode_that_is_picked_several_times_is_sampled_as_often():
    episodes = open_episodes(EXAMPLE, fields=["observation"])
    batches = episodes[[0, 0, 0, 1]].sample_batches(16, 1, epochs=1, seed=0)
    drawn = Counter(row.tobytes() for batch in batches for row in batch["observation"][:, 0])
    expected = {row.tobytes(): times for n, times in enumerate([3, 1]) for row in episodes[n].steps["observation"]}
    assert drawn == expected
