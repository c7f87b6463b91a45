# Protobuf's wire format over raw memory. Every read is checked against the end of its span.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef struct Span:
    const uint8_t* at
    const uint8_t* end


cdef struct Field:
    uint64_t number
    int wire_type
    uint64_t varint  # for wire type 0
    Span payload     # the value's bytes, for any wire type


cdef inline Span span_of(data) except *:
    """It holds for as long as `data` lives, which must be of a fixed size."""
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    cdef const uint8_t* start = <const uint8_t*>view.buf if view.len else <const uint8_t*>""
    cdef Span span = Span(start, start + view.len)
    PyBuffer_Release(&view)
    return span


cdef inline uint64_t size_of(Span span) noexcept nogil:
    return <uint64_t>(span.end - span.at)


cdef inline uint32_t load32(const uint8_t* p) noexcept nogil:
    return <uint32_t>p[0] | <uint32_t>p[1] << 8 | <uint32_t>p[2] << 16 | <uint32_t>p[3] << 24


cdef inline uint64_t load64(const uint8_t* p) noexcept nogil:
    return <uint64_t>load32(p) | <uint64_t>load32(p + 4) << 32


cdef inline void copy_few(uint8_t* out, const uint8_t* source, uint64_t size) noexcept nogil:
    """As memcpy, without a call for the commonest sizes."""
    if size == 1:
        out[0] = source[0]
    elif 2 <= size <= 4:
        memcpy(out, source, 2)
        memcpy(out + size - 2, source + size - 2, 2)
    elif 8 <= size <= 16:
        memcpy(out, source, 8)
        memcpy(out + size - 8, source + size - 8, 8)
    else:
        memcpy(out, source, size)


cdef inline bint read_varint(Span* span, uint64_t* value) noexcept nogil:
    cdef uint64_t result = 0
    cdef int shift = 0
    cdef uint8_t byte
    while span.at < span.end and shift < 64:
        byte = span.at[0]
        span.at += 1
        result |= <uint64_t>(byte & 127) << shift
        if byte < 128:
            value[0] = result
            return True
        shift += 7
    return False


cdef inline int write_varint(uint8_t* out, uint64_t value) noexcept nogil:
    """Writes at most 10 bytes, and returns how many."""
    cdef int size = 0
    while value >= 128:
        out[size] = <uint8_t>(value | 128)
        value >>= 7
        size += 1
    out[size] = <uint8_t>value
    return size + 1


cdef inline bint take(Span* span, uint64_t size, Span* piece) noexcept nogil:
    if size > size_of(span[0]):
        return False
    piece.at = span.at
    span.at += size
    piece.end = span.at
    return True


cdef inline bint read_field(Span* span, Field* field) noexcept nogil:
    cdef uint64_t tag = 0, size = 0
    if size_of(span[0]) >= 2 and span.at[0] & 0x87 == 2 and span.at[1] < 128:  # most fields are short messages
        field.number = span.at[0] >> 3
        field.wire_type = 2
        size = span.at[1]
        span.at += 2
        return take(span, size, &field.payload)
    if not read_varint(span, &tag):
        return False
    field.number = tag >> 3
    field.wire_type = tag & 7
    if field.wire_type == 2:
        return read_varint(span, &size) and take(span, size, &field.payload)
    if field.wire_type == 0:
        field.payload.at = span.at
        if not read_varint(span, &field.varint):
            return False
        field.payload.end = span.at
        return True
    if field.wire_type == 1:
        return take(span, 8, &field.payload)
    return field.wire_type == 5 and take(span, 4, &field.payload)
