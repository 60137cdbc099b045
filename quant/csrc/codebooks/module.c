/* ggufsmith.quant._codebooks. Every array is contiguous, and its size is checked before the GIL is let go. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "codebooks.h"

static const Kernels *fastest = &portable_codebooks;

static const Kernels *kernels_named(const char *path) {
    return strcmp(path, fastest->name) ? &portable_codebooks : fastest;
}

/* The first buffer of every call. Its content is trusted, as quant/codebooks.py alone makes it. */
static const Codebook *codebook_in(const Py_buffer *buffer) {
    const Codebook *book = buffer->buf;
    if ((size_t)buffer->len < sizeof *book || (uintptr_t)book % sizeof(float)) return NULL;
    const Py_ssize_t entries = book->listed * book->cells;
    return (const char *)(shortlists(book) + entries) - (const char *)book == buffer->len ? book : NULL;
}

static int holds(const Py_buffer *buffer, Py_ssize_t count, Py_ssize_t item_size) {
    return buffer->len == count * item_size && (uintptr_t)buffer->buf % (size_t)item_size == 0;
}

static PyObject *finish(Py_buffer *buffers, int count, int valid, int faults) {
    while (count--) PyBuffer_Release(&buffers[count]);
    return valid ? PyLong_FromLong(faults) : PyErr_Format(PyExc_ValueError, "the buffers disagree in size");
}

static PyObject *encode(PyObject *module, PyObject *args) {
    enum { BOOK, FLOATS, IMPORTANCE, BLOCKS, BUFFERS };
    Py_buffer b[BUFFERS];
    const char *path;
    (void)module;
    if (!PyArg_ParseTuple(args, "sy*y*y*w*", &path, b, b + 1, b + 2, b + 3)) return NULL;
    const Codebook *book = codebook_in(b);
    const Py_ssize_t block_size = BLOCK * sizeof(float);
    const Py_ssize_t count = b[FLOATS].len / block_size, in_row = b[IMPORTANCE].len / block_size;
    const int valid = book && in_row && count % in_row == 0 && b[FLOATS].len == count * block_size &&
                      holds(&b[IMPORTANCE], in_row * BLOCK, 4) &&
                      holds(&b[BLOCKS], count * book->block_bytes, 1);
    int faults = 0;
    Py_BEGIN_ALLOW_THREADS
    if (valid)
        faults = kernels_named(path)->encode(book, b[FLOATS].buf, count / in_row, in_row, b[IMPORTANCE].buf,
                                             b[BLOCKS].buf);
    Py_END_ALLOW_THREADS
    return finish(b, BUFFERS, valid, faults);
}

static PyObject *decode(PyObject *module, PyObject *args) {
    enum { BOOK, BLOCKS, FLOATS, BUFFERS };
    Py_buffer b[BUFFERS];
    const char *path;
    (void)module;
    if (!PyArg_ParseTuple(args, "sy*y*w*", &path, b, b + 1, b + 2)) return NULL;
    const Codebook *book = codebook_in(b);
    const Py_ssize_t count = book ? b[BLOCKS].len / book->block_bytes : 0;
    const int valid =
        book && holds(&b[BLOCKS], count * book->block_bytes, 1) && holds(&b[FLOATS], count * BLOCK * 4, 1);
    Py_BEGIN_ALLOW_THREADS
    if (valid) kernels_named(path)->decode(book, b[BLOCKS].buf, count, b[FLOATS].buf);
    Py_END_ALLOW_THREADS
    return finish(b, BUFFERS, valid, 0);
}

static PyObject *round_group(PyObject *module, PyObject *args) {
    enum { BOOK, TARGETS, ROOT, FEEDBACK, UNITS, VALUES, CODES, SCALES, LOSS, BUFFERS };
    Py_buffer b[BUFFERS];
    const char *path;
    (void)module;
    if (!PyArg_ParseTuple(args, "sy*y*y*y*y*w*w*w*w*", &path, b, b + 1, b + 2, b + 3, b + 4, b + 5, b + 6,
                          b + 7, b + 8))
        return NULL;
    const Codebook *book = codebook_in(b);
    const Py_ssize_t rows = b[LOSS].len / 4, size = book ? book->group : 0;
    const Py_ssize_t counts[BUFFERS] = {
        [TARGETS] = size * rows, [ROOT] = size * size,   [FEEDBACK] = size * size,
        [UNITS] = rows,          [VALUES] = size * rows, [CODES] = 2 * size / OCTET * rows,
        [SCALES] = rows,         [LOSS] = rows,
    };
    int valid = book && rows % 8 == 0;
    for (int i = TARGETS; i < BUFFERS; i++) valid = valid && holds(&b[i], counts[i], 4);
    const Group group = {rows,          b[TARGETS].buf, b[ROOT].buf,   b[FEEDBACK].buf, b[UNITS].buf,
                         b[VALUES].buf, b[CODES].buf,   b[SCALES].buf, b[LOSS].buf};
    Py_BEGIN_ALLOW_THREADS
    if (valid) kernels_named(path)->round_group(book, &group);
    Py_END_ALLOW_THREADS
    return finish(b, BUFFERS, valid, 0);
}

static PyObject *lay_out(PyObject *module, PyObject *args) {
    enum { BOOK, UNITS, SCALES, CODEWORDS, SIGNS, BLOCKS, BUFFERS };
    Py_buffer b[BUFFERS];
    (void)module;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*", b, b + 1, b + 2, b + 3, b + 4, b + 5)) return NULL;
    const Codebook *book = codebook_in(b);
    const Py_ssize_t count = b[UNITS].len / 2, octets = count * (BLOCK / OCTET);
    const int valid = book && holds(&b[UNITS], count, 2) &&
                      holds(&b[SCALES], count * BLOCK / book->group, 4) && holds(&b[CODEWORDS], octets, 4) &&
                      holds(&b[SIGNS], octets, 4) && holds(&b[BLOCKS], count * book->block_bytes, 1);
    Py_BEGIN_ALLOW_THREADS
    if (valid)
        fastest->lay_out(book, b[UNITS].buf, b[SCALES].buf, b[CODEWORDS].buf, b[SIGNS].buf, count,
                         b[BLOCKS].buf);
    Py_END_ALLOW_THREADS
    return finish(b, BUFFERS, valid, 0);
}

static PyMethodDef methods[] = {
    {"encode", encode, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"round_group", round_group, METH_VARARGS, NULL},
    {"lay_out", lay_out, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_codebooks", .m_methods = methods};

PyMODINIT_FUNC PyInit__codebooks(void) {
#if defined(CPU_X86)
    if (cpu_has_avx2()) fastest = &avx2_codebooks;
#elif defined(CPU_ARM)
    fastest = &neon_codebooks;
#endif
    return PyModule_Create(&definition);
}
