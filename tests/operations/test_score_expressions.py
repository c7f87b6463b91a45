"""Scores in expressions and in `stats`. Most tests register a toy score, whose values are known."""

import csv
import json
import re
import warnings

import apache_beam as beam
import numpy as np
import pytest
from support import cli

from beam_envlog import DataWarning, Episode, UsageError, open_episodes, operations, transforms, write_episodes
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.statistics._spreads import rank_correlation
from beam_envlog._analysis.viewer import _report
from beam_envlog._model._episode import block_of
from beam_envlog.operations._scores import _scoring
from beam_envlog.operations._scores._registry import SCORES
from beam_envlog.operations._scores._score import REASON, Score, Verdict

# One episode has no toy score, so most filters here warn of it. One test is for that warning.
pytestmark = pytest.mark.filterwarnings("ignore:.*Episodes that have no score.reach")
REACHES = (3, 1, 4, 2, 6, 5)
SEEN_FIELDS = []


def measure_reach(seen):
    SEEN_FIELDS.append(set(seen.block.columns["observation"]))
    reach = np.maximum.reduceat(seen.block.columns["observation"]["state"][:, 0], seen.block.bounds[:-1])
    return {"reach": reach, REASON: np.where(reach == 5, "it reaches five", None)}


def judge_reach(summaries):
    return Verdict(summaries["reach"] / summaries["reach"].max())


@pytest.fixture
def toy(monkeypatch):
    score = Score("reach", "ratio", "How far it goes, over the furthest.", ("state",), measure_reach, judge_reach)
    monkeypatch.setitem(SCORES, "reach", score)
    SEEN_FIELDS.clear()


def made(number, reach):
    rise = (1 - np.cos(np.linspace(0, np.pi, 40 + reach))) / 2
    state = np.outer(rise, [reach, *range(1, 14)]).astype("f4")
    steps = {"observation": {"state": state, "image": np.full((len(rise), 8, 8, 3), number, "u1")}, "action": state}
    return Episode(steps, id=f"e{number}", metadata={"arm": number % 2, "weight": number / 2, "good": True})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_episodes([made(*own) for own in enumerate(REACHES)], path := tmp_path_factory.mktemp("scores") / "data")
    return path


def ids(episodes):
    return [episode.id for episode in episodes]


def test_a_filter_judges_among_the_episodes_that_reach_it(toy, source):
    episodes = open_episodes(source)
    assert ids(episodes.where("score.reach > 0.6")) == ["e2", "e4"]
    assert {frozenset(own) for own in SEEN_FIELDS} == {frozenset(["state"])}
    assert ids(episodes.where("index < 4").where("score['reach'] > 0.6")) == ["e0", "e2"]
    assert ids(episodes[[3, 1, 0]].where("score.reach > 0.6")) == ["e3", "e0"]
    assert ids(episodes.apply(where="score.reach is None")) == ["e5"]
    assert ids(episodes.where("score.reach > 0.6")[1:].apply(every=2)) == ["e4"]


def test_episodes_that_are_dropped_for_want_of_a_score_are_counted(toy, source, tmp_path):
    episodes = open_episodes(source)
    message = r'no score.reach \(it reaches five\) .* where score.reach > 0.6: 1. .* "or score.reach is None"'
    with pytest.warns(DataWarning, match=message):
        write_episodes(episodes.where("score.reach > 0.6"), tmp_path / "out")
    with warnings.catch_warnings(action="error", category=DataWarning):
        assert ids(episodes.where("score.reach > 0.6 or score.reach is None")) == ["e2", "e4", "e5"]
        assert len(episodes.where("score.reach is not None")) == 5


def test_the_first_episode_is_near_no_other(source):
    episodes = open_episodes(source)[[0, 4]]
    assert ids(episodes.where("score.nearest > 0.001")) == ["e0", "e4"]
    assert ids(episodes.where("score.nearest < 100")) == ["e4"]
    assert episodes.apply(set="metadata/nearest=score.nearest")[0].metadata.get("nearest") is None


def test_ranking_setting_and_cutting_take_scores(toy, source):
    episodes = open_episodes(source)
    assert ids(episodes.apply(top="50%", by="-score.reach")) == ["e0", "e1", "e3"]
    assert ids(episodes.apply(top=1, by="num_steps", per="score.reach < 0.6")) == ["e0", "e4"]
    labelled = episodes.apply(set="metadata/reach=score.reach")
    assert [own.metadata.get("reach") for own in labelled] == pytest.approx([3 / 6, 1 / 6, 4 / 6, 2 / 6, 1, None])
    assert episodes[:5].apply(set="weight=score.reach")[0].steps["weight"].tolist() == [0.5] * 43
    for step in ("keep_steps", "trim"):
        assert ids(episodes[:5].apply(**{step: "score.reach > 0.9"})) == ["e4"]


def test_scores_see_what_earlier_steps_made(toy, source):
    capped = open_episodes(source).apply(set="observation/state=clip(observation.state, 0, 3)")
    assert ids(capped.where("score.reach < 1")) == ["e1", "e3"]


