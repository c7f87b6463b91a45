"""64-bit HighwayHash under Riegeli's key."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from beam_envlog._system._wire cimport Span, load64, size_of, span_of

cdef extern from *:
    """
    #include <stdint.h>
    #if defined(__x86_64__) && defined(__GNUC__)
    #include <immintrin.h>
    __attribute__((target("avx2"))) static uint64_t mix_with_avx2(__m256i* s, const uint8_t* data, uint64_t size) {
        const __m256i zip = _mm256_broadcastsi128_si256(_mm_setr_epi8(3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7));
        __m256i v0 = _mm256_loadu_si256(s), v1 = _mm256_loadu_si256(s + 1);
        __m256i m0 = _mm256_loadu_si256(s + 2), m1 = _mm256_loadu_si256(s + 3);
        uint64_t at = 0;
        for (; at + 32 <= size; at += 32) {
            v1 = _mm256_add_epi64(v1, _mm256_add_epi64(m0, _mm256_loadu_si256((const __m256i*)(data + at))));
            m0 = _mm256_xor_si256(m0, _mm256_mul_epu32(v1, _mm256_srli_epi64(v0, 32)));
            v0 = _mm256_add_epi64(v0, m1);
            m1 = _mm256_xor_si256(m1, _mm256_mul_epu32(v0, _mm256_srli_epi64(v1, 32)));
            v0 = _mm256_add_epi64(v0, _mm256_shuffle_epi8(v1, zip));
            v1 = _mm256_add_epi64(v1, _mm256_shuffle_epi8(v0, zip));
        }
        _mm256_storeu_si256(s, v0), _mm256_storeu_si256(s + 1, v1);
        _mm256_storeu_si256(s + 2, m0), _mm256_storeu_si256(s + 3, m1);
        return at;
    }
    /* Short inputs, such as every header, keep the portable code in use and so under test. */
    #define mix_packets_at_once(s, data, size) \\
        (size > 64 && __builtin_cpu_supports("avx2") ? mix_with_avx2((__m256i*)(s), data, size) : 0)
    #else
    #define mix_packets_at_once(s, data, size) 0
    #endif
    """
    uint64_t mix_packets_at_once(void* state, const uint8_t* data, uint64_t size) noexcept nogil  # returns the bytes done

cdef struct State:
    uint64_t v0[4]
    uint64_t v1[4]
    uint64_t m0[4]
    uint64_t m1[4]


cdef inline uint64_t swap(uint64_t word) noexcept nogil:
    return word << 32 | word >> 32


cdef inline uint64_t moved(uint64_t word, int source, int target) noexcept nogil:
    return (word >> 8 * source & 255) << 8 * target


cdef inline void add_zipped(uint64_t* into, uint64_t a, uint64_t b) noexcept nogil:
    into[0] += (moved(a, 3, 0) | moved(b, 4, 1) | moved(a, 2, 2) | moved(a, 5, 3)
                | moved(b, 6, 4) | moved(a, 1, 5) | moved(b, 7, 6) | moved(a, 0, 7))
    into[1] += (moved(b, 3, 0) | moved(a, 4, 1) | moved(b, 2, 2) | moved(b, 5, 3)
                | moved(b, 1, 4) | moved(a, 6, 5) | moved(b, 0, 6) | moved(a, 7, 7))


cdef inline void mix(State* s, const uint64_t* words) noexcept nogil:
    cdef int lane
    for lane in range(4):
        s.v1[lane] += s.m0[lane] + words[lane]
        s.m0[lane] ^= <uint64_t><uint32_t>s.v1[lane] * (s.v0[lane] >> 32)
        s.v0[lane] += s.m1[lane]
        s.m1[lane] ^= <uint64_t><uint32_t>s.v0[lane] * (s.v1[lane] >> 32)
    add_zipped(s.v0, s.v1[0], s.v1[1])
    add_zipped(s.v0 + 2, s.v1[2], s.v1[3])
    add_zipped(s.v1, s.v0[0], s.v0[1])
    add_zipped(s.v1 + 2, s.v0[2], s.v0[3])


cdef inline void mix_packet(State* s, const uint8_t* packet) noexcept nogil:
    cdef uint64_t words[4]
    cdef int lane
    for lane in range(4):
        words[lane] = load64(packet + 8 * lane)
    mix(s, words)


cdef inline uint64_t rotated(uint32_t half, int bits) noexcept nogil:
    return <uint32_t>(half << bits | half >> 32 - bits)


cdef void mix_tail(State* s, const uint8_t* tail, int size) noexcept nogil:
    cdef uint8_t packet[32]
    cdef int lane, whole = size & ~3
    for lane in range(4):
        s.v0[lane] += (<uint64_t>size << 32) + size
        s.v1[lane] = rotated(<uint32_t>s.v1[lane], size) | rotated(<uint32_t>(s.v1[lane] >> 32), size) << 32
    memset(packet, 0, 32)
    memcpy(packet, tail, whole)
    if size >= 16:
        memcpy(packet + 28, tail + size - 4, 4)
    elif size & 3:
        packet[16] = tail[whole]
        packet[17] = tail[whole + (size & 3) // 2]
        packet[18] = tail[size - 1]
    mix_packet(s, packet)


cdef uint64_t hash_bytes(const uint8_t* data, uint64_t size) noexcept nogil:
    cdef const uint8_t* key = <const uint8_t*>"Riegeli/records\nRiegeli/records\n"
    cdef State s
    cdef uint64_t words[4]
    cdef int lane
    s.m0[:] = [0xdbe6d5d5fe4cce2fULL, 0xa4093822299f31d0ULL, 0x13198a2e03707344ULL, 0x243f6a8885a308d3ULL]
    s.m1[:] = [0x3bd39e10cb0ef593ULL, 0xc0acf169b5f18a8cULL, 0xbe5466cf34e90c6cULL, 0x452821e638d01377ULL]
    for lane in range(4):
        s.v0[lane] = s.m0[lane] ^ load64(key + 8 * lane)
        s.v1[lane] = s.m1[lane] ^ swap(load64(key + 8 * lane))
    cdef uint64_t done = mix_packets_at_once(&s, data, size)
    data, size = data + done, size - done
    while size >= 32:
        mix_packet(&s, data)
        data += 32
        size -= 32
    if size:
        mix_tail(&s, data, <int>size)
    for _ in range(4):
        for lane in range(4):
            words[lane] = swap(s.v0[lane ^ 2])
        mix(&s, words)
    return s.v0[0] + s.v1[0] + s.m0[0] + s.m1[0]


def highway_hash(data):
    cdef Span span = span_of(data)
    return hash_bytes(span.at, size_of(span))
