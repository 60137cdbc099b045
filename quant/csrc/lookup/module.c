/* Decodes one-byte codes in one pass, without the GIL: (table[code] - zero) * scale. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>

enum { CODES, TABLE, ZEROS, SCALES, OUT, BUFFERS };

static void decode_run(const uint8_t *codes, const float *table, float zero, float scale, float *out,
                       size_t count) {
    size_t i = 0;
    /* Without `restrict`, which makes GCC unpack the codes in vectors at a third of the speed. */
    for (; i + 4 <= count; i += 4) {
        const float four[4] = {table[codes[i]], table[codes[i + 1]], table[codes[i + 2]], table[codes[i + 3]]};
        for (size_t j = 0; j < 4; j++) out[i + j] = (four[j] - zero) * scale;
    }
    for (; i < count; i++) out[i] = (table[codes[i]] - zero) * scale;
}

static void decode_rows(const Py_buffer *b, size_t columns, size_t run) {
    const uint8_t *codes = b[CODES].buf;
    const float *zeros = b[ZEROS].len ? b[ZEROS].buf : NULL, *scales = b[SCALES].buf;
    float *out = b[OUT].buf;
    size_t group = 0;
    for (size_t row = 0; row < (size_t)b[CODES].len; row += columns)
        for (size_t at = row; at < row + columns; at += run, group++) {
            const size_t left = row + columns - at;
            decode_run(codes + at, b[TABLE].buf, zeros ? zeros[group] : 0.0f, scales[group], out + at,
                       left < run ? left : run);
        }
}

static int sizes_agree(const Py_buffer *b, Py_ssize_t columns, Py_ssize_t run) {
    if (columns < 1 || run < 1 || b[CODES].len % columns) return 0;
    const size_t groups = (size_t)(b[CODES].len / columns) * (size_t)((columns - 1) / run + 1);
    for (int i = TABLE; i < BUFFERS; i++)
        if (b[i].len && (uintptr_t)b[i].buf % sizeof(float)) return 0;
    return (size_t)b[TABLE].len == 256 * sizeof(float) && (size_t)b[SCALES].len == groups * sizeof(float) &&
           (!b[ZEROS].len || b[ZEROS].len == b[SCALES].len) &&
           (size_t)b[OUT].len == (size_t)b[CODES].len * sizeof(float);
}

static PyObject *decode(PyObject *module, PyObject *args) {
    Py_buffer b[BUFFERS];
    Py_ssize_t columns, run;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*nn", &b[CODES], &b[TABLE], &b[ZEROS], &b[SCALES], &b[OUT], &columns,
                          &run))
        return NULL;
    const int valid = sizes_agree(b, columns, run);
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        decode_rows(b, (size_t)columns, (size_t)run);
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&b[i]);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the codes, their scales and the output disagree in size");
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"decode", decode, METH_VARARGS, "Each run of a row has a scale and, unless there are none, a zero."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_lookup", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__lookup(void) { return PyModule_Create(&definition); }
