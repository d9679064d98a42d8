// Shortcuts for the loop around Python envs, where each call of numpy would cost as much as the policy's network.
// Each does the usual case, and returns None for any other. Its caller then does the whole job, errors included.
#pragma once

#include <float.h>
#include <math.h>

#include "ndarray.h"
#include "pixels.h"
#include "rows.h"

static bool is_tuple_of(PyObject *object, Py_ssize_t count) {
    return PyTuple_Check(object) && PyTuple_GET_SIZE(object) == count;
}

// Negative unless it is a valid index.
static Py_ssize_t as_index(PyObject *object) {
    int overflow;
    return PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
}

// copy_into_row(pairs, index) does rows[index] = source for each (rows, source) of a tuple. It takes every case.
static PyObject *copy_into_row(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected a tuple and an index");
    for (Py_ssize_t i = 0, index = as_index(args[1]); i < PyTuple_GET_SIZE(args[0]); i++) {
        if (!is_tuple_of(PyTuple_GET_ITEM(args[0], i), 2)) return PyErr_Format(PyExc_TypeError, "expected pairs");
        PyObject **pair = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(args[0], i));
        const Array *rows = as_array(pair[0], WRITABLE),
                    *source = rows ? as_dense(pair[1], rows->dtype->code, 0) : NULL;
        void *row = row_like(rows, index, source);
        if (row)
            memmove(row, source->data, size_of(source) * item_size(source));
        else if (PyObject_SetItem(pair[0], args[1], pair[1]))
            return NULL;
    }
    Py_RETURN_NONE;
}

// either(one, other, out) is the logical or of two arrays of bools.
static PyObject *either(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) Py_RETURN_NONE;
    const Array *one = as_dense(args[0], '?', 0), *other = as_dense(args[1], '?', 0);
    const Array *out = as_dense(args[2], '?', WRITABLE);
    if (!one || !other || !out || size_of(one) != size_of(out) || size_of(other) != size_of(out)) Py_RETURN_NONE;
    for (Py_ssize_t i = 0, size = size_of(out); i < size; i++) out->data[i] = one->data[i] || other->data[i];
    Py_RETURN_TRUE;
}

// is_moderate(floats) vouches that the sum of their squares is finite.
static PyObject *is_moderate(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const Array *floats = count == 1 ? as_dense(args[0], 'f', 0) : NULL;
    int moderate = floats != NULL;
    for (Py_ssize_t i = 0, size = floats ? size_of(floats) : 0; i < size; i++)
        moderate &= fabsf(((const float *)floats->data)[i]) < 1e9f;
    return Py_NewRef(moderate ? Py_True : Py_None);
}

// scale_to_bounds(actions, first, table, out) scales the float32 columns from `first` on, and clips them. `table` has
// four float64 for each of those columns: radius, centre, low and high.
static PyObject *scale_to_bounds(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) Py_RETURN_NONE;
    const Array *actions = as_dense(args[0], 'f', 0), *table = as_dense(args[2], 'd', 0);
    const Array *narrow = as_dense(args[3], 'f', WRITABLE), *out = narrow ? narrow : as_dense(args[3], 'd', WRITABLE);
    if (!actions || !table || !out || actions->rank != 2) Py_RETURN_NONE;
    Py_ssize_t rows = actions->shape[0], width = actions->shape[1], first = as_index(args[1]),
               size = size_of(table) / 4;
    if (first < 0 || first > width - size || size_of(out) != rows * size) Py_RETURN_NONE;
    for (Py_ssize_t row = 0; row < rows; row++)
        for (Py_ssize_t column = 0; column < size; column++) {
            const double *scale = (const double *)table->data + 4 * column, low = scale[2], high = scale[3];
            // Rounded before the addition, as numpy and torch have it.
            volatile double stretched = ((const float *)actions->data)[row * width + first + column] * scale[0];
            double moved = stretched + scale[1], value = moved < low ? low : moved > high ? high : moved;
            if (narrow)
                ((float *)out->data)[row * size + column] = value;
            else
                ((double *)out->data)[row * size + column] = value;
        }
    Py_RETURN_TRUE;
}

// A target is (the keys that lead to a part of the observation, the rows for it, whether it may come as float64).
static bool write_part(PyObject *target, Py_ssize_t index, PyObject *value) {
    if (!is_tuple_of(target, 3) || !PyTuple_Check(PyTuple_GET_ITEM(target, 0))) return false;
    PyObject *keys = PyTuple_GET_ITEM(target, 0);
    for (Py_ssize_t i = 0; value && i < PyTuple_GET_SIZE(keys); i++)
        value = PyDict_CheckExact(value) ? PyDict_GetItem(value, PyTuple_GET_ITEM(keys, i)) : NULL;
    const Array *rows = as_array(PyTuple_GET_ITEM(target, 1), WRITABLE);
    const Array *part = value ? as_array(value, CONTIGUOUS) : NULL;
    float *row = row_like(rows, index, part);
    if (!row) return false;
    const char held = rows->dtype->code, given = part->dtype->code;
    const Py_ssize_t size = size_of(part);
    if (held == given && (held == 'f' || held == 'B'))
        memmove(row, part->data, size * item_size(part));
    else if (held == 'f' && given == 'd' && PyTuple_GET_ITEM(target, 2) == Py_True)
        for (Py_ssize_t i = 0; i < size; i++) row[i] = ((const double *)part->data)[i];
    else
        return false;
    int finite = 1;
    for (Py_ssize_t i = 0; held == 'f' && i < size; i++) finite &= fabsf(row[i]) <= FLT_MAX;
    return finite;
}

