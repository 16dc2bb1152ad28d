/* The Python functions that pack one photo with its programs, which _native.pyi documents. */
#include "../bindings.h"

#include <stdlib.h>

#include "pack.h"

static const char TOO_MANY[] = "too many operations";

static Error op_of(PyObject *program, Py_ssize_t number, Op *op) {
    if (parse_op(PyTuple_GetItem(program, number), op) && (number || op->code == VIEW)) return NULL;
    PyErr_Clear();
    return BAD_OP;
}

/* The rectangle around all that the programs read, and the number of their operations. */
static Error survey(PyObject *programs, Image image, Rect *region, size_t *ops) {
    *region = (Rect){image.height, image.width, 0, 0};
    for (Py_ssize_t i = 0; i < PyTuple_Size(programs); i++) {
        PyObject *program = PyTuple_GetItem(programs, i);
        if (!PyTuple_Check(program) || !PyTuple_Size(program)) return BAD_OP;
        if ((*ops += (size_t)PyTuple_Size(program)) > MOST_OPS) return TOO_MANY;
        Op op;
        Rect r;
        Error error = op_of(program, 0, &op);
        if (error || (error = view_reach(&op.as.view, image.height, image.width, &r))) return error;
        *region = (Rect){MIN(region->top, r.top), MIN(region->left, r.left), MAX(region->bottom, r.bottom),
                         MAX(region->right, r.right)};
    }
    return *ops ? NULL : BAD_OP;
}

static Error add_program(Draft *d, PyObject *program, const Photo *photo, Result *result) {
    d->now = (Picture){0, photo->width, 1, photo->height, photo->width};
    d->channels = photo->raw_channels ? photo->raw_channels : 3;
    for (Py_ssize_t i = 0; i < PyTuple_Size(program); i++) {
        Op op = {0};
        Error error = op_of(program, i, &op);
        if (error) return error;
        if (!i) op.as.view.rows.start -= photo->top, op.as.view.columns.start -= photo->left;
        if ((error = add_op(d, &op))) return error;
    }
    return end_view(d, result);
}

/* Makes all of the head but the Photo at its start. */
static Error draft_photo(Draft *d, PyObject *programs, Image image, Photo *photo) {
    Rect r;
    size_t ops = 0;
    Error error = survey(programs, image, &r, &ops);
    if (error) return error;
    *photo = (Photo){.top = r.top, .left = r.left, .height = r.bottom - r.top, .width = r.right - r.left,
                     .views = (int)PyTuple_Size(programs), .raw_channels = image.channels};
    d->words = aligned((uint64_t)photo->height * (uint64_t)photo->width, 32);
    if (d->words > SCRATCH_WORDS) return TOO_LARGE;
    if (!(d->passes = malloc(ops * MOST_PASSES_AN_OP * sizeof(Pass))) || grow(d, sizeof(Photo)) < 0 ||
        (photo->results = grow(d, (size_t)photo->views * sizeof(Result))) < 0)
        return NO_MEMORY;
    for (int i = 0; i < photo->views; i++) {
        Result result;
        if ((error = add_program(d, PyTuple_GetItem(programs, i), photo, &result))) return error;
        ((Result *)(d->head.data + photo->results))[i] = result;
    }
    size_t size = (size_t)d->pass_count * sizeof(Pass);
    if ((photo->passes = grow(d, size)) < 0) return TOO_LARGE;
    memcpy(d->head.data + photo->passes, d->passes, size);
    photo->pass_count = d->pass_count, photo->source = (int)d->head.size, photo->scratch = (int)d->words;
    return NULL;
}

/* Bytes that hold the head, and have room for the source at *source. */
static Error allocate(const Draft *d, const Photo *photo, size_t size, PyObject **packed, uint8_t **source) {
    if (!(*packed = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(d->head.size + size)))) return NO_MEMORY;
    memcpy(d->head.data, photo, sizeof *photo);
    *source = (uint8_t *)memcpy(PyBytes_AsString(*packed), d->head.data, d->head.size) + d->head.size;
    return NULL;
}

static Error pack_jpeg(Draft *d, Span file, Span seek, PyObject *programs, PyObject **packed) {
    Jpeg jpeg;
    Index index;
    Photo p;
    Cut cut;
    uint8_t *source;
    if (parse_jpeg(file, &jpeg)) return "an unusual or damaged JPEG header";
    if (open_index(seek, file.size, &jpeg, &index)) return "a damaged seek index";
    Error error = draft_photo(d, programs, (Image){NULL, jpeg.height, jpeg.width, 0}, &p);
    if (error) return error;
    /* The planes lie where the views will work, since the pixels are made before any view starts. */
    uint64_t words = aligned((uint64_t)p.height * (uint64_t)p.width, 32);
    Rect region = {p.top, p.left, p.top + p.height, p.left + p.width};
    if ((error = plan_cut(&jpeg, &index, region, &words, &cut))) return error;
    p.scratch = MAX(p.scratch, (int)aligned(words, 32));
    return (error = allocate(d, &p, cut.size, packed, &source)) ? error : write_cut(&jpeg, &index, &cut, source);
}

static Error pack_pixels(Draft *d, const Py_buffer *pixels, PyObject *programs, PyObject **packed) {
    const Py_ssize_t *shape = pixels->shape;
    if (pixels->ndim != 3 || !pixels->format || strcmp(pixels->format, "B") || (shape[2] != 1 && shape[2] != 3))
        return "pixels that are not 8-bit RGB or grey";
    if (!has_valid_size(shape[0], shape[1])) return TOO_LARGE;
    Image image = {pixels->buf, (int)shape[0], (int)shape[1], (int)shape[2]};
    Photo p;
    uint8_t *source;
    Error error = draft_photo(d, programs, image, &p);
    if (error) return error;
    size_t channels = (size_t)image.channels, size = (size_t)p.width * channels;
    if ((error = allocate(d, &p, (size_t)p.height * size, packed, &source))) return error;
    for (size_t y = 0; y < (size_t)p.height; y++)
        memcpy(source + y * size, image.data + ((p.top + y) * (size_t)image.width + p.left) * channels, size);
    return NULL;
}

static PyObject *conclude(Draft *d, Error error, PyObject *packed) {
    free(d->head.data);
    free(d->passes);
    if (error) Py_XDECREF(packed);
    return error ? fail(error) : packed;
}

PyObject *py_pack_jpeg(PyObject *module, PyObject *args) {
    Py_buffer file, seek;
    PyObject *programs, *packed = NULL;
    if (!PyArg_ParseTuple(args, "y*y*O!", &file, &seek, &PyTuple_Type, &programs)) return NULL;
    Draft d = {0};
    Error error =
        pack_jpeg(&d, (Span){file.buf, (size_t)file.len}, (Span){seek.buf, (size_t)seek.len}, programs, &packed);
    RELEASE(&file, &seek);
    return conclude(&d, error, packed);
}

PyObject *py_pack_pixels(PyObject *module, PyObject *args) {
    Py_buffer pixels;
    PyObject *array, *programs, *packed = NULL;
    if (!PyArg_ParseTuple(args, "OO!", &array, &PyTuple_Type, &programs) ||
        PyObject_GetBuffer(array, &pixels, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT))
        return NULL;
    Draft d = {0};
    Error error = pack_pixels(&d, &pixels, programs, &packed);
    RELEASE(&pixels);
    return conclude(&d, error, packed);
}
