"""Our job on a Flink cluster, through Flink's REST API. Beam neither cancels it nor tells why it failed on Flink 2."""

import contextlib
import json
import urllib.request
import uuid
from typing import Any

_TIMEOUT_SECONDS = 5
_ENDED = ("FINISHED", "FAILED", "CANCELED")


class FlinkJob:
    """It is known by its name, among the jobs that were not there when this was made."""

    def __init__(self, master: str, name: str) -> None:
        self._url, self.name = (master if "://" in master else f"http://{master}").rstrip("/"), name
        self._earlier: set[str] = set()
        with contextlib.suppress(OSError, ValueError):
            self._earlier = {job["jid"] for job in self._jobs()}

    def _call(self, path: str, method: str = "GET") -> Any:
        with urllib.request.urlopen(
            urllib.request.Request(self._url + path, method=method), timeout=_TIMEOUT_SECONDS
        ) as answer:
            return json.load(answer)

    def _jobs(self) -> list[dict[str, Any]]:
        jobs = self._call("/jobs/overview")["jobs"]
        return [job for job in jobs if job["name"] == self.name and job["jid"] not in self._earlier]

    def cancel(self) -> str:
        """Returns what to tell the user."""
        try:
            running = [job["jid"] for job in self._jobs() if job["state"] not in _ENDED]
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


def job_of(options: Any) -> FlinkJob | None:
    """Gives the job a name, if it has none. Without a master, Flink runs inside Beam's job server and ends with it."""
    from apache_beam.options.pipeline_options import FlinkRunnerOptions, GoogleCloudOptions

    master, named = options.view_as(FlinkRunnerOptions).flink_master, options.view_as(GoogleCloudOptions)
    if not master or master.startswith("["):
        return None
    named.job_name = named.job_name or f"beam-envlog-{uuid.uuid4().hex[:12]}"
    return FlinkJob(master, named.job_name)
