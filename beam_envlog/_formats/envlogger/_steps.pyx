"""Takes step records straight into column buffers, with no Python object per step.

Each place in the nested value is a node. A node has a column for each form in which it appears (a dict, None,
float32 of rank 1, ...), with the rows that had that form.
"""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy

from beam_envlog._system._wire cimport Field, Span, read_field, size_of, span_of
from beam_envlog._formats.envlogger._buffers cimport *
from beam_envlog._formats.envlogger._datum cimport *
from beam_envlog._formats.envlogger._stencils cimport *

import numpy as np

from beam_envlog._system._limits import MAX_FIELDS, MAX_NESTING
from beam_envlog._system._memory import allocate
from beam_envlog._formats.envlogger._values import DTYPES, decode_data
from beam_envlog.errors import _MalformedError

cdef enum:
    BUCKETS = 4093

cdef enum:  # forms, beside the fields of Values
    NONE_FORM = 0
    TUPLE_FORM = 16
    DICT_FORM = 17
    OTHER_FORM = 18  # kept as a message, for Python to decode

cdef enum KeyKind:
    POSITION, TEXT_KEY, DATA_KEY

cdef struct Node:
    Node* parent
    Node* first_child
    Node* next_sibling      # the child that followed last time, which is nearly always the next one
    Node* next_in_bucket
    Column* columns
    int number
    int depth
    int32_t last_row
    bint wanted
    bint positional
    KeyKind key_kind
    uint64_t position       # or the key's length
    uint8_t* key

cdef int max_nesting = MAX_NESTING


cdef inline const char* no_room() noexcept nogil:
    return "does not fit in memory"


cdef inline bint is_child(Node* node, KeyKind kind, uint64_t position, const uint8_t* key) noexcept nogil:
    return (node.key_kind == kind and node.position == position
            and (kind == POSITION or memcmp(node.key, key, position) == 0))


cdef inline int column_form(int field) noexcept nogil:
    return FLOAT32 if field == FLOAT32_BUFFER else INT64 if field == BIGINT else field


cdef bint is_regular(Span items, Datum* whole, int depth) noexcept nogil:
    """Whether a list is an array with one more dimension. If so, `whole` describes that array."""
    cdef Datum part
    cdef Span item, payload
    cdef int kind, more
    cdef int64_t length = 0
    if depth > max_nesting:
        return False
    while more := next_item(&items, &item):
        if more < 0 or open_data(item, &kind, &payload):
            return False
        if kind == DATUM:
            if open_datum(payload, &part) or part.field == EMPTY or part.huge:
                return False
        elif kind != LIST or not is_regular(payload, &part, depth + 1):
            return False
        if length == 0:
            if part.rank >= MAX_RANK - 1:
                return False
            whole.field, whole.rank, whole.huge, whole.count = part.field, part.rank + 1, False, 0
            memcpy(whole.dims + 1, part.dims, 8 * part.rank)
        elif (column_form(part.field) != column_form(whole.field) or part.rank + 1 != whole.rank
              or memcmp(whole.dims + 1, part.dims, 8 * part.rank)):
            return False
        whole.count += part.count
        length += 1
    whole.dims[0] = length
    return length > 0


