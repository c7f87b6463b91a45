"""`hf://` sources, against a stand-in. The command runs apart, as huggingface_hub reads its settings on import."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
from formats import raw
from formats.handmade import build
from hub import STALL, TOKEN, serving
from support import EXAMPLE, cli, lerobot, manifest, python, recorded, rlds, snapshot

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
    assert [hub.requests.count(kind) for kind in ("refs", "revision", "tree")] == [1, 1, 1]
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


def cache(hub, tmp_path, name, source, of="cache", revision="main"):
    commit, folder = hub.push(name, source, revision), tmp_path / of / f"datasets--{name.replace('/', '--')}"
    shutil.copytree(source, folder / "snapshots" / commit)
    (folder / "refs").mkdir()
    (folder / "refs" / revision).write_text(commit)
    return folder, commit


@pytest.mark.parametrize("of", ["cache", "home/lerobot/hub"])
def test_files_in_the_users_caches_are_read_from_there(of, hub, tmp_path, out):
    cache(hub, tmp_path, "lab/v30_video", source := lerobot("v30_video"), of)
    cli("convert", "hf://datasets/lab/v30_video", "-o", out)
    assert (hub.requests, list(open_episodes(out))) == (["refs", "revision", "tree"], list(open_episodes(source)))


def test_offline_a_cached_dataset_is_read_and_a_part_of_one_is_not(hub, tmp_path, out, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder, commit = cache(hub, tmp_path, "lab/v21_video", source := lerobot("v21_video"), "home/lerobot/hub", "v2.1")
    for name in ("hf://datasets/lab/v21_video", f"hf://datasets/lab/v21_video@{commit}"):
        cli("convert", name, "-o", out, "--overwrite")
        assert list(open_episodes(out)) == list(open_episodes(source))
    cache(hub, tmp_path, "lab/untagged", source)
    assert "name hf://datasets/lab/untagged@main." in cli("inspect", "hf://datasets/lab/untagged").stderr
    assert "cache lacks this" in cli("inspect", "hf://datasets/lab/v21_video@main", status=2).stderr
    next(folder.rglob("episode_000001.parquet")).unlink()
    assert cli("convert", name, "-o", out, "--overwrite", status=1).stderr.count("episode_000001.parquet") == 1

    raw.aloha(tmp_path / "aloha")
    folder, commit = cache(hub, tmp_path, "lab/aloha", tmp_path / "aloha")
    assert "whether your cache has all" in cli("inspect", "hf://datasets/lab/aloha", status=2).stderr
    files = {own.name: {"size": own.stat().st_size, "blob_id": own.name} for own in (tmp_path / "aloha").iterdir()}
    (folder / "trees").mkdir()
    (folder / "trees" / f"{commit}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert f"{len(files)} episodes" in cli("inspect", "hf://datasets/lab/aloha").stdout
    next(folder.rglob("episode_1.hdf5")).unlink()
    assert "episode_1.hdf5: HF_HUB_OFFLINE is set" in cli("inspect", "hf://datasets/lab/aloha", status=2).stderr
    assert not hub.requests


def test_a_lerobot_dataset_is_read_at_its_tag_and_any_other_at_main(hub, tmp_path, out):
    commit = hub.push("lab/arm", build(tmp_path / "tagged", lengths=(3, 4)), "v3.0")
    hub.push("lab/arm", build(tmp_path / "newest", lengths=(3, 4, 5)))
    result = cli("convert", "hf://datasets/lab/arm", "-o", out)
    assert "its tag v3.0 is read, as LeRobot does" in result.stderr
    assert (f"was read at v3.0 ({commit[:12]})" in result.stdout + result.stderr, len(open_episodes(out))) == (True, 2)
    result = cli("inspect", "hf://datasets/lab/arm@main")
    assert ("3 episodes" in result.stdout, "Revision: main (" in result.stdout, result.stderr) == (True, True, "")
    hub.push("lab/poles", recorded("plain"), "v3.0"), hub.push("lab/poles", EXAMPLE)
    assert "100 episodes" in cli("inspect", "hf://datasets/lab/poles").stdout


@pytest.mark.parametrize(("path", "pages"), [("a/wanted", 1), ("a/wanted/episode_1.hdf5", 2), ("a/want*", 3)])
def test_only_the_folder_that_is_named_is_listed(path, pages, hub, tmp_path):
    (tmp_path / "all/a").mkdir(parents=True), (tmp_path / "all/others").mkdir()
    raw.aloha(tmp_path / "all/a/wanted")
    for number in range(100):
        (tmp_path / f"all/others/{number}.mp4").touch()
    hub.page = 10
    hub.push("lab/all", tmp_path / "all")
    found = json.loads(cli("inspect", f"hf://datasets/lab/all/{path}", "--json").stdout)
    assert (found["episodes"], hub.requests.count("tree")) == (1 if "episode" in path else 4, pages)


def test_every_page_is_listed_though_one_fails_and_one_stalls(hub, out):
    hub.page, hub.faults = 3, {2: 503, 4: STALL}
    hub.push("lab/v21_video", lerobot("v21_video"))
    code = f"""if True:
        import beam_envlog._system.stores._hub_client as client
        from beam_envlog import open_episodes, write_episodes
        client._SILENT_SECONDS = 0.3
        write_episodes(open_episodes("hf://datasets/lab/v21_video"), {str(out)!r})"""
    python("-c", code)
    assert (list(open_episodes(out)), hub.faults) == (list(open_episodes(lerobot("v21_video"))), {})
    assert hub.connections < len(hub.requests)


def test_a_large_file_is_resolved_once_and_again_when_its_address_expires(hub, tmp_path, out):
    (tmp_path / "set").mkdir()
    with h5py.File(tmp_path / "set/episode_0.hdf5", "w") as file:
        frames = np.random.default_rng(0).integers(0, 256, (40, 240, 320, 3), np.uint8)
        file.create_dataset("observations/images/top", data=frames, chunks=(1, 240, 320, 3))
        file["observations/qpos"], file["action"] = np.zeros((2, 40, 14), "f4")
    hub.push("private/set", tmp_path / "set")
    for uses, resolved in ((1000, range(1, 2)), (2, range(2, 20))):
        hub.requests.clear()
        hub.uses_of_an_address = uses
        cli("convert", "hf://datasets/private/set", "-o", out, "--overwrite", env=os.environ | {"HF_TOKEN": TOKEN})
        assert hub.requests.count("episode_0.hdf5") in resolved
        assert np.array_equal(open_episodes(out)[0].steps["observation"]["images"]["top"], frames)
    assert (hub.storage.served > 2, hub.storage.saw_a_token) == (True, False)


def test_a_worker_on_another_machine_lists_nothing(hub, tmp_path):
    (folder := tmp_path / "all").mkdir()
    raw.aloha(folder / "aloha"), raw.replay_buffer(folder / "a.zarr"), raw.replay_buffer(folder / "b.zarr.zip")
    raw.dreamer(folder / "dreamer")
    copied = {"log": recorded("plain"), "v3": lerobot("v30_video"), "v2": lerobot("v21_video"), "rlds": rlds("robot")}
    for name, source in copied.items():
        shutil.copytree(source, folder / name)
    write_episodes(open_episodes(EXAMPLE)[:3], folder / "ours")
    names = sorted(own.name for own in folder.iterdir())
    hub.push("lab/all", folder)
    start = "import pickle, pathlib; from beam_envlog import open_episodes as of; file = pathlib.Path('planned');"
    sources = [f"hf://datasets/lab/all/{name}" for name in names]
    python("-c", f"{start} file.write_bytes(pickle.dumps(list(map(of, {sources}))))", cwd=tmp_path)
    hub.requests.clear()
    compared = f"zip(pickle.loads(file.read_bytes()), {names})"
    python(
        "-c", f"{start} assert all(list(own) == list(of(f'all/{{name}}')) for own, name in {compared})", cwd=tmp_path
    )
    assert hub.requests
    assert not {"refs", "revision", "tree"} & set(hub.requests)


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(401, "invalid or has expired"), (402, "allowance is used up"), (403, "Give your token the permission")],
)
def test_a_refusal_of_a_token_gets_its_remedy(status, remedy, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.push("lab/poles", EXAMPLE)
    hub.faults = dict.fromkeys(range(3, 99), status)
    assert remedy in cli("inspect", "hf://datasets/lab/poles", status=2 if status == 401 else 1).stderr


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
