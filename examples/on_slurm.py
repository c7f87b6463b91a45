"""Converts on SLURM, with Dask workers that start as the queue lets them.

    python examples/on_slurm.py lo examples/cartpole -o out --shuffle

First comes the network that all nodes share, such as ib0, or lo for a single node. The rest is for `convert`. It needs
the extra dask, dask-jobqueue and cryptography, and a current folder that the nodes share.
"""

import os
import subprocess
import sys
import tempfile

from dask_jobqueue import SLURMCluster
from distributed import Security

interface, *arguments = sys.argv[1:]
dashboard = "127.0.0.1:0"
# Whoever can talk to Dask can run code as you, so every connection needs this key, which is made for the one job.
security = Security.temporary()
with (
    tempfile.TemporaryDirectory(prefix=".dask-keys-", dir=os.getcwd()) as keys,  # Only you can enter it.
    SLURMCluster(
        cores=1,
        memory="2GB",
        walltime="01:00:00",
        interface=interface,
        security=security,
        shared_temp_directory=keys,
        scheduler_options={"dashboard_address": dashboard},
        worker_extra_args=["--dashboard-address", dashboard],
    ) as cluster,
):
    cluster.scale(jobs=2)
    tls = {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": security.tls_ca_file,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": security.tls_client_cert,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": security.tls_client_key,
    }
    on_dask = ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]
    command = [sys.executable, "-m", "beam_envlog.pipelines", "convert", *arguments, "--", *on_dask]
    status = subprocess.call(command, env=os.environ | tls)
sys.exit(status)
