"""Decodes one message into the Python values that EnvLogger's own decoder gives."""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcmp

from beam_envlog._system._wire cimport Field, Span, read_field, size_of, span_of
from beam_envlog._formats.envlogger._datum cimport *

import numpy as np

from beam_envlog._system._limits import MAX_NESTING
from beam_envlog.errors import _MalformedError

DTYPES = tuple(map(np.dtype, "O f4 f8 i4 i8 u4 u8 ? O O i8 i1 i2 u1 u2 f4".split()))  # by field of Values

cdef object empty = np.empty, float64 = np.float64, int64 = np.int64
cdef int max_nesting = MAX_NESTING

cdef enum:
    KNOWN_KEYS = 8191

cdef list known_keys = [None] * KNOWN_KEYS

cdef extern from *:
    """
    /* NumPy's float64 is a subclass of float, and calling it takes ten times as long. */
    static PyObject* new_float(PyObject* type, double value) {
        PyObject* number = ((PyTypeObject*)type)->tp_alloc((PyTypeObject*)type, 0);
        if (number) ((PyFloatObject*)number)->ob_fval = value;
        return number;
    }
    """
    object new_float(object type, double value)

cdef union Number:
    double real
    int64_t whole
    uint8_t flag


def decode_data(message):
    return data_value(span_of(message), 0)


def decode_index(data, bounds, int width):
    """The numbers in the records of an index file, whose rows have `width` each."""
    cdef Span records = span_of(data), edges = span_of(bounds)
    cdef Datum datum
    numbers = empty(size_of(records), int64)  # each takes a byte at least
    cdef uint8_t* out = <uint8_t*>span_of(numbers).at
    cdef uint64_t i, count = 0
    for i in range(<uint64_t>len(bounds) - 1):
        check(open_datum(record_at(records, edges, i), &datum))
        if datum.field == EMPTY:
            continue
        if datum.field != INT64 or datum.rank > width or width > 1 and (datum.rank < 2 or datum.dims[1] != width):
            raise _MalformedError("holds no index")
        check(copy_numbers(&datum, out + 8 * count))
        count += datum.count
    return numbers[:count]


def decode_step_types(data, bounds):
    """The type of each step, as bytes. It refuses all but the usual form, a tuple in a tuple that starts with 0 to 2."""
    cdef Span records = span_of(data), edges = span_of(bounds), rest, items
    cdef Datum datum
    cdef Number number
    cdef int kind
    cdef uint64_t i
    types = bytearray()
    for i in range(<uint64_t>len(bounds) - 1):
        rest = record_at(records, edges, i)
        for _ in range(2):
            check(garbled() if open_data(rest, &kind, &items) or kind != TUPLE or next_item(&items, &rest) < 1 else NULL)
        check(garbled() if open_data(rest, &kind, &items) or kind != DATUM else open_datum(items, &datum))
        check(garbled() if datum.rank or datum.huge or datum.field not in (INT64, BIGINT) else NULL)
        check(copy_numbers(&datum, <uint8_t*>&number))
        check(NULL if 0 <= number.whole <= 2 else garbled())
        types.append(number.whole)
    return bytes(types)


def decode_record(data, bounds, uint64_t number):
    return data_value(record_at(span_of(data), span_of(bounds), number), 0)


cdef Span record_at(Span records, Span bounds, uint64_t number) except *:
    cdef const int64_t* edge = <const int64_t*>bounds.at + number
    if number + 1 >= size_of(bounds) // 8 or not 0 <= edge[0] <= edge[1] <= <int64_t>size_of(records):
        raise IndexError(number)
    return Span(records.at + edge[0], records.at + edge[1])


cdef int check(const char* complaint) except -1:
    if complaint:
        raise _MalformedError(complaint.decode())
    return 0


cdef object text_value(Span span):
    try:
        return (<const char*>span.at)[:size_of(span)].decode()
    except UnicodeDecodeError:  # a C++ writer can put any bytes in a string
        return span.at[:size_of(span)]


cdef object key_value(Span span):
    """Keys come again in every record. A shared object keeps its hash, and is compared by its address."""
    cdef uint64_t i, place = 0
    for i in range(size_of(span)):
        place = place * 131 + span.at[i]
    cdef tuple known = known_keys[place % KNOWN_KEYS]
    if known is None or size_of(span) != <uint64_t>len(known[0]) or memcmp(<char*>known[0], span.at, size_of(span)):
        known = span.at[:size_of(span)], text_value(span)
        if size_of(span) <= 256:
            known_keys[place % KNOWN_KEYS] = known
    return known[1]


cdef object data_value(Span data, int depth):
    cdef int kind, more
    cdef Span payload, item
    if depth > max_nesting:
        raise _MalformedError(f"holds values nested past the limit of {max_nesting} levels")
    check(open_data(data, &kind, &payload))
    if kind == NONE:
        return None
    if kind == DATUM:
        return datum_value(payload)
    if kind == DICT:
        return dict_value(payload, depth + 1)
    items = []
    while more := next_item(&payload, &item):
        check(garbled() if more < 0 else NULL)
        items.append(data_value(item, depth + 1))
    return items if kind == LIST else tuple(items)


cdef dict dict_value(Span entries, int depth):
    cdef Field field
    cdef Span item, key, value
    cdef int more
    result = {}
    while entries.at < entries.end:
        check(NULL if read_field(&entries, &field) and field.wire_type == 2 else garbled())
        if field.number == 1:
            check(NULL if open_pair(field.payload, &key, &value) else garbled())
            result[key_value(key)] = data_value(value, depth)
        elif field.number == 2:
            while more := next_item(&field.payload, &item):
                check(NULL if more > 0 and open_keyed(item, &key, &value) else garbled())
                name, content = data_value(key, depth), data_value(value, depth)
                try:
                    result[name] = content
                except (TypeError, ValueError):
                    raise _MalformedError("holds a dict whose key cannot be a key") from None
    return result


cdef object datum_value(Span message):
    cdef Datum datum
    cdef Number number
    check(open_datum(message, &datum))
    if datum.field == EMPTY:
        return None
    if TEXT <= datum.field <= BIGINT:
        return object_value(&datum)
    if datum.scalar and datum.field in (FLOAT64, INT64, BOOL):
        check(copy_numbers(&datum, <uint8_t*>&number))
        if datum.field == BOOL:
            return number.flag != 0
        return new_float(float64, number.real) if datum.field == FLOAT64 else int64(number.whole)
    array = empty(shape_of(&datum), DTYPES[datum.field])
    fill(array, &datum)
    return array[()] if datum.scalar else array


cdef int fill(array, Datum* datum) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)
    cdef const char* complaint = copy_numbers(datum, <uint8_t*>view.buf)
    PyBuffer_Release(&view)
    return check(complaint)


cdef list shape_of(Datum* datum):
    return [datum.dims[axis] for axis in range(datum.rank)]


cdef object object_value(Datum* datum):
    cdef Field field
    cdef Span rest = datum.values
    items = []
    while read_field(&rest, &field):
        if <int>field.number != datum.field:
            continue
        if datum.field == TEXT:
            items.append(text_value(field.payload))
        else:
            raw = field.payload.at[:size_of(field.payload)]
            items.append(raw if datum.field == BYTES else int.from_bytes(raw, "big", signed=True))
    check(NULL if <uint64_t>len(items) == datum.count else misshapen())
    if datum.scalar:
        return items[0]
    return np.array(items, int64 if datum.field == BIGINT and not datum.huge else object).reshape(shape_of(datum))
