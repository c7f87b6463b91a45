"""Converts on SLURM, with Dask workers that start as the queue lets them. It needs the extra dask, and dask-jobqueue.

    python examples/on_slurm.py lo examples/cartpole -o out --shuffle

First comes the network that all nodes share, such as ib0, or lo for a single node. The rest is for `convert`.
"""

import subprocess
import sys

from dask_jobqueue import SLURMCluster

interface, *arguments = sys.argv[1:]
dashboard = "127.0.0.1:0"
with SLURMCluster(
    cores=1,
    memory="2GB",
    walltime="01:00:00",
    interface=interface,
    scheduler_options={"dashboard_address": dashboard},
    worker_extra_args=["--dashboard-address", dashboard],
) as cluster:
    cluster.scale(jobs=2)
    on_dask = ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]
    status = subprocess.call([sys.executable, "-m", "beam_envlog.pipelines", "convert", *arguments, "--", *on_dask])
sys.exit(status)
