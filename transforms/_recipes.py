"""A recipe as a transform."""

from typing import Any

import apache_beam as beam

from beam_envlog._passes import _checking, _fitting
from beam_envlog._recipe import _loading
from beam_envlog._system._files import PathLike
from beam_envlog.errors import UsageError
from beam_envlog.transforms import _flow, _passes, _source


class ReadRecipe(beam.PTransform):
    """Reads the sources of a recipe and applies its steps. What it says of writing is left to your own sink.

        pipeline | ReadRecipe("examples/cartpole.yaml")

    Args:
        path: A recipe file, or the manifest of a dataset, whose making is then replayed.
        run_code: Let a manifest run the functions that it names. A recipe file always does.
    """

    def __init__(self, path: PathLike, *, run_code: bool = False) -> None:
        super().__init__()
        recipe = _loading.load(path, run_code)
        if not recipe.sources:
            raise UsageError(f"{recipe.file} lists no sources. Add them under the key sources.")
        job_input = _fitting.with_steps(recipe.job_input(recipe.plan()), recipe.steps())
        # The sink, which may append, checks the lists of ids.
        self._job_input = _checking.checked(job_input, is_append=True)

    def expand(self, begin: Any) -> Any:
        job_input = _flow.for_runner(self._job_input, begin.pipeline)
        return _source.read(begin.pipeline, _passes.flow_of_job(begin.pipeline, job_input))
