"""The package beside other versions of what it builds on."""

import os
import re
import subprocess
import sys

from jupyter_client.manager import KernelManager
from support import EXAMPLE, ROOT, manifest

CELL = """
from beam_envlog import transforms
import apache_beam as beam
with beam.Pipeline("FnApiRunner") as pipeline:
    pipeline | transforms.ReadEpisodes({source!r}) | transforms.WriteEpisodesToParquet({output!r})
"""


def test_a_pipeline_in_a_jupyter_kernel(out, tmp_path):
    kernel, said = KernelManager(transport="ipc", ip=str(tmp_path / "kernel")), []
    kernel.start_kernel(cwd=tmp_path)
    try:
        client = kernel.client()
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(
            CELL.format(source=str(EXAMPLE), output=str(out)), timeout=200, output_hook=said.append
        )
    finally:
        kernel.shutdown_kernel(now=True)
    assert (reply["content"]["status"], "apitools" in repr(said), manifest(out)["steps"]) == ("ok", False, 12_087)


def test_the_oldest_beam():
    home = subprocess.check_output([ROOT / ".ci" / "environment", "oldest-beam"], text=True).strip()
    oldest = re.search(r'"apache-beam>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    found = subprocess.check_output(
        [f"{home}/bin/python", "-c", "import apache_beam; print(apache_beam.__version__)"], text=True
    )
    assert found.startswith(f"{oldest}.")
    tests = ["tests/pipelines", "tests/write/test_sharding.py", "tests/operations/test_picking.py"]
    result = subprocess.run(
        [f"{home}/bin/pytest", "-q", "-n", "auto", *tests], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]


def test_the_workflows_pass_actionlint():
    workflows = sorted((ROOT / ".github" / "workflows").glob("*.yml"))
    result = subprocess.run(
        ["actionlint", *workflows], capture_output=True, text=True, cwd=os.path.dirname(sys.executable)
    )
    assert (len(workflows), result.returncode, result.stdout) == (3, 0, "")
