import pickle
import runpy
import sys

import pytest
from environments import SCRIPTS, ask
from support import DATA, EXAMPLE, LOGS, PUBLIC, PUBLIC_COUNTS

INTACT = [log for log in LOGS if "killed" not in log.name] + [EXAMPLE, *DATA.glob("special/*/")]
INTACT += [PUBLIC / name for name in PUBLIC_COUNTS if PUBLIC.is_dir()]


@pytest.mark.parametrize("version", ["1.2", "1.3"])
def test_our_reader_gives_what_envloggers_does(version, tmp_path, monkeypatch):
    theirs = ask(f"envlogger-{version}", "read_logs.py", "envlogger.reader", *INTACT)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "ours"), "beam_envlog.reader", *map(str, INTACT)])
    runpy.run_path(str(SCRIPTS / "read_logs.py"))
    ours = pickle.loads((tmp_path / "ours").read_bytes())
    assert len(theirs) == len(INTACT)
    assert [(log, part) for log in theirs for part in theirs[log] if ours[log][part] != theirs[log][part]] == []
