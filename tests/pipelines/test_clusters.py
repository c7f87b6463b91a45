"""What a cluster is asked for. tests/runners submits to real ones."""

import dataclasses
import zipfile

import numpy as np
import pytest
from support import EXAMPLE

from beam_envlog._read._planning import make_plan
from beam_envlog._system import _files
from beam_envlog.pipelines._runners import _cluster, _packaging


def submitted(*flags):
    from apache_beam.runners.portability.portable_runner import PortableRunner

    with _cluster.choose(
        ["--runner=PortableRunner", "--job_endpoint=127.0.0.1:1", *flags], [], False
    ).pipeline() as pipeline:
        packages = pipeline.options.get_all_options()["extra_packages"] or []
        return PortableRunner().default_environment(pipeline.options), [name.rpartition("/")[2] for name in packages]


def test_docker_workers_get_the_package_or_the_image():
    environment, (package,) = submitted()
    assert ("apache/beam" in environment.container_image, package.startswith("beam_envlog")) == (True, True)
    environment, packages = submitted("--sdk_container_image=mine:1")
    assert (environment.container_image, packages) == ("mine:1", [])
    assert submitted("--environment_type=EXTERNAL", "--environment_config=127.0.0.1:1")[1] == []


def test_the_package_has_the_extras_and_suits_the_machine(tmp_path):
    with zipfile.ZipFile(_packaging.build_wheel(tmp_path)) as wheel:
        needs = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
    assert ["Requires-Dist: av" in needs, "Requires-Dist: h5py" in needs, "pytest" in needs] == [True, True, False]
    assert _packaging.build_package(str(tmp_path), for_arm=True).name.endswith(".tar.gz")


def test_ranges_that_are_dealt_by_a_hash_leave_little_idle():
    plan = dataclasses.replace(make_plan(EXAMPLE), workers=8, is_hashed=True)
    rng = np.random.default_rng(0)
    loads = rng.multinomial(plan._count(20 << 30), [1 / 8] * 8, 200)
    assert np.mean(1 - loads.mean(axis=1) / loads.max(axis=1)) < 0.15


@pytest.mark.parametrize(
    ("typed", "meant", "shown"),
    [
        ("S3://key:se/cr+et@bucket//logs/?region=x", "s3://key:se%2Fcr%2Bet@bucket/logs?region=x", "s3://bucket/logs"),
        ("s3://key:se%2Fcret@bucket/a@b", "s3://key:se%2Fcret@bucket/a@b", "s3://bucket/a@b"),
        ("GS://bucket/run@2/at 10:30", "gs://bucket/run@2/at 10:30", "gs://bucket/run@2/at 10:30"),
        ("file:///data/my%20logs", "/data/my logs", "/data/my logs"),
        ("FILE://localhost/data", "/data", "/data"),
    ],
)
def test_addresses_as_people_type_them(typed, meant, shown):
    assert (_files.locate(typed), _files.shown(_files.locate(typed))) == (meant, shown)
