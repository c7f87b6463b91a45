import json
import math

import apache_beam as beam
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples, neighbours, together
from support import EXAMPLE, cli, convert, recorded, rlds, table

from beam_envlog import UsageError, open_episodes, transforms, write_episodes
from beam_envlog._formats.envlogger._shard import ShardReader
from beam_envlog._lists._id_files import read_list
from beam_envlog._model._episode import block_of
from beam_envlog.operations._picking._ranking import DedupeEpisodes, TopEpisodes


def ranked(step, given):
    fitted = step.fitted(step.look(block_of(episode)) for episode in given[::-1])
    return [episode.index for episode in together(fitted, given)]


@examples
@given(neighbours, st.sampled_from([1, 2, "10%", "50%", "100%"]), st.sampled_from([None, "ending"]))
def test_the_top(given, amount, per):
    wanted = []
    for group in {per and episode.ending for episode in given}:
        members = sorted((e for e in given if (per and e.ending) == group), key=lambda e: (-e.total_reward, e.index))
        wanted += members[: amount if isinstance(amount, int) else math.ceil(len(members) * int(amount[:-1]) / 100)]
    if len({episode.total_reward for episode in given}) == 1 and len(wanted) < len(given):
        with pytest.raises(UsageError, match="none is better"):
            ranked(TopEpisodes(amount, per=per), given)
    else:
        assert ranked(TopEpisodes(amount, per=per), given) == sorted(episode.index for episode in wanted)


@examples
@given(neighbours, st.lists(st.integers(0, 4), min_size=1, max_size=8))
def test_deduping(given, picks):
    copies = [given[pick % len(given)].replace(index=n, id=str(n), metadata=n) for n, pick in enumerate(picks)]
    texts = [repr(dict(episode.steps)) for episode in copies]
    assert ranked(DedupeEpisodes(), copies) == [n for n, text in enumerate(texts) if text not in texts[:n]]


def test_top_and_dedupe_are_the_same_for_any_workers_and_transforms(tmp_path):
    write_episodes(open_episodes(EXAMPLE)[::3], tmp_path / "z")
    sources, flags = (
        [EXAMPLE, tmp_path / "z"],
        ["--dedupe", "--top", "10%", "--by", "num_steps", "--per", "metadata.policy"],
    )
    for workers in (1, 3):
        shown = cli("convert", *sources, "-o", tmp_path / str(workers), "--workers", workers, *flags).stdout
        assert "34 dropped by: dedupe\n  90 dropped by: top 10% by num_steps per metadata.policy" in shown
    steps = transforms.DedupeEpisodes(), transforms.TopEpisodes("10%", lambda e: e.num_steps, "metadata.policy")
    convert(sources, tmp_path / "ours", *steps)
    convert(sources, tmp_path / "mixed", beam.Map(lambda episode: episode), *steps)
    assert all(table(tmp_path / name) == table(tmp_path / "1") for name in ("3", "ours", "mixed"))


