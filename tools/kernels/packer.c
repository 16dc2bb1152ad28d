/* The packing alone as an extension, since the whole of shardkit's is slow to build with sanitizers. */
#include "bindings.h"

const char NO_MEMORY[] = "out of memory";

static PyMethodDef methods[] = {
    {"pack_jpeg", py_pack_jpeg, METH_VARARGS, NULL},
    {"pack_pixels", py_pack_pixels, METH_VARARGS, NULL},
    {"join_photos", py_join_photos, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "packer", NULL, 0, methods};

PyMODINIT_FUNC PyInit_packer(void) { return PyModuleDef_Init(&definition); }
