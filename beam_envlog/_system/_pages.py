"""A file on any store, as a file object."""

import functools
import io

from beam_envlog._system import _files
from beam_envlog._system._paging import PagedBytes
from beam_envlog._system._stamps import Stamp


def paged_file(stamp: Stamp) -> PagedBytes:
    most_ahead = _files.store_of(stamp.location).read_ahead_bytes
    return PagedBytes(stamp, stamp.size, functools.partial(_files.read, stamp.location), most_ahead)


def open_file(stamp: Stamp) -> io.IOBase:
    return open(stamp.location, "rb") if _files.store_of(stamp.location).opens_by_path else paged_file(stamp)
