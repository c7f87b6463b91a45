import json
import multiprocessing
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import forging
import numpy as np
import oracle
import psutil
import pytest
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, EXAMPLE, LOGS, every_log, items, named_logs, recorded, shard_file

from beam_envlog import DamageError, DataWarning, Episode, UsageError, open_episodes
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.envlogger import _steps
from beam_envlog._formats.envlogger.riegeli import _file
from beam_envlog._formats.envlogger.riegeli._file import Records
from beam_envlog._read._planning import make_plan
from beam_envlog._system._memory import allocate
from beam_envlog.transforms._flow import Work
from beam_envlog.transforms._source import _ReadFn


@every_log
@pytest.mark.parametrize("alignment", ["rlds", "logged"])
def test_episodes_hold_what_was_logged(log, alignment):
    oracle.assert_episodes(list(open_episodes(log, alignment=alignment)), log, alignment)


def test_dtypes_are_those_logged():
    logged = oracle.expected(recorded("dtypes"))[0][1][0][0][3]
    for name, column in open_episodes(recorded("dtypes"))[1].steps["observation"].items():
        wanted = np.asarray(logged[name]).dtype
        assert column.dtype == (object if wanted.kind in "US" else wanted), name
        assert column.shape == (9, *np.shape(logged[name])), name


def test_an_episode_is_typed_by_its_own_values():
    episodes = open_episodes(recorded("mixed_numbers"))
    assert [episodes[index].steps["reward"].dtype for index in (27, 28)] == [np.int64, np.float64]
    assert "success" not in open_episodes(recorded("late_keys"))[37].steps["custom_data"]
    assert open_episodes(recorded("late_keys"))[38].steps["custom_data"]["success"].tolist() == [
        None,
        None,
        True,
        None,
        None,
    ]


def test_one_step_episodes_get_filler_of_the_logs_type():
    for episode in open_episodes(recorded("single_steps"))[:4]:  # in shards without any action
        np.testing.assert_array_equal(episode.steps["action"]["move"], np.zeros((1, 2), np.float32), strict=True)
        assert episode.steps["action"]["say"].tolist() == [""]


@pytest.mark.parametrize("name", ["killed_after_flush", "killed_before_index"])
def test_a_killed_writer_is_reported(name):
    with pytest.warns(DataWarning, match="killed.*recovered"):
        open_episodes(recorded(name))


def test_a_writer_killed_inside_its_first_chunk_is_reported(copy_of):
    log = copy_of("killed_before_index")
    shard_file(log).write_bytes(shard_file(log).read_bytes()[:500])
    with pytest.raises(DamageError, match="ends after 0 steps"):
        open_episodes(log)
    with pytest.warns(DataWarning, match="ends after 0 steps"):
        assert len(open_episodes(log, skip_damaged=True)) == 0


def test_intact_logs_are_read_without_a_warning():
    with warnings.catch_warnings(action="error"):
        assert len(list(open_episodes([log for log in LOGS if "killed" not in log.name]))) > 200


def test_a_step_scheduler_is_pointed_out():
    log = DATA / "special" / "scheduled"
    with pytest.raises(UsageError, match="alignment='logged'"):
        list(open_episodes(log))
    assert [e.steps["step_type"].tolist() for e in open_episodes(log, alignment="logged")] == [[0, 1, 2, 1, 1], [0, 2]]


def test_early_logs_keep_metadata_in_the_first_step():
    assert [e.metadata for e in open_episodes(DATA / "special" / "early_metadata")] == [{"seed": n} for n in range(5)]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_way_of_splitting_gives_the_same_episodes(data):
    logs = data.draw(st.lists(st.sampled_from(LOGS), min_size=1, max_size=3, unique=True))
    options = ReadOptions(alignment=data.draw(st.sampled_from(["rlds", "logged"])))
    plan = make_plan(logs)
    whole = items(plan.episodes, options)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(whole))] * 2)))
    pieces = []
    for part in plan.episodes.part(start, stop).split(data.draw(st.integers(1, 12))):
        part = pickle.loads(pickle.dumps(part))
        middle = data.draw(st.integers(part.start, part.stop))  # as a runner splits a restriction
        pieces += [
            *items(part.part(part.start, middle), options),
            *items(part.part(middle, part.stop), options, True),
        ]
    assert pieces == whole[start:stop]
    assert [e.total_reward for e in pieces] == [e.total_reward for e in whole[start:stop]]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.floats(0, 0.99), max_size=40), st.sampled_from([None, 2]))
