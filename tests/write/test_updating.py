"""Removing, patching and succeeding published episodes gives what a fresh conversion would, in every format."""

import numpy as np
import pytest
from support import manifest
from updating import update

from beam_envlog import DataWarning, Episode, Error, open_episodes, write_episodes
from beam_envlog._analysis._verification import verify

FORMATS = {
    "parquet": {"format": "parquet"},
    "tfrecord": {"format": "tfrecord", "name": "robot"},
    "vla": {"format": "tfrecord", "name": "robot", "preset": "vla"},
    "minari": {"format": "minari"},
    "zarr": {"format": "zarr"},
    "lerobot": {"format": "lerobot", "fps": 10, "video": "lossless"},
    "lerobot 2.1": {"format": "lerobot", "fps": 10, "video": "lossless", "lerobot_version": "2.1"},
    "lerobot images": {"format": "lerobot", "fps": 10, "video": "none"},
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


def demo(number, task=None, length=None, scale=1, id=None, split=None, **labels):
    rng, length = np.random.default_rng(number), length or 3 + number % 3
    observation = {"state": rng.normal(size=(length + 1, 3)).astype("f4")}
    observation["front"] = rng.integers(0, 255, (length + 1, 32, 32, 3), np.uint8)
    actions, metadata = scale * rng.normal(size=(length, 2)).astype("f4"), {"task": task or f"move {number % 2}"}
    episode = Episode.from_rollout(
        observation,
        actions,
        np.full(length, scale, "f4"),
        metadata=metadata | labels,
        index=number,
        id=id or f"a/{number}",
    )
    return episode.replace(split=split or ("val" if number in (4, 5) else "train"))


def assert_same(output, episodes, options):
    fresh = output.with_name("fresh")
    write_episodes(episodes, fresh, overwrite=True, **options)
    found, wanted = ({own.id: own for own in open_episodes(folder)} for folder in (output, fresh))
    assert found.keys() == wanted.keys()
    for name, own in wanted.items():
        np.testing.assert_equal(dict(found[name].steps), dict(own.steps))
        for fact in ("metadata", "split", "key", "total_reward", "ending"):
            assert getattr(found[name], fact) == getattr(own, fact), (name, fact)
    assert [problem for verdict in verify([output]) for problem in verdict.problems] == []


@each_format
def test_episodes_are_removed_and_patched_in_place(options, out):
    options = options | {"num_shards": 2}
    write_episodes(map(demo, range(6)), out, **options)
    patched = [demo(2, "wipe", good=True), demo(5, scale=2)]
    update(out, removed=[0, 1], patched=patched, added=[demo(6)], **options)
    assert [own.id for own in open_episodes(out)] == ["a/2", "a/3", "a/6", "a/4", "a/5"]
    assert_same(out, [patched[0], demo(3), demo(4), patched[1], demo(6)], options)


@each_format
def test_a_label_that_is_taken_back_leaves_no_column(options, out):
    write_episodes([demo(0), demo(1, grade=3), demo(2, note="x"), demo(3, who="b")], out, **options)
    update(out, removed=[2], patched=[demo(1, grade="high")], **options)
    assert_same(out, [demo(0), demo(1, grade="high"), demo(3, who="b")], options)
    assert manifest(out)["structure"]["metadata"] == manifest(out.with_name("fresh"))["structure"]["metadata"]


@each_format
def test_a_successor_has_the_id_and_the_split_and_no_other_episode_does(options, out):
    write_episodes([demo(0), demo(1), demo(4), demo(5)], out, **options)
    update(out, removed=[4], added=[demo(7, id="a/4"), demo(8, id="b/5")], successors={8: 5}, **options)
    assert [(own.id, own.split) for own in open_episodes(out)][2:] == [("a/4~2", "train"), ("a/5", "val")]
    update(out, added=[demo(9, id="a/4"), demo(10, id="c/4")], successors={10: 4}, **options)
    ids = {7: "a/4~2", 8: "a/5", 9: "a/4~3", 10: "a/4"}
    later = [demo(n, id=name, split="val" if n in (8, 10) else None) for n, name in ids.items()]
    assert_same(out, [demo(0), demo(1), *later], options)
    assert "former_episodes" not in manifest(out)


@each_format
def test_a_dataset_is_emptied_and_filled_again(options, out):
    write_episodes([demo(0), demo(4)], out, **options)
    with pytest.warns(DataWarning, match="the dataset is empty"):
        update(out, removed=[0, 4], **options)
    assert manifest(out)["steps"] == 0
    update(out, added=[demo(7, id="a/0"), demo(8)], successors={8: 4}, **options)
    assert_same(out, [demo(7, id="a/0~2"), demo(8, id="a/4", split="val")], options)


def test_a_patch_of_another_length_publishes_nothing(out):
    write_episodes([demo(0), demo(1)], out)
    with pytest.raises(Error, match="is not in the dataset as it was planned"):
        update(out, patched=[demo(1, length=9)])
    assert_same(out, [demo(0), demo(1)], {})
