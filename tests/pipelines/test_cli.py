import contextlib
import json
import os
import subprocess
import sys

import pytest
from support import COMMAND, DATA, EXAMPLE, cli, manifest, recorded, table

from beam_envlog import Error
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._passes import _checking, _preview
from beam_envlog._read._planning import make_plan, selected
from beam_envlog._system import _machine
from beam_envlog.operations._picking._filtering import FilterEpisodes
from beam_envlog.pipelines._commands import _summary
from beam_envlog.pipelines._runners import _local


@pytest.mark.parametrize("arguments", [["--help"], ["convert", "--help"], ["inspect", EXAMPLE], ["verify", EXAMPLE]])
def test_beam_is_imported_only_to_run_a_pipeline(arguments):
    imports = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "click" in imports
    assert "apache_beam" not in imports


def test_inspect():
    found = json.loads(cli("inspect", recorded("ragged"), "--json").stdout)
    assert (found["episodes"], found["steps"], found["always_none"]) == (5, 33, ["custom_data"])
    assert found["fields"]["observation/points"] == {"dtype": "float32", "shape": [None, 3], "nullable": True}
    assert {"field": "observation", "spec": "float32[3]", "data": None} in found["spec_mismatches"]
    assert json.loads(cli("inspect", EXAMPLE, "--json").stdout)["spec_mismatches"] == []
    assert "custom_data/success" in cli("inspect", recorded("late_keys")).stdout
    shown = cli("inspect", recorded("clashing")).stdout
    assert "5 episodes, 33 steps" in shown
    assert "[red]\\x1b[2J" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("name", ["parquet", "tfrecord"])
def test_every_command_reads_datasets(name):
    found, logged = (
        json.loads(cli("inspect", path, "--json").stdout) for path in (DATA / "format-1" / name, recorded("jagged"))
    )
    assert [found[key] for key in ("episodes", "steps", "fields")] == [
        logged[key] for key in ("episodes", "steps", "fields")
    ]
    assert json.loads(cli("stats", DATA / "format-1" / name, "--json").stdout)["steps"] == 33


@pytest.mark.parametrize("workers", [1, 2])
def test_a_piped_run_prints_its_summary_and_nothing_else(workers, out):
    flags = ["--episodes", "10:", "--where", "num_steps > 100", "--sample", 0.5, "--workers", workers]
    result = cli("convert", EXAMPLE, "-o", out, *flags)
    counts, lines = manifest(out)["episodes"], result.stdout.splitlines()
    assert result.stderr == ""
    assert lines[0] == f"Read 90 episodes: {counts['written']} written, {counts['filtered']} filtered, 0 damaged."
    assert [line.partition(": ")[2] for line in lines[1:3]] == ["sample 0.5 with seed 0", "where num_steps > 100"]
    assert lines[3].endswith("steps/s.")
    assert lines[-1].startswith("Time: reading ")
    assert sum(int(share.strip("%,.")) for share in lines[-1].split()[2::2]) in range(97, 104)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_terminal_gets_a_progress_bar(workers, out):
    ours, theirs = os.openpty()
    command = [*COMMAND, "convert", EXAMPLE, "-o", out, "--workers", workers]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    assert b"Reading" in shown
    assert b"/100" in shown


