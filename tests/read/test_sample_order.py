"""The batches of `Samples`, and `Samples` in other threads and processes."""

import itertools
import multiprocessing
import os
import pickle
import warnings
from collections import Counter

import h5py
import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from formats import handmade

from beam_envlog import Episode, UsageError, open_episodes, write_episodes
from beam_envlog._training._loading import Loader
from beam_envlog._training._order import shuffled

CAMERA = "observation/images/top"


def numbered(folder, lengths, first=0):
    """Each action is the number of its sample."""
    bounds = np.cumsum([first, *lengths])
    actions = itertools.starmap(np.arange, itertools.pairwise(bounds))
    write_episodes([Episode.from_rollout(np.zeros(len(own) + 1), own, np.zeros(len(own))) for own in actions], folder)
    return folder


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    sources = [numbered(folder / "small", [7, 13]), numbered(folder / "large", [40, 1, 42], first=20)]
    return open_episodes(sources).samples({"action": 0, "observation": [0, 1]})


def drawn(batches, count=None):
    return [batch["action"].tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("size", [1, 2, 1000, 65_537, 1_000_003])
def test_a_shuffle_is_a_permutation_without_a_pattern(size):
    order = shuffled(np.arange(size), size, (3, 0))
    assert np.array_equal(np.sort(order), np.arange(size))
    if size >= 1000:
        others = (np.arange(size), np.roll(order, 1), shuffled(np.arange(size), size, (3, 1)))
        assert all(abs(np.corrcoef(order, other)[0, 1]) < 4 / size**0.5 for other in others)


def test_the_order_is_the_same_in_every_release():
    assert [shuffled(np.arange(3), size, (0, 0)).tolist() for size in (100, 10**6)] == [
        [97, 86, 84],
        [441177, 250179, 409431],
    ]


def test_learners_get_equally_many_full_batches_of_different_samples(samples):
    ranks = [drawn(samples.batches(4, epochs=2, share=(rank, 5))) for rank in range(5)]
    assert {np.shape(batches) for batches in ranks} == {(2 * (103 // 20), 4)}
    first, second = (np.array(ranks)[:, epoch].ravel().tolist() for epoch in (slice(5), slice(5, None)))
    assert len(set(first)) == len(set(second)) == 100
    assert first != second


@pytest.mark.parametrize("weights", [None, {"small": 1, "large": 2}])
def test_the_order_depends_on_the_seed_and_goes_on_anywhere(samples, weights):
    whole = drawn(samples.batches(8, seed=1, weights=weights, threads=1), 300)
    assert drawn(samples.batches(8, seed=1, weights=weights, threads=3, start=131), 169) == whole[131:]
    assert drawn(samples.batches(8, seed=2, weights=weights), 300) != whole
    assert len(next(samples.batches(8, weights=weights, start=10**12))["action"]) == 8


def test_a_batch_holds_its_samples(samples):
    by_number = {sample["action"]: sample for sample in samples}
    batch = next(samples.batches(50))
    for name, values in batch.items():
        assert np.array_equal(values, [by_number[number][name] for number in batch["action"]])


def test_weights_are_met_exactly_and_evenly(samples):
    ranks = [samples.batches(4, epochs=2, share=(rank, 2), weights={"small": 3, "large": 1}) for rank in range(2)]
    counts = Counter(np.ravel([drawn(batches) for batches in ranks]).tolist())
    assert {counts[number] for number in range(20, 103)} == {2}
    assert {counts[number] for number in range(20)} == {24, 25}
    assert max(np.ravel(drawn(samples.batches(4, weights={"small": 1, "large": 0}), 50))) == 19


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 52, "share": (0, 2)}, "There are 103 samples, and one batch for each learner takes 104"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 1, "seed": None}, "seed must be"),
        ({"batch_size": 1, "share": (2, 2)}, "0 <= rank < count"),
        ({"batch_size": 1, "weights": {"smal": 1}}, "No source's path ends in 'smal'"),
    ],
)
def test_wrong_calls_fail_at_once(samples, options, message):
    with pytest.raises(UsageError, match=message):
        samples.batches(**options)


def shown(samples):
    return [handmade.number_in(sample[CAMERA]) for sample in samples]


