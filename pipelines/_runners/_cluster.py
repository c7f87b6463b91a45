"""Runs a pipeline on the runner that the options after `--` name."""

import contextlib
import importlib.util
import json
import logging
import re
import tempfile
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._write._job import Job
from beam_envlog.errors import JobError, RefusedJobError, UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._failures import Interrupted
from beam_envlog.pipelines._runners import _local
from beam_envlog.pipelines._runners._dask_cluster import DaskCluster

_BRINGS_THE_PACKAGE = ("sdk_container_image", "worker_harness_container_image")
_ARM_MACHINE = re.compile(r"(t2a|c4a|n4a|a4x)-", re.IGNORECASE)
_OUR_ERROR = re.compile(r"beam_envlog\.([\w.]*Error): (.*?)(?: \[while running .*)?$", re.MULTILINE)
_FLINK_TIMEOUT_SECONDS = 5
_ENDED_ON_FLINK = ("FINISHED", "FAILED", "CANCELED")


def choose(
    beam_options: Sequence[str], locations: Sequence[str], runs_user_code: bool
) -> "Cluster | DaskCluster | None":
    """Checks the options. Returns None for a run on this machine's own workers."""
    if not beam_options:
        return None
    if any(word.endswith("DaskRunner") for word in beam_options):
        _local.import_beam(runs_user_code)
    from apache_beam.options.pipeline_options import PipelineOptions

    if not beam_options[0].startswith("-"):
        raise UsageError(
            f"Only Beam's options, such as --runner=FlinkRunner, go after --. Put {beam_options[0]} before it."
        )
    options = PipelineOptions(list(beam_options))
    runner = options.get_all_options().get("runner")
    if runner is None or runner.lower() in ("fnapi", "fnapirunner"):
        return None
    if "dask" in runner.lower():
        from beam_envlog.pipelines._runners._beam_internals import RememberingOptions

        return DaskCluster(RememberingOptions(list(beam_options)))
    return Cluster(runner, options, locations)


class Cluster:
    is_detached = True  # Its job can outlive this process.

    def __init__(self, runner: str, options: Any, locations: Sequence[str]) -> None:
        from apache_beam.runners.runner import create_runner

        self.runner, self._options = runner, options
        self.may_be_running = False
        self._is_dataflow = "dataflow" in runner.lower()
        given = options.get_all_options()
        self.template: str | None = given.get("template_location") if self._is_dataflow else None
        self.hashed_slots = max(int(given.get("parallelism") or 1), 1) if "flink" in runner.lower() else None
        self._flink = _flink_job_of(options) if self.hashed_slots else None
        if self._is_dataflow:
            _check_dataflow(given, locations)
        try:
            create_runner(runner)
        except (ValueError, ImportError) as error:
            raise UsageError(f"--runner={runner}: {error}") from None

    @property
    def shared_folder(self) -> str | None:
        """One that the workers and this process can both reach, if the options name it."""
        return self._options.get_all_options().get("temp_location") or None

    def slots(self) -> int | None:
        return self.hashed_slots

    def check(self, plans: Sequence[Plan], job: Job | None = None) -> None:
        """Its workers cannot be asked anything before the job has started."""

    @contextlib.contextmanager
    def pipeline(self) -> Iterator[Any]:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PortableOptions, SetupOptions

        from beam_envlog.pipelines._runners._packaging import build_package

        handler = logging.StreamHandler()
        handler.setLevel(logging.WARNING)
        logging.getLogger("apache_beam.runners.dataflow").addHandler(handler)
        setup, given = self._options.view_as(SetupOptions), self._options.get_all_options()
        setup.save_main_session = False  # The main module is only this command.
        packages = setup.extra_packages or []
        image = next(filter(None, map(given.get, _BRINGS_THE_PACKAGE)), None)
        in_docker = not self._is_dataflow and self._uses_docker(given)
        if in_docker:  # Only Dataflow looks at --sdk_container_image.
            image = self._options.view_as(PortableOptions).environment_config = given["environment_config"] or image
        has_ours = image or any(re.search("beam.envlog", name) for name in packages)
        with tempfile.TemporaryDirectory() as folder:
            if (self._is_dataflow or in_docker) and not has_ours:
                is_arm = bool(_ARM_MACHINE.match(given.get("machine_type") or ""))
                setup.extra_packages = [*packages, str(build_package(folder, is_arm))]
            try:
                pipeline = beam.Pipeline(options=self._options)
            except ValueError as error:
                raise UsageError(" ".join(str(error).split())) from None
            yield pipeline

    def _uses_docker(self, given: dict[str, Any]) -> bool:
        """It is Beam's default for a cluster, while runners that start on this machine work in this process."""
        is_on_cluster = self._flink is not None or "portable" in self.runner.lower() or "spark" in self.runner.lower()
        return (given["environment_type"] or ("DOCKER" if is_on_cluster else "")).upper() == "DOCKER"

    def run(self, pipeline: Any, episodes: int | None = None) -> Any:
        from beam_envlog.pipelines._runners import _beam_internals

        result = None
        try:
            result = pipeline.run()
            if self.template:
                return result
            self.may_be_running = True
            job_id = result.job_id() if self._is_dataflow else _beam_internals.job_id(result)
            if job_id:
                _console.note(f"Submitted job {job_id}. Waiting for it; Ctrl-C cancels it.")
            result.wait_until_finish()
        except Interrupted as interruption:
            if self._flink:  # Cancelling through Beam leaves Flink's job running.
                interruption.add_note(self._flink.cancel())
            elif result is not None:
                with contextlib.suppress(Exception):
                    result.cancel()
            raise
        except Exception as error:
            self.may_be_running = self.may_be_running and not _has_ended(result)
            report = f"{error}\n{self._flink.failure() if self._flink else ''}".strip()
            ours = _OUR_ERROR.findall(f"{type(error).__module__}.{type(error).__name__}: {report}")
            if ours:
                raise (RefusedJobError if ours[0][0].endswith("UsageError") else JobError)(ours[0][1]) from None
            raise JobError(f"The job failed on {self.runner}. Its report is above.", f"{report}\n") from None
        self.may_be_running = False
        if result.state != "DONE":
            raise JobError(f"The job ended as {result.state} on {self.runner}. See that runner's logs.")
        return result