def test_a_runner_can_split_a_read_that_is_under_way(fractions, limit):
    whole, options = make_plan(recorded("many_shards")).episodes.part(3, 22), ReadOptions(max_episode_steps=limit)
    restrictions, found, read = [OffsetRange(3, 22)], [], _ReadFn(options)
    while restrictions:
        tracker = OffsetRestrictionTracker(restrictions.pop())
        for episode in read.process(Work(whole), tracker=tracker):
            found += [episode] if isinstance(episode, Episode) else []
            if fractions and (fraction := fractions.pop()) is not None and (halves := tracker.try_split(fraction)):
                restrictions.append(halves[1])
        tracker.check_done()
    assert sorted(found, key=lambda episode: episode.index) == items(whole, options)


def test_ranges_are_of_equal_bytes_inside_one_shard():
    plan = make_plan(EXAMPLE)
    steps = [sum(e.num_steps for e in items(part, ReadOptions())) for part in plan.episodes.split(4)]
    assert len(steps) == 4
    assert max(steps) - min(steps) <= 2 * 501


@pytest.mark.parametrize("limit", [1, 2, 5])
@pytest.mark.parametrize("name", named_logs("nested", "abandoned", "jagged"))
@pytest.mark.parametrize("alignment", ["rlds", "logged"])
def test_pieces_keep_their_alignment(name, limit, alignment):
    plan = make_plan(recorded(name))
    pieces = items(plan.episodes, ReadOptions(None, alignment, False, limit))
    for index, steps in enumerate(oracle.expected(recorded(name))[0]):
        own = [piece for piece in pieces if piece.index == index]
        rows = [row for piece in own for row in oracle.episode_rows(piece)[0]]
        oracle.assert_rows(rows, oracle.rlds_rows(steps) if alignment == "rlds" else oracle.logged_rows(steps))
        assert [piece.ending for piece in own] == ["unfinished"] * (len(own) - 1) + [oracle.ending(steps)]
        assert sum(piece.total_reward for piece in own) == pytest.approx(oracle.total_reward(steps))
        assert max(piece.num_steps for piece in own) <= limit


def test_other_fields_are_never_materialised(monkeypatch):
    decoded = set()

    class Spy(_steps.StepColumns):
        def finish(self):
            decoded.update(column[0] for column in super().finish())
            return super().finish()

    monkeypatch.setattr("beam_envlog._formats.envlogger._shard.StepColumns", Spy)
    episode = open_episodes(recorded("nested"), fields=["observation/walker/position", "action/say"])[0]
    names = [name for name, _ in oracle.flat(episode.steps)]
    assert names == ["observation/walker/position", "action/say", "is_first", "is_last", "is_terminal"]
    assert {path for path in decoded if len(path) > 2} == {(0, 3, "walker/position")}
    assert episode.total_reward == open_episodes(recorded("nested"))[0].total_reward != 0


@pytest.mark.parametrize(("name", "field"), [("nested", "observation/arm/gripper/1"), ("jagged", "observation/pair/1")])
def test_one_position_of_a_tuple_can_be_read(name, field):
    for part, whole in zip(open_episodes(recorded(name), fields=field), open_episodes(recorded(name))):
        assert [name for name, _ in oracle.flat(part.steps["observation"], path=("observation",))] == [field]
        np.testing.assert_array_equal(dict(oracle.flat(part.steps))[field], dict(oracle.flat(whole.steps))[field])


def test_random_access_decodes_only_its_chunks(monkeypatch):
    episodes, chunks = open_episodes(recorded("transposed_zstd")), []
    monkeypatch.setattr(_file, "Records", lambda *decoded: chunks.append(Records(*decoded)) or chunks[-1])
    assert episodes[4].num_steps == 30
    assert 30 <= sum(records.size for records in chunks) < 120


def test_sequence_protocol():
    episodes = open_episodes(recorded("many_shards"))
    assert episodes[-1] == episodes[np.int64(24)] != episodes[23]
    assert [e.index for e in episodes[20:3:-7]] == [20, 13, 6]
    assert episodes[3].id == f"{sorted(recorded('many_shards').iterdir())[1].name}/1"
    with pytest.raises(IndexError, match="25"):
        episodes[25]


