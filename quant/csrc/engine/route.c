#include "route.h"

#include <math.h>

bool routing_is_valid(const routing *rule) {
    return rule->experts <= INT32_MAX && rule->groups >= 1 && rule->experts % rule->groups == 0 &&
           rule->groups_used >= 1 && rule->groups_used <= rule->groups && rule->used >= 1 &&
           rule->used <= rule->experts / rule->groups * rule->groups_used;
}

/* The index of the largest key, which is then struck out. NaN marks a key that is out of the running. */
static size_t take_best(float *keys, size_t count) {
    size_t best = 0;
    while (best + 1 < count && isnan(keys[best])) best++;
    float largest = keys[best];
    for (size_t i = best + 1; i < count; i++) {
        if (keys[i] > largest) {
            largest = keys[i];
            best = i;
        }
    }
    keys[best] = NAN;
    return best;
}

/* A group counts for the sum of its two best scores. */
static void strike_weak_groups(const routing *rule, float *keys, float *group_keys) {
    size_t size = rule->experts / rule->groups;
    for (size_t group = 0; group < rule->groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (const float *key = keys + group * size; key < keys + (group + 1) * size; key++) {
            second = fmaxf(second, fminf(first, *key));
            first = fmaxf(first, *key);
        }
        group_keys[group] = size > 1 ? first + second : first;
    }
    for (size_t kept = 0; kept < rule->groups_used; kept++) take_best(group_keys, rule->groups);
    for (size_t expert = 0; expert < rule->experts; expert++)
        if (!isnan(group_keys[expert / size])) keys[expert] = NAN;
}

static void score(const routing *rule, const float *logits, float largest, float *scores) {
    double sum = 0;
    for (size_t i = 0; i < rule->experts; i++) {
        scores[i] = rule->sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - largest);
        sum += scores[i];
    }
    for (size_t i = 0; !rule->sigmoid && i < rule->experts; i++) scores[i] /= (float)sum;
}

bool route(const routing *rule, const float *logits, size_t tokens, int32_t *ids, float *weights, float *work) {
    float *scores = work, *keys = work + rule->experts, *group_keys = work + 2 * rule->experts;
    /* Logits rank as their softmax does, and still differ where it has underflowed. */
    bool rank_logits = !rule->sigmoid && !rule->bias && rule->groups == 1;
    for (; tokens; tokens--, logits += rule->experts, ids += rule->used, weights += rule->used) {
        float largest = -INFINITY;
        for (size_t i = 0; i < rule->experts; i++) {
            if (!(logits[i] < INFINITY)) return false;
            if (logits[i] > largest) largest = logits[i];
        }
        if (largest == -INFINITY) return false;

        score(rule, logits, largest, scores);
        for (size_t i = 0; i < rule->experts; i++)
            keys[i] = rank_logits ? logits[i] : scores[i] + (rule->bias ? rule->bias[i] : 0);
        if (rule->groups > 1) strike_weak_groups(rule, keys, group_keys);

        double sum = 0;
        for (size_t slot = 0; slot < rule->used; slot++) {
            ids[slot] = (int32_t)take_best(keys, rule->experts);
            sum += scores[ids[slot]];
        }
        double factor = rule->normalize && sum > 0 ? rule->scale / sum : rule->scale;
        for (size_t slot = 0; slot < rule->used; slot++) weights[slot] = (float)(scores[ids[slot]] * factor);
    }
    return true;
}
