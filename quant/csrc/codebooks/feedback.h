/* Error feedback within a group, an octet at a time. Each lane holds a row.
 *
 * An octet's codeword is chosen under the diagonal of its block of the Hessian. Its loss is taken under the
 * whole block, and the scale is chosen by that.
 *
 * The nearest codeword is shorter than its target, on average. Such errors do not cancel as noise does: they
 * add up over a model's matrices. So codewords are chosen for stretched targets, and the part of an error
 * that lies along the target counts extra in the choice of a scale.
 */

/* The group's columns in eight rows, the diagonal, the root times the targets, and what shrinkage costs. */
typedef struct {
    vf targets[LARGEST_GROUP], w[LARGEST_GROUP], rooted[LARGEST_GROUP], unit, shrinkage_cost;
} Rows;

typedef struct {
    Code codes[LARGEST_GROUP / OCTET];
    vf values[LARGEST_GROUP], loss, cost;
} Attempt;

/* A `choice` is twice the stored scale, plus one for a shift downwards. */
KERNEL void attempt(const Codebook *book, const Group *group, const Rows *rows, vi choice, int length,
                    Attempt *a) {
    const int size = book->group;
    const vf scale = vf_mul(multiple_of(vf_of_int(vi_shift_right(choice, 1))), rows->unit);
    const vf inverse = safe_divide(vf_set(book->stretch), scale);
    const vi down = vi_equal(vi_and(choice, vi_set(1)), vi_set(1));
    vf errors[LARGEST_GROUP], loss = vf_zero(), along = vf_zero();
    for (int at = 0; at < size; at += OCTET) {
        vf moved[OCTET], wanted[OCTET], levels[OCTET];
        for (int i = 0; i < OCTET; i++) moved[i] = rows->targets[at + i];
        for (int j = 0; j < at; j++) {
            for (int i = 0; i < OCTET; i++)
                moved[i] = vf_fma(vf_set(group->feedback[(at + i) * size + j]), errors[j], moved[i]);
        }
        for (int i = 0; i < OCTET; i++) wanted[i] = moved[i];
        Located found;
        locate(book, wanted, inverse, down, 1, &found);
        a->codes[at / OCTET] = nearest(book, &found, wanted, rows->w + at, length, levels);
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
            along = vf_fma(term, rows->rooted[at + i], along);
        }
    }
    a->loss = loss;
    a->cost = vf_fma(vf_mul(along, rows->shrinkage_cost), along, loss);
}

/* Tries the stored scales around the likely one, on the start of the shortlists. */
KERNEL vi choose_scale(const Codebook *book, const Group *group, const Rows *rows) {
    const int trials = book->feedback_trials;
    const vf likely = vf_scale(likely_scale(book, rows->targets, rows->w), book->stretch);
    const vf start = vf_sub(unrounded_scale(likely, rows->unit), vf_set(0.5f * (float)(trials - 1)));
    const vi first = vi_min(vf_truncate(stored_scale(book, start)), vi_set(book->top_scale + 1 - trials));
    Best best = {vf_set(INFINITY), vi_set(0)};
    for (int i = 0; i < trials; i++) {
        for (int down = 0; down <= (book->signs == GROUP_SHIFT); down++) {
            const vi choice = vi_add(vi_shift_left(first, 1), vi_set(2 * i + down));
            Attempt a;
            attempt(book, group, rows, choice, book->quick, &a);
            consider(&best, a.cost, choice);
        }
    }
    return best.word;
}

KERNEL void load_rows(const Codebook *book, const Group *group, ptrdiff_t row, Rows *rows) {
    const int size = book->group;
    vf energy = vf_set(0x1p-100f);
    for (int i = 0; i < size; i++) {
        rows->targets[i] = vf_load(group->targets + i * group->rows + row);
        vf sum = vf_zero();
        for (int j = 0; j <= i; j++) sum = vf_fma(vf_set(group->root[i * size + j]), rows->targets[j], sum);
        rows->rooted[i] = sum;
        energy = vf_fma(sum, sum, energy);
    }
    rows->shrinkage_cost = vf_div(vf_set(book->shrinkage_cost), energy);
    rows->unit = vf_scale(vf_load(group->units + row), book->gain);
}

/* Each column's squared length within its octet's block of the root, as a share of the largest. */
INLINE void diagonal_of(const float *root, int size, vf *w) {
    float diagonal[LARGEST_GROUP] = {0}, top = 0x1p-126f;
    for (int j = 0; j < size; j++) {
        for (int i = j; i < (j / OCTET + 1) * OCTET; i++)
            diagonal[j] += root[i * size + j] * root[i * size + j];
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
        load_rows(book, group, row, &rows);
        const vi choice = choose_scale(book, group, &rows);
        Attempt best;
        attempt(book, group, &rows, choice, book->listed, &best);
        for (int i = 0; i < size; i++) vf_store(group->values + i * apart + row, best.values[i]);
        for (int i = 0; i < octets; i++) {
            vi_store(group->codes + i * apart + row, best.codes[i].words);
            vi_store(group->codes + (octets + i) * apart + row, best.codes[i].signs);
        }
        vi_store(group->scales + row, vi_shift_right(choice, 1));
        vf_store(group->loss + row, best.loss);
    }
}
