/* A group turned on its side, so that each lane holds one sub-block, and the passes that searches make over
 * it. */

typedef enum {
    SYMMETRIC, /* scale * level, for integers from `lowest` to `highest` */
    AFFINE,    /* scale * level + offset, for integers from 0 to `highest` */
    TABLED,    /* scale * level, for the levels in IQ4_LEVELS */
} LevelKind;

typedef struct {
    LevelKind kind;
    int size; /* weights in a sub-block: 16 or 32 */
    int lowest, highest;
} Levels;

/* Eight sub-blocks. A group is one of these, or two when sub-blocks are 16 long: the even ones and the odd.
 */
typedef struct {
    vf x[32];
    vf w[32]; /* importance, as a share of `top_weight`; not set unless `weighted` */
    int weighted;
    vf top_weight, low, high;
} SubBlocks;

typedef struct {
    vf scale, offset;
} Fit;

/* Weighted sums over the levels q that some scale gives. */
typedef struct {
    vf q, qq, qx;
} Moments;

/* Below this a value counts as zero: no f16 scale could show it, and its inverse might overflow. */
#define NEGLIGIBLE 1e-15f
/* Above this no f16 scale could reach a value, and its square might overflow. */
#define EXCESSIVE 1e12f
/* Keeps every sum of weights positive, and the fits well conditioned. */
#define LEAST_WEIGHT 0x1p-16f
/* Floats this large are spaced by one, so adding it rounds to an integer. */
#define ROUNDER 0x1.8p23f

INLINE vf safe_divide(vf a, vf b) { return vf_keep(vf_less(vf_set(NEGLIGIBLE), vf_abs(b)), vf_div(a, b)); }
INLINE vf safe_inverse(vf a) { return safe_divide(vf_set(1.0f), a); }
INLINE vf within_f16(vf a) { return vf_clamp(a, -F16_LARGEST, F16_LARGEST); }
INLINE vf extreme_of(vf low, vf high) { return vf_select(vf_less(high, vf_negate(low)), low, high); }

INLINE Fit select_fit(vi mask, Fit yes, Fit no) {
    return (Fit){vf_select(mask, yes.scale, no.scale), vf_select(mask, yes.offset, no.offset)};
}

/* Lane i of to[j] gets element start + j of the i-th run of 32. */
INLINE void load_sideways(int type, const char *from, int start, int size, vf *to) {
    for (int j = 0; j < size; j += LANES) {
        vi square[LANES];
        for (int i = 0; i < LANES; i++) square[i] = vf_bits(load_floats(type, from, 32 * i + start + j));
        vi_transpose(square);
        for (int i = 0; i < LANES; i++) to[j + i] = vf_of_bits(square[i]);
    }
}

KERNEL void load_importance(const float *importance, int start, int size, SubBlocks *s) {
    load_sideways(TYPE_F32, (const char *)importance, start, size, s->w);
    vi top = vi_set((int32_t)bits_of_float(0x1p-126f));
    for (int i = 0; i < size; i++) top = vi_max(top, vf_bits(s->w[i]));
    s->top_weight = vf_of_bits(top);
    const vf inverse = vf_div(vf_set(1.0f), s->top_weight);
    for (int i = 0; i < size; i++) s->w[i] = vf_fma(s->w[i], inverse, vf_set(LEAST_WEIGHT));
}

/* Returns the bits of each lane's largest magnitude. */
KERNEL vi load_sub_blocks(const Run *run, ptrdiff_t group, int start, int size, SubBlocks *s) {
    FOR_FLOAT_TYPE(run->type, load_sideways, run->from + group * GROUP * float_size(run->type), start, size,
                   s->x);
    vf low = s->x[0], high = s->x[0];
    vi largest = vi_set(0);
    for (int i = 0; i < size; i++) {
        low = vf_min(low, s->x[i]);
        high = vf_max(high, s->x[i]);
        largest = vi_max(largest, vf_magnitude_bits(s->x[i]));
    }
    s->low = low;
    s->high = high;
    s->weighted = run->importance != NULL;
    s->top_weight = vf_set(1.0f);
    if (s->weighted) load_importance(run->importance + group * GROUP, start, size, s);
    return largest;
}

