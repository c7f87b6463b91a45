"""Most tests leave the command one worker. Here each kind of job gives the same on Beam with two."""

import shlex

import pytest
from support import cli, lerobot, manifest, minari, rlds

from beam_envlog import open_episodes

JOBS = {
    "minari": (minari("cartpole-v0"), "--format minari"),
    "surveys": (minari("cartpole-v0"), "--dedupe --top 2 --format tfrecord"),
    "copied video": (lerobot("v30_video"), "--format lerobot --lerobot-version 2.1"),
    "encoded video": (lerobot("v30_image"), "--format lerobot --video lossless --resize 32x32"),
    "encoded pictures": (rlds("robot"), "--images png --resize 16x16"),
}


@pytest.mark.parametrize("job", JOBS)
def test_two_workers_write_what_one_does(job, tmp_path):
    source, flags = JOBS[job]
    one, two = (tmp_path / str(workers) / "out-v0" for workers in (1, 2))
    for workers, out in enumerate((one, two), 1):
        cli("convert", source, "-o", out, *shlex.split(flags), "--workers", workers)
    assert manifest(one)["episodes"] == manifest(two)["episodes"]
    assert list(open_episodes(one)) == list(open_episodes(two)) != []
