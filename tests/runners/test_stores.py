"""Object stores, on MinIO, moto and gcp-storage-emulator."""

import json
import shutil
import subprocess
import sys

import oracle
import pytest
from read.test_samples import LOCATED, check
from support import EXAMPLE, ROOT, cli, convert, manifest, recorded, rows_by_file, snapshot, table

from beam_envlog import open_episodes, reader


@pytest.fixture(params=["minio", "s3", "gcs"])
def store(request):
    return request.getfixturevalue(request.param)


def test_from_store_to_store_on_two_workers(store, out):
    source = store.upload(recorded("late_keys"), "plain/my log")
    cli("convert", source, "-o", store.uri("plain/out"), "--workers", 2)
    store.download("plain/out", out)
    oracle.assert_tables(table(out), table(out, "episodes"), recorded("late_keys"))
    assert set(map(str, snapshot(out))) == {"manifest.json", *(file["path"] for file in manifest(out)["files"])}
    assert "hidden" not in json.dumps(manifest(out)) + str(table(out, "episodes")["source"])
    assert "--overwrite" in cli("convert", source, "-o", store.uri("plain/out"), status=2).stderr


def test_resharding_overwriting_and_replayed_bundles(store, tmp_path):
    flags = ["--where", "num_steps > 15", "--shuffle", "--num-shards", 3, "--workers", 2, "--overwrite"]
    source, output = store.upload(EXAMPLE, "again/log"), store.uri("again/out")
    cli("convert", source, "-o", output, "--format", "tfrecord")
    assert list(open_episodes(output)) == list(open_episodes(EXAMPLE))
    cli("convert", source, "-o", output, *flags, "--", "--direct_runner_bundle_repeat=1")
    cli("convert", EXAMPLE, "-o", tmp_path / "local", *flags)
    copy = store.download("again/out", tmp_path / "copy")
    assert rows_by_file(copy) == rows_by_file(tmp_path / "local")
    assert snapshot(copy).keys() == snapshot(tmp_path / "local").keys()
    assert list(open_episodes(output)) == list(open_episodes(copy))


def test_every_command_and_globs(store, tmp_path):
    for name in ("plain", "abandoned", "nested"):
        store.upload(recorded(name), f"commands/{'skip' if name == 'nested' else 'run'}-{name}")
    pattern = store.uri("commands/run-*")
    assert json.loads(cli("inspect", pattern, "--json").stdout)["episodes"] == 11
    assert cli("verify", pattern).stdout.count(": ok") == 2
    assert json.loads(cli("stats", pattern, "--json", "--report", store.uri("page/index.html")).stdout)["steps"] == 51
    assert "11 episodes" in (store.download("page", tmp_path) / "index.html").read_text()
    assert len(reader.Reader(store.uri("commands/run-plain")).episodes[1][:]) == 9
    missing = cli("inspect", store.uri("absent"), status=2).stderr
    assert "bucket/absent: no such folder" in missing
    assert "hidden" not in missing


@pytest.mark.parametrize("form", ["log", "parquet", "tfrecord"])
def test_requests_do_not_grow_with_episodes(s3, tmp_path, form, single_blocks):
    folder = EXAMPLE if form == "log" else tmp_path / form
    if form != "log":
        convert(EXAMPLE, folder, to=form)
    source, before = s3.upload(folder, f"count/{form}"), s3.requests()
    single_blocks.clear()
    assert len(list(open_episodes(source))) == 100 == len(single_blocks)
    assert 0 < s3.requests() - before <= 25


@pytest.mark.parametrize("name", ["h264-reordered", "rlds-jpeg", "minari-jpeg"])
def test_samples_from_a_store(minio, s3, name, tmp_path):
    folder = LOCATED[name](tmp_path / "a")
    check(open_episodes(minio.upload(folder, f"samples/{name}")), cache_bytes=0)
    samples = open_episodes(s3.upload(folder, f"samples/{name}")).samples(["observation"], cache_bytes=0)
    list(samples)
    before = s3.requests()
    assert len(list(samples.batches(4, epochs=1))) == len(samples) // 4
    assert s3.requests() - before <= 2 * len(samples)


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
@pytest.mark.parametrize("mode", ["first", "overwrite", "append"])
def test_a_stop_at_any_request_of_publishing_loses_nothing(s3, to, mode, tmp_path):
    command = [
        sys.executable,
        ROOT / "tests" / "write" / "stopping.py",
        tmp_path,
        s3.uri(f"stop/{to}/{mode}"),
        to,
        mode,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert set(json.loads(result.stdout)) == {"new", "refusal"} | (set() if mode == "first" else {"old"})


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", ["aloha", "maniskill", "a.zarr", "a.zarr.zip", "dreamer", "reader"])
def test_raw_recordings_on_a_store(kind, minio, tmp_path, out):
    from formats import raw

    (folder := tmp_path / kind).mkdir()
    if kind == "reader":
        shutil.copytree(ROOT / "examples" / "jpeg_folders", folder, dirs_exist_ok=True)
    else:
        raw.replay_buffer(folder / kind) if "zarr" in kind else getattr(raw, kind)(folder)
    pattern, reader = ("/run_*", f"{ROOT}/examples/jpeg_folders.py:read") if kind == "reader" else ("", None)
    minio.upload(folder, f"raw/{kind}")
    cli("convert", minio.uri(f"raw/{kind}{pattern}"), "-o", out, *["--reader", reader] * bool(reader))
    assert list(open_episodes(out)) == list(open_episodes(f"{folder}{pattern}", reader=reader))


def test_a_file_is_no_output_folder(store):
    store.upload(recorded("plain"), "taken")
    assert "this is a file" in cli("convert", EXAMPLE, "-o", store.uri("taken/metadata.riegeli"), status=2).stderr
