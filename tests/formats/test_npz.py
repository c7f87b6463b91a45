import random
import zipfile

import numpy as np
import pytest
import raw
from support import IS_THOROUGH, cli, expects, flip

from beam_envlog import DamageError, Error, UsageError, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify
from beam_envlog._formats.npz import _archive, _chunks, _dreamer

SKIPPED = "is damaged, and is left out"
ROWS = np.arange(4000)
SEEN = np.random.default_rng(0).normal(size=(len(ROWS), 8))


def flat_file(folder):
    np.savez(path := folder / "walk-v0.npz", observations=SEEN, actions=SEEN[:, :2], terminals=ROWS % 100 == 99)
    return path


def one_chunk(folder):
    flags = {"is_first": ROWS % 100 == 0, "is_last": ROWS % 100 == 99}
    np.savez(path := folder / "t-a-b-4000.npz", observations=SEEN, action=0 * SEEN, reward=0 * ROWS, **flags)
    return path


def episode_file(folder, name="episode_0_4.npz", **arrays):
    usual = {"action": np.arange(5.0), "reward": np.arange(5.0), "discount": np.ones(5)}
    np.savez(folder / name, **{key: own for key, own in (usual | arrays).items() if own is not None})
    return folder / name


@expects(SKIPPED)
@pytest.mark.parametrize("held", [0, 1 << 20])
@pytest.mark.parametrize("make", [flat_file, one_chunk])
def test_no_row_is_given_before_its_checksum_has_passed(make, held, tmp_path, monkeypatch):
    monkeypatch.setattr(_archive, "_HELD_BYTES", held)
    path = make(tmp_path)
    assert np.array_equal(open_episodes(path)[1].steps["observation"]["observations"], SEEN[100:200])
    flip(path, 1000)
    for read in (
        lambda: open_episodes(path)[0].steps,
        lambda: [episode.steps for episode in open_episodes(path)[:2]],
        lambda: open_episodes(path).samples({"observation": 0})[0],
    ):
        with pytest.raises(DamageError, match=r"Bad CRC-32 for file 'observations\.npy'"):
            read()
    assert not list(open_episodes(path, skip_damaged=True))
    assert len(list(open_episodes(path, fields=["action"], skip_damaged=True))) == 40


@expects(SKIPPED)
@pytest.mark.parametrize("held", [0, 1 << 20])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_array_is_not_unpacked_for_each_episode(is_damaged, held, tmp_path, monkeypatch):
    path, sizes, read = one_chunk(tmp_path), [], zipfile.ZipExtFile.read
    if is_damaged:
        flip(path, 1000)
    monkeypatch.setattr(_archive, "_HELD_BYTES", held)
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda *args: sizes.append(len(got := read(*args))) or got)
    assert len(list(open_episodes(path, skip_damaged=True))) == (0 if is_damaged else 40)
    assert sum(sizes) < 3 * path.stat().st_size


