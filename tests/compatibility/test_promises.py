"""Programs and data of released mains keep working. data/format-1 is from f8e5f46, and the rest from 7d4ce1d."""

import json
import shutil
from pathlib import Path

import oracle
import pytest
from compatibility import growing
from compatibility.surface import surface
from support import AS_JSON, DATA, cli, expects, manifest, recorded, rlds

from beam_envlog import open_episodes

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
both_formats = pytest.mark.parametrize("to", ["parquet", "tfrecord"])


def breaks(old, new):
    """Why a call that fits the `old` parameters might not fit the `new`, or None."""
    if old is None or new is None:
        return None if old == new or old is None else "is no longer callable"
    positional = [parameter for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    if [parameter[:2] for parameter in new[: len(positional)]] != [parameter[:2] for parameter in positional]:
        return "has other positional parameters"
    defaults = {name: default for name, kind, default in new if not kind.startswith("VAR")}
    for name, kind, default in old:
        if not kind.startswith("VAR") and (name not in defaults or default not in (None, defaults[name])):
            return f"has lost {name} or its default"
    added = defaults.keys() - {name for name, _, _ in old}
    return next((f"requires {name}" for name in added if defaults[name] is None), None)


def test_the_check_notices_a_break():
    old = [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]]
    assert breaks(old, [*old, ["c", "KEYWORD_ONLY", "2"]]) is None
    for new in (old[:1], old[1:], [old[0], ["b", "KEYWORD_ONLY", "2"]], [*old, ["c", "KEYWORD_ONLY", None]]):
        assert breaks(old, new)


def test_every_released_signature_and_flag_is_kept():
    now = surface()
    assert RELEASED["names"].keys() <= now["names"].keys()
    assert {name: why for name, old in RELEASED["names"].items() if (why := breaks(old, now["names"][name]))} == {}
    for name, old in RELEASED["flags"].items():
        new = now["flags"][name]
        assert (new["takes_value"], new["repeats"]) == (old["takes_value"], old["repeats"]), name
        assert set(old["choices"] or ()) <= set(new["choices"] or ()), name


@both_formats
def test_format_1_opens_whole(to):
    oracle.assert_episodes(list(open_episodes(DATA / "format-1" / to)), recorded("jagged"))
    assert {episode.final_step for episode in open_episodes(DATA / "format-1" / to)} == {"filler"}
    cli("verify", *(DATA / "format-1").glob(f"{to}*"))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("parquet", recorded("jagged")),
        ("tfrecord", recorded("jagged")),
        ("minari", recorded("plain")),
        ("lerobot", DATA / "lerobot" / "v30_video"),
    ],
)
@expects(AS_JSON)
def test_format_2_opens_whole(name, source, out):
    cli("convert", source, "-o", out)
    assert list(open_episodes(DATA / "format-2" / name)) == list(open_episodes(out))
    cli("verify", DATA / "format-2" / name)


@both_formats
def test_pieces_in_format_1_are_still_pieces(to, out):
    cli("convert", recorded("plain"), "-o", out, "--max-episode-steps", 5)
    old, new = (
        {e.id: e.replace(index=0) for e in open_episodes(at)} for at in (DATA / "format-1" / f"{to}-pieces", out)
    )
    assert old == new
    assert len(old) == 9


@both_formats
def test_final_actions_in_format_1_keep_their_values(to):
    for old, source in zip(
        open_episodes(DATA / "format-1" / f"{to}-actions"), open_episodes(rlds("stop_action")), strict=True
    ):
        assert old.replace(final_step="action") == source
        assert to == "tfrecord" or old.final_step == "action"  # that one stored its guess


def test_format_1_cannot_be_appended_to(tmp_path):
    old = shutil.copytree(DATA / "format-1" / "parquet", tmp_path / "old")
    assert "cannot show how" in cli("convert", recorded("jagged"), "-o", old, "--append", status=2).stderr
    cli("convert", recorded("plain"), "-o", old, "--overwrite")
    assert len(open_episodes(old)) == 5


@pytest.mark.parametrize("name", growing.DATASETS)
def test_format_2_takes_an_append(name, tmp_path):
    old = shutil.copytree(DATA / "format-2" / "growing" / name, tmp_path / "old" / name)
    fresh, flags = tmp_path / "fresh" / name, [*growing.DATASETS[name], "--append"]
    growing.lay_out_sources(tmp_path, shards=4)
    assert "Nothing to do" in cli("convert", "log", "-o", old, *flags, cwd=tmp_path).stdout
    before = len(open_episodes(old))
    growing.lay_out_sources(tmp_path, shards=9)
    for output in (old, fresh):
        cli("convert", "log", "-o", output, *flags, cwd=tmp_path)
    appended, expected = ({e.id: e.replace(index=0) for e in open_episodes(output)} for output in (old, fresh))
    assert appended == expected
    assert before < len(appended) == len(open_episodes(old))
    assert manifest(old)["episodes"] == manifest(fresh)["episodes"]
    # The earlier run did not count rows, so their sum is not known.
    counts = [{"name": entry["name"], "dropped": entry["dropped"]} for entry in manifest(fresh)["filters"]]
    assert manifest(old)["filters"] == counts
    cli("verify", old)


def test_format_2_with_video_takes_an_append(tmp_path):
    old = shutil.copytree(DATA / "format-2" / "lerobot", tmp_path / "old")
    sources = [DATA / "lerobot" / name for name in ("v30_video", "v21_video")]
    cli("convert", *sources, "-o", old, "--format", "lerobot", "--append")
    found, expected = list(open_episodes(old)), [episode for source in sources for episode in open_episodes(source)]
    assert [episode.replace(index=0) for episode in found] == [episode.replace(index=0) for episode in expected]
