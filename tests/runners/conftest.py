import sys
import urllib.request

import pytest
from services import BIN, Store, free_port, serving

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
def gcs(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("gcs")
    with serving([sys.executable, "-c", GCS_SERVER, port], port, folder / "log", cwd=folder):
        store = Store(f"gs://anonymous@bucket/{{}}?endpoint_override=127.0.0.1:{port}&scheme=http", folder / "log")
        store.endpoint = f"http://127.0.0.1:{port}"
        yield store
