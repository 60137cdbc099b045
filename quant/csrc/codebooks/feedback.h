/* Error feedback within a group, an octet at a time. Each lane holds a row.
 *
 * An octet's codeword is chosen under the diagonal of its block of the Hessian. Its loss is taken under the
 * whole block, and the scale is chosen by that.
 */

/* The group's columns in eight rows, and the diagonal. */
typedef struct {
    vf targets[LARGEST_GROUP], w[LARGEST_GROUP], unit;
} Rows;

typedef struct {
    Code codes[LARGEST_GROUP / OCTET];
    vf values[LARGEST_GROUP], loss;
} Attempt;

/* A `choice` is twice the stored scale, plus one for a shift downwards. */
KERNEL void attempt(const Codebook *book, const Group *group, const Rows *rows, vi choice, int length,
                    Attempt *a) {
    const int size = book->group;
    const vf scale = vf_mul(multiple_of(vf_of_int(vi_shift_right(choice, 1))), rows->unit);
    const vf inverse = safe_divide(vf_set(1), scale);
    const vi down = vi_equal(vi_and(choice, vi_set(1)), vi_set(1));
    vf errors[LARGEST_GROUP], loss = vf_zero();
    for (int at = 0; at < size; at += OCTET) {
        vf moved[OCTET], wanted[OCTET], levels[OCTET];
        for (int i = 0; i < OCTET; i++) moved[i] = rows->targets[at + i];
        for (int j = 0; j < at; j++) {
            for (int i = 0; i < OCTET; i++)
                moved[i] = vf_fma(vf_set(group->feedback[(at + i) * size + j]), errors[j], moved[i]);
        }
        for (int i = 0; i < OCTET; i++) wanted[i] = moved[i];
        a->codes[at / OCTET] = nearest(book, wanted, rows->w + at, inverse, down, length, levels);
        vf left[OCTET];
        for (int i = 0; i < OCTET; i++) {
            a->values[at + i] = vf_mul(levels[i], scale);
            errors[at + i] = vf_sub(rows->targets[at + i], a->values[at + i]);
            left[i] = vf_sub(wanted[i], a->values[at + i]);
        }
        for (int i = 0; i < OCTET; i++) {
            const float *root = group->root + (at + i) * size + at;
            vf term = vf_zero();
            for (int j = 0; j <= i; j++) term = vf_fma(vf_set(root[j]), left[j], term);
            loss = vf_fma(term, term, loss);
        }
    }
    a->loss = loss;
}

/* Keeps the best choices in order. */
INLINE void rank_choice(Best *finalists, int count, Best entrant) {
    for (int i = 0; i < count; i++) {
        const vi better = vf_less(entrant.score, finalists[i].score);
        const Best held = finalists[i];
        consider(&finalists[i], entrant.score, entrant.word);
        entrant = (Best){vf_select(better, held.score, entrant.score), vi_select(better, held.word, entrant.word)};
    }
}

/* Tries the stored scales around the likely one, on the start of the shortlists. */
KERNEL void find_finalists(const Codebook *book, const Group *group, const Rows *rows, Best *finalists) {
    const vf likely = unrounded_scale(likely_scale(book, rows->targets, rows->w), rows->unit);
    const vf start = stored_scale(book, vf_sub(likely, vf_set(0.5f * (float)(group->trials - 1))));
    const vi first = vi_min(vf_truncate(start), vi_set(book->top_scale + 1 - group->trials));
    for (int i = 0; i < group->finalists; i++) finalists[i] = (Best){vf_set(INFINITY), vi_set(0)};
    for (int i = 0; i < group->trials; i++) {
        for (int down = 0; down <= (book->signs == GROUP_SHIFT); down++) {
            const vi choice = vi_add(vi_shift_left(first, 1), vi_set(2 * i + down));
            Attempt a;
            attempt(book, group, rows, choice, book->trial_length, &a);
            rank_choice(finalists, group->finalists, (Best){a.loss, choice});
        }
    }
}

/* Each column's squared length within its octet's block of the root, as a share of the largest. */
INLINE void diagonal_of(const float *root, int size, vf *w) {
    float diagonal[LARGEST_GROUP] = {0}, top = 0x1p-126f;
    for (int j = 0; j < size; j++) {
        for (int i = j; i < (j / OCTET + 1) * OCTET; i++) diagonal[j] += root[i * size + j] * root[i * size + j];
        top = fmaxf(top, diagonal[j]);
    }
    for (int j = 0; j < size; j++) w[j] = vf_set(diagonal[j] / top + LEAST_WEIGHT);
}

KERNEL void round_group(const Codebook *book, const Group *group) {
    const int size = book->group, octets = size / OCTET;
    const ptrdiff_t apart = group->rows;
    Rows rows;
    diagonal_of(group->root, size, rows.w);
    for (ptrdiff_t row = 0; row < group->rows; row += LANES) {
        for (int i = 0; i < size; i++) rows.targets[i] = vf_load(group->targets + i * apart + row);
        rows.unit = vf_scale(vf_load(group->units + row), book->gain);
        Best finalists[MOST_FINALISTS];
        find_finalists(book, group, &rows, finalists);

        Attempt best, other;
        vi choice = finalists[0].word;
        attempt(book, group, &rows, choice, book->listed, &best);
        for (int f = 1; f < group->finalists; f++) {
            attempt(book, group, &rows, finalists[f].word, book->listed, &other);
            const vi better = vf_less(other.loss, best.loss);
            choice = vi_select(better, finalists[f].word, choice);
            best.loss = vf_min(other.loss, best.loss);
            for (int i = 0; i < size; i++) best.values[i] = vf_select(better, other.values[i], best.values[i]);
            for (int i = 0; i < octets; i++) {
                best.codes[i].words = vi_select(better, other.codes[i].words, best.codes[i].words);
                best.codes[i].signs = vi_select(better, other.codes[i].signs, best.codes[i].signs);
            }
        }

        for (int i = 0; i < size; i++) vf_store(group->values + i * apart + row, best.values[i]);
        for (int i = 0; i < octets; i++) {
            vi_store(group->codes + i * apart + row, best.codes[i].words);
            vi_store(group->codes + (octets + i) * apart + row, best.codes[i].signs);
        }
        vi_store(group->scales + row, vi_shift_right(choice, 1));
        vf_store(group->loss + row, best.loss);
    }
}
