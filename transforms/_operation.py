"""Makes the transform of an operation, with the arguments and the docstring of its class."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._passes import _checking
from beam_envlog._passes._loop import Loop
from beam_envlog._passes._tally import Tally
from beam_envlog.errors import UsageError
from beam_envlog.operations._converting._normalizing import NormalizeLater
from beam_envlog.operations._converting._windows import to_steps
from beam_envlog.operations._functions import with_example
from beam_envlog.operations._operation import Edit, Operation, Survey, needs_a_pass
from beam_envlog.operations._picking._scored import scoring_for
from beam_envlog.transforms import _dask, _flow, _metrics, _passes, _shapes, _source
from beam_envlog.transforms._flow import Tallies
from beam_envlog.transforms._shapes import TALLIES, call

P = ParamSpec("P")


class Applying(beam.PTransform):
    """`findings` is a PCollection for a survey that does not look at the episodes itself."""

    def __init__(self, operation: Operation, findings: Any = None) -> None:
        super().__init__()
        self._operation, self._findings = operation, findings

    @staticmethod
    def made_of(make: Any, /, *arguments: Any, **keywords: Any) -> tuple[Operation, Any]:
        """The operation and its findings, from the arguments of the transform."""
        return make(*arguments, **keywords), None

    def default_label(self) -> str:
        # With the arguments in it, two transforms of one class need no labels. A slash would nest it.
        return f"{type(self).__name__}({self._operation.description})".replace("/", ".")

    def expand(self, episodes: Any) -> Any:
        # Each use of the transform gets an operation of its own, and with that counts of its own.
        flow, operation, findings = _flow.flow_of(episodes), self._operation.replace(), self._findings
        scoring = scoring_for(operation)
        if flow.is_ours:
            *earlier, operation = _checking.extended(flow.plan, [operation]).operations
            flow = _passes.with_operation(episodes.pipeline, flow, earlier[-1]) if scoring else flow
            return _source.read(episodes.pipeline, _passes.with_operation(episodes.pipeline, flow, operation, findings))
        if (scoring or needs_a_pass(operation)) and _dask.is_used_by(episodes.pipeline):
            raise UsageError(
                f"On Dask, `{type(self).__name__}` would compute all that comes before it again for each partition. "
                "Apply it before Beam's own transforms, or use `MapEpisodes` in their place."
            )
        operation = _checking.after_users_transforms(operation, [own.then(*flow.operations) for own in flow.plans])
        sides, scores = [], {}
        if scoring:
            measured = in_one_window(episodes, "ScoresInOneWindow") | "Measure" >> call(_look, scoring)
            scores["scores"] = beam.pvalue.AsSingleton(_passes.fitted(measured, scoring, "Scores"))
        if isinstance(operation, Survey) and operation.sees_all:
            found = findings or in_one_window(episodes) | "Look" >> beam.Map(
                _look, operation, **scores
            ).with_output_types(_shapes.ANY)
            sides = [beam.pvalue.AsSingleton(_passes.fitted(found, operation, ""))]
        is_global = isinstance(episodes.windowing.windowfn, GlobalWindows)
        results, tallies = _shapes.with_tallies(
            episodes, "Apply", beam.ParDo(_ApplyFn(operation, is_global), *sides, **scores)
        )
        tallies = (*flow.tallies, Tallies(in_one_window(tallies, "TalliesInOneWindow"), (operation,)))
        operations = (*flow.operations, operation)
        return _flow.attach(results, dataclasses.replace(flow, operations=operations, tallies=tallies, sides={}))


def transform(make: Callable[P, Operation], base: type[Applying] = Applying) -> Callable[P, Applying]:
    """A subclass of `base`, under the name of the operation's class."""

    def __init__(self: Applying, *arguments: P.args, **keywords: P.kwargs) -> None:
        base.__init__(self, *base.made_of(make, *arguments, **keywords))

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    __init__.__signature__ = inspect.Signature([own, *inspect.signature(make).parameters.values()])  # type: ignore[attr-defined]
    text = with_example(make, lambda given: f"episodes | {make.__name__}({given})")
    return type(make.__name__, (base,), {"__init__": __init__, "__doc__": text, "__module__": __package__})


class Normalizing(Applying):
    @staticmethod
    def made_of(make: Any, /, statistics: Any, *arguments: Any, **keywords: Any) -> tuple[Operation, Any]:
        computed = getattr(statistics, "pvalue", statistics)  # beam.pvalue.AsSingleton wraps its collection so.
        if isinstance(computed, beam.pvalue.PCollection):
            return NormalizeLater(make({"fields": {}}, *arguments, **keywords)), computed
        return make(statistics, *arguments, **keywords), None


class ToSteps(beam.PTransform):
    """Turns episodes into one dict for each step. See `operations.to_steps`.

    episodes | ToSteps()
    """

    def expand(self, episodes: Any) -> Any:
        return episodes | beam.FlatMap(to_steps).with_output_types(beam.typehints.Any)


def in_one_window(collection: Any, label: str = "InOneWindow") -> Any:
    return collection if collection.windowing.is_default() else collection | label >> beam.WindowInto(GlobalWindows())


def _block_of(episode: Episode, scores: Edit | None) -> Block:
    return scores.edit(block_of(episode)) if scores else block_of(episode)


def _look(episode: Episode, survey: Survey, scores: Any = None) -> Any:
    return survey.look(_block_of(episode, scores))


class _ApplyFn(beam.DoFn):
    """For episodes that come through the user's own transforms, one at a time."""

    def __init__(self, operation: Any, is_global: bool) -> None:
        self._operation, self._is_global = operation, is_global

    def start_bundle(self) -> None:
        self._tally = Tally()

    def process(self, episode: Any, *sides: Any, scores: Any = None) -> Iterator[Any]:
        operation, tally = sides[0] if sides else self._operation, self._tally
        for block in Loop([operation], tally).run(_block_of(episode, scores)):
            yield from episodes_of(block)
        # The end of a bundle lies in no window, so under windowing each tally leaves with its episode.
        if not self._is_global and (tally.dropped or tally.sightings or tally.seen_names or tally.counts):
            yield beam.pvalue.TaggedOutput(TALLIES, self._tally)
            self._tally = Tally()

    def finish_bundle(self) -> Iterator[Any]:
        _metrics.report_tally(self._tally)
        if self._is_global:
            yield beam.pvalue.TaggedOutput(TALLIES, GlobalWindows.windowed_value(self._tally))
