"""Beam's real Dataflow client, against a GCS emulator and a mock of the service.

Like the service, the mock installs the staged package into an empty environment, and runs the staged graph.
"""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import EXAMPLE, cli, rows_by_file

RUN_GRAPH = """
import sys
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

graph = beam_runner_api_pb2.Pipeline.FromString(open(sys.argv[1], "rb").read())
for environment in graph.components.environments.values():
    environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
    del environment.dependencies[:]
FnApiRunner().run_via_runner_api(graph, PipelineOptions([])).wait_until_finish()
"""


@pytest.fixture
def service(gcs, tmp_path):
    jobs = []

    def execute(job):
        staged = gcs.download(f"tmp/{job['name']}", tmp_path / "staged")
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "worker"], check=True)
        (package,) = staged.rglob("beam_envlog*")
        subprocess.run([tmp_path / "worker" / "bin" / "pip", "install", "-q", package], check=True)
        (tmp_path / "mine.py").unlink()  # the workers have only what was staged
        command = [tmp_path / "worker" / "bin" / "python", "-I", "-c", RUN_GRAPH, next(staged.rglob("pipeline.pb"))]
        return "JOB_STATE_FAILED" if subprocess.run(command).returncode else "JOB_STATE_DONE"

    class Handler(BaseHTTPRequestHandler):
        def answer(self, content):
            body = json.dumps(content).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

        def do_POST(self):
            job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            jobs.append(job | {"id": "job-42", "currentState": "JOB_STATE_RUNNING"})
            self.answer(jobs[-1])
            threading.Thread(target=self.work, args=[jobs[-1]]).start()

        def work(self, job):
            state = "JOB_STATE_FAILED"
            try:
                state = execute(job)
            finally:
                job["currentState"] = state

        def do_GET(self):
            self.answer(jobs[-1] if self.path.partition("?")[0].endswith("job-42") else {})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://localhost:{server.server_port}", jobs
        server.shutdown()


def options(endpoint, name):
    required = ["--project=my-project", "--region=us-central1", f"--temp_location=gs://bucket/tmp/{name}"]
    return [
        "--",
        "--runner=DataflowRunner",
        f"--job_name={name}",
        "--no_auth",
        f"--dataflow_endpoint={endpoint}",
        *required,
    ]


def test_a_job_is_staged_submitted_and_right(service, gcs, tmp_path):
    endpoint, jobs = service
    (tmp_path / "mine.py").write_text("def halve(e):\n    return e.with_steps(reward=e.steps['reward'] / 2)\n")
    flags = ["--where", "num_steps > 15", "--map", "mine:halve", "--shuffle", "--num-shards", 3]
    here = cli("convert", EXAMPLE, "-o", tmp_path / "here", *flags, cwd=tmp_path)
    arguments = [
        gcs.upload(EXAMPLE, "dataflow/log"),
        "-o",
        gcs.uri("dataflow/out"),
        *flags,
        *options(endpoint, "convert"),
    ]
    there = cli("convert", *arguments, cwd=tmp_path, env=os.environ | {"STORAGE_EMULATOR_HOST": gcs.endpoint})
    assert "Submitted job job-42" in there.stderr
    assert there.stdout.partition(" steps (")[0] == here.stdout.partition(" steps (")[0]
    assert rows_by_file(gcs.download("dataflow/out", tmp_path / "there")) == rows_by_file(tmp_path / "here")
    assert any(package["name"].endswith(".whl") for package in jobs[0]["environment"]["workerPools"][0]["packages"])


@pytest.mark.parametrize(
    ("change", "message"), [("--region=", "--region=us-central1"), ("--temp_location=/tmp", "gs://")]
)
def test_options_are_checked_before_anything_is_uploaded(service, gcs, change, message):
    endpoint, jobs = service
    arguments = [gcs.uri("dataflow/log"), "-o", gcs.uri("refused"), *options(endpoint, "refused"), change]
    assert (
        message in cli("convert", *arguments, status=2, env=os.environ | {"STORAGE_EMULATOR_HOST": gcs.endpoint}).stderr
    )
    assert not jobs
    assert {gcs.files.get_file_info(f"bucket/{name}").type.name for name in ("tmp/refused", "refused")} == {"NotFound"}


def test_a_template_for_arm_workers(service, gcs, tmp_path):
    endpoint, jobs = service
    more = ["--template_location=gs://bucket/templates/one", "--machine_type=t2a-standard-4"]
    arguments = [
        gcs.upload(EXAMPLE, "template/log"),
        "-o",
        gcs.uri("template/out"),
        *options(endpoint, "template"),
        *more,
    ]
    assert (
        "Wrote the template"
        in cli("convert", *arguments, env=os.environ | {"STORAGE_EMULATOR_HOST": gcs.endpoint}).stdout
    )
    template = (gcs.download("templates", tmp_path) / "one").read_text()
    assert (jobs, ".tar.gz" in template, ".whl" in template) == ([], True, False)
