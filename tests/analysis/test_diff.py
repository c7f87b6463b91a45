"""`beam-envlog diff`."""

import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from formats.robots import camera, robot
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXAMPLE, ROOT, cli, expects, lerobot, recorded, write

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._analysis.difference import _comparing, _matching
from beam_envlog._analysis.difference._digests import Digests
from beam_envlog._analysis.difference._gaps import Gap
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._images import EncodedImage
from beam_envlog._read._planning import make_plan
from beam_envlog._video._frames import VideoFrame

RAW = ROOT / "examples" / "merge" / "raw"


def diff(a, b, *flags, status=1):
    return json.loads(cli("diff", a, b, "--json", *flags, status=status).stdout)


def in_process(a, b):
    """Both passes without Beam, so that a test can watch what they decode."""
    plans, digests = [make_plan(own) for own in (a, b)], (Digests(), Digests())
    for plan, own in zip(plans, digests):
        for block in plan.episodes.read(plan.options):
            own.add(block)
    known, work = _matching.match([_matching.Side(own, own.episodes.meaning) for own in plans], *digests)
    findings = _comparing.Findings(known)
    for pairs in work:
        findings.merge(_comparing.compare(pairs, ReadOptions(), lambda count: None))
    return findings.as_json()


def test_a_shuffled_conversion_equals_its_source(tmp_path):
    write(EXAMPLE, tmp_path / "out", shuffle=True, num_shards=3)
    count = len(open_episodes(EXAMPLE))
    assert cli("diff", EXAMPLE, tmp_path / "out", "--workers", 2).stdout == f"No difference in {count} episodes.\n"


@expects("It is kept as JSON")
@pytest.mark.parametrize("name", ["irregular", "jagged"])
def test_irregular_values_equal_their_copies(name, tmp_path):
    write(recorded(name), tmp_path / "a")
    write(tmp_path / "a", tmp_path / "b", shuffle=True)
    assert in_process(tmp_path / "a", tmp_path / "b")["equal"]


