"""What real stores do and their emulators do not. A proxy stands in for that."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from urllib.parse import unquote, urlsplit

import psutil
import pytest
from proxy import HALF_AN_ANSWER, NO_ANSWER, proxy
from support import COMMAND, DATA, EXAMPLE, cli, lerobot, minari, recorded

from beam_envlog import DataWarning, open_episodes, write_episodes
from beam_envlog._system import _files
from beam_envlog._system.stores import _connections


def test_a_slow_server_side_copy(s3):
    copies = []

    def before(request):
        if "x-amz-copy-source" in request.headers:
            copies.append(request.path)
            time.sleep(15)

    with proxy(s3, before) as uri, pytest.warns(DataWarning, match="Waiting for s3://bucket"):
        write_episodes(open_episodes(EXAMPLE), uri("slow/out"))
    assert (len(open_episodes(s3.uri("slow/out"))), len(copies)) == (100, 2)


def test_a_copy_that_fails_after_answering_200(s3):
    failures = [(200, b"<?xml version='1.0'?><Error><Code>InternalError</Code><Message>Try again.</Message></Error>")]

    def before(request):
        return failures.pop() if failures and "x-amz-copy-source" in request.headers else None

    with proxy(s3, before) as uri:
        write_episodes(open_episodes(EXAMPLE), uri("late_error/out"))
    assert (failures, list(open_episodes(s3.uri("late_error/out")))) == ([], list(open_episodes(EXAMPLE)))


@pytest.mark.parametrize("store", ["minio", "gcs"])
@pytest.mark.parametrize("fault", [503, NO_ANSWER, HALF_AN_ANSWER])
def test_nothing_changes_when_every_request_fails_once(store, fault, request):
    store, failed = request.getfixturevalue(store), set()
    store.upload(EXAMPLE, f"faults/{fault}/log")

    def before(request):
        if (key := (request.command, request.path, request.headers["Range"])) not in failed:
            failed.add(key)
            return fault

    with proxy(store, before) as uri:  # a fault that is taken for damage would lose episodes
        cli("convert", uri(f"faults/{fault}/log"), "-o", uri(f"faults/{fault}/out"), "--skip-damaged")
    assert {"GET", "PUT", "DELETE"} <= {command for command, *_ in failed}
    assert list(open_episodes(store.uri(f"faults/{fault}/out"))) == list(open_episodes(EXAMPLE))


@pytest.mark.parametrize("store", ["minio", "gcs"])
@pytest.mark.parametrize("source", [lerobot("v30_video"), DATA / "format-2" / "parquet"], ids=lambda path: path.name)
def test_a_file_that_is_denied_is_named_and_not_skipped_as_damage(store, source, request, out):
    store = request.getfixturevalue(store)
    store.upload(source, f"denied/{source.name}")
    for table in source.rglob("*.parquet"):
        name = f"denied/{source.name}/{table.relative_to(source)}"

        def before(request, name=name):
            is_content = request.command == "GET" and ("/storage/" not in request.path or "alt=media" in request.path)
            return 403 if is_content and name in unquote(request.path) else None

        with proxy(store, before) as uri:
            message = cli("convert", uri(f"denied/{source.name}"), "-o", out, "--skip-damaged", status=1).stderr
        assert (f"bucket/{name}: " in message, "Check the credentials" in message) == (True, True)


def test_a_listing_that_fails_is_not_taken_for_an_empty_folder(gcs):
    with proxy(gcs, lambda request: 403 if "prefix=" in request.path else None) as uri, pytest.raises(PermissionError):
        _files.kind(uri("unlisted"))


@pytest.mark.filterwarnings("ignore:Waiting for")
def test_s3_is_asked_again_while_it_says_to_slow_down(s3):
    refusals = [503] * 4
    with proxy(s3, lambda request: refusals.pop() if refusals else None) as uri:
        assert _files.kind(uri("absent")) is None


def test_a_run_of_503s_ends(gcs, monkeypatch):
    monkeypatch.setattr(_connections, "_RETRY_SECONDS", 2)
    with proxy(gcs, lambda request: 503) as uri, pytest.raises(OSError, match="Retry policy exhausted"):
        open_episodes(uri("down"))


def test_ctrl_c_ends_the_wait_for_a_store(gcs):
    with proxy(gcs, lambda request: 503) as uri:
        process = subprocess.Popen([*COMMAND, "inspect", uri("down")], stderr=subprocess.PIPE, text=True)
        try:
            assert "Waiting for gs://bucket" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert (process.wait(10), process.stderr.read()) == (1, "error: Interrupted by SIGINT.\n")
        finally:
            process.kill()


def test_ctrl_c_while_a_file_is_replaced_leaves_it_whole(gcs):
    _files.write(gcs.uri("replaced/file"), b"old")
    script = """
