import inspect
import subprocess
import sys

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to
from support import EXAMPLE, cli, convert, expects, manifest, pipeline, recorded, table

from beam_envlog import UsageError, open_episodes, transforms
from beam_envlog._formats._range import EpisodeRange

SCRIPT = """
import os, sys
import beam_envlog
from beam_envlog import transforms
import apache_beam as beam

def change(episode):
    {body}
    return episode

with beam_envlog.pipelines.local_pipeline(workers=2) as pipeline:
    pipeline | transforms.ReadEpisodes(sys.argv[1]) | beam.Map(change) | transforms.WriteEpisodesToParquet(sys.argv[2])
"""


@pytest.mark.parametrize(("body", "message"), [("pass", None), ("os._exit(3)", "exited with status 3")])
def test_the_local_pipeline_needs_no_main_guard_and_never_hangs(body, message, tmp_path, out):
    (tmp_path / "script.py").write_text(SCRIPT.format(body=body))
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py", EXAMPLE, out], capture_output=True, text=True, timeout=120
    )
    if message:
        assert (result.returncode, message in result.stderr, list(out.glob("*"))) == (1, True, [])
    else:
        assert (result.returncode, result.stderr, table(out).num_rows) == (0, "", 12_087)


BREAKS_AS_IT_CLOSES = """
import multiprocessing, time
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcServer

def close(server, close=GrpcServer.close):
    server.control_server.stop(0).wait()
    multiprocessing.active_children()[0].kill()
    time.sleep(1)
    close(server)

GrpcServer.close = close
"""


def test_a_worker_that_is_lost_as_beam_closes_fails_nothing(tmp_path, out):
    (tmp_path / "script.py").write_text(BREAKS_AS_IT_CLOSES + SCRIPT.format(body="pass"))
    subprocess.run([sys.executable, tmp_path / "script.py", EXAMPLE, out], check=True, timeout=120)
    assert table(out).num_rows == 12_087


def test_the_parts_of_beam_that_the_local_runner_uses_are_there():
    """If this fails, a release of Beam has changed them: see pipelines/_runners/_beam_internals.py."""
    from apache_beam.runners.portability import portable_runner
    from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
    from apache_beam.runners.worker import sdk_worker

    handler = worker_handlers.GrpcWorkerHandler
    assert list(inspect.signature(handler.__init__).parameters) == ["self", "state", "provision_info", "grpc_server"]
    assert all(hasattr(handler, name) for name in ("host_from_worker", "start_worker", "register_environment"))
    assert "add_insecure_port('[::]:0')" in inspect.getsource(worker_handlers.GrpcServer)
    assert "default_environment" in inspect.signature(fn_runner.FnApiRunner).parameters
    assert "worker_id" in inspect.signature(sdk_worker.SdkHarness).parameters
    assert "self._job_id" in inspect.getsource(portable_runner.PipelineResult)


@pytest.mark.parametrize("step", [transforms.DropFields("discount"), beam.Map(lambda episode: episode)])
def test_building_a_pipeline_writes_nothing(step, out):
    root = pipeline()
    root | transforms.ReadEpisodes(EXAMPLE) | step | transforms.WriteEpisodesToParquet(out)
    assert not out.exists()
    root.run().wait_until_finish()
    assert manifest(out)["episodes"]["written"] == 100


@pytest.mark.parametrize("is_used", [False, True])
def test_a_collection_is_filled_only_if_something_else_uses_it(is_used, out, monkeypatch):
    reads, read = [], EpisodeRange.read
    monkeypatch.setattr(EpisodeRange, "read", lambda self, *rest: reads.append(self.count) or read(self, *rest))
    with pipeline() as root:
        episodes = root | transforms.ReadEpisodes(EXAMPLE) | transforms.FilterEpisodes("index < 30")
        episodes | transforms.ToTransitions() | transforms.WriteEpisodesToParquet(out)
        if is_used:  # after the writer was added
            assert_that(episodes | beam.combiners.Count.Globally(), equal_to([30]))
    assert (sum(reads), manifest(out)["episodes"]["written"]) == (201 if is_used else 101, 30)  # One is a trial.


def test_a_map_that_doubles_episodes(out, tmp_path):
    (tmp_path / "twice.py").write_text("def twice(episode): return [episode, episode]")
    cli("convert", EXAMPLE, "-o", out, "--episodes", ":5", "--map", "twice:twice", cwd=tmp_path)
    other = convert(
        EXAMPLE, tmp_path / "other", beam.FlatMap(lambda episode: [episode] * 2), read={"episodes": range(5)}
    )
    for found in (manifest(out), other):
        assert found["episodes"] == {"read": 5, "written": 5, "filtered": 0, "damaged": 0}
    assert table(out, "episodes") == table(tmp_path / "other", "episodes")
    assert table(out, "episodes")["episode_index"].to_pylist() == list(range(10))
    assert table(out, "episodes")["episode_id"].to_pylist() == [
        e.id + end for e in open_episodes(EXAMPLE)[:5] for end in ("", "~2")
    ]


