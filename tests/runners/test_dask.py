"""Beam's Dask runner, on a real scheduler and three worker processes with two threads each."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import network, running, until
from services import BIN, free_port
from support import COMMAND, EXAMPLE, ROOT, cli, manifest, rlds, rows_by_file

import beam_envlog
from beam_envlog import open_episodes

RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"
SLOW = """
import pathlib, time

def note(episode):
    folder = pathlib.Path({folder!r})
    if episode.index == 90 and (folder / "fail").exists():
        raise ValueError("not this one")
    time.sleep(0.3 if (folder / "slow").exists() else 0.02)
    return episode
"""


class Cluster:
    def __init__(self, hosts, folder, stack, variables=None, protocol="tcp"):
        self.hosts, self.folder, self._stack, self._variables = hosts, folder, stack, variables or {}
        self.file = folder / "scheduler.json"
        self.flags = ["--", "--runner=DaskRunner", f"--dask_scheduler_file={self.file}"]
        self._shared = ["--scheduler-file", self.file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self._shared += ["--protocol", protocol]
        scheduler = [BIN / "dask", "scheduler", "--host", hosts[0].address, "--port", 0, *self._shared]
        self.scheduler = self.start(hosts[0], scheduler, "scheduler")

    def start(self, host, words, name, **variables):
        return self._stack.enter_context(
            running(host.command(*words), self.folder / f"{name}.log", **self._variables, **variables)
        )

    def add_worker(self, number, prefix=(), **variables):
        host, preload = self.hosts[number], Path(__file__).with_name("dask_preload.py")
        words = [*prefix, BIN / "dask", "worker", "--host", host.address, "--name", number, "--nthreads", 2]
        words += ["--preload", preload, "--memory-limit", 0, *self._shared]
        return self.start(host, words, f"worker{number}", WATCHED_FOLDER=self.folder, **variables)

    def wait_for_workers(self, count):
        def joined():
            log = (self.folder / "scheduler.log").read_text()
            return log.count("Register worker") - log.count("Remove worker")

        until(lambda: joined() == count)

    def popen(self, *words):
        command = self.hosts[0].command("env", *(f"{name}={value}" for name, value in self._variables.items()), *words)
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=self.folder)

    def run(self, *words, status=0):
        (self.folder / "work").write_text("")
        process = self.popen(*words)
        output, errors = process.communicate(timeout=240)
        assert process.returncode == status, errors
        return subprocess.CompletedProcess(words, status, output, errors)

    def cli(self, *words, status=0):
        return self.run(*COMMAND, *words, *self.flags, status=status)

    def did(self, stage):
        lines = (line.split() for line in (self.folder / "work").read_text().splitlines())
        return [worker for name, worker in lines if name == stage]


@pytest.fixture(scope="module")
def hosts():
    with network(4) as made:
        yield made


@pytest.fixture(scope="module")
def shared_cluster(hosts, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        made = Cluster(hosts, tmp_path_factory.mktemp("dask"), stack)
        for number in (1, 2, 3):
            made.add_worker(number)
        yield made


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.wait_for_workers(3)
    return shared_cluster


@pytest.fixture
def empty_cluster(hosts, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(hosts, tmp_path_factory.mktemp("dask"), stack)


@pytest.fixture
def slow(tmp_path):
    """The flags of a step that takes long enough for every worker to get a share."""
    (tmp_path / "slow.py").write_text(SLOW.format(folder=str(tmp_path)))
    return "--map", f"{tmp_path}/slow.py:note"


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("first", "second")]
    for folder, episodes in zip(folders, (slice(20), slice(20, None))):
        beam_envlog.write_episodes(open_episodes(EXAMPLE)[episodes], folder)
    return folders


def assert_same(there, here):
    assert list(open_episodes(there)) == list(open_episodes(here))
    for key in ("episodes", "filters", "steps"):
        assert manifest(there)[key] == manifest(here)[key]
    assert not list(there.glob(".*"))
    cli("verify", there)


CASES = {
    "parquet": [],
    "tfrecord": ["--format=tfrecord", "--name=cartpole", "--split=train=0.8,val=0.2"],
    "minari": ["--format=minari"],
    "lerobot": ["--format=lerobot", "--fps=50", "--set=task='balance'"],
    "top": ["--dedupe", "--top=30%", "--per=metadata.policy"],
    "shuffle": ["--shuffle", "--seed=3", "--num-shards=7", "--transitions=2"],
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_episodes_of_a_local_run(case, cluster, slow, tmp_path):
    job = ["convert", EXAMPLE, *slow, *CASES[case], "-o"]
    there, here = cluster.cli(*job, tmp_path / "there"), cli(*job, tmp_path / "here")
    assert set(cluster.did("stage")) == {"1", "2", "3"}
    assert len(cluster.did("lay_out")) == 1
    assert_same(tmp_path / "there", tmp_path / "here")
    assert there.stdout.splitlines()[0] == here.stdout.splitlines()[0] and "Time: reading" in there.stdout
    assert there.stderr.replace("there", "here") == here.stderr
    if case == "shuffle":
        assert rows_by_file(tmp_path / "there") == rows_by_file(tmp_path / "here")


def test_video_and_a_recipe(cluster, tmp_path):
    job = ["convert", "--recipe", ROOT / "examples" / "merge" / "recipe.yaml", "--video=lossless", "-o"]
    cluster.cli(*job, tmp_path / "there"), cli(*job, tmp_path / "here")
    assert_same(tmp_path / "there", tmp_path / "here")


def test_appending(cluster, slow, halves, tmp_path):
    first, second = halves
    for run, name in ((cli, "here"), (cluster.cli, "there")):
        run("convert", first, *slow, "-o", tmp_path / name, "--append")
        run("convert", first, second, *slow, "-o", tmp_path / name, "--append")
    assert set(cluster.did("stage")) == {"1", "2", "3"}
    assert_same(tmp_path / "there", tmp_path / "here")


def test_stats_and_diff(cluster, tmp_path):
    there, here = (json.loads(run("stats", EXAMPLE, "--top=50%", "--json").stdout) for run in (cluster.cli, cli))
    assert [there[key] for key in ("steps", "dropped", "suspects")] == [
        here[key] for key in ("steps", "dropped", "suspects")
    ]
    assert there["fields"]["observation"]["mean"] == pytest.approx(here["fields"]["observation"]["mean"])
    cli("convert", EXAMPLE, "-o", tmp_path / "out", "--where=index > 1", "--set=action=1 - action", "--shuffle")
    there, here = (run("diff", EXAMPLE, tmp_path / "out", "--json", status=1).stdout for run in (cluster.cli, cli))
    assert there == here and len(json.loads(there)["changed"]) == 98


@pytest.mark.parametrize("stage", ["begin", "stage", "lay_out", "assemble", "record", "move"])
def test_a_worker_is_killed(stage, cluster, slow, halves, tmp_path):
    """`record` and `move` are the two halves of publishing. It appends, so that there is a dataset to lose."""
    first, second = halves
    flags = [*slow, "--shuffle", "--num-shards=4", "--append", "-o"]
    cli("convert", first, *flags, tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    cli("convert", first, second, *flags, tmp_path / "here")
    (trigger := cluster.folder / f"die-in-{stage}").touch()
    cluster.cli("convert", first, second, *flags, tmp_path / "there")
    assert not trigger.exists()
    assert_same(tmp_path / "there", tmp_path / "here")


def test_ctrl_c_cancels_and_resume_goes_on(cluster, slow, tmp_path):
    job = ["convert", EXAMPLE, *slow, "--workers=24", "--resume", "-o"]
    (tmp_path / "slow").touch(), (cluster.folder / "work").write_text("")
    process = cluster.popen(*COMMAND, *job, tmp_path / "there", *cluster.flags)
    until(lambda: cluster.did("stage"))
    assert "another job is writing here" in cli(*job, tmp_path / "there", status=2).stderr
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Interrupted by SIGINT" in errors and "Go on with --resume" in errors
    assert not cluster.did("lay_out")
    (tmp_path / "slow").unlink()
    kept = re.search(r"Kept the work on (\d+)", errors)[1]
    assert f"Resuming: {kept} of 100" in cluster.cli(*job, tmp_path / "there").stderr
    cli("convert", EXAMPLE, *slow, "-o", tmp_path / "here")
    assert_same(tmp_path / "there", tmp_path / "here")


def test_a_failure_is_one_error_with_its_episode(cluster, slow, tmp_path):
    (tmp_path / "fail").touch()
    errors = cluster.cli("convert", EXAMPLE, *slow, "-o", tmp_path / "out", status=1).stderr
    assert errors.count("error: ") == 1 and "raised ValueError on episode 90" in errors and "distributed" not in errors


OWN_PIPELINE = """
import pathlib, sys
import apache_beam as beam
from beam_envlog import transforms

