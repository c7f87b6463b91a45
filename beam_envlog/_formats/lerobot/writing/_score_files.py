"""Writes a file for each score: of new episodes from their fields, and of published ones from the file that they have.

That file is the truth about them, as LeRobot may have made or replaced it since they were written.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._output import Outputs
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._writer import Earlier, Part
from beam_envlog._formats.lerobot import _layouts, _scores
from beam_envlog._formats.lerobot._scores import GROUP, INDEX_COLUMNS, Heading
from beam_envlog._formats.lerobot.reading import _rows, _score_files
from beam_envlog._formats.lerobot.reading._score_files import ScoreFile
from beam_envlog._formats.lerobot.writing._parts import SCORES, TableFile, score_schema
from beam_envlog._model import _tree
from beam_envlog._model._block import group_by_size
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files

_GROUP_ROWS = 1 << 18


def joined(
    folder: str,
    schema: Schema,
    parts: Sequence[Part],
    earlier: Earlier | None,
    repo_id: str | None,
    outputs: Outputs,
    notes: Mapping[str, list[str]],
) -> list[Part]:
    """The parts without their pieces of the scores. `notes` has the manifest's warnings and remarks."""
    published = _published(folder, earlier) if earlier else {}
    old_episodes = set(earlier.numbers.tolist()) if earlier else set()
    added = [part for part in parts if part.place.first_episode not in old_episodes]
    totals = {"total_episodes": sum(own.episodes for own in parts), "total_frames": sum(own.steps for own in parts)}
    columns, scorers = _scores.columns_of(schema), _scores.scorers(schema.legend)
    for name in sorted(columns.keys() | published.keys()):
        old, piece = published.get(name), SCORES.format(list(columns).index(name) if name in columns else "")
        pieces = {p.place.serial: own for p in added if (own := p.files.get(_layouts.own_file(p.place.serial, piece)))}
        if old:
            heading, fields = old.heading, _fields_of(old)
            both = _joined_fields(fields, score_schema(columns[name])) if pieces else fields
            if pieces and (both is None or scorers[name] != heading.info):
                notes["warnings"].append(
                    f"The dataset's {_scores.file_of(name)} is of another scorer than that of the new episodes, so "
                    "those have no rows in it. Score them with lerobot-score."
                )
                pieces, both = {}, fields
        elif pieces:
            note = schema.legend.note(_tree.name_of((GROUP, name, next(iter(columns[name])))))
            heading, both = Heading.in_note(note)._replace(info=scorers[name]), score_schema(columns[name])
            if not repo_id:
                notes["remarks"].append(
                    f"LeRobot loads {_scores.file_of(name)} only if the dataset is opened as "
                    f"{heading.dataset.get('repo_id')}, as its source was. `repo_id=` gives another name."
                )
        else:
            continue
        heading = heading._replace(dataset=heading.dataset | totals | ({"repo_id": repo_id} if repo_id else {}))
        file, final = TableFile(outputs, _scores.file_of(name)), both.with_metadata(heading.to_metadata())
        file.add(pa.Table.from_batches([], final))
        for part in parts:
            if part.place.serial in pieces:
                tables = _tables_in(pieces[part.place.serial].location)
            else:
                tables = _renumbered(old, earlier, part) if old and earlier else iter(())
            for table in tables:
                file.add(table.select(final.names).cast(final))
        file.close()

    def without_pieces(part: Part) -> Part:
        pieces = {_layouts.own_file(part.place.serial, SCORES.format(number)) for number in range(len(columns))}
        return part._replace(files={key: file for key, file in part.files.items() if key not in pieces})

    return list(map(without_pieces, parts)) if columns else list(parts)


def _published(folder: str, earlier: Earlier) -> dict[str, ScoreFile]:
    """The scores of episodes that stay. Another tool's files are set aside, like all that it has made of the data."""
    files = {f"{GROUP}/{path}": entry for path, entry in _files.list_files(_files.join(folder, GROUP)).items()}
    found = (own for _, own in _score_files.find(folder, files, earlier.lengths) if not isinstance(own, str))
    return {own.name: own for own in found if np.diff(own.bounds)[earlier.numbers >= 0].any()}


def _fields_of(file: ScoreFile) -> Any:
    with _files.open_for_reading(file.stamp.location) as source:
        return pq.ParquetFile(source).schema_arrow.remove_metadata()


def _joined_fields(old: Any, new: Any) -> Any:
    """None if no one table can hold both."""
    with contextlib.suppress(pa.ArrowException):
        return pa.unify_schemas([old, new], promote_options="permissive") if set(old.names) == set(new.names) else None
    return None


def _tables_in(location: str) -> Iterator[Any]:
    file = pq.ParquetFile(io.BytesIO(_files.read(location)), page_checksum_verification=True)
    return (pa.Table.from_batches([batch]) for batch in file.iter_batches(_GROUP_ROWS, use_threads=False))


def _renumbered(file: ScoreFile, earlier: Earlier, part: Part) -> Iterator[Any]:
    """The published rows of a part's episodes, with the numbers that those have now."""
    first = part.place.first_episode
    if not len(members := np.flatnonzero((earlier.numbers >= first) & (earlier.numbers < first + part.episodes))):
        return
    first_rows = np.zeros(len(earlier.numbers), np.int64)
    first_rows[members] = part.place.first_row + np.cumsum(earlier.lengths[members]) - earlier.lengths[members]
    for start, stop in group_by_size(np.diff(file.bounds)[members[0] : members[-1] + 1], _GROUP_ROWS, members[0]):
        if (table := file.of_episodes(start, stop).rows([*INDEX_COLUMNS, *file.columns])) is not None:
            episodes, frames = (_rows.values(table[key]).astype(np.int64) for key in INDEX_COLUMNS[1:])
            for key, values in (("index", first_rows[episodes] + frames), ("episode_index", earlier.numbers[episodes])):
                table = table.set_column(table.schema.get_field_index(key), key, _arrow.primitives(values, pa.int64()))
            yield table.filter(_arrow.primitives(earlier.numbers[episodes] >= 0, pa.bool_()))
