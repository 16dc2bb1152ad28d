/* What the files that define Python functions share. Include it first, as Python.h must be. */
#ifndef SHARDKIT_BINDINGS_H
#define SHARDKIT_BINDINGS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "native.h"

#define WITHOUT_GIL(statement) do { Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS } while (0)
#define RELEASE(...) release((Py_buffer *[]){__VA_ARGS__, NULL})
#define THREE(array) (array), (array) + 1, (array) + 2

static inline void release(Py_buffer **buffers) {
    for (; *buffers; buffers++) PyBuffer_Release(*buffers);
}

static inline PyObject *fail(Error error) {
    PyErr_SetString(error == NO_MEMORY ? PyExc_MemoryError : PyExc_ValueError, error);
    return NULL;
}

static inline PyObject *to_none(Error error) { return error ? fail(error) : Py_NewRef(Py_None); }

static inline int overlap(const Py_buffer *a, const Py_buffer *b) {
    uintptr_t first = (uintptr_t)a->buf, second = (uintptr_t)b->buf;
    return a->len && b->len && first < second + (size_t)b->len && second < first + (size_t)a->len;
}

/* In steps/parse.c. Returns 0 with an exception set. */
struct Op;
int parse_op(PyObject *item, struct Op *op);

typedef PyObject *Binding(PyObject *module, PyObject *args);

/* In decode/bindings.c. */
Binding py_decode;

/* In steps/bindings.c. */
Binding py_run, py_lookup, py_repack;

/* In pixels/gather_bindings.c. */
Binding py_gather, py_render_runs;

/* In records/scan.c. */
Binding py_scan_raw;

/* In pack/photo.c and pack/batch.c. */
Binding py_pack_jpeg, py_pack_pixels, py_join_photos;

#endif