def test_training_samples_follow_a_score(toy, source):
    chosen = open_episodes(source).where("score.reach > 0.6")
    assert len(chosen.samples({"action": 0})) == 44 + 46
    assert chosen.apply(set="weight=score.reach").samples({"weight": 0})[0]["weight"] == pytest.approx(4 / 6)


def test_what_cannot_be_scored_is_refused(toy, source, tmp_path):
    episodes = open_episodes(source)
    for text, message in (("score.raech < 1", "Did you mean 'reach'"), ("mean(score.reach) < 1", "one episode")):
        with pytest.raises(UsageError, match=message):
            episodes.where(text)
    with pytest.raises(UsageError, match=r"no episode has a value for score\.reach, as it reaches five"):
        len(episodes[5:].where("score.reach < 1"))
    with pytest.raises(UsageError, match="compares an episode with the others"):
        operations.matches(episodes[0], "score.reach < 1")
    with pytest.raises(UsageError, match="a score compares all episodes"):
        write_episodes(episodes.where("score.reach < 1"), tmp_path / "out", append=True)
    with pytest.raises(UsageError, match="cannot be drawn by a score"):
        write_episodes(episodes, tmp_path / "out", splits={"train": 0.5, "val": 0.5}, split_by="score.reach")


def test_a_field_may_still_be_called_score():
    assert operations.matches(Episode({"score": [1.0, 3.0]}), "max(score) == 3")
    assert operations.matches(Episode({"score": {"idle": [1.0, 3.0]}}), "steps.score.idle[0] == 1")


def test_tables_of_unlike_widths_are_filled_up():
    wide = {"id": np.array(["a"], object), "x": np.ones((1, 2)), "why": np.array(["so"], object)}
    table = _scoring.joined([{"id": np.array(["b"], object), "x": np.ones((1, 1))}, wide])
    np.testing.assert_array_equal(table["x"], [[1, np.nan], [1, 1]])
    assert table["why"].tolist() == [None, "so"]


def test_statistics_and_the_report_have_each_score(toy, source):
    accumulator = Accumulator()
    for episode in open_episodes(source):
        accumulator.add(block_of(episode))
    statistics = accumulator.result()
    reach = statistics["scores"]["reach"]
    assert (reach["count"], reach["max"], reach["reasons"]) == (5, 1, {"it reaches five": 1})
    assert [own["id"] for own in reach["worst"]] == ["e4", "e2", "e0", "e3", "e1"]
    assert reach["length_correlation"] == pytest.approx(1)
    assert {name: own["mean"] for name, own in statistics["metadata"].items()} == {
        "metadata/arm": 0.5,
        "metadata/weight": 1.25,
    }
    plan = open_episodes(source).apply(set="metadata/far=score.reach * 600").__plan__()[0]
    page = _report.render(statistics, accumulator.register, plan, _report.Commands())
    rows = json.loads(re.search(r'id="rows">(.*?)</script>', page)[1])["rows"]
    assert [row["score.reach"] for row in rows[::5]] == [0.5, None]
    assert "300" in json.loads(re.search(r'id="episode-0">(.*?)</script>', page)[1])["metadata"]


def test_equal_values_share_a_rank():
    assert rank_correlation(np.array([1, 2, 2, 3, 9]), np.arange(5)) == pytest.approx(0.95**0.5)
    assert rank_correlation(np.ones(5), np.arange(5)) is None


def test_the_table_of_scores_labels_its_episodes_and_agrees_with_an_expression(source, tmp_path):
    shown = cli("stats", source, "--scores", tmp_path / "scores.csv", "--all-dimensions").stdout
    assert "Worst joint_use (" in shown
    assert "[13]" in shown
    assert re.search(r"metadata/weight +6 +1.25", shown)
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["key"] for row in rows] == [episode.key for episode in open_episodes(source)]
    labelled = open_episodes(source).apply(label=tmp_path / "scores.csv").apply(set="metadata/again=score.joint_use")
    assert [own.metadata["joint_use"] for own in labelled] == [own.metadata["again"] for own in labelled]
    convert = ("convert", source, "-o", tmp_path / "out", "--top", 1, "--by", "-score.joint_use")
    assert cli(*convert, "--dry-run").stdout.count("top 1 by -score.joint_use") == 1
    cli(*convert)
    assert ids(open_episodes(tmp_path / "out")) == ["e1"]


def test_scores_on_beam_also_after_the_users_own_transform(source, tmp_path):
    with beam.Pipeline("FnApiRunner") as pipeline:
        kept = pipeline | transforms.ReadEpisodes(source) | transforms.FilterEpisodes("score.joint_use > 0.4")
        top = kept | beam.Map(lambda episode: episode) | transforms.TopEpisodes(1, by="-score.joint_use")
        top | beam.Map(lambda episode: (tmp_path / episode.id).touch())
    assert [path.name for path in tmp_path.iterdir()] == ["e3"]
