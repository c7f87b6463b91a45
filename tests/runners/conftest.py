import os
import shutil
import sys
import urllib.request
from urllib.parse import quote

import pytest
from services import BIN, Store, free_port, run, serving, wait_for
from support import ROOT

GCS_SERVER = """
import sys, time
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
time.sleep(3600)
"""


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("s3") / "log"
    with serving([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], port, log):
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")).close()
        yield Store(f"s3://key:hidden@bucket/{{}}?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1", log)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real server of S3's protocol, which checks signatures. The secret has what secrets have."""
    port, folder, secret = free_port(), tmp_path_factory.mktemp("minio"), "hidden/a+b=c"
    (folder / "data" / "bucket").mkdir(parents=True)
    settings = {"ROOT_USER": "key", "ROOT_PASSWORD": secret, "UPDATE": "off", "BROWSER": "off"}
    variables = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", folder, folder / "data"]
    with serving(command, port, folder / "log", env=variables):
        wait_for(f"http://127.0.0.1:{port}/minio/health/cluster")
        options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
        yield Store(f"s3://key:{quote(secret, safe='')}@bucket/{{}}?{options}", folder / "log")


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("gcs")
    with serving([sys.executable, "-c", GCS_SERVER, port], port, folder / "log", cwd=folder):
        store = Store(f"gs://anonymous@bucket/{{}}?endpoint_override=127.0.0.1:{port}&scheme=http", folder / "log")
        store.endpoint = f"http://127.0.0.1:{port}"
        yield store


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """The files that git would commit, as a repository of their own."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
    ):
        run("git", *command, cwd=folder)
    return folder
