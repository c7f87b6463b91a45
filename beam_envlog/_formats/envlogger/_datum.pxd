# EnvLogger's Data and Datum messages. Functions return a complaint, or NULL if all is well.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from beam_envlog._system._wire cimport Field, Span, copy_few, read_field, read_varint, size_of

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>
    #if defined(__SSE2__) || defined(_M_X64)
    #include <emmintrin.h>
    /* Frames fill a column far larger than the processor's cache, so they are stored past it. */
    static inline void copy_to_column(uint8_t* out, const uint8_t* source, size_t size) {
        if (size >= 16384) {
            size_t head = (0 - (uintptr_t)out) % 64;
            memcpy(out, source, head);
            for (out += head, source += head, size -= head; size >= 16; out += 16, source += 16, size -= 16)
                _mm_stream_si128((__m128i*)out, _mm_loadu_si128((const __m128i*)source));
            _mm_sfence();
        }
        memcpy(out, source, size);
    }
    #else
    #define copy_to_column memcpy
    #endif
    """
    void copy_to_column(uint8_t* out, const uint8_t* source, size_t size) noexcept nogil

cdef enum:
    MAX_RANK = 32
    SCALAR = -438

cdef enum:  # the fields of Data
    NONE = 0
    DATUM = 1
    LIST = 2
    TUPLE = 3
    DICT = 4

cdef enum:  # the fields of Datum.Values
    EMPTY = 0
    FLOAT32 = 1
    FLOAT64 = 2
    INT32 = 3
    INT64 = 4
    UINT32 = 5
    UINT64 = 6
    BOOL = 7
    TEXT = 8
    BYTES = 9
    BIGINT = 10
    INT8 = 11
    INT16 = 12
    UINT8 = 13
    UINT16 = 14
    FLOAT32_BUFFER = 15

cdef struct Datum:
    int field      # which field of Values holds the elements
    bint scalar    # as opposed to an array of rank 0
    bint huge      # holds a Python int that may not fit 64 bits
    int rank
    uint64_t count
    Span values
    int64_t dims[MAX_RANK]


cdef inline const char* garbled() noexcept nogil:
    return "holds a record that is not EnvLogger data"


cdef inline const char* misshapen() noexcept nogil:
    return "holds an array whose shape does not match its values"


cdef inline int item_size(int field) noexcept nogil:
    return (<const char*>"\0\4\x08\4\x08\4\x08\1\0\0\x08\1\2\1\2\4")[field]


cdef inline const char* open_data(Span data, int* kind, Span* payload) noexcept nogil:
    cdef Field field
    kind[0] = NONE
    while data.at < data.end:
        if not read_field(&data, &field):
            return garbled()
        if 1 <= field.number <= DICT:
            if field.wire_type != 2 or kind[0] != NONE:
                return garbled()
            kind[0] = <int>field.number
            payload[0] = field.payload
    return NULL


cdef inline int next_item(Span* items, Span* item) noexcept nogil:
    """Steps through a list or tuple: 1 for an item, 0 at the end, -1 for garbage."""
    cdef Field field
    if items.at == items.end:
        return 0
    if not read_field(items, &field) or field.number != 1 or field.wire_type != 2:
        return -1
    item[0] = field.payload
    return 1


cdef inline bint open_pair(Span message, Span* first, Span* second) noexcept nogil:
    """Takes fields 1 and 2 of a message, each empty if absent."""
    cdef Field field
    first.at = first.end = second.at = second.end = message.at
    while message.at < message.end:
        if not read_field(&message, &field):
            return False
        if field.number == 1 or field.number == 2:
            if field.wire_type != 2:
                return False
            (first if field.number == 1 else second)[0] = field.payload
    return True


cdef inline bint open_keyed(Span data, Span* key, Span* value) noexcept nogil:
    """Takes apart the (key, value) tuple that a dict holds for a key that is not text."""
    cdef int kind
    cdef Span items
    if open_data(data, &kind, &items) or kind != TUPLE:
        return False
    return next_item(&items, key) == 1 and next_item(&items, value) == 1


cdef inline const char* open_datum(Span message, Datum* datum) noexcept nogil:
    cdef Span shape, rest
    cdef Field field, inner
    cdef int64_t size
    cdef int axis
    if not open_pair(message, &shape, &datum.values):
        return garbled()
    datum.field, datum.huge, datum.rank, datum.count = EMPTY, False, 0, 1
    rest = datum.values
    while rest.at < rest.end:
        if not read_field(&rest, &field) or not 1 <= field.number <= FLOAT32_BUFFER:
            return garbled()
        if size_of(field.payload) or TEXT <= field.number <= BIGINT:
            if datum.field != EMPTY and datum.field != <int>field.number:
                return "holds an array with values of two types"
            datum.field = <int>field.number
            datum.huge |= field.number == BIGINT and size_of(field.payload) > 8
    while shape.at < shape.end:
        if not read_field(&shape, &field):
            return garbled()
        if field.number != 2 or field.wire_type != 2:
            continue
        size = 0
        while field.payload.at < field.payload.end:
            if not read_field(&field.payload, &inner):
                return garbled()
            if inner.number == 1 and inner.wire_type == 0:
                size = <int64_t>inner.varint
        if datum.rank == MAX_RANK - 1:
            return "holds an array past the limit of 31 dimensions"
        datum.dims[datum.rank] = size
        datum.rank += 1
    datum.scalar = datum.rank == 1 and datum.dims[0] == SCALAR
    if datum.scalar:
        datum.rank = 0
    if datum.field != EMPTY:
        # An element takes a byte at least, so a shape that lies is caught before any memory is set aside for it.
        for axis in range(datum.rank):
            if datum.dims[axis] <= 0 or <uint64_t>datum.dims[axis] > size_of(datum.values):
                return misshapen()
            datum.count *= datum.dims[axis]
            if datum.count > size_of(datum.values):
                return misshapen()
    return NULL


cdef inline uint8_t* copy_piece(int kind, Span piece, uint8_t* out, uint8_t* end) noexcept nogil:
    """Writes the elements of one field of Values, in the machine's byte order. Returns where they end, or NULL."""
    cdef int width = item_size(kind)
    cdef const uint8_t* source = piece.at
    cdef uint64_t i, size = size_of(piece), word = 0
    cdef uint32_t half
    cdef uint16_t quarter
    if kind == BIGINT:
        if out == end:
            return NULL
        word = ~0ULL if size and source[0] >= 128 else 0
        for i in range(size):
            word = word << 8 | source[i]
        memcpy(out, &word, 8)
        return out + 8
    if INT32 <= kind <= BOOL:
        while piece.at < piece.end:
            if out == end or not read_varint(&piece, &word):
                return NULL
            if width == 8:
                memcpy(out, &word, 8)
            elif width == 4:
                half = <uint32_t>word
                memcpy(out, &half, 4)
            else:
                out[0] = word != 0
            out += width
        return out
    if size > <uint64_t>(end - out) or size & (width - 1):
        return NULL
    if kind == FLOAT32_BUFFER:
        for i in range(0, size, 4):
            half = <uint32_t>source[i] << 24 | source[i + 1] << 16 | source[i + 2] << 8 | source[i + 3]
            memcpy(out + i, &half, 4)
    elif width == 2:
        for i in range(0, size, 2):
            quarter = source[i] << 8 | source[i + 1]
            memcpy(out + i, &quarter, 2)
    elif size <= 16:
        copy_few(out, source, size)
    else:
        copy_to_column(out, source, size)
    return out + size


cdef inline const char* copy_numbers(Datum* datum, uint8_t* out) noexcept nogil:
    """Writes exactly `datum.count` elements."""
    cdef Span rest = datum.values
    cdef Field field
    cdef uint8_t* end = out + datum.count * item_size(datum.field)
    while out and read_field(&rest, &field):
        if <int>field.number == datum.field:
            out = copy_piece(datum.field, field.payload, out, end)
    return NULL if out == end else misshapen()
