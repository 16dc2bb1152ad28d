/* The Python face of the extension: stateless functions that release the GIL and raise ValueError. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "native.h"

const char NO_MEMORY[] = "out of memory";

static Span span(const Py_buffer *buffer) { return (Span){buffer->buf, (size_t)buffer->len}; }

static PyObject *fail(Error error) {
    PyErr_SetString(error == NO_MEMORY ? PyExc_MemoryError : PyExc_ValueError, error);
    return NULL;
}

static PyObject *to_bytes(Error error, Bytes bytes) {
    PyObject *result = error ? fail(error) : PyBytes_FromStringAndSize((char *)bytes.data, (Py_ssize_t)bytes.size);
    free(bytes.data);
    return result;
}

static int holds(const Py_buffer *buffer, int height, int width, int channels) {
    return height > 0 && width > 0 && channels > 0 && channels <= 4 &&
           (uint64_t)height * (uint64_t)width * (uint64_t)channels == (uint64_t)buffer->len;
}

static PyObject *py_build_index(PyObject *module, PyObject *args) {
    Py_buffer jpeg;
    int tile = 0;
    if (!PyArg_ParseTuple(args, "y*|i", &jpeg, &tile)) return NULL;
    Bytes out = {0};
    Error error;
    Py_BEGIN_ALLOW_THREADS
    error = build_index(span(&jpeg), tile, &out);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&jpeg);
    return to_bytes(error, out);
}

static PyObject *py_splice(PyObject *module, PyObject *args) {
    Py_buffer jpeg, index;
    Rect r;
    if (!PyArg_ParseTuple(args, "y*y*iiii", &jpeg, &index, &r.top, &r.left, &r.bottom, &r.right)) return NULL;
    Bytes out = {0};
    Error error;
    Py_BEGIN_ALLOW_THREADS
    error = splice_jpeg(span(&jpeg), span(&index), &r, &out);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&jpeg);
    PyBuffer_Release(&index);
    PyObject *bytes = to_bytes(error, out);
    return bytes ? Py_BuildValue("Niiii", bytes, r.top, r.left, r.bottom, r.right) : NULL;
}

static PyObject *py_resize(PyObject *module, PyObject *args) {
    Py_buffer pixels, out;
    Image source;
    Axis y = {0}, x;
    int bicubic;
    if (!PyArg_ParseTuple(args, "y*(iii)(ddiii)(ddiiipp)pw*", &pixels, &source.height, &source.width,
                          &source.channels, &y.start, &y.extent, &y.resized, &y.first, &y.count, &x.start, &x.extent,
                          &x.resized, &x.first, &x.count, &x.mirror_before, &x.mirror_after, &bicubic, &out))
        return NULL;
    source.data = pixels.buf;
    Error error = "a buffer's size does not match its shape";
    if (holds(&pixels, source.height, source.width, source.channels) &&
        holds(&out, y.count, x.count, source.channels)) {
        Py_BEGIN_ALLOW_THREADS
        error = resize_image(source, y, x, bicubic, out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&out);
    if (error) return fail(error);
    Py_RETURN_NONE;
}

static PyObject *py_channel_sums(PyObject *module, PyObject *args) {
    Py_buffer pixels;
    int channels;
    if (!PyArg_ParseTuple(args, "y*i", &pixels, &channels)) return NULL;
    Sums sums[4];
    int valid = channels >= 1 && channels <= 4 && pixels.len % channels == 0;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        channel_sums(span(&pixels), channels, sums);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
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

#include "module_batch.h"

static PyMethodDef methods[] = {
    BATCH_METHODS,
    {"build_index", py_build_index, METH_VARARGS,
     "build_index(jpeg, tile=0) -> index. `tile` is the MCUs between entries; 0 picks the least that fits the budget."},
    {"splice", py_splice, METH_VARARGS,
     "splice(jpeg, index, top, left, bottom, right) -> (jpeg, top, left, bottom, right), which covers the region."},
    {"resize", py_resize, METH_VARARGS,
     "resize(pixels, (height, width, channels), (start, extent, resized, first, count),\n"
     "       (start, extent, resized, first, count, mirror_before, mirror_after), bicubic, out)"},
    {"channel_sums", py_channel_sums, METH_VARARGS,
     "channel_sums(pixels, channels) -> [(sum, sum of squares, min, max), ...]"},
    {"has_avx2", py_has_avx2, METH_NOARGS, "Whether `resize` is vectorised here."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
