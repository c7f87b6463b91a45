"""Each conversion against a naive version that goes step by step."""

import io

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import AS_JSON, EXAMPLE, convert, expects, named_logs, recorded, table

from beam_envlog import Episode, UsageError, open_episodes, transforms
from beam_envlog import operations as ops

examples = settings(max_examples=150, deadline=None, derandomize=True)
gammas = st.sampled_from([0, 0.5, 0.99, 1])


@st.composite
def episodes(draw):
    length = draw(st.integers(1, 12))
    ending = draw(st.sampled_from(["terminated", "truncated", "unfinished"]))
    rng, rows = np.random.default_rng(draw(st.integers(0, 1000))), np.arange(length)
    acts = rows < length - 1
    discount = rng.choice([1, 1, 0.5, 0], length) * acts
    discount[-2:-1] *= ending != "terminated"
    steps = {
        "observation": {"x": rng.normal(size=(length, 2)), "n": rng.integers(9, size=length), "t": (rows * 1.0,)},
        "action": np.where(acts, rng.integers(1, 5, length), 0),
        "reward": np.where(acts, rng.normal(size=length), 0),
        "discount": discount,
        "is_first": rows == 0,
        "is_last": ~acts,
        "is_terminal": ~acts & (ending == "terminated"),
    }
    return Episode(steps, ending=ending)


def rows_of(episode):
    return [dict(row) for row in oracle.episode_rows(episode)[0]] if episode else []


def assert_close(found, wanted):
    assert [sorted(row) for row in found] == [sorted(row) for row in wanted]
    for got, row in zip(found, wanted):
        for name in row:
            np.testing.assert_allclose(got[name], np.array(row[name], float), atol=1e-12, err_msg=name)


def observed(row, prefix=""):
    return {prefix + name: value for name, value in row.items() if name.startswith("observation")}


@examples
@given(episodes(), st.integers(1, 14), gammas)
def test_transitions(episode, n, gamma):
    rows, wanted = rows_of(episode), []
    for start in range(len(rows) - 1):
        reward, discount, at = 0, 1, start
        while at - start < n and not rows[at]["is_last"]:
            reward += discount * rows[at]["reward"]
            discount *= gamma * rows[at]["discount"]
            at += 1
        ends = {"terminated": rows[at]["is_terminal"], "truncated": rows[at]["is_last"] and not rows[at]["is_terminal"]}
        moves = {"action": rows[start]["action"], "reward": reward, "discount": discount}
        wanted.append(observed(rows[start]) | observed(rows[at], "next_") | moves | ends)
    result = ops.to_transitions(episode, n, gamma)
    assert_close(rows_of(result), wanted)
    assert result is None or result.total_reward == episode.total_reward


@examples
@given(episodes(), gammas)
def test_returns_to_go(episode, gamma):
    spoilt = episode.with_steps(reward=episode.steps["reward"] + 7 * episode.steps["is_last"])  # filler is no data
    wanted = [0.0]
    for row in rows_of(episode)[-2::-1]:
        wanted.insert(0, row["reward"] + gamma * row["discount"] * wanted[0])
    np.testing.assert_allclose(ops.add_returns_to_go(spoilt, gamma).steps["return_to_go"], wanted, atol=1e-12)


@examples
@given(episodes(), st.integers(1, 14), st.integers(1, 5), st.booleans())
def test_windows(episode, length, stride, pad):
    rows, wanted = [row | {"mask": True} for row in rows_of(episode)], []
    blank = {name: np.zeros_like(value) for name, value in rows[0].items()}
    for start in range(0, len(rows), stride):
        window = rows[start : start + length]
        if pad or len(window) == length:
            wanted.append({name: [row[name] for row in window + [blank] * (length - len(window))] for name in blank})
    assert_close(rows_of(ops.to_windows(episode, length, stride, pad)), wanted)


@examples
@given(episodes(), st.integers(1, 5), st.sampled_from([0, -1]))
def test_frame_stacking(episode, count, axis):
    rows = rows_of(episode)
    wanted = [
        row
        | {
            name: np.stack([rows[max(0, t - back)][name] for back in range(count)[::-1]], axis)
            for name in observed(row)
        }
        for t, row in enumerate(rows)
    ]
    assert_close(rows_of(ops.stack_frames(episode, count, axis=axis)), wanted)


@examples
@given(episodes(), st.booleans())
def test_cutting(episode, first_only):
    rows, wanted = rows_of(episode), [[]]
    for t, row in enumerate(rows):
        wanted[-1].append(row | {"is_first": not wanted[-1]})
        if row["reward"] > 0 and t + 2 < len(rows):
            filler = dict.fromkeys(["action", "reward", "discount", "is_first", "is_terminal"], 0)
            wanted[-1].append(rows[t + 1] | filler | {"is_last": True})
            wanted.append([])
    pieces = ops.cut_episode(episode, "reward > 0", first_only)
    endings = ["truncated"] * (len(wanted) - 1) + [episode.ending]
    assert len(pieces) == (1 if first_only else len(wanted)) == len({piece.id for piece in pieces})
    for piece, own, ending in zip(pieces, wanted, endings):
        assert_close(rows_of(piece), own)
        assert (piece.ending, piece.total_reward) == (ending, pytest.approx(sum(row["reward"] for row in own)))