@pytest.mark.thorough
def test_a_flipped_bit_never_changes_or_hides_a_value(tmp_path):
    path = raw.ogbench(tmp_path / "walk-v0.npz")
    wanted, intact, rng = [episode.replace() for episode in open_episodes(path)], path.read_bytes(), random.Random(0)
    assert all(episode.steps for episode in wanted)
    for position in range(len(intact)) if IS_THOROUGH else rng.sample(range(len(intact)), len(intact) // 8):
        path.write_bytes(intact)
        flip(path, position, rng.randrange(8))
        try:
            assert list(open_episodes(path)) == wanted
        except Error as error:
            assert str(path) in str(error)


def test_names_that_collide_both_survive(tmp_path):
    stored = {"log": np.full(5, 1), "log/x": np.full(5, 2), "log//x": np.full(5, 3), "source_log": np.full(5, 4)}
    seen = open_episodes(episode_file(tmp_path, **stored))[0].steps["observation"]
    assert [seen["source_source_log"][0], seen["log"]["source_x"][0], seen["log"]["x"][0], seen["source_log"][0]] == [
        1,
        2,
        3,
        4,
    ]
    np.savez(
        path := tmp_path / "walk-v0.npz",
        observations=SEEN,
        actions=SEEN,
        terminals=0 * ROWS,
        **{"a": ROWS, "a/b": -ROWS},
    )
    seen = open_episodes(path)[0].steps["observation"]
    assert np.array_equal(seen["source_a"], ROWS) and np.array_equal(seen["a"]["b"], -ROWS)


def test_values_that_our_rows_have_no_place_for_are_kept_beside_them(tmp_path, out):
    lives, reward = np.array([0, 0, 1, 0, 1], bool), np.arange(5.0) + 7
    episode_file(tmp_path, is_terminal=lives, is_first=np.arange(5) == 0, reward=reward)
    episode_file(tmp_path, "episode_1_4.npz", is_last=np.zeros(5, bool))
    first, second = episodes = list(open_episodes(tmp_path))
    assert (first.ending, second.ending) == ("terminated", "unfinished")
    assert np.array_equal(first.steps["source_is_terminal"], lives)
    assert np.array_equal(first.steps["source_reward"], reward)
    assert first.steps["reward"].tolist() == [8, 9, 10, 11, 0]
    assert [sum(name.startswith("source_") for name in own.steps) for own in episodes] == [2, 0]
    write_episodes(episodes, out)
    assert list(open_episodes(out)) == episodes


def test_an_action_in_the_first_row_leaves_the_alignment_open(tmp_path):
    with pytest.raises(DamageError, match=r"its first row has an action.*`reader=`"):
        open_episodes(episode_file(tmp_path, action=np.arange(5.0)[::-1]))[0]


@pytest.mark.parametrize("make", [flat_file, one_chunk, episode_file])
def test_an_array_that_cannot_be_read_must_be_left_out_by_the_user(make, tmp_path):
    path = make(tmp_path)
    np.savez(path, **dict(np.load(path)), info=np.array([{}] * 5))
    with pytest.raises(UsageError, match=r"pickled objects.*: observation/info\. .*`fields=`"):
        list(open_episodes(path, skip_damaged=True))
    assert "action" in open_episodes(path, fields=["action"])[0].steps
    assert [verdict.problems for verdict in verify(path)] == [[]]


@expects(SKIPPED)
def test_an_episode_without_its_first_chunk_is_damage(tmp_path):
    next(raw.dreamer_chunks(tmp_path).glob("*-id98-id97-*")).unlink()
    with pytest.raises(DamageError, match=r"earlier chunk is missing.*skip_damaged"):
        open_episodes(tmp_path)
    found = sorted((episode.num_steps, episode.ending) for episode in open_episodes(tmp_path, skip_damaged=True))
    assert found == [(4, "unfinished"), (6, "truncated"), (7, "truncated")]


@expects(SKIPPED)
def test_no_recording_is_passed_over(tmp_path):
    good, lost = raw.dreamer(tmp_path / "good"), raw.dreamer(tmp_path / "lost", [0])
    (lost / "notes.txt").touch()
    next(lost.glob("*.npz")).write_bytes(b"PK")
    episode_file(good, reward=None)
    for source, cause in ((lost, "the archive is damaged"), (good, "it lacks one of action, reward")):
        with pytest.raises(DamageError, match=cause):
            open_episodes(source)
    assert len(list(open_episodes(tmp_path, skip_damaged=True))) == 4


def test_limits_hold_for_the_total(tmp_path, monkeypatch):
    path = episode_file(tmp_path, a=np.ones(100), b=np.ones(100), c=np.ones((5, 20)), d=np.ones((5, 20)))
    monkeypatch.setattr(_archive, "episode_memory_limit", lambda: 1500)
    with pytest.raises(Error, match="too much for this machine's memory"):
        open_episodes(path)[0]
    assert open_episodes(path, fields=["observation/c"])[0].metadata.keys() == {"a", "b"}
    monkeypatch.setattr(_dreamer, "_MOST_METADATA_BYTES", 1500)
    with pytest.raises(DamageError, match="past the limit"):
        open_episodes(path)
    monkeypatch.setattr(_chunks, "MOST_EPISODES", 3)
    with pytest.raises(DamageError, match="its chunks are past the limit of 3 episodes"):
        open_episodes(raw.dreamer_chunks(tmp_path / "replay"))


def test_a_file_without_rows_does_not_pass_verify(tmp_path):
    np.savez(tmp_path / "walk-v0.npz", observations=SEEN[:0], actions=SEEN[:0], terminals=ROWS[:0])
    assert "it holds no episodes" in cli("verify", tmp_path, status=1).stdout
