import gc
import os
import shutil
import sys

import pytest
from support import RECORDED

# Beam's DirectRunner and the cloud clients would otherwise look for outside hosts.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
os.environ.setdefault("COLUMNS", "80")  # or Beam asks the terminal for each of its options
# Hundreds of processes start, which would each compile the package, and start a thread for each core.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# No test cuts the power, and waiting for the disk would double their time. One test checks the order of these calls.
os.fsync = lambda descriptor: None

pytest.register_assert_rewrite("oracle")


def pytest_configure(config):
    # By default xdist never takes tests back, so one process may end with many slow ones while the others wait.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_finish():
    # Hypothesis also draws the constants of the modules that are loaded, so a seeded test would vary with earlier ones.
    if providers := sys.modules.get("hypothesis.internal.conjecture.providers"):
        providers.is_local_module_file = lambda path: False
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def single_blocks(monkeypatch):
    """Makes each episode a block of its own, as large ones are. Gives a list that grows with each block read."""
    blocks = []

    def one_by_one(sizes, limit, offset):
        for number in range(offset, offset + len(sizes)):
            blocks.append(number)
            yield number, number + 1

    monkeypatch.setattr("beam_envlog._formats._segment_reading.group_by_size", one_by_one)
    # These two would join small blocks again.
    monkeypatch.setattr("beam_envlog._formats._range.BLOCK_BYTES", 1)
    monkeypatch.setattr("beam_envlog._model._gathering.BLOCK_BYTES", 1)
    return blocks


@pytest.fixture
def copy_of(tmp_path):
    """Copies a recorded log, for tests that harm it."""
    return lambda name, to="log": shutil.copytree(RECORDED / "envlogger-1.2" / name, tmp_path / to)
