"""Turns the data of a simple or a transposed chunk into records."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc

from beam_envlog._system._wire cimport Span, copy_few, load32, read_varint, size_of, span_of, take, write_varint
from beam_envlog._formats.envlogger.riegeli._patterns cimport *

from beam_envlog._system._memory import allocate
from beam_envlog.errors import _MalformedError
from beam_envlog._formats.envlogger.riegeli._codecs import decompress, decompress_small

cdef enum:
    SMALL = 4096
    MAX_DEPTH = 256  # Riegeli's writer stops taking messages apart at 100

cdef enum Action:
    NOTHING, OPAQUE_RECORD, RECORD_START, MESSAGE_START, MESSAGE_END, LITERAL, VARINT, FIXED, STRING

cdef Action[4] actions_of_ids = [NOTHING, OPAQUE_RECORD, MESSAGE_START, RECORD_START]
cdef Action[7] actions_of_wire_types = [VARINT, FIXED, STRING, LITERAL, LITERAL, FIXED, MESSAGE_END]

cdef struct State:
    Action action
    bint implicit
    uint32_t next
    uint32_t visit     # scratch for the search for loops
    uint8_t size       # of a varint or fixed value
    uint8_t tag_size
    uint8_t tag[6]     # for a literal, the value's byte too
    Span* buffer

cdef struct Output:  # filled from the end towards `start`
    uint8_t* start
    uint8_t* at


cdef inline uint64_t varint(Span* span) except? 0:
    cdef uint64_t value = 0
    if not read_varint(span, &value):
        raise _MalformedError("ends inside a number")
    return value


cdef object decode_chunk(bytes data, uint8_t kind, uint64_t count, uint64_t decoded_size, int64_t* bounds):
    """Returns the records end to end, and fills in the `count + 1` offsets that bound them."""
    if kind == ord("r"):
        return decode_simple(data, count, decoded_size, bounds)
    if kind == ord("t"):
        return decode_transposed(data, count, decoded_size, bounds)
    raise _MalformedError(f"is of an unknown type ({kind})")


cdef object bytes_in(bytes data, Span part):
    if size_of(part) <= SMALL:
        return part.at[:size_of(part)]
    return memoryview(data)[part.at - <const uint8_t*>data : part.end - <const uint8_t*>data]


cdef inline bint is_stored_brotli(Span piece, uint64_t size) noexcept:
    """Whether it is one meta-block that is not compressed, and then an empty one (RFC 7932, section 9)."""
    return (0 < size <= 65536 and size_of(piece) == size + 4 and piece.at[0] & 1 and piece.at[0] & 14
            and (load32(piece.at) & 0xFFFFFF) >> 4 == 1 << 19 | (size - 1) << 3 and piece.end[-1] == 3)


cdef object read_piece(bytes data, Span* rest, uint64_t size, int compression, uint64_t limit):
    cdef Span piece
    if not take(rest, size, &piece):
        raise _MalformedError("has a part that runs past its end")
    if compression == 0:
        return bytes_in(data, piece)
    cdef uint64_t decoded_size = varint(&piece)
    if decoded_size > limit:
        raise _MalformedError("has a part that claims more bytes than the whole")
    if compression == ord("b") and is_stored_brotli(piece, decoded_size):
        return bytes_in(data, Span(piece.at + 3, piece.end - 1))
    is_small = decoded_size <= SMALL and size_of(piece) <= SMALL
    return (decompress_small if is_small else decompress)(compression, bytes_in(data, piece), decoded_size)


cdef object decode_simple(bytes data, uint64_t count, uint64_t decoded_size, int64_t* bounds):
    cdef Span rest = span_of(data)
    cdef uint64_t i, size, total = 0
    cdef int compression = varint(&rest) & 255
    size = varint(&rest)
    size_piece = read_piece(data, &rest, size, compression, 10 * count)
    cdef Span sizes = span_of(size_piece)
    if size_of(sizes) < count:
        raise _MalformedError("has fewer records than it claims")
    bounds[0] = 0
    for i in range(count):
        size = varint(&sizes)
        if size > decoded_size - total:
            raise _MalformedError("has records larger than it claims")
        total += size
        bounds[i + 1] = total
    if total != decoded_size or sizes.at != sizes.end:
        raise _MalformedError("has records of another size than it claims")
    records = read_piece(data, &rest, size_of(rest), compression, decoded_size)
    if <uint64_t>len(records) != decoded_size:
        raise _MalformedError("has records of another size than it claims")
    return records


cdef object decode_transposed(bytes data, uint64_t count, uint64_t decoded_size, int64_t* bounds):
    cdef Span rest = span_of(data)
    cdef int compression = varint(&rest) & 255
    cdef uint64_t size = varint(&rest)
    # Each byte or record can add at most a state, with its tag, links and buffer.
    cdef uint64_t limit = min(32 * (decoded_size + count) + 4096, 1ULL << 31)
    header_piece = read_piece(data, &rest, size, compression, limit)
    cdef Span header = span_of(header_piece)
    cdef uint64_t bucket_count = varint(&header), buffer_count = varint(&header)
    if bucket_count > size_of(header) or buffer_count > size_of(header):
        raise _MalformedError("claims more buffers than it has")

    buckets = []
    cdef uint64_t room = decoded_size + 5 * count
    for _ in range(bucket_count):
        size = varint(&header)
        buckets.append(read_piece(data, &rest, size, compression, room))
        room -= min(room, <uint64_t>len(buckets[-1]))
    transition_piece = read_piece(data, &rest, size_of(rest), compression, limit)

    cdef Span unclaimed = span_of(b""), transitions = span_of(transition_piece)
    cdef Span* buffers = <Span*>calloc(buffer_count + 1, sizeof(Span))
    cdef Span* opaque_sizes
    cdef State* states = NULL
    cdef Patterns* patterns = <Patterns*>malloc(sizeof(Patterns))
    cdef uint64_t i, state_count, first, opened = 0
    cdef Output out
    cdef const char* complaint
    try:
        if not buffers or not patterns:
            raise MemoryError
        for i in range(buffer_count):
            size = varint(&header)
            while size and not size_of(unclaimed) and opened < bucket_count:
                unclaimed = span_of(buckets[opened])
                opened += 1
            if not take(&unclaimed, size, buffers + i):
                raise _MalformedError("has a buffer that runs past its bucket")
        state_count = varint(&header)
        if not 0 < state_count <= size_of(header) // 2:
            raise _MalformedError("claims more states than it has")
        states = <State*>calloc(state_count, sizeof(State))
        if not states:
            raise MemoryError
        read_states(&header, states, state_count, buffers, buffer_count)
        first = varint(&header)
        if first >= state_count or has_implicit_loop(states, state_count):
            raise _MalformedError("has a broken state machine")

        # Pages are claimed only as they are written, so a size that lies costs nothing.
        records = allocate(decoded_size) if decoded_size > SMALL else PyBytes_FromStringAndSize(NULL, decoded_size)
        out.start = <uint8_t*>span_of(records).at
        out.at = out.start + decoded_size
        bounds[count] = decoded_size
        opaque_sizes = buffers + (buffer_count - 1 if buffer_count else 0)
        if decoded_size <= SMALL:  # This is done sooner than the GIL is handed back.
            complaint = run(states, state_count, first, transitions, opaque_sizes, out, bounds, count, patterns)
        else:
            with nogil:
                complaint = run(states, state_count, first, transitions, opaque_sizes, out, bounds, count, patterns)
        if complaint:
            raise _MalformedError(complaint.decode())
        return records
    finally:
        free(buffers)
        free(states)
        free(patterns)


cdef int read_states(Span* header, State* states, uint64_t count, Span* buffers, uint64_t buffer_count) except -1:
    cdef uint64_t i, value
    cdef State* state
    cdef Span subtype
    for i in range(count):
        state = states + i
        value = varint(header)
        if value < 4:
            state.action = actions_of_ids[value]
            continue
        if value < 8 or value >> 32 or value & 7 == 7:
            raise _MalformedError("has a state with an unknown tag")
        state.action = actions_of_wire_types[value & 7]
        state.size = 8 if value & 7 == 1 else 4
        state.tag_size = write_varint(state.tag, value - 4 if state.action == MESSAGE_END else value)
    for i in range(count):
        value = varint(header)
        if value >= 2 * count:
            raise _MalformedError("has a broken state machine")
        states[i].implicit = value >= count
        states[i].next = value - count if value >= count else value
    for i in range(count):
        state = states + i
        if state.action == VARINT:
            if not take(header, 1, &subtype) or subtype.at[0] >= 138:
                raise _MalformedError("has a state with an unknown subtype")
            if subtype.at[0] >= 10:
                state.action = LITERAL
                state.tag[state.tag_size] = subtype.at[0] - 10
                state.tag_size += 1
            else:
                state.size = subtype.at[0] + 1
    for i in range(count):
        if states[i].action in (OPAQUE_RECORD, VARINT, FIXED, STRING):
            value = varint(header)
            if value >= buffer_count:
                raise _MalformedError("has a state that names a missing buffer")
            states[i].buffer = buffers + value
    return 0


cdef bint has_implicit_loop(State* states, uint64_t count) noexcept:
    cdef uint32_t i, at
    for i in range(count):
        at = i
        while states[at].implicit and not states[at].visit:
            states[at].visit = i + 1
            at = states[at].next
        if states[at].visit == i + 1:
            return True
    return False


cdef inline bint prepend(Output* out, const uint8_t* data, uint64_t size) noexcept nogil:
    if size > <uint64_t>(out.at - out.start):
        return False
    out.at -= size
    copy_few(out.at, data, size)
    return True


cdef const char* run(
    State* states, uint64_t state_count, uint64_t index, Span transitions, Span* opaque_sizes,
    Output out, int64_t* starts, uint64_t records_left, Patterns* patterns,
) noexcept nogil:
    """Runs the state machine, which writes the last record first. Returns a complaint, or NULL."""
    cdef const char* overrun = "holds more or less than it claims"
    cdef uint8_t* message_ends[MAX_DEPTH]
    cdef State* message_states[MAX_DEPTH]
    cdef uint8_t scratch[10]
    cdef int i, depth = 0, free_moves = states[index].implicit
    cdef uint64_t size = 0, idle_left = 4 * size_of(transitions) + state_count + records_left
    cdef const uint8_t* mark
    cdef Span value
    cdef State* state
    cdef Pattern* pattern
    cdef bint is_between_records = False
    reset_patterns(patterns)
    while True:
        if is_between_records and patterns.credit:
            keep_pattern(patterns, Place(index, free_moves), transitions, out.at)
            while records_left and (
                pattern := repeat_record(patterns, Place(index, free_moves), transitions, out.at, out.at - out.start)
            ):
                index, free_moves = pattern.following.index, pattern.following.free_moves
                transitions.at += size_of(pattern.transitions)
                out.at -= size_of(pattern.record)
                records_left -= 1
                starts[records_left] = out.at - out.start
            if patterns.credit:
                start_pattern(patterns, Place(index, free_moves), transitions, out.at)
        is_between_records = False
        state = states + index
        if state.action == MESSAGE_END:
            if depth == MAX_DEPTH:
                return "nests messages too deeply"
            message_ends[depth] = out.at
            message_states[depth] = state
            depth += 1
        elif state.action == MESSAGE_START:
            if depth == 0:
                return "starts a message that never ends"
            depth -= 1
            size = write_varint(scratch, message_ends[depth] - out.at)
            if not (prepend(&out, scratch, size)
                    and prepend(&out, message_states[depth].tag, message_states[depth].tag_size)):
                return overrun
        elif state.action == STRING:
            mark = state.buffer.at
            if not (read_varint(state.buffer, &size) and take(state.buffer, size, &value)
                    and prepend(&out, mark, value.end - mark)):
                return overrun
            note_hole(patterns, state.buffer, out.at, value.end - mark, value.at - mark, 0)
            if not prepend(&out, state.tag, state.tag_size):
                return overrun
        elif state.action == VARINT or state.action == FIXED:
            if not (take(state.buffer, state.size, &value) and prepend(&out, value.at, state.size)):
                return overrun
            if state.action == VARINT:
                for i in range(state.size - 1):
                    out.at[i] |= 128
            note_hole(patterns, state.buffer, out.at, state.size, 0, state.size - 1 if state.action == VARINT else 0)
            if not prepend(&out, state.tag, state.tag_size):
                return overrun
        elif state.action == LITERAL:
            if not prepend(&out, state.tag, state.tag_size):
                return overrun
        elif state.action == NOTHING:
            if idle_left == 0:
                return "has a broken state machine"
            idle_left -= 1
        else:
            if state.action == OPAQUE_RECORD and not (
                read_varint(opaque_sizes, &size) and take(state.buffer, size, &value) and prepend(&out, value.at, size)
            ):
                return overrun
            if depth or records_left == 0:
                return overrun
            records_left -= 1
            starts[records_left] = out.at - out.start
            is_between_records = True
            if state.action == OPAQUE_RECORD:
                patterns.draft = NULL

        index = state.next
        if free_moves:
            free_moves -= not states[index].implicit
            continue
        if transitions.at == transitions.end:
            break
        index += transitions.at[0] >> 2
        if index >= state_count:
            return "has a broken state machine"
        free_moves = (transitions.at[0] & 3) + states[index].implicit
        transitions.at += 1
    if depth or records_left or out.at != out.start or starts[0] != 0:
        return overrun
    return NULL
