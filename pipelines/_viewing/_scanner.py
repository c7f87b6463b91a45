"""Lists the episodes, and then has worker processes look at each, while the server already answers."""

import dataclasses
import multiprocessing
import os
import signal
import threading
import time
import warnings
from concurrent.futures import BrokenExecutor, Executor, as_completed

from beam_envlog._analysis.viewer import _scanning
from beam_envlog._analysis.viewer._catalogue import Catalogue
from beam_envlog._model._block import Block
from beam_envlog._passes import _fitting
from beam_envlog.errors import Error
from beam_envlog.operations._operation import Describe
from beam_envlog.pipelines._failures import describe

_RANGE_BYTES = 32 << 20
_MOST_RANGES = 2000
_JUDGING_SECONDS = 1.0


def start_worker() -> None:
    """A worker yields to the playing of frames, and ends with the server."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    if hasattr(os, "nice"):
        os.nice(19)

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()


def list_episodes(catalogue: Catalogue) -> None:
    """After operations that change episodes, or without an index, rows appear only once they are looked at."""
    plan = catalogue.plan
    changes_rows = (
        not all(isinstance(operation, Describe) for operation in plan.operations) or plan.options.skip_damaged
    )
    for part in () if changes_rows else plan.episodes.by_source().values():
        try:
            for item in () if part.spans[0].segment.lists_by_reading else part.read(plan.options):
                if isinstance(item, Block):
                    catalogue.add_listed(_scanning.listed(item))
        except (Error, OSError) as error:
            catalogue.add_problem(describe(error)[0])


def scan(catalogue: Catalogue, workers: Executor) -> None:
    episodes, judged_at = catalogue.plan.episodes, 0.0
    try:
        list_episodes(catalogue)
        ranges = (
            episodes.split(min(max(episodes.decoded_bytes // _RANGE_BYTES, 8), _MOST_RANGES)) if episodes.count else []
        )
        operations, options = (
            _fitting.on_all(catalogue.plan, catalogue.plan.operations, ranges, workers.map),
            catalogue.plan.options,
        )
        if any(own.uses.scores for own in operations):  # An episode that is opened needs its scores too.
            catalogue.plan = dataclasses.replace(catalogue.plan, operations=tuple(operations))
        counts = {workers.submit(_scanning.scan, part, options, operations): part.count for part in ranges}
        for future in as_completed(counts):
            try:
                catalogue.add_scanned(future.result(), counts.pop(future))
            except (Error, OSError) as error:
                catalogue.add_problem(f"Some episodes were not looked at. {describe(error)[0]}")
            if (now := time.monotonic()) > judged_at:
                catalogue.judge(is_done=False)
                judged_at = now + max(_JUDGING_SECONDS, 4 * (time.monotonic() - now))
    except BrokenExecutor:
        catalogue.add_problem("A worker died, so not all episodes were looked at. If memory ran out, use --workers 1.")
    except Exception as error:
        catalogue.add_problem(f"Not all episodes were looked at. {describe(error)[0]}")
    catalogue.judge(is_done=True)
