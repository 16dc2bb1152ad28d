/* The Python functions of the steps, which _native.pyi documents. Each checks its arrays, then calls the C. */
#include "../bindings.h"

#include <stdlib.h>
#include <string.h>

#include "program.h"

/* Takes C-contiguous buffers, of which the last is written. Returns 0 with an exception set, and none held. */
static int acquire(PyObject **objects, int count, Py_buffer *buffers) {
    for (int i = 0; i < count; i++) {
        int flags = PyBUF_C_CONTIGUOUS | (i == count - 1 ? PyBUF_WRITABLE : 0) | PyBUF_FORMAT;
        if (!PyObject_GetBuffer(objects[i], buffers + i, flags)) continue;
        while (i--) PyBuffer_Release(buffers + i);
        return 0;
    }
    return 1;
}

static int holds_levels(const Py_buffer *buffer, int axes) {
    return buffer->ndim == axes && buffer->format && !strcmp(buffer->format, "B");
}

/* An image and its result. Each has 3 channels, or `other_channels`. */
static Error describe(const Py_buffer buffers[2], int other_channels, Image images[2]) {
    for (int i = 0; i < 2; i++) {
        const Py_ssize_t *shape = buffers[i].shape;
        if (!holds_levels(buffers + i, 3)) return "an image must be uint8, with 3 axes";
        if (shape[2] != 3 && shape[2] != other_channels) return "an image has the wrong number of channels";
        if (!has_valid_size(shape[0], shape[1])) return "the image is empty or too large";
        images[i] = (Image){buffers[i].buf, (int)shape[0], (int)shape[1], (int)shape[2]};
    }
    return overlap(buffers, buffers + 1) ? "the result overlaps the image" : NULL;
}

/* Returns NULL with an exception set, or else the caller frees the operations. */
static Op *parse_ops(PyObject *sequence, size_t *count) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) return NULL;
    *count = (size_t)PyTuple_Size(items);
    Op *ops = calloc(MAX(*count, 1), sizeof(Op));
    if (!ops) PyErr_NoMemory();
    for (size_t i = 0; ops && i < *count; i++)
        if (!parse_op(PyTuple_GetItem(items, (Py_ssize_t)i), ops + i)) {
            free(ops);
            ops = NULL;
        }
    Py_DECREF(items);
    return ops;
}

PyObject *py_run(PyObject *module, PyObject *args) {
    PyObject *arrays[2], *sequence, *result = NULL;
    Py_buffer buffers[2];
    Image images[2];
    size_t count;
    if (!PyArg_ParseTuple(args, "OOO", arrays, &sequence, arrays + 1)) return NULL;
    Op *ops = parse_ops(sequence, &count);
    if (ops && acquire(arrays, 2, buffers)) {
        Error error = describe(buffers, 1, images);
        if (!error) WITHOUT_GIL(error = run_program(images[0], ops, count, images[1]));
        RELEASE(buffers, buffers + 1);
        result = to_none(error);
    }
    free(ops);
    return result;
}

static Error describe_batch(const Py_buffer *pixels, const Py_buffer *table, const Py_buffer *out, Batch *batch) {
    const Py_ssize_t *shape = pixels->shape;
    if (!holds_levels(pixels, 4) || (shape[3] != 1 && shape[3] != 3))
        return "a batch must be uint8, with 4 axes and 1 or 3 channels";
    Py_ssize_t item = table->itemsize;
    if (table->ndim != 2 || table->shape[0] != shape[3] || table->shape[1] != 256 ||
        (item != 2 && item != 4 && item != 8))
        return "a table must have 256 items of 2, 4 or 8 bytes for each channel";
    int matches = out->ndim == 4 && out->itemsize == item;
    for (int axis = 0; matches && axis < 4; axis++)
        matches = out->shape[axis] == shape[batch->planar && axis ? (axis + 1) % 3 + 1 : axis];
    if (!matches) return "the result's shape or items do not match the batch and the table";
    if (overlap(out, pixels) || overlap(out, table)) return "the result overlaps the batch or the table";
    batch->count = pixels->len ? (size_t)shape[0] : 0;
    batch->pixels = (size_t)shape[1] * (size_t)shape[2];
    batch->item = (size_t)item;
    batch->channels = (int)shape[3];
    return NULL;
}

PyObject *py_lookup(PyObject *module, PyObject *args) {
    PyObject *arrays[3];
    Py_buffer buffers[3];
    Batch batch;
    if (!PyArg_ParseTuple(args, "OOOp", THREE(arrays), &batch.planar) || !acquire(arrays, 3, buffers)) return NULL;
    Error error = describe_batch(THREE(buffers), &batch);
    if (!error) WITHOUT_GIL(look_up(buffers[0].buf, batch, buffers[1].buf, buffers[2].buf));
    RELEASE(THREE(buffers));
    return to_none(error);
}

PyObject *py_repack(PyObject *module, PyObject *args) {
    PyObject *arrays[2];
    Py_buffer buffers[2];
    Image images[2];
    if (!PyArg_ParseTuple(args, "OO", arrays, arrays + 1) || !acquire(arrays, 2, buffers)) return NULL;
    Error error = describe(buffers, 4, images);
    if (!error) WITHOUT_GIL(error = repack(images[0], images[1]));
    RELEASE(buffers, buffers + 1);
    return to_none(error);
}
