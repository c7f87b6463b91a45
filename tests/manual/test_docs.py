"""Runs every `python` and `sh` snippet in the manual. Those marked `bash` need a cloud, a cluster or set-up."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import apache_beam as beam
import forking
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to
from support import ROOT, USES_FORKS, expects, pipeline, python

from beam_envlog import open_episodes, operations, transforms
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._model._episode import block_of
from beam_envlog.pipelines import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPETS = {page: re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.thorough
@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPETS[page]], ids=lambda page: page.stem)
def test_a_page_can_be_followed_from_top_to_bottom(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    variables = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True, "timeout": 300}
    for language, code in SNIPPETS[page]:
        if language == "python":
            result = python("-c", code, cwd=tmp_path)
        else:
            result = forking.shell(code, **options) if USES_FORKS else subprocess.run(["sh", "-ec", code], **options)
        assert (result.returncode, "Traceback" in result.stderr) == (0, False), code + result.stderr


def example_of(module, name):
    (example,) = re.findall(
        rf"^\s*((?:\w+ \| (?:\w+\(\d+\) \| )?)?{name}\(.*)$", getattr(module, name).__doc__, re.MULTILINE
    )
    return example


@pytest.fixture(scope="module")
def robot():
    """Episodes with all that the examples name, and their statistics."""
    fields = ["observation/state", "action", "reward", "discount", "language_instruction"]
    episodes, totals = [], Accumulator()
    for episode in open_episodes(ROOT / "examples" / "robot", fields=fields):
        episodes.append(episode.with_steps(camera=np.zeros((episode.num_steps, 8, 8, 3), np.uint8)).replace(fps=30))
        totals.add(block_of(episodes[-1]))
    return episodes, totals.result()


@expects("float32", "lost their last action")
def test_each_operation_has_an_example_that_runs(robot, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name in operations.__all__:
        known = {"episode": robot[0][0], "statistics": robot[1]}
        assert eval(example_of(operations, name), vars(operations) | known) is not None


@expects("float32", "lost their last action", "match no episode", "too few episodes", "which is lossy")
def test_each_transform_has_an_example_that_runs_and_gives_something(robot, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples" / "cartpole", tmp_path / "logs" / "run")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    with pipeline() as root:
        known = {"pipeline": root, "statistics": robot[1], "episodes": root | beam.Create(robot[0], reshuffle=False)}
        results = [
            eval(example_of(transforms, name), vars(transforms) | known)
            | f"{name}Gave" >> beam.Map(lambda _, name: name, name)
            for name in transforms.__all__
        ]
        assert_that(results | beam.Flatten() | beam.Distinct(), equal_to(transforms.__all__))


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], (
                    page.name,
                    anchor,
                )


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES if page.parent.name != "reference")
    flags = {flag for command in cli._cli.commands.values() for parameter in command.params for flag in parameter.opts}
    assert [
        flag for flag in flags - {"--output"} if flag.startswith("--") and not re.search(rf"{flag}(?![\w-])", manual)
    ] == []


@pytest.mark.parametrize("name", ["api", "commands"])
def test_the_reference_is_current(name):
    folder = ROOT / "docs" / "reference"
    assert runpy.run_path(str(folder / f"make_{name}.py"))["render"]() == (folder / f"{name}.md").read_text("utf-8")
