"""`hf://` sources, against a stand-in. The command runs apart, as huggingface_hub reads its settings on import."""

import json
import shutil

import pytest
from hub import TOKEN, serving
from support import EXAMPLE, cli, lerobot, manifest, snapshot

from beam_envlog import open_episodes, write_episodes


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving() as server:
        settings = {"ENDPOINT": server.endpoint, "HOME": str(tmp_path / "home"), "HUB_CACHE": str(tmp_path / "cache")}
        for name, value in (settings | {"HUB_OFFLINE": "0", "HUB_DISABLE_TELEMETRY": "1", "TOKEN": ""}).items():
            monkeypatch.setenv(f"HF_{name}", value)
        yield server


def videos_in(requests):
    return {path for path in requests if path.endswith(".mp4")}


def test_it_is_listed_once_and_only_the_videos_that_are_needed_are_fetched(hub, out):
    commit = hub.push("lab/v21_video", source := lerobot("v21_video"))
    found, local = (json.loads(cli("inspect", own, "--json").stdout) for own in ("hf://datasets/lab/v21_video", source))
    assert (found["fields"], found["sources"][0]["commit"], videos_in(hub.requests)) == (local["fields"], commit, set())
    hub.requests.clear()
    cli("convert", "hf://datasets/lab/v21_video", "-o", out, "--where", "number == 1", "--workers", 2)
    assert list(open_episodes(out)) == [open_episodes(source)[1].replace(index=0)]
    assert {path.rpartition("/")[2] for path in videos_in(hub.requests)} == {"episode_000001.mp4"}
    assert (hub.requests.count("revision"), hub.requests.count("tree")) == (1, 1)
    assert len(hub.requests) <= 2 * len(snapshot(source))
    assert manifest(out)["options"]["commits"] == {"hf://datasets/lab/v21_video": commit}


def test_a_replay_reads_the_commit_and_an_append_the_newest(hub, tmp_path, out):
    for name, count in (("old", 3), ("new", 5)):
        write_episodes(open_episodes(EXAMPLE)[:count], tmp_path / name / "sub folder")
    hub.push("lab/poles", tmp_path / "old", "a/b")
    job = ["convert", "hf://datasets/lab/poles@a%2Fb/sub*", "-o", out, "--append"]
    cli(*job)
    hub.push("lab/poles", tmp_path / "new", "a/b")
    cli("convert", "--recipe", out, "-o", tmp_path / "replayed"), cli(*job)
    assert [len(open_episodes(own)) for own in (tmp_path / "replayed", out)] == [3, 5]


def test_files_in_the_users_cache_are_read_from_there(hub, tmp_path, out):
    commit = hub.push("lab/v30_video", lerobot("v30_video"))
    shutil.copytree(lerobot("v30_video"), tmp_path / "cache" / "datasets--lab--v30_video" / "snapshots" / commit)
    cli("convert", "hf://datasets/lab/v30_video", "-o", out)
    assert (hub.requests, list(open_episodes(out))) == (["revision", "tree"], list(open_episodes(lerobot("v30_video"))))


def test_a_429_is_waited_for_and_the_token_is_kept_nowhere(hub, monkeypatch, out):
    hub.push("private/poles", EXAMPLE)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.refusals = 2
    result = cli("convert", "hf://datasets/private/poles", "-o", out)
    assert "limit on requests is reached, so this waits" in result.stderr
    assert list(open_episodes(out)) == list(open_episodes(EXAMPLE))
    assert TOKEN not in result.stdout + result.stderr + repr(snapshot(out))


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("hf://datasets/private/poles", "or it is private. Check its name. If it is private, log in"),
        ("hf://datasets/lab/other", "there is no such dataset"),
        ("hf://datasets/gated/poles", "gated. Accept its terms"),
        ("hf://datasets/gated/poles@v9", "no such branch, tag or commit"),
        ("hf://lab/poles", "is hf://datasets/USER/NAME"),
    ],
)
def test_a_dataset_that_cannot_be_had_gets_its_remedy(source, remedy, hub):
    hub.push("private/poles", EXAMPLE), hub.push("gated/poles", EXAMPLE)
    assert remedy in cli("inspect", source, status=2).stderr


def test_it_is_not_written_to(hub):
    assert "the Hub is only read" in cli("convert", EXAMPLE, "-o", "hf://datasets/lab/poles", status=2).stderr
    assert not hub.requests
