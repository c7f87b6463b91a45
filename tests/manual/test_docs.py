"""Runs every `python` and `sh` snippet in the manual. Those marked `bash` need a cloud, a cluster or set-up."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from support import EXAMPLE, ROOT

from beam_envlog.pipelines import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(language, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(
        re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
]


@pytest.mark.parametrize(("language", "code"), SNIPPETS)
def test_snippet(language, code, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples" / "cartpole")
    variables = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr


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
