"""Whether a job on another machine is alive."""

import json
import threading

import pytest
from support import EXAMPLE

from beam_envlog import UsageError, open_episodes, write_episodes
from beam_envlog._write.folder import _liveness


@pytest.fixture
def staging(tmp_path, monkeypatch):
    """That of a job on another machine, which has promised a heartbeat. Time runs twenty times as fast."""
    monkeypatch.setattr(_liveness, "_BEAT_SECONDS", 0.25)
    monkeypatch.setattr(_liveness, "_SILENCE_WITH_HEARTBEAT", 3.0)
    (folder := tmp_path / "out" / ".beam_envlog" / ("a" * 32)).mkdir(parents=True)
    owner = {"host": "elsewhere", "pid": 7, "started": 0, "detached": False, "heartbeat": True}
    (folder / "claim.json").write_text(json.dumps(owner))
    return folder


def write(staging):
    write_episodes(open_episodes(EXAMPLE)[:3], staging.parents[1])


def test_a_job_with_a_heartbeat_keeps_its_folder(staging):
    with _liveness.beating(str(staging), lambda: True), pytest.raises(UsageError, match="process 7 on elsewhere"):
        write(staging)


@pytest.mark.filterwarnings("ignore:Waiting up to a minute")
def test_a_job_whose_heart_has_stopped_loses_it(staging):
    write(staging)
    assert len(open_episodes(staging.parents[1])) == 3 and not staging.exists()


def test_no_beat_is_written_once_the_claim_is_gone(staging):
    asked = threading.Event()
    with _liveness.beating(str(staging), asked.set) as beats:
        assert asked.wait(30)
    assert not beats and not (staging / "heartbeat").exists()