// NaN for anything but a number of Python's or a float of numpy's.
static double read_reward(PyObject *reward) {
    if (PyFloat_Check(reward)) return PyFloat_AS_DOUBLE(reward);
    if (PyLong_Check(reward)) {
        int overflow;
        long whole = PyLong_AsLongAndOverflow(reward, &overflow);
        return overflow ? NAN : (double)whole;
    }
    return strcmp(Py_TYPE(reward)->tp_name, "numpy.float32") ? NAN : PyFloat_AsDouble(reward);
}

// Appends the memory of a memoryview to a bytearray, which are given as a pair.
static bool append_action(PyObject *pair) {
    PyObject *log = is_tuple_of(pair, 2) ? PyTuple_GET_ITEM(pair, 0) : Py_None;
    if (!PyByteArray_Check(log) || !PyMemoryView_Check(PyTuple_GET_ITEM(pair, 1))) return PyErr_BadArgument();
    const Py_buffer *action = PyMemoryView_GET_BUFFER(PyTuple_GET_ITEM(pair, 1));
    const Py_ssize_t end = PyByteArray_GET_SIZE(log);
    return !PyByteArray_Resize(log, end + action->len) &&
           !PyBuffer_ToContiguous(PyByteArray_AS_STRING(log) + end, action, action->len, 'C');
}

enum { TARGETS, OUTCOMES, UNUSUAL_KEY, LOGS, LONGEST_LOG, PLAN };
enum { REWARD, TERMINATED, TRUNCATED, EPISODE_RETURN, EPISODE_LENGTH, RETURN_SO_FAR, LENGTH_SO_FAR, COLUMNS };

// write_step(plan, row, result) writes what an env's step() has returned, if all of it is sound, and returns whether
// the episode has ended. The plan and its outcomes are tuples in the orders above. It has a log for each row.
static PyObject *write_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !is_tuple_of(args[0], PLAN) || !is_tuple_of(args[2], 5)) Py_RETURN_NONE;
    PyObject **plan = PySequence_Fast_ITEMS(args[0]), **result = PySequence_Fast_ITEMS(args[2]), *info = result[4];
    const Py_ssize_t index = as_index(args[1]);
    if (!PyTuple_Check(plan[TARGETS]) || !is_tuple_of(plan[OUTCOMES], COLUMNS) || !PyTuple_Check(plan[LOGS]) ||
        index < 0 || index >= PyTuple_GET_SIZE(plan[LOGS]))
        Py_RETURN_NONE;
    if (!PyDict_CheckExact(info) || (PyDict_GET_SIZE(info) && PyDict_GetItem(info, plan[UNUSUAL_KEY]))) Py_RETURN_NONE;
    double reward = read_reward(result[1]);
    if (!(fabs(reward) <= FLT_MAX)) Py_RETURN_NONE;
    int terminated = PyObject_IsTrue(result[2]), truncated = terminated < 0 ? -1 : PyObject_IsTrue(result[3]);
    if (truncated < 0) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(plan[TARGETS]); i++)
        if (!write_part(PyTuple_GET_ITEM(plan[TARGETS], i), index, result[0])) Py_RETURN_NONE;
    void *cells[COLUMNS];
    for (int i = 0; i < COLUMNS; i++) {
        const Array *column = as_dense(PyTuple_GET_ITEM(plan[OUTCOMES], i), "f??dldl"[i], WRITABLE);
        if (!column || column->rank != 1 || index >= column->shape[0]) Py_RETURN_NONE;
        cells[i] = column->data + index * column->strides[0];
    }
    long length = ++*(long *)cells[LENGTH_SO_FAR];
    if (length <= as_index(plan[LONGEST_LOG]) && !append_action(PyTuple_GET_ITEM(plan[LOGS], index))) return NULL;
    *(float *)cells[REWARD] = reward;
    *(bool *)cells[TERMINATED] = terminated;
    *(bool *)cells[TRUNCATED] = truncated;
    *(double *)cells[EPISODE_RETURN] = *(double *)cells[RETURN_SO_FAR] += reward;
    *(long *)cells[EPISODE_LENGTH] = terminated || truncated ? length : 0;
    return PyBool_FromLong(terminated || truncated);
}

#define SHORTCUT(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef shortcuts[] = {
    SHORTCUT(copy_into_row),
    SHORTCUT(either),
    SHORTCUT(is_moderate),
    SHORTCUT(scale_to_bounds),
    SHORTCUT(write_step),
    SHORTCUT(to_grey),
    SHORTCUT(resize),
    SHORTCUT(draw_from_range),
    SHORTCUT(put_rows),
    SHORTCUT(take_rows),
    {NULL},
};