def test_it_names_what_was_added_removed_and_changed(tmp_path):
    episodes = [robot(number, cameras={}) for number in range(5)]
    action = episodes[1].steps["action"].copy()
    action[3, 1] += 0.25
    changed = [
        episodes[4].slice(0, 4).replace(id="demo/4"),
        episodes[1].with_steps(action=action),
        episodes[2].replace(metadata={"task": "other", "operator": {"shift": 5}}),
        episodes[3],
        robot(7, cameras={}),
    ]
    write_episodes(episodes, tmp_path / "a")
    write_episodes(changed, tmp_path / "b")
    found = diff(tmp_path / "a", tmp_path / "b")
    assert (found["added"], found["removed"]) == (["demo/7"], ["demo/0"])
    assert found["changed"]["demo/1"] == ["action"]
    assert found["changed"]["demo/2"] == ["metadata/operator/shift", "metadata/task"]
    assert "num_steps" in found["changed"]["demo/4"] and "action" not in found["changed"]["demo/4"]
    assert "demo/3" not in found["changed"]
    gap = found["fields"]["action"]
    assert (gap["rows"], gap["first"]) == (1, {"id": "demo/1", "step": 3})
    assert (gap["max"], gap["mean"]) == pytest.approx((0.25, 0.125))
    text = cli("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert "Removed: 1 episode (demo/0)" in text and "demo/1, step 3" in text


def test_it_names_fields_of_one_side_and_types(tmp_path):
    cli("convert", EXAMPLE, "-o", tmp_path / "out", "--drop=discount", "--returns-to-go", "--cast=action=int8")
    found = diff(EXAMPLE, tmp_path / "out")
    assert (found["schema"]["only_in_a"], found["schema"]["only_in_b"]) == (["discount"], ["return_to_go"])
    assert found["schema"]["types"]["action"]["b"] == "int8"
    assert found["changed"] == {}
    assert diff(EXAMPLE, tmp_path / "out", "--fields=observation,reward", status=0)["equal"]
    assert "Did you mean 'observation'?" in cli("diff", EXAMPLE, EXAMPLE, "--fields=observaton", status=2).stderr


def test_dimensions_are_compared_by_name_and_the_meaning_is_reported(tmp_path):
    episode = robot(0, cameras={})
    swapped = episode.with_steps(action=episode.steps["action"][:, ::-1])
    write_episodes([episode.replace(names={"action": ["x", "y"]}, fps=10)], tmp_path / "a")
    write_episodes([swapped.replace(names={"action": ["y", "x"]}, fps=20)], tmp_path / "b")
    found = diff(tmp_path / "a", tmp_path / "b")
    assert found["changed"] == {}
    assert found["meaning"] == {"fps": {"a": 10, "b": 20}, "dimensions of action": {"a": ["x", "y"], "b": ["y", "x"]}}


def test_a_copy_of_videos_is_compared_without_decoding(tmp_path, monkeypatch):
    source = sorted(RAW.iterdir())[0]
    write(source, tmp_path / "out", to="lerobot", shuffle=True)
    for class_ in (EncodedImage, VideoFrame):
        monkeypatch.setattr(class_, "pixels", lambda self: pytest.fail("A picture was decoded."))
    found = in_process(source, tmp_path / "out")
    assert found["episodes"]["matched"] == len(open_episodes(source)) and found["changed"] == {}


def test_it_says_by_how_much_pictures_differ(tmp_path):
    write_episodes([robot(0), robot(1)], tmp_path / "a", format="lerobot", fps=10, video="lossless")
    write(tmp_path / "a", tmp_path / "exact", to="tfrecord")
    write(tmp_path / "a", tmp_path / "lossy", to="lerobot", video="h264")
    assert in_process(tmp_path / "a", tmp_path / "exact")["changed"] == {}
    a, b = (np.concatenate(list(map(camera, open_episodes(tmp_path / own)))).astype(int) for own in ("a", "lossy"))
    gap = in_process(tmp_path / "a", tmp_path / "lossy")["fields"]["observation/images/front"]
    differs = (a != b).any(axis=(1, 2, 3))
    assert (gap["rows"], gap["max"]) == (differs.sum(), np.abs(a - b).max())
    assert gap["mean"] == pytest.approx(np.abs(a - b)[differs].mean())


def test_an_edited_copy_under_another_name_is_matched(tmp_path):
    source = sorted(RAW.iterdir())[0]
    copy = shutil.copytree(source, tmp_path / "edited")
    assert diff(source, copy, status=0)["renamed"] == {"a": f"{source.name}/", "b": "edited/"}
    table = pq.read_table(path := min(copy.glob("data/*/*.parquet")))
    actions = table["action"].to_pylist()
    actions[2][0] += 1
    place = table.schema.get_field_index("action")
    pq.write_table(table.set_column(place, table.field(place), [pa.array(actions, table["action"].type)]), path)
    assert diff(source, copy)["changed"] == {f"{source.name}/0": ["action"]}


def test_labels_are_compared_by_their_text(tmp_path):
    episodes = open_episodes(lerobot("v30_video"))
    write_episodes(list(episodes)[::-1], tmp_path / "out", format="lerobot", shuffle=True, seed=1)
    assert in_process(lerobot("v30_video"), tmp_path / "out")["changed"] == {}


def test_a_field_that_one_episode_lacks_is_a_change(tmp_path):
    episodes = [robot(number, cameras={}, extra=np.ones(6)) for number in range(2)]
    write_episodes(episodes, tmp_path / "a")
    write_episodes([episodes[0], robot(1, cameras={})], tmp_path / "b")
    assert in_process(tmp_path / "a", tmp_path / "b")["changed"] == {"demo/1": ["extra"]}


def test_a_field_may_have_the_name_of_a_fact(tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        episode = Episode.from_rollout(np.zeros(2), np.zeros(2), np.zeros(2), id="e").with_steps(
            split=np.full(2, value)
        )
        write_episodes([episode], tmp_path / name)
    assert in_process(tmp_path / "a", tmp_path / "b")["changed"] == {"e": ["steps/split"]}


def plain(id_, metadata=None, **steps):
    return Episode({"action": np.array([[1.0, 2], [3, 4]]), **steps}, id=id_, metadata=metadata)


def test_each_episode_has_its_own_rate_and_names(tmp_path):
    for side, rates, names in (("a", (10, 50, 10), ("xy", "pq", "xy")), ("b", (10, 50, 50), ("xy", "qp", "xy"))):
        for source, fps, own in zip("uvw", rates, names):
            write_episodes([plain(source).replace(fps=fps, names={"action": list(own)})], tmp_path / side / source)
    assert diff(tmp_path / "a", tmp_path / "b")["episode_meaning"] == {
        "v": {"dimensions of action": {"a": ["p", "q"], "b": ["q", "p"]}},
        "w": {"fps": {"a": 10, "b": 50}},
    }
    assert "fps in w" in cli("diff", tmp_path / "a", tmp_path / "b", status=1).stdout


def test_arrays_and_attributes_of_a_whole_source_are_compared(tmp_path):
    def buffer(path, scale, unit="m"):
        group = zarr.open_group(path, mode="w", zarr_format=2, attributes={"unit": unit})
        arrays = {
            "data/action": np.ones((4, 2)),
            "meta/episode_ends": np.array([2, 4]),
            "meta/scale": np.full(3, scale),
        }
        for name, data in arrays.items():
            group.create_array(name, data=data)

    for side, scales in (("a", (1, 2)), ("b", (2, 1))):
        for name, scale in zip("uv", scales):
            buffer(tmp_path / side / f"{name}.zarr", scale)
    assert in_process(tmp_path / "a", tmp_path / "b")["attributes"] == {
        "u.zarr: metadata/scale": {"a": [1] * 3, "b": [2] * 3},
        "v.zarr: metadata/scale": {"a": [2] * 3, "b": [1] * 3},
    }
    write_episodes(open_episodes(tmp_path / "a"), tmp_path / "copy")
    assert in_process(tmp_path / "a", tmp_path / "copy")["equal"]
    assert not in_process(tmp_path / "b", tmp_path / "copy")["equal"]
    buffer(tmp_path / "c.zarr", 1, "mm")
    assert diff(tmp_path / "a/u.zarr", tmp_path / "c.zarr")["attributes"] == {"metadata/unit": {"a": "m", "b": "mm"}}


def test_an_attribute_that_one_file_lacks_is_a_difference(tmp_path):
    for name, attributes in (("a", {}), ("b", {"controller": "OSC"})):
        with h5py.File(tmp_path / f"{name}.hdf5", "w") as file:
            file.update({"data/demo_0/actions": np.ones((2, 2)), "data/demo_0/obs/x": np.ones((2, 2))})
            file["data"].attrs.update(attributes)
    found = in_process(tmp_path / "a.hdf5", tmp_path / "b.hdf5")
    assert (found["equal"], found["attributes"]) == (False, {"metadata/controller": {"a": None, "b": "OSC"}})


@pytest.mark.parametrize("changed", ["o/a/b", "o/a/b~2"])
def test_like_named_fields_and_metadata_are_told_apart(changed, tmp_path):
    for side, value in (("a", 1), ("b", 5)):
        nested, flat = (value, 2) if changed == "o/a/b" else (2, value)
        episode = plain("e", {"a/b": flat, "a": {"b": nested}}, o={"a/b": [0, flat], "a": {"b": [0, nested]}})
        write_episodes([episode], tmp_path / side)
    assert in_process(tmp_path / "a", tmp_path / "b")["changed"] == {"e": [f"metadata{changed[1:]}", changed]}
    assert list(diff(tmp_path / "a", tmp_path / "b", "--fields", changed)["fields"])[-1].startswith("o/a/b")
    write_episodes([plain("e", {"a": {"b": 2}}, o={"a": {"b": [0, 2]}})], tmp_path / "c")
    assert in_process(tmp_path / "a", tmp_path / "c")["schema"]["only_in_a"] == ["o/a/b~2", "metadata/a/b~2"]


def test_a_changed_task_is_shown_with_both_texts(tmp_path):
    write_episodes([plain(name, task=["lift", "lift"]) for name in "uvwx"], tmp_path / "a")
    changed = [plain(name, task=["lift it"] * 2) for name in "uv"]
    write_episodes([*changed, plain("w", task=["lift", "drop"]), plain("x", {"task": "lift"})], tmp_path / "b")
    both = {"a": "lift", "b": "lift it"}
    assert diff(tmp_path / "a", tmp_path / "b")["tasks"] == {"u": both, "v": both, "w": both | {"b": ["lift", "drop"]}}
    text = cli("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert 'Another task in 2 episodes (u, v)\n  A: "lift"\n  B: "lift it"\n' in text


_NUMBERS = st.sampled_from([0, 1, -1, 255, 2**53, 2**53 + 1, -(2**63), 2**63 - 1, 0.5, -0.0, np.nan, np.inf])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(_NUMBERS, _NUMBERS)
def test_numbers_differ_as_pythons_exact_ones_do(a, b):
    gap = Gap()
    assert gap.differing_rows(np.array([a]), np.array([b])).tolist() == [a != b and not (a != a and b != b)]
    if type(a) is type(b) is int:
        assert gap.largest == float(abs(a - b))
