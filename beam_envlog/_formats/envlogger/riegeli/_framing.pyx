"""Chunk and block headers: takes a chunk's own bytes out of a window on the file, checking every hash."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from beam_envlog._system._wire cimport Span, load64, size_of, span_of
from beam_envlog._formats.envlogger.riegeli._chunks cimport decode_chunk
from beam_envlog._formats.envlogger.riegeli._hash cimport hash_bytes

import numpy as np

from beam_envlog._system._limits import MAX_CHUNK_BYTES, MAX_CHUNK_RECORDS
from beam_envlog.errors import _MalformedError

cdef enum:
    BLOCK = 65536
    BLOCK_HEADER = 24
    CHUNK_HEADER = 40
    RUN_BYTES = 1 << 18
    RUN_RECORDS = 1024

SMALL_CHUNK_BYTES = 16384
cdef object empty = np.empty, int64 = np.dtype(np.int64)
cdef uint64_t max_chunk_bytes = MAX_CHUNK_BYTES, max_chunk_records = MAX_CHUNK_RECORDS


cdef class Header:
    cdef readonly uint64_t start, data_start, data_end, end, data_size, data_hash, records, decoded_size
    cdef readonly uint8_t kind


cdef inline uint64_t after(uint64_t position, uint64_t size) noexcept nogil:
    """The position `size` chunk bytes further on, block headers passed."""
    cdef uint64_t room = (BLOCK - position % BLOCK) % BLOCK
    if size <= room:
        return position + size
    return position + size + BLOCK_HEADER * ((size - room - 1) // (BLOCK - BLOCK_HEADER) + 1)


cdef const char* gather(Span window, uint64_t base, uint64_t position, uint8_t* out, uint64_t size) noexcept nogil:
    """Copies `size` chunk bytes from `position` on. Returns a complaint, or NULL."""
    cdef uint64_t step
    cdef const uint8_t* at
    if position < base or after(position, size) - base > size_of(window):
        return "is cut short"
    at = window.at + (position - base)
    while size:
        if position % BLOCK == 0:
            if load64(at) != hash_bytes(at + 8, 16):
                return "holds a block header that fails its checksum"
            step = BLOCK_HEADER
        else:
            step = min(size, BLOCK - position % BLOCK)
            memcpy(out, at, step)
            out += step
            size -= step
        at += step
        position += step
    return NULL


cdef const char* gather_checked(Span window, uint64_t base, Header header, uint8_t* out) noexcept nogil:
    cdef const char* complaint = gather(window, base, header.data_start, out, header.data_size)
    if not complaint and hash_bytes(out, header.data_size) != header.data_hash:
        complaint = "fails its checksum"
    return complaint


def header_end(uint64_t position):
    return after(position, CHUNK_HEADER)


cpdef Header read_header(bytes window, uint64_t base, uint64_t position):
    """Parses the header of the chunk at `position`. `window` holds the file from `base` on."""
    cdef uint8_t raw[CHUNK_HEADER]
    if 0 < position % BLOCK <= BLOCK_HEADER:
        raise _MalformedError("starts inside a block header")
    cdef const char* complaint = gather(span_of(window), base, position, raw, CHUNK_HEADER)
    if complaint:
        raise _MalformedError(complaint.decode())
    if load64(raw) != hash_bytes(raw + 8, 32):
        raise _MalformedError("has a header that fails its checksum")
    cdef Header header = Header.__new__(Header)
    header.data_size = load64(raw + 8)
    header.data_hash = load64(raw + 16)
    header.kind = raw[24]
    header.records = load64(raw + 24) >> 8
    header.decoded_size = load64(raw + 32)
    if max(header.data_size, header.decoded_size) > max_chunk_bytes:
        raise _MalformedError(f"claims more than the limit of {MAX_CHUNK_BYTES:,} bytes")
    if header.records > max_chunk_records:
        raise _MalformedError(f"claims more than the limit of {MAX_CHUNK_RECORDS:,} records")
    header.start = position
    header.data_start = after(position, CHUNK_HEADER)
    header.data_end = after(header.data_start, header.data_size)
    cdef uint64_t padded = position + header.records
    if 0 < padded % BLOCK <= BLOCK_HEADER:
        padded += BLOCK_HEADER + 1 - padded % BLOCK
    header.end = max(header.data_end, padded)
    return header


cdef bytes read_data(bytes window, uint64_t base, Header header):
    cdef Span span = span_of(window)
    cdef const char* complaint
    if header.data_size > size_of(span):
        raise _MalformedError("is cut short")
    cdef bytes data = PyBytes_FromStringAndSize(NULL, header.data_size)
    cdef uint8_t* out = <uint8_t*><char*>data
    if header.data_size < 16384:  # done sooner than another thread would hand the GIL back
        complaint = gather_checked(span, base, header, out)
    else:
        with nogil:
            complaint = gather_checked(span, base, header, out)
    if complaint:
        raise _MalformedError(complaint.decode())
    return data


def read_records(bytes window, uint64_t base, Header header not None):
    """Returns a chunk's records end to end, and the offsets that bound them."""
    data = read_data(window, base, header)
    if not header.records:
        return b"", np.zeros(1, int64)
    bounds = empty(header.records + 1, int64)
    return decode_chunk(data, header.kind, header.records, header.decoded_size, <int64_t*>span_of(bounds).at), bounds


cdef Header sound_header(bytes window, uint64_t base, uint64_t position):
    """None unless the header is sound, and the window has all of the chunk."""
    if after(position, CHUNK_HEADER) > base + len(window):
        return None
    try:
        header = read_header(window, base, position)
    except _MalformedError:
        return None
    return header if header.data_end <= base + len(window) else None


def read_run(bytes window, uint64_t base, uint64_t position, uint64_t wanted):
    """As `read_records`, for small chunks in a row, until it has `wanted` records. It also returns where it stopped.

    It stops before whatever is large, damaged or outside the window.
    """
    cdef int64_t bounds[RUN_RECORDS + 1]
    cdef uint64_t i, count = 0, size = 0, small = SMALL_CHUNK_BYTES
    cdef Header header
    pieces = []
    while count < wanted and size < RUN_BYTES and (header := sound_header(window, base, position)):
        if max(header.data_size, header.decoded_size) > small or count + header.records > RUN_RECORDS:
            break
        try:
            data = read_data(window, base, header)
            if header.records:
                pieces.append(decode_chunk(data, header.kind, header.records, header.decoded_size, bounds + count))
                for i in range(count, count + header.records):
                    bounds[i] += size
                count, size = count + header.records, size + header.decoded_size
        except _MalformedError:
            break
        position = header.end
    bounds[count] = size
    result = empty(count + 1, int64)
    memcpy(<void*>span_of(result).at, bounds, 8 * (count + 1))
    return b"".join(pieces), result, position


def scan_headers(bytes window, uint64_t base, uint64_t position):
    """The starts and record counts of the chunks that have records, and where the first damaged or cut one starts."""
    cdef Header header
    starts, counts = [], []
    while header := sound_header(window, base, position):
        if header.records:
            starts.append(position)
            counts.append(header.records)
        position = header.end
    return starts, counts, position
