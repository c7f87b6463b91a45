"""The single files that commands write are replaced whole."""

import os
import stat
import subprocess
import sys

import pytest
from support import COMMAND, EXAMPLE, cli

from beam_envlog._system import _files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses links, modes and limits of POSIX")
SAVE = ["convert", EXAMPLE, "-o", "out", "--dry-run", "--save-recipe"]


def fill_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))


def test_a_full_disk_leaves_the_earlier_recipe_and_nothing_else(tmp_path):
    (tmp_path / "mine.yaml").write_text("sources: earlier\n")
    flags = ["mine.yaml", "--where", "num_steps > 1" + " + 0" * 20]
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would cut its own cached files short.
    result = cli(*SAVE, *flags, cwd=tmp_path, preexec_fn=fill_disk, env=variables, status=1)
    assert "mine.yaml: File too large" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.yaml": "sources: earlier\n"}


def test_stats_never_writes_into_an_earlier_file(tmp_path):
    """A second name for each earlier file shows whether it was written into, as a full disk would then ruin it."""
    for name in ("report", "suspects", "openpi"):
        (tmp_path / name).write_text("earlier")
        os.link(tmp_path / name, tmp_path / f"{name}.old")
    for flags in (["--report", "report", "--suspects", "suspects"], ["--openpi", "openpi"]):
        cli("stats", EXAMPLE, "--episodes", ":3", "--workers", 1, *flags, cwd=tmp_path)
    kept = {path.name for path in tmp_path.iterdir() if path.read_text() == "earlier"}
    assert kept == {"report.old", "suspects.old", "openpi.old"}


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_stays_and_its_file_keeps_its_mode(tmp_path, exists):
    (tmp_path / "usual").touch()
    if exists:
        (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    _files.replace(str(tmp_path / "link"), b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "real").stat().st_mode == (0o100600 if exists else (tmp_path / "usual").stat().st_mode)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        _files.replace(str(pipe), b"new")
        assert reader.read() == b"new" and stat.S_ISFIFO(pipe.stat().st_mode)


def test_stdout_is_added_to_although_it_is_a_file(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as file:
        subprocess.run([*COMMAND, *SAVE, "/dev/stdout"], stdout=file, cwd=tmp_path, check=True)
    assert log.read_text().startswith("earlier\n") and "sources:\n" in log.read_text() and "Ranges" in log.read_text()
