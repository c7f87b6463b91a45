"""What earlier releases stored is brought to today's form as it is read."""

import json

import pytest
from support import DATA, manifest, recorded

from beam_envlog import open_episodes, write_episodes
from beam_envlog._formats import _manifest_paths, _upgrading
from beam_envlog._formats._manifest import read_manifest
from beam_envlog._write._roster import Roster
from beam_envlog._write.appending import _ledger
from beam_envlog._write.folder import _swap


@pytest.mark.parametrize("release", ["format-1", "format-2", "format-2-last"])
def test_an_old_manifest_has_todays_entries_and_keeps_its_own(release, out):
    write_episodes(open_episodes(recorded("plain")), out)
    stored, found = manifest(DATA / release / "parquet"), read_manifest(str(DATA / release / "parquet"))
    assert found.keys() == manifest(out).keys()
    assert {key: found[key] for key in stored} == stored
    assert _manifest_paths.stored(read_manifest(str(out)), str(out)) == manifest(out)


@pytest.mark.parametrize(
    ("release", "passed"), [("format-1", [{}]), ("format-2", [manifest(DATA / "format-2" / "parquet")["meaning"]])]
)
def test_a_further_upgrade_gets_what_the_earlier_ones_made(release, passed, monkeypatch):
    further = _upgrading._Upgrade(2, lambda own: own | {"history": [own["meaning"], *own["edited"]]})
    monkeypatch.setattr(_upgrading, "_UPGRADES", [*_upgrading._UPGRADES, further])
    assert read_manifest(str(DATA / release / "parquet"))["history"] == passed


@pytest.mark.parametrize(("name", "rate"), [("lerobot", 10), ("parquet", 0)])
def test_the_episodes_of_an_early_ledger_have_the_rate_of_their_dataset(name, rate):
    folder = str(DATA / "format-2" / "growing" / name)
    found = read_manifest(folder)
    roster = Roster.join([Roster.unpack(part.roster) for part in _ledger.decode(folder, found).parts])
    assert roster.rates.tolist() == [rate] * found["episodes"]["written"]


def test_an_early_intent_sets_nothing_aside(tmp_path):
    stored = {"manifest": manifest(DATA / "format-2" / "parquet"), "moves": {}, "deletes": [], "appends": False}
    (tmp_path / "intent.json").write_text(json.dumps(stored))
    assert _swap.read_intent(str(tmp_path)) == stored | {"asides": {}}
