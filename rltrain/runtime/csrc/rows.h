// Shortcuts for drawing, reading and writing a few rows of many arrays. Each returns None for an unusual case.
// `columns` is a list of (key, array), and `arrays` a dict that has those keys.
#pragma once

#include <stdint.h>

#include "ndarray.h"

// How numpy's bitgen_t begins, which it documents for extensions.
typedef struct {
    void *state;
    uint64_t (*next_uint64)(void *state);
    uint32_t (*next_uint32)(void *state);
    double (*next_double)(void *state);
} BitGenerator;

// draw_from_range(capsule, first, count, out) does out[:] = first + floor(count * generator.random(len(out))).
static PyObject *draw_from_range(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const Array *out = count == 4 ? as_dense(args[3], 'l', WRITABLE) : NULL;
    if (!out || !PyCapsule_IsValid(args[0], "BitGenerator")) Py_RETURN_NONE;
    BitGenerator *generator = PyCapsule_GetPointer(args[0], "BitGenerator");
    long first = PyLong_AsLong(args[1]), length = PyErr_Occurred() ? 0 : PyLong_AsLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    for (Py_ssize_t i = 0, size = size_of(out); i < size; i++)
        ((long *)out->data)[i] = first + (long)(generator->next_double(generator->state) * length);
    Py_RETURN_TRUE;
}

typedef struct {
    const Array *column, *array;
    Py_ssize_t row_bytes, array_bytes;
} Match;

// Whether a column and its array are both dense and writable, and of one type.
static bool match(PyObject *entry, PyObject *arrays, Match *found) {
    if (!PyTuple_Check(entry) || PyTuple_GET_SIZE(entry) != 2) return false;
    PyObject *value = PyDict_GetItem(arrays, PyTuple_GET_ITEM(entry, 0));
    const Array *column = as_array(PyTuple_GET_ITEM(entry, 1), CONTIGUOUS | WRITABLE);
    const Array *array = column && value ? as_dense(value, column->dtype->code, WRITABLE) : NULL;
    if (!array || !column->rank || !size_of(column)) return false;
    *found = (Match){column, array, size_of(column) / column->shape[0] * item_size(column),
                     size_of(array) * item_size(array)};
    return true;
}

// put_rows(columns, arrays, first) writes each array into its column, as whole rows from `first` on, if they fit.
static PyObject *put_rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyList_Check(args[0]) || !PyDict_Check(args[1])) Py_RETURN_NONE;
    Py_ssize_t first = PyLong_AsSsize_t(args[2]);
    if (PyErr_Occurred()) return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(args[0]); i++) {
        Match m;
        if (!match(PyList_GET_ITEM(args[0], i), args[1], &m) || m.array_bytes % m.row_bytes) Py_RETURN_NONE;
        if (first < 0 || first > m.column->shape[0] - m.array_bytes / m.row_bytes) Py_RETURN_NONE;
        memmove(m.column->data + first * m.row_bytes, m.array->data, m.array_bytes);
    }
    Py_RETURN_TRUE;
}

static inline bool take(Match m, const long *rows, Py_ssize_t count, Py_ssize_t row_bytes) {
    for (Py_ssize_t i = 0; i < count; i++) {
        long row = rows[i];
        if (row < 0 || row >= m.column->shape[0]) return false;
        memmove(m.array->data + i * row_bytes, m.column->data + row * row_bytes, row_bytes);
    }
    return true;
}

// take_rows(columns, arrays, rows) does array[:] = column[rows] for each.
static PyObject *take_rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const Array *chosen = count == 3 ? as_dense(args[2], 'l', 0) : NULL;
    if (!chosen || !PyList_Check(args[0]) || !PyDict_Check(args[1])) Py_RETURN_NONE;
    const long *rows = (const long *)chosen->data;
    for (Py_ssize_t i = 0, size = size_of(chosen); i < PyList_GET_SIZE(args[0]); i++) {
        Match m;
        if (!match(PyList_GET_ITEM(args[0], i), args[1], &m) || m.array_bytes != size * m.row_bytes) Py_RETURN_NONE;
        PyThreadState *thread = PyEval_SaveThread();              // a column in a file may have to wait for the disk
        bool taken = m.row_bytes == 1   ? take(m, rows, size, 1)  // a constant size needs no call
                     : m.row_bytes == 4 ? take(m, rows, size, 4)
                                        : take(m, rows, size, m.row_bytes);
        PyEval_RestoreThread(thread);
        if (!taken) Py_RETURN_NONE;
    }
    Py_RETURN_TRUE;
}