folder = pathlib.Path(sys.argv[2])
with beam.Pipeline(argv=sys.argv[3:]) as pipeline:
    best = pipeline | transforms.ReadEpisodes(sys.argv[1]) | transforms.TopEpisodes("80%")
    best | "Direct" >> transforms.WriteEpisodesToParquet(folder / "direct")
    mixed = best | beam.Filter(lambda episode: episode.index % 5) | transforms.FilterEpisodes("num_steps > 15")
    sink = transforms.WriteEpisodesToParquet(folder / "mixed", shuffle=True, num_shards=3)
    mixed | transforms.ToTransitions(2) | sink
    mixed | transforms.ComputeStatistics() | beam.Map(lambda own: (folder / "steps").write_text(str(own["steps"])))
    totals = mixed | beam.Map(lambda episode: (episode.metadata["policy"], 1)) | beam.CombinePerKey(sum)
    totals | "Note" >> beam.Map(lambda own: (folder / own[0]).write_text(str(own[1])))
"""


def test_a_pipeline_of_ones_own(cluster, tmp_path):
    for name, flags in {"there": [f"--runner={RUNNER}", cluster.flags[2]], "here": ["--runner=FnApiRunner"]}.items():
        (tmp_path / name).mkdir()
        cluster.run(sys.executable, "-c", OWN_PIPELINE, EXAMPLE, tmp_path / name, *flags)
    for name in ("direct", "mixed"):
        assert_same(tmp_path / "there" / name, tmp_path / "here" / name)
    there, here = (
        {p.name: p.read_text() for p in (tmp_path / own).iterdir() if p.is_file()} for own in ("there", "here")
    )
    assert there == here and len(there) > 1


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("beam.Map(lambda own: own) | transforms.TopEpisodes(3)", "again for each partition"),
        ("beam.Partition(lambda own, count: 0, 2); rest[0], rest[1]", "mixes tagged outputs"),
        ("beam.WindowInto(beam.window.FixedWindows(1))", "has no windows"),
        ("beam.Map(len); pipeline | beam.Impulse()", "has no Impulse"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_sent(rest, cause):
    import apache_beam as beam

    from beam_envlog import transforms

    pipeline = beam.Pipeline(argv=[f"--runner={RUNNER}", f"--dask_client_address=127.0.0.1:{free_port()}"])
    known = {"beam": beam, "transforms": transforms, "pipeline": pipeline, "source": EXAMPLE}
    with pytest.raises(beam_envlog.UsageError, match=cause):
        exec(f"rest = pipeline | transforms.ReadEpisodes(source) | {rest}; pipeline.run()", known)


def test_workers_come_late(empty_cluster, slow, tmp_path):
    (tmp_path / "slow").touch(), (empty_cluster.folder / "work").touch()
    process = empty_cluster.popen(*COMMAND, "convert", EXAMPLE, *slow, "-o", tmp_path / "out", *empty_cluster.flags)
    assert any("Waiting for the first worker" in line for line in process.stderr)
    first = empty_cluster.add_worker(1)
    until(lambda: empty_cluster.did("stage"))
    for process_of_worker in (*first.children(recursive=True), first):  # As when a node is pre-empted.
        process_of_worker.kill()
    assert any("No Dask worker is left" in line for line in process.stderr)
    (tmp_path / "slow").unlink()
    empty_cluster.add_worker(2)
    assert process.wait(120) == 0, process.stderr.read()
    assert list(open_episodes(tmp_path / "out")) == list(open_episodes(EXAMPLE))


def test_a_worker_with_another_build_is_refused(empty_cluster, tmp_path):
    for name in ("", "pipelines", "transforms"):
        module = __import__(f"beam_envlog.{name}".rstrip("."), fromlist=["_"])
        shutil.copytree(module.__path__[0], tmp_path / "other" / "beam_envlog" / name, dirs_exist_ok=True)
    (tmp_path / "other" / "beam_envlog" / "_model" / "_new.py").write_text("CHANGED = True")
    empty_cluster.add_worker(1, PYTHONPATH=tmp_path / "other")
    errors = empty_cluster.cli("convert", EXAMPLE, "-o", tmp_path / "out", status=2).stderr
    assert re.search(r"The Dask worker \S+ has beam_envlog .* Install the same there", errors)
    assert not (tmp_path / "out").exists()


def test_a_store_works_where_no_folder_is_shared(empty_cluster, hosts, tmp_path):
    if not hosts[0].namespace:
        pytest.skip("hiding a folder from the workers needs namespaces")
    cluster, hidden, port = empty_cluster, tmp_path / "hidden", 9000
    (hidden / "data" / "bucket").mkdir(parents=True)
    source = shutil.copytree(rlds("robot"), hidden / "robot")
    server = ["minio", "server", "--address", f"{hosts[0].address}:{port}", "--certs-dir", hidden, hidden / "data"]
    settings = {"ROOT_USER": "key", "ROOT_PASSWORD": "hidden-secret", "UPDATE": "off", "BROWSER": "off"}
    cluster.start(hosts[0], server, "minio", **{f"MINIO_{name}": value for name, value in settings.items()})
    for number in (1, 2, 3):
        cluster.add_worker(number, ["sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "-"])
    cluster.wait_for_workers(3)
    assert f"does not see the source {source}" in cluster.cli("convert", source, "-o", tmp_path / "a", status=2).stderr
    assert "does not see the output" in cluster.cli("convert", EXAMPLE, "-o", hidden / "out", status=2).stderr
    assert not (hidden / "out").exists()

    until(lambda: "API:" in (cluster.folder / "minio.log").read_text())
    uri = f"s3://key:hidden-secret@bucket/{{}}?endpoint_override={hosts[0].address}:{port}&scheme=http&region=us-east-1"
    flags = ["--format=lerobot", "--fps=5", "--video=lossless", "--shuffle"]
    cluster.run(*COMMAND, "convert", source, "-o", uri.format("in"), "--format=tfrecord")
    cluster.cli("convert", uri.format("in"), "-o", uri.format("out"), *flags)
    cli("convert", source, "-o", tmp_path / "here", *flags)
    cluster.run(*COMMAND, "convert", uri.format("out"), "-o", tmp_path / "back")
    assert [(e.id, e.steps["action"].tolist()) for e in open_episodes(tmp_path / "back")] == [
        (e.id, e.steps["action"].tolist()) for e in open_episodes(tmp_path / "here")
    ]
    cluster.run(*COMMAND, "diff", uri.format("out"), tmp_path / "here")


def test_tls_as_the_manual_sets_it_up(hosts, tmp_path):
    commands = re.search(r"```bash\n(openssl .*?)```", (ROOT / "docs" / "runners.md").read_text(), re.DOTALL)[1]
    listed = subprocess.check_output(["bash", "-ec", f"{commands}\nenv"], cwd=tmp_path, text=True)
    variables = dict(line.split("=", 1) for line in listed.splitlines() if line.startswith("DASK_"))
    with contextlib.ExitStack() as stack:
        cluster = Cluster(hosts, tmp_path, stack, variables, "tls")
        cluster.add_worker(1)
        cluster.cli("convert", EXAMPLE, "-o", tmp_path / "out")
        assert json.loads(cluster.file.read_text())["address"].startswith("tls://")
    assert list(open_episodes(tmp_path / "out")) == list(open_episodes(EXAMPLE))
