"""Runs a pipeline on the runner that the options after `--` name."""

import contextlib
import importlib.util
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from beam_envlog._system import _files
from beam_envlog.errors import UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._failures import Interrupted, JobError

_BRINGS_THE_PACKAGE = ("sdk_container_image", "worker_harness_container_image")
_OUR_ERROR = re.compile(r"beam_envlog\.[\w.]*Error: (.*?)(?: \[while running .*)?$", re.MULTILINE)


def choose(beam_options: Sequence[str], locations: Sequence[str]) -> "Cluster | None":
    """Checks the options. Returns None for a run on this machine's own workers."""
    if not beam_options:
        return None
    from apache_beam.options.pipeline_options import PipelineOptions

    if not beam_options[0].startswith("-"):
        raise UsageError(
            f"Only Beam's options, such as --runner=FlinkRunner, go after --. Put {beam_options[0]} before it."
        )
    options = PipelineOptions(list(beam_options))
    runner = options.get_all_options().get("runner")
    return None if runner is None or runner.lower() in ("fnapi", "fnapirunner") else Cluster(runner, options, locations)


class Cluster:
    def __init__(self, runner: str, options: Any, locations: Sequence[str]) -> None:
        from apache_beam.runners.runner import create_runner

        self.runner, self._options = runner, options
        self.may_be_running = False
        self._is_dataflow = "dataflow" in runner.lower()
        if self._is_dataflow:
            _check_dataflow(options.get_all_options(), locations)
        try:
            create_runner(runner)
        except (ValueError, ImportError) as error:
            raise UsageError(f"--runner={runner}: {error}") from None

    @contextlib.contextmanager
    def pipeline(self) -> Iterator[Any]:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import SetupOptions

        from beam_envlog.pipelines._runners._packaging import build_package

        handler = logging.StreamHandler()
        handler.setLevel(logging.WARNING)
        logging.getLogger("apache_beam.runners.dataflow").addHandler(handler)
        setup, given = self._options.view_as(SetupOptions), self._options.get_all_options()
        setup.save_main_session = False  # the main module is only this command
        packages = setup.extra_packages or []
        has_ours = any(map(given.get, _BRINGS_THE_PACKAGE)) or any(re.search("beam.envlog", name) for name in packages)
        in_containers = self._is_dataflow or (given["environment_type"] or "").upper() == "DOCKER"
        with tempfile.TemporaryDirectory() as folder:
            if in_containers and not has_ours and not (given["environment_config"] and not self._is_dataflow):
                setup.extra_packages = [*packages, str(build_package(folder))]
            try:
                pipeline = beam.Pipeline(options=self._options)
            except ValueError as error:
                raise UsageError(" ".join(str(error).split())) from None
            yield pipeline

    def run(self, pipeline: Any) -> Any:
        from beam_envlog.pipelines._runners import _beam_internals

        result = None
        try:
            result = pipeline.run()
            self.may_be_running = True
            job_id = result.job_id() if self._is_dataflow else _beam_internals.job_id(result)
            if job_id:
                _console.note(f"Submitted job {job_id}. Waiting for it; Ctrl-C cancels it.")
            result.wait_until_finish()
        except Interrupted:
            if result is not None:
                with contextlib.suppress(Exception):
                    result.cancel()
            raise
        except Exception as error:
            self.may_be_running = self.may_be_running and not _has_ended(result)
            ours = _OUR_ERROR.findall(f"{type(error).__module__}.{type(error).__name__}: {error}")
            if ours:
                raise JobError(ours[0]) from None
            raise JobError(f"The job failed on {self.runner}. Its report is above.", f"{error}\n") from None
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
        if not _files.is_remote(location):
            raise UsageError(f"{location}: Dataflow's workers cannot reach this machine's files. Use gs:// or s3://.")
    try:
        installed = importlib.util.find_spec("google.cloud.storage") is not None
    except ImportError:
        installed = False
    if not installed:
        raise UsageError("Dataflow needs Beam's Google Cloud clients. Install them: pip install 'apache-beam[gcp]'")
