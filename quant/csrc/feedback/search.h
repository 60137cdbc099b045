/* The search, as plain loops over lanes that the compiler vectorizes. Included once an instruction set.

   Every trial scale is judged by really rounding the group with feedback, since the residuals that
   count depend on the errors made on the way. */
#include <math.h>
#include <string.h>

#include "group.h"

#define EACH_LANE for (int l = 0; l < LANES; l++)

typedef float Lanes[LANES];

typedef struct {
    Lanes scale, offset;
} Choice;

typedef struct {
    Lanes weights[MAX_GROUP], targets[MAX_GROUP], errors[MAX_GROUP], levels[MAX_GROUP];
    Choice unit;
} Tile;

static const float UNEVEN[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

static inline float smaller(float a, float b) { return a < b ? a : b; }
static inline float larger(float a, float b) { return a > b ? a : b; }

/* A NaN comes out as `low`, so the result is always safe to cast. */
static inline float nearest_within(float x, float low, float high) {
    const float shift = 12582912.0f;
    return smaller(larger((x + shift) - shift, low), high);
}

/* Adding a number 2^13 times larger pushes out the bits that f16 lacks. */
static inline float nearest_f16(float x) {
    uint32_t bits;
    float binade;
    memcpy(&bits, &x, sizeof bits);
    bits &= 0x7f800000u;
    memcpy(&binade, &bits, sizeof bits);
    float shift = larger(binade, 6.103515625e-5f) * 12288.0f;
    return (x + shift) - shift;
}

/* Zero for a scale of zero, without a branch. Scales are f16 multiples, so never near 1e-30. */
static inline float reciprocal(float x) { return x / (x * x + 1e-30f); }

static inline void gather_feedback(const Group *g, const Tile *t, size_t k, float *restrict target) {
    Lanes sum;
    const float *shares = g->feedback + k * g->columns;
    EACH_LANE sum[l] = t->targets[k][l];
    for (size_t j = 0; j < k; j++) {
        float share = shares[j];
        EACH_LANE sum[l] += share * t->errors[j][l];
    }
    EACH_LANE target[l] = sum[l];
}

static void round_with(const Group *g, Tile *restrict t, const Choice *restrict c, float *restrict loss) {
    const float lowest = (float)g->grid.lowest, highest = (float)g->grid.highest;
    Lanes inverse, target;
    EACH_LANE inverse[l] = reciprocal(c->scale[l]), loss[l] = 0;
    for (size_t k = 0; k < g->columns; k++) {
        gather_feedback(g, t, k, target);
        if (g->grid.uneven) {
            Lanes x, level;
            EACH_LANE x[l] = target[l] * inverse[l], level[l] = UNEVEN[0];
            for (int i = 1; i < 16; i++) {
                float edge = 0.5f * (UNEVEN[i - 1] + UNEVEN[i]), above = UNEVEN[i];
                EACH_LANE level[l] = larger(level[l], x[l] > edge ? above : -127.0f);
            }
            EACH_LANE t->levels[k][l] = level[l];
        } else {
            EACH_LANE t->levels[k][l] = nearest_within((target[l] + c->offset[l]) * inverse[l], lowest, highest);
        }
        float pivot = g->pivots[k];
        EACH_LANE {
            float value = c->scale[l] * t->levels[k][l] - c->offset[l], residual = target[l] - value;
            t->errors[k][l] = t->weights[k][l] - value;
            loss[l] += pivot * residual * residual;
        }
    }
}

/* The grid that just spans what the group would hold if it need not round. */
static void spanning_choice(const Group *g, Tile *restrict t, Choice *restrict c) {
    Lanes low, high, target;
    EACH_LANE low[l] = INFINITY, high[l] = -INFINITY;
    for (size_t k = 0; k < g->columns; k++) {
        gather_feedback(g, t, k, target);
        EACH_LANE {
            t->errors[k][l] = t->weights[k][l] - target[l];
            low[l] = smaller(low[l], target[l]);
            high[l] = larger(high[l], target[l]);
        }
    }
    const float lowest = (float)g->grid.lowest, highest = (float)g->grid.highest;
    if (g->grid.has_offset) {
        if (g->grid.integer_scales) EACH_LANE low[l] = smaller(low[l], 0);
        EACH_LANE c->scale[l] = (high[l] - low[l]) / highest, c->offset[l] = -low[l];
    } else {
        const float farthest = highest > -lowest ? highest : lowest;
        EACH_LANE c->scale[l] = (high[l] > -low[l] ? high[l] : low[l]) / farthest, c->offset[l] = 0;
    }
}

static void snap(const Grid *grid, const float *restrict unit, int least, float *restrict x) {
    const float low = (float)least, high = (float)grid->scale_max;
    if (grid->integer_scales) {
        EACH_LANE x[l] = unit[l] * nearest_within(x[l] * reciprocal(unit[l]), low, high);
    } else {
        EACH_LANE x[l] = nearest_f16(x[l]);
    }
}

static void propose(const Grid *grid, Trial trial, const Choice *unit, const Choice *centre, Choice *restrict c) {
    float sign = !grid->has_offset && trial.offset_steps != 0 ? -1.0f : 1.0f;
    EACH_LANE {
        float size = fabsf(centre->scale[l]);
        size += trial.scale_steps * larger(trial.scale_share * size, fabsf(unit->scale[l]));
        c->scale[l] = sign * copysignf(size, centre->scale[l]);
        c->offset[l] = 0;
    }
    snap(grid, unit->scale, grid->scale_min, c->scale);
    if (!grid->has_offset) return;
    /* A changed scale keeps the middle of the grid in place. */
    const float half = 0.5f * (float)grid->highest;
    EACH_LANE {
        float step = larger(trial.offset_share * centre->scale[l], unit->offset[l]);
        c->offset[l] = centre->offset[l] + half * (c->scale[l] - centre->scale[l]) + trial.offset_steps * step;
    }
    snap(grid, unit->offset, 0, c->offset);
}

static void round_tile(const Group *g, size_t row) {
    Tile t;
    Choice centre, tried, best;
    Lanes loss, least;
    for (size_t k = 0; k < g->columns; k++) {
        const float *weights = g->weights + k * g->rows + row, *carried = g->carried + k * g->rows + row;
        EACH_LANE t.weights[k][l] = weights[l], t.targets[k][l] = weights[l] + carried[l];
    }
    memcpy(t.unit.scale, g->units + row, sizeof(Lanes));
    memcpy(t.unit.offset, g->units + g->rows + row, sizeof(Lanes));
    spanning_choice(g, &t, &centre);

    for (size_t i = 0; i < g->trial_count; i++) {
        if (i && g->trials[i].recentre != 0) centre = best;
        propose(&g->grid, g->trials[i], &t.unit, &centre, &tried);
        round_with(g, &t, &tried, loss);
        if (i == 0) {
            best = tried;
            memcpy(least, loss, sizeof least);
        }
        EACH_LANE {
            float scale = tried.scale[l], offset = tried.offset[l], kept = best.scale[l], held = best.offset[l];
            int better = loss[l] < least[l];
            best.scale[l] = better ? scale : kept;
            best.offset[l] = better ? offset : held;
        }
        EACH_LANE least[l] = smaller(loss[l], least[l]);
    }

    round_with(g, &t, &best, loss);
    for (size_t k = 0; k < g->columns; k++) {
        int8_t *levels = g->levels + k * g->rows + row;
        memcpy(g->errors + k * g->rows + row, t.errors[k], sizeof(Lanes));
        EACH_LANE levels[l] = (int8_t)t.levels[k][l];
    }
    memcpy(g->scales + row, best.scale, sizeof(Lanes));
    memcpy(g->scales + g->rows + row, best.offset, sizeof(Lanes));
    EACH_LANE g->loss[row + l] += loss[l];
}

void ROUND_GROUP(const Group *group) {
    for (size_t row = 0; row < group->rows; row += LANES) round_tile(group, row);
}
