// Shortcuts for the loop around Python envs, where each call of numpy would cost as much as the policy's network.
// Each does the usual case, and returns None for any other. Its caller then does the whole job, errors included.
#pragma once

#include "buffers.h"
#include "pixels.h"

// copy_to_row(pairs, index) does rows[index] = source for each (rows, source) of a list. Both are memoryviews.
static PyObject *copy_to_row(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyList_Check(args[0]) || !PyLong_Check(args[1])) Py_RETURN_NONE;
    Py_ssize_t index = PyNumber_AsSsize_t(args[1], NULL);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(args[0]); i++) {
        PyObject *pair = PyList_GET_ITEM(args[0], i);
        const Py_buffer *source = is_tuple_of(pair, 2) ? view_of(PyTuple_GET_ITEM(pair, 1)) : NULL;
        Py_buffer row;
        if (!source || !find_row(PyTuple_GET_ITEM(pair, 0), index, &row) || !same_shape(&row, source) ||
            !has_type(source, row.format) || !PyBuffer_IsContiguous(source, 'C'))
            Py_RETURN_NONE;
        memmove(row.buf, source->buf, row.len);
    }
    Py_RETURN_TRUE;
}

// scale_to_bounds(actions, first, table, out) scales the float32 columns from `first` on, and clips them. `table` is
// a memoryview with four float64 for each of those columns: radius, centre, low and high.
static PyObject *scale_to_bounds(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const Py_buffer *table = count == 4 && PyLong_Check(args[1]) ? view_of(args[2]) : NULL;
    Py_buffer actions = {0}, out = {0};
    bool fits = table && has_type(table, "d") && PyBuffer_IsContiguous(table, 'C') && borrow(args[0], &actions, 0) &&
                borrow(args[3], &out, PyBUF_WRITABLE) && actions.ndim == 2 && has_type(&actions, "f") &&
                (has_type(&out, "f") || has_type(&out, "d"));
    if (fits) {
        Py_ssize_t rows = actions.shape[0], width = actions.shape[1], size = table->len / (4 * sizeof(double));
        Py_ssize_t first = PyNumber_AsSsize_t(args[1], NULL);
        fits = first >= 0 && first <= width - size && out.len == rows * size * out.itemsize;
        for (Py_ssize_t row = 0; fits && row < rows; row++)
            for (Py_ssize_t column = 0; column < size; column++) {
                const double *scale = (const double *)table->buf + 4 * column, low = scale[2], high = scale[3];
                // Rounded before the addition, as numpy and torch have it.
                volatile double stretched = ((const float *)actions.buf)[row * width + first + column] * scale[0];
                double moved = stretched + scale[1], value = moved < low ? low : moved > high ? high : moved;
                if (out.itemsize == sizeof(float))
                    ((float *)out.buf)[row * size + column] = value;
                else
                    ((double *)out.buf)[row * size + column] = value;
            }
    }
    PyBuffer_Release(&actions), PyBuffer_Release(&out);
    return Py_NewRef(fits ? Py_True : Py_None);
}

// A target is (the keys that lead to a part of the observation, the rows for it, whether it may come as float64).
static bool write_part(PyObject *target, Py_ssize_t index, PyObject *value) {
    if (!is_tuple_of(target, 3) || !PyTuple_Check(PyTuple_GET_ITEM(target, 0))) return false;
    PyObject *keys = PyTuple_GET_ITEM(target, 0);
    for (Py_ssize_t i = 0; value && i < PyTuple_GET_SIZE(keys); i++)
        value = PyDict_CheckExact(value) ? PyDict_GetItem(value, PyTuple_GET_ITEM(keys, i)) : NULL;
    Py_buffer row, part;
    if (!value || !find_row(PyTuple_GET_ITEM(target, 1), index, &row) || !borrow(value, &part, 0)) return false;
    bool is_float = has_type(&row, "f"), written = same_shape(&row, &part);
    if (written && is_float && has_type(&part, "d") && PyTuple_GET_ITEM(target, 2) == Py_True)
        for (Py_ssize_t i = 0; i < row.len / 4; i++) ((float *)row.buf)[i] = ((const double *)part.buf)[i];
    else if ((written = written && has_type(&part, row.format) && (is_float || has_type(&row, "B"))))
        memmove(row.buf, part.buf, row.len);
    PyBuffer_Release(&part);
    return written && (!is_float || is_finite(&row));
}

// NaN for anything but a number of Python's or a float of numpy's.
static double read_reward(PyObject *reward) {
    if (PyFloat_Check(reward)) return PyFloat_AS_DOUBLE(reward);
    double value = NAN;
    Py_buffer array;
    if (PyLong_Check(reward) && (value = PyLong_AsDouble(reward)) == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        value = NAN;
    } else if (!PyLong_Check(reward) && borrow(reward, &array, 0)) {
        if (array.len == sizeof(float) && has_type(&array, "f")) value = *(const float *)array.buf;
        PyBuffer_Release(&array);
    }
    return value;
}

enum { REWARD, TERMINATED, TRUNCATED, EPISODE_RETURN, EPISODE_LENGTH, RETURN_SO_FAR, LENGTH_SO_FAR, COLUMNS };

// write_step(targets, columns, key, row, result) writes what an env's step() has returned, if all of it is sound, and
// returns whether the episode has ended. `columns` are memoryviews in the order above. An info with `key` is unusual.
static PyObject *write_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    static const Py_ssize_t sizes[COLUMNS] = {4, 1, 1, 8, 8, 8, 8};
    if (count != 5 || !PyTuple_Check(args[0]) || !is_tuple_of(args[1], COLUMNS) || !PyLong_Check(args[3]) ||
        !is_tuple_of(args[4], 5))
        Py_RETURN_NONE;
    Py_ssize_t index = PyNumber_AsSsize_t(args[3], NULL);
    PyObject **result = PySequence_Fast_ITEMS(args[4]), *info = result[4];
    if (!PyDict_CheckExact(info) || PyDict_GetItem(info, args[2])) Py_RETURN_NONE;
    double reward = read_reward(result[1]);
    if (!(fabs(reward) <= FLT_MAX)) Py_RETURN_NONE;
    int terminated = PyObject_IsTrue(result[2]), truncated = terminated < 0 ? -1 : PyObject_IsTrue(result[3]);
    if (truncated < 0) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args[0]); i++)
        if (!write_part(PyTuple_GET_ITEM(args[0], i), index, result[0])) Py_RETURN_NONE;
    void *cells[COLUMNS];
    for (int i = 0; i < COLUMNS; i++) {
        Py_buffer cell;
        if (!find_row(PyTuple_GET_ITEM(args[1], i), index, &cell) || cell.len != sizes[i]) Py_RETURN_NONE;
        cells[i] = cell.buf;
    }
    int64_t length = ++*(int64_t *)cells[LENGTH_SO_FAR];
    *(float *)cells[REWARD] = reward;
    *(bool *)cells[TERMINATED] = terminated;
    *(bool *)cells[TRUNCATED] = truncated;
    *(double *)cells[EPISODE_RETURN] = *(double *)cells[RETURN_SO_FAR] += reward;
    *(int64_t *)cells[EPISODE_LENGTH] = terminated || truncated ? length : 0;
    return PyBool_FromLong(terminated || truncated);
}

#define SHORTCUT(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef shortcuts[] = {SHORTCUT(copy_to_row), SHORTCUT(scale_to_bounds), SHORTCUT(write_step),
                                  SHORTCUT(to_grey),     SHORTCUT(resize),          {NULL}};
