# Most records of a transposed chunk take the same path through its state machine as an earlier one. Such a record is a
# copy of that one, with the next values of the same buffers put in.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from beam_envlog._system._wire cimport Span, copy_few, load32, size_of

cdef enum:
    PATTERN_BUCKETS = 64
    MOST_PATTERNS = 192
    MOST_HOLES = 32768

cdef struct Place:  # in the state machine
    uint64_t index
    int free_moves

cdef struct Hole:
    Span* buffer
    uint32_t from_end   # of the record
    uint32_t size
    uint8_t fixed       # leading bytes that give a string's length, and so must be the same
    uint8_t continued   # bytes of a varint that get their top bit back

cdef struct Pattern:
    Pattern* next
    Place first
    Place following
    Span transitions
    Span record
    Hole* holes
    Hole* holes_end

cdef struct Patterns:
    Pattern* buckets[PATTERN_BUCKETS]
    Pattern known[MOST_PATTERNS]
    Hole holes[MOST_HOLES]
    int count
    int credit          # falls with each record that fits no pattern. At zero, looking is not worth it.
    Hole* holes_end
    Pattern* draft      # of the record under way, unless it is not to be kept


cdef inline void reset_patterns(Patterns* patterns) noexcept nogil:
    cdef int i
    for i in range(PATTERN_BUCKETS):
        patterns.buckets[i] = NULL
    patterns.count, patterns.credit, patterns.holes_end, patterns.draft = 0, MOST_PATTERNS, patterns.holes, NULL


cdef inline Pattern** bucket_of(Patterns* patterns, Place place, Span transitions) noexcept nogil:
    cdef uint32_t start = load32(transitions.at) if size_of(transitions) >= 4 else 0
    return patterns.buckets + (<uint32_t>((start + place.index * 4 + place.free_moves) * 2654435761U) >> 26)


cdef inline bint fill_holes(Pattern* pattern, uint8_t* end) noexcept nogil:
    """Takes nothing from any buffer unless all values fit."""
    cdef Hole* hole = pattern.holes
    cdef uint8_t* out
    cdef uint64_t word
    cdef int i
    while hole < pattern.holes_end:
        out = end - hole.from_end
        if hole.size > size_of(hole.buffer[0]) or hole.fixed and (
            out[0] != hole.buffer.at[0] or hole.fixed > 1 and memcmp(out, hole.buffer.at, hole.fixed)
        ):
            while hole > pattern.holes:
                hole -= 1
                hole.buffer.at -= hole.size
            return False
        copy_few(out, hole.buffer.at, hole.size)
        if hole.continued >= 8:  # as in the shape of every scalar
            memcpy(&word, hole.buffer.at, 8)
            word |= 0x8080808080808080ULL
            memcpy(out, &word, 8)
        for i in range(hole.continued & 8, hole.continued):
            out[i] = hole.buffer.at[i] | 128
        hole.buffer.at += hole.size
        hole += 1
    return True


cdef inline Pattern* repeat_record(
    Patterns* patterns, Place place, Span transitions, uint8_t* end, uint64_t room
) noexcept nogil:
    """Writes the next record up to `end`, if a pattern fits it."""
    cdef Pattern* pattern = bucket_of(patterns, place, transitions)[0]
    cdef uint64_t size
    while pattern:
        size = size_of(pattern.record)
        if (pattern.first.index == place.index and pattern.first.free_moves == place.free_moves and size <= room
                and size_of(pattern.transitions) <= size_of(transitions)
                and memcmp(pattern.transitions.at, transitions.at, size_of(pattern.transitions)) == 0):
            memcpy(end - size, pattern.record.at, size)
            if fill_holes(pattern, end):
                patterns.credit += patterns.credit < MOST_PATTERNS
                return pattern
        pattern = pattern.next
    patterns.credit -= 1
    return NULL


cdef inline void start_pattern(Patterns* patterns, Place place, Span transitions, uint8_t* end) noexcept nogil:
    patterns.draft = patterns.known + patterns.count if patterns.count < MOST_PATTERNS else NULL
    if patterns.draft:
        patterns.draft.first, patterns.draft.transitions, patterns.draft.record.end = place, transitions, end
        patterns.draft.holes = patterns.draft.holes_end = patterns.holes_end


cdef inline void note_hole(
    Patterns* patterns, Span* buffer, const uint8_t* at, uint64_t size, int fixed, int continued
) noexcept nogil:
    cdef Pattern* draft = patterns.draft
    if not draft:
        return
    if draft.holes_end == patterns.holes + MOST_HOLES or size > 1024:  # a large value would be copied twice
        patterns.draft = NULL
        return
    draft.holes_end[0] = Hole(buffer, <uint32_t>(draft.record.end - at), <uint32_t>size, fixed, continued)
    draft.holes_end += 1


cdef inline void keep_pattern(Patterns* patterns, Place following, Span transitions, uint8_t* start) noexcept nogil:
    cdef Pattern* draft = patterns.draft
    if not draft:
        return
    cdef Pattern** bucket = bucket_of(patterns, draft.first, draft.transitions)
    draft.following, draft.transitions.end, draft.record.at = following, transitions.at, start
    draft.next, bucket[0] = bucket[0], draft
    patterns.count, patterns.holes_end, patterns.draft = patterns.count + 1, draft.holes_end, NULL
