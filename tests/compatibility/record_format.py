"""Records a dataset of each output format, which every later release must read and append to.

python tests/compatibility/record_format.py tests/data/format-N
"""

import subprocess
import sys
import tempfile
from pathlib import Path

DATA = Path(__file__).absolute().parents[1] / "data"
_LOGS, _VIDEO = DATA / "recorded" / "envlogger-1.2", DATA / "lerobot" / "v30_video"
DATASETS = {
    "parquet": (_LOGS / "jagged",),
    "tfrecord": (_LOGS / "jagged", "--format", "tfrecord"),
    "minari": (_LOGS / "plain", "--format", "minari"),
    "lerobot": (_VIDEO, "--format", "lerobot"),
    "lerobot-2.1": (_VIDEO, "--format", "lerobot", "--lerobot-version", "2.1"),
    "zarr": (_VIDEO, "--format", "zarr", "--drop", "observation/images"),
}

if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    for name, words in DATASETS.items():
        subprocess.run(
            [sys.executable, "-P", "-m", "beam_envlog.pipelines", "convert", *words, "-o", target / name], check=True
        )
    # A scratch folder beside them keeps this machine's folders out of their paths.
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        subprocess.run(
            [sys.executable, Path(__file__).with_name("growing.py"), scratch, target / "growing"], check=True
        )
