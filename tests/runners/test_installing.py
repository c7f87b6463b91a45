"""Each way of installing gives a package that converts, outside the checkout."""

import os
import re
import sys
from importlib.metadata import version

import pytest
from services import run
from support import EXAMPLE, ROOT, table

from beam_envlog._formats._registry import FORMATS
from beam_envlog.pipelines._runners._packaging import build_sdist


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment") / "with a space"
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture
def clean(environment):
    run(environment / "pip", "uninstall", "-y", "beam-envlog")
    return environment


def assert_converts(programs, out):
    run(programs / "beam-envlog", "convert", EXAMPLE, "-o", out, "--workers", 2, cwd=out.parent)
    run(programs / "beam-envlog", "stats", out, "--workers", 2, "--report", out.parent / "page.html", cwd=out.parent)
    assert table(out).num_rows == 12_087


@pytest.mark.parametrize("way", ["sdist", "git", "sdist for workers"])
def test_installing(way, checkout, clean, tmp_path, out):
    if way == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, checkout)
    elif way == "sdist for workers":
        build_sdist(tmp_path)
    run(clean / "pip", "install", f"git+{checkout.as_uri()}" if way == "git" else next(tmp_path.glob("*.tar.gz")))
    assert_converts(clean, out)


def test_the_dockerfiles_steps_outside_docker(checkout, clean, tmp_path, out):
    """This is also the installation from a wheel."""
    variables, folder = os.environ | {"PATH": f"{clean}{os.pathsep}{os.environ['PATH']}"}, None
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        if instruction == "ARG" and "=" in rest:
            variables |= dict([rest.split("=")])
        elif instruction == "WORKDIR":
            folder = tmp_path / rest.lstrip("/")
            folder.mkdir(parents=True)
        elif instruction == "COPY":
            *sources, target = rest.removeprefix("--from=build /").split()
            base = tmp_path if rest.startswith("--from") else checkout
            run("cp", "-r", *(base / source for source in sources), folder / target)
        elif instruction == "RUN":
            run("sh", "-c", rest, cwd=folder, env=variables)
    assert variables["BEAM_VERSION"] == version("apache-beam")
    run(clean / "python", "-c", f"import {', '.join(module for own in FORMATS for module in own.modules)}")
    assert_converts(clean, out)


def test_the_dockerfile_and_the_compose_file_pass_their_linters():
    assert run("hadolint", ROOT / "Dockerfile") == ""
    compose = run(
        "docker-compose",
        "-f",
        ROOT / "examples" / "flink" / "compose.yaml",
        "config",
        env=os.environ | {"DATA": "/data"},
    )
    assert "numberOfTaskSlots: 2" in compose


@pytest.mark.parametrize(
    ("platform", "wanted"), [("linux", "manylinux_x86_64"), ("macos", "macosx_arm64"), ("windows", "win_amd64")]
)
def test_cibuildwheel_selects_each_platform(platform, wanted):
    architecture = {"linux": "x86_64", "macos": "arm64", "windows": "AMD64"}[platform]
    builds = run(
        sys.executable,
        "-m",
        "cibuildwheel",
        "--platform",
        platform,
        "--archs",
        architecture,
        "--print-build-identifiers",
        cwd=ROOT,
    )
    assert builds.split() == [f"cp{python}-{wanted}" for python in (311, 312, 313)]
