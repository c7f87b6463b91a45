"""The `beam-envlog` command, and its local runner for pipelines of your own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

__all__ = ["local_pipeline"]


@contextlib.contextmanager
def local_pipeline(workers: int | None = None, beam_options: Sequence[str] = ()) -> Iterator[Any]:
    """A Beam pipeline that runs, on leaving the block, in worker processes on this machine. By default, one a core.

    Unlike Beam's own multi-process mode, it raises as soon as any worker fails or dies, and leaves no process behind.

        with local_pipeline(workers=8) as pipeline:
            pipeline | ReadEpisodes("logs") | WriteEpisodesToParquet("out")
    """
    from beam_envlog.pipelines._runners._local import supervised_pipeline

    with supervised_pipeline(workers, beam_options) as pipeline:
        yield pipeline
