"""Beam's local runner on workers that are already running. It uses parts of Beam that may change."""

import contextlib
import functools
import itertools
import os
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.runners.worker.sdk_worker import SdkHarness
from apache_beam.transforms import core, environments, userstate

_URN = "beam_envlog:env:local_worker:v1"
_LONGEST_SOCKET_FOLDER = 60  # A socket's whole path may have only about a hundred bytes.
# Where Beam logs an exception as it catches it.
ERROR_LOGGERS = ("apache_beam.runners.common", "apache_beam.runners.worker.sdk_worker")


class _Environment(environments.Environment):
    def to_runner_api_parameter(self, context: Any) -> tuple[str, bytes]:
        return _URN, b""


class RememberingOptions(PipelineOptions):
    """Beam asks for a view of its options hundreds of times, and would parse the flags again for each."""

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views or views[cls]._all_options is not self._all_options:  # noqa: SLF001
            views[cls] = super().view_as(cls)
        return views[cls]


def _remember_signatures() -> None:
    """Beam inspects each of the thirty methods that a DoFn inherits, several times over, for every DoFn."""
    inspect = getattr(core, "get_function_args_defaults", None)
    if inspect is None:
        return

    @functools.cache
    def of_method(function: Any) -> Any:
        return inspect(types.MethodType(function, object()))

    def remembering(function: Any) -> Any:
        if isinstance(function, types.MethodType) and str(function.__module__).startswith("apache_beam."):
            return tuple(map(list, of_method(function.__func__)))
        return inspect(function)

    core.get_function_args_defaults = remembering


def _remember_stateless() -> None:
    """Beam searches the methods of each DoFn for state and timers, four times in the driver and again in a worker."""
    search, stateless = getattr(userstate, "get_dofn_specs", None), set[type]()
    if search is None:
        return

    def remembering(dofn: Any) -> Any:
        kind = type(dofn)
        is_known = kind is core.CallableWrapperDoFn or kind.__module__.startswith("beam_envlog.")
        if not is_known or any(isinstance(value, types.MethodType) for value in vars(dofn).values()):
            return search(dofn)  # Its class may not tell what methods it has.
        if kind in stateless:
            return set(), set()
        if not any(specs := search(dofn)):
            stateless.add(kind)
        return specs

    userstate.get_dofn_specs = remembering


_remember_signatures()
_remember_stateless()


def make_pipeline(
    workers: Sequence[Callable[[str, str], None]], host: str, beam_options: Sequence[str], on_close: Callable[[], None]
) -> Any:
    """Each of `workers` is called once, with the address to connect to and its id."""
    idle = list(workers)

    class Handler(worker_handlers.GrpcWorkerHandler):
        def __init__(self, payload: bytes, state: Any, provision_info: Any, server: Any) -> None:
            super().__init__(state, provision_info, server)

        def host_from_worker(self) -> str:
            return host

        def start_worker(self) -> None:
            idle.pop()(self.control_address, self.worker_id)

        def stop_worker(self) -> None:
            pass

        def close(self) -> None:
            on_close()
            super().close()

    worker_handlers.WorkerHandler.register_environment(_URN, bytes)(Handler)
    runner = fn_runner.FnApiRunner(default_environment=_Environment(environments.python_sdk_capabilities()))
    # Under any mode that Beam knows, it would start workers of its own, or warn that it starts none.
    options = RememberingOptions(list(beam_options), direct_num_workers=len(idle), direct_running_mode="supervised")
    return beam.Pipeline(runner, options)


def run_worker(address: str, worker_id: str) -> None:
    SdkHarness(address, worker_id=worker_id).run()


def job_id(result: Any) -> str | None:
    """Of a job on a portable runner."""
    return getattr(result, "_job_id", None)


@contextlib.contextmanager
def private_host() -> Iterator[str]:
    """What takes the place of a host's name: the start of paths in a folder that only this user can enter."""
    if os.name != "posix":
        yield "127.0.0.1"
        return
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER and tempfile.gettempdir().isascii()
    with tempfile.TemporaryDirectory(prefix="beam_envlog-", dir=None if is_short else "/tmp") as folder:
        yield f"unix:{folder}/socket"


@contextlib.contextmanager
def serving_on(host: str) -> Iterator[None]:
    """Beam's servers carry pickled code without authentication, and would listen on every interface."""
    make_server, numbers = grpc.server, itertools.count(1)

    def make_private_server(*args: Any, **kwargs: Any) -> Any:
        server = make_server(*args, **kwargs)
        add_port = server.add_insecure_port

        def add_private_port(address: str) -> int:
            if not host.startswith("unix:"):
                return int(add_port(address.replace("[::]", host)))
            add_port(f"{host}:{(number := next(numbers))}")
            return number

        server.add_insecure_port = add_private_port
        return server

    grpc.server = make_private_server
    try:
        yield
    finally:
        grpc.server = make_server
