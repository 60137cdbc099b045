/* q2_0, whose blocks of 64 each take two neighbouring lanes.
 *
 * Its levels are -1, 0, 1 and 2. The scale has a sign, so the search also chooses the side that gets two. */

INLINE vf from_other_half(vf a) {
    float lanes[LANES], swapped[LANES];
    vf_store(lanes, a);
    for (int i = 0; i < LANES; i++) swapped[i] = lanes[i ^ 1];
    return vf_load(swapped);
}

/* `share` brings the halves' importances to one scale. Both lanes get the same bits. */
INLINE vf block_sum(vf half, vf share) {
    const vf own = vf_mul(half, share);
    return vf_add(own, from_other_half(own));
}

KERNEL vf best_paired_scale(const SubBlocks *s, const Search *search, vf share) {
    const vf low = vf_min(s->low, from_other_half(s->low)), high = vf_max(s->high, from_other_half(s->high));
    const vf extreme = extreme_of(low, high), inverse = safe_inverse(extreme);
    const int trials = trial_count(search, s);
    vf best_scale = vf_zero(), best_gain = vf_zero();
    /* Levels this coarse move when the scale is fitted, so a last trial rounds by the best scale so far. */
    for (int i = 0; i <= trials; i++) {
        const vf tried = i < trials ? vf_scale(inverse, search->trials[i].first) : safe_inverse(best_scale);
        const Rounding r = rounding_by(&search->levels, tried, vf_zero());
        const Moments m = FOR_WEIGHTING(moments_pass, SYMMETRIC, s, 32, r);
        const vf qx = block_sum(m.qx, share), scale = safe_divide(qx, block_sum(m.qq, share));
        const vf gain = vf_mul(scale, qx);
        const vi better = beats(gain, best_gain);
        best_scale = vf_select(better, scale, best_scale);
        best_gain = vf_select(better, gain, best_gain);
    }
    /* Only the top level reaches a weight beyond f16. */
    return vf_select(vf_less(vf_set(F16_LARGEST), vf_abs(best_scale)), vf_scale(extreme, 0.5f), best_scale);
}

KERNEL int encode_q2_0(const Run *run) {
    const Search *search = &Q2_0_SEARCH;
    for (ptrdiff_t group = 0; group < run->groups; group++) {
        SubBlocks s;
        const int faults = searchable_fault(load_sub_blocks(run, group, 0, 32, &s));
        if (faults) return faults;
        const vf top = vf_max(s.top_weight, from_other_half(s.top_weight));
        const vf share = vf_max(vf_div(s.top_weight, top), vf_set(LEAST_WEIGHT));
        vf scale = best_paired_scale(&s, search, share);
        if (f16_range_fault(vf_magnitude_bits(scale))) return FAULT_RANGE;
        scale = vf_round_to_f16(scale);

        vi packed[LANES];
        uint8_t codes[GROUP];
        uint16_t scales[LANES];
        const Moments m = round_to_codes(&s, &search->levels, (Fit){scale, vf_zero()}, packed);
        store_codes(packed, codes);
        const vf energy = block_sum(totals_of(&s, 32).xx, share);
        const vf factor = unshrinking(search, &s, energy, vf_mul(scale, block_sum(m.qx, share)));
        vf_store_f16(scales, within_f16(vf_mul(scale, factor)));
        for (int i = 0; i < LANES; i += 2) {
            put_q2_0(run->to + (group * LANES + i) * 9, &(SuperScales){.d = scales[i]}, codes + 32 * i);
        }
    }
    return 0;
}
