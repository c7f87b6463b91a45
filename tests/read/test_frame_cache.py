"""Frames are decoded once, and samples are what they would be without that."""

import errno
import multiprocessing
import os
import pickle
import signal
import tempfile

import numpy as np
import pytest
from formats import handmade
from read.test_samples import CAMERA, LOCATED, assert_same, columns_of, written
from support import lerobot

from beam_envlog import DamageError, DataWarning, UsageError, open_episodes
from beam_envlog._model._images import EncodedImage
from beam_envlog._system import _machine, _spare_file
from beam_envlog._system._scratch import ScratchFile
from beam_envlog._system._spare_file import SpareFile
from beam_envlog._video import _frames, _index

GIB = 1 << 30
SIZE = (32, 48)
RECORD = 8 + 32 * 48 * 3
NUMBERS = [number for episode in range(6) for number in handmade.numbers_of(episode)]
BUDGETS = pytest.mark.parametrize("budget", [None, 0, 12 * RECORD], ids=["on", "off", "small"])
GROUPS = {"g": "6", "bf": "3", "b_strategy": "0", "sc_threshold": "0"}
SOURCES = LOCATED | {"av1": lambda _: lerobot("v30_video"), "zarr": written("zarr"), "png": written("parquet", "png")}
on_linux = pytest.mark.skipif(not os.path.isdir("/proc"), reason="it needs /proc")


