/* q8_0 and q4_0 by ggml's reference rounding, bit for bit. Eight blocks find their scales together. */

/* 1 / d, or 0 where that is infinite. */
INLINE vf finite_inverse(vf d) {
    const vf inverse = vf_div(vf_set(1.0f), d);
    return vf_keep(vi_greater(vi_set(FLOAT_EXPONENT), vf_magnitude_bits(inverse)), inverse);
}

/* Adding the float just under a half, then truncating, is exactly roundf. */
INLINE vi round_away_from_zero(vf a) { return vf_truncate(vf_add(a, vf_with_sign_of(vf_set(0x1.fffffep-2f), a))); }

INLINE int round_q8_0(int type, const Run *run) {
    const char *from = run->from;
    uint8_t *to = run->to;
    vi largest = vi_set(0), largest_scale = vi_set(0);
    for (ptrdiff_t left = run->groups; left > 0; left--, from += GROUP * float_size(type)) {
        vi tops[LANES];
        for (int block = 0; block < LANES; block++) {
            vi parts[4];
            for (int i = 0; i < 4; i++) parts[i] = vf_magnitude_bits(load_floats(type, from, 32 * block + 8 * i));
            tops[block] = vi_max(vi_max(parts[0], parts[1]), vi_max(parts[2], parts[3]));
        }
        const vi top = vi_max_of_each(tops);
        const vf d = vf_div(vf_of_bits(top), vf_set(127.0f));
        largest = vi_max(largest, top);
        largest_scale = vi_max(largest_scale, vf_magnitude_bits(d));

        uint16_t halves[LANES];
        float inverses[LANES];
        vf_store_f16(halves, d);
        vf_store(inverses, finite_inverse(d));
        for (int block = 0; block < LANES; block++, to += 34) {
            vi levels[4];
            for (int i = 0; i < 4; i++) {
                levels[i] = round_away_from_zero(vf_scale(load_floats(type, from, 32 * block + 8 * i), inverses[block]));
            }
            store_u16(to, halves[block]);
            vi_store_i8x4(to + 2, levels[0], levels[1], levels[2], levels[3]);
        }
    }
    return non_finite_fault(largest) | f16_range_fault(largest_scale);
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
    /* As integers, the largest signed is the top positive float, and the largest unsigned the top negative. */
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

INLINE int round_q4_0(int type, const Run *run) {
    const char *from = run->from;
    uint8_t *to = run->to;
    vi largest = vi_set(0), largest_scale = vi_set(0);
    for (ptrdiff_t left = run->groups; left > 0; left--, from += GROUP * float_size(type)) {
        const vf extreme = block_extremes(type, from);
        const vf d = vf_scale(extreme, -0.125f), inverse = finite_inverse(d);
        largest = vi_max(largest, vf_magnitude_bits(extreme));
        largest_scale = vi_max(largest_scale, vf_magnitude_bits(d));
        /* The reference writes codes of 0 under a scale too small to invert, and of 8 under a scale of zero. */
        const vi regular = vi_or(vf_less(vf_zero(), vf_abs(inverse)), vi_equal(vf_magnitude_bits(d), vi_set(0)));

        uint16_t halves[LANES];
        float inverses[LANES], offsets[LANES];
        vf_store_f16(halves, d);
        vf_store(inverses, inverse);
        vf_store(offsets, vf_keep(regular, vf_set(8.5f)));
        for (int block = 0; block < LANES; block++, to += 18) {
            vi codes[4];
            for (int i = 0; i < 4; i++) {
                const vf scaled = vf_scale(load_floats(type, from, 32 * block + 8 * i), inverses[block]);
                codes[i] = vi_min(vf_truncate(vf_add(scaled, vf_set(offsets[block]))), vi_set(15));
            }
            store_u16(to, halves[block]);
            vi_store_u8x2(to + 2, vi_or(codes[0], vi_shift_left(codes[2], 4)),
                          vi_or(codes[1], vi_shift_left(codes[3], 4)));
        }
    }
    return non_finite_fault(largest) | f16_range_fault(largest_scale);
}

KERNEL int encode_q8_0(const Run *run) { return FOR_FLOAT_TYPE(run->type, round_q8_0, run); }
KERNEL int encode_reference_q4_0(const Run *run) { return FOR_FLOAT_TYPE(run->type, round_q4_0, run); }
