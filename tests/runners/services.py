"""Servers for the tests, all on loopback."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pyarrow.fs

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, log, **options):
    with log.open("w") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        deadline = time.monotonic() + 600
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.2)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=30)[1]:
                survivor.kill()


def wait_for(url):
    for _ in range(300):
        with contextlib.suppress(urllib.error.HTTPError), urllib.request.urlopen(url):
            return
        time.sleep(0.2)
    raise TimeoutError(url)


class Store:
    """One bucket."""

    def __init__(self, template, log):
        self.uri, self._log = template.format, log
        self.files = pyarrow.fs.FileSystem.from_uri(self.uri(""))[0]

    def upload(self, folder, name):
        for path in folder.rglob("*"):
            if path.is_file():
                with self.files.open_output_stream(f"bucket/{name}/{path.relative_to(folder)}", None) as stream:
                    stream.write(path.read_bytes())
        return self.uri(name)

    def download(self, name, folder):
        for info in self.files.get_file_info(pyarrow.fs.FileSelector(f"bucket/{name}", recursive=True)):
            if info.is_file:
                path = folder / info.path.removeprefix(f"bucket/{name}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.files.open_input_stream(info.path, None).read())
        return folder

    def requests(self):
        return self._log.read_text().count(" HTTP/1.1")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout
