/* The nearest codeword under a weight for each coordinate, for a separate octet in each lane.
 *
 * Coarsely rounded magnitudes name a cell, whose shortlist has the codewords nearest to its middle. Those are
 * scored against the magnitudes themselves, each with the cheapest change of sign that parity would ask of
 * it.
 */

/* Below this a value counts as zero: no f16 scale could show it, and its inverse might overflow. */
#define NEGLIGIBLE 1e-15f
/* Floats this large are spaced by one, so adding it rounds to an integer. */
#define ROUNDER 0x1.8p23f
/* Codewords scored at once, to share the loads and hide the latency. */
#define ABREAST 4

typedef struct {
    vi words, signs;
} Code;

typedef struct {
    vf score;
    vi word;
} Best;

/* What a scan finds beside the best word: nothing, the best if one sign must be wrong, or the best when
 * shifted downwards (the first is then shifted upwards). */
typedef enum { ALONE, WITH_FLIP, WITH_SHIFTS } Scan;

INLINE vf safe_divide(vf a, vf b) { return vf_keep(vf_less(vf_set(NEGLIGIBLE), vf_abs(b)), vf_div(a, b)); }
INLINE vf nearest_integer(vf a) { return vf_sub(vf_add(a, vf_set(ROUNDER)), vf_set(ROUNDER)); }
INLINE vi vi_select(vi mask, vi yes, vi no) {
    return vf_bits(vf_select(mask, vf_of_bits(yes), vf_of_bits(no)));
}
INLINE vi vi_load(const void *from) { return vf_bits(vf_load(from)); }
INLINE void vi_store(void *to, vi a) { vf_store(to, vf_of_bits(a)); }

INLINE void consider(Best *best, vf score, vi word) {
    best->word = vi_select(vf_less(score, best->score), word, best->word);
    best->score = vf_min(score, best->score);
}

/* A codeword's shortlist in each lane: its offset in the table, and its first batch of words in pairs. */
typedef struct {
    int32_t offsets[LANES];
    vi pairs[BATCH / 2];
} Shortlist;

/* An octet on the scale where the levels are 0, 1, 2 and so on, and its codewords' shortlists. */
typedef struct {
    vf ranks[OCTET];
    Shortlist lists[2];
    vi down;
} Located;

INLINE vf shift_of(vi down) { return vf_select(down, vf_set(-SHIFT), vf_set(SHIFT)); }

/* Clamping turns even a NaN into a bin. */
INLINE void find_shortlist(int size, const Codebook *book, const vf *ranks, Shortlist *list) {
    const vf bins = vf_set((float)book->bins);
    vf cell = vf_zero();
    for (int i = 0; i < size; i++) {
        const vf bin = vf_clamp(vf_scale(ranks[i], book->bins_per_step), 0, (float)book->bins - 1);
        cell = vf_fma(cell, bins, nearest_integer(bin));
    }
    vi_store(list->offsets, vf_truncate(vf_scale(cell, BATCH * sizeof(uint16_t))));
    vi_gather_fours((const char *)shortlists(book), list->offsets, list->pairs);
}

/* The first half of a search for `x * inverse`, for `count` octets, whose waits for the table then overlap.
 * `down` is the direction of a shift that the whole group shares. */
KERNEL void locate(const Codebook *restrict book, const vf *restrict x, vf inverse, vi down, int count,
                   Located *restrict found) {
    const vi kept_bits = vi_set(book->signs >= GROUP_SHIFT ? -1 : FLOAT_MAGNITUDE);
    const vf per_step = vf_scale(inverse, 1 / book->step);
    vf zero = vf_set(-book->lowest / book->step);
    if (book->signs == GROUP_SHIFT) zero = vf_sub(zero, shift_of(down));
    for (; count > 0; count--, x += OCTET, found++) {
        found->down = down;
        for (int i = 0; i < OCTET; i++)
            found->ranks[i] = vf_fma(vf_of_bits(vi_and(vf_bits(x[i]), kept_bits)), per_step, zero);
        if (book->size == OCTET) find_shortlist(OCTET, book, found->ranks, found->lists);
        else
            for (int part = 0; part < 2; part++)
                find_shortlist(4, book, found->ranks + 4 * part, found->lists + part);
    }
}

/* A score is the weighted squared error less a constant. A word's fields are masked but not shifted, and the
 * coefficients make up for their places. */
