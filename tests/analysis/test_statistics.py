import json
from html.parser import HTMLParser

import apache_beam as beam
import h5py
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to
from support import EXAMPLE, cli, pipeline, recorded, table

from beam_envlog import Episode, UsageError, open_episodes, operations, transforms
from beam_envlog._analysis.statistics import _register
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._model._episode import block_of


def statistics(episodes, parts=1):
    episodes, total = list(episodes), Accumulator()
    for part in range(parts):
        accumulator = Accumulator()
        for episode in episodes[part::parts]:
            accumulator.add(block_of(episode))
        total.merge(accumulator)
    return json.loads(json.dumps(total.result(), allow_nan=False))


def assert_describes(found, values):
    wanted = {"mean": values.mean(0), "std": values.std(0), "min": values.min(0), "max": values.max(0)}
    for name, value in (wanted | {"q01": np.quantile(values, 0.01, 0), "q99": np.quantile(values, 0.99, 0)}).items():
        np.testing.assert_allclose(found[name], value, rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("parts", [1, 4])
def test_small_data_is_exact_however_it_is_merged(parts):
    episodes = open_episodes(recorded("nested"))
    found = statistics(episodes, parts)
    assert (found["episodes"], found["steps"], found["endings"]) == (5, 33, {"terminated": 3, "truncated": 2})
    assert_describes(
        found["fields"]["observation/arm/joints"],
        np.concatenate([e.steps["observation"]["arm"]["joints"] for e in episodes]),
    )
    assert_describes(found["fields"]["reward"], np.concatenate([e.steps["reward"][:-1] for e in episodes]))
    assert_describes(found["return"], np.array([e.total_reward for e in episodes]))
    assert_describes(found["length"], np.array([4, 9, 2, 6, 12]))
    assert found["fields"]["action/say"] == {"type": "text", "count": 28, "null_count": 0}


def test_large_data_has_close_quantiles_and_exact_moments():
    values = np.sort(np.random.default_rng(0).lognormal(size=(600_000, 2)), axis=0) + np.array([0, 1e9])
    found = statistics([Episode({"x": part}) for part in np.split(values, 200)], parts=7)["fields"]["x"]
    np.testing.assert_allclose(found["std"], values.std(0), rtol=1e-6)
    for name, rank in (("q01", 0.01), ("median", 0.5), ("q99", 0.99)):
        np.testing.assert_allclose((values <= found[name]).mean(0), rank, atol=0.001)
    assert sum(found["histogram"]["counts"]) == values.size


def test_nan_null_and_infinity_are_counted_apart():
    episodes = [Episode({"x": [[1, np.nan], None, [3, np.nan], [np.inf, np.nan]]}), Episode({"y": [1, 2]})]
    x = statistics(episodes, 2)["fields"]["x"]
    assert (x["count"], x["null_count"], x["nan_count"], x["infinite_count"]) == (3, 3, [0, 3], [1, 0])
    assert (x["mean"], x["max"], x["q99"]) == ([2, None], [3, None], [2.98, None])


def test_images_are_described_by_channel_and_ragged_fields_as_a_whole():
    episodes = open_episodes(recorded("images"))
    pixels = np.concatenate([e.steps["observation"]["rgb"].reshape(-1, 3) for e in episodes]).astype(float)
    assert_describes(statistics(episodes, 2)["fields"]["observation/rgb"], pixels)
    episodes = open_episodes(recorded("ragged"))
    tokens = np.concatenate([value for e in episodes for value in e.steps["observation"]["tokens"]])
    assert_describes(statistics(episodes, 2)["fields"]["observation/tokens"], tokens)


def test_filler_is_no_data_after_renaming_or_windows():
    episodes = open_episodes(EXAMPLE)
    assert statistics(operations.rename_fields(e, {"reward": "r"}) for e in episodes)["fields"]["r"]["min"] == 1
    reward = statistics(operations.to_windows(e, 8, pad=True) for e in episodes)["fields"]["reward"]
    assert (reward["min"], reward["count"]) == (1, 12_087 - 100)


def test_the_transform():
    with pipeline() as root:
        episodes = root | transforms.ReadEpisodes(EXAMPLE, num_ranges=3)
        assert_that(episodes | transforms.ComputeStatistics() | beam.Map(lambda s: s["length"]["max"]), equal_to([501]))
        assert_that(episodes | transforms.ToSteps() | beam.combiners.Count.Globally(), equal_to([12_087]), "steps")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])  # PowerShell's > writes the last
def test_saved_statistics_normalise_the_data(tmp_path, out, encoding):
    (tmp_path / "stats.json").write_text(cli("stats", EXAMPLE, "--json", "--workers", 2).stdout, encoding)
    cli("convert", EXAMPLE, "-o", out, "--normalize", tmp_path / "stats.json")
    observations = np.array(table(out)["observation"].to_pylist())
    np.testing.assert_allclose([observations.mean(0), observations.std(0)], [[0] * 4, [1] * 4], atol=1e-5)
    assert set(table(out)["action"].to_pylist()) == {0, 1}


def test_text_from_a_log_stays_text(tmp_path):
    shown = cli("stats", recorded("clashing"), recorded("images"), "--report", tmp_path / "page.html").stdout
    assert "\x1b" not in shown
    assert "<img src=x onerror=alert(1)>[red]\\x1b[2J" in shown
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "page.html").read_text())
    assert [own for own in tags if own[0] in ("img", "link")] == [("link", {"rel": "icon", "href": "data:,"})]
    kinds = [attributes.get("type") for tag, attributes in tags if tag == "script"]
    assert [kind for kind in kinds if kind != "application/json"] == ["importmap", "module"]
    assert any("<img src=x onerror=alert(1)>" in text for text in texts)


def test_no_episodes(tmp_path):
    result = cli("stats", EXAMPLE, "--where", "index < 0", "--report", tmp_path / "page.html")
    assert "0 episodes" in result.stdout
    assert "100 dropped by: where index < 0" in result.stderr


def test_normalizing_matches_dimensions_by_name():
    episode = Episode({"action": [[0.0, 10], [2, 30]]}).replace(names={"action": ["x", "y"]})
    known = statistics([episode])
    swapped = Episode({"action": [[10.0, 0], [30, 2]]}).replace(names={"action": ["y", "x"]})
    for own in (swapped, episode.replace(names={"action": ["motor_0", "motor_1"]})):
        assert operations.normalize(own, known).steps["action"].tolist() == [[-1, -1], [1, 1]]
    with pytest.raises(UsageError, match="of the dimensions x, y, and the data has roll, pitch"):
        operations.normalize(episode.replace(names={"action": ["roll", "pitch"]}), known)


def test_the_next_observation_gets_the_scale_of_the_observation():
    episode = Episode({"observation": {"x": [0.0, 4]}, "next_observation": {"x": [4.0, 10]}})
    scaled = operations.normalize(episode, statistics([episode])).steps
    assert (scaled["observation"]["x"].tolist(), scaled["next_observation"]["x"].tolist()) == ([-1, 1], [1, 4])


def test_a_list_of_suspects_is_whole_or_refused(tmp_path):
    count = _register.MOST_EPISODES + 1
    with h5py.File(source := tmp_path / "many.hdf5", "w") as file:
        values = np.arange(count, dtype="f4")
        file.update(observations=values, actions=values, rewards=values, terminals=values < 0, timeouts=values >= 0)
    assert "--episodes 0:524288" in cli("stats", source, "--suspects", tmp_path / "list.csv", status=2).stderr
    assert not (tmp_path / "list.csv").exists()
