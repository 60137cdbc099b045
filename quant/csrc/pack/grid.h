/* q4_0 for weights that are already 4-bit integers times a scale.
 *
 * Reference rounding puts a block's largest magnitude on -8, which is the wrong grid for a block that has no
 * -8. So each level from 1 to 8 is tried for it, and a block keeps the grid that all its weights lie on.
 */

/* The lanes in which every weight is a level, but for its own and the extreme's rounding to bf16. */
INLINE vi lanes_on_grid(const SubBlocks *s, const Rounding *r, vi candidates) {
    for (int i = 0; i < 32 && vi_mask_bits(candidates); i++) {
        const vf scaled = vf_mul(s->x[i], r->inverse);
        const vf distance = vf_abs(vf_sub(scaled, quick_level(SYMMETRIC, r, s->x[i])));
        candidates =
            vi_and(candidates, vf_less(distance, vf_fma(vf_abs(scaled), vf_set(0x1p-7f), vf_set(0x1p-10f))));
    }
    return candidates;
}

/* Each lane's scale, or zero where it is on no grid. */
KERNEL vf find_grids(const SubBlocks *s, const Levels *levels) {
    const vf extreme = extreme_of(s->low, s->high), inverse = safe_inverse(extreme);
    vf best = vf_zero(), least_error = vf_set(INFINITY);
    for (int top = 1; top <= 8; top++) {
        /* A positive scale keeps the integers' signs too, but only -8 can hold a magnitude of 8. */
        const vf to_levels = top == 8 ? vf_scale(inverse, -8.0f) : vf_scale(vf_abs(inverse), (float)top);
        const Rounding r = rounding_by(levels, to_levels, vf_zero());
        const vi on_grid = lanes_on_grid(s, &r, vf_less(vf_zero(), vf_abs(inverse)));
        if (!vi_mask_bits(on_grid)) continue;
        const Moments m = moments_pass(SYMMETRIC, 0, s, 32, r);
        const vf scale = safe_divide(m.qx, m.qq);
        /* Multiples of a grid fit as well, and differ only in how their scale rounds. */
        const vf rounded = vf_round_to_f16(within_f16(scale)), slip = vf_sub(rounded, scale);
        const vf error = vf_mul(vf_mul(slip, slip), m.qq);
        const vi holds = vf_less(vf_abs(slip), vf_scale(vf_abs(scale), 0x1p-5f));
        const vi better = vi_and(vi_and(on_grid, holds), vf_less(error, vf_scale(least_error, 0.5f)));
        best = vf_select(better, rounded, best);
        least_error = vf_select(better, error, least_error);
    }
    return best;
}

KERNEL int encode_q4_0_keeping_grid(const Run *run) {
    const int faults = encode_q4_0(run);
    const Levels *levels = &Q4_0_SEARCH.levels;
    const Run unweighted = {run->from, run->type, run->groups, NULL, run->to};
    for (ptrdiff_t group = 0; !faults && group < run->groups; group++) {
        SubBlocks s;
        load_sub_blocks(&unweighted, group, 0, 32, &s);
        const vf scale = find_grids(&s, levels);
        const unsigned kept = vi_mask_bits(vf_less(vf_zero(), vf_abs(scale)));
        if (!kept) continue;
        vi packed[LANES];
        uint8_t codes[GROUP];
        uint16_t scales[LANES];
        round_to_codes(&s, levels, (Fit){scale, vf_zero()}, packed);
        store_codes(packed, codes);
        vf_store_f16(scales, scale);
        for (int i = 0; i < LANES; i++) {
            if (!(kept >> i & 1)) continue;
            put_small(run->to + (group * LANES + i) * 18, scales[i], 0, codes + 32 * i, 4, 0);
        }
    }
    return faults;
}
