# Protobuf's wire format over raw memory. Every read is checked against the end of its span.

from libc.stdint cimport uint8_t, uint32_t, uint64_t


cdef struct Span:
    const uint8_t* at
    const uint8_t* end


cdef struct Field:
    uint64_t number
    int wire_type
    uint64_t varint  # for wire type 0
    Span payload     # the value's bytes, for any wire type


cdef inline Span span_of(const uint8_t[::1] data):
    cdef Span span
    span.at = &data[0] if data.shape[0] else <const uint8_t*>""
    span.end = span.at + data.shape[0]
    return span


cdef inline uint64_t size_of(Span span) noexcept nogil:
    return <uint64_t>(span.end - span.at)


cdef inline uint32_t load32(const uint8_t* p) noexcept nogil:
    return <uint32_t>p[0] | <uint32_t>p[1] << 8 | <uint32_t>p[2] << 16 | <uint32_t>p[3] << 24


cdef inline uint64_t load64(const uint8_t* p) noexcept nogil:
    return <uint64_t>load32(p) | <uint64_t>load32(p + 4) << 32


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
