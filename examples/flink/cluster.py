"""Runs a standalone Flink cluster with two slots, and a pool of Python workers, on loopback until it is stopped.

    python examples/flink/cluster.py [--rest-port 8081] [--pool-port 50000] [--pool-only]

It needs Java 17, and fetches Flink with pip on first use. Stop it with Ctrl-C or SIGTERM.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from apache_beam.portability.api import beam_fn_api_pb2, beam_fn_api_pb2_grpc

WORKER = """
import sys
from apache_beam.runners.worker.sdk_worker import SdkHarness
SdkHarness(sys.argv[1], worker_id=sys.argv[2]).run()
"""
FLINK_VERSION = "2.2.1"
SLOTS = 2


def flink_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "beam_envlog", f"flink-{FLINK_VERSION}")
    if not (cache / "ready").exists():
        # Both packages fill the folder pyflink, and pip merges them only in an environment.
        subprocess.run([sys.executable, "-m", "venv", cache], check=True)
        packages = [f"{name}=={FLINK_VERSION}" for name in ("apache-flink", "apache-flink-libraries")]
        subprocess.run([cache / "bin" / "pip", "install", "-q", "--no-deps", *packages], check=True)
        (cache / "ready").touch()
    return next(cache.glob("lib/*/site-packages/pyflink"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextlib.contextmanager
def flink(rest_port: int) -> Iterator[None]:
    home = flink_home()
    hosts = ("jobmanager.rpc.address", "jobmanager.bind-host", "rest.address", "rest.bind-address")
    settings = dict.fromkeys((*hosts, "taskmanager.host", "taskmanager.bind-host"), "127.0.0.1") | {
        "rest.port": rest_port,
        "jobmanager.rpc.port": free_port(),
        "jobmanager.memory.process.size": "1600m",
        "taskmanager.memory.process.size": "2g",
        "taskmanager.numberOfTaskSlots": SLOTS,
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
        variables = os.environ | {"FLINK_CONF_DIR": folder, "FLINK_LOG_DIR": folder, "FLINK_PID_DIR": folder}
        processes = []
        for name in ("jobmanager", "taskmanager"):
            processes.append(
                subprocess.Popen(
                    ["bash", home / "bin" / f"{name}.sh", "start-foreground"], env=variables, stdout=sys.stderr
                )
            )
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].terminate)
        deadline = time.monotonic() + 180
        while slots(rest_port) < SLOTS:
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                sys.exit("Flink did not start. Its output is above.")
            time.sleep(0.5)
        yield


def slots(rest_port: int) -> int:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{rest_port}/overview", timeout=5) as answer:
            return int(json.load(answer)["slots-total"])
    except OSError:
        return 0


class WorkerPool(beam_fn_api_pb2_grpc.BeamFnExternalWorkerPoolServicer):
    """Beam's own pool listens on every interface, and hangs once a worker has printed much."""

    def __init__(self) -> None:
        self.workers: dict[str, subprocess.Popen[bytes]] = {}

    def StartWorker(self, request, context):
        command = [sys.executable, "-P", "-c", WORKER, request.control_endpoint.url, request.worker_id]
        self.workers[request.worker_id] = subprocess.Popen(command, stdout=sys.stderr)
        return beam_fn_api_pb2.StartWorkerResponse()

    def StopWorker(self, request, context):
        if worker := self.workers.pop(request.worker_id, None):
            worker.kill()
            worker.wait()
        return beam_fn_api_pb2.StopWorkerResponse()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rest-port", type=int, default=8081)
    parser.add_argument("--pool-port", type=int, default=50000)
    parser.add_argument("--pool-only", action="store_true", help="only the workers, for another portable runner")
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.nullcontext() if flags.pool_only else flink(flags.rest_port),
    ):
        pool, server = WorkerPool(), grpc.server(ThreadPoolExecutor())
        beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(pool, server)
        server.add_insecure_port(f"127.0.0.1:{flags.pool_port}")
        server.start()
        print(
            f"Ready. Workers: --environment_type=EXTERNAL --environment_config=127.0.0.1:{flags.pool_port}", flush=True
        )
        try:
            server.wait_for_termination()
        finally:
            server.stop(None)
            for worker in pool.workers.values():
                worker.kill()


if __name__ == "__main__":
    main()
