"""What a job keeps and reads back is plain data, comes back exactly, and leads nowhere outside its folder."""

import dataclasses
import hashlib
import json
import pickle
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import EXAMPLE, lerobot, recorded

from beam_envlog import Episode, Error, UsageError, open_episodes, write_episodes
from beam_envlog._model._json_text import JsonText
from beam_envlog._write import _publishing, _resuming
from beam_envlog._write._packing import HEADING, Packer
from beam_envlog.pipelines._runners import _computing

DTYPES = st.sampled_from(["?", "u1", ">i4", "u8", "f2", "f4", "f8"])
KEYS = st.none() | st.booleans() | st.integers() | st.binary() | st.sampled_from(["a", "b", "", "\ud83d\ude00", "\0"])
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.builds(range, st.integers(0, 9)),
    st.builds(JsonText, st.just("[1]")),
    DTYPES.flatmap(lambda dtype: arrays.arrays(dtype, ())).map(lambda array: array[()]),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)).map(np.transpose),
    st.frozensets(KEYS, max_size=3),
    st.dictionaries(st.tuples(KEYS, KEYS), st.integers(), max_size=3).map(Counter),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=3).map(lambda items: items * 9),
        st.lists(inner, max_size=4).map(lambda items: np.fromiter(items, object, len(items))),
        st.dictionaries(KEYS, inner, max_size=3),
        st.lists(st.fixed_dictionaries({"a": inner, "b": LEAVES, "c": KEYS}), max_size=5),
    ),
    max_leaves=12,
)


def exactly(value):
    if isinstance(value, np.ndarray | np.generic):
        content = list(map(exactly, value.flat)) if value.dtype == object else value.tobytes()
        return type(value), value.dtype, value.shape, content
    if isinstance(value, dict | list | tuple):
        return type(value), list(map(exactly, value.items() if isinstance(value, dict) else value))
    return type(value), np.float64(value).tobytes() if isinstance(value, float) else value


@settings(max_examples=300, derandomize=True, deadline=None)
@given(VALUES, st.sampled_from([1, 1 << 16]))
def test_any_value_comes_back_exactly(value, large_bytes):
    assert exactly(Packer().unpack(*Packer().pack(value, large_bytes))) == exactly(value)


@pytest.mark.parametrize("dtype", ["f4", ">i2"])
def test_many_vectors_of_several_lengths_come_back_exactly(dtype):
    value = [np.arange(length, dtype=dtype) for length in range(40)]
    assert exactly(Packer().unpack(Packer().to_bytes(value))) == exactly(value)


@dataclasses.dataclass(frozen=True)
class Inner:
    counts: Counter


@dataclasses.dataclass
class Outer:
    by_name: dict[tuple[str, int], list[Inner | None]]


def test_records_are_known_by_the_fields_that_are_declared():
    value = Outer({("a", 1): [Inner(Counter({True: 2})), None]})
    content = Packer(Outer).to_bytes(value)
    assert Packer(Outer).unpack(content) == value
    with pytest.raises(ValueError, match="Outer"):
        Packer(Inner).unpack(content)


@pytest.mark.parametrize(
    "node",
    [["records", "os system", []], ["__init__", 0, 0], ["collections", "eval", [], []], ["arrays", [[[1], "O", 0, 0]]]],
)
def test_no_other_name_or_type_is_taken(node):
    with pytest.raises(ValueError):
        Packer().unpack(bytes(16) + json.dumps(node).encode() + (16).to_bytes(8, "little"))


def test_a_shuffle_keeps_metadata_of_a_users_own_types(tmp_path):
    metadata = OrderedDict(name=np.str_("a"), pair=(1, b"x"), words=np.array(["b", "c"]), gain=np.float32(0.1))
    episodes = [Episode({"action": [n]}, id=f"a/{n}", metadata=metadata) for n in range(3)]
    write_episodes(episodes, tmp_path / "plain"), write_episodes(episodes, tmp_path / "spilled", num_shards=2)
    assert list(open_episodes(tmp_path / "spilled")) == list(open_episodes(tmp_path / "plain"))


def stop(source, output, monkeypatch, **options):
    """Leaves all the work of a job but its publishing, and returns the marker of a range."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(_publishing, "publish", lambda *_: 1 / 0)
        write_episodes(open_episodes(source), output, **options)
    return next(output.glob(".beam_envlog/*/ranges/*"))


def forge(marker, content):
    marker.write_bytes(hashlib.sha256(content).digest() + content)


@pytest.mark.parametrize("to", ["parquet", "lerobot"])
def test_resuming_unpickles_nothing(to, out, tmp_path, monkeypatch):
    source, options = lerobot("v30_video"), {"format": to, "shuffle": True}
    write_episodes(open_episodes(source), tmp_path / "whole", **options)
    stop(source, out, monkeypatch, **options)
    for name in ("loads", "load", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    write_episodes(open_episodes(source), out, resume=True, **options)
    assert list(open_episodes(out)) == list(open_episodes(tmp_path / "whole"))


def test_a_pickle_in_the_place_of_kept_work_does_not_run(out, tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    forge(stop(EXAMPLE, out, monkeypatch), pickle.dumps(Touch()))
    with pytest.raises(UsageError, match="is not in the form of kept work"):
        write_episodes(open_episodes(EXAMPLE), out, resume=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["../mine", "absolute", "notes.txt", "link", "split"])
def test_kept_work_leads_to_no_other_file(way, out, tmp_path, monkeypatch):
    marker = stop(EXAMPLE, out, monkeypatch, num_shards=2)
    staged = _resuming._packer().unpack(marker.read_bytes().removeprefix(HEADING)[32:])
    receipt, file = staged.receipts[0], staged.receipts[0].files["spill"]
    mine = out / way if way == "notes.txt" else tmp_path / "mine"
    mine.write_bytes((out / file.location).read_bytes())
    if way == "link":
        (out / file.location).unlink(), (out / file.location).symlink_to(mine)
    elif way == "split":
        receipt = receipt._replace(split="../..")
    else:
        receipt = receipt._replace(files={"spill": file._replace(location=str(mine) if way == "absolute" else way)})
    forge(marker, _resuming._packer().to_bytes(staged._replace(receipts=[receipt])))
    with pytest.raises(UsageError, match="the work that is kept here cannot be used"):
        write_episodes(open_episodes(EXAMPLE), out, resume=True, overwrite=True, num_shards=2)
    assert mine.exists()


@pytest.mark.parametrize("link", [".beam_envlog", "data"])
def test_nothing_behind_a_link_is_cleared_away(link, out, tmp_path):
    (precious := tmp_path / "mine" / "job" / "precious").parent.mkdir(parents=True)
    precious.touch(), out.mkdir(), (out / link).symlink_to(tmp_path / "mine")
    if link == "data":
        (out / ".beam_envlog/job").mkdir(parents=True)
        intent = {"manifest": {"job": "job", "files": []}, "moves": {}, "deletes": ["data/job/precious"]}
        (out / ".beam_envlog/job/intent.json").write_text(json.dumps(intent | {"appends": False}))
    with pytest.raises(UsageError, match="a link leads out of the folder"):
        write_episodes(open_episodes(recorded("plain")), out, resume=True)
    assert precious.exists()


def test_a_result_in_a_shared_folder_is_taken_only_from_the_jobs_own_workers(tmp_path):
    _computing._save([1], location := str(tmp_path / "result"), b"key")
    assert _computing._verified(Path(location).read_bytes(), b"key", location) == [1]
    with pytest.raises(Error, match="not what the workers wrote"):
        _computing._verified(Path(location).read_bytes(), b"another", location)
