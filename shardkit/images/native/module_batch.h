/* The Python face of batch.h. Part of module.c, which includes it. */
#include "batch.h"

static int holds_values(const Py_buffer *buffer, int height, int width, int channels, size_t item) {
    if (height <= 0 || width <= 0 || channels <= 0 || (uintptr_t)buffer->buf % item) return 0;
    uint64_t pixel = (uint64_t)channels * item, size = (uint64_t)buffer->len;
    return size % pixel == 0 && size / pixel == (uint64_t)height * (uint64_t)width;
}

static PyObject *py_augment(PyObject *module, PyObject *args) {
    Py_buffer pixels, draw, out;
    Recipe r;
    if (!PyArg_ParseTuple(args, "y*y*w*(iip)(iip)if(fff)(fff)", &pixels, &draw, &out, &r.in.height, &r.in.width,
                          &r.in.planar, &r.out.height, &r.out.width, &r.out.planar, &r.jitters, &r.scale, &r.gain[0],
                          &r.gain[1], &r.gain[2], &r.bias[0], &r.bias[1], &r.bias[2]))
        return NULL;
    Error error = "a buffer's size does not match its shape";
    if (holds_values(&pixels, r.in.height, r.in.width, 3, 1) && holds_values(&draw, 1, 1, COLUMNS, sizeof(float)) &&
        holds_values(&out, r.out.height, r.out.width, 3, sizeof(float))) {
        Py_BEGIN_ALLOW_THREADS
        error = augment(pixels.buf, &r, draw.buf, out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&draw);
    PyBuffer_Release(&out);
    if (error) return fail(error);
    Py_RETURN_NONE;
}

static int is_window(Window w) {
    return w.kernel > 0 && w.stride > 0 && w.padding >= 0 && w.padding <= w.kernel / 2 && w.length > 0 &&
           w.length < 1 << 30 && w.kernel < 1 << 30 && w.kernel <= w.length + 2 * w.padding;
}

static PyObject *py_box_mean(PyObject *module, PyObject *args) {
    Py_buffer pixels, out;
    Window y, x;
    int is_float, channels, first, last;
    if (!PyArg_ParseTuple(args, "y*w*pi(iiiip)(iiiip)ii", &pixels, &out, &is_float, &channels, &y.length, &y.kernel,
                          &y.stride, &y.padding, &y.count_padding, &x.length, &x.kernel, &x.stride, &x.padding,
                          &x.count_padding, &first, &last))
        return NULL;
    Error error = "the windows, or a buffer's size, do not match the shape";
    if (is_window(y) && is_window(x) &&
        holds_values(&pixels, y.length, x.length, channels, is_float ? sizeof(float) : 1) &&
        holds_values(&out, window_count(y), window_count(x), channels, sizeof(float))) {
        Py_BEGIN_ALLOW_THREADS
        error = box_mean(pixels.buf, is_float, channels, y, x, first, last, out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&out);
    if (error) return fail(error);
    Py_RETURN_NONE;
}

#define BATCH_METHODS                                                                                           \
    {"augment", py_augment, METH_VARARGS,                                                                       \
     "augment(pixels, draw, out, (height, width, planar), the same of out, jitters, scale, gains, biases)"},    \
    {"box_mean", py_box_mean, METH_VARARGS,                                                                     \
     "box_mean(pixels, out, is_float, channels, (length, kernel, stride, padding, count_padding) for rows,\n"   \
     "         the same for columns, first block, last block)"}
