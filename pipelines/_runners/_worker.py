"""A worker process of the local runner. It tells the driver of progress, warnings and failure at once."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from beam_envlog.errors import DataWarning
from beam_envlog.pipelines._failures import as_job_error

_PROGRESS_SECONDS = 0.2


def serve(driver: Connection, inherited: Sequence[Connection]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver alone
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for connection in inherited:  # An inherited end would keep the pipe open after the driver's death.
        connection.close()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a user's function prints is no result.
    sys.stdout = sys.stderr
    threading.excepthook = lambda _: None  # Beam's threads all raise when the driver dies
    lock = threading.Lock()

    def send(*message: Any) -> None:
        with lock:
            driver.send(message)

    class FailFast(logging.Handler):
        """Beam logs an exception where it catches it, but the runner would hold it until all workers finish."""

        def emit(self, record: logging.LogRecord) -> None:
            if error := sys.exception():
                send("failure", as_job_error(error))
                os._exit(1)

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, DataWarning):
            send("warning", str(message))

    logging.getLogger().addHandler(logging.NullHandler())
    warnings.showwarning = show_warning

    from beam_envlog.pipelines._runners import _beam_internals
    from beam_envlog.transforms._metrics import progress

    for name in _beam_internals.ERROR_LOGGERS:
        logging.getLogger(name).addHandler(FailFast(logging.ERROR))

    def work(address: str, worker_id: str) -> None:
        try:
            _beam_internals.run_worker(address, worker_id)
        except Exception as error:
            send("failure", as_job_error(error))

    try:
        threading.Thread(target=work, args=driver.recv(), daemon=True).start()
        while not driver.poll(_PROGRESS_SECONDS):
            send("progress", progress())
    except (EOFError, OSError):
        pass
    os._exit(0)  # The driver is done or dead.
