"""The example for SLURM, on a real SLURM of one node."""

import contextlib
import getpass
import re
import shutil
import socket
import subprocess
import sys

import pytest
from hosts import network, running, until
from services import free_port
from support import EXAMPLE, ROOT, cli, rows_by_file

CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={name} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.skipif(not shutil.which("slurmd"), reason="needs Debian's slurmctld, slurmd, slurm-client and munge")
def test_the_example_runs_on_slurm(tmp_path):
    ports, name = (free_port(), free_port()), socket.gethostname().partition(".")[0]
    settings = tmp_path / "slurm.conf"
    settings.write_text(CONFIGURATION.format(name=name, ports=ports, user=getpass.getuser(), folder=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # The other plugin needs systemd.
    subprocess.run(["mungekey", "--create", "--keyfile", tmp_path / "key"], check=True)
    files = [f"--{kind}-file={tmp_path / kind}" for kind in ("key", "pid", "seed")]
    with network(1) as (host,), contextlib.ExitStack() as stack:

        def start(*words):
            stack.enter_context(running(host.command(*words), tmp_path / f"{words[0]}.log", SLURM_CONF=settings))

        def run(*words, **options):
            command = host.command("env", f"SLURM_CONF={settings}", *words)
            return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=240, **options)

        start("munged", "--foreground", "--force", f"--socket={tmp_path}/munge", *files)
        until((tmp_path / "munge").exists)
        start("slurmctld", "-D"), start("slurmd", "-D")
        until(lambda: "idle" in run("sinfo").stdout, 60)
        flags = [EXAMPLE, "--shuffle", "--num-shards=3", "-o"]
        result = run(sys.executable, ROOT / "examples" / "on_slurm.py", "lo", *flags, tmp_path / "there")
        assert result.returncode == 0, result.stderr
        until(lambda: not run("squeue", "--noheader").stdout)
    cli("convert", *flags, tmp_path / "here")
    assert rows_by_file(tmp_path / "there") == rows_by_file(tmp_path / "here")
    logs = "".join(path.read_text() for path in tmp_path.glob("slurm-*.out"))
    assert re.search("Registered to: +tls://", logs) and "tcp://" not in logs
    assert set(re.findall(r"(?:at|to): +(?:tls://)?([\d.]+):\d+", logs)) == {"127.0.0.1"}
