/* The Python functions of gather.h, which _native.pyi documents. Each checks its buffers, then calls the C. */
#include "../bindings.h"

#include <stdlib.h>
#include <string.h>

#include "gather.h"

static const char MISFIT[] = "the lookups, or a buffer's size, do not match the shape";

/* Whether `size` is exactly a * b * c, which might overflow. */
static int is_product(Py_ssize_t size, Py_ssize_t a, Py_ssize_t b, Py_ssize_t c) {
    return size % a == 0 && size / a % b == 0 && size / a / b == c;
}

/* Checks a copy of a buffer's `sets` lookups, since the result may overlap the buffer. The caller frees `from`. */
static Error read_lookups(const Py_buffer *buffer, Py_ssize_t sets, Lookup *lookup) {
    Py_ssize_t total = buffer->len / (Py_ssize_t)sizeof(int32_t), count = sets > 0 ? total / sets : 0;
    if (lookup->length < 1 || count < 1 || count >= INT_MAX || !is_product(buffer->len, sets, count, sizeof(int32_t)))
        return MISFIT;
    int32_t *from = malloc((size_t)buffer->len);
    if (!from) return NO_MEMORY;
    lookup->from = memcpy(from, buffer->buf, (size_t)buffer->len), lookup->count = (int)count;
    int outside = 0, length = lookup->length;
    for (Py_ssize_t i = 0; i < total; i++) outside |= (from[i] < BORDER) | (from[i] >= length);
    return outside ? "a lookup points outside the image" : NULL;
}

static Error gather_each(Span source, const uint8_t *starts, Py_ssize_t count, Lookup rows, Lookup columns, Span fill,
                         uint8_t *out) {
    for (Py_ssize_t i = 0; i < count; i++) {
        uint64_t start;
        memcpy(&start, starts + sizeof start * (size_t)i, sizeof start);
        if (start > source.size || (source.size - start) / fill.size / (size_t)columns.length < (size_t)rows.length)
            return "an image lies outside the buffer";
        gather(source.data + start, rows, columns, fill, out);
        rows.from += rows.count, columns.from += columns.count;
        out += (size_t)rows.count * (size_t)columns.count * fill.size;
    }
    return NULL;
}

PyObject *py_gather(PyObject *module, PyObject *args) {
    Py_buffer source, starts, ys, xs, fill, out;
    Lookup rows = {0}, columns = {0};
    if (!PyArg_ParseTuple(args, "y*y*(ii)y*y*y*w*", &source, &starts, &rows.length, &columns.length, &ys, &xs, &fill,
                          &out))
        return NULL;
    Py_ssize_t count = starts.len / 8;
    Error error = starts.len % 8 || !fill.len ? MISFIT : read_lookups(&ys, count, &rows);
    if (!error) error = read_lookups(&xs, count, &columns);
    if (!error && !is_product(out.len, count * rows.count, columns.count, fill.len)) error = MISFIT;
    if (!error && (overlap(&out, &source) || overlap(&out, &fill))) error = "the result overlaps the image";
    Span pixels = {source.buf, (size_t)source.len}, border = {fill.buf, (size_t)fill.len};
    if (!error) WITHOUT_GIL(error = gather_each(pixels, starts.buf, count, rows, columns, border, out.buf));
    free((void *)rows.from), free((void *)columns.from);
    RELEASE(&source, &starts, &ys, &xs, &fill, &out);
    return to_none(error);
}

PyObject *py_render_runs(PyObject *module, PyObject *args) {
    Py_buffer runs, ys, xs, out;
    Lookup rows = {0}, columns = {0};
    unsigned char fill;
    if (!PyArg_ParseTuple(args, "y*(ii)y*y*bw*", &runs, &rows.length, &columns.length, &ys, &xs, &fill, &out))
        return NULL;
    Error error = runs.len % 8 || (uintptr_t)runs.buf % 8 ? MISFIT : read_lookups(&ys, 1, &rows);
    if (!error) error = read_lookups(&xs, 1, &columns);
    if (!error && !is_product(out.len, rows.count, columns.count, 1)) error = MISFIT;
    if (!error) WITHOUT_GIL(error = render_runs(runs.buf, (size_t)runs.len / 8, rows, columns, fill, out.buf));
    free((void *)rows.from), free((void *)columns.from);
    RELEASE(&runs, &ys, &xs, &out);
    return to_none(error);
}
