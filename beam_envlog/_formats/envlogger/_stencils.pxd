# Most steps differ from an earlier one only in their values. A stencil holds that step's other bytes, and where each
# value goes, so that a step which fits it need not be parsed.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from beam_envlog._system._wire cimport Span, size_of
from beam_envlog._formats.envlogger._buffers cimport Buffer, Column, push

cdef enum:
    STENCIL_BUCKETS = 61
    MOST_STENCILS = 96
    LARGEST_STENCIL = 1 << 18

cdef struct Cut:
    Column* column
    int field        # of Values, or 0 to give the column a row
    uint32_t start   # in the record. For a row, in the stencil's `dims`.
    uint32_t size
    uint32_t stored  # the bytes that it takes in the column

cdef struct Stencil:
    Stencil* next
    uint64_t size
    uint8_t* record
    uint8_t* mask    # the bits that must be the same
    Buffer cuts
    Buffer dims

cdef struct Stencils:
    Stencil* buckets[STENCIL_BUCKETS]
    int count
    int debt         # rises with each record that fits none, until looking is not worth it
    Stencil* draft   # of the record that is being parsed
    const uint8_t* source


cdef inline uint64_t misfit(Stencil* stencil, const uint8_t* record, uint64_t at) noexcept nogil:
    """The bits in which eight bytes of a record differ from the stencil, where they must not."""
    cdef uint64_t ours, theirs, mask
    memcpy(&ours, stencil.record + at, 8)
    memcpy(&theirs, record + at, 8)
    memcpy(&mask, stencil.mask + at, 8)
    return (ours ^ theirs) & mask


cdef inline bint fits(Stencil* stencil, const uint8_t* record) noexcept nogil:
    cdef uint64_t at = 0, wrong = 0, size = stencil.size
    if size < 8:
        for at in range(size):
            wrong |= (stencil.record[at] ^ record[at]) & stencil.mask[at]
        return not wrong
    while at + 32 <= size and not wrong:
        wrong = (misfit(stencil, record, at) | misfit(stencil, record, at + 8)
                 | misfit(stencil, record, at + 16) | misfit(stencil, record, at + 24))
        at += 32
    while at + 8 < size and not wrong:
        wrong = misfit(stencil, record, at)
        at += 8
    return not (wrong or misfit(stencil, record, size - 8))


cdef inline Stencil* find_stencil(Stencils* stencils, Span record) noexcept nogil:
    if stencils.debt > MOST_STENCILS:
        return NULL
    cdef Stencil* stencil = stencils.buckets[size_of(record) % STENCIL_BUCKETS]
    while stencil and not (stencil.size == size_of(record) and fits(stencil, record.at)):
        stencil = stencil.next
    if not stencil:
        stencils.debt += 1
    elif stencils.debt:
        stencils.debt -= 1
    return stencil


cdef inline void start_stencil(Stencils* stencils, Span record) noexcept nogil:
    cdef uint64_t size = size_of(record)
    if max(stencils.count, stencils.debt) >= MOST_STENCILS or size > LARGEST_STENCIL:
        return
    cdef Stencil* draft = <Stencil*>calloc(1, sizeof(Stencil) + 2 * size)
    if draft:
        draft.size, draft.record = size, <uint8_t*>(draft + 1)
        draft.mask = draft.record + size
        memcpy(draft.record, record.at, size)
        memset(draft.mask, 255, size)
    stencils.draft, stencils.source = draft, record.at


cdef inline void free_stencil(Stencil* stencil) noexcept nogil:
    free(stencil.cuts.data)
    free(stencil.dims.data)
    free(stencil)


cdef inline void drop_draft(Stencils* stencils) noexcept nogil:
    if stencils.draft:
        free_stencil(stencils.draft)
        stencils.draft = NULL


cdef inline void let_vary(Stencils* stencils, Span value, uint8_t kept_bits) noexcept nogil:
    if stencils.draft:
        memset(stencils.draft.mask + (value.at - stencils.source), kept_bits, size_of(value))


cdef inline void note_row(Stencils* stencils, Column* column, const int64_t* dims) noexcept nogil:
    cdef Stencil* draft = stencils.draft
    if not draft:
        return
    cdef Cut cut = Cut(column, 0, <uint32_t>draft.dims.size, 0, 0)
    if not push(&draft.cuts, &cut, sizeof(Cut)) or column.rank and not push(&draft.dims, dims, 8 * column.rank):
        drop_draft(stencils)


cdef inline void note_value(Stencils* stencils, Column* column, int field, Span value, uint64_t stored) noexcept nogil:
    if not stencils.draft:
        return
    cdef Cut cut = Cut(column, field, <uint32_t>(value.at - stencils.source), <uint32_t>size_of(value), <uint32_t>stored)
    if not push(&stencils.draft.cuts, &cut, sizeof(Cut)):
        drop_draft(stencils)


cdef inline void keep_stencil(Stencils* stencils) noexcept nogil:
    cdef Stencil* draft = stencils.draft
    if not draft:
        return
    if draft.size > 1024 + 128 * (draft.cuts.size // sizeof(Cut)):  # a few large values are parsed sooner than compared
        stencils.debt += 16
        drop_draft(stencils)
        return
    cdef Stencil** place = stencils.buckets + draft.size % STENCIL_BUCKETS
    while place[0]:  # the common ones come early
        place = &place[0].next
    place[0], stencils.draft, stencils.count = draft, NULL, stencils.count + 1


cdef inline void free_stencils(Stencils* stencils) noexcept nogil:
    cdef Stencil* stencil
    cdef int i
    drop_draft(stencils)
    for i in range(STENCIL_BUCKETS):
        while stencils.buckets[i]:
            stencil, stencils.buckets[i] = stencils.buckets[i], stencils.buckets[i].next
            free_stencil(stencil)