INLINE int searchable_fault(vi largest) {
    return non_finite_fault(largest) | (any_reaches(largest, bits_of_float(EXCESSIVE)) ? FAULT_RANGE : 0);
}

/* Takes each lane's codes four to an integer, and writes them a byte each in the order of the weights. */
INLINE void store_codes(vi packed[LANES], uint8_t codes[GROUP]) {
    vi_transpose(packed);
    for (int i = 0; i < LANES; i++) vf_store(codes + 32 * i, vf_of_bits(packed[i]));
}

INLINE vi four_codes(const vi codes[4]) {
    const vi low = vi_or(codes[0], vi_shift_left(codes[1], 8));
    return vi_or(low, vi_or(vi_shift_left(codes[2], 16), vi_shift_left(codes[3], 24)));
}

/* Maps a value x to x * inverse + shift, and that to a level between two bounds held as ROUNDER's bits. */
typedef struct {
    vf inverse, shift;
    vi lowest, highest;
} Rounding;

INLINE Rounding rounding_by(const Levels *levels, vf inverse, vf shift) {
    const int32_t zero = (int32_t)bits_of_float(ROUNDER);
    return (Rounding){inverse, shift, vi_set(zero + levels->lowest), vi_set(zero + levels->highest)};
}

INLINE Rounding rounding_to(const Levels *levels, Fit fit) {
    const vf inverse = safe_inverse(fit.scale);
    return rounding_by(levels, inverse, vf_negate(vf_mul(fit.offset, inverse)));
}

/* A cubic that is within 0.13 of k + 1 half way between IQ4_LEVELS k and k + 1, and stays between 0 and 16.
 */
INLINE vf iq4_position(vf scaled) {
    const vf v = vf_clamp(scaled, -127.0f, 113.0f);
    const vf quadratic = vf_fma(vf_fma(v, vf_set(-1.493e-6f), vf_set(-1.203e-5f)), v, vf_set(0.08174f));
    return vf_fma(quadratic, v, vf_set(8.404f));
}

INLINE vi nearest_iq4_code(vf scaled) {
    const vi below = vi_min(vf_truncate(vf_sub(iq4_position(scaled), vf_set(0.5f))), vi_set(14));
    const vi twice_middle =
        vi_add(vi_lookup(IQ4_LEVELS, below), vi_lookup(IQ4_LEVELS, vi_add(below, vi_set(1))));
    return vi_sub(below, vf_less(vf_of_int(twice_middle), vf_add(scaled, scaled)));
}

/* Integers clamp faster than floats, and order these as floats would. */
INLINE vi rounded_bits(LevelKind kind, const Rounding *r, vf x) {
    const vf rounded = kind == AFFINE ? vf_add(vf_fma(x, r->inverse, r->shift), vf_set(ROUNDER))
                                      : vf_fma(x, r->inverse, vf_set(ROUNDER));
    return vi_min(vi_max(vf_bits(rounded), r->lowest), r->highest);
}

/* For TABLED, a near tie may go the wrong way, which is good enough to compare scales. */
INLINE vf quick_level(LevelKind kind, const Rounding *r, vf x) {
    if (kind == TABLED)
        return vf_of_int(vi_lookup(IQ4_LEVELS, vf_truncate(iq4_position(vf_mul(x, r->inverse)))));
    return vf_sub(vf_of_bits(rounded_bits(kind, r, x)), vf_set(ROUNDER));
}

INLINE void add_moments(LevelKind kind, int weighted, const SubBlocks *s, int i, vf q, Moments *m) {
    const vf wq = weighted ? vf_mul(s->w[i], q) : q;
    if (kind == AFFINE) m->q = vf_add(m->q, wq);
    m->qq = vf_fma(wq, q, m->qq);
    m->qx = vf_fma(wq, s->x[i], m->qx);
}

