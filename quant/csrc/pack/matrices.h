/* Feeds matrices of any shape and strides to kernels that know only whole, contiguous groups. */

typedef int (*Encoder)(const Run *run);

typedef struct {
    int weights, bytes;
    Encoder encode;
    void (*decode)(const uint8_t *from, ptrdiff_t count, char *to);
} Codec;

/* A part of a matrix copied to f32, small enough to stay in the first-level cache. */
#define TILE (16 * GROUP)

typedef struct {
    ptrdiff_t row, col;
    int rows, cols;
} Window;

INLINE ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t packed_size(const Codec *codec, ptrdiff_t weights) { return weights / codec->weights * codec->bytes; }
INLINE int has_contiguous_rows(const Matrix *m) { return m->col_stride == float_size(m->type); }

INLINE void gather(int type, const Matrix *m, Window window, float *tile) {
    const char *from = m->data + window.row * m->row_stride + window.col * m->col_stride;
    const ptrdiff_t row_stride = m->row_stride, col_stride = m->col_stride;
    int done_rows = 0, done_cols = 0;
    if (col_stride == float_size(type)) {
        for (int row = 0; row < window.rows; row++) {
            decode_floats(type, (const uint8_t *)from + row * row_stride, window.cols, (char *)(tile + row * window.cols));
        }
        return;
    }
    if (row_stride == float_size(type)) {
        done_rows = window.rows / LANES * LANES;
        done_cols = window.cols / LANES * LANES;
        for (int col = 0; col < done_cols; col += LANES) {
            for (int row = 0; row < done_rows; row += LANES) {
                vi square[LANES];
                for (int i = 0; i < LANES; i++) square[i] = vf_bits(load_floats(type, from + (col + i) * col_stride, row));
                vi_transpose(square);
                for (int i = 0; i < LANES; i++) vf_store(tile + (row + i) * window.cols + col, vf_of_bits(square[i]));
            }
        }
    }
    for (int row = done_cols == window.cols ? done_rows : 0; row < window.rows; row++) {
        for (int col = row < done_rows ? done_cols : 0; col < window.cols; col++) {
            tile[row * window.cols + col] = load_float(type, from + row * row_stride + col * col_stride);
        }
    }
}

KERNEL void gather_tile(const Matrix *m, Window window, float *tile) { FOR_FLOAT_TYPE(m->type, gather, m, window, tile); }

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

KERNEL int pack_by_tiles(const Codec *codec, const Matrix *from, const Blocks *to, const float *importance,
                         ptrdiff_t first_col) {
    float tile[TILE], repeated[TILE];
    uint8_t packed[4 * TILE];
    int faults = 0;
    for (Window window = {0, first_col, 0, 0}; next_window(from, window_width(codec, from), &window);) {
        const int count = window.rows * window.cols, groups = (count + GROUP - 1) / GROUP;
        gather_tile(from, window, tile);
        memset(tile + count, 0, sizeof(float) * (size_t)(groups * GROUP - count));
        if (importance && window.row == 0) {
            for (int i = 0; i < groups * GROUP; i += 32) {
                memcpy(repeated + i, importance + window.col + i % window.cols, 32 * sizeof(float));
            }
        }
        faults |= codec->encode(&(Run){(const char *)tile, TYPE_F32, groups, importance ? repeated : NULL, packed});
        const ptrdiff_t size = packed_size(codec, window.cols), stride = to->row_stride;
        uint8_t *corner = to->data + window.row * stride + packed_size(codec, window.col);
        for (int row = 0; row < window.rows; row++) copy_short(corner + row * stride, packed + row * size, size);
    }
    return faults;
}

KERNEL int pack_with(const Codec *codec, Matrix from, const Blocks *to, const float *importance) {
    if (from.rows == 0) return 0;
    if (!has_contiguous_rows(&from)) return pack_by_tiles(codec, &from, to, importance, 0);
    if (!importance && from.row_stride == from.cols * from.col_stride && to->row_stride == packed_size(codec, from.cols)) {
        from.cols *= from.rows;
        from.rows = 1;
    }
    const ptrdiff_t groups = from.cols / GROUP;
    int faults = 0;
    for (ptrdiff_t row = 0; groups && row < from.rows; row++) {
        const Run run = {from.data + row * from.row_stride, from.type, groups, importance, to->data + row * to->row_stride};
        faults |= codec->encode(&run);
    }
    return faults | pack_by_tiles(codec, &from, to, importance, groups * GROUP);
}

/* Adds `count` weights, at most a tile, to a row's sums. */
INLINE void add_errors(int type, const char *source, const float *decoded, int count, RowErrors *row) {
    vf errors[2] = {vf_zero(), vf_zero()}, sources[2] = {vf_zero(), vf_zero()}, products[2] = {vf_zero(), vf_zero()};
    vf worst = vf_zero();
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        for (int half = 0; half < 2; half++) {
            const vf x = load_floats(type, source, i + half * LANES), e = vf_sub(vf_load(decoded + i + half * LANES), x);
            errors[half] = vf_fma(e, e, errors[half]);
            sources[half] = vf_fma(x, x, sources[half]);
            products[half] = vf_fma(e, x, products[half]);
            worst = vf_max(worst, vf_abs(e));
        }
    }
    row->error += vf_first(vf_sum_across(vf_add(errors[0], errors[1])));
    row->source += vf_first(vf_sum_across(vf_add(sources[0], sources[1])));
    row->product += vf_first(vf_sum_across(vf_add(products[0], products[1])));
    double largest = vf_first(vf_max_across(worst));
    for (; i < count; i++) {
        const double x = load_float(type, source + i * float_size(type)), e = decoded[i] - x;
        row->error += e * e;
        row->source += x * x;
        row->product += e * x;
        if (fabs(e) > largest) largest = fabs(e);
    }
    if (largest > row->worst) row->worst = largest;
}

KERNEL void compare_span(const Codec *codec, int type, const char *source, const uint8_t *blocks, int count, RowErrors *row) {
    float decoded[TILE];
    codec->decode(blocks, count / codec->weights, (char *)decoded);
    FOR_FLOAT_TYPE(type, add_errors, source, decoded, count, row);
}

KERNEL void compare_with(const Codec *codec, const Matrix *source, const Blocks *blocks, RowErrors *errors) {
    if (has_contiguous_rows(source) || source->rows == 0) {
        for (ptrdiff_t row = 0; row < source->rows; row++) {
            for (ptrdiff_t col = 0; col < source->cols; col += TILE) {
                compare_span(codec, source->type, source->data + row * source->row_stride + col * source->col_stride,
                             blocks->data + row * blocks->row_stride + packed_size(codec, col),
                             (int)smaller(TILE, source->cols - col), errors + row);
            }
        }
        return;
    }
    float tile[TILE];
    for (Window window = {0, 0, 0, 0}; next_window(source, GROUP, &window);) {
        gather_tile(source, window, tile);
        const uint8_t *corner = blocks->data + window.row * blocks->row_stride + packed_size(codec, window.col);
        for (int row = 0; row < window.rows; row++) {
            compare_span(codec, TYPE_F32, (const char *)(tile + row * window.cols), corner + row * blocks->row_stride,
                         window.cols, errors + window.row + row);
        }
    }
}
