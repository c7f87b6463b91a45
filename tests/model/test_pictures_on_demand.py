import copy
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tree
from formats.robots import frames
from support import PUBLIC, lerobot, needs_public

from beam_envlog import Episode, UsageError, open_episodes, operations
from beam_envlog._model._episode import block_of
from beam_envlog._model._images import EncodedImage
from beam_envlog._system import _machine
from beam_envlog._video._clips import Clip

PIXELS = frames(0, 5, (16, 16, 3))


@pytest.fixture
def episode():
    steps = {"observation": {"a": PIXELS, "pair": (PIXELS + 1, np.arange(5))}, "b": PIXELS + 2, "action": np.arange(5)}
    return operations.encode_images(Episode(steps))


@pytest.fixture
def decoded(monkeypatch):
    calls, pixels = [], EncodedImage.pixels
    monkeypatch.setattr(EncodedImage, "pixels", lambda self: calls.append(self) or pixels(self))
    return calls


@pytest.fixture
def fed(monkeypatch):
    """The number of the frame in each packet that a decoder is given."""
    numbers, packets = [], Clip.packets
    monkeypatch.setattr(Clip, "packets", lambda *given: (numbers.append(p.pts) or p for p in packets(*given)))
    return numbers


def test_a_column_is_decoded_once_and_only_when_it_is_taken_out(episode, decoded):
    assert (list(episode.steps), "b" in episode.steps) == (["observation", "b", "action"], True)
    assert (episode.steps["observation"]["pair"][1][4], "not yet decoded" in repr(episode.steps), decoded) == (
        4,
        True,
        [],
    )
    assert episode.steps["b"] is episode.steps["b"]
    assert len(decoded) == 5
    np.testing.assert_array_equal(episode.slice(3, 4).steps["observation"]["a"], PIXELS[3:4])
    assert len(decoded) == 6


@pytest.mark.parametrize(
    "taken",
    [
        dict,
        copy.copy,
        copy.deepcopy,
        lambda steps: {**steps},
        lambda steps: steps.copy(),
        lambda steps: steps | {},
        lambda steps: {} | steps,
        lambda steps: dict(steps.items()),
        lambda steps: dict(zip(steps, steps.values())),
        lambda steps: {key: steps.get(key) for key in steps},
        lambda steps: pickle.loads(pickle.dumps(steps)),
        lambda steps: tree.map_structure(lambda column: column[:] + 0 * column, steps),
        lambda steps: tree.map_structure(np.asarray, steps),
    ],
)
def test_every_way_into_a_dict_gives_plain_arrays(taken, episode):
    steps = taken(episode.steps)
    first, _ = steps["observation"]["pair"]
    for found, expected in ((steps["b"], PIXELS + 2), (steps["observation"]["a"], PIXELS), (first, PIXELS + 1)):
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, expected)


def test_steps_that_are_given_back_stay_encoded(episode, decoded):
    changed = episode.replace(steps={**episode.steps, "action": episode.steps["action"] + 1})
    assert len(decoded) == 5  # Unpacking has taken out the one camera at the top.
    moved = episode.with_steps(c=episode.steps["b"], observation=episode.steps["observation"])
    columns = block_of(changed).columns, block_of(moved).columns
    for column in (
        columns[0]["b"],
        columns[0]["observation"]["pair"][0],
        columns[1]["c"],
        columns[1]["observation"]["a"],
    ):
        assert isinstance(column[0], EncodedImage)
    assert len(decoded) == 5


def test_pixels_that_cannot_fit_are_refused_with_the_remedy(monkeypatch):
    huge = EncodedImage(b"", (1080, 1920, 3), "uint8")
    episode = Episode({"camera": [huge] * 5400, "action": np.arange(5400)})
    monkeypatch.setattr(_machine, "usable_memory", lambda: 16 << 30)
    assert episode.steps["action"][-1] == 5399
    with pytest.raises(UsageError, match=r"camera takes 31.3 GiB .* up to 690 of its 5,400 rows .* episode.slice"):
        episode.steps["camera"]


@needs_public
def test_real_footage_is_decoded_only_from_the_key_frame_on(fed):
    episode = open_episodes(PUBLIC / "g1_footage")[1]
    assert (episode.steps["action"].shape, fed) == ((episode.num_steps, 26), [])
    (camera,) = episode.steps["observation"]["images"]
    one = episode.slice(201, 202).steps["observation"]["images"][camera]
    assert fed == [200, 201]
    np.testing.assert_array_equal(one, episode.slice(190, 210).steps["observation"]["images"][camera][11:12])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_fork_reads_video_after_its_parent_has():
    code = f"""
import multiprocessing, beam_envlog
episodes = beam_envlog.open_episodes({str(lerobot("v30_video"))!r})
def read():
    return [int(camera.sum()) for episode in episodes for camera in episode.steps["observation"]["images"].values()]
in_parent = read()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(read).get(timeout=20) == in_parent
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
