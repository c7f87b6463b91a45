"""Small shards on an emulated S3, behind a proxy that can make each request late."""

import shutil
import sys
import time
import urllib.request
from typing import Any

from converting import OURS, Rows
from processes import ROOT, medians, python, run
from workloads import HOME, repeated

sys.path.append(str(ROOT / "tests" / "runners"))


def latency(repeat: int) -> Rows:
    """100 small shards from S3 to S3, on an emulator, by the clock"""
    from proxy import proxy
    from services import Store, free_port, serving

    port, requests = free_port(), []
    moto = [python("runners")[0], "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with serving(moto, port, HOME / "moto.log"):
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")).close()
        options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
        store = Store(f"s3://key:hidden@bucket/{{}}?{options}", HOME / "moto.log")
        store.upload(
            log := repeated(ROOT / "tests" / "data" / "recorded" / "envlogger-1.2" / "many_shards", 100), "log"
        )
        shutil.rmtree(log)

        def convert(delay: float) -> float:
            def before(request: Any) -> None:
                requests[-1] += 1
                time.sleep(delay)

            requests.append(0)
            with proxy(store, before) as uri:
                job = [OURS, "convert", uri("log"), "-o", uri(f"out{len(requests)}")]
                return run(["env", "AWS_EC2_METADATA_DISABLED=true", *job]).seconds

        plain, late = medians(lambda: convert(0), lambda: convert(0.03), rounds=3)
    yield ["requests", "as it is", "with 30 ms added to each request"]
    yield [f"{requests[-1]}", f"{plain:.2f} s", f"{late:.2f} s, **{late / plain:.2f}**"]
