"""Labels from spreadsheets, as people save them."""

import csv

import numpy as np
import pytest
from formats.handmade import build, change
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples, neighbours, together
from support import cli

from beam_envlog import Episode, UsageError, open_episodes
from beam_envlog._lists._label_files import from_text, read_labels
from beam_envlog.operations import label_episode
from beam_envlog.operations._picking._labelling import LabelEpisodes


def saved(folder, text, encoding="utf-8"):
    (path := folder / "labels.csv").write_bytes(text.encode(encoding))
    return path


def values(folder, text, encoding="utf-8"):
    labels = from_text(read_labels(saved(folder, text, encoding)))
    return {entry.id: labels.values(row) for row, entry in enumerate(labels.entries)}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('episode_id,task,score,is_good\na/1,"lift, then drop",1250.5,true\na/2,,0.25,no\n', "utf-8"),
        (
            "Week 3;;;\r\n;;;\r\nEpisode ID;Task;Score;Is Good\r\n"
            "a/1;lift, then drop;1.250,5;TRUE\r\n;;;\r\na/2;;0,25;No",
            "utf-8-sig",
        ),
        (
            "score\tEPISODE_ID\ttask\tis_good\t\n1,250.50\ta/1\t lift, then drop \tYes\t\n.25\ta/2\t\tFALSE\t\n",
            "utf-16",
        ),
        (
            ',episode_id,task,score,is_good\n0,a/1,"lift, then drop",,True\n1,a/2,,2.5e-1,False\n2,a/1,,1250.5,n/a\n',
            "utf-8",
        ),
    ],
)
def test_every_spelling_gives_the_same_labels(text, encoding, tmp_path):
    assert values(tmp_path, text, encoding) == {
        "a/1": {"task": "lift, then drop", "score": 1250.5, "is_good": True},
        "a/2": {"score": 0.25, "is_good": False},
    }


@pytest.mark.parametrize(
    ("separator", "cells", "wanted"),
    [
        (",", ["1", "-2"], [1, -2]),
        (",", ["1", "1.500"], [1.0, 1.5]),
        (";", ["1,500", "2"], [1.5, 2.0]),
        (";", ["1.500", "2.25"], [1.5, 2.25]),
        (";", ["1.500", "2.000.000"], [1500, 2000000]),
        (",", ["007", "0012"], ["007", "0012"]),
        (",", ["no", "maybe", "none"], ["no", "maybe", "none"]),
        (",", ["12345678901234567890123"], ["12345678901234567890123"]),
    ],
)
def test_a_column_has_one_type(separator, cells, wanted, tmp_path):
    text = "\n".join(f"{id}{separator}{cell}" for id, cell in [("id", "x"), *enumerate(cells)])
    assert repr([own["x"] for own in values(tmp_path, text).values()]) == repr(wanted)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("episode_id,task\na/1,lift\na/1,drop", "two rows for a/1 disagree, as its task is 'lift' and 'drop'"),
        ("episode_id,source,x\na/1,lab/a,1\na/1,a,2", "two rows for a/1 disagree"),
        ('episode_id,x\na/1,"1,234"', "1,234 may be 1234 or 1.234"),
        ("episode_id;x\na/1;1.234", "1.234 may be 1234 or 1.234"),
        ("episode_id,task\na/1,lift, then drop", "'then drop' stands in a column without a heading"),
        ("episode_id,Task,task\na/1,a,b", "two columns are called Task"),
        ("episode,task\na/1,a", "a header with episode_id"),
    ],
)
def test_what_is_unclear_is_refused(text, cause, tmp_path):
    with pytest.raises(UsageError, match=f"labels.csv: .*{cause}"):
        values(tmp_path, text)


def test_a_word_among_numbers_is_refused_unless_the_column_is_text(tmp_path):
    with pytest.raises(UsageError, match="'3x' is none"):
        values(tmp_path, "id,x\na,1\nb,2\nc,3x")
    assert values(tmp_path, "id,x (text)\na,1\nb,2\nc,3x")["a"] == {"x": "1"}


@examples
@given(neighbours, st.data())
def test_labelling_against_a_version_that_goes_row_by_row(tmp_path_factory, given, data):
    places = [data.draw(st.sampled_from(["nowhere", "metadata", "field"])) for _ in given]
    given = [
        e.replace(metadata={"Score": -1} | {"task": "old"} if p == "metadata" else {"Score": -1})
        for e, p in zip(given, places)
    ]
    given = [e.with_steps(instruction=["old"] * e.num_steps) if p == "field" else e for e, p in zip(given, places)]
    cells = st.tuples(st.sampled_from(["", "new", 'say "a; b"']), st.sampled_from(["", 3, 4]))
    sheet = data.draw(st.dictionaries(st.sampled_from([f"e/{n}" for n in range(6)]), cells)) | {"other": ("x", 1)}
    with open(path := tmp_path_factory.getbasetemp() / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([["episode_id", "task", "score"], *([id, *own] for id, own in sheet.items())])
    for found, episode, place in zip(together(LabelEpisodes(path), given), given, places, strict=True):
        task, score = sheet.get(episode.id, ("", ""))
        metadata = episode.metadata | ({"Score": score} if score else {})
        if task and place == "field":
            episode = episode.with_steps(instruction=[task] * episode.num_steps)
        elif task:
            metadata["task"] = task
        assert found == episode.replace(metadata=metadata)


def test_tasks_reach_lerobot_and_a_row_without_an_episode_is_refused(tmp_path, out):
    source = build(tmp_path / "arm", video=None)
    labels = saved(tmp_path, "episode_id,task,good\narm/1,wipe,yes\narm/2,,yes\narm/3,wipe,no\narm/99,wipe,yes")
    flags = ("--label", labels, "--where", "metadata.good == True", "--format", "lerobot")
    assert "1 match no episode, such as 'arm/99'" in cli("convert", source, "-o", out, *flags, status=2).stderr
    labels.write_text(labels.read_text().rpartition("\n")[0])
    cli("convert", source, "-o", out, *flags)
    first, second = open_episodes(out)
    assert set(first.steps["task"]) == {"wipe"}
    np.testing.assert_array_equal(second.steps["task"], open_episodes(source)[2].steps["task"])


def test_the_task_goes_where_the_trainer_reads_it(tmp_path):
    episode = Episode({"language_instruction": ["lfit"] * 2}, id="a/1")
    labelled = label_episode(episode, saved(tmp_path, "episode_id,task\na/1,lift"))
    assert labelled.steps["language_instruction"].tolist() == ["lift"] * 2


@pytest.mark.parametrize("edit", [lambda text: text[:-1], lambda text: text.replace('"wipe",', "", 1)])
def test_labels_that_were_spoilt_in_a_manifest_are_not_replayed(edit, tmp_path, out):
    labels = saved(tmp_path, "episode_id,task\narm/1,wipe\narm/2,lift")
    cli("convert", build(tmp_path / "arm", video=None), "-o", out, "--label", labels)
    change(out / "manifest.json", lambda own: (t := own["recipe"]["steps"][0]["table"]).update(value=edit(t["value"])))
    result = cli("convert", "--recipe", out / "manifest.json", "-o", tmp_path / "again", status=2)
    assert "step 1: its entry is wrong" in result.stderr
