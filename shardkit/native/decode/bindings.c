/* The Python function of the decoder, which _native.pyi documents. */
#include "../bindings.h"

#include "decode.h"

#define LONGEST_SIDE 65535

static int is_side(int start, Py_ssize_t length) { return start >= 0 && length > 0 && length <= LONGEST_SIDE - start; }

PyObject *py_decode(PyObject *module, PyObject *args) {
    Py_buffer jpeg, index, out = {0};
    PyObject *pixels;
    int top, left;
    if (!PyArg_ParseTuple(args, "y*y*iiO", &jpeg, &index, &top, &left, &pixels)) return NULL;
    if (PyObject_GetBuffer(pixels, &out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) {
        RELEASE(&jpeg, &index);
        return NULL;
    }
    Error error = "the output is not RGB bytes, or the region is not inside the JPEG";
    if (out.ndim == 3 && out.itemsize == 1 && out.shape[2] == 3 && is_side(top, out.shape[0]) &&
        is_side(left, out.shape[1])) {
        Span file = {jpeg.buf, (size_t)jpeg.len}, entries = {index.buf, (size_t)index.len};
        Rect region = {top, left, top + (int)out.shape[0], left + (int)out.shape[1]};
        WITHOUT_GIL(error = decode_jpeg(file, entries, region, out.buf));
    }
    RELEASE(&jpeg, &index, &out);
    return to_none(error);
}