def _has_ended(result: Any) -> bool:
    with contextlib.suppress(Exception):
        return result.state in ("DONE", "FAILED", "CANCELLED")
    return False


def _check_dataflow(options: dict[str, Any], locations: Sequence[str]) -> None:
    """Beam checks less, and only after it has begun to upload. Without a temp_location it would make a bucket."""
    examples = {"project": "my-project", "region": "us-central1", "temp_location": "gs://my-bucket/tmp"}
    if missing := [f"--{name}={example}" for name, example in examples.items() if not options.get(name)]:
        raise UsageError(f"Dataflow needs more options after --, such as: {' '.join(missing)}")
    for name in ("temp_location", "staging_location"):
        if options.get(name) and not options[name].startswith("gs://"):
            raise UsageError(f"--{name} must be on gs:// for Dataflow, not {options[name]}.")
    for location in locations:
        if not _files.store_of(location).is_reached_from_anywhere:
            raise UsageError(f"{location}: Dataflow's workers cannot reach this machine's files. Use gs:// or s3://.")
    try:
        installed = importlib.util.find_spec("google.cloud.storage") is not None
    except ImportError:
        installed = False
    if not installed:
        raise UsageError("Dataflow needs Beam's Google Cloud clients. Install them: pip install 'apache-beam[gcp]'")


class FlinkJob:
    """It is known by its name, among the jobs that were not there when this was made."""

    def __init__(self, master: str, name: str) -> None:
        self._url, self.name = (master if "://" in master else f"http://{master}").rstrip("/"), name
        self._earlier: set[str] = set()
        with contextlib.suppress(OSError, ValueError):
            self._earlier = {job["jid"] for job in self._jobs()}

    def _call(self, path: str, method: str = "GET") -> Any:
        with urllib.request.urlopen(
            urllib.request.Request(self._url + path, method=method), timeout=_FLINK_TIMEOUT_SECONDS
        ) as answer:
            return json.load(answer)

    def _jobs(self) -> list[dict[str, Any]]:
        jobs = self._call("/jobs/overview")["jobs"]
        return [job for job in jobs if job["name"] == self.name and job["jid"] not in self._earlier]

    def cancel(self) -> str:
        """Returns what to tell the user."""
        try:
            running = [job["jid"] for job in self._jobs() if job["state"] not in _ENDED_ON_FLINK]
            for job in running:
                self._call(f"/jobs/{job}?mode=cancel", "PATCH")
        except (OSError, ValueError) as error:
            return f"The Flink job {self.name} could not be cancelled ({error}). Cancel it in Flink's dashboard."
        return f"Cancelled the Flink job {running[0]}." if running else f"Flink has no running job {self.name} yet."

    def failure(self) -> str:
        with contextlib.suppress(OSError, ValueError, LookupError):
            history = self._call(f"/jobs/{self._jobs()[0]['jid']}/exceptions")["exceptionHistory"]
            return str(history["entries"][0]["stacktrace"])
        return ""


def _flink_job_of(options: Any) -> FlinkJob | None:
    """Gives the job a name, if it has none. Without a master, Flink runs inside Beam's job server and ends with it."""
    from apache_beam.options.pipeline_options import FlinkRunnerOptions, GoogleCloudOptions

    master, named = options.view_as(FlinkRunnerOptions).flink_master, options.view_as(GoogleCloudOptions)
    if not master or master.startswith("["):
        return None
    named.job_name = named.job_name or f"beam-envlog-{uuid.uuid4().hex[:12]}"
    return FlinkJob(master, named.job_name)
