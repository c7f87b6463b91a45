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


def parse_example(record):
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


def parse_feature(message):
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


def join_features(list records, list places):
    """As `parse_feature` for a place in each record, with the items end to end, and with how many each has.

    Returns None unless all are whole, and each is one list of the same kind.
    """
    cdef Span feature, record
    cdef Field kind, item
    cdef uint64_t i, start, stop, size, count, number = 0, total = 0
    pieces, counts = [], []
    for content, place in zip(records, places):
        if place is None:
            return None
        record, (start, stop), count = span_of(content), place, 0
        if not start <= stop <= size_of(record):
            raise IndexError(place)
        feature = Span(record.at + start, record.at + stop)
        if not next_field(&feature, &kind) or size_of(feature):
            return None
        if not 1 <= kind.number <= 3 or 0 != number != kind.number:
            return None
        number = kind.number
        while next_field(&kind.payload, &item):
            pieces.append(item.payload.at[:size_of(item.payload)])
            size = size_of(item.payload)
            if number == 2 and size % 4 or number == 3 and size and item.payload.end[-1] > 127:
                return None
            count += 1 if number == 1 else size // 4 if number == 2 else 0
            for i in range(size if number == 3 else 0):
                count += item.payload.at[i] < 128
        counts.append(count)
        total += count
    if number != 3:
        return np.frombuffer(b"".join(pieces), "<f4") if number == 2 else pieces, counts
    packed, result = b"".join(pieces), np.empty(total, np.int64)
    cdef uint64_t* out = <uint64_t*>span_of(result).at
    feature = span_of(packed)
    for i in range(total):
        if not read_varint(&feature, out + i):
            return None
    return result, counts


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
