"""The tf.train.Example message: its three kinds of list, read and written."""

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from beam_envlog._system._wire cimport Field, Span, read_field, read_varint, size_of, span_of, write_varint

import numpy as np

from beam_envlog.errors import _MalformedError


cdef bint next_field(Span* message, Field* field) except -1:
    if message.at == message.end:
        return False
    if not read_field(message, field):
        raise _MalformedError("is not a tf.train.Example")
    return True


def parse_example(const uint8_t[::1] record):
    """Maps each feature's name to the start and end of its Feature message in `record`."""
    cdef Span example = span_of(record)
    cdef const uint8_t* base = example.at
    cdef Field features, entry, part
    result = {}
    while next_field(&example, &features):
        while features.number == 1 and next_field(&features.payload, &entry):
            name, place = b"", (0, 0)
            while entry.number == 1 and next_field(&entry.payload, &part):
                if part.number == 1:
                    name = part.payload.at[:size_of(part.payload)]
                elif part.number == 2:
                    place = part.payload.at - base, part.payload.end - base
            result[name.decode(errors="replace")] = place
    return result


def parse_feature(const uint8_t[::1] message):
    """Returns a list of bytes, a float32 array, an int64 array, or None for a feature without a list."""
    cdef Span feature = span_of(message)
    cdef Field kind, item
    result = None
    while next_field(&feature, &kind):
        if kind.number == 1 or kind.number == 2:
            result = []
            while next_field(&kind.payload, &item):
                result.append(item.payload.at[:size_of(item.payload)])
            if kind.number == 2:
                packed = b"".join(result)
                if len(packed) % 4:
                    raise _MalformedError("holds part of a float")
                result = np.frombuffer(packed, "<f4")
        elif kind.number == 3:
            result = parse_integers(kind.payload)
    return result


cdef object parse_integers(Span items):
    cdef Field item
    cdef uint64_t value = 0
    cdef Py_ssize_t count = 0
    result = np.empty(size_of(items), np.int64)
    cdef int64_t[::1] out = result
    while next_field(&items, &item):
        while item.payload.at < item.payload.end:
            if not read_varint(&item.payload, &value):
                raise _MalformedError("holds part of an integer")
            out[count] = <int64_t>value
            count += 1
    return result[:count].copy()


def pack_integers(const int64_t[::1] values):
    """Returns the values as varints, end to end."""
    cdef uint8_t[::1] out = np.empty(10 * values.shape[0] + 1, np.uint8)
    cdef uint8_t* start = &out[0]
    cdef Py_ssize_t i, size = 0
    for i in range(values.shape[0]):
        size += write_varint(start + size, <uint64_t>values[i])
    return start[:size]


def pack_rows(const uint8_t[:, ::1] rows):
    """Returns a BytesList with an item for each row."""
    cdef uint8_t prefix[11]
    cdef Py_ssize_t i, width = rows.shape[1]
    prefix[0] = 10
    cdef Py_ssize_t prefix_size = 1 + write_varint(prefix + 1, width)
    result = bytearray(rows.shape[0] * (prefix_size + width))
    cdef char* out = result
    for i in range(rows.shape[0]):
        memcpy(out, prefix, prefix_size)
        if width:
            memcpy(out + prefix_size, &rows[i, 0], width)
        out += prefix_size + width
    return result