def test_windowed_input(out):
    stamped = beam.Map(lambda episode: beam.window.TimestampedValue(episode, episode.index))
    windowed = beam.WindowInto(beam.window.FixedWindows(7))
    found = convert(EXAMPLE, out, stamped, windowed, transforms.FilterEpisodes("index != 3"))
    assert found["filters"] == [{"name": "where index != 3", "dropped": 1}]
    assert [episode.id for episode in open_episodes(out)] == [e.id for e in open_episodes(EXAMPLE) if e.index != 3]


def test_the_manifest_has_each_steps_arguments(out):
    found = convert(recorded("images"), out, transforms.EncodeImages("jpeg", quality=60))
    assert found["recipe"]["steps"] == [{"step": "EncodeImages", "encoding": "jpeg", "fields": None, "quality": 60}]


def test_the_library_names_arguments_and_the_command_flags(out):
    convert(EXAMPLE, out)
    with pytest.raises(UsageError, match="Use `overwrite=True`, or"):
        convert(EXAMPLE, out)
    assert "Use --overwrite, or" in cli("convert", EXAMPLE, "-o", out, status=2).stderr


def test_the_help_has_the_flags_by_stage():
    lines = cli("convert", "--help").stdout.splitlines()
    headings = [line for line in lines if line.endswith(":") and not line.startswith(" ")]
    assert headings == [
        "Output:",
        "Recipes:",
        "Reading:",
        "Picking episodes:",
        "Editing steps:",
        "Converting:",
        "Applying a review:",
        "Writing:",
        "Options:",
    ]


def test_a_writer_applies_its_own_step_although_an_equal_one_came_before(out):
    cut = transforms.CutEpisodes("reward > 0")
    task = transforms.SetField("task", "'balance'")
    convert(EXAMPLE, out, transforms.DropFiller(), cut, task, to="lerobot", fps=10, read={"episodes": (0, 1)})
    source, pieces = open_episodes(EXAMPLE)[0], list(open_episodes(out))
    assert [piece.num_steps for piece in pieces] == [1] * (source.num_steps - 1)
    assert [piece.steps["action"][0] for piece in pieces] == source.steps["action"][:-1].tolist()


@expects("lost their last action")
def test_warnings_reach_the_manifest_after_a_transform_of_ones_own(out, tmp_path):
    def steps():
        return transforms.DropFiller(), transforms.ToTransitions()

    direct = convert(EXAMPLE, tmp_path / "direct", *steps())
    assert "lost their last action" in direct["warnings"][0]
    assert convert(EXAMPLE, out, beam.Map(lambda episode: episode), *steps())["warnings"] == direct["warnings"]


@pytest.mark.parametrize("between", [[], ["own"]])
def test_steps_that_read_alike_keep_their_own_counts(between, out):
    def first_of(count):
        return transforms.FilterByIds([episode.id for episode in open_episodes(EXAMPLE)[count : count + 2]], True)

    own = [beam.Map(lambda episode: episode) for _ in between]
    found = convert(EXAMPLE, out, "A" >> first_of(0), *own, "B" >> first_of(1))
    assert found["filters"] == [{"name": "exclude 2 listed ids", "dropped": count} for count in (2, 1)]


def test_each_branch_of_a_pipeline_keeps_its_own_counts(out):
    with pipeline() as root:
        branches = [
            root | f"Read{n}" >> transforms.ReadEpisodes(EXAMPLE, episodes=(n, n + 10)) | f"Keep{n}" >> keep
            for n, keep in ((0, transforms.FilterEpisodes("index < 3")), (10, transforms.FilterEpisodes("index < 15")))
        ]
        branches | beam.Flatten() | transforms.WriteEpisodesToParquet(out)
    counts = {entry["name"]: entry["dropped"] for entry in manifest(out)["filters"]}
    assert counts == {"where index < 3": 7, "where index < 15": 5}


def test_a_users_dofn_with_state_is_still_known_as_one():
    from apache_beam.transforms import core, userstate

    state = beam.DoFn.StateParam(userstate.BagStateSpec("seen", beam.coders.VarIntCoder()))

    class Counting(beam.DoFn):
        def process(self, element, seen=state):
            yield element

    pipeline()  # This loads what remembers the DoFns that have no state.
    dofns = [
        core.CallableWrapperDoFn(lambda element: [element]),
        Counting(),
        core.CallableWrapperDoFn(Counting().process),
    ]
    assert list(map(userstate.is_stateful_dofn, dofns * 2)) == [False, True, True] * 2
