"""What pyarrow raises for a store is put in by hand here. tests/runners has real stores."""

import errno

import pyarrow as pa
import pytest

from beam_envlog._system import _files
from beam_envlog._system.stores._store import StoreError, is_access_error
from beam_envlog.pipelines._failures import describe


@pytest.mark.parametrize(
    ("raised", "kind", "remedy"),
    [
        (OSError("AWS Error ACCESS_DENIED during HeadObject"), PermissionError, "Check the credentials"),
        (OSError("AWS Error NO_SUCH_BUCKET during PutObject"), StoreError, "Create the bucket"),
        (pa.ArrowException("google::cloud::Status(UNAVAILABLE)"), StoreError, "Check the address"),
        (OSError(errno.ENOENT, "google::cloud::Status(NOT_FOUND: bucket does not exist)"), FileNotFoundError, "Create"),
    ],
)
def test_a_stores_error_gets_a_class_the_file_and_a_remedy(raised, kind, remedy):
    with pytest.raises(kind) as caught, _files.naming("s3://key:secret@bucket/a.parquet?region=x"):
        raise raised
    message, _ = describe(caught.value)
    assert is_access_error(caught.value)
    assert message.startswith("s3://bucket/a.parquet: ")
    assert remedy in message


def test_a_parsers_error_is_not_taken_for_the_stores():
    with pytest.raises(OSError, match="magic bytes") as caught, _files.naming("s3://bucket/a.parquet"):
        raise OSError("Parquet magic bytes not found")
    assert not is_access_error(caught.value)
