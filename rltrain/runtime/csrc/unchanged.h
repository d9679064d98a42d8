// The check that runs before every replay: is the Python state still as watch.py saw it?
// It may raise a false alarm, which Python then looks into, but it never misses a change.
#pragma once

#include <Python.h>
#include <stdbool.h>

static bool same_value(PyObject *now, PyObject *then) {
    if (now == then) return true;
    bool plain = PyLong_CheckExact(now) || PyFloat_CheckExact(now) || PyUnicode_CheckExact(now);
    return plain && Py_TYPE(now) == Py_TYPE(then) && PyObject_RichCompareBool(now, then, Py_EQ) == 1;
}

// A dict that has been compared once, and whose version is still the same, need not be compared again.
#if PY_VERSION_HEX < 0x030C0000
static uint64_t version_of(PyObject *dict) { return ((PyDictObject *)dict)->ma_version_tag + 1; }
static bool keeps_versions(PyObject *dict) { return true; }
#else  // dicts no longer count the writes to them, but tell a watcher. Those that share a counter cost a comparison.
static uint64_t write_counts[4093];

static uint64_t *writes_to(PyObject *dict) { return write_counts + (uintptr_t)dict % Py_ARRAY_LENGTH(write_counts); }
static uint64_t version_of(PyObject *dict) { return *writes_to(dict) + 1; }

static int count_write(PyDict_WatchEvent event, PyObject *dict, PyObject *key, PyObject *value) {
    ++*writes_to(dict);
    return 0;
}

static bool keeps_versions(PyObject *dict) {
    if (Py_Version >> 8 == 0x030D00) return false;  // 3.13.0 does not report an assignment to an attribute
    static int watcher = -1;
    if (watcher < 0) watcher = PyDict_AddWatcher(count_write);  // Python has room for only a few
    if (watcher >= 0 && PyDict_Watch(watcher, dict) == 0) return true;
    PyErr_Clear();
    return false;
}
#endif

// `then` is a tuple in which keys and values alternate.
static bool same_entries(PyObject *dict, PyObject *then, uint64_t *verified) {
    Py_ssize_t count = PyTuple_GET_SIZE(then);
    if (2 * PyDict_GET_SIZE(dict) != count) return false;
    PyObject *key, *value, **items = PySequence_Fast_ITEMS(then);
    for (Py_ssize_t i = 0, position = 0; i < count && PyDict_Next(dict, &position, &key, &value); i += 2)
        if (!same_value(key, items[i]) || !same_value(value, items[i + 1])) return false;
    if (keeps_versions(dict)) *verified = version_of(dict);
    return true;
}

static bool same_items(PyObject *container, PyObject *then) {
    Py_ssize_t count = PyTuple_GET_SIZE(then);
    if (count == 0) return PyObject_Size(container) == 0;
    PyObject *now = PySequence_Fast(container, "not a container");
    bool same = now && PySequence_Fast_GET_SIZE(now) == count;
    for (Py_ssize_t i = 0; same && i < count; i++)
        same = same_value(PySequence_Fast_GET_ITEM(now, i), PyTuple_GET_ITEM(then, i));
    Py_XDECREF(now);
    return same;
}

static bool holds(PyObject *getter, PyObject *subject, PyObject *then, uint64_t *verified) {
    if (*verified && *verified == version_of(subject)) return true;  // only a dict is ever verified
    if (getter == Py_None)
        return PyDict_Check(subject) ? same_entries(subject, then, verified) : same_items(subject, then);
    PyObject *now = PyObject_CallOneArg(getter, subject);
    bool same = now && same_value(now, then);
    Py_XDECREF(now);
    return same;
}

// same_words((words, owners)). The words are bytes, in which addresses and their contents alternate (fields.py).
static PyObject *same_words(PyObject *module, PyObject *pair) {
    if (!PyTuple_Check(pair) || PyTuple_GET_SIZE(pair) != 2 || !PyBytes_Check(PyTuple_GET_ITEM(pair, 0)))
        return PyErr_Format(PyExc_TypeError, "expected packed words and their owners");
    PyObject *words = PyTuple_GET_ITEM(pair, 0);
    const uint64_t *word = (const uint64_t *)PyBytes_AS_STRING(words);
    for (Py_ssize_t left = PyBytes_GET_SIZE(words) / 16; left; left--, word += 2)
        if (*(const uint64_t *)word[0] != word[1]) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

// unchanged(facts, memory). The facts are a flat tuple of triples: (None, container, a tuple of its items) or
// (getter, subject, its answer). The memory is a bytearray, of 8 bytes a fact and zero at first, for this function.
static PyObject *unchanged(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0]) || !PyByteArray_Check(args[1]) ||
        PyByteArray_GET_SIZE(args[1]) * 3 != PyTuple_GET_SIZE(args[0]) * 8)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of facts and 8 bytes for each");
    PyObject **fact = PySequence_Fast_ITEMS(args[0]), **end = fact + PyTuple_GET_SIZE(args[0]);
    for (uint64_t *verified = (uint64_t *)PyByteArray_AS_STRING(args[1]); fact < end; fact += 3, verified++) {
        if (holds(fact[0], fact[1], fact[2], verified)) continue;
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;  // such as Ctrl-C
        PyErr_Clear();  // an attribute that is gone has changed
        Py_RETURN_FALSE;
    }
    Py_RETURN_TRUE;
}