@pytest.fixture(autouse=True)
def room(monkeypatch):
    """These numbers stand in for the machine's. The files are real."""
    state = {"disk": 100 * GIB, "memory": 40 * GIB, "is_in_memory": False}
    monkeypatch.setattr(ScratchFile, "free_bytes", property(lambda _: state["disk"]))
    monkeypatch.setattr(ScratchFile, "is_in_memory", property(lambda _: state["is_in_memory"]))
    monkeypatch.setattr(_spare_file, "_machine", type("Machine", (), {"memory_left": lambda: state["memory"]}))
    monkeypatch.setattr(_spare_file, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return state


@pytest.fixture
def decoded(monkeypatch):
    """It gets an entry for each frame that is taken from a decoder."""
    calls, frame = [], _frames._Cursor.frame
    monkeypatch.setattr(_frames._Cursor, "frame", lambda own, number: calls.append(number) or frame(own, number))
    return calls


def opened(folder, budget=None, offsets=0):
    if not (folder / "meta").exists():
        handmade.build(folder, video=GROUPS)
    return open_episodes(folder).samples({CAMERA: offsets}, size=SIZE, scratch_bytes=budget)


def epoch(samples, seed=0):
    """All frames in their order, which are asked for in a random one."""
    order = np.random.default_rng(seed).permutation(len(samples)).tolist()
    frames = {position: samples[position][CAMERA] for position in order}
    return np.stack([frames[position] for position in sorted(frames)])


def file_of(samples):
    return samples._frames._file._file


@pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
@pytest.mark.parametrize("size", [None, (20, 30), (15, 9)], ids=["stored", "even", "odd"])
@pytest.mark.parametrize("name", SOURCES)
def test_samples_are_the_same_with_any_budget(name, size, tmp_path):
    episodes = open_episodes(SOURCES[name](tmp_path / "a.hdf5"))
    cameras = [own for own, values in columns_of(episodes[0]).items() if values.ndim == 4 and "next" not in own]
    for offsets in (0, [-3, 0, 0, 1]):
        request = dict.fromkeys(cameras, offsets)
        expected = list(episodes.samples(request, size=size, cache_bytes=0, scratch_bytes=0))
        for budget in (None, 5 * sum(expected[0][own].nbytes for own in cameras) // np.size(offsets)):
            samples = episodes.samples(request, size=size, cache_bytes=0, scratch_bytes=budget)
            for position in np.random.default_rng(0).permutation(3 * len(samples)) % len(samples):
                assert_same(sample := samples[position], expected[position])
                for own in cameras:
                    assert sample[own].dtype == expected[position][own].dtype
                    sample[own][...] = 1
            assert budget is None or file_of(samples).size <= budget


@pytest.mark.parametrize("offsets", [0, [-2, 0]])
def test_each_frame_is_decoded_once(offsets, tmp_path, decoded, monkeypatch):
    samples = opened(tmp_path, offsets=offsets)
    decoded.clear()
    first = epoch(samples)
    assert len(decoded) == len(NUMBERS)
    monkeypatch.delattr(_index.Stretch, "excerpts")
    assert np.array_equal(epoch(samples, 1), first)


def test_a_frame_brings_its_group(tmp_path, decoded):
    samples = open_episodes(handmade.build(tmp_path, video=GROUPS)).samples([CAMERA])
    decoded.clear()
    assert handmade.number_in(samples[8][CAMERA]) == NUMBERS[8]
    assert [handmade.number_in(samples[position][CAMERA]) for position in range(6, 12)] == NUMBERS[6:12]
    assert len(decoded) == 6


@pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
@pytest.mark.parametrize("size", [None, SIZE])
@pytest.mark.parametrize("name", ["rlds-jpeg", "lerobot-jpeg", "minari-jpeg", "png"])
def test_files_are_kept_too_and_jpegs_of_the_right_size_once_they_return(name, size, tmp_path, monkeypatch):
    episodes = open_episodes(SOURCES[name](tmp_path / "a.hdf5"))
    (camera,) = (own for own in columns_of(episodes[0]) if own.endswith("top"))
    samples, calls, pixels = episodes.samples([camera], size=size), [], EncodedImage.pixels
    expected = list(episodes.samples([camera], size=size, scratch_bytes=0))
    monkeypatch.setattr(EncodedImage, "pixels", lambda own: calls.append(own) or pixels(own))
    for count in (len(samples), len(samples) * (name != "png" and not size), 0):
        calls.clear()
        for found, own in zip(samples, expected, strict=True):
            assert_same(found, own)
        assert len(calls) == count


def test_frames_beyond_the_budget_bring_no_neighbours(tmp_path, decoded):
    samples = opened(tmp_path, 12 * RECORD + 1)
    for expected in (35, 23, 23):
        decoded.clear()
        epoch(samples)
        assert len(decoded) == expected


@BUDGETS
def test_threads_give_the_same_batches(budget, tmp_path):
    def batches(budget, threads):
        return opened(tmp_path, budget, [0, 1]).batches(5, epochs=3, threads=threads)

    for found, expected in zip(batches(budget, 4), batches(0, 1), strict=True):
        assert_same(found, expected)


def _work(every, seed, results):
    ScratchFile.free_bytes = 100 * GIB  # A spawned worker has no fixtures.
    results.put([epoch(samples, seed) for samples in every])


@on_linux
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_their_frames(method, tmp_path, decoded):
    context, expected = multiprocessing.get_context(method), epoch(opened(tmp_path, 0))
    every, results = [opened(tmp_path, budget) for budget in (None, 0, 12 * RECORD + 1)], context.Queue()
    workers = [context.Process(target=_work, args=(every, seed, results)) for seed in range(2)]
    for worker in workers:
        worker.start()
    assert all(np.array_equal(frames, expected) for _ in workers for frames in results.get(timeout=100))
    for worker in workers:
        worker.join()
    for samples, left in zip(every, (0, 35, 23)):
        decoded.clear()
        assert np.array_equal(epoch(samples), expected)
        assert len(decoded) == left


def test_a_pickle_without_its_file_starts_a_new_one(tmp_path, decoded):
    expected = epoch(samples := opened(tmp_path))
    content = pickle.dumps(samples)
    del samples
    samples = pickle.loads(content)
    decoded.clear()
    assert all(np.array_equal(epoch(samples, seed), expected) for seed in range(2))
    assert len(decoded) <= 35


@pytest.mark.parametrize("fatal", range(1, 5))
def test_a_killed_worker_leaves_no_half_frame_and_no_file(fatal, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    expected, samples = epoch(opened(tmp_path / "a", 0)), opened(tmp_path / "a")
    if not (child := os.fork()):
        try:
            samples[0]
            whole, calls = ScratchFile.write, []

            def write(file, start, content):
                calls.append(content := bytes(content))
                whole(file, start, content[: len(content) // 2] if len(calls) == fatal else content)
                if len(calls) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)

            ScratchFile.write = write
            samples[8]
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert np.array_equal(epoch(samples), expected)
    assert not list(scratch.iterdir())


def test_what_the_disk_has_lost_is_decoded_again(tmp_path):
    expected = epoch(samples := opened(tmp_path))
    file_of(samples).write(3 * RECORD + 100, bytes(3 * RECORD))
    assert np.array_equal(epoch(samples), expected)


def test_a_damaged_neighbour_fails_no_sound_frame(tmp_path):
    video = min(handmade.build(tmp_path, video={"g": "6", "bf": "0", "sc_threshold": "0"}).rglob("*.mp4"))
    with open(video, "r+b") as file:
        start, size, *_ = _index.read_index(file).packets.item(9)
        file.seek(start)
        file.write(b"\xff" * size)

    def outcome(samples, position):
        try:
            return samples[position][CAMERA].tobytes()
        except DamageError as error:
            return str(error)

    plain, kept = opened(tmp_path, 0), opened(tmp_path)
    order = [7, 11, 9, 6, 8, 10, 12, 7, 9]
    expected = [outcome(plain, position) for position in order]
    assert [type(own) for own in expected[:5]] == [bytes, str, str, bytes, bytes]
    assert [outcome(kept, position) for position in order] == expected


@pytest.mark.parametrize(
    ("machine", "ranks", "stated", "capacity"),
    [
        ({}, "", None, 20),
        ({"disk": 10 * GIB}, "", None, 5),
        ({}, "4", None, 5),
        ({"is_in_memory": True}, "", None, 10),
        ({"is_in_memory": True}, "", 500 * GIB, 39),
        ({}, "4", 70 * GIB, 70),
        ({}, "", 500 * GIB, 99),
        ({"disk": GIB // 2}, "", None, 0),
    ],
)
def test_the_budget(machine, ranks, stated, capacity, room, monkeypatch):
    room.update(machine)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert SpareFile(stated, RECORD).capacity == max(0, capacity * GIB - 1)


@pytest.mark.parametrize("scarce", ["disk", "memory"])
def test_room_that_others_take_is_left_to_them(scarce, tmp_path, room, decoded):
    room["is_in_memory"] = scarce == "memory"
    expected, samples, plenty = epoch(opened(tmp_path, 0)), opened(tmp_path), room[scarce]
    samples[8]
    size, room[scarce] = file_of(samples).size, plenty // 2
    decoded.clear()
    assert np.array_equal(epoch(samples), expected)
    assert (file_of(samples).size, len(decoded)) == (size, 35 - 6)
    room[scarce] = GIB
    with pytest.warns(DataWarning, match="nearly full.*`scratch_bytes=`"):
        assert np.array_equal(epoch(samples), expected)
    assert file_of(samples).size == 1
    room[scarce] = plenty
    assert np.array_equal(epoch(samples), expected)
    assert file_of(samples).size == 1 + 35 * RECORD - 8


def test_a_write_that_fails_ends_the_keeping(tmp_path, monkeypatch):
    """The error stands in for a quota."""
    expected, samples = epoch(opened(tmp_path, 0)), opened(tmp_path)
    file = file_of(samples)

    def write(start, content):
        if start > 20 * RECORD:
            raise OSError(errno.EDQUOT, "")
        ScratchFile.write(file, start, content)

    monkeypatch.setattr(file, "write", write)
    with pytest.warns(DataWarning, match="quota") as caught:
        assert all(np.array_equal(epoch(samples, seed), expected) for seed in range(2))
    assert (len(caught), file.size) == (1, 1)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="it needs a tmpfs")
def test_a_tmpfs_is_known_for_memory(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert ScratchFile().is_in_memory


@pytest.mark.parametrize(
    ("line", "folder", "limit", "use", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_the_memory_that_a_control_group_has_left(line, folder, limit, use, prefix, tmp_path, monkeypatch):
    """A folder stands in for the system's."""
    (tmp_path / folder / "step").mkdir(parents=True)
    counts = f"shmem 300\n{prefix}active_file 20\n{prefix}inactive_file 30\n"
    for name, text in {limit: "1000", use: "700", "memory.stat": counts, f"step/{limit}": "max"}.items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(_machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(_machine, "_OWN_GROUPS", tmp_path / "own")
    assert _machine.memory_left() == 350


@pytest.mark.parametrize("budget", [-1, float("inf"), float("nan")])
def test_a_wrong_budget(budget, tmp_path):
    with pytest.raises(UsageError, match="scratch_bytes must be"):
        opened(tmp_path, budget)
