"""Datasets of the first shards of a log, for later releases to append the other shards to.

python tests/compatibility/growing.py SCRATCH tests/data/format-N/growing
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

LOG = Path(__file__).parents[1] / "data" / "recorded" / "envlogger-1.2" / "many_shards"
_KEPT = ("--where", "not endswith(id, '/0')")
DATASETS = {
    "parquet": (*_KEPT, "--split", "train=0.6,val=0.4"),
    "tfrecord": (*_KEPT, "--preset", "vla"),
    "lerobot": (*_KEPT, "--format", "lerobot", "--fps", "10", "--set", "task='go'", "--drop-filler"),
    "minari": (*_KEPT, "--format", "minari"),
    "zarr": (*_KEPT, "--format", "zarr", "--drop-filler"),
    # These are the steps whose entries in a manifest hold more than their plain arguments.
    "steps": (
        *("--exclude-ids", "ids.txt", "--sample", "0.9", "--seed", "3", "--end-at", "reward > 100"),
        *("--every", "2", "--map", "mine.py:same", "--returns-to-go", "--gamma", "0.9"),
        *("--normalize", "stats.json", "--normalize-fields", "reward", "--stack-frames", "2", "--stack-axis", "last"),
        *("--window", "2", "--pad", "--drop", "discount", "--rename", "action=move", "--cast", "reward=float32"),
    ),
}


def lay_out_sources(folder, shards):
    for shard in sorted(LOG.glob("2*"))[:shards]:
        shutil.copytree(shard, folder / "log" / shard.name, dirs_exist_ok=True)
    (folder / "ids.txt").write_text(f"{min(LOG.glob('2*')).name}/0\n")
    (folder / "mine.py").write_text("def same(episode):\n    return episode\n")
    (folder / "stats.json").write_text(json.dumps({"fields": {"reward": {"mean": 1, "std": 2}}}))


if __name__ == "__main__":
    scratch, target = (Path(argument).absolute() for argument in sys.argv[1:])
    lay_out_sources(scratch, shards=4)
    for name, flags in DATASETS.items():
        command = [sys.executable, "-P", "-m", "beam_envlog.pipelines", "convert", "log", "-o", target / name, *flags]
        subprocess.run(command, cwd=scratch, check=True)
