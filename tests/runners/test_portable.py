"""The stock DirectRunner in both its forms, and portable runners with an external pool of workers."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest
from services import free_port, serving
from support import EXAMPLE, ROOT, cli, convert, manifest, rlds, rows_by_file

from beam_envlog import open_episodes, transforms
from beam_envlog.errors import JobError
from beam_envlog.pipelines._failures import Interrupted
from beam_envlog.pipelines._runners import _cluster

CLUSTER = ROOT / "examples" / "flink" / "cluster.py"
FLAGS = ["--where", "num_steps > 15", "--shuffle", "--seed", 5, "--num-shards", 3, "--workers", 8]
WITNESS = """
import os, pathlib, time

def note(episode):
    pathlib.Path(__file__).with_name(f"reader-{os.getpid()}").touch()
    time.sleep(0.05)
    print("more than a pipe holds" * 200)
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
    assert there.stdout.partition(" steps (")[0] == here.stdout.partition(" steps (")[0]
    return readers


def test_prism_with_external_workers(tmp_path):
    port, prism = free_port(), shutil.copy(os.environ["PRISM"], tmp_path)
    with serving([sys.executable, CLUSTER, "--pool-only", "--pool-port", port], port, tmp_path / "log"):
        assert assert_same_as_local(tmp_path, port, "--runner=PrismRunner", f"--prism_location={prism}")
    assert not [
        process for process in psutil.process_iter(["cmdline"]) if str(prism) in (process.info["cmdline"] or [])
    ]


FAILING = """
import pathlib

def note(episode):
    folder = pathlib.Path(__file__).parent
    if episode.index == 90 and not (folder / "mended").exists():
        raise ValueError("not yet")
    with open(folder / "seen", "a") as file:
        print(episode.index, file=file)
    return episode
"""


def test_lerobot_and_resuming_on_external_workers(tmp_path, out):
    port, prism = free_port(), shutil.copy(os.environ["PRISM"], tmp_path)
    there = [
        "--",
        "--runner=PrismRunner",
        f"--prism_location={prism}",
        "--environment_type=EXTERNAL",
        f"--environment_config=127.0.0.1:{port}",
    ]
    (tmp_path / "failing.py").write_text(FAILING)
    robot = ["convert", rlds("robot"), "--format", "lerobot", "--fps", 5, "--video", "lossless", "--workers", 2, "-o"]
    job = ["convert", EXAMPLE, "-o", out, "--map", f"{tmp_path}/failing.py:note", "--resume"]
    with serving([sys.executable, CLUSTER, "--pool-only", "--pool-port", port], port, tmp_path / "log"):
        cli(*robot, tmp_path / "there", *there)
        assert "Go on with --resume" in cli(*job, "--workers", 1, status=1).stderr
        (tmp_path / "seen").rename(tmp_path / "mended")
        cli(*job, *there)
    cli(*robot, tmp_path / "here")
    assert list(open_episodes(tmp_path / "there")) == list(open_episodes(tmp_path / "here"))
    assert list(open_episodes(out)) == list(open_episodes(EXAMPLE))
    assert 10 <= len((tmp_path / "seen").read_text().split()) < 50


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


JAVA_JOB = """
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;

public class Job {
    public static void main(String[] given) {
        TableEnvironment tables = TableEnvironment.create(Configuration.fromMap(java.util.Map.of(
            "execution.target", "remote", "rest.address", given[0], "rest.port", given[1], "pipeline.name", given[2])));
        tables.executeSql("CREATE TABLE a (x STRING) WITH ('connector' = 'datagen', 'rows-per-second' = '5')");
        tables.executeSql("CREATE TABLE b (x INT) WITH ('connector' = 'blackhole')");
        tables.executeSql("INSERT INTO b SELECT " + given[3] + " FROM a");
        System.exit(0);
    }
}
"""


class SqlJob:
    """Stands in for a Beam pipeline, whose Flink runner may not be at hand. The job on the cluster is a real one."""

    state, _job_id = "RUNNING", None

    def __init__(self, rest_port, folder, query, ending):
        self._url, self._folder, self._query, self._ending = f"127.0.0.1:{rest_port}", folder, query, ending
        self.cluster = _cluster.choose(["--runner=FlinkRunner", f"--flink_master={self._url}"], [], False)

    def run(self):
        cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME", pathlib.Path.home() / ".cache"))
        (self._folder / "Job.java").write_text(JAVA_JOB)
        jars = next(cache.glob("beam_envlog/flink-*/lib/*/site-packages/pyflink/lib")) / "*"
        arguments = [*self._url.split(":"), self.cluster._flink.name, self._query]
        subprocess.run(["java", "-cp", jars, self._folder / "Job.java", *arguments], check=True, timeout=200)
        return self

    def reaches(self, state):
        for _ in range(240):
            with urllib.request.urlopen(f"http://{self._url}/jobs/overview") as answer:
                if [
                    job
                    for job in json.load(answer)["jobs"]
                    if (job["name"], job["state"]) == (self.cluster._flink.name, state)
                ]:
                    return True
            time.sleep(0.25)
        return False

    def wait_until_finish(self):
        assert self.reaches(self._ending[0])
        raise self._ending[1]


def test_flink_is_asked_to_cancel_and_for_the_cause_of_a_failure(flink, tmp_path):
    endless = SqlJob(flink[1], tmp_path, "CHAR_LENGTH(x)", ("RUNNING", Interrupted(signal.SIGINT.name)))
    with pytest.raises(Interrupted, match="Cancelled the Flink job"):
        endless.cluster.run(endless)
    assert endless.reaches("CANCELED")
    failing = SqlJob(flink[1], tmp_path, "CAST(x AS INT)", ("FAILED", RuntimeError("failed in state FAILED")))
    with pytest.raises(JobError) as caught:
        failing.cluster.run(failing)
    assert "NumberFormatException" in caught.value.details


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