INLINE Moments no_moments(void) { return (Moments){vf_zero(), vf_zero(), vf_zero()}; }
INLINE Moments sum_of(Moments a, Moments b) {
    return (Moments){vf_add(a.q, b.q), vf_add(a.qq, b.qq), vf_add(a.qx, b.qx)};
}

/* Each pass keeps two sets of sums, since one would wait on its own latency. */
INLINE Moments moments_pass(LevelKind kind, int weighted, const SubBlocks *s, int size, Rounding r) {
    Moments even = no_moments(), odd = no_moments();
    for (int i = 0; i < size; i += 2) {
        add_moments(kind, weighted, s, i, quick_level(kind, &r, s->x[i]), &even);
        add_moments(kind, weighted, s, i + 1, quick_level(kind, &r, s->x[i + 1]), &odd);
    }
    return sum_of(even, odd);
}

INLINE vf add_error(LevelKind kind, int weighted, const SubBlocks *s, int i, const Rounding *r, Fit fit,
                    vf sum) {
    const vf x = kind == AFFINE ? vf_sub(s->x[i], fit.offset) : s->x[i];
    const vf error = vf_fnma(quick_level(kind == AFFINE ? SYMMETRIC : kind, r, x), fit.scale, x);
    return vf_fma(weighted ? vf_mul(s->w[i], error) : error, error, sum);
}

INLINE vf error_pass(LevelKind kind, int weighted, const SubBlocks *s, const Levels *levels, Fit fit) {
    const Rounding r = rounding_to(levels, fit);
    vf even = vf_zero(), odd = vf_zero();
    for (int i = 0; i < levels->size; i += 2) {
        even = add_error(kind, weighted, s, i, &r, fit, even);
        odd = add_error(kind, weighted, s, i + 1, &r, fit, odd);
    }
    return vf_add(even, odd);
}

INLINE Moments codes_pass(LevelKind kind, int weighted, const SubBlocks *s, const Levels *levels, Fit fit,
                          vi *packed) {
    const Rounding r = rounding_to(levels, fit);
    Moments sums[2] = {no_moments(), no_moments()};
    for (int i = 0; i < levels->size; i += 4) {
        vi codes[4];
        for (int j = 0; j < 4; j++) {
            vf q;
            if (kind == TABLED) {
                codes[j] = nearest_iq4_code(vf_mul(s->x[i + j], r.inverse));
                q = vf_of_int(vi_lookup(IQ4_LEVELS, codes[j]));
            } else {
                const vi bits = rounded_bits(kind, &r, s->x[i + j]);
                codes[j] = vi_sub(bits, r.lowest);
                q = vf_sub(vf_of_bits(bits), vf_set(ROUNDER));
            }
            add_moments(kind, weighted, s, i + j, q, &sums[j % 2]);
        }
        packed[i / 4] = four_codes(codes);
    }
    return sum_of(sums[0], sums[1]);
}

/* Calls pass(kind, weighted, s, ...) with the first two as constants. */
#define FOR_WEIGHTING(pass, kind, s, ...) \
    ((s)->weighted ? pass(kind, 1, s, __VA_ARGS__) : pass(kind, 0, s, __VA_ARGS__))
#define FOR_KIND(pass, kind, s, ...)                                  \
    ((kind) == AFFINE   ? FOR_WEIGHTING(pass, AFFINE, s, __VA_ARGS__) \
     : (kind) == TABLED ? FOR_WEIGHTING(pass, TABLED, s, __VA_ARGS__) \
                        : FOR_WEIGHTING(pass, SYMMETRIC, s, __VA_ARGS__))

/* The weighted squared error of each sub-block under exactly this fit. */
KERNEL vf error_of(const SubBlocks *s, const Levels *levels, Fit fit) {
    return FOR_KIND(error_pass, levels->kind, s, levels, fit);
}

/* Rounds to the nearest levels, and writes size / 4 vectors for store_codes. */
KERNEL Moments round_to_codes(const SubBlocks *s, const Levels *levels, Fit fit, vi *packed) {
    return FOR_KIND(codes_pass, levels->kind, s, levels, fit, packed);
}
