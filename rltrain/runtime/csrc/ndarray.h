// Looks into numpy's arrays. The buffer protocol would cost more than the work, and numpy's headers a build dependency.
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <string.h>

// How PyArray_Descr and PyArrayObject begin. That is part of numpy's binary interface, the same in versions 1 and 2.
typedef struct {
    PyObject head;
    PyTypeObject *scalar;
    char kind, code, byte_order;
} Dtype;

typedef struct {
    PyObject head;
    char *data;
    int rank;
    Py_ssize_t *shape, *strides;
    PyObject *base;
    Dtype *dtype;
    int flags;
} Array;

enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, WRITABLE = 0x400 };

// 0 for the types that are left to numpy.
static Py_ssize_t item_size(const Array *array) {
    switch (array->dtype->code) {
        case '?':
        case 'B': return 1;
        case 'f': return sizeof(float);
        case 'd': return sizeof(double);
        case 'l': return sizeof(long);
        default: return 0;
    }
}

// NULL unless it is an array with these flags. A subclass may mean something else by its memory.
static const Array *as_array(PyObject *object, int flags) {
    static PyTypeObject *ndarray;
    if (!ndarray && !strcmp(Py_TYPE(object)->tp_name, "numpy.ndarray")) ndarray = Py_TYPE(object);
    const Array *array = (const Array *)object;
    flags |= ALIGNED;
    if (Py_TYPE(object) != ndarray || (array->flags & flags) != flags || !item_size(array)) return NULL;
    return array->dtype->byte_order == '=' || array->dtype->byte_order == '|' ? array : NULL;
}

static const Array *as_dense(PyObject *object, char code, int flags) {
    const Array *array = as_array(object, flags | CONTIGUOUS);
    return array && array->dtype->code == code ? array : NULL;
}

static Py_ssize_t size_of(const Array *array) {
    Py_ssize_t size = 1;
    for (int axis = 0; axis < array->rank; axis++) size *= array->shape[axis];
    return size;
}

// The memory of rows[index], if that is contiguous and has the shape of `like`.
static void *row_like(const Array *rows, Py_ssize_t index, const Array *like) {
    if (!rows || !like || rows->rank != like->rank + 1 || index < 0 || index >= rows->shape[0]) return NULL;
    Py_ssize_t stride = item_size(rows);
    for (int axis = like->rank; axis > 0; stride *= rows->shape[axis--])
        if (rows->shape[axis] != like->shape[axis - 1] || (rows->shape[axis] > 1 && rows->strides[axis] != stride))
            return NULL;
    return rows->data + index * rows->strides[0];
}
