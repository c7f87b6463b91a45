"""What real stores do and their emulators do not. A proxy stands in for that."""

import shutil
import signal
import subprocess
import threading
import time

import psutil
import pytest
from proxy import proxy
from support import COMMAND, EXAMPLE, cli, lerobot, minari, recorded

from beam_envlog import DataWarning, open_episodes, write_episodes
from beam_envlog._system import _files, _stores


def test_a_slow_server_side_copy(s3):
    copies = []

    def before(request):
        if "x-amz-copy-source" in request.headers:
            copies.append(request.path)
            time.sleep(15)

    with proxy(s3, before) as uri, pytest.warns(DataWarning, match="Waiting for s3://bucket"):
        write_episodes(open_episodes(EXAMPLE), uri("slow/out"))
    assert (len(open_episodes(s3.uri("slow/out"))), len(copies)) == (100, 2)


def test_a_run_of_503s_ends(gcs, monkeypatch):
    monkeypatch.setattr(_stores, "_RETRY_SECONDS", 2)
    with proxy(gcs, lambda request: 503) as uri, pytest.raises(Exception, match="Retry policy exhausted"):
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


def test_small_shards_take_few_requests_and_few_in_a_row(s3, tmp_path):
    shard = min(recorded("many_shards").glob("2*"))
    for number in range(100):
        shutil.copytree(shard, tmp_path / "log" / f"{shard.name}{number:03d}")
    s3.upload(tmp_path / "log", "small/log")
    spans = []

    def before(request):
        started = time.monotonic()
        time.sleep(0.03)
        spans.append((started, time.monotonic(), request.path))

    with proxy(s3, before) as uri:
        cli("convert", uri("small/log"), "-o", uri("small/out"))
    in_a_row, end = 0, 0
    for started, ended, *_ in sorted(spans):
        in_a_row, end = (in_a_row + 1, ended) if started >= end else (in_a_row, end)
    print(f"{len(spans)} requests, {in_a_row} of them one after another")
    assert len(open_episodes(s3.uri("small/out"))) == 200
    of_shards = sum(shard.name in path for *_, path in spans)
    assert (of_shards <= 6 * 100, len(spans) - of_shards <= 100, in_a_row <= 300) == (True, True, True)


@pytest.mark.parametrize("store", ["s3", "gcs"])
@pytest.mark.parametrize(("source", "to"), [(lerobot("v30_video"), "lerobot"), (minari("reach-v0"), "minari")])
def test_the_trainers_formats_from_store_to_store(store, source, to, request):
    store = request.getfixturevalue(store)
    cli("convert", store.upload(source, f"trainers/{source.name}"), "-o", store.uri(f"trainers/{to}"), "--format", to)
    assert list(open_episodes(store.uri(f"trainers/{to}"))) == list(open_episodes(source))
    cli("verify", store.uri(f"trainers/{to}"), store.uri(f"trainers/{source.name}"))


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
