/* The Python functions of the steps, which _native.pyi documents. Each checks its arrays, then calls the C. */
#include "../bindings.h"

#include <stdlib.h>
#include <string.h>

#include "steps.h"

/* What a step lets differ between its image and its result, and what else it asks or allows: an image
 * that is RGB, an image in planes, and pixels that are padded to four bytes. */
enum { SAME_SHAPE = 0, ANY_SIZE = 1, ANY_CHANNELS = 2, RGB_ONLY = 4, PLANAR = 8, PADDED = 16 };

typedef struct { Py_buffer buffers[2]; Image in, out; } Call;

static Error describe(const Py_buffer *buffer, int rules, Image *image) {
    int planar = !!(rules & PLANAR);
    if (buffer->ndim != 3 || !buffer->format || strcmp(buffer->format, "B"))
        return "an image must be uint8, with 3 axes";
    Py_ssize_t height = buffer->shape[planar], width = buffer->shape[planar + 1];
    Py_ssize_t channels = buffer->shape[planar ? 0 : 2];
    if (channels != 1 && channels != 3 && !(channels == 4 && rules & PADDED))
        return "an image must have 1 or 3 channels";
    if (height < 1 || width < 1 || height > LONGEST_SIDE || width > LONGEST_SIDE || height > MOST_PIXELS / width)
        return "the image is empty or too large";
    *image = (Image){buffer->buf, (int)height, (int)width, (int)channels};
    return NULL;
}

static Error check(Call *call, int rules) {
    Error error = describe(&call->buffers[0], rules, &call->in);
    if (error || (error = describe(&call->buffers[1], rules & ~PLANAR, &call->out))) return error;
    Image in = call->in, out = call->out;
    if (rules & RGB_ONLY && in.channels != 3) return "the image must have 3 channels";
    if ((!(rules & ANY_SIZE) && (in.height != out.height || in.width != out.width)) ||
        (!(rules & ANY_CHANNELS) && in.channels != out.channels))
        return "the result's shape does not match the image's";
    uintptr_t from = (uintptr_t)in.data, to = (uintptr_t)out.data;
    if (from < to + (size_t)call->buffers[1].len && to < from + (size_t)call->buffers[0].len)
        return "the result overlaps the image";
    return NULL;
}

static PyObject *finish(Call *call, Error error) {
    RELEASE(&call->buffers[0], &call->buffers[1]);
    return to_none(error);
}

/* Returns 0 with an exception set, or else the caller must finish the call. */
static int begin(Call *call, PyObject *pixels, PyObject *out, int rules) {
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;
    if (PyObject_GetBuffer(pixels, &call->buffers[0], flags)) return 0;
    if (PyObject_GetBuffer(out, &call->buffers[1], flags | PyBUF_WRITABLE)) {
        RELEASE(&call->buffers[0]);
        return 0;
    }
    Error error = check(call, rules);
    if (error) finish(call, error);
    return !error;
}

/* The body of a binding: parses (pixels, out, ...) by `format`, and runs `statement`, which may set `error`. */
#define STEP(rules, statement, format, ...) \
    PyObject *pixels, *out; \
    Call call; \
    Error error = NULL; \
    if (!PyArg_ParseTuple(args, format, __VA_ARGS__) || !begin(&call, pixels, out, rules)) return NULL; \
    WITHOUT_GIL(statement); \
    return finish(&call, error)

/* Returns NULL with an exception set, or else the caller frees the steps. */
static Jitter *parse_jitters(PyObject *sequence, size_t *count) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) return NULL;
    *count = (size_t)PyTuple_Size(items);
    Jitter *steps = calloc(*count + 1, sizeof(Jitter));
    if (!steps) PyErr_NoMemory();
    for (size_t i = 0; steps && i < *count; i++)
        if (!PyArg_Parse(PyTuple_GetItem(items, (Py_ssize_t)i), "(id)", &steps[i].kind, &steps[i].factor)) {
            free(steps);
            steps = NULL;
        }
    Py_DECREF(items);
    return steps;
}

PyObject *py_jitter(PyObject *module, PyObject *args) {
    PyObject *pixels, *out, *sequence, *result = NULL;
    size_t count;
    Call call;
    if (!PyArg_ParseTuple(args, "OOO", &pixels, &out, &sequence)) return NULL;
    Jitter *steps = parse_jitters(sequence, &count);
    if (steps && begin(&call, pixels, out, SAME_SHAPE)) {
        Error error;
        WITHOUT_GIL(error = jitter(call.in, steps, count, call.out.data));
        result = finish(&call, error);
    }
    free(steps);
    return result;
}

PyObject *py_grayscale(PyObject *module, PyObject *args) {
    STEP(RGB_ONLY | ANY_CHANNELS, grayscale(call.in, call.out), "OO", &pixels, &out);
}

PyObject *py_permute(PyObject *module, PyObject *args) {
    int order[3];
    STEP(RGB_ONLY, error = permute(call.in, order, call.out.data), "OO(iii)", &pixels, &out, order, order + 1,
         order + 2);
}

PyObject *py_interleave(PyObject *module, PyObject *args) {
    STEP(RGB_ONLY | PLANAR, interleave(call.in.data, pixel_count(call.in), call.out.data), "OO", &pixels, &out);
}

PyObject *py_autocontrast(PyObject *module, PyObject *args) {
    STEP(SAME_SHAPE, autocontrast(call.in, call.out.data), "OO", &pixels, &out);
}

PyObject *py_equalize(PyObject *module, PyObject *args) {
    STEP(SAME_SHAPE, equalize(call.in, call.out.data), "OO", &pixels, &out);
}

PyObject *py_sharpness(PyObject *module, PyObject *args) {
    double factor;
    STEP(SAME_SHAPE, error = sharpness(call.in, factor, call.out.data), "OOd", &pixels, &out, &factor);
}

PyObject *py_gaussian_blur(PyObject *module, PyObject *args) {
    int size[2];
    double sigma[2];
    STEP(SAME_SHAPE, error = gaussian_blur(call.in, size, sigma, call.out.data), "OO(ii)(dd)", &pixels, &out, size,
         size + 1, sigma, sigma + 1);
}

PyObject *py_warp(PyObject *module, PyObject *args) {
    Warp how;
    double *m = how.matrix, *fill = how.fill;
    STEP(ANY_SIZE, error = warp(call.in, &how, call.out), "OO(dddddd)p(ddd)pp", &pixels, &out, m, m + 1, m + 2, m + 3,
         m + 4, m + 5, &how.bilinear, fill, fill + 1, fill + 2, &how.has_fill, &how.fused_grid);
}

PyObject *py_pillow_warp(PyObject *module, PyObject *args) {
    double m[6];
    int bicubic;
    uint8_t fill[3];
    STEP(ANY_SIZE, error = pillow_warp(call.in, m, bicubic, fill, call.out), "OO(dddddd)p(bbb)", &pixels, &out, m,
         m + 1, m + 2, m + 3, m + 4, m + 5, &bicubic, fill, fill + 1, fill + 2);
}

PyObject *py_pillow_blur(PyObject *module, PyObject *args) {
    double sigma[2];
    STEP(SAME_SHAPE, error = pillow_blur(call.in, sigma, call.out.data), "OO(dd)", &pixels, &out, sigma, sigma + 1);
}

PyObject *py_repack(PyObject *module, PyObject *args) {
    STEP(ANY_CHANNELS | PADDED, error = repack(call.in, call.out), "OO", &pixels, &out);
}
