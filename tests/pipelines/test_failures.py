"""Each failure is really caused, in real processes."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import COMMAND, EXAMPLE, cli, convert, manifest, recorded, snapshot

from beam_envlog import UsageError, open_episodes
from beam_envlog._system import _files

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

MAPS = """
import os, pathlib, time

def stall(episode):
    pathlib.Path(f"busy-{os.getpid()}").touch()
    time.sleep(600)

def fail(episode):
    return 1 / 0 if episode.index == 99 else time.sleep(600 * (episode.index == 0))

def leave(episode):
    os._exit(3)

def wrong(episode):
    return dict(episode.steps)
"""


@pytest.fixture(autouse=True)
def maps(tmp_path, monkeypatch):
    (tmp_path / "maps.py").write_text(MAPS)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def earlier(out):
    convert(recorded("plain"), out)
    return snapshot(out)


@pytest.fixture
def busy_job(tmp_path, out, earlier):
    """A job that overwrites `earlier`, with both workers stuck in the user's code."""
    flags = ["convert", str(EXAMPLE), "-o", str(out), "--overwrite", "--workers", "2", "--map", "maps:stall"]
    job = psutil.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True, start_new_session=True)
    workers = []
    try:
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("busy-*"))) < 2:
            assert job.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        workers += [psutil.Process(int(path.name[5:])) for path in tmp_path.glob("busy-*")]
        yield job, workers
    finally:
        for process in (job, *workers):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda job, workers: workers[0].kill(), "was killed by SIGKILL"),
        (lambda job, workers: os.killpg(job.pid, signal.SIGINT), "Interrupted by SIGINT"),
        (lambda job, workers: job.terminate(), "Interrupted by SIGTERM"),
    ],
    ids=["killed worker", "Ctrl-C", "SIGTERM"],
)
def test_a_job_ends_at_once_with_one_message_and_leaves_nothing(busy_job, out, earlier, harm, message):
    job, workers = busy_job
    harm(job, workers)
    (line,) = job.communicate(timeout=30)[1].splitlines()
    assert message in line
    assert job.returncode == 1
    assert all(map(is_gone, workers))
    assert snapshot(out) == earlier


def test_a_second_job_is_refused_until_the_first_is_dead(busy_job, out):
    job, workers = busy_job
    second = ("convert", recorded("nested"), "-o", out, "--overwrite")
    assert f"another job is writing here (process {job.pid} " in cli(*second, status=2).stderr
    job.kill()
    job.communicate(timeout=30)  # ends only when the workers, which share the pipe, have gone too
    assert (out / ".beam_envlog").exists()
    cli(*second)
    assert not (out / ".beam_envlog").exists()
    assert all(map(is_gone, workers))


def test_servers_listen_only_in_a_folder_that_other_users_cannot_enter(busy_job):
    assert not busy_job[0].net_connections("inet")
    folders = {os.path.dirname(link.laddr) for link in busy_job[0].net_connections("unix") if link.laddr}
    assert [os.stat(folder).st_mode & 0o777 for folder in folders] == [0o700]


def test_an_exception_in_a_map_shows_its_traceback_while_another_worker_is_busy(out):
    lines = cli("convert", EXAMPLE, "-o", out, "--workers", 2, "--map", "maps:fail", status=1).stderr.splitlines()
    assert lines.pop().startswith("Kept the work on ")
    assert lines[0] == "Traceback (most recent call last):"
    assert lines[1].endswith('maps.py", line 9, in fail')
    assert lines[-2] == "ZeroDivisionError: division by zero"
    assert (
        lines[-1] == f"error: --map maps:fail raised ZeroDivisionError on episode 99 ({open_episodes(EXAMPLE)[99].id})."
    )
    assert os.listdir(out) == [".beam_envlog"]


@pytest.mark.parametrize(("name", "message"), [("leave", "exited with status 3"), ("wrong", "gave dict on episode 0")])
def test_a_map_that_misbehaves(out, name, message):
    (line,) = cli(
        "convert", EXAMPLE, "-o", out, "--workers", 1, "--map", f"maps.py:{name}", status=1
    ).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("flags", [[], ["--format", "tfrecord"], ["--shuffle"], ["--workers", "2"]])
def test_a_write_that_the_system_refuses(out, earlier, flags):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = cli("convert", EXAMPLE, "-o", out, "--overwrite", *flags, status=1, preexec_fn=limit)
    assert result.stderr.startswith(f"error: {out}")
    assert result.stderr.endswith(f"{os.strerror(errno.EFBIG)}. Free some space, or write to another disk.\n")
    assert snapshot(out) == earlier


@pytest.mark.parametrize("flags", [[], ["--format", "tfrecord"], ["--workers", "2"]])
def test_a_full_disk(out, flags):
    """On a file system of 100 kB, which exists only in the job's own mount namespace."""
    out.mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=100k tmpfs "$0"'
    if sys.platform != "linux" or subprocess.run([*mounted, mount, out], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = f'{mount}; "$@"; echo "$?" $(ls -A "$0")'
    result = subprocess.run(
        [*mounted, script, out, *COMMAND, "convert", EXAMPLE, "-o", out, *flags],
        capture_output=True,
        text=True,
        timeout=120,
    )
    (line,) = result.stderr.splitlines()
    assert line.endswith("No space left on device. Free some space, or write to another disk.")
    assert result.stdout == "1\n"


def test_a_folder_that_is_not_empty_is_refused(out, earlier):
    assert "--overwrite" in cli("convert", EXAMPLE, "-o", out, status=2).stderr
    assert snapshot(out) == earlier


def test_overwriting_deletes_only_our_own_files(out):
    convert(EXAMPLE, out, num_shards=3, splits={"a": 0.5, "b": 0.5})
    for name in ("notes.txt", "data/a/notes.txt"):
        (out / name).write_text("mine")
    found = convert(recorded("plain"), out, to="tfrecord", overwrite=True)
    assert set(map(str, snapshot(out))) == {
        "manifest.json",
        "notes.txt",
        "data/a/notes.txt",
        *(f["path"] for f in found["files"]),
    }


@pytest.mark.parametrize("name", ["manifest.json", "data/train/part-00000-of-00001.parquet"])
def test_someone_elses_file_is_never_written_over(out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(UsageError, match="in the way"):
        convert(EXAMPLE, out, overwrite=True)
    assert (out / name).read_text() == "{}"


def test_the_next_run_clears_a_job_that_died_while_publishing(out, earlier, monkeypatch):
    move = _files.move
    with monkeypatch.context() as patch, pytest.raises(Exception, match="division by zero"):
        patch.setattr(_files, "move", lambda old, new, *size: 1 / 0 if "00002-of" in new else move(old, new, *size))
        convert(EXAMPLE, out, num_shards=3, overwrite=True)
    assert "has not finished" in cli("inspect", out, status=2).stderr
    convert(recorded("nested"), out)
    assert set(map(str, snapshot(out))) == {"manifest.json", *(file["path"] for file in manifest(out)["files"])}


def test_an_output_that_overlaps_a_source_is_refused(copy_of, tmp_path):
    log = copy_of("plain", "logs/run")
    (tmp_path / "link").symlink_to(log)
    before = snapshot(log)
    for output in (log, log / "out", log.parent, tmp_path / "link" / "out"):
        assert "overlaps the source" in cli("convert", log, "-o", output, "--overwrite", status=2).stderr
    with pytest.raises(UsageError, match="overlaps"):
        convert(log, log / "out")
    assert snapshot(log) == before
