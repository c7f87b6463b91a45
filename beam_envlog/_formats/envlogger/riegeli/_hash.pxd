from libc.stdint cimport uint8_t, uint64_t

cdef uint64_t hash_bytes(const uint8_t* data, uint64_t size) noexcept nogil
