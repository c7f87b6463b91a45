"""`--reader`, on the example's folders of JPEGs."""

import pickle
import runpy
import shutil

import pytest
from support import ROOT, cli, convert, expects, manifest

from beam_envlog import DamageError, Episode, Error, open_episodes

IDS = ["raw/run_1", "raw/run_2", "raw/run_10"]


@pytest.fixture
def job(tmp_path):
    shutil.copytree(ROOT / "examples" / "jpeg_folders", tmp_path / "raw")
    shutil.copy(ROOT / "examples" / "jpeg_folders.py", tmp_path / "own.py")
    return [tmp_path / "raw" / "run_*", "--reader", f"{tmp_path}/own.py:read"]


def test_every_command_takes_it(job, tmp_path, out):
    cli("convert", *job, "-o", out, "--format", "lerobot", "--video", "lossless", "--workers", 2)
    read, written = runpy.run_path(str(tmp_path / "own.py"))["read"], list(open_episodes(out))
    assert [episode.id for episode in written] == IDS
    for episode in written:
        wanted = read(tmp_path / episode.id)
        assert (episode.fps, episode.names) == (10, wanted.names)
        assert (episode.steps["observation"]["images"]["front"] == wanted.steps["observation"]["images"]["front"]).all()
    assert cli("inspect", *job).stdout.startswith("3 episodes, 12 steps")
    assert "ok, 3 episodes" in cli("verify", *job).stdout and "3 episodes" in cli("stats", *job).stdout
    cli("convert", *job, "-o", tmp_path / "table"), cli("diff", job[0], tmp_path / "table", *job[1:])


def test_a_lambda_reaches_workers_and_other_processes(tmp_path, out):
    for number in (1, 2):
        (tmp_path / f"{number}.txt").write_text(f"{number} 5 6")

    def reader(path):
        return Episode({"action": list(map(int, path.read_text().split()))})

    episodes = pickle.loads(pickle.dumps(open_episodes(sorted(tmp_path.glob("*.txt")), reader=lambda p: reader(p))))
    assert [sample["action"] for sample in episodes.samples({"action": 0})] == [1, 5, 6, 2, 5, 6]
    convert(tmp_path / "*.txt", out, read={"reader": reader})
    assert list(open_episodes(out)) == list(episodes)
    with pytest.raises(Error, match=r"1\.txt: the reader .* gave dict"):
        open_episodes(tmp_path / "*.txt", reader=lambda path: {})


@expects("has no steps")
def test_an_exception_is_damage_and_none_is_passed_over(job, tmp_path, out):
    (tmp_path / "raw" / "run_2" / "1.jpg").unlink()
    (tmp_path / "raw" / "run_1" / "steps.csv").write_text("picture\n")
    with pytest.raises(DamageError, match=r"run_2: the reader .* raised FileNotFoundError at line \d+ of own.py"):
        list(open_episodes(job[0], reader=job[2]))
    cli("convert", *job, "-o", out, "--skip-damaged")
    assert manifest(out)["episodes"] == {"read": 3, "written": 1, "filtered": 1, "damaged": 1}


def test_appending_sees_new_paths_and_other_code_or_files(job, tmp_path, out):
    (table := tmp_path / "calibration.txt").write_text("1")
    job = ["convert", *job, "--depends", table, "-o", out, "--append"]
    cli(*job)
    shutil.copytree(tmp_path / "raw" / "run_1", new := tmp_path / "raw" / "run_3")
    (new / "steps.csv").write_text((new / "steps.csv").read_text().replace("0.05", "0.07"))
    cli(*job)
    assert [episode.id for episode in open_episodes(out)] == [*IDS, "raw/run_3"]
    (new / "steps.csv").write_text((new / "steps.csv").read_text().replace("0.07", "0.09"))
    assert "has changed" in cli(*job, status=2).stderr
    table.write_text("2")
    assert "--depends has changed" in cli(*job, status=2).stderr
    table.write_text("1"), (tmp_path / "own.py").write_text((tmp_path / "own.py").read_text() + "\nX = 1")
    assert "--reader has changed" in cli(*job, status=2).stderr


def test_recipes_name_it_and_a_manifest_must_be_allowed_to(job, tmp_path, out):
    cli("convert", *job, "-o", out, "--save-recipe", tmp_path / "recipe.yaml")
    assert "reader: own.py:read" in (tmp_path / "recipe.yaml").read_text()
    assert "would run" in cli("convert", "--recipe", out, "-o", tmp_path / "a", status=2).stderr
    cli("convert", "--recipe", out, "-o", tmp_path / "a", "--run-code")
    cli("convert", "--recipe", tmp_path / "recipe.yaml", "-o", tmp_path / "b")
    assert list(open_episodes(out)) == list(open_episodes(tmp_path / "a")) == list(open_episodes(tmp_path / "b"))
