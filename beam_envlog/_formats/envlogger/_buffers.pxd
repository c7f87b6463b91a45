# The growing columns that steps are decoded into.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport realloc
from libc.string cimport memcpy

from beam_envlog._formats.envlogger._datum cimport MAX_RANK

cdef struct Buffer:
    uint8_t* data
    uint64_t size
    uint64_t capacity

cdef struct Column:
    Column* next
    int number
    int form
    int rank
    Buffer rows
    Buffer shapes           # of every value, once two differ
    Buffer values           # owned by a NumPy array
    int64_t dims[MAX_RANK]  # of the first value


cdef inline bint push(Buffer* buffer, const void* data, uint64_t size) noexcept nogil:
    cdef void* grown
    if size > buffer.capacity - buffer.size:
        grown = realloc(buffer.data, 2 * buffer.capacity + size + 256)
        if not grown:
            return False
        buffer.data = <uint8_t*>grown
        buffer.capacity = 2 * buffer.capacity + size + 256
    memcpy(buffer.data + buffer.size, data, size)
    buffer.size += size
    return True


cdef inline bint push_row(Column* column, int32_t row, const int64_t* dims) noexcept nogil:
    cdef int axis, rank = column.rank
    if not rank:
        return push(&column.rows, &row, 4)
    cdef bint is_ragged = column.shapes.size > 0
    for axis in range(rank):
        is_ragged |= column.dims[axis] != dims[axis]
    if is_ragged:
        while column.shapes.size < 2 * rank * column.rows.size:
            if not push(&column.shapes, column.dims, 8 * rank):
                return False
        if not push(&column.shapes, dims, 8 * rank):
            return False
    return push(&column.rows, &row, 4)
