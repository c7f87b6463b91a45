"""The one loop that applies operations to blocks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from beam_envlog._model._block import Block
from beam_envlog._model._stand_ins import PixelsNeeded
from beam_envlog._passes import _names
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _meter
from beam_envlog.errors import UsageError
from beam_envlog.operations._converting._pictures import ResizeImages
from beam_envlog.operations._counting import ADDED_ROWS, counting_into
from beam_envlog.operations._operation import Operation, drops_rows
from beam_envlog.operations._picking._listed import ByListedIds


@dataclass(frozen=True)
class Loop:
    """Applies the operations, which stand from `first_position` on in the job, and tallies what they do.

    Each result goes through all later operations before the next is made, so an operation that multiplies its input
    holds little. `on_arrival` sees each block as it reaches a position. The position after the last step is the loop's
    end.
    """

    operations: Sequence[Operation]
    tally: Tally
    first_position: int = 0
    on_arrival: Callable[[Block, int], None] = lambda block, position: None

    def run(self, block: Block, listed_as: Set[str] = frozenset()) -> Iterator[Block]:
        """`listed_as` says which of the operations that are only for some sources apply."""
        return self._run_from(block, self.first_position, listed_as)

    def _run_from(self, block: Block, position: int, listed_as: Set[str]) -> Iterator[Block]:
        end = self.first_position + len(self.operations)
        while position < end and not self.operations[position - self.first_position].applies_to(listed_as):
            position += 1
        self.on_arrival(block, position)
        if position == end:
            yield block
            return
        missing, missing_rows = len(block), block.num_rows
        for result in self._results(block, position, listed_as):
            missing -= len(result)
            missing_rows += self.tally.counts.pop(ADDED_ROWS, 0) - result.num_rows
            yield from self._run_from(result, position + 1, listed_as)
        if missing > 0:
            self.tally.dropped[position] += missing
        if drops_rows(self.operations[position - self.first_position]):
            self.tally.dropped_rows[position] += missing_rows

    def _results(self, block: Block, position: int, listed_as: Set[str]) -> Iterator[Block]:
        """Time and counts are taken only while the operation itself works, and not while its results are used."""
        operation, results = self.operations[position - self.first_position], None
        while True:
            with _meter.timing("transforms"), counting_into(self.tally.counts), blaming(operation):
                if results is None:
                    self._look_at(block, operation, position)
                    results = self._prepared(operation, position, listed_as).apply(block)
                result = next(results, None)
            if result is None:
                return
            yield result

    def _prepared(self, operation: Operation, position: int, listed_as: Set[str]) -> Operation:
        """Resizing can save work once it knows which operations follow."""
        if not isinstance(operation, ResizeImages):
            return operation
        later = self.operations[position - self.first_position + 1 :]
        return operation.before(own for own in later if own.applies_to(listed_as))

    def _look_at(self, block: Block, operation: Operation, position: int) -> None:
        """Notes what could not be checked before the work."""
        if operation.unconfirmed:
            _names.look_for(operation.unconfirmed, block, operation, self.tally.seen_names.setdefault(position, set()))
        if isinstance(operation, ByListedIds) and not operation.is_settled:
            self.tally.sightings.setdefault(position, set()).update(operation.sightings(block))


@contextlib.contextmanager
def blaming(operation: Operation) -> Iterator[None]:
    """Puts the line of the recipe before an error."""
    try:
        yield
    except PixelsNeeded as needed:
        needed.operation = operation
        raise
    except UsageError as error:
        if not operation.written_at:
            raise
        raise UsageError(f"{operation.written_at}: {error}") from None


def uncounted(
    operations: Sequence[Operation], blocks: Iterable[Block], listed_as: Set[str] = frozenset()
) -> list[Block]:
    """For episodes that are counted elsewhere, or are only looked at."""
    loop = Loop(operations, Tally())
    return [result for block in blocks for result in loop.run(block, listed_as)]
