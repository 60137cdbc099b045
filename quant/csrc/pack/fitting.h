/* The best scale, and offset, for each sub-block as real numbers.
 *
 * A trial says on which levels a sub-block's extremes should land. Rounding accordingly gives every weight a
 * level, least squares gives those levels their best scale, and the trial that leaves the least error wins.
 */

typedef struct {
    float first, second; /* AFFINE: for the lowest and highest value. Otherwise: for the largest magnitude. */
} Trial;

typedef struct {
    Levels levels;
    const Trial *trials; /* most useful first */
    int plain_trials, weighted_trials;
    /* The range of a sub-block's integer scale and min, in the types that have them. */
    int lowest_scale, highest_scale;
    /* How much of least squares' shrinkage of the weights to undo, from 0 to 1. */
    float plain_unshrink, weighted_unshrink;
} Search;

/* Weighted sums over the values alone. */
typedef struct {
    vf w, x, xx;
} Totals;

typedef struct {
    Fit fit;
    vf mean_level; /* weighted; zero unless AFFINE */
    vf stiffness;  /* a scale that is off by e, with the offset making up for it, adds e * e times this */
} Fitted;

/* A later trial must win by more than rounding noise. */
INLINE vi beats(vf gain, vf best_gain) { return vf_less(best_gain, vf_scale(gain, 1.0f - 0x1p-20f)); }

INLINE int trial_count(const Search *search, const SubBlocks *s) {
    return s->weighted ? search->weighted_trials : search->plain_trials;
}

KERNEL Totals totals_of(const SubBlocks *s, int size) {
    Totals t[2] = {{vf_zero(), vf_zero(), vf_zero()}, {vf_zero(), vf_zero(), vf_zero()}};
    for (int i = 0; i < size; i += 2) {
        for (int j = 0; j < 2; j++) {
            const vf w = s->weighted ? s->w[i + j] : vf_set(1.0f), wx = vf_mul(w, s->x[i + j]);
            t[j] = (Totals){vf_add(t[j].w, w), vf_add(t[j].x, wx), vf_fma(wx, s->x[i + j], t[j].xx)};
        }
    }
    return (Totals){vf_add(t[0].w, t[1].w), vf_add(t[0].x, t[1].x), vf_add(t[0].xx, t[1].xx)};
}

INLINE Fitted try_scales(LevelKind kind, int weighted, const SubBlocks *s, const Search *search) {
    const vf inverse = safe_inverse(extreme_of(s->low, s->high));
    vf best_scale = vf_zero(), best_gain = vf_zero();
    for (int i = 0; i < trial_count(search, s); i++) {
        const Rounding r =
            rounding_by(&search->levels, vf_scale(inverse, search->trials[i].first), vf_zero());
        const Moments m = moments_pass(kind, weighted, s, search->levels.size, r);
        /* The error is the sum of x * x less this gain. */
        const vf scale = safe_divide(m.qx, m.qq), gain = vf_mul(scale, m.qx);
        const vi better = beats(gain, best_gain);
        best_scale = vf_select(better, scale, best_scale);
        best_gain = vf_select(better, gain, best_gain);
    }
    return (Fitted){
        {best_scale, vf_zero()}, vf_zero(), safe_divide(safe_divide(best_gain, best_scale), best_scale)};
}

INLINE Fitted try_ranges(LevelKind kind, int weighted, const SubBlocks *s, const Search *search,
                         const Totals *totals) {
    /* A min is subtracted and has no sign, so the types with integer mins have no positive offset. */
    const int has_mins = search->highest_scale > 0;
    const vf low = has_mins ? vf_min(s->low, vf_zero()) : s->low, range = vf_sub(s->high, low);
    const vf inverse_range = safe_inverse(range), inverse_weight = vf_div(vf_set(1.0f), totals->w);
    const vf mean = vf_mul(totals->x, inverse_weight);

    Fit best = {vf_div(vf_max(range, vf_zero()), vf_set((float)search->levels.highest)), low};
    vf best_gain = vf_zero(), best_mean_level = safe_divide(vf_sub(mean, low), best.scale);
    for (int i = 0; i < trial_count(search, s); i++) {
        const Trial trial = search->trials[i];
        const vf inverse = vf_scale(inverse_range, trial.second - trial.first);
        const Rounding r = rounding_by(&search->levels, inverse, vf_fnma(low, inverse, vf_set(trial.first)));
        const Moments m = moments_pass(kind, weighted, s, search->levels.size, r);

        const vf mean_q = vf_mul(m.q, inverse_weight);
        const vf variance = vf_fnma(m.q, mean_q, m.qq), covariance = vf_fnma(m.q, mean, m.qx);
        /* A variance that is only rounding noise would give any scale at all. */
        Fit fit = {vf_keep(vf_less(vf_scale(m.qq, 0x1p-18f), variance), vf_div(covariance, variance)), mean};
        fit.offset = vf_fnma(fit.scale, mean_q, mean);
        /* The error is the sum of (x - mean) ** 2 less this gain. */
        vf gain = vf_mul(fit.scale, covariance);
        const vi positive = vf_less(vf_zero(), fit.offset);
        if (has_mins && vi_mask_bits(positive)) {
            fit = select_fit(positive, (Fit){safe_divide(m.qx, m.qq), vf_zero()}, fit);
            gain = vf_select(positive, vf_fnma(totals->x, mean, vf_mul(fit.scale, m.qx)), gain);
        }
        const vi better = vi_and(beats(gain, best_gain), vf_less(vf_zero(), fit.scale));
        best = select_fit(better, fit, best);
        best_gain = vf_select(better, gain, best_gain);
        best_mean_level = vf_select(better, mean_q, best_mean_level);
    }
    return (Fitted){best, best_mean_level, safe_divide(safe_divide(best_gain, best.scale), best.scale)};
}

KERNEL Fitted fit_sub_blocks(const SubBlocks *s, const Search *search, const Totals *totals) {
    if (search->levels.kind == AFFINE) return FOR_WEIGHTING(try_ranges, AFFINE, s, search, totals);
    if (search->levels.kind == TABLED) return FOR_WEIGHTING(try_scales, TABLED, s, search);
    return FOR_WEIGHTING(try_scales, SYMMETRIC, s, search);
}

/* Least squares leaves decoded weights smaller than the true ones by the share of their energy that is error,
 * and that bias compounds from layer to layer. Returns the factor that undoes the search's share of it. */
INLINE vf unshrinking(const Search *search, const SubBlocks *s, vf energy, vf explained) {
    const vf excess = vf_keep(vf_less(vf_zero(), explained), vf_div(vf_sub(energy, explained), explained));
    const float share = s->weighted ? search->weighted_unshrink : search->plain_unshrink;
    return vf_fma(vf_clamp(excess, 0.0f, 0.25f), vf_set(share), vf_set(1.0f));
}
