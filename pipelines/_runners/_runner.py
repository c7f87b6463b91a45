"""Beam's local runner, on workers that are already running."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.transforms import environments

_URN = "beam_envlog:env:local_worker:v1"


class _Environment(environments.Environment):
    def to_runner_api_parameter(self, context: Any) -> tuple[str, bytes]:
        return _URN, b""


def make_pipeline(workers: Sequence[Callable[[str, str], None]], beam_options: Sequence[str]) -> Any:
    """Each of `workers` is called once, with the address to connect to and its id."""
    idle = list(workers)

    class Handler(worker_handlers.GrpcWorkerHandler):
        def __init__(self, payload: bytes, state: Any, provision_info: Any, server: Any) -> None:
            super().__init__(state, provision_info, server)

        def host_from_worker(self) -> str:
            return "127.0.0.1"

        def start_worker(self) -> None:
            idle.pop()(self.control_address, self.worker_id)

        def stop_worker(self) -> None:
            pass

    worker_handlers.WorkerHandler.register_environment(_URN, bytes)(Handler)
    runner = fn_runner.FnApiRunner(default_environment=_Environment(environments.python_sdk_capabilities()))
    options = PipelineOptions(list(beam_options), direct_num_workers=len(idle), direct_running_mode="in_memory")
    return beam.Pipeline(runner, options)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Beam's servers have no authentication, and would listen on every interface."""
    make_server = grpc.server

    def make_local_server(*args: Any, **kwargs: Any) -> Any:
        server = make_server(*args, **kwargs)
        add_port = server.add_insecure_port
        server.add_insecure_port = lambda address: add_port(address.replace("[::]", "127.0.0.1"))
        return server

    grpc.server = make_local_server
    try:
        yield
    finally:
        grpc.server = make_server
