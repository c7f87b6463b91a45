"""The ordinary tests pass on the newest Python that is installed."""

import os

from services import run


def test_the_suite_on_the_newest_python(checkout, tmp_path):
    run(os.environ["NEWEST_PYTHON"], "-m", "venv", tmp_path / "newest")
    run(tmp_path / "newest" / "bin" / "pip", "install", f"{checkout}[test]")
    summary = run(tmp_path / "newest" / "bin" / "pytest", "-q", "-n", "auto", cwd=checkout).splitlines()[-1]
    print(os.environ["NEWEST_PYTHON"], summary)
    assert " passed" in summary
