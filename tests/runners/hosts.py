"""Several hosts on this machine: network namespaces where the tests may make them, and otherwise loopback."""

import contextlib
import os
import shutil
import subprocess
import time
import uuid
from typing import NamedTuple

import psutil


class Host(NamedTuple):
    address: str
    namespace: str | None = None

    def command(self, *words):
        return [*(["ip", "netns", "exec", self.namespace] if self.namespace else []), *map(str, words)]


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def network(count):
    """The first host has a bridge, to which the others are wired. None of them reaches this machine's own network."""
    names = [f"beam-envlog-{uuid.uuid4().hex[:8]}" for _ in range(count)]
    with contextlib.ExitStack() as stack:
        try:
            if not shutil.which("ip"):
                raise OSError
            for name in names:
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
                _ip("-n", name, "link", "set", "lo", "up")
            _ip("-n", names[0], "link", "add", "wire", "type", "bridge")
            for number, name in enumerate(names[1:]):
                _ip("-n", names[0], "link", "add", f"port{number}", "type", "veth", "peer", "wire", "netns", name)
                _ip("-n", names[0], "link", "set", f"port{number}", "master", "wire", "up")
            for number, name in enumerate(names, 1):
                _ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
                _ip("-n", name, "link", "set", "wire", "up")
            hosts = [Host(f"192.0.2.{number}", name) for number, name in enumerate(names, 1)]
        except (OSError, subprocess.CalledProcessError):
            hosts = [Host("127.0.0.1")] * count
        yield hosts


@contextlib.contextmanager
def running(command, log, **variables):
    with log.open("a") as output:
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment, cwd=log.parent)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            for each in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result