cdef class StepColumns:
    """Collects `rows` steps of about `size` encoded bytes in all. `wanted(path)` says which nodes to keep."""

    cdef Node* root
    cdef Node* buckets[BUCKETS]
    cdef Buffer nodes
    cdef Stencils stencils
    cdef list paths, arrays
    cdef object wanted, failure
    cdef int32_t row, expected_rows
    cdef uint64_t expected_size

    def __cinit__(self, int32_t rows, uint64_t size, wanted):
        self.paths, self.arrays, self.wanted = [], [], wanted
        self.expected_rows, self.expected_size = rows, size
        self.root = self.new_node(NULL, POSITION, 0, NULL)
        if not self.root:
            raise self.failure

    def __dealloc__(self):
        cdef Node* node
        cdef Column* column
        cdef uint64_t i
        for i in range(self.nodes.size // sizeof(Node*)):
            node = (<Node**>self.nodes.data)[i]
            while node.columns:
                column, node.columns = node.columns, node.columns.next
                free(column.rows.data)
                free(column.shapes.data)
                free(column)
            free(node)
        free(self.nodes.data)
        free_stencils(&self.stencils)

    def add(self, data, const int64_t[::1] bounds, Py_ssize_t start, Py_ssize_t stop):
        """Takes records `start` to `stop` of a chunk."""
        cdef Span span = span_of(data)
        cdef const char* complaint = NULL
        if not 0 <= start <= stop < bounds.shape[0] or stop - start > self.expected_rows - self.row:
            raise IndexError((start, stop))
        cdef const int64_t* edges = &bounds[0]
        if self.row == 0 and start < stop:  # nearly all nodes are made here, and making them needs the GIL
            complaint = self.add_records(span, edges, start, start + 1)
            start += 1
        if not complaint:
            with nogil:
                complaint = self.add_records(span, edges, start, stop)
        if complaint:
            raise self.failure or _MalformedError(complaint.decode())

    def finish(self):
        """Returns `(path, form, rows, values, shapes)` for each column, parents before children."""
        cdef Column* column
        result = []
        for number, path in enumerate(self.paths):
            column = (<Node**>self.nodes.data)[<int>number].columns
            while column:
                result.append((path, *self.export(column)))
                column = column.next
        return result

    cdef tuple export(self, Column* column):
        rows = np.frombuffer(column.rows.data[:column.rows.size], np.int32)
        if column.form in (NONE_FORM, TUPLE_FORM, DICT_FORM):
            return {NONE_FORM: "none", TUPLE_FORM: "tuple", DICT_FORM: "dict"}[column.form], rows, None, None
        values = self.arrays[column.number][:column.values.size]
        if column.form in (TEXT, BYTES, OTHER_FORM):
            values = objects(values, column.form)
        else:
            values = values.view(DTYPES[column.form])
        if column.shapes.size:
            shapes = np.frombuffer(column.shapes.data[:column.shapes.size], np.int64).reshape(-1, column.rank)
            return "array", rows, values, shapes
        values = values.reshape([len(rows)] + [column.dims[axis] for axis in range(column.rank)])
        return "other" if column.form == OTHER_FORM else "array", rows, values, None

    cdef const char* add_records(self, Span data, const int64_t* edges, Py_ssize_t at, Py_ssize_t stop) noexcept nogil:
        cdef Span record
        cdef const char* complaint
        while at < stop:
            if not 0 <= edges[at] <= edges[at + 1] <= <int64_t>size_of(data):
                return garbled()
            record.at, record.end = data.at + edges[at], data.at + edges[at + 1]
            if complaint := self.add_record(record):
                return complaint
            self.row += 1
            at += 1
        return NULL

    cdef inline const char* add_record(self, Span record) noexcept nogil:
        cdef Stencil* stencil = find_stencil(&self.stencils, record)
        if stencil:
            return NULL if self.add_cuts(stencil, record.at) else no_room()
        start_stencil(&self.stencils, record)
        cdef const char* complaint = self.add_value(self.root, record)
        if complaint:
            drop_draft(&self.stencils)
        keep_stencil(&self.stencils)
        return complaint

    cdef inline bint add_cuts(self, Stencil* stencil, const uint8_t* record) noexcept nogil:
        cdef Cut* cut = <Cut*>stencil.cuts.data
        cdef Cut* end = cut + stencil.cuts.size // sizeof(Cut) if cut else NULL
        cdef const int64_t* dims
        cdef Span value
        cdef uint8_t* out
        while cut != end:
            if cut.field == EMPTY:
                dims = <int64_t*>(stencil.dims.data + cut.start) if stencil.dims.data else NULL
                if not push_row(cut.column, self.row, dims):
                    return False
            else:
                value = Span(record + cut.start, record + cut.start + cut.size)
                if cut.field == BYTES:
                    if self.add_bytes(cut.column, value):
                        return False
                elif self.reserve(cut.column, cut.stored):
                    out = cut.column.values.data + cut.column.values.size
                    copy_piece(cut.field, value, out, out + cut.stored)
                    cut.column.values.size += cut.stored
                else:
                    return False
            cut += 1
        return True

    cdef const char* add_value(self, Node* node, Span data) noexcept nogil:
        cdef int kind
        cdef Span payload
        cdef Datum datum
        cdef Column* column
        cdef const char* complaint
        if not node:
            return no_room()
        if not node.wanted:
            let_vary(&self.stencils, data, 0)
            return NULL
        if node.last_row == self.row:
            return "holds a dict with the same key twice"
        node.last_row = self.row
        if complaint := open_data(data, &kind, &payload):
            return complaint
        if kind == DATUM:
            if complaint := open_datum(payload, &datum):
                return complaint
            if datum.field == EMPTY:
                kind = NONE
        if kind == NONE:
            return NULL if self.mark(node, NONE_FORM, 0, NULL) else no_room()
        if kind == TUPLE or kind == LIST and node.positional:
            return self.add_tuple(node, payload) if self.mark(node, TUPLE_FORM, 0, NULL) else no_room()
        if kind == DICT:
            return self.add_dict(node, payload) if self.mark(node, DICT_FORM, 0, NULL) else no_room()
        if datum.huge if kind == DATUM else not is_regular(payload, &datum, node.depth):
            column = self.mark(node, OTHER_FORM, 0, NULL)
            return self.add_bytes(column, data) if column else no_room()
        column = self.mark(node, column_form(datum.field), datum.rank, datum.dims)
        if not column or not self.reserve(column, datum.count * item_size(datum.field)):
            return no_room()
        return self.add_datum(column, &datum) if kind == DATUM else self.add_list(column, payload)

    cdef const char* add_tuple(self, Node* node, Span items) noexcept nogil:
        cdef Node* child = NULL
        cdef Span item
        cdef int more
        cdef uint64_t position = 0
        cdef const char* complaint
        while more := next_item(&items, &item):
            if more < 0:
                return garbled()
            child = self.child(node, child, POSITION, position, NULL)
            if complaint := self.add_value(child, item):
                return complaint
            position += 1
        return NULL

    cdef const char* add_dict(self, Node* node, Span entries) noexcept nogil:
        cdef Node* child = NULL
        cdef Field field
        cdef Span item, key, value
        cdef int more
        cdef const char* complaint
        while entries.at < entries.end:
            if not read_field(&entries, &field) or field.wire_type != 2:
                return garbled()
            if field.number == 1:
                if not open_pair(field.payload, &key, &value):
                    return garbled()
                child = self.child(node, child, TEXT_KEY, size_of(key), key.at)
                if complaint := self.add_value(child, value):
                    return complaint
            elif field.number == 2:
                while more := next_item(&field.payload, &item):
                    if more < 0 or not open_keyed(item, &key, &value):
                        return garbled()
                    child = self.child(node, child, DATA_KEY, size_of(key), key.at)
                    if complaint := self.add_value(child, value):
                        return complaint
        return NULL

    cdef const char* add_list(self, Column* column, Span items) noexcept nogil:
        """Adds the elements of a list that `is_regular` has passed."""
        cdef Span item, payload
        cdef Datum datum
        cdef int kind
        cdef const char* complaint = NULL
        while not complaint and next_item(&items, &item) > 0:
            open_data(item, &kind, &payload)
            if kind == LIST:
                complaint = self.add_list(column, payload)
            else:
                open_datum(payload, &datum)
                complaint = self.add_datum(column, &datum)
        return complaint

    cdef const char* add_datum(self, Column* column, Datum* datum) noexcept nogil:
        """Adds a datum's elements. Room for numbers is already reserved."""
        cdef Field field
        cdef Span rest = datum.values
        cdef uint64_t count = 0
        cdef bint is_number = datum.field != TEXT and datum.field != BYTES
        cdef uint8_t* out = column.values.data + column.values.size if is_number else NULL
        cdef uint8_t* end = out + datum.count * item_size(datum.field) if is_number else NULL
        cdef uint8_t* following
        cdef const char* complaint
        while read_field(&rest, &field):
            if <int>field.number != datum.field:
                continue
            # A varint's top bits say where it ends.
            let_vary(&self.stencils, field.payload, 128 if field.wire_type == 0 or INT32 <= datum.field <= BOOL else 0)
            if is_number:
                if not (following := copy_piece(datum.field, field.payload, out, end)):
                    return misshapen()
                note_value(&self.stencils, column, datum.field, field.payload, following - out)
                column.values.size += following - out
                out = following
            elif complaint := self.add_bytes(column, field.payload):
                return complaint
            count += 1
        return NULL if (out == end if is_number else count == datum.count) else misshapen()

    cdef const char* add_bytes(self, Column* column, Span content) noexcept nogil:
        cdef uint32_t size = <uint32_t>size_of(content)
        if not self.reserve(column, 4ULL + size):
            return no_room()
        note_value(&self.stencils, column, BYTES, content, 0)
        push(&column.values, &size, 4)
        push(&column.values, content.at, size)
        return NULL

    cdef inline Node* child(
        self, Node* parent, Node* previous, KeyKind kind, uint64_t position, const uint8_t* key
    ) noexcept nogil:
        cdef Node** guess = &previous.next_sibling if previous else &parent.first_child
        if not guess[0] or not is_child(guess[0], kind, position, key):
            guess[0] = self.find_child(parent, kind, position, key)
        return guess[0]

    cdef Node* find_child(self, Node* parent, KeyKind kind, uint64_t position, const uint8_t* key) noexcept nogil:
        cdef uint64_t i, digest = 31ULL * parent.number + position
        for i in range(position if kind != POSITION else 0):
            digest = digest * 131 + key[i]
        cdef Node* node = self.buckets[digest % BUCKETS]
        while node and not (node.parent == parent and is_child(node, kind, position, key)):
            node = node.next_in_bucket
        if not node:
            node = self.new_node(parent, kind, position, key)
            if node:
                node.next_in_bucket = self.buckets[digest % BUCKETS]
                self.buckets[digest % BUCKETS] = node
        return node

    cdef Node* new_node(self, Node* parent, KeyKind kind, uint64_t position, const uint8_t* key) noexcept with gil:
        cdef uint64_t key_size = position if kind != POSITION else 0
        cdef Node* node
        cdef bint wanted
        try:
            path = (*self.paths[parent.number], key_value(kind, position, key)) if parent else ()
            if len(path) > MAX_NESTING:
                raise _MalformedError(f"holds values nested past the limit of {MAX_NESTING} levels")
            if len(self.paths) > MAX_FIELDS:
                raise _MalformedError(f"holds more than the limit of {MAX_FIELDS:,} fields")
            wanted = self.wanted(path)
            node = <Node*>calloc(1, sizeof(Node) + key_size)
            if not node or not push(&self.nodes, &node, sizeof(Node*)):
                free(node)
                raise MemoryError
            node.parent, node.key_kind, node.position, node.key = parent, kind, position, <uint8_t*>(node + 1)
            node.number, node.depth, node.last_row, node.wanted = len(self.paths), len(path), -1, wanted
            node.positional = path == () or path == (0,)  # the step and its time step, even if written as lists
            if key_size:
                memcpy(node.key, key, key_size)
            self.paths.append(path)
            return node
        except BaseException as error:
            self.failure = error
            return NULL

    cdef inline Column* mark(self, Node* node, int form, int rank, const int64_t* dims) noexcept nogil:
        """Finds the node's column for this form, and notes the row and its shape."""
        cdef Column* column = node.columns
        while column and (column.form != form or column.rank != rank):
            column = column.next
        if not column:
            column = <Column*>calloc(1, sizeof(Column))
            if not column:
                return NULL
            column.form, column.rank, column.number = form, rank, -1
            column.next, node.columns = node.columns, column
            if rank:
                memcpy(column.dims, dims, 8 * rank)
        note_row(&self.stencils, column, dims)
        return column if push_row(column, self.row, dims) else NULL

    cdef inline bint reserve(self, Column* column, uint64_t size) noexcept nogil:
        return size <= column.values.capacity - column.values.size or self.grow(column, size)

    cdef bint grow(self, Column* column, uint64_t size) noexcept with gil:
        # The first value sets room aside for all rows to come, so a regular column is never copied.
        cdef uint64_t ahead = min(size * (self.expected_rows - self.row), 2 * self.expected_size)
        cdef uint64_t capacity = column.values.size + max(size, column.values.size, ahead if self.row < 2 else 0)
        cdef Py_buffer view
        try:
            array = allocate(capacity)
            PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)
            if column.values.size:
                memcpy(view.buf, column.values.data, column.values.size)
            column.values.data, column.values.capacity = <uint8_t*>view.buf, capacity
            PyBuffer_Release(&view)
            if column.number < 0:
                column.number = len(self.arrays)
                self.arrays.append(None)
            self.arrays[column.number] = array
            return True
        except BaseException as error:
            self.failure = error
            return False


cdef object key_value(KeyKind kind, uint64_t position, const uint8_t* key):
    if kind == POSITION:
        return position
    if kind == TEXT_KEY:
        return text_or_bytes(key[:position])
    value = decode_data(key[:position])
    try:
        hash(value)
    except TypeError:
        raise _MalformedError("holds a dict whose key cannot be a key") from None
    return value.item() if isinstance(value, np.generic) else value


cdef object text_or_bytes(bytes raw):
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


cdef object objects(packed, int form):
    """Unpacks what `add_bytes` stored. A text that repeats, as an instruction does, becomes one shared object."""
    cdef Span rest = span_of(packed), last
    cdef uint32_t size
    last.at = last.end = NULL
    items, item = [], None
    while rest.at < rest.end:
        memcpy(&size, rest.at, 4)
        rest.at += 4
        if not last.at or size != size_of(last) or memcmp(last.at, rest.at, size):
            raw = rest.at[:size]
            item = raw if form == BYTES else text_or_bytes(raw) if form == TEXT else decode_data(raw)
        last.at, last.end = rest.at, rest.at + size
        rest.at += size
        items.append(item)
    return np.fromiter(items, object, len(items))
