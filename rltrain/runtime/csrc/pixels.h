// The shortcuts for images of uint8. They give the same bytes as Pillow.
#pragma once

#include "buffers.h"

// to_grey(image, out) weighs the first three bytes of each pixel as Pillow does.
static PyObject *to_grey(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Py_buffer image = {0}, out = {0};
    bool fits = count == 2 && borrow(args[0], &image, 0) && borrow(args[1], &out, PyBUF_WRITABLE) &&
                has_type(&image, "B") && has_type(&out, "B") && out.len && image.len >= 3 * out.len;
    if (fits) {
        const uint8_t *pixel = image.buf;
        uint8_t *grey = out.buf;
        for (Py_ssize_t i = 0, pixels = out.len, channels = image.len / pixels; i < pixels; i++, pixel += channels)
            grey[i] = (19595 * pixel[0] + 38470 * pixel[1] + 7471 * pixel[2] + 0x8000) >> 16;
    }
    PyBuffer_Release(&image), PyBuffer_Release(&out);
    return Py_NewRef(fits ? Py_True : Py_None);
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
    Py_buffer image = {0}, out = {0};
    bool fits = count == 2 && borrow(args[0], &image, 0) && borrow(args[1], &out, PyBUF_WRITABLE) &&
                has_type(&image, "B") && has_type(&out, "B") && image.ndim == 2 && out.ndim == 2;
    Py_ssize_t longest = 0;
    for (int i = 0; fits && i < 4; i++) {
        Py_ssize_t side = (i < 2 ? image : out).shape[i % 2];
        fits = 16 <= side && side <= 1600;
        longest = Py_MAX(longest, side);
    }
    // Where the height shrinks far more than the width, some versions of Pillow take the columns first.
    fits = fits && image.shape[0] - out.shape[0] <= Py_MAX(0, 2 * (image.shape[1] - out.shape[1]));
    uint32_t *sums = fits ? PyMem_Malloc(longest * (sizeof *sums + 2 * longest)) : NULL;
    if (sums) {
        int rows = image.shape[0], columns = image.shape[1], height = out.shape[0], width = out.shape[1];
        uint8_t *turned = (uint8_t *)(sums + longest), *narrowed = turned + longest * longest;
        transpose(image.buf, rows, columns, turned);
        average_rows(turned, columns, rows, narrowed, width, sums);
        transpose(narrowed, width, rows, turned);
        average_rows(turned, rows, width, out.buf, height, sums);
    }
    PyObject *result = sums ? Py_True : Py_None;
    PyMem_Free(sums), PyBuffer_Release(&image), PyBuffer_Release(&out);
    return Py_NewRef(result);
}
