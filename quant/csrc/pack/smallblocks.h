/* The searched types with blocks of 32, a block to a lane. */

INLINE vi offset_overflows(Fit fit) { return vf_less(vf_set(F16_LARGEST), vf_abs(fit.offset)); }

/* Where the fitted offset is beyond f16, spans the block's range from its end that is nearer to zero. */
INLINE Fit with_reachable_offset(Fit fit, const SubBlocks *s, int highest) {
    if (!vi_mask_bits(offset_overflows(fit))) return fit;
    const vf step = vf_div(vf_sub(s->high, s->low), vf_set((float)highest));
    const Fit upwards = {step, s->low}, downwards = {vf_negate(step), s->high};
    const Fit plain = select_fit(vf_less(vf_abs(s->high), vf_abs(s->low)), downwards, upwards);
    return select_fit(offset_overflows(fit), plain, fit);
}

KERNEL int search_small_blocks(const Run *run, ptrdiff_t group, const Search *search, Fit *fit,
                               uint8_t *codes) {
    SubBlocks s;
    const int faults = searchable_fault(load_sub_blocks(run, group, 0, 32, &s));
    if (faults) return faults;
    const Totals totals = totals_of(&s, 32);
    *fit = fit_sub_blocks(&s, search, &totals).fit;
    if (search->levels.kind == AFFINE) *fit = with_reachable_offset(*fit, &s, search->levels.highest);
    if (f16_range_fault(vi_max(vf_magnitude_bits(fit->scale), vf_magnitude_bits(fit->offset))))
        return FAULT_RANGE;
    *fit = (Fit){vf_round_to_f16(fit->scale), vf_round_to_f16(fit->offset)};
    vi packed[LANES];
    const Moments m = round_to_codes(&s, &search->levels, *fit, packed);
    store_codes(packed, codes);
    const vf factor =
        unshrinking(search, &s, totals.xx, vf_fma(fit->scale, m.qx, vf_mul(fit->offset, totals.x)));
    *fit = (Fit){within_f16(vf_mul(fit->scale, factor)), within_f16(vf_mul(fit->offset, factor))};
    return 0;
}

KERNEL int encode_small(const Run *run, const Search *search) {
    const int has_offset = search->levels.kind == AFFINE,
              bits = search->levels.highest - search->levels.lowest == 31 ? 5 : 4;
    const int bytes = small_plane_at(bits, has_offset) + 16;
    int faults = 0;
    for (ptrdiff_t group = 0; group < run->groups; group++) {
        Fit fit;
        uint8_t codes[GROUP];
        uint16_t scales[LANES], offsets[LANES];
        const int found = search_small_blocks(run, group, search, &fit, codes);
        faults |= found;
        if (found) continue;
        vf_store_f16(scales, fit.scale);
        vf_store_f16(offsets, fit.offset);
        for (int i = 0; i < LANES; i++) {
            uint8_t *block = run->to + (group * LANES + i) * bytes;
            put_small(block, scales[i], offsets[i], codes + 32 * i, bits, has_offset);
        }
    }
    return faults;
}

KERNEL int encode_q4_0(const Run *run) {
    return run->importance ? encode_small(run, &Q4_0_SEARCH) : encode_reference_q4_0(run);
}
KERNEL int encode_q4_1(const Run *run) { return encode_small(run, &Q4_1_SEARCH); }
KERNEL int encode_q5_0(const Run *run) { return encode_small(run, &Q5_0_SEARCH); }
KERNEL int encode_q5_1(const Run *run) { return encode_small(run, &Q5_1_SEARCH); }
KERNEL int encode_iq4_nl(const Run *run) { return encode_small(run, &IQ4_NL_SEARCH); }

/* mxfp4's magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are floats with one bit of mantissa. Adding a number whose
 * spacing is that bit rounds to them. */
INLINE vf nearest_e2m1(vf magnitude) {
    const vi capped = vi_min(vf_bits(magnitude), vf_bits(vf_set(6.0f)));
    const vi binade = vi_max(vi_and(capped, vi_set(FLOAT_EXPONENT)), vf_bits(vf_set(1.0f)));
    const vf rounder = vf_of_bits(vi_add(binade, vi_set(22 << 23)));
    return vf_sub(vf_add(vf_of_bits(capped), rounder), rounder);
}

/* 2 ** (127 - exponent), for exponents up to 253. */
INLINE vf mxfp4_inverse(vi exponent) { return vf_of_bits(vi_shift_left(vi_sub(vi_set(254), exponent), 23)); }

/* In units of the squared scale. */
INLINE vf mxfp4_error(const SubBlocks *s, vi exponent) {
    const vf inverse = mxfp4_inverse(exponent);
    vf sums[2] = {vf_zero(), vf_zero()};
    for (int i = 0; i < 32; i += 2) {
        for (int j = 0; j < 2; j++) {
            const vf magnitude = vf_abs(vf_mul(s->x[i + j], inverse)),
                     error = vf_sub(magnitude, nearest_e2m1(magnitude));
            sums[j] = vf_fma(s->weighted ? vf_mul(s->w[i + j], error) : error, error, sums[j]);
        }
    }
    return vf_add(sums[0], sums[1]);
}

/* The usual exponent puts the largest magnitude between 4 and 8, which may clip it. Its neighbours compete.
 */
INLINE vi mxfp4_exponent(const SubBlocks *s, vi largest) {
    const int highest_finite = 252;
    const vi usual = vi_max(vi_sub(vi_shift_right(largest, 23), vi_set(2)), vi_set(0));
    vi best = usual;
    vf least_error = mxfp4_error(s, usual);
    for (int step = 1; step >= -1; step -= 2) {
        const vi exponent = vi_clamp(vi_add(usual, vi_set(step)), 0, highest_finite);
        const vf error = vf_scale(mxfp4_error(s, exponent), step > 0 ? 4.0f : 0.25f);
        const vi better =
            vi_and(vf_less(error, least_error), vi_equal(exponent, vi_add(usual, vi_set(step))));
        best = vi_add(best, vi_and(better, vi_sub(exponent, best)));
        least_error = vf_select(better, error, least_error);
    }
    return best;
}

INLINE vi mxfp4_code(vf scaled) {
    static const int8_t code_of_doubled[16] = {0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7};
    const vi code = vi_lookup(code_of_doubled, vf_truncate(vf_scale(nearest_e2m1(vf_abs(scaled)), 2.0f)));
    const vi negative = vi_and(vf_less(scaled, vf_zero()), vi_greater(code, vi_set(0)));
    return vi_or(code, vi_and(negative, vi_set(8)));
}

KERNEL int encode_mxfp4(const Run *run) {
    for (ptrdiff_t group = 0; group < run->groups; group++) {
        SubBlocks s;
        const vi largest = load_sub_blocks(run, group, 0, 32, &s);
        if (non_finite_fault(largest)) return FAULT_NON_FINITE;
        const vi exponent = mxfp4_exponent(&s, largest);
        vi packed[LANES];
        for (int i = 0; i < LANES; i++) {
            vi four[4];
            for (int j = 0; j < 4; j++) four[j] = mxfp4_code(vf_mul(s.x[4 * i + j], mxfp4_inverse(exponent)));
            packed[i] = four_codes(four);
        }
        uint8_t codes[GROUP], exponents[2 * LANES];
        store_codes(packed, codes);
        vi_store_u8x2(exponents, exponent, exponent);
        for (int i = 0; i < LANES; i++) {
            uint8_t *block = run->to + (group * LANES + i) * 17;
            block[0] = exponents[i];
            put_plane(block + 1, codes + 32 * i, 16, 2, 0);
        }
    }
    return 0;
}
