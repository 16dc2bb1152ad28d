/* The extension's Python functions, which _native.pyi documents. Each checks its buffers, then calls the C. */
#include "bindings.h"

#include <stdlib.h>

#include "jpeg/seek.h"
#include "pixels/pixels.h"

const char NO_MEMORY[] = "out of memory";
static const char WRONG_SIZE[] = "a buffer's size does not match its shape";

static Span span(const Py_buffer *buffer) { return (Span){buffer->buf, (size_t)buffer->len}; }

static PyObject *to_bytes(Error error, Bytes bytes) {
    PyObject *result = error ? fail(error) : PyBytes_FromStringAndSize((char *)bytes.data, (Py_ssize_t)bytes.size);
    free(bytes.data);
    return result;
}

/* Whether a buffer is aligned for, and has exactly, that many values of `item` bytes each. */
static int holds(const Py_buffer *buffer, int height, int width, int channels, size_t item) {
    if (height <= 0 || width <= 0 || channels <= 0 || (uintptr_t)buffer->buf % item) return 0;
    uint64_t pixel = (uint64_t)channels * item, size = (uint64_t)buffer->len;
    return size % pixel == 0 && size / pixel == (uint64_t)height * (uint64_t)width;
}

static PyObject *py_build_index(PyObject *module, PyObject *args) {
    Py_buffer jpeg;
    int tile = 0;
    if (!PyArg_ParseTuple(args, "y*|i", &jpeg, &tile)) return NULL;
    Bytes out = {0};
    Error error;
    WITHOUT_GIL(error = build_index(span(&jpeg), tile, &out));
    RELEASE(&jpeg);
    return to_bytes(error, out);
}

static PyObject *py_jpeg_size(PyObject *module, PyObject *data) {
    Py_buffer jpeg;
    int height, width;
    if (PyObject_GetBuffer(data, &jpeg, PyBUF_SIMPLE)) return NULL;
    Error error = jpeg_size(span(&jpeg), &height, &width); /* Too quick to be worth releasing the GIL. */
    RELEASE(&jpeg);
    return error ? fail(error) : Py_BuildValue("ii", height, width);
}

static PyObject *py_splice(PyObject *module, PyObject *args) {
    Py_buffer jpeg, index;
    Rect r;
    if (!PyArg_ParseTuple(args, "y*y*iiii", &jpeg, &index, &r.top, &r.left, &r.bottom, &r.right)) return NULL;
    Bytes out = {0};
    Error error;
    WITHOUT_GIL(error = splice_jpeg(span(&jpeg), span(&index), &r, &out));
    RELEASE(&jpeg, &index);
    PyObject *bytes = to_bytes(error, out);
    return bytes ? Py_BuildValue("Niiii", bytes, r.top, r.left, r.bottom, r.right) : NULL;
}

static PyObject *py_channel_sums(PyObject *module, PyObject *args) {
    Py_buffer pixels;
    int channels;
    if (!PyArg_ParseTuple(args, "y*i", &pixels, &channels)) return NULL;
    Sums sums[4];
    int valid = channels >= 1 && channels <= 4 && pixels.len % channels == 0;
    if (valid)
        WITHOUT_GIL(channel_sums(span(&pixels), channels, sums));
    RELEASE(&pixels);
    if (!valid) return fail("the buffer does not hold whole pixels of 1 to 4 channels");
    PyObject *result = PyList_New(channels);
    for (int c = 0; result && c < channels; c++) {
        PyObject *item = Py_BuildValue("KKii", (unsigned long long)sums[c].sum, (unsigned long long)sums[c].squares,
                                       sums[c].least, sums[c].greatest);
        if (!item || PyList_SetItem(result, c, item)) Py_CLEAR(result);
    }
    return result;
}

static PyObject *py_has_avx2(PyObject *module, PyObject *unused) { return PyBool_FromLong(cpu_has_avx2()); }

static PyObject *py_augment(PyObject *module, PyObject *args) {
    Py_buffer pixels, draw, out;
    FusedOps r;
    if (!PyArg_ParseTuple(args, "y*y*w*(iip)(iip)if(fff)(fff)", &pixels, &draw, &out, &r.in.height, &r.in.width,
                          &r.in.planar, &r.out.height, &r.out.width, &r.out.planar, &r.jitters, &r.scale, &r.gain[0],
                          &r.gain[1], &r.gain[2], &r.bias[0], &r.bias[1], &r.bias[2]))
        return NULL;
    Error error = WRONG_SIZE;
    if (holds(&pixels, r.in.height, r.in.width, 3, 1) && holds(&draw, 1, 1, COLUMNS, sizeof(float)) &&
        holds(&out, r.out.height, r.out.width, 3, sizeof(float)))
        WITHOUT_GIL(error = augment(pixels.buf, &r, draw.buf, out.buf));
    RELEASE(&pixels, &draw, &out);
    return to_none(error);
}

static int is_box_axis(BoxAxis w) {
    return w.kernel > 0 && w.stride > 0 && w.padding >= 0 && w.padding <= w.kernel / 2 && w.length > 0 &&
           w.length < 1 << 30 && w.kernel < 1 << 30 && w.kernel <= w.length + 2 * w.padding;
}

static PyObject *py_box_mean(PyObject *module, PyObject *args) {
    Py_buffer pixels, out;
    BoxAxis y, x;
    int is_float, channels, first, last;
    if (!PyArg_ParseTuple(args, "y*w*pi(iiiip)(iiiip)ii", &pixels, &out, &is_float, &channels, &y.length, &y.kernel,
                          &y.stride, &y.padding, &y.count_padding, &x.length, &x.kernel, &x.stride, &x.padding,
                          &x.count_padding, &first, &last))
        return NULL;
    Error error = "the windows, or a buffer's size, do not match the shape";
    if (is_box_axis(y) && is_box_axis(x) &&
        holds(&pixels, y.length, x.length, channels, is_float ? sizeof(float) : 1) &&
        holds(&out, window_count(y), window_count(x), channels, sizeof(float)))
        WITHOUT_GIL(error = box_mean(pixels.buf, is_float, channels, y, x, first, last, out.buf));
    RELEASE(&pixels, &out);
    return to_none(error);
}

static PyMethodDef methods[] = {
    {"build_index", py_build_index, METH_VARARGS, NULL},
    {"jpeg_size", py_jpeg_size, METH_O, NULL},
    {"splice", py_splice, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"channel_sums", py_channel_sums, METH_VARARGS, NULL},
    {"augment", py_augment, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"render_runs", py_render_runs, METH_VARARGS, NULL},
    {"scan_raw", py_scan_raw, METH_VARARGS, NULL},
    {"box_mean", py_box_mean, METH_VARARGS, NULL},
    {"run", py_run, METH_VARARGS, NULL},
    {"lookup", py_lookup, METH_VARARGS, NULL},
    {"repack", py_repack, METH_VARARGS, NULL},
    {"pack_jpeg", py_pack_jpeg, METH_VARARGS, NULL},
    {"pack_pixels", py_pack_pixels, METH_VARARGS, NULL},
    {"join_photos", py_join_photos, METH_VARARGS, NULL},
    {"has_avx2", py_has_avx2, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