@expects("quantile scaling puts")
@examples
@given(episodes(), st.sampled_from(["standard", "quantile"]))
def test_normalizing(episode, method):
    fields = {
        "observation/x": {"mean": [1, 2], "std": [2, 0], "q01": [-1, 2], "q99": [3, 2]},
        "reward": {"mean": 4, "std": 8, "q01": -4, "q99": 12},
    }
    wanted = [
        row
        | {
            "observation/x": (row["observation/x"] - [1, 2]) / [2, 1],
            "reward": 0 if row["is_last"] else (row["reward"] - 4) / 8,
        }
        for row in rows_of(episode)
    ]
    assert_close(rows_of(ops.normalize(episode, {"fields": fields}, list(fields), method)), wanted)


@examples
@given(episodes())
def test_operations_on_fields(episode):
    rows = rows_of(episode)
    flags = {"is_first", "is_last", "is_terminal"}

    def only(keep):
        return [{name: value for name, value in row.items() if keep(name)} for row in rows]

    assert_close(
        rows_of(ops.select_fields(episode, "observation/x")), only(lambda name: name in {"observation/x", *flags})
    )
    assert_close(rows_of(ops.drop_fields(episode, ["observation", "absent"])), only(lambda name: "/" not in name))
    names = {"action": "reward", "reward": "action", "observation/x": "seen/x"}
    assert_close(
        rows_of(ops.rename_fields(episode, names)), [{names.get(k, k): v for k, v in row.items()} for row in rows]
    )
    vectors = [[row["observation/n"], row["observation/t/0"], *row["observation/x"]] for row in rows]
    assert ops.flatten_field(episode).steps["observation"].tolist() == vectors
    cast = ops.cast_fields(episode, {"observation": "float32", "observation/n": "uint8"}).steps["observation"]
    np.testing.assert_array_equal(cast["x"], np.float32([row["observation/x"] for row in rows]), strict=True)
    np.testing.assert_array_equal(cast["n"], np.uint8([row["observation/n"] for row in rows]), strict=True)
    steps = [dict(oracle.flat(step)) for step in ops.to_steps(episode)]
    assert_close(steps, [row | {"episode_index": 0, "step_index": t} for t, row in enumerate(rows)])


@expects("rllib preset rounded")
@examples
@given(episodes())
def test_rllib_rows(episode):
    rows = rows_of(ops.flatten_field(episode))
    found = rows_of(ops.to_rllib(episode))
    assert all(row.pop("eps_id") == episode.id and row["obs"].dtype == np.float32 for row in found)
    wanted = [
        {"obs": np.float32(row["observation"]), "new_obs": np.float32(after["observation"]), "t": t}
        | {"actions": row["action"], "rewards": np.float32(row["reward"]), "terminateds": after["is_terminal"]}
        | {"truncateds": after["is_last"] and not after["is_terminal"]}
        for t, (row, after) in enumerate(zip(rows, rows[1:]))  # noqa: RUF007
    ]
    assert_close(found, wanted)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([300], "uint8"), ([-1], "uint64"), ([0.5], "int64"), ([np.nan], "int8"), ([1e300], "float32")],
)
def test_a_cast_never_wraps_or_truncates(values, dtype):
    with pytest.raises(UsageError, match="cannot hold"):
        ops.cast_fields(Episode({"x": values}), {"x": dtype})


@expects(AS_JSON)
def test_null_and_ragged_fields_survive_conversions(out):
    episode = open_episodes(recorded("jagged"))[1]
    cast = ops.cast_fields(episode, {"observation/sometimes": "float32"}).steps["observation"]["sometimes"]
    assert [value if value is None else value.dtype for value in cast[:3]] == [None, np.float32, None]
    convert(recorded("jagged"), out, transforms.ToTransitions(2), transforms.ToWindows(3, pad=True))
    assert table(out)["action"][0].as_py() == [[0], [0, 1], [0]]
    with pytest.raises(UsageError, match="observation/blobs must be numbers"):
        ops.flatten_field(episode)


def test_operations_in_the_wrong_order_are_refused():
    with pytest.raises(UsageError, match="logged"):
        ops.to_transitions(open_episodes(EXAMPLE, alignment="logged")[0])
    with pytest.raises(UsageError, match="Apply it earlier"):
        ops.stack_frames(ops.to_transitions(open_episodes(EXAMPLE)[0]), 2)
    with pytest.raises(UsageError, match="where another field is"):
        ops.rename_fields(open_episodes(EXAMPLE)[0], {"action": "reward"})


def test_resizing_is_pillows_frame_by_frame():
    episode = open_episodes(recorded("images"))[1]
    resized = ops.resize_images(episode, 20, 30).steps["observation"]
    wanted = [Image.fromarray(frame).resize((30, 20), Image.BILINEAR) for frame in episode.steps["observation"]["rgb"]]
    np.testing.assert_array_equal(resized["rgb"], np.stack(wanted), strict=True)
    assert (resized["depth"].shape, resized["depth"].dtype) == ((3, 20, 30, 1), np.uint16)
    assert ops.resize_images(episode, 2, 2, "observation/rgb").steps["observation"]["depth"].shape == (3, 8, 8, 1)


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
@pytest.mark.parametrize("name", named_logs("images", "jagged"))
def test_png_is_lossless(name, to, out):
    convert(recorded(name), out, transforms.EncodeImages("png"), to=to, read={"num_ranges": 2})
    assert list(open_episodes(out)) == list(open_episodes(recorded(name)))


def test_jpeg_is_close(out):
    convert(recorded("images"), out, transforms.EncodeImages("jpeg"))
    image = Image.open(io.BytesIO(table(out)["observation/rgb"][0]["bytes"].as_py()))
    original = open_episodes(recorded("images"))[0].steps["observation"]
    assert image.format == "JPEG"
    assert np.abs(np.asarray(image, float) - original["rgb"][0]).mean() < 5
    np.testing.assert_array_equal(open_episodes(out)[0].steps["observation"]["depth"], original["depth"])
