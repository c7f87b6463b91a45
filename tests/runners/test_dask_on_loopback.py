"""What Dask's workers are asked of each kind of source, and the example for SLURM with a stand-in for its commands."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from support import DATA, EXAMPLE, RECORDED, ROOT, lerobot, minari, rlds

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog.pipelines._runners import _dask_checks

raw = runpy.run_path(str(ROOT / "tests" / "formats" / "raw.py"))
COPIED = {
    "log": RECORDED / "envlogger-1.2" / "many_shards",
    "rlds": rlds("robot"),
    "lerobot 3.0": lerobot("v30_video"),
    "lerobot 2.1": lerobot("v21_video"),
    "minari": minari("reach-v0"),
    "parquet": DATA / "format-2" / "parquet",
}
MADE = {
    "aloha": raw["aloha"],
    "maniskill": raw["maniskill"],
    "dreamer": raw["dreamer"],
    "chunks": raw["dreamer_chunks"],
    "ogbench": lambda folder: raw["ogbench"](folder / "maze.npz"),
    "zarr": lambda folder: raw["replay_buffer"](folder / "buffer.zarr"),
    "zarr 3": lambda folder: raw["replay_buffer"](folder / "buffer.zarr", version=3),
    "our zarr": lambda folder: write_episodes(open_episodes(EXAMPLE), folder / "buffer.zarr", format="zarr"),
    "reader": lambda folder: (folder / "steps").write_bytes(bytes(100_000)),
}
# A job runs at once, on this machine, and its number is that of its process.
SBATCH = """#!/bin/sh
bash -c "exec $(grep dask_worker "$1")" >> workers.log 2>&1 < /dev/null &
echo "Submitted batch job $!"
"""
SCANCEL = '#!/bin/sh\nkill "$1"\n'


@pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
@pytest.mark.parametrize("kind", [*COPIED, *MADE])
def test_a_worker_passes_if_it_sees_the_source_and_only_then(kind, tmp_path):
    (folder := tmp_path / "source").mkdir()
    shutil.copytree(COPIED[kind], folder, dirs_exist_ok=True) if kind in COPIED else MADE[kind](folder)
    reader = (lambda path: Episode({"action": [1, 2]})) if kind == "reader" else None
    needs = _dask_checks.needs_of([open_episodes(folder, reader=reader).__plan__()[0]], None)
    assert _dask_checks.problem(needs) == ""
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        path.write_bytes(b"")
    assert _dask_checks.problem(needs).startswith("has other files under the source")
    for path in files:
        path.unlink()
    assert _dask_checks.problem(needs).startswith("does not see the source")


def test_the_example_for_slurm_works_over_tls_and_leaves_no_key(tmp_path):
    pytest.importorskip("dask_jobqueue")
    (commands := tmp_path / "bin").mkdir()
    for name, script in (("sbatch", SBATCH), ("scancel", SCANCEL)):
        (commands / name).write_text(script)
        (commands / name).chmod(0o755)
    source = raw["replay_buffer"](tmp_path / "buffer.zarr")
    command = [sys.executable, ROOT / "examples" / "on_slurm.py", "lo", source, "--shuffle", "-o", "out"]
    variables = os.environ | {"PATH": f"{commands}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert {own.id: own.num_steps for own in open_episodes(tmp_path / "out")} == {
        own.id: own.num_steps for own in open_episodes(source)
    }
    log = (tmp_path / "workers.log").read_text()
    assert "Registered to" in log and set(re.findall(r"(\w+://[\d.]+):\d+", log)) == {"tls://127.0.0.1"}
    assert {path.name for path in tmp_path.iterdir()} == {"bin", "buffer.zarr", "out", "workers.log"}
