"""The stock DirectRunner in both its forms, and portable runners with an external pool of workers."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request

import psutil
import pytest
from services import free_port, serving
from support import EXAMPLE, ROOT, cli, convert, manifest, rows_by_file

from beam_envlog import transforms

CLUSTER = ROOT / "examples" / "flink" / "cluster.py"
FLAGS = ["--where", "num_steps > 15", "--shuffle", "--seed", 5, "--num-shards", 3, "--workers", 8]
WITNESS = """
import os, pathlib, time

def note(episode):
    pathlib.Path(__file__).with_name(f"reader-{os.getpid()}").touch()
    time.sleep(0.05)
    return episode
"""


PLAIN_PIPELINE = """
import pathlib, sys
import apache_beam as beam
from beam_envlog import transforms

pipeline = beam.Pipeline(argv=sys.argv[2:])
episodes = pipeline | transforms.ReadEpisodes(sys.argv[1], num_ranges=4) | transforms.FilterEpisodes("num_steps > 15")
episodes = episodes | beam.Map(lambda episode: episode) | transforms.ToTransitions(2)
episodes | transforms.WriteEpisodesToParquet("out", shuffle=True, num_shards=3)
episodes | transforms.WriteEpisodesToTFRecord("rlds")
episodes | transforms.ComputeStatistics() | beam.Map(lambda s: pathlib.Path("steps").write_text(str(s["steps"])))
result = pipeline.run()
result.wait_until_finish()
print(type(result).__module__)
"""


@pytest.mark.parametrize("form", ["portable_runner", "fn_runner"], ids=["Prism", "Python"])
def test_a_plain_pipeline(form, tmp_path, out):
    # Without a Prism to start, the DirectRunner falls back to Python's. The location keeps it from downloading one.
    location = os.environ["PRISM"] if form == "portable_runner" else tmp_path / "absent"
    command = [sys.executable, "-c", PLAIN_PIPELINE, EXAMPLE, f"--prism_location={location}"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300).strip().endswith(form)
    steps = transforms.FilterEpisodes("num_steps > 15"), transforms.ToTransitions(2)
    local = convert(EXAMPLE, tmp_path / "local", *steps, shuffle=True, num_shards=3)
    assert rows_by_file(out) == rows_by_file(tmp_path / "local")
    assert manifest(out)["filters"] == local["filters"]
    assert int((tmp_path / "steps").read_text()) == manifest(tmp_path / "rlds")["steps"] == local["steps"]


def assert_same_as_local(tmp_path, pool_port, *options):
    (tmp_path / "witness.py").write_text(WITNESS)
    flags = [*FLAGS, "--map", f"{tmp_path}/witness.py:note"]
    pool = ["--environment_type=EXTERNAL", f"--environment_config=127.0.0.1:{pool_port}"]
    there = cli("convert", EXAMPLE, "-o", tmp_path / "there", *flags, "--", *options, *pool)
    readers = len(list(tmp_path.glob("reader-*")))
    here = cli("convert", EXAMPLE, "-o", tmp_path / "here", *flags, "--workers", 2)
    assert len(rows_by_file(tmp_path / "here")) == 3
    assert rows_by_file(tmp_path / "there") == rows_by_file(tmp_path / "here")
    assert there.stdout.splitlines()[:3] == here.stdout.splitlines()[:3]
    return readers


def test_prism_with_external_workers(tmp_path):
    port, prism = free_port(), shutil.copy(os.environ["PRISM"], tmp_path)
    with serving([sys.executable, CLUSTER, "--pool-only", "--pool-port", port], port, tmp_path / "log"):
        assert assert_same_as_local(tmp_path, port, "--runner=PrismRunner", f"--prism_location={prism}")
    assert not [
        process for process in psutil.process_iter(["cmdline"]) if str(prism) in (process.info["cmdline"] or [])
    ]


@pytest.fixture
def flink(tmp_path):
    rest_port, pool_port = free_port(), free_port()
    command = [sys.executable, CLUSTER, "--rest-port", rest_port, "--pool-port", pool_port]
    with serving(command, pool_port, tmp_path / "log") as process:
        yield process, rest_port, pool_port


def test_the_flink_cluster_starts_on_loopback_and_stops(flink):
    process, rest_port, _ = flink
    with urllib.request.urlopen(f"http://127.0.0.1:{rest_port}/overview") as answer:
        assert json.load(answer).items() >= {"taskmanagers": 1, "slots-total": 2, "flink-version": "2.2.1"}.items()
    family = [process, *process.children(recursive=True)]
    addresses = {
        link.laddr.ip for each in family for link in each.net_connections() if link.status == psutil.CONN_LISTEN
    }
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
    process.terminate()
    assert psutil.wait_procs(family, timeout=60)[1] == []


def test_flink_gives_the_same_files_as_a_local_run(flink, tmp_path):
    _, rest_port, pool_port = flink
    options = [
        "--runner=FlinkRunner",
        f"--flink_master=127.0.0.1:{rest_port}",
        "--flink_version=2.2",
        "--parallelism=2",
    ]
    options += [f"--flink_job_server_jar={os.environ['FLINK_JOB_SERVER']}", "--sdk_worker_parallelism=2"]
    assert assert_same_as_local(tmp_path, pool_port, *options) == 2  # both slots read ranges of the one shard
