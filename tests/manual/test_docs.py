"""Runs every `python` and `sh` snippet in the manual. Those marked `bash` need a cloud, a cluster or set-up."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from support import ROOT, expects, pipeline

from beam_envlog import Episode, open_episodes, operations, transforms
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._model._episode import block_of
from beam_envlog.pipelines import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPETS = {page: re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPETS[page]], ids=lambda page: page.stem)
def test_a_page_can_be_followed_from_top_to_bottom(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    variables = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
    for language, code in SNIPPETS[page]:
        command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
        assert (result.returncode, "Traceback" in result.stderr) == (0, False), code + result.stderr


@expects("float32", "lost their last action")
@pytest.mark.parametrize("module", [operations, transforms], ids=lambda module: module.__name__)
def test_each_operation_has_an_example_that_runs(module, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples" / "cartpole", tmp_path / "logs" / "run")
    monkeypatch.chdir(tmp_path)
    episode, totals = (
        open_episodes(ROOT / "examples" / "robot", fields=["observation/state", "action", "reward"])[0],
        Accumulator(),
    )
    totals.add(block_of(episode))
    for name in module.__all__:
        (example,) = re.findall(rf"^\s*((?:\w+ \| )?{name}\(.*)$", getattr(module, name).__doc__, re.MULTILINE)
        known = {"episode": episode, "statistics": totals.result(), "pipeline": pipeline()}
        known["episodes"] = known["pipeline"] | "Given" >> transforms._flow.beam.Create([]).with_output_types(Episode)
        assert eval(example, vars(module) | known) is not None


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page.name, anchor)


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    flags = {flag for command in cli._cli.commands.values() for parameter in command.params for flag in parameter.opts}
    assert [flag for flag in flags - {"--output"} if flag.startswith("--") and flag not in manual] == []


def test_the_api_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render"]() == (ROOT / "docs" / "api.md").read_text(
        "utf-8"
    )
