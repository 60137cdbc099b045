/* Feeds matrices of any shape and strides to kernels that know only whole, contiguous groups. */

typedef int (*Encoder)(const Run *run);

typedef struct {
    int weights, bytes;
    Encoder encode;
    void (*decode)(const uint8_t *from, ptrdiff_t count, char *to);
    /* Lays out one block whose codes were chosen elsewhere. Null if error feedback has no such type. */
    void (*put)(uint8_t *block, const SuperScales *s, const uint8_t *codes);
} Codec;

/* A part of a matrix copied to f32, small enough to stay in the first-level cache. */
#define TILE (16 * GROUP)

typedef struct {
    ptrdiff_t row, col;
    int rows, cols;
} Window;

INLINE ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t packed_size(const Codec *codec, ptrdiff_t weights) {
    return weights / codec->weights * codec->bytes;
}
INLINE int has_contiguous_rows(const Matrix *m) { return m->col_stride == float_size(m->type); }

INLINE void gather(int type, const Matrix *m, Window window, float *tile) {
    const char *from = m->data + window.row * m->row_stride + window.col * m->col_stride;
    const ptrdiff_t row_stride = m->row_stride, col_stride = m->col_stride;
    int done_rows = 0, done_cols = 0;
    if (col_stride == float_size(type)) {
        for (int row = 0; row < window.rows; row++) {
            decode_floats(type, (const uint8_t *)from + row * row_stride, window.cols,
                          (char *)(tile + row * window.cols));
        }
        return;
    }
    if (row_stride == float_size(type)) {
        done_rows = window.rows / LANES * LANES;
        done_cols = window.cols / LANES * LANES;
        for (int col = 0; col < done_cols; col += LANES) {
            for (int row = 0; row < done_rows; row += LANES) {
                vi square[LANES];
                for (int i = 0; i < LANES; i++)
                    square[i] = vf_bits(load_floats(type, from + (col + i) * col_stride, row));
                vi_transpose(square);
                for (int i = 0; i < LANES; i++)
                    vf_store(tile + (row + i) * window.cols + col, vf_of_bits(square[i]));
            }
        }
    }
    for (int row = done_cols == window.cols ? done_rows : 0; row < window.rows; row++) {
        for (int col = row < done_rows ? done_cols : 0; col < window.cols; col++) {
            tile[row * window.cols + col] = load_float(type, from + row * row_stride + col * col_stride);
        }
    }
}

KERNEL void gather_tile(const Matrix *m, Window window, float *tile) {
    FOR_FLOAT_TYPE(m->type, gather, m, window, tile);
}

/* Steps a window, which starts with no rows, down the matrix and then across. Returns 0 at the end. */
INLINE int next_window(const Matrix *m, int width, Window *window) {
    window->row += window->rows;
    if (window->row == m->rows) {
        window->row = 0;
        window->col += width;
    }
    if (window->col >= m->cols) return 0;
    window->cols = (int)smaller(width, m->cols - window->col);
    window->rows = (int)smaller(TILE / window->cols / LANES * LANES, m->rows - window->row);
    return 1;
}

/* A narrow window is tall, and so uses whole cache lines of a transposed source. */
INLINE int window_width(const Codec *codec, const Matrix *m) {
    return codec->weights == GROUP || has_contiguous_rows(m) ? GROUP : 64;
}

/* A call to memcpy would cost more than packing the one block that a narrow window has in a row. */
INLINE void copy_short(uint8_t *to, const uint8_t *from, ptrdiff_t size) {
    if (size < 16 || size > 48) {
        memcpy(to, from, (size_t)size);
        return;
    }
    memcpy(to, from, 16);
    if (size > 32) memcpy(to + 16, from + 16, 16);
    memcpy(to + size - 16, from + size - 16, 16);
}

INLINE void pad_to_groups(float *tile, int count) {
    memset(tile + count, 0, sizeof(float) * (size_t)((GROUP - count % GROUP) % GROUP));
}

/* Rows that follow each other without a gap, as floats and as blocks, become one. */
INLINE void join_rows(const Codec *codec, Matrix *m, const Blocks *blocks) {
    if (has_contiguous_rows(m) && m->row_stride == m->cols * m->col_stride &&
        blocks->row_stride == packed_size(codec, m->cols)) {
        m->cols *= m->rows;
        m->rows = 1;
    }
}

KERNEL int pack_by_tiles(const Codec *codec, const Matrix *from, const Blocks *to, const float *importance,
                         ptrdiff_t first_col) {
    float tile[TILE], repeated[TILE];
    uint8_t packed[4 * TILE];
    int faults = 0;
    for (Window window = {0, first_col, 0, 0}; next_window(from, window_width(codec, from), &window);) {
        const int count = window.rows * window.cols, groups = (count + GROUP - 1) / GROUP;
        gather_tile(from, window, tile);
        pad_to_groups(tile, count);
        if (importance && window.row == 0) {
            for (int i = 0; i < groups * GROUP; i += 32) {
                memcpy(repeated + i, importance + window.col + i % window.cols, 32 * sizeof(float));
            }
        }
        faults |=
            codec->encode(&(Run){(const char *)tile, TYPE_F32, groups, importance ? repeated : NULL, packed});
        const ptrdiff_t size = packed_size(codec, window.cols), stride = to->row_stride;
        uint8_t *corner = to->data + window.row * stride + packed_size(codec, window.col);
        for (int row = 0; row < window.rows; row++)
            copy_short(corner + row * stride, packed + row * size, size);
    }
    return faults;
}

KERNEL int pack_with(const Codec *codec, Matrix from, const Blocks *to, const float *importance) {
    if (from.rows == 0) return 0;
    if (!has_contiguous_rows(&from)) return pack_by_tiles(codec, &from, to, importance, 0);
    if (!importance) join_rows(codec, &from, to);
    const ptrdiff_t groups = from.cols / GROUP;
    int faults = 0;
    for (ptrdiff_t row = 0; groups && row < from.rows; row++) {
        const Run run = {from.data + row * from.row_stride, from.type, groups, importance,
                         to->data + row * to->row_stride};
        faults |= codec->encode(&run);
    }
    return faults | pack_by_tiles(codec, &from, to, importance, groups * GROUP);
}
