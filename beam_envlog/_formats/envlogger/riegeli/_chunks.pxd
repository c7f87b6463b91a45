from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef object decode_chunk(bytes data, uint8_t kind, uint64_t count, uint64_t decoded_size, int64_t* bounds)
