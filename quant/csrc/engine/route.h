/* From router logits to each token's experts and their weights. */
#ifndef ENGINE_ROUTE_H
#define ENGINE_ROUTE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    size_t experts, used;
    /* With more than one group, only the experts of the best `groups_used` may be chosen. */
    size_t groups, groups_used;
    bool sigmoid, normalize;
    float scale;
    /* NULL, or added to the scores for choosing but not for weighting. */
    const float *bias;
} routing;

bool routing_is_valid(const routing *rule);
/* Fills [tokens, used] ids and weights, best first; ties go to the lower id. `work` holds 3 * experts floats.
   False if a logit is NaN or +inf, or all of a token's are -inf. */
bool route(const routing *rule, const float *logits, size_t tokens, int32_t *ids, float *weights, float *work);

#endif
