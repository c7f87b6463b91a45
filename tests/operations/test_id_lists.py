"""A list of ids hits just the episodes that it means."""

import csv
import html
import re
import shlex

import pytest
from formats.handmade import LENGTHS, LIST, build, change, numbers_of, read
from formats.robots import robot
from support import EXAMPLE, cli, recorded

from beam_envlog import open_episodes, write_episodes


@pytest.fixture
def namesakes(tmp_path):
    for owner, first in (("alice", 0), ("malice", 128)):
        build(tmp_path / "in" / owner / "arm", video=None, first_number=first)
    return tmp_path / "in"


def kept(source, text, out, flag="--ids"):
    (path := out.with_name("list.csv")).write_text(text)
    said = cli("convert", source, "-o", out, flag, path, "--workers", 1).stderr
    return list(open_episodes(out)), said


def refusal(source, text, out, flag="--ids"):
    (path := out.with_name("list.csv")).write_text(text)
    return cli("convert", source, "-o", out, flag, path, status=2).stderr


def firsts(episodes):
    return [int(episode.steps["action"][0, 0]) for episode in episodes]


@pytest.mark.parametrize(
    "text",
    [
        "episode_id,source\narm/1,alice/arm\n",
        "Source;Num Steps;Episode ID\r\nalice\\arm\\ ; 7,0 ;arm/1\r\n",
        "episode_id,source,num_steps\nepisode_id,source,num_steps\narm/1,./in/alice/arm/,\n",
    ],
)
def test_the_source_is_the_end_of_a_path(text, namesakes, out):
    episodes, said = kept(namesakes, text, out)
    assert (firsts(episodes), said) == ([16], "")


def test_an_id_in_two_sources_is_refused_with_both_names(namesakes, out):
    assert f"in {namesakes}/alice/arm and {namesakes}/malice/arm" in refusal(namesakes, "arm/1", out)


def test_a_list_from_before_a_renumbering_drops_no_other_episode(tmp_path, out):
    source = build(tmp_path / "arm", lengths=LENGTHS[1:], video=None)
    said = refusal(source, f"episode_id,num_steps\narm/1,{LENGTHS[1]}", out, "--exclude-ids")
    assert "1 differ only in source or num_steps" in said


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('episode_id,note\n " a " ,x\n', [" a "]),
        ('" a "\n', [" a "]),
        ("id\n a \n", ["a"]),
        ("episode_id\nepisode_id", ["episode_id"]),
    ],
)
def test_any_id_can_be_listed(text, wanted, tmp_path, out):
    write_episodes([robot(n, 2, {}).replace(id=id) for n, id in enumerate([" a ", "a", "episode_id"])], tmp_path / "in")
    episodes, said = kept(tmp_path / "in", text, out)
    assert ([episode.id for episode in episodes], said) == (wanted, "")


def test_number_counts_within_each_source(namesakes):
    assert firsts(open_episodes(namesakes).where("number == 4")) == [64, 192]
    logs = open_episodes([EXAMPLE, recorded("many_shards")])
    assert [e.id for e in logs.where("number == 5")] == [
        open_episodes(p)[5].id for p in (EXAMPLE, recorded("many_shards"))
    ]


@pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
def test_number_is_lerobots_own_despite_a_gap(tmp_path):
    change((source := build(tmp_path / "arm", "v2.1", video=None)) / LIST["v2.1"], lambda listed: listed.pop(1))
    assert firsts(open_episodes(source, skip_damaged=True).where("number == 4")) == [64]


def test_the_reports_command_and_the_suspects_drop_duplicates_and_keep_their_originals(tmp_path):
    for owner in ("alice", "bob"):
        build(tmp_path / "in" / owner / "arm", "v2.1", video={"g": "1"})
    flags = ("--where", "number < 4", "--every=2")
    cli("stats", "in", *flags, "--report", "page.html", "--suspects", "exclude.csv", cwd=tmp_path)
    rows = list(csv.reader((tmp_path / "exclude.csv").read_text().splitlines()))
    bob, source = open_episodes(tmp_path / "in")[len(LENGTHS) :], f"{tmp_path}/in/bob/arm"
    assert rows[0] == ["episode_id", "source", "num_steps", "key", "kinds"]
    assert rows[1:] == [[bob[n].id, source, str(LENGTHS[n]), bob[n].key, "duplicate"] for n in range(4)]
    command = shlex.split(
        html.unescape(re.search(r'id="command"[^>]*>(.*?)</pre>', (tmp_path / "page.html").read_text())[1])
    )
    lines = (tmp_path / "exclude.csv").read_text().replace("kinds", "ticked").replace("duplicate", "yes")
    (tmp_path / "page-ticks.csv").write_text(lines)
    assert "several sources" not in cli(*command[1:], cwd=tmp_path).stderr
    assert "(lerobot, v2.1)" in cli("inspect", tmp_path / "curated").stdout
    assert read(tmp_path / "curated")[0] == [numbers_of(number)[::2] for number in range(4)]