import gc, signal, sys, time
from beam_envlog._system import _files
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
try:
    _files.write_atomically(sys.argv[1], b"new", _files.parent(sys.argv[1]))
except KeyboardInterrupt:
    print("interrupted")
time.sleep(2)
gc.collect()  # pyarrow publishes a stream that is dropped
"""

    def before(request):
        if request.command == "POST":  # which begins an upload
            process.send_signal(signal.SIGINT)
            time.sleep(0.5)

    with proxy(gcs, before) as uri:
        process = subprocess.Popen([sys.executable, "-c", script, uri("replaced/file")], stdout=subprocess.PIPE)
        assert process.communicate(timeout=60)[0] == b"interrupted\n"
    assert _files.read(gcs.uri("replaced/file")) in (b"old", b"new")


def test_a_large_file_is_not_replaced_by_some_of_its_parts(minio):
    _files.write(minio.uri("replaced/file"), b"old")
    refusals = [403]

    def before(request):
        return refusals.pop() if refusals and "partNumber=2" in request.path else None

    with proxy(minio, before) as uri, pytest.raises(OSError, match="ACCESS_DENIED"):
        _files.write_atomically(uri("replaced/file"), bytes(25 << 20), uri("replaced"))
    assert _files.read(minio.uri("replaced/file")) == b"old"


def test_secrets_are_taken_as_typed_and_never_shown(minio):
    source = minio.upload(EXAMPLE, "secrets/log").replace("hidden%2Fa%2Bb%3Dc", "hidden/a+b=c")
    assert "100" in cli("inspect", source.replace("s3://", "S3://").replace("bucket/", "bucket//")).stdout
    for wrong, said in [
        (source.replace("a+b", "a+x"), "Check the credentials"),
        (source.replace("@bucket", "@absent"), "Create the bucket"),
    ]:
        message = cli("convert", EXAMPLE, "-o", wrong, status=1).stderr
        assert (f"{_files.shown(wrong)}" in message, said in message, "hidden" in message) == (True, True, False)


@pytest.mark.parametrize("store", ["minio", "gcs"])
def test_names_that_a_uri_would_escape_are_kept(store, request):
    store, name = request.getfixturevalue(store), "names/a+b c%25#ü/t=10:30@x"
    write_episodes(open_episodes(EXAMPLE), store.uri(name))
    assert store.files.get_file_info(f"bucket/{name}/manifest.json").is_file
    assert list(open_episodes(store.uri(name))) == list(open_episodes(EXAMPLE))


def test_workers_take_credentials_from_the_environment(minio):
    uri = urlsplit(minio.upload(EXAMPLE, "variables/log"))
    variables = os.environ | {"AWS_ACCESS_KEY_ID": uri.username, "AWS_SECRET_ACCESS_KEY": unquote(uri.password)}
    source, output = (f"s3://bucket/variables/{name}?{uri.query}" for name in ("log", "out"))
    cli("convert", source, "-o", output, "--workers", 2, env=variables)
    assert list(open_episodes(minio.uri("variables/out"))) == list(open_episodes(EXAMPLE))


def test_writes_wait_for_a_slow_store(s3):
    stalled, go_on, written = threading.Event(), threading.Event(), []

    def before(request):
        if "partNumber" in request.path:
            stalled.set()
            go_on.wait()

    def write(location):
        with _files.create(location) as file:
            written.extend(file.write(bytes(1 << 20)) for _ in range(60))

    with proxy(s3, before) as uri:
        writer = threading.Thread(target=write, args=[uri("stalled/file")])
        writer.start()
        assert stalled.wait(30)
        writer.join(2)
        accepted = len(written)
        go_on.set()
        writer.join()
    assert (accepted <= 20, _files.size(s3.uri("stalled/file"))) == (True, 60 << 20)


def delaying(seconds, spans):
    def before(request):
        started = time.monotonic()
        time.sleep(seconds)
        spans.append((started, time.monotonic(), request.command, request.path))

    return before


def count_in_a_row(spans):
    count, end = 0, 0
    for started, ended, *_ in sorted(spans):
        count, end = (count + 1, ended) if started >= end else (count, end)
    return count


@pytest.mark.parametrize(("store", "for_each_shard"), [("minio", 6), ("gcs", 3)])
def test_small_shards_take_few_requests_and_few_in_a_row(store, for_each_shard, request, tmp_path):
    store = request.getfixturevalue(store)
    shard = min(recorded("many_shards").glob("2*"))
    for number in range(100):
        shutil.copytree(shard, tmp_path / "log" / f"{shard.name}{number:03d}")
    store.upload(tmp_path / "log", "small/log")
    spans = []
    with proxy(store, delaying(0.03, spans)) as uri:
        cli("convert", uri("small/log"), "-o", uri("small/out"))
    in_a_row = count_in_a_row(spans)
    print(f"{len(spans)} requests, {in_a_row} of them one after another")
    assert len(open_episodes(store.uri("small/out"))) == 200
    of_shards = sum(shard.name in path for *_, path in spans)
    assert (of_shards <= for_each_shard * 100, len(spans) - of_shards <= 100, in_a_row <= 200) == (True, True, True)


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_the_parts_of_a_lerobot_dataset_are_published_and_planned_together(minio, version):
    name, spans = f"parts/{version}", []
    flags = ["--format", "lerobot", "--lerobot-version", version, "--fps", 10, "--set", "task='balance'"]
    with proxy(minio, delaying(0.1, spans)) as uri:
        cli("convert", EXAMPLE, "-o", uri(name), *flags, "--num-shards", 24, "--workers", 2)
        published = [span for span in spans if span[2] == "GET" and f"{name}/.beam_envlog/" in span[3]]
        spans.clear()
        assert len(open_episodes(uri(name))) == 100
    planned = [span for span in spans if span[2] == "GET" and "/meta/episodes" in span[3]]
    assert (len(published) >= 2 * 24, count_in_a_row(published) < 24, len(planned) in (1, 2)) == (True, True, True)


@pytest.mark.parametrize("store", ["minio", "s3", "gcs"])
@pytest.mark.parametrize(("source", "to"), [(lerobot("v30_video"), "lerobot"), (minari("reach-v0"), "minari")])
def test_the_trainers_formats_from_store_to_store(store, source, to, request):
    store = request.getfixturevalue(store)
    cli("convert", store.upload(source, f"trainers/{source.name}"), "-o", store.uri(f"trainers/{to}"), "--format", to)
    assert list(open_episodes(store.uri(f"trainers/{to}"))) == list(open_episodes(source))
    cli("verify", store.uri(f"trainers/{to}"), store.uri(f"trainers/{source.name}"))


def test_inspect_reads_the_parts_of_a_dataset_together(minio, out):
    write_episodes(open_episodes(EXAMPLE), out, num_shards=40)
    minio.upload(out, "forty")
    spans = []
    with proxy(minio, delaying(0.05, spans)) as uri:
        assert cli("inspect", uri("forty")).stdout.startswith("100 episodes")
    print(f"{len(spans)} requests, {count_in_a_row(spans)} of them one after another")
    assert count_in_a_row(spans) <= 100


def test_no_port_is_open_while_a_job_runs(tmp_path, out):
    (tmp_path / "slow.py").write_text("import time\ndef wait(e):\n    print('here', flush=True)\n    time.sleep(60)\n")
    process = psutil.Popen(
        [*COMMAND, "convert", EXAMPLE, "-o", out, "--map", f"{tmp_path}/slow.py:wait"], stderr=subprocess.PIPE
    )
    try:
        assert process.stderr.readline().startswith(b"here")
        assert [link for each in (process, *process.children()) for link in each.net_connections("inet")] == []
    finally:
        process.terminate()
        process.wait()