@pytest.mark.parametrize(
    "text",
    [
        "s/1\ns/2",
        "\ufeffs/1 \r\n\r\n s/2\r\n",
        "episode_id\ns/1\ns/2\n",
        '"s/1",\n"s/2",\n,\n',
        "Bad episodes, May\n\nnote;Episode_ID\nslow, shaky;s/1\n;s/2\n;\n",
        'id,episode id,note\n7,"s/1","two\nlines"\n8, s/2\n',
        "episode_index\tepisode_id\n1\ts/1\n2\ts/2\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_ids_as_people_save_them(text, encoding, tmp_path):
    (tmp_path / "ids").write_bytes(text.lstrip("\ufeff" if encoding == "utf-16" else "").encode(encoding))
    assert read_list(tmp_path / "ids") == ({"s/1", "s/2"}, set())


@pytest.mark.parametrize(
    ("content", "cause"), [(b"name,note\ns/1,x", "no header says"), (b"caf\xe9/1", "UTF-8"), (None, "No such")]
)
def test_an_ids_file_that_cannot_be_read_says_why(content, cause, tmp_path):
    if content:
        (tmp_path / "ids").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read_list(tmp_path / "ids")


def test_ids_decode_only_what_they_keep(out, monkeypatch):
    ids, decoded, decode = [episode.id for episode in open_episodes(EXAMPLE)], [], ShardReader._decode
    monkeypatch.setattr(
        ShardReader,
        "_decode",
        lambda self, bounds, *a, **k: decoded.append(len(bounds) - 1) or decode(self, bounds, *a, **k),
    )
    with pytest.raises(UsageError, match="1 match no episode, such as 'nobody'"):
        convert(EXAMPLE, out, transforms.FilterByIds([ids[90], ids[5], "nobody"]))
    found = convert(EXAMPLE, out, transforms.FilterByIds([ids[90], ids[5]]))
    assert (table(out, "episodes")["episode_index"].to_pylist(), sum(decoded)) == ([5, 90], 2)
    assert found["filters"] == [{"name": "keep 2 listed ids", "dropped": 98}]


def test_curating_robot_data_is_one_command(out):
    flags = ["--from-split", "train", "--keep-steps", "norm(action) > 0.001", "--every", 2, "--sum-fields", "action"]
    cli("convert", rlds("robot"), "-o", out, *flags, "--top", "50%", "--per", "steps.language_instruction")
    source = open_episodes(rlds("robot"), split="train")
    assert [episode.id for episode in open_episodes(out)] == [source[index].id for index in (0, 2, 4)]
    for episode in open_episodes(out):
        original, steps = source.by_id(episode.id), episode.steps
        assert episode.total_reward == original.total_reward == steps["reward"].sum()
        last = [episode.num_steps - 1]
        assert [steps[name].nonzero()[0].tolist() for name in ("is_first", "is_last", "is_terminal")] == [
            [0],
            last,
            last,
        ]
        np.testing.assert_array_equal(steps["observation"]["state"], original.steps["observation"]["state"][2::2])
        np.testing.assert_allclose(
            steps["action"], original.steps["action"][2:].reshape(-1, 2, 7).sum(axis=1), rtol=1e-6
        )
    records = next(rlds("robot").glob("*-train.tfrecord-*")).read_bytes()
    images = [image["bytes"] for image in table(out)["observation/image"].to_pylist()]
    assert len(images) == 9
    assert all(image.startswith(b"\xff\xd8") and image in records for image in images)


def test_stats_takes_the_flags_that_pick_and_edit(tmp_path):
    (tmp_path / "ids").write_text(open_episodes(rlds("robot"))[0].id)
    flags = ["--from-split", "train", "--exclude-ids", tmp_path / "ids", "--top", 2, "--keep-steps", "norm(action) > 0"]
    found = json.loads(cli("stats", rlds("robot"), "--json", *flags, "--set", "reward=reward * 3").stdout)
    assert (found["episodes"], found["steps"], found["return"]["mean"]) == (2, 13, 3)
    assert found["dropped"] == {"exclude 1 listed id": 1, "top 2 by total_reward": 3}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top", "0"], "such as 10%"),
        (["--top", "0.1"], "such as 10%"),
        (["--top", "5", "--by", "observation"], "for each step"),
        (["--top", "5", "--by", "metadata.policy"], "one number each"),
        (["--top", "5", "--per", "metadata.polcy"], "Did you mean"),
        (["--by", "num_steps"], "--by does nothing without --top"),
        (["--sum-fields", "action"], "without --every or --keep-steps"),
        (["--every", "2", "--sum-fields", "acton"], "Did you mean 'action'"),
        (["--keep-steps", "observation > 0"], "one boolean for each step"),
        (["--set", "task=pick"], "Text needs quotes"),
        (["--set", "x=observation.y"], "no episode has a value"),
        (["--ids", "absent.txt"], "No such file"),
        (["--from-split", "val"], "no split 'val'"),
        (["--alignment", "logged", "--every", "2"], "logged"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_call_exits_2_before_any_work(flags, message, out):
    (line,) = cli("convert", EXAMPLE, "-o", out, *flags, status=2).stderr.splitlines()
    assert message in line
    assert not out.exists()


def test_an_empty_list_of_exclusions_keeps_everything(tmp_path, out):
    (tmp_path / "ids.csv").write_text("episode_id\n")
    assert "5 written" in cli("convert", recorded("plain"), "-o", out, "--exclude-ids", tmp_path / "ids.csv").stdout