def test_threads_decode_the_right_frames(tmp_path):
    samples = open_episodes(handmade.build(tmp_path)).samples({CAMERA: [0, 1], "action": [0, 1]}, size=(64, 64))
    for batch in samples.batches(5, epochs=3, threads=4):
        assert [list(map(handmade.number_in, own)) for own in batch[CAMERA]] == batch["action"][..., 0].tolist()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_what_the_parent_does(tmp_path, method):
    samples = open_episodes(handmade.build(tmp_path)).samples([CAMERA])
    samples[0]
    with multiprocessing.get_context(method).Pool(2) as pool:
        found = pool.map(shown, [samples] * 2)
    assert found == [[number for episode in range(6) for number in handmade.numbers_of(episode)]] * 2


@pytest.mark.parametrize("group_rows", [2, 6, 10**6])
def test_the_first_samples_read_only_a_little_of_a_large_file(group_rows, tmp_path, monkeypatch):
    rows = [np.full((2, 2), number, "f4") for number in range(200)]
    episodes = [Episode({"observation": {"state": own}, "action": own}, metadata={"task": "go"}) for own in rows]
    with warnings.catch_warnings(action="ignore"):
        write_episodes(episodes, tmp_path, format="lerobot", fps=10, num_shards=1, overwrite=True)
    (tmp_path / "manifest.json").unlink()
    (data,) = tmp_path.glob("data/*/*.parquet")
    pq.write_table(pq.read_table(data), data, row_group_size=group_rows)
    samples, runs, read = open_episodes(tmp_path)[3:].samples(["action"]), [], Loader._put_unread
    monkeypatch.setattr(Loader, "_put_unread", lambda own, *run: runs.append(run[1] - run[0]) or read(own, *run))
    for position in np.random.default_rng(0).permutation(394).tolist():
        assert samples[position]["action"].tolist() == [3 + position // 2] * 2
    assert runs[0] == min(group_rows // 2, 197)
    assert len(runs) <= 8 + 4


def test_a_pickle_outlives_the_samples_that_it_was_made_of(tmp_path):
    samples = open_episodes(handmade.build(tmp_path)).samples([CAMERA])
    expected, content = shown(samples), pickle.dumps(samples)
    del samples
    others = [open_episodes(tmp_path)[3:].samples([CAMERA]) for _ in range(2)]  # Their files get the old numbers.
    assert [shown(other) for other in others] == [expected[18:]] * 2
    assert shown(pickle.loads(content)) == expected


def test_open_files_are_bounded_and_stay_behind_in_a_fork(tmp_path):
    for number in range(40):
        with h5py.File(tmp_path / f"{number}.hdf5", "w") as file:
            frames = np.full((2, 48, 48, 3), number, np.uint8)
            file.create_group("data/demo_0").update({"obs/top": frames, "actions": [number] * 2})

    def held():
        return sum(file.path.endswith(".hdf5") for file in psutil.Process().open_files())

    samples = open_episodes(tmp_path).samples(["observation", "action"], cache_bytes=0)
    assert all((sample["observation/top"] == sample["action"]).all() for sample in samples)
    assert held() == 32
    if not (child := os.fork()):
        os._exit(held())
    assert os.waitpid(child, 0)[1] == 0
    del samples
    assert held() == 0


def test_a_transform_gets_a_generator_for_its_batch(samples):
    def noise(count, **options):
        batches = samples.batches(transform=lambda batch, rng: (len(batch["action"]), rng.random()), **options)
        return [value for size, value in itertools.islice(batches, count) if size == options["batch_size"]]

    whole = noise(40, batch_size=8, threads=1)
    assert len(set(whole)) == 40
    assert noise(9, batch_size=4, threads=3, start=31) == whole[31:]
    assert noise(20, batch_size=8, share=(1, 2)) == whole[1::2]
    assert set(noise(40, batch_size=8, seed=1)).isdisjoint(whole)
    with pytest.raises(UsageError, match="gave None"):
        next(samples.batches(8, transform=lambda batch, rng: None))


@pytest.mark.parametrize("step", [None, {"every": 1}])
def test_weights_go_by_the_paths_that_were_passed(step, tmp_path, monkeypatch):
    for number, name in enumerate(("lab/monday", "lab/tuesday", "home/monday")):
        write_episodes([Episode({"action": np.full(8, number)}, id=name)], tmp_path / name)
    monkeypatch.chdir(tmp_path / "home")
    for lab, home in (("../lab/", "./monday"), (tmp_path / "lab", tmp_path / "home"), ("../lab/*day", ".")):
        episodes = open_episodes([lab, home])
        samples = (episodes.apply(**step) if step else episodes).samples(["action"])
        batches = samples.batches(1024, weights={lab: 1, home: 3})
        assert np.bincount(next(batches)["action"]).tolist() == [128, 128, 768]
