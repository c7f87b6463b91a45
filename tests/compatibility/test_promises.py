"""Data of released mains keeps opening.

format-1 is from f8e5f46, format-2 from 7d4ce1d, format-2-last from dead380, and format-3 from the first with keys.
"""

import json
import re
import shutil

import oracle
import pyarrow.parquet as pq
import pytest
from compatibility import growing
from support import AS_JSON, DATA, cli, expects, manifest, recorded, rlds

from beam_envlog import open_episodes

both_formats = pytest.mark.parametrize("to", ["parquet", "tfrecord"])


@both_formats
def test_format_1_opens_whole(to):
    oracle.assert_episodes(list(open_episodes(DATA / "format-1" / to)), recorded("jagged"))
    assert {episode.final_step for episode in open_episodes(DATA / "format-1" / to)} == {"filler"}
    cli("verify", *(DATA / "format-1").glob(f"{to}*"))


@pytest.mark.parametrize("release", ["format-2", "format-2-last", "format-3"])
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
def test_format_2_opens_whole(release, name, source, out):
    cli("convert", source, "-o", out)
    assert list(open_episodes(DATA / release / name)) == list(open_episodes(out))
    cli("verify", DATA / release / name)


@pytest.mark.parametrize(("name", "flags"), [("lerobot-2.1", []), ("zarr", ["--drop", "observation/images"])])
def test_the_later_formats_of_format_2_open_whole(name, flags, out):
    cli("convert", DATA / "lerobot" / "v30_video", "-o", out, *flags)
    assert list(open_episodes(DATA / "format-2-last" / name)) == list(open_episodes(out))
    cli("verify", DATA / "format-2-last" / name)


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


@pytest.mark.parametrize("kept", sorted(DATA.glob("format-*/growing/*")), ids=lambda path: "/".join(path.parts[-3::2]))
def test_format_2_takes_an_append(kept, tmp_path):
    name = kept.name
    old = shutil.copytree(kept, tmp_path / "old" / name)
    fresh, flags = tmp_path / "fresh" / name, [*growing.DATASETS[name], "--append"]
    growing.lay_out_sources(tmp_path, shards=4)
    stored, said = list(open_episodes(old)), cli("convert", "log", "-o", old, *flags, cwd=tmp_path).stdout
    # An episode that a filter dropped unread has no key, and so is tried again where its file has a new time.
    assert "Nothing to do" in said or ("format-3" in kept.parts and "what was new, 0 episodes" in said)
    assert list(open_episodes(old)) == stored
    known = {(e.id, e.key, e.split) for e in open_episodes(old)}
    before = len(open_episodes(old))
    growing.lay_out_sources(tmp_path, shards=9)
    cli("convert", "log", "-o", old, *flags, cwd=tmp_path)
    cli("convert", "log", "-o", fresh, *flags, *["--split-by=id"] * ("--split" in flags), cwd=tmp_path)
    appended, expected = ({e.id: e.replace(index=0) for e in open_episodes(output)} for output in (old, fresh))
    assert appended == expected
    assert before < len(appended) == len(open_episodes(old))
    assert known < {(e.id, e.key, e.split) for e in open_episodes(old)}
    for path in old.rglob("*.parquet"):
        if "episode_id" in (rows := pq.ParquetFile(path).read().to_pydict()):
            assert all(rows["key"])
            assert all(source.startswith("../") for source in rows["source"])
    assert not re.search(r'[" ]/\w+/', json.dumps(manifest(old) | {"ledger": "", "files": ""}))
    assert manifest(old)["episodes"] == manifest(fresh)["episodes"]
    counts = manifest(fresh)["filters"]
    if "format-2" in kept.parts:  # That release did not count rows, so their sum is not known.
        counts = [{"name": entry["name"], "dropped": entry["dropped"]} for entry in counts]
    assert manifest(old)["filters"] == counts
    cli("verify", old)


def test_format_2_with_video_takes_an_append(tmp_path):
    old = shutil.copytree(DATA / "format-2" / "lerobot", tmp_path / "old")
    sources = [DATA / "lerobot" / name for name in ("v30_video", "v21_video")]
    cli("convert", *sources, "-o", old, "--format", "lerobot", "--append")
    found, expected = list(open_episodes(old)), [episode for source in sources for episode in open_episodes(source)]
    assert [episode.replace(index=0) for episode in found] == [episode.replace(index=0) for episode in expected]
