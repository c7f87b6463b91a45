import os
import shutil
import subprocess
import sys
from collections import Counter

import oracle
import pytest
from formats.handmade import build
from support import DATA, EXAMPLE, KILLED, cli, expects, manifest, pipeline, recorded, shard_file, table

from beam_envlog import Error, UsageError, open_episodes, transforms, write_episodes
from beam_envlog._formats import _segment


@pytest.mark.parametrize("name", ["my logs", "données 日志", "run[1]", "a*b?", "50% #1 $(x) 'q'", "-dash"])
def test_awkward_names(name, copy_of, tmp_path):
    copy_of("plain", f"{name}/{name}")
    cli("convert", f"./{name}/", "-o", f"./{name} out/", cwd=tmp_path)
    oracle.assert_tables(
        table(tmp_path / f"{name} out"), table(tmp_path / f"{name} out", "episodes"), recorded("plain")
    )
    assert len(open_episodes(f"{tmp_path}/{name}/*")) == len(open_episodes(tmp_path / f"{name} out")) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8(copy_of, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    cli("convert", copy_of("plain", name), "-o", tmp_path / f"{name}-out")
    assert len(list(open_episodes(tmp_path / f"{name}-out"))) == 5


def test_home_globs_and_depth(copy_of, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    copy_of("abandoned", "logs/b/deep/er")
    copy_of("plain", "logs/a")
    (tmp_path / "logs" / "notes").mkdir()
    for folder in (tmp_path / "logs", tmp_path / "logs" / "a", shard_file(tmp_path / "logs" / "a").parent):
        for stray in (".DS_Store", "._steps.riegeli", "manifest.json"):
            (folder / stray).write_text("{}")
    for source in ("~/logs", "~/logs/*", "~/logs/**", ["~/logs/b", "~/logs/a"]):
        assert [episode.num_steps for episode in open_episodes(source)] == [4, 9, 2, 6, 12, 1, 5, 1, 1, 7, 3]


def test_links_and_a_log_named_twice(copy_of, tmp_path):
    log = copy_of("many_shards", "logs/run")
    shard = shard_file(log, shard=1).parent
    (tmp_path / "logs" / "latest").symlink_to(log)
    (tmp_path / "shard").symlink_to(shard)
    (log / "up").symlink_to(tmp_path)
    (log / "nowhere").symlink_to(tmp_path / "absent")
    wanted = list(open_episodes(recorded("many_shards")))
    for source in (
        tmp_path / "logs",
        tmp_path / "logs" / "latest",
        [log, f"{log}/", shard, tmp_path / "logs" / "latest"],
    ):
        assert list(open_episodes(source)) == wanted
    for source in (shard, tmp_path / "shard"):
        assert [episode.id for episode in open_episodes(source)] == [episode.id for episode in wanted[2:4]]


def test_one_shard_keeps_its_logs_metadata(out):
    cli("convert", shard_file(recorded("many_shards")).parent, "-o", out)
    assert manifest(out)["logs"][0]["metadata"] == {"experiment": "many_shards"}


def test_an_earlier_output_among_logs_is_not_read_twice(copy_of, tmp_path):
    copy_of("jagged", "work/log")
    shutil.copytree(DATA / "format-1" / "parquet", tmp_path / "work" / "out")
    for source in (tmp_path / "work", tmp_path / "work" / "*"):
        with pytest.raises(UsageError, match=r"out: it may have been made from the logs .* read twice"):
            open_episodes(source)
    assert len(open_episodes(list((tmp_path / "work").iterdir()))) == 10
    assert cli("verify", tmp_path / "work").stdout.count(": ok, 5 episodes") == 2


def test_someone_elses_dataset_among_logs_is_read(copy_of, tmp_path):
    copy_of("plain", "work/log")
    build(tmp_path / "work" / "arm", video=None)
    for source in (tmp_path / "work", tmp_path / "work" / "*"):
        assert Counter(os.path.basename(episode.source) for episode in open_episodes(source)) == {"arm": 6, "log": 5}


def test_an_output_is_not_read_together_with_the_dataset_that_it_was_made_from(tmp_path):
    write_episodes(open_episodes(build(tmp_path / "work" / "arm", video=None)), tmp_path / "work" / "out")
    with pytest.raises(UsageError, match=r"out: it was made from .*arm, which is in"):
        open_episodes(tmp_path / "work")
    shutil.rmtree(tmp_path / "work" / "arm")
    build(tmp_path / "work" / "other", video=None, first_number=128)
    assert len(open_episodes(tmp_path / "work")) == 12


@pytest.mark.parametrize(
    ("name", "cause"), [("old/trajectories.riegeli", "first release"), ("day2/run.bag", "is a ROS bag that is empty")]
)
def test_data_that_cannot_be_read_is_not_passed_over(name, cause, copy_of, tmp_path):
    log = copy_of("plain", "work/log")
    for path in (*(log / f"{n}.db3" for n in range(101)), log.with_name("policy.pt"), log.parent / name):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for source in (log.parent, log.parent / "*"):
        with pytest.raises(UsageError, match=f"{cause}.* name the other sources"):
            open_episodes(source)
    (log.parent / name).unlink()
    assert len(open_episodes(log.parent)) == 5


def test_a_final_step_that_no_source_can_have_is_refused():
    with pytest.raises(UsageError, match="says itself that its final steps are filler"):
        open_episodes(recorded("plain"), final_step="action")


def test_wrong_paths_say_what_was_found(tmp_path):
    for name in ("photos/a.jpg", "old/trajectories.riegeli"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "empty").mkdir()
    cases = {
        tmp_path / "fotos": "no such folder. Did you mean .*photos",
        tmp_path / "photos": "found a.jpg, but no steps.riegeli",
        tmp_path / "empty": "found no files",
        tmp_path / "old": "before EnvLogger's first release",
        tmp_path / "x*": "no folder matches",
        shard_file(EXAMPLE): "this is a file.*Name its folder",
        "ftp://host/logs": "not supported",
    }
    for source, message in cases.items():
        with pytest.raises(UsageError, match=message):
            open_episodes(source)


@pytest.mark.skipif(os.name != "posix", reason="makes links")
@pytest.mark.parametrize("platform", ["linux", "darwin"], ids=["forked workers", "spawned workers"])
def test_a_python_under_a_path_with_a_space(tmp_path, out, platform):
    (tmp_path / "my python").symlink_to(sys.prefix)
    python = tmp_path / "my python" / "bin" / "python"
    code = "from beam_envlog.pipelines import cli; from beam_envlog.pipelines._runners import _local; "
    code += f"_local._CAN_FORK = {platform == 'linux'}; cli.main()"
    subprocess.run([python, "-P", "-c", code, "convert", EXAMPLE, "-o", out, "--workers", "2"], check=True, timeout=120)
    assert table(out).num_rows == 12_087


@pytest.mark.skipif(os.name != "posix", reason="sets a resource limit")
def test_many_shards_under_a_low_limit_of_open_files(tmp_path, out):
    import resource

    for number in range(600):
        shutil.copytree(shard_file(recorded("many_shards")).parent, tmp_path / "log" / f"{number:04d}")
    cli(
        "convert",
        tmp_path / "log",
        "-o",
        out,
        "--workers",
        2,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
    )
    assert table(out, "episodes")["episode_id"].to_pylist() == [f"{n:04d}/{e}" for n in range(600) for e in range(2)]


@expects("steps.riegeli ends", KILLED)
def test_a_growing_log_converts_as_it_stood_when_planned(copy_of, out, monkeypatch):
    log = copy_of("flush_every_step")
    whole = {path: path.read_bytes() for path in log.glob("*/*")}
    for path, content in whole.items():
        path.write_bytes(content[: len(content) // 2])
    wanted, source = list(open_episodes(log)), transforms.ReadEpisodes(log, num_ranges=2)
    for path, content in whole.items():
        path.write_bytes(content)
    shutil.copytree(shard_file(log).parent, log / "0 sorts first")
    monkeypatch.setattr("beam_envlog._system._cache.indexes.get", lambda key: None)  # as on another machine
    with pipeline() as root:
        root | source | transforms.WriteEpisodesToParquet(out)
    assert 1 < len(wanted) < 5
    assert list(open_episodes(out)) == wanted


def test_an_episode_too_long_for_memory_is_refused_before_it_is_decoded(monkeypatch):
    episodes = open_episodes(recorded("images"))
    monkeypatch.setattr(_segment, "episode_memory_limit", lambda: 1_000_000)
    monkeypatch.delattr("beam_envlog._formats.envlogger._shard.StepColumns")
    with pytest.raises(Error, match=r"episode 0 has 18 steps.*max_episode_steps=\d"):
        episodes[0]
