"""Stages episodes that come one at a time, through the user's own code."""

from collections.abc import Callable, Sequence

from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._model._gathering import Gatherer
from beam_envlog._passes._loop import Loop
from beam_envlog._passes._tally import Tally
from beam_envlog._write._job import Job, Staged
from beam_envlog._write.staging._staging import Stager
from beam_envlog.operations._step import Step


class EpisodeStager:
    """The `steps` follow `earlier_steps` others in the job. `prepare` gets each block before they do."""

    def __init__(
        self,
        job: Job,
        steps: Sequence[Step],
        earlier_steps: int,
        prepare: Callable[[Block], Block] = lambda block: block,
    ) -> None:
        tally = Tally()
        self._gatherer, self._prepare, self._stager = Gatherer(), prepare, Stager(job, tally)
        self._loop = Loop(steps, tally, first_position=earlier_steps)

    def add(self, episode: Episode) -> None:
        self._stage(self._gatherer.add(episode))

    def finish(self) -> Staged:
        self._stage(self._gatherer.finish())
        return self._stager.finish()

    def _stage(self, blocks: list[Block]) -> None:
        for block in blocks:
            for result in self._loop.run(self._prepare(block)):
                self._stager.add(result)
