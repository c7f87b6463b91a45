"""Applies a review. It comes last, since the viewer shows the episodes as all other operations leave them."""

from collections.abc import Iterator

from beam_envlog._lists import _label_files
from beam_envlog._lists._id_files import TICKED, ids_and_entries
from beam_envlog._lists._label_files import Labels
from beam_envlog._lists._tick_files import MARKS, TicksFile
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import Flag, path
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._picking._filtering import FilterByIds
from beam_envlog.operations._picking._labelling import LabelEpisodes
from beam_envlog.operations._registry import REVIEWING, OperationFlag, register

TICKS = Flag(
    "--ticks", path("FILE"), "After all other steps, leave out what the viewer has ticked, and set its tasks and notes."
)


def _operations(ticks: PathLike) -> Iterator[Operation]:
    rows = [row for row in TicksFile(ticks).rows if row.entry.name]
    ids, entries = ids_and_entries(row.entry for row in rows if TICKED in row.marks)
    yield FilterByIds((), exclude=True).replace(ids=ids, entries=entries)
    if labelled := [row for row in rows if row.marks and TICKED not in row.marks]:
        entries_named = [row.entry._replace(source=row.entry.source_end) for row in labelled]
        columns = {key: [row.marks.get(key) for row in labelled] for key in MARKS if key != TICKED}
        labels = _label_files.with_repeats_joined(Labels(entries_named, columns), _files.shown(_files.locate(ticks)))
        yield LabelEpisodes.of_labels(labels).replace(is_review=True)


register(OperationFlag(TICKS, (REVIEWING, 10), make=_operations))(FilterByIds)
