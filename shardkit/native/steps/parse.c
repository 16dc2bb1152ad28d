/* Reads an operation from its tuple, which _native.pyi documents. */
#include "../bindings.h"

#include <string.h>

#include "program.h"

#define PARSE(format, ...) PyArg_ParseTuple(item, "i" format, &op->code, __VA_ARGS__)

/* A table that is too long is left out, and then refused for its length. */
static int parse_table(PyObject *item, Op *op) {
    Py_buffer table;
    if (!PARSE("y*", &table)) return 0;
    op->option = (size_t)table.len <= sizeof op->as.table ? (int)table.len : 0;
    if (op->option) memcpy(op->as.table, table.buf, (size_t)op->option);
    RELEASE(&table);
    return 1;
}

/* Returns 0 with an exception set. */
static int parse_fields(PyObject *item, long code, Op *op) {
    Axis *y = &op->as.view.rows, *x = &op->as.view.columns;
    Warp *w = &op->as.warp;
    int *height = &op->result.height, *width = &op->result.width;
    double *sigma = op->as.blur.sigma;
    switch (code) {
    case VIEW:
        return PARSE("(ddiii)(ddiiipp)pi", &y->start, &y->extent, &y->resized, &y->first, &y->count, &x->start,
                     &x->extent, &x->resized, &x->first, &x->count, &x->mirror_before, &x->mirror_after,
                     &op->as.view.bicubic, &op->as.view.rounding);
    case PAD: return PARSE("iiii(bbb)", &op->as.pad.top, &op->as.pad.left, height, width, THREE(op->as.pad.fill));
    case WARP:
        return PARSE("ii(dddddd)i(ddd)", height, width, THREE(w->matrix), THREE(w->matrix + 3), &w->resample,
                     THREE(w->fill));
    case TORCH_WARP:
        return PARSE("ii(dddddd)p(ddd)pp", height, width, THREE(w->matrix), THREE(w->matrix + 3), &w->resample,
                     THREE(w->fill), &w->has_fill, &w->fused_grid);
    case TABLE: return parse_table(item, op);
    case PERMUTE: return PARSE("(iii)", THREE(op->as.order));
    case BLUR: return PARSE("dd", sigma, sigma + 1);
    case TORCH_BLUR: return PARSE("(ii)(dd)", op->as.blur.size, op->as.blur.size + 1, sigma, sigma + 1);
    case TRANSPOSE: case HUE: case GREY: case TORCH_GREY: return PARSE("i", &op->option);
    case AUTOCONTRAST: case EQUALIZE: case TORCH_AUTOCONTRAST: return PyArg_ParseTuple(item, "i", &op->code);
    default: return PARSE("d", &op->as.factor);
    }
}

int parse_op(PyObject *item, Op *op) {
    /* An int, since any other object could give another code when it is read again. */
    PyObject *first = PyTuple_Check(item) && PyTuple_Size(item) ? PyTuple_GetItem(item, 0) : NULL;
    long code = first && PyLong_Check(first) ? PyLong_AsLong(first) : -1;
    if (code >= 0 && code < CODES) return parse_fields(item, code, op);
    if (!PyErr_Occurred()) fail("an operation must be a tuple that starts with a known code");
    return 0;
}
