"""Examples with heavy dependencies run in tests/consumers."""

import pytest
from support import EXAMPLE, ROOT, manifest, python, table

pytestmark = pytest.mark.thorough


def run(name, *arguments):
    return python(ROOT / "examples" / name, EXAMPLE, *arguments).stdout


@pytest.mark.parametrize("name", ["with_multiprocessing.py", "with_beam_create.py"])
def test_scripts_for_envloggers_reader(name):
    assert float(run(name)) == 11_987


def test_custom_pipeline(out):
    run("custom_pipeline.py", out)
    assert manifest(out)["episodes"] == {"read": 100, "written": 20, "filtered": 80, "damaged": 0}
    assert [split["files"] for split in manifest(out)["splits"].values()] == [2, 2]
    assert 2.5 < table(out)["reward"].to_numpy().mean() < 1 + 0.99 + 0.99**2


def test_rollouts(out):
    python(ROOT / "examples" / "from_rollouts.py", out)
    assert manifest(out)["episodes"]["written"] == 200
