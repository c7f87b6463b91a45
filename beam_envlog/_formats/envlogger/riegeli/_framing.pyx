"""Chunk and block headers: takes a chunk's own bytes out of a window on the file, checking every hash."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

from beam_envlog._system._wire cimport Span, load64, size_of, span_of
from beam_envlog._formats.envlogger.riegeli._hash cimport hash_bytes

from beam_envlog._system._limits import MAX_CHUNK_BYTES, MAX_CHUNK_RECORDS
from beam_envlog.errors import _MalformedError

cdef enum:
    BLOCK = 65536
    BLOCK_HEADER = 24
    CHUNK_HEADER = 40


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


def read_header(const uint8_t[::1] window, uint64_t base, uint64_t position):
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
    if max(header.data_size, header.decoded_size) > MAX_CHUNK_BYTES:
        raise _MalformedError(f"claims more than the limit of {MAX_CHUNK_BYTES:,} bytes")
    if header.records > MAX_CHUNK_RECORDS:
        raise _MalformedError(f"claims more than the limit of {MAX_CHUNK_RECORDS:,} records")
    header.start = position
    header.data_start = after(position, CHUNK_HEADER)
    header.data_end = after(header.data_start, header.data_size)
    cdef uint64_t padded = position + header.records
    if 0 < padded % BLOCK <= BLOCK_HEADER:
        padded += BLOCK_HEADER + 1 - padded % BLOCK
    header.end = max(header.data_end, padded)
    return header


def read_data(const uint8_t[::1] window, uint64_t base, Header header not None):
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
