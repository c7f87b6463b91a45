"""Logs of random structure from the real EnvLogger keep every value, by every route."""

import os

import oracle
import pytest
from environments import SCRIPTS, run
from support import AS_JSON, convert, expects, table

from beam_envlog import open_episodes
from beam_envlog._analysis._inspection import inspect
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._analysis.viewer import _report
from beam_envlog._model._episode import block_of
from beam_envlog._read._planning import make_plan

FIRST, COUNT = int(os.environ.get("FIRST_SEED", "0")), 150


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    run("envlogger-1.2", SCRIPTS / "record_random.py", folder, FIRST, COUNT)
    return folder


@expects(AS_JSON)
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_log(seed, logs, tmp_path):
    log, alignment = logs / str(seed), "logged" if seed % 4 == 0 else "rlds"
    episodes = open_episodes(log, alignment=alignment)
    oracle.assert_episodes(list(episodes), log, alignment)
    assert list(episodes) == [episodes[index] for index in range(7)]

    options = {"read": {"alignment": alignment, "num_ranges": 1 + seed % 5}, "num_shards": 2 if seed % 3 == 0 else None}
    convert(log, tmp_path / "parquet", **options)
    convert(log, tmp_path / "rlds", to="tfrecord", **options)
    convert(tmp_path / "rlds", tmp_path / "again", read={"num_ranges": 2})
    for name in ("parquet", "rlds"):
        oracle.assert_episodes(list(open_episodes(tmp_path / name)), log, alignment)
    for name in ("parquet", "again"):
        oracle.assert_tables(table(tmp_path / name), table(tmp_path / name, "episodes"), log, alignment)

    accumulator = Accumulator()
    for episode in episodes:
        accumulator.add(block_of(episode))
    assert (
        accumulator.result()["steps"] == inspect(make_plan(log), True)["steps"] == table(tmp_path / "parquet").num_rows
    )
    page = _report.render(accumulator.result(), accumulator.register, episodes.__plan__()[0], _report.Commands())
    assert page.count('id="episode-') == 7
    assert len(list(episodes.sample_batches(1, 1, epochs=1))) == table(tmp_path / "parquet").num_rows
