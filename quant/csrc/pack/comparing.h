/* How far blocks are from the floats that they were made from, for every run of 32 weights. */

/* Lane i gets the sum of rows[i], which are floats. Overwrites the rows. */
INLINE vf sum_of_each(vi rows[LANES]) {
    vi_transpose(rows);
    vf pairs[4];
    for (int i = 0; i < 4; i++) pairs[i] = vf_add(vf_of_bits(rows[2 * i]), vf_of_bits(rows[2 * i + 1]));
    return vf_add(vf_add(pairs[0], pairs[1]), vf_add(pairs[2], pairs[3]));
}

/* One group, into eight floats at each of four places `apart`. */
INLINE void compare_group(int type, const char *source, const float *decoded, float *to, ptrdiff_t apart) {
    vi errors[LANES], energies[LANES], largest[LANES], drifts[LANES];
    for (int run = 0; run < LANES; run++) {
        vf error = vf_zero(), energy = vf_zero(), drift = vf_zero();
        vi top = vi_set(0);
        for (int i = 32 * run; i < 32 * run + 32; i += LANES) {
            const vf x = load_floats(type, source, i), e = vf_sub(vf_load(decoded + i), x);
            error = vf_fma(e, e, error);
            energy = vf_fma(x, x, energy);
            drift = vf_fma(e, x, drift);
            top = vi_max(top, vf_magnitude_bits(x));
        }
        errors[run] = vf_bits(error);
        energies[run] = vf_bits(energy);
        largest[run] = top;
        drifts[run] = vf_bits(drift);
    }
    vf_store(to, sum_of_each(errors));
    vf_store(to + apart, sum_of_each(energies));
    vf_store(to + 2 * apart, vf_of_bits(vi_max_of_each(largest)));
    vf_store(to + 3 * apart, sum_of_each(drifts));
}

/* The widest gap between two of `shared` weights whose levels are in the other order. As integers,
   the bits of positive floats keep their order, and those of negative ones are less than 0. */
INLINE vi reversed_gap(const int shared, const float *source, const float *decoded) {
    vi worst = vi_set(0);
    for (int i = 0; i < shared; i += LANES) {
        const vf weights = vf_load(source + i), levels = vf_load(decoded + i);
        for (int other = 0; other < shared; other++) {
            const vi gap = vf_bits(vf_sub(vf_set(source[other]), weights));
            worst = vi_max(worst, vi_and(gap, vf_less(vf_set(decoded[other]), levels)));
        }
    }
    return worst;
}

INLINE void reversals_in_group(int type, const char *source, const float *decoded, int shared, float *to) {
    vi worst[LANES];
    for (int run = 0; run < LANES; run++) {
        float x[32];
        const float *d = decoded + 32 * run;
        for (int i = 0; i < 32; i += LANES) vf_store(x + i, load_floats(type, source, 32 * run + i));
        worst[run] = shared == 32 ? reversed_gap(32, x, d)
                                  : vi_max(reversed_gap(16, x, d), reversed_gap(16, x + 16, d + 16));
    }
    vf_store(to, vf_of_bits(vi_max_of_each(worst)));
}

KERNEL void compare_floats(int type, const char *source, const float *decoded, int shared, float *to,
                           ptrdiff_t apart) {
    FOR_FLOAT_TYPE(type, compare_group, source, decoded, to, apart);
    if (shared) {
        FOR_FLOAT_TYPE(type, reversals_in_group, source, decoded, shared, to + 4 * apart);
    }
}

KERNEL void compare_by_tiles(const Codec *codec, const Matrix *source, const Blocks *blocks, int shared,
                             float *sums, ptrdiff_t first_col) {
    const ptrdiff_t runs_in_row = source->cols / 32;
    float tile[TILE], decoded[TILE], found[5][TILE / 32];
    for (Window window = {0, first_col, 0, 0}; next_window(source, window_width(codec, source), &window);) {
        const int count = window.rows * window.cols, runs = window.cols / 32;
        gather_tile(source, window, tile);
        const uint8_t *corner =
            blocks->data + window.row * blocks->row_stride + packed_size(codec, window.col);
        for (int row = 0; row < window.rows; row++) {
            codec->decode(corner + row * blocks->row_stride, window.cols / codec->weights,
                          (char *)(decoded + row * window.cols));
        }
        pad_to_groups(tile, count);
        pad_to_groups(decoded, count);
        for (int i = 0; i < count; i += GROUP) {
            compare_floats(TYPE_F32, (const char *)(tile + i), decoded + i, shared, &found[0][0] + i / 32,
                           TILE / 32);
        }
        for (int which = 0; which < sums_for(shared); which++) {
            float *to = sums + (which * source->rows + window.row) * runs_in_row + window.col / 32;
            for (int run = 0; run < runs; run++) {
                for (int row = 0; row < window.rows; row++)
                    to[row * runs_in_row + run] = found[which][row * runs + run];
            }
        }
    }
}

KERNEL void compare_with(const Codec *codec, Matrix source, const Blocks *blocks, int shared, float *sums) {
    if (source.rows == 0) return;
    join_rows(codec, &source, blocks);
    const ptrdiff_t whole = has_contiguous_rows(&source) ? source.cols / GROUP * GROUP : 0;
    const ptrdiff_t runs_in_row = source.cols / 32, group_size = packed_size(codec, GROUP),
                    blocks_in_group = GROUP / codec->weights;
    for (ptrdiff_t row = 0; row < source.rows; row++) {
        for (ptrdiff_t col = 0; col < whole; col += GROUP) {
            float decoded[GROUP];
            codec->decode(blocks->data + row * blocks->row_stride + col / GROUP * group_size, blocks_in_group,
                          (char *)decoded);
            compare_floats(source.type, source.data + row * source.row_stride + col * source.col_stride,
                           decoded, shared, sums + row * runs_in_row + col / 32, source.rows * runs_in_row);
        }
    }
    compare_by_tiles(codec, &source, blocks, shared, sums, whole);
}