def test_flags_apply_in_their_fixed_order(out, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def double(e):\n    print('hello')\n    return e.with_steps(reward=2 * e.steps['reward'])\n"
    )
    flags = [
        "--cast",
        "r=float32",
        "--rename",
        "reward=r",
        "--select",
        "reward,observation",
        "--window",
        2,
        "--transitions",
        2,
    ]
    flags += [
        "--gamma",
        0.5,
        "--stack-frames",
        3,
        "--map",
        "mine:double",
        "--where",
        "max(reward) == 1",
        "--episodes",
        "4:5",
    ]
    result = cli("convert", EXAMPLE, "-o", out, *flags, cwd=tmp_path)
    assert "hello" not in result.stdout
    assert table(out).column_names == ["episode_index", "step_index", "observation", "r"]
    assert table(out)["r"].to_pylist() == [[3, 3]] * 249 + [[3, 2]]
    assert str(table(out).schema.field("observation").type).endswith("float>[4]>[3]>[2]")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "num_steps = 5"], "Use =="),
        (["--where", "metadata.polcy == 'expert'"], "Did you mean 'metadata.policy'"),
        (["--where", "max(observation.x) > 1"], "Did you mean 'observation'"),
        (["--where", "reward > 0"], "not one boolean"),
        (["--where", "metadata.policy"], "not one boolean"),
        (["--where", "max(reward)"], "not one boolean"),
        (["--fields", "obsrvation"], "Did you mean 'observation'"),
        (["--transitions", "1", "--drop", "next_observaton"], "Did you mean 'next_observation'"),
        (["--cast", "reward=floot"], "not a number type"),
        (["--map", "json:nothing"], "json has no function nothing"),
        (["--map", "absent:f"], "No module named"),
        (["--stride", "2"], "--stride does nothing without --window"),
        (["--preset", "vla", "--format", "parquet"], "writes tfrecord"),
        (["--split", "train=0.9,val=0.2"], "add up to 1"),
        (["--alignment", "logged", "--transitions", "1"], "logged"),
        (["--normalize", "absent.json"], "beam-envlog stats"),
        (["--images", "png"], "looks like an image"),
        (["--", "--runner=DataflowRunner"], "--project=my-project --region=us-central1 --temp_location=gs://"),
        (["--", "--runner=DataflowRunner", "--project=p", "--region=r", "--temp_location=gs://b"], "cannot reach"),
        (["--", "--runner=Nonsense"], "Nonsense"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_call_exits_2_with_one_line_before_any_work(flags, message, out):
    (line,) = cli("convert", EXAMPLE, "-o", out, *flags, status=2).stderr.splitlines()
    assert message in line
    assert not out.exists()


def test_a_rare_field_is_not_taken_for_a_misspelling(out):
    cli("convert", recorded("late_keys"), "-o", out, "--where", "any(custom_data.success)")
    assert table(out, "episodes")["episode_index"].to_pylist() == [38]


def test_on_large_data_a_name_that_was_not_seen_may_be_rare(monkeypatch):
    def check(expression):
        return _checking.with_names_checked(make_plan(EXAMPLE).episodes, ReadOptions(), [FilterEpisodes(expression)])

    monkeypatch.setattr(_preview, "SEARCH_BYTES", 100_000)
    with pytest.raises(Error, match=r"Did you mean 'metadata.policy'.*write metadata\['polcy'\]"):
        check("metadata.polcy == 1")
    for expression in ("metadata['polcy'] == 1 ", "metadata.success"):
        assert check(expression)[0].unconfirmed  # The job looks for it, and fails if no episode has it.


def test_a_dry_run_shows_the_plan_and_writes_nothing(out):
    shown = cli("convert", EXAMPLE, "-o", out, "--dry-run", "--preset", "rllib", "--workers", 2).stdout
    assert "100 episodes" in shown
    assert "Workers   2 on this machine" in shown
    assert ["new_obs", "float32", "[4]"] in [line.split() for line in shown.splitlines()]
    assert not out.exists()


def test_a_dry_run_shows_roles_and_offers_no_flag_that_convert_lacks(out):
    alice = EXAMPLE.with_name("merge") / "raw" / "alice"
    shown = cli("convert", alice, "-o", out, "--dry-run", "--set", "action=pad(action, 40)").stdout
    (action,) = (line.split() for line in shown.splitlines() if line.startswith("action "))
    assert action[:4] == ["action", "float32", "[40]", "action"]
    assert action[-1].endswith("...")
    assert "--json" not in shown


def test_shell_completion():
    variables = {
        "_BEAM_ENVLOG_COMPLETE": "bash_complete",
        "COMP_WORDS": "beam-envlog convert x --num",
        "COMP_CWORD": "3",
    }
    assert cli(env=os.environ | variables).stdout == "plain,--num-shards\n"


def test_workers_follow_cores_and_memory(monkeypatch):
    def choose(cores, memory, max_steps=None):
        monkeypatch.setattr(_machine, "usable_cores", lambda: cores)
        monkeypatch.setattr(_machine, "usable_memory", lambda free=False: memory)
        return _local.choose_workers(
            selected(make_plan(EXAMPLE), ReadOptions(max_episode_steps=max_steps)), is_plain=False
        )

    assert [choose(8, 64 << 30), choose(8, 2 << 30), choose(8, 1 << 20), choose(8, 10_000, 5)] == [8, 4, 1, 1]
    with pytest.raises(Error, match="max_episode_steps="):
        choose(8, 10_000)


def test_the_advice_follows_the_bottleneck():
    spent = {"reading": 1, "decoding": 50, "transforms": 2, "encoding": 3, "writing": 4}
    assert "--workers 8" in _summary.advice(spent, 1, 8)
    assert "faster disk" in _summary.advice(spent | {"writing": 99}, 1, 8)


def test_the_console_script_is_installed():
    script = os.path.join(os.path.dirname(sys.executable), "beam-envlog")
    assert subprocess.check_output([script, "--version"], text=True).startswith("beam-envlog, version")
