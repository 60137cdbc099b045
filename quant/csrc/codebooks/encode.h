/* Rounds a block to its nearest codewords. Each lane holds 32 weights, which are one group or two.
 *
 * Each group finds its own best scale. Then the block's unit is chosen to suit those, the codewords are
 * chosen again under the stored scale nearest to each, and the unit is fitted to the result.
 */

/* Above this no f16 unit could reach a value, and its square might overflow. */
#define EXCESSIVE 1e12f
/* Keeps the least important weight of a group within the precision of a score. */
#define LEAST_WEIGHT 0x1p-16f
#define RUN 32
#define UNIT_TRIALS 8
/* How much of each shortlist is scored for the codewords that are kept. */
#define FINAL_LENGTH 16

/* A group's codes, and the weighted sums of level * level and level * value. */
typedef struct {
    Code codes[LARGEST_GROUP / OCTET];
    vf qq, qx;
} Rounded;

/* A block's importance. `w` is a share of the largest in its group, and `tops` that of the block's largest.
 */
typedef struct {
    vf w[RUN], tops[2];
} Weights;

/* What is known of eight groups. */
typedef struct {
    const vf *x, *w;
    vf top_weight, scale, qq;
    vi down;
} Groups;

/* Lane i of to[j] gets element j of the i-th run. Returns the bits of the largest magnitudes. */
KERNEL vi load_sideways(const char *from, vf *to) {
    vi largest = vi_set(0);
    for (int j = 0; j < RUN; j += LANES) {
        vi square[LANES];
        for (int i = 0; i < LANES; i++) square[i] = vi_load(from + sizeof(float) * (RUN * i + j));
        vi_transpose(square);
        for (int i = 0; i < LANES; i++) {
            to[j + i] = vf_of_bits(square[i]);
            largest = vi_max(largest, vf_magnitude_bits(to[j + i]));
        }
    }
    return largest;
}

KERNEL void load_weights(const float *importance, int size, Weights *to) {
    const vf block_top = vf_max_across(vf_of_bits(load_sideways((const char *)importance, to->w)));
    for (int group = 0; group < RUN / size; group++) {
        vf *w = to->w + group * size, top = vf_set(0x1p-126f);
        for (int i = 0; i < size; i++) top = vf_max(top, w[i]);
        for (int i = 0; i < size; i++) w[i] = vf_add(vf_div(w[i], top), vf_set(LEAST_WEIGHT));
        to->tops[group] = vf_add(vf_div(top, vf_max(block_top, top)), vf_set(LEAST_WEIGHT));
    }
}

KERNEL void round_at(const Codebook *book, const Groups *g, vf scale, vi down, int length, Rounded *r) {
    Located found[LARGEST_GROUP / OCTET];
    locate(book, g->x, safe_divide(vf_set(1), scale), down, book->group / OCTET, found);
    vf qq = vf_zero(), qx = vf_zero();
    for (int at = 0; at < book->group; at += OCTET) {
        vf levels[OCTET];
        r->codes[at / OCTET] = nearest(book, found + at / OCTET, g->x + at, g->w + at, length, levels);
        for (int i = 0; i < OCTET; i++) {
            const vf weighted = vf_mul(g->w[at + i], levels[i]);
            qq = vf_fma(weighted, levels[i], qq);
            qx = vf_fma(weighted, g->x[at + i], qx);
        }
    }
    r->qq = qq;
    r->qx = qx;
}

/* A scale is judged by how much of the energy its codewords explain under least squares. */
INLINE void try_scale(const Codebook *book, Groups *g, vf scale, vi down, vf *best) {
    Rounded r;
    round_at(book, g, scale, down, book->quick, &r);
    const vf fitted = vf_max(safe_divide(r.qx, r.qq), vf_zero()), gained = vf_mul(fitted, r.qx);
    const vi better = vf_less(*best, gained);
    *best = vf_max(gained, *best);
    g->scale = vf_select(better, fitted, g->scale);
    g->qq = vf_select(better, r.qq, g->qq);
    g->down = vi_select(better, down, g->down);
}

/* Works outwards from the likely scale, which alone settles the direction of a group's shift. */
KERNEL void search_scale(const Codebook *book, Groups *g) {
    vf larger = likely_scale(book, g->x, g->w), smaller = larger, best = vf_set(-1);
    try_scale(book, g, larger, vi_set(0), &best);
    if (book->signs == GROUP_SHIFT) try_scale(book, g, larger, vi_set(-1), &best);
    for (int i = 1; i < book->trials; i++) {
        if (i % 2) larger = vf_scale(larger, book->trial_ratio);
        else smaller = vf_scale(smaller, 1 / book->trial_ratio);
        try_scale(book, g, i % 2 ? larger : smaller, g->down, &best);
    }
}

