// Looks into Python's arrays and memoryviews.
#pragma once

#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

static const Py_buffer *view_of(PyObject *object) {
    return PyMemoryView_Check(object) ? PyMemoryView_GET_BUFFER(object) : NULL;
}

static bool is_tuple_of(PyObject *object, Py_ssize_t count) {
    return PyTuple_Check(object) && PyTuple_GET_SIZE(object) == count;
}

static bool has_type(const Py_buffer *array, const char *format) { return !strcmp(array->format, format); }

// Borrows the memory of an array that is contiguous.
static bool borrow(PyObject *object, Py_buffer *array, int flags) {
    if (!PyObject_GetBuffer(object, array, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return true;
    PyErr_Clear();
    return false;
}

// rows[index], if `rows` is a memoryview that can be written and each of its rows is contiguous.
static bool find_row(PyObject *rows, Py_ssize_t index, Py_buffer *row) {
    const Py_buffer *all = view_of(rows);
    if (!all || all->readonly || !all->ndim || index < 0 || index >= all->shape[0]) return false;
    *row = *all;
    row->buf = (char *)all->buf + index * all->strides[0];
    row->len = row->itemsize, row->ndim--, row->shape++, row->strides++;
    for (int axis = row->ndim - 1; axis >= 0; row->len *= row->shape[axis--])
        if (row->shape[axis] > 1 && row->strides[axis] != row->len) return false;
    return true;
}

static bool same_shape(const Py_buffer *one, const Py_buffer *other) {
    bool same = one->ndim == other->ndim;
    for (int axis = 0; same && axis < one->ndim; axis++) same = one->shape[axis] == other->shape[axis];
    return same;
}

static bool is_finite(const Py_buffer *floats) {
    int finite = 1;
    for (Py_ssize_t i = 0; i < floats->len / 4; i++) finite &= fabsf(((const float *)floats->buf)[i]) <= FLT_MAX;
    return finite;
}
