"""A list of ids or labels is read as it was meant, or refused. No list that we write acts in a spreadsheet."""

import csv
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_envlog import UsageError
from beam_envlog._analysis.viewer._ticks import Ticks
from beam_envlog._lists._id_files import ListRow, as_text, read_list, read_table
from beam_envlog._lists._label_files import from_text, read_labels


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "list.csv").write_bytes(text.encode())
        return path

    return save


@pytest.mark.parametrize("read", [read_list, read_labels])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('episode_id,task\na/0,"pick\na/1,wipe\n', "quote in line 2 is not closed"),
        ('Week 3\nepisode_id,task\na/0,x\na/1,"pick\na/2,"wipe"\n', "quote in line 4 is not closed"),
        ('episode_id,task\na/0,"pick\na/1,wipe\na/2,cut 5"\n', "line 2 is closed only in line 4"),
        ('task;episode_id\r\n"pick;cup\r\ncut 5";knife\r\n', "line 2 is closed only in line 3"),
        ('episode_id,task,note\na/0,"pick\na/1,cut 5"\n', "line 2 is closed only in line 3"),
        ('episode_id\n"a/0\na/1"\n', "line 2 is closed only in line 3"),
        ("episode_id,task\na/0,pick\n,wipe\n", "'wipe' has no episode_id"),
        ("a/0\nepisode_id\na/1\n", "ids above its header"),
    ],
)
def test_rows_that_would_be_lost_are_refused(read, text, cause, saved):
    with pytest.raises(UsageError, match=cause):
        read(saved(text))


@pytest.mark.parametrize(("id", "task"), [("a/0", "pick it up,\nthen drop, slowly"), ('"a/0"', "as in\na/1,wipe")])
def test_a_cell_may_have_several_lines(id, task, saved):
    assert from_text(read_labels(saved(f'episode_id,task\n{id},"{task}"\n'))).columns == {"task": [task]}


@pytest.mark.parametrize("number", ["9007199254740993", "1700000000123456800", "1700000000.123456789", "9" * 400])
def test_a_number_is_never_rounded(number, saved):
    with pytest.raises(UsageError, match=r"would be rounded .* 'x \(text\)'"):
        read_labels(saved(f"id,x\na,{number}\nb,0.5\n"))
    assert from_text(read_labels(saved(f"id,x (text)\na,{number}\nb,0.5\n"))).columns == {"x": [number, "0.5"]}


@pytest.mark.parametrize("form", ["{!r}", "{:.17g}", "{:.18e}", "{:.25f}"])
def test_floats_are_read_however_they_were_printed(form, saved):
    numbers = [0.1, 1 / 3, 1e23, 2.0**60]
    rows = "".join(f"{id},{form.format(number)}\n" for id, number in enumerate(numbers))
    assert from_text(read_labels(saved(f"id,x\n{rows}"))).columns == {"x": numbers}


@pytest.mark.parametrize(("text", "cause"), [("id,x\na,1\nb,2\nc,3x", "'3x' is none"), ("id,x\na,\n", "no labels")])
def test_labels_that_cannot_do_their_job_are_refused(text, cause, saved):
    with pytest.raises(UsageError, match=cause):
        read_labels(saved(text))


@pytest.mark.parametrize("text", ["", "episode_id,source,num_steps,ticked,task,note\n"])
def test_an_empty_file_of_ticks_does_nothing(text, saved):
    assert read_list(saved(text)) == (set(), set())
    assert from_text(read_labels(saved(text))) == ([], {})


@pytest.mark.parametrize("text", ["```\na/0\n```", "```csv\r\nepisode_id,note\r\na/0,x\r\n```\r\n"])
def test_a_markdown_fence_is_no_id(text, saved):
    assert read_list(saved(text)) == ({"a/0"}, set())


def would_run(cell):
    shown = "".join(own for own in unicodedata.normalize("NFKC", cell) if unicodedata.category(own)[0] not in "CZ")
    return cell.startswith(("\t", "\r", "\n")) or shown.startswith(("=", "+", "-", "@"))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.text("=+-@\uff1d\uff0b\uff20 \t\r\n\xa0\u200b\u3000\ufeff'\",;a", max_size=5), min_size=1, max_size=3)
)
def test_no_cell_runs_and_each_comes_back(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    rows = [[f"a/{number}", text, "end"] for number, text in enumerate(texts)]
    path.write_bytes(f"episode_id,note,more\n{as_text(rows)}".encode())
    with open(path, newline="", encoding="utf-8") as file:
        assert not any(would_run(cell) for row in csv.reader(file) for cell in row)
    assert list(read_table(path, "notes").columns[0]) == texts


def test_the_ticks_guard_headings_too_and_labels_get_the_text_back(saved):
    ticks = Ticks(str(path := saved("episode_id,ticked,=1+1\na/0,yes,x\n")))
    for _ in range(2):
        ticks.change([ListRow("a/0")], {"note": "\t=2+2"})
        ticks = Ticks(str(path))
    assert not any(would_run(cell) for row in csv.reader(path.read_text().splitlines()) for cell in row)
    assert from_text(read_labels(path)).values(0) == {"=1+1": "x", "note": "\t=2+2", "ticked": True}
