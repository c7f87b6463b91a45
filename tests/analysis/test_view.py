"""The server of `view`, without a browser, and what it shares with the report."""

import base64
import io
import json
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
from analysis import teleoperated
from analysis.viewing import view
from PIL import Image
from support import EXAMPLE, cli

from beam_envlog import Episode, UsageError, open_episodes
from beam_envlog._analysis.viewer import _episodes
from beam_envlog._analysis.viewer._ticks import Ticks
from beam_envlog._lists._id_files import ListRow, read_list
from beam_envlog._lists._label_files import from_text, read_labels
from beam_envlog._model._episode import block_of


def ask(address, body=None, **headers):
    request = urllib.request.Request(address, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return answer.status, answer.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def rows_when_done(address):
    deadline = time.monotonic() + 120
    while not (found := json.loads(ask(f"{address}changes/0")[1]))["status"]["isDone"]:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    rows = {}
    for change in found["changes"]:
        for key, values in change["columns"].items():
            for n, place in enumerate(change["places"]):
                rows.setdefault(place, {})[key] = values[n] if isinstance(values, list) else values["all"]
    assert found["status"]["problems"] == []
    return rows


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return teleoperated.write(tmp_path_factory.mktemp("arm") / "data")


def test_a_task_that_is_both_a_field_and_metadata_is_shown_once():
    def texts(task):
        found = _episodes.details(block_of(Episode({"task": ["lift"]}, metadata={"task": task})), 9000, False)
        return {own["name"]: own["texts"][0] for own in found["texts"]}

    assert (texts("lift"), texts("drop")) == ({"task": "lift"}, {"task": "lift", "metadata/task": "drop"})


def test_each_fault_of_teleoperation_is_found_in_h264_with_its_place(arm):
    suspects = json.loads(cli("stats", arm, "--json").stdout)["suspects"]
    found = {
        kind: [(own["id"], own["field"], own.get("dimension"), own["step"]) for own in suspect["evidence"]]
        for kind, suspect in suspects.items()
    }
    assert found == {kind: [(f"arm/{number}", *place)] for kind, (number, *place) in teleoperated.PLANTED.items()}
    assert suspects["joint_jump"]["evidence"][0]["text"].startswith("observation/state[elbow] jumps by")


def test_the_server_gives_frames_and_saves_marks_for_its_own_page_only(arm, tmp_path, out):
    with view(arm, "--workers", 1, cwd=tmp_path) as address:
        origin = address[: address.index("/", 8)]
        assert origin.startswith("http://127.0.0.1:") and ask(address)[0] == 200
        assert [ask(origin + path)[0] for path in ("/", "/changes/0", "/wrong/changes/0")] == [403] * 3
        assert ask(address, Host="example.org")[0] == 403
        assert (
            ask(f"{address}marks", {"places": [0], "cells": {"ticked": "yes"}}, Origin="http://example.org")[0] == 403
        )
        assert ask(f"{address}manifest.json")[0] == 404
        assert (
            ask(f"{address}marks", {"places": [0], "cells": {"source": "x"}})[0]
            == ask(f"{address}episodes/99")[0]
            == 400
        )
        assert not list(tmp_path.iterdir())

        rows = rows_when_done(address)
        assert {own["kind"]: place for place, row in rows.items() for own in row.get("evidence", ())} == {
            kind: own[0] for kind, own in teleoperated.PLANTED.items()
        }
        content = ask(f"{address}episodes/2/frames/50/51")[1]
        first = Image.open(io.BytesIO(content[4 : 4 + int.from_bytes(content[:4], "little")]))
        assert np.array_equal(first, open_episodes(arm)[2].steps["observation"]["images"]["front"][50])
        for place, cells in {
            1: {"ticked": "yes", "note": "12"},
            2: {"task": '=fold, "neatly"'},
            3: {"ticked": ""},
        }.items():
            assert ask(f"{address}marks", {"places": [place], "cells": cells}, Origin=origin)[0] == 200
    ticks = tmp_path / "ticks.csv"
    assert '"=' not in ticks.read_text()
    assert cli("convert", arm, "-o", out, "--format", "lerobot", "--exclude-ids", ticks, "--label", ticks).stderr == ""
    tasks = {episode.id: episode.steps["task"][0] for episode in open_episodes(out)}
    assert tasks == {f"arm/{n}": '=fold, "neatly"' if n == 2 else "stack the cups" for n in range(9) if n != 1}


def test_it_shows_what_the_steps_leave_and_marks_the_source_episodes(tmp_path, out):
    first = open_episodes(EXAMPLE)[0]
    (tmp_path / "old.txt").write_text(first.id)
    flags = ["--exclude-ids", "old.txt", "--top", 5, "--every", 2, "--workers", 1]
    cli("convert", EXAMPLE, "-o", out, *flags, cwd=tmp_path)
    with view(EXAMPLE, *flags, "--ticks", "new.csv", cwd=tmp_path) as address:
        rows = rows_when_done(address)
        assert sorted((row["name"], row["steps"]) for row in rows.values()) == sorted(
            (e.id, e.num_steps) for e in open_episodes(out)
        )
        ask(f"{address}marks", {"places": [0], "cells": {"ticked": "yes"}})
    whole = open_episodes(EXAMPLE).by_id(rows[0]["name"])
    assert read_list(tmp_path / "new.csv") == (set(), {ListRow(whole.id, str(EXAMPLE), whole.num_steps, whole.key)})


def test_a_file_of_ticks_may_be_edited_by_hand(tmp_path):
    path = tmp_path / "ticks.csv"
    path.write_text("\ufeffMy list\n\nEpisode ID;Ticked;Task;Grade\na/1;X;;3\na/2;FALSE;wipe;\n;;;\na/3;;;\n")
    ticks = Ticks(str(path))
    assert (read_list(path)[0], ticks.marks_of(ListRow("a/2", "/x", 5))["newTask"]) == ({"a/1"}, "wipe")
    ticks.change([ListRow("a/1", "/x", 5)], {"ticked": ""}), ticks.change([ListRow("a/4", "/x", 5)], {"ticked": "yes"})
    assert read_list(path) == (set(), {ListRow("a/4", "/x", 5)})
    assert from_text(read_labels(path)) == (
        [ListRow("a/1"), ListRow("a/2")],
        {"grade": [3, None], "task": [None, "wipe"]},
    )
    for text, cause in {
        "episode_id,task\na/1,x": "no column ticked",
        "episode_id,ticked\na/1,maybe": "neither yes nor no",
    }.items():
        path.write_text(text)
        with pytest.raises(UsageError, match=cause):
            Ticks(str(path))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_thinned_curves_keep_each_spike_with_its_own_step(dtype):
    column = np.random.default_rng(0).integers(0, 9, (5000, 3)).astype(dtype) + (2**60 if dtype == "i8" else 0)
    spikes = {0: [17, 2500], 2: [4001]}
    for line, steps in spikes.items():
        column[steps, line] += 100
    found = _episodes.curves(column, np.arange(5000), 2000, [1234])
    steps, values = (
        np.frombuffer(base64.b64decode(found[key]), type_).reshape(3, -1)
        for key, type_ in (("steps", "i4"), ("values", dtype))
    )
    assert found["isThinned"] and np.array_equal(values, np.take_along_axis(column.T, steps, axis=1))
    assert all({*own, 1234} <= set(steps[line]) for line, own in spikes.items())