/* The d whose multiples come nearest to the groups' own scales, before it is rounded to f16. */
KERNEL float choose_unit(const Codebook *book, const Groups *groups, int count) {
    vf largest = vf_zero();
    for (int i = 0; i < count; i++) largest = vf_max(largest, groups[i].scale);
    largest = vf_max_across(largest);
    float best = INFINITY, chosen = 0;
    for (int trial = 0; trial < UNIT_TRIALS; trial++) {
        const vf unit = vf_scale(largest, 1 / ((float)(2 * book->top_scale + 2) - 0.5f * (float)trial));
        vf error = vf_zero();
        for (const Groups *g = groups; g < groups + count; g++) {
            const vf stored = stored_scale(book, unrounded_scale(g->scale, unit));
            const vf off = vf_fnma(multiple_of(stored), unit, g->scale);
            error = vf_fma(vf_mul(vf_mul(g->qq, g->top_weight), off), off, error);
        }
        const float total = vf_first(vf_sum_across(error));
        if (total < best) best = total, chosen = vf_first(unit);
    }
    return chosen / book->gain;
}

/* A subnormal f16 is coarse, and rounding it down would clip the largest weights. */
INLINE float storable_unit(float d) {
    return d < 64 * F16_SMALLEST ? ceilf(d / F16_SMALLEST - 0x1p-6f) * F16_SMALLEST + 0.0f
                                 : float_of_half(half_of_float(d));
}

/* Least squares shrinks the weights, and a model feels that more than noise of the same size. This is a
 * compromise with the unit that keeps their size. It stays near `d`, lest one important column decide it. */
INLINE float fitted_unit(const Codebook *book, float d, float xx, float qx, float qq) {
    if (!(qx > 0 && qq > 0)) return d;
    const float least_squares = qx / qq, unshrunk = xx / qx;
    const float fitted = (least_squares + book->restored * (unshrunk - least_squares)) / book->gain;
    return fminf(fminf(fmaxf(fitted, 0.9f * d), 1.25f * d), F16_LARGEST);
}

INLINE void store_apart(int32_t *to, int apart, vi a) {
    int32_t lanes[LANES];
    vi_store(lanes, a);
    for (int lane = 0; lane < LANES; lane++) to[lane * apart] = lanes[lane];
}

KERNEL int encode_block(const Codebook *book, const char *from, const Weights *weights, uint8_t *to) {
    vf x[RUN];
    const vi largest = load_sideways(from, x);
    if (any_reaches(largest, FLOAT_EXPONENT)) return FAULT_NON_FINITE;
    if (any_reaches(largest, bits_of_float(EXCESSIVE))) return FAULT_RANGE;

    const int size = book->group, count = RUN / size, octets = size / OCTET;
    Groups groups[2];
    for (int i = 0; i < count; i++) {
        groups[i] = (Groups){.x = x + i * size, .w = weights->w + i * size, .top_weight = weights->tops[i]};
        search_scale(book, &groups[i]);
    }
    const float wanted = choose_unit(book, groups, count);
    if (wanted >= F16_OVERFLOW) return FAULT_RANGE;
    const float d = storable_unit(wanted);

    int32_t scales[BLOCK / 16], words[BLOCK / OCTET], signs[BLOCK / OCTET];
    vf xx = vf_zero(), qx = vf_zero(), qq = vf_zero();
    for (int i = 0; i < count; i++) {
        const Groups *g = &groups[i];
        Rounded r;
        const vf unit = vf_set(d * book->gain), stored = stored_scale(book, unrounded_scale(g->scale, unit));
        const vf multiple = multiple_of(stored);
        round_at(book, g, vf_mul(multiple, unit), g->down, FINAL_LENGTH, &r);
        store_apart(scales + i, count, vf_truncate(stored));
        for (int octet = 0; octet < octets; octet++) {
            store_apart(words + i * octets + octet, RUN / OCTET, r.codes[octet].words);
            store_apart(signs + i * octets + octet, RUN / OCTET, r.codes[octet].signs);
        }
        vf energy = vf_zero();
        for (int j = 0; j < size; j++) energy = vf_fma(vf_mul(g->w[j], g->x[j]), g->x[j], energy);
        xx = vf_fma(g->top_weight, energy, xx);
        qx = vf_fma(vf_mul(g->top_weight, multiple), r.qx, qx);
        qq = vf_fma(vf_mul(g->top_weight, multiple), vf_mul(multiple, r.qq), qq);
    }
    const uint16_t unit = half_of_float(fitted_unit(
        book, d, vf_first(vf_sum_across(xx)), vf_first(vf_sum_across(qx)), vf_first(vf_sum_across(qq))));
    lay_out_blocks(book, &unit, scales, words, signs, 1, to);
    return 0;
}

KERNEL int encode_rows(const Codebook *book, const char *from, ptrdiff_t rows, ptrdiff_t count,
                       const float *importance, uint8_t *to) {
    int faults = 0;
    for (ptrdiff_t column = 0; column < count; column++) {
        Weights weights;
        load_weights(importance + column * BLOCK, book->group, &weights);
        for (ptrdiff_t i = column; i < rows * count; i += count)
            faults |=
                encode_block(book, from + i * BLOCK * sizeof(float), &weights, to + i * book->block_bytes);
    }
    return faults;
}
