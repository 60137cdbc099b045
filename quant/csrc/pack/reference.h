/* q8_0 and q4_0 by ggml's reference rounding, bit for bit. Eight blocks find their scales together. */

/* 1 / d, or 0 where that is infinite. */
INLINE vf finite_inverse(vf d) {
    const vf inverse = vf_div(vf_set(1.0f), d);
    return vf_keep(vi_greater(vi_set(FLOAT_EXPONENT), vf_magnitude_bits(inverse)), inverse);
}

/* Adding the float just under a half, then truncating, is exactly roundf. */
INLINE vi round_away_from_zero(vf a) {
    return vf_truncate(vf_add(a, vf_with_sign_of(vf_set(0x1.fffffep-2f), a)));
}

/* The largest magnitude in each of eight blocks of 32. */
INLINE vf block_magnitudes(int type, const char *from) {
    vi tops[LANES];
    for (int block = 0; block < LANES; block++) {
        vi parts[4];
        for (int i = 0; i < 4; i++) parts[i] = vf_magnitude_bits(load_floats(type, from, 32 * block + 8 * i));
        tops[block] = vi_max(vi_max(parts[0], parts[1]), vi_max(parts[2], parts[3]));
    }
    return vf_of_bits(vi_max_of_each(tops));
}

/* Where a block holds its largest magnitude with both signs, the one that comes first sets the scale. */
INLINE vf settle_ties(int type, const char *from, vf extreme, unsigned ties) {
    float extremes[LANES];
    vf_store(extremes, extreme);
    for (int block = 0; block < LANES; block++) {
        if (!(ties >> block & 1)) continue;
        const vi top = vf_magnitude_bits(vf_set(extremes[block]));
        uint32_t at_top = 0, negative = 0;
        for (int i = 0; i < 32; i += LANES) {
            const vf x = load_floats(type, from, 32 * block + i);
            at_top |= vi_mask_bits(vi_equal(vf_magnitude_bits(x), top)) << i;
            negative |= vi_mask_bits(vi_greater(vi_set(0), vf_bits(x))) << i;
        }
        const uint32_t first = at_top & (0u - at_top);
        extremes[block] = copysignf(extremes[block], first & negative ? -1.0f : 1.0f);
    }
    return vf_load(extremes);
}

/* The value of largest magnitude in each of eight blocks of 32. */
INLINE vf block_extremes(int type, const char *from) {
    /* As integers, the largest signed is the top positive float, and the largest unsigned the top negative.
     */
    vi positives[LANES], negatives[LANES];
    for (int block = 0; block < LANES; block++) {
        vi x[4];
        for (int i = 0; i < 4; i++) x[i] = vf_bits(load_floats(type, from, 32 * block + 8 * i));
        positives[block] = vi_max(vi_max(x[0], x[1]), vi_max(x[2], x[3]));
        const vi lowest = vi_max_unsigned(vi_max_unsigned(x[0], x[1]), vi_max_unsigned(x[2], x[3]));
        negatives[block] = vi_xor(lowest, vi_set(FLOAT_SIGN));
    }
    const vi positive = vi_max_of_each(positives), negative = vi_max_of_each(negatives);
    const vi sign = vi_and(vi_greater(negative, positive), vi_set(FLOAT_SIGN));
    const vf extreme = vf_of_bits(vi_or(vi_max(positive, negative), sign));
    const unsigned ties = vi_mask_bits(vi_equal(positive, negative));
    return ties ? settle_ties(type, from, extreme, ties) : extreme;
}

INLINE void round_q8_0(int type, const char *from, float inverse, uint8_t *to) {
    vi levels[4];
    for (int i = 0; i < 4; i++)
        levels[i] = round_away_from_zero(vf_scale(load_floats(type, from, 8 * i), inverse));
    vi_store_i8x4(to, levels[0], levels[1], levels[2], levels[3]);
}

INLINE void round_q4_0(int type, const char *from, float inverse, float offset, uint8_t *to) {
    vi codes[4];
    for (int i = 0; i < 4; i++) {
        const vf scaled = vf_scale(load_floats(type, from, 8 * i), inverse);
        codes[i] = vi_min(vf_truncate(vf_add(scaled, vf_set(offset))), vi_set(15));
    }
    vi_store_u8x2(to, vi_or(codes[0], vi_shift_left(codes[2], 4)),
                  vi_or(codes[1], vi_shift_left(codes[3], 4)));
}

/* The reference writes codes of 0 under a scale too small to invert, and of 8 under a scale of zero. */
INLINE vf q4_0_offset(vf d, vf inverse) {
    return vf_keep(vi_or(vf_less(vf_zero(), vf_abs(inverse)), vi_equal(vf_magnitude_bits(d), vi_set(0))),
                   vf_set(8.5f));
}

/* Scales are found for this many blocks before any is used, so that nothing waits for a division. */
#define STRETCH 64

INLINE int round_blocks(int type, int to_type, const Run *run) {
    const int block_size = 32 * float_size(type), bytes = to_type == TYPE_Q8_0 ? 34 : 18;
    const char *from = run->from;
    uint8_t *to = run->to;
    vi largest = vi_set(0), largest_scale = vi_set(0);
    for (ptrdiff_t left = run->groups * LANES; left > 0; left -= STRETCH) {
        const int count = left < STRETCH ? (int)left : STRETCH;
        uint16_t halves[STRETCH];
        float inverses[STRETCH], offsets[STRETCH];
        for (int block = 0; block < count; block += LANES) {
            const char *group = from + block * block_size;
            const vf top = to_type == TYPE_Q8_0 ? block_magnitudes(type, group) : block_extremes(type, group);
            const vf d = vf_div(top, vf_set(to_type == TYPE_Q8_0 ? 127.0f : -8.0f)),
                     inverse = finite_inverse(d);
            largest = vi_max(largest, vf_magnitude_bits(top));
            largest_scale = vi_max(largest_scale, vf_magnitude_bits(d));
            vf_store_f16(halves + block, d);
            vf_store(inverses + block, inverse);
            if (to_type == TYPE_Q4_0) vf_store(offsets + block, q4_0_offset(d, inverse));
        }
        for (int block = 0; block < count; block++, from += block_size, to += bytes) {
            store_u16(to, halves[block]);
            if (to_type == TYPE_Q8_0) round_q8_0(type, from, inverses[block], to + 2);
            else round_q4_0(type, from, inverses[block], offsets[block], to + 2);
        }
    }
    return non_finite_fault(largest) | f16_range_fault(largest_scale);
}

KERNEL int encode_q8_0(const Run *run) { return FOR_FLOAT_TYPE(run->type, round_blocks, TYPE_Q8_0, run); }
KERNEL int encode_reference_q4_0(const Run *run) {
    return FOR_FLOAT_TYPE(run->type, round_blocks, TYPE_Q4_0, run);
}
