/* ggufsmith.quant._pack. codec.py explains faults to the user; this only keeps every access in bounds. */
#include <Python.h>

#include "pack.h"
#include "simd.h"

#include "blocks.h"

static const Kernels *usable[2];
static int usable_count;

/* The buffers of one call, released together. */
typedef struct {
    Py_buffer views[3];
    int count;
} Held;

static PyObject *release(Held *held, PyObject *result) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    return result;
}

static int require(int condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static Py_buffer *hold(Held *held, PyObject *array, int flags, int ndim, Py_ssize_t itemsize) {
    Py_buffer *view = &held->views[held->count];
    if (PyObject_GetBuffer(array, view, flags) < 0) return NULL;
    held->count++;
    return require(view->ndim == ndim && view->itemsize == itemsize, "wrong rank or item size") ? view : NULL;
}

static const Kernels *kernels_named(const char *name) {
    for (int i = 0; i < usable_count; i++) {
        if (strcmp(usable[i]->name, name) == 0) return usable[i];
    }
    require(0, "no such code path on this machine");
    return NULL;
}

static int hold_matrix(Held *held, PyObject *array, int type, int flags, Matrix *matrix) {
    if (!require(type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16, "not a float type")) return 0;
    const Py_buffer *view = hold(held, array, flags, 2, type == TYPE_F32 ? 4 : 2);
    if (!view) return 0;
    const ptrdiff_t col_stride = view->shape[1] > 1 ? view->strides[1] : view->itemsize;
    *matrix = (Matrix){view->buf, type, view->shape[0], view->shape[1], view->strides[0], col_stride};
    return 1;
}

static int hold_blocks(Held *held, PyObject *array, int type, int flags, const Matrix *matrix,
                       Blocks *blocks) {
    int weights, bytes;
    if (!require(usable[0]->block_size(type, &weights, &bytes), "no kernels for this type")) return 0;
    const Py_buffer *view = hold(held, array, flags, 2, 1);
    if (!view) return 0;
    *blocks = (Blocks){view->buf, type, view->strides[0]};
    return require(matrix->cols % weights == 0 && view->shape[0] == matrix->rows &&
                       view->shape[1] % bytes == 0 && view->shape[1] / bytes == matrix->cols / weights,
                   "the blocks and the floats differ in shape") &&
           require(view->len == 0 || view->strides[1] == 1, "a row of blocks must be contiguous");
}

static PyObject *pack(PyObject *module, PyObject *args) {
    (void)module;
    const char *path;
    PyObject *floats, *packed, *weights;
    int float_type, type, keep_grid, faults;
    if (!PyArg_ParseTuple(args, "sOiOiOp", &path, &floats, &float_type, &packed, &type, &weights, &keep_grid))
        return NULL;
    const Kernels *kernels = kernels_named(path);
    Held held = {.count = 0};
    Matrix from;
    Blocks to;
    if (!kernels || !hold_matrix(&held, floats, float_type, PyBUF_STRIDES, &from) ||
        !hold_blocks(&held, packed, type, PyBUF_STRIDED, &from, &to)) {
        return release(&held, NULL);
    }
    const float *importance = NULL;
    if (weights != Py_None) {
        const Py_buffer *view = hold(&held, weights, PyBUF_C_CONTIGUOUS, 1, sizeof(float));
        if (!view || !require(view->shape[0] == from.cols, "need an importance for each column"))
            return release(&held, NULL);
        importance = view->buf;
    }
    Py_BEGIN_ALLOW_THREADS
    faults = kernels->pack(&from, &to, importance, keep_grid);
    Py_END_ALLOW_THREADS
    return release(&held, PyLong_FromLong(faults));
}

static PyObject *unpack(PyObject *module, PyObject *args) {
    (void)module;
    const char *path;
    PyObject *packed, *floats;
    int type;
    if (!PyArg_ParseTuple(args, "sOiO", &path, &packed, &type, &floats)) return NULL;
    const Kernels *kernels = kernels_named(path);
    Held held = {.count = 0};
    Matrix to;
    Blocks from;
    if (!kernels || !hold_matrix(&held, floats, TYPE_F32, PyBUF_STRIDED, &to) ||
        !hold_blocks(&held, packed, type, PyBUF_STRIDES, &to, &from) ||
        !require(to.rows == 0 || to.col_stride == sizeof(float), "a row of the output must be contiguous")) {
        return release(&held, NULL);
    }
    Py_BEGIN_ALLOW_THREADS
    kernels->unpack(&from, (char *)to.data, to.rows, to.cols, to.row_stride);
    Py_END_ALLOW_THREADS
    return release(&held, Py_NewRef(Py_None));
}

static PyObject *compare(PyObject *module, PyObject *args) {
    (void)module;
    const char *path;
    PyObject *floats, *packed, *sums;
    int float_type, type, shared;
    if (!PyArg_ParseTuple(args, "sOiOiOi", &path, &floats, &float_type, &packed, &type, &sums, &shared))
        return NULL;
    const Kernels *kernels = kernels_named(path);
    Held held = {.count = 0};
    Matrix source;
    Blocks blocks;
    if (!kernels || !hold_matrix(&held, floats, float_type, PyBUF_STRIDES, &source) ||
        !hold_blocks(&held, packed, type, PyBUF_STRIDES, &source, &blocks)) {
        return release(&held, NULL);
    }
    const Py_buffer *view = hold(&held, sums, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE, 3, sizeof(float));
    if (!view || !require(source.cols % 32 == 0 && view->shape[0] == sums_for(shared) &&
                              view->shape[1] == source.rows && view->shape[2] == source.cols / 32,
                          "need room for the sums for each 32 weights")) {
        return release(&held, NULL);
    }
    Py_BEGIN_ALLOW_THREADS
    kernels->compare(&source, &blocks, shared, view->buf);
    Py_END_ALLOW_THREADS
    return release(&held, Py_NewRef(Py_None));
}

static PyObject *lay_out(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *scales, *codes, *blocks;
    int type, weights, bytes, done;
    if (!PyArg_ParseTuple(args, "OOOi", &scales, &codes, &blocks, &type)) return NULL;
    if (!require(usable[0]->block_size(type, &weights, &bytes), "no kernels for this type")) return NULL;
    Held held = {.count = 0};
    const Py_buffer *heads, *from, *to;
    if (!(heads = hold(&held, scales, PyBUF_C_CONTIGUOUS, 1, sizeof(SuperScales))) ||
        !(from = hold(&held, codes, PyBUF_C_CONTIGUOUS, 2, 1)) ||
        !(to = hold(&held, blocks, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE, 2, 1)) ||
        !require(from->len == heads->shape[0] * weights && to->len == heads->shape[0] * bytes,
                 "the scales, codes and blocks disagree in size")) {
        return release(&held, NULL);
    }
    Py_BEGIN_ALLOW_THREADS
    done = usable[0]->lay_out(type, heads->buf, from->buf, heads->shape[0], to->buf);
    Py_END_ALLOW_THREADS
    return release(&held, require(done, "this type is not laid out from codes") ? Py_NewRef(Py_None) : NULL);
}

static PyObject *paths(PyObject *module, PyObject *nothing) {
    (void)module, (void)nothing;
    return usable_count == 1 ? Py_BuildValue("(s)", usable[0]->name)
                             : Py_BuildValue("(ss)", usable[0]->name, usable[1]->name);
}

static PyMethodDef methods[] = {
    {"pack", pack, METH_VARARGS, NULL},
    {"unpack", unpack, METH_VARARGS, NULL},
    {"compare", compare, METH_VARARGS, NULL},
    {"lay_out", lay_out, METH_VARARGS, NULL},
    {"paths", paths, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_pack", .m_methods = methods};

PyMODINIT_FUNC PyInit__pack(void) {
    usable_count = usable_kernels(usable);
    return PyModule_Create(&definition);
}