INLINE void scan(int size, Scan kind, const Codebook *book, const vf *ranks, const Shortlist *list,
                 const vf *w, int length, Best best[2]) {
    const int width = 16 / size;
    const float above_zero = book->lowest / book->step;
    vf square[OCTET], linear[OCTET], slope[OCTET], base[OCTET], pull = vf_zero();
    for (int i = 0; i < size; i++) {
        const float place = 1.0f / (float)(1 << width * i);
        const vf placed = vf_scale(w[i], place);
        square[i] = vf_scale(placed, place);
        linear[i] = vf_mul(placed, vf_scale(ranks[i], -2));
        if (kind == WITH_FLIP) {
            const vf flip = vf_mul(w[i], vf_fma(ranks[i], vf_set(4), vf_set(4 * above_zero)));
            slope[i] = vf_scale(flip, place);
            base[i] = vf_scale(flip, above_zero);
        } else if (kind == WITH_SHIFTS) {
            slope[i] = placed;
            pull = vf_fnma(w[i], ranks[i], pull);
        }
    }

    Best first = {vf_set(INFINITY), vi_set(0)}, second = first;
    for (int done = 0; done < length; done += BATCH) {
        vi later[BATCH / 2];
        if (done)
            vi_gather_fours((const char *)(shortlists(book) + done * book->cells), list->offsets, later);
        const vi *pairs = done ? later : list->pairs;
        for (int at = 0; at < BATCH && done + at < length; at += ABREAST) {
            vi words[ABREAST];
            vf scores[ABREAST], extras[ABREAST];
            for (int c = 0; c < ABREAST; c++) {
                words[c] = vi_shift_right(pairs[at / 2 + c / 2], c % 2 * 16);
                scores[c] = vf_zero();
                extras[c] = kind == WITH_FLIP ? vf_set(INFINITY) : pull;
            }
            for (int i = 0; i < size; i++) {
                const vi field = vi_set(((1 << width) - 1) << width * i);
                for (int c = 0; c < ABREAST; c++) {
                    const vf rank = vf_of_int(vi_and(words[c], field));
                    scores[c] = vf_fma(vf_fma(rank, square[i], linear[i]), rank, scores[c]);
                    if (kind == WITH_FLIP) extras[c] = vf_min(extras[c], vf_fma(rank, slope[i], base[i]));
                    if (kind == WITH_SHIFTS) extras[c] = vf_fma(rank, slope[i], extras[c]);
                }
            }
            for (int c = 0; c < ABREAST; c++) {
                const vf twice = vf_set(2 * SHIFT);
                consider(&first, kind == WITH_SHIFTS ? vf_fma(extras[c], twice, scores[c]) : scores[c],
                         words[c]);
                if (kind == WITH_FLIP) consider(&second, vf_add(scores[c], extras[c]), words[c]);
                if (kind == WITH_SHIFTS) consider(&second, vf_fnma(extras[c], twice, scores[c]), words[c]);
            }
        }
    }
    best[0] = (Best){first.score, vi_and(first.word, vi_set(0xffff))};
    best[1] = (Best){second.score, vi_and(second.word, vi_set(0xffff))};
}

INLINE vf level_in(int size, const Codebook *book, vi words, int i) {
    const int width = 16 / size;
    return vf_of_int(
        vi_lookup(book->levels, vi_and(vi_shift_right(words, width * i), vi_set((1 << width) - 1))));
}

