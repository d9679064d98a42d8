// The shortcuts for images of uint8. They give the same bytes as Pillow.
#pragma once

#include <math.h>

#include "ndarray.h"

// to_grey(image, out) weighs the first three bytes of each pixel as Pillow does.
static PyObject *to_grey(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) Py_RETURN_NONE;
    const Array *image = as_dense(args[0], 'B', 0), *out = as_dense(args[1], 'B', WRITABLE);
    const Py_ssize_t pixels = image && out ? size_of(out) : 0, channels = pixels ? size_of(image) / pixels : 0;
    if (channels < 3) Py_RETURN_NONE;
    const uint8_t *pixel = (uint8_t *)image->data;
    uint8_t *grey = (uint8_t *)out->data;
    for (Py_ssize_t i = 0; i < pixels; i++, pixel += channels)
        grey[i] = (19595 * pixel[0] + 38470 * pixel[1] + 7471 * pixel[2] + 0x8000) >> 16;
    Py_RETURN_TRUE;
}

// Makes `count` rows of `rows`. Each is the mean of those whose centres it covers, rounded as by Pillow's box filter.
static void average_rows(const uint8_t *in, int rows, int width, uint8_t *out, int count, uint32_t *restrict sums) {
    const double scale = (double)rows / count, reach = fmax(scale, 1), shrink = 1 / reach;
    for (int row = 0; row < count; row++, out += width) {
        volatile double centre = (row + 0.5) * scale;  // rounded, even where a multiply-add could be fused
        int terms = 0, first = fmax(centre - reach / 2 + 0.5, 0), end = fmin(centre + reach / 2 + 0.5, rows);
        memset(sums, 0, width * sizeof *sums);
        for (int source = first; source < end; source++) {
            double offset = (source - centre + 0.5) * shrink;
            if (offset <= -0.5 || offset > 0.5) continue;
            for (int i = 0; i < width; i++) sums[i] += in[(size_t)source * width + i];
            terms++;
        }
        uint32_t weight = terms ? 0.5 + 1.0 / terms * (1 << 22) : 0;
        for (int i = 0; i < width; i++) out[i] = (sums[i] * weight + (1 << 21)) >> 22;
    }
}

// Four rounds of interleaving turn a tile of 16 by 16. Both sides are at least that long, and the last tiles overlap.
static void transpose(const uint8_t *in, int rows, int columns, uint8_t *out) {
    for (int top = 0; top < rows; top += 16)
        for (int left = 0; left < columns; left += 16) {
            size_t y = Py_MIN(top, rows - 16), x = Py_MIN(left, columns - 16);
            uint8_t tile[256], mixed[256];
            for (int i = 0; i < 16; i++) memcpy(tile + 16 * i, in + (y + i) * columns + x, 16);
            for (int round = 0; round < 4; round++) {
                for (int i = 0; i < 128; i++) mixed[2 * i] = tile[i], mixed[2 * i + 1] = tile[128 + i];
                memcpy(tile, mixed, sizeof tile);
            }
            for (int i = 0; i < 16; i++) memcpy(out + (x + i) * rows + y, tile + 16 * i, 16);
        }
}

// resize(image, out) is Pillow's box filter for one channel: along the rows, and then along the columns.
static PyObject *resize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) Py_RETURN_NONE;
    const Array *image = as_dense(args[0], 'B', 0), *out = as_dense(args[1], 'B', WRITABLE);
    if (!image || !out || image->rank != 2 || out->rank != 2) Py_RETURN_NONE;
    const Py_ssize_t rows = image->shape[0], columns = image->shape[1], height = out->shape[0], width = out->shape[1];
    const Py_ssize_t longest = Py_MAX(Py_MAX(rows, columns), Py_MAX(height, width));
    if (Py_MIN(rows, Py_MIN(columns, width)) < 16) Py_RETURN_NONE;
    // Pillow may take the columns first, if the image is very tall or its height shrinks far more than its width.
    if (longest > 1600 || rows - height > Py_MAX(0, 2 * (columns - width))) Py_RETURN_NONE;
    uint32_t *sums = PyMem_Malloc(longest * (sizeof *sums + 2 * longest));
    if (!sums) return PyErr_NoMemory();
    uint8_t *turned = (uint8_t *)(sums + longest), *narrowed = turned + longest * longest;
    transpose((uint8_t *)image->data, rows, columns, turned);
    average_rows(turned, columns, rows, narrowed, width, sums);
    transpose(narrowed, width, rows, turned);
    average_rows(turned, rows, width, (uint8_t *)out->data, height, sums);
    PyMem_Free(sums);
    Py_RETURN_TRUE;
}