def test_episodes_are_immutable_and_pickle_small():
    episodes = open_episodes(EXAMPLE)
    episode = next(iter(episodes))
    copy = pickle.loads(pickle.dumps(episode))
    assert copy == episode
    assert hash(copy) == hash(episode)
    for pickled in map(pickle.dumps, (episode, episodes)):
        assert len(pickled.replace(bytes(EXAMPLE), b"")) < 2800  # Where the checkout lies does not count.
    for each in (episode, copy):
        with pytest.raises(ValueError, match="read-only"):
            each.steps["reward"][0] = 5
        with pytest.raises(TypeError, match="with_steps"):
            each.steps["reward"] = 5
        with pytest.raises(AttributeError):
            each.index = 5


def test_changing_an_episode():
    episode = open_episodes(EXAMPLE)[0]
    changed = episode.with_steps(reward=episode.steps["reward"] + 1, action=None).replace(metadata={"x": 1})
    assert changed.total_reward == 2 * episode.total_reward  # the final row's filler earns nothing
    assert ("action" in changed.steps, changed.metadata, changed.id) == (False, {"x": 1}, episode.id)
    with pytest.raises(UsageError, match="same number of steps"):
        episode.with_steps(reward=np.zeros(1))
    with pytest.raises(UsageError, match="one value for each step"):
        episode.with_steps(reward=1.0)


@pytest.mark.parametrize(
    ("values", "dtype", "wanted"),
    [
        ([1, 0.5], np.float64, [1, 0.5]),
        ([np.int8(-1), np.uint8(255)], np.int16, [-1, 255]),
        ([[1, 2], [3, 4]], np.int64, [[1, 2], [3, 4]]),
        ([2**53 + 1, 0.5], object, ["9007199254740993", "0.5"]),
        ([np.uint64(2**64 - 1), -1], object, ["18446744073709551615", "-1"]),
        ([{0: 1, "0": 2}, 3], object, ['{"0": 2, "0~2": 1}', "3"]),
        ([1, "a", None], object, ["1", '"a"', None]),
        ([{"k": 1}, b"\xff"], object, ['{"k": 1}', json.dumps({"base64": "/w=="})]),
    ],
)
def test_type_rules(values, dtype, wanted):
    column = Episode({"x": values}).steps["x"]
    assert (column.dtype, column.tolist()) == (dtype, wanted)


def test_threads_and_forks_share_one_sequence():
    episodes = open_episodes([recorded("many_shards"), EXAMPLE])
    wanted = list(episodes)
    order = np.random.default_rng(0).permutation(len(episodes)).tolist() * 3
    open_files = psutil.Process().open_files()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(episodes.__getitem__, order)) == [wanted[index] for index in order]
    assert len(psutil.Process().open_files()) <= len(open_files)
    for method in set(multiprocessing.get_all_start_methods()) - {"forkserver"}:
        with multiprocessing.get_context(method).Pool(2) as pool:
            assert pool.map(episodes.__getitem__, range(len(episodes))) == wanted


def test_reading_imports_neither_beam_nor_torch():
    code = f"import beam_envlog.reader, beam_envlog.operations, sys; beam_envlog.open_episodes({str(EXAMPLE)!r})[0]"
    code += "; print({'apache_beam', 'torch', 'tensorflow', 'pandas'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("size", [16383, 16384, 16385, 16447, 100_003])
def test_large_arrays_are_exact_at_every_alignment(tmp_path, size):
    frames = np.random.default_rng(size).integers(256, size=(65, size), dtype=np.uint8)
    messages = [forging.field(1, forging.datum([size], forging.field(13, frame.tobytes()))) for frame in frames]
    (episode,) = open_episodes(forging.log_of_observations(tmp_path / "log", messages))
    np.testing.assert_array_equal(episode.steps["observation"], frames, strict=True)


def test_large_memory_is_used_again_only_once_no_view_is_left():
    view = allocate(20 << 20)[8:].view(np.int64).reshape(-1, 1)[:4]
    address, view[:] = view.ctypes.data - 8, 7
    allocate(20 << 20)[:64] = 0
    assert view.tolist() == [[7]] * 4
    del view
    assert allocate(20 << 20).ctypes.data == address