INLINE Code nearest_signed(int size, Scan kind, const Codebook *book, const Located *at, const vf *x,
                           const vf *w, int length, vf *levels) {
    Best best[2][2];
    for (int part = 0; part < OCTET / size; part++)
        scan(size, kind, book, at->ranks + part * size, at->lists + part, w + part * size, length,
             best[part]);
    vi minus[OCTET], odd = vi_set(0);
    for (int i = 0; i < OCTET; i++) {
        minus[i] = vf_less(x[i], vf_zero());
        odd = vi_xor(odd, minus[i]);
    }

    Code code = {best[0][0].word, vi_set(0)};
    if (size == OCTET) {
        if (kind == WITH_FLIP) code.words = vi_select(odd, best[0][1].word, code.words);
    } else {
        vi high = best[1][0].word;
        if (kind == WITH_FLIP) {
            const vi in_low = vf_less(vf_add(best[0][1].score, best[1][0].score),
                                      vf_add(best[0][0].score, best[1][1].score));
            code.words = vi_select(vi_and(odd, in_low), best[0][1].word, code.words);
            high = vi_select(vi_and(odd, vi_xor(in_low, odd)), best[1][1].word, high);
        }
        code.words = vi_or(code.words, vi_shift_left(high, 16));
    }

    Best flip = {vf_set(INFINITY), vi_set(1)};
    for (int i = 0; i < OCTET; i++) {
        levels[i] = level_in(size, book, code.words, i);
        code.signs = vi_or(code.signs, vi_and(minus[i], vi_set(1 << i)));
        if (kind == WITH_FLIP) consider(&flip, vf_mul(vf_mul(w[i], vf_abs(x[i])), levels[i]), vi_set(1 << i));
    }
    if (kind == WITH_FLIP) code.signs = vi_xor(code.signs, vi_and(odd, flip.word));
    for (int i = 0; i < OCTET; i++) {
        const vi sign = vi_and(vi_shift_left(code.signs, 31 - i), vi_set(FLOAT_SIGN));
        levels[i] = vf_of_bits(vi_xor(vf_bits(levels[i]), sign));
    }
    return code;
}

INLINE Code nearest_shifted(Scan kind, const Codebook *book, const Located *at, const vf *w, int length,
                            vf *levels) {
    Best best[2];
    scan(OCTET, kind, book, at->ranks, at->lists, w, length, best);
    vi down = at->down;
    if (kind == WITH_SHIFTS) {
        down = vf_less(best[1].score, best[0].score);
        best[0].word = vi_select(down, best[1].word, best[0].word);
    }
    for (int i = 0; i < OCTET; i++)
        levels[i] = vf_add(level_in(OCTET, book, best[0].word, i), shift_of(down));
    return (Code){best[0].word, vi_and(down, vi_set(1))};
}

/* The second half: the best code among the first `length` of each shortlist, and its signed levels. */
KERNEL Code nearest(const Codebook *book, const Located *restrict at, const vf *restrict x,
                    const vf *restrict w, int length, vf *restrict levels) {
    if (book->signs == GROUP_SHIFT) return nearest_shifted(ALONE, book, at, w, length, levels);
    if (book->signs == OCTET_SHIFT) return nearest_shifted(WITH_SHIFTS, book, at, w, length, levels);
    if (book->signs == EVEN_SIGNS) {
        return book->size == OCTET ? nearest_signed(OCTET, WITH_FLIP, book, at, x, w, length, levels)
                                   : nearest_signed(4, WITH_FLIP, book, at, x, w, length, levels);
    }
    return book->size == OCTET ? nearest_signed(OCTET, ALONE, book, at, x, w, length, levels)
                               : nearest_signed(4, ALONE, book, at, x, w, length, levels);
}

/* Where to start looking for a group's scale. The root of sum(x^4) / sum(x^2) follows the spread of ordinary
 * weights, and the size of a lone outlier. All count for something, so that none is clipped away. */
KERNEL vf likely_scale(const Codebook *book, const vf *x, const vf *w) {
    vf largest = vf_zero(), total = vf_zero(), second = vf_zero(), fourth = vf_zero();
    for (int i = 0; i < book->group; i++) {
        largest = vf_max(largest, vf_abs(x[i]));
        total = vf_add(total, w[i]);
    }
    const vf inverse = safe_divide(vf_set(1), largest), least = vf_scale(total, 0.1f / (float)book->group);
    for (int i = 0; i < book->group; i++) {
        const vf relative = vf_mul(x[i], inverse), square = vf_mul(relative, relative);
        const vf weighted = vf_mul(vf_add(w[i], least), square);
        second = vf_add(second, weighted);
        fourth = vf_fma(weighted, square, fourth);
    }
    return vf_mul(vf_sqrt(safe_divide(fourth, second)), vf_scale(largest, 1 / book->usual_level));
}

/* A stored scale k stands for 2k + 1 units. */
INLINE vf multiple_of(vf stored) { return vf_fma(stored, vf_set(2), vf_set(1)); }
INLINE vf unrounded_scale(vf scale, vf unit) {
    return vf_fma(safe_divide(scale, unit), vf_set(0.5f), vf_set(-0.5f));
}
INLINE vf stored_scale(const Codebook *book, vf unrounded) {
    return nearest_integer(vf_clamp(unrounded, 0, (float)book->top_scale));
}
