/* Rounds one group. In: a Grid, three counts, then the input arrays. Out: the levels and the scales. */
#include <stdio.h>
#include <stdlib.h>

#include "feedback/group.h"

static void *next(size_t bytes) {
    void *data = malloc(bytes);
    if (!data || fread(data, 1, bytes, stdin) != bytes) exit(1);
    return data;
}

int main(void) {
    Group group = {.grid = *(Grid *)next(sizeof(Grid))};
    const int *counts = next(3 * sizeof(int));
    group.trial_count = (size_t)counts[0], group.columns = (size_t)counts[1], group.rows = (size_t)counts[2];
    const size_t line = group.rows * sizeof(float), weights = group.columns * group.rows;
    group.trials = next(group.trial_count * sizeof(Trial));
    group.weights = next(group.columns * line);
    group.carried = next(group.columns * line);
    group.feedback = next(group.columns * group.columns * sizeof(float));
    group.pivots = next(group.columns * sizeof(float));
    group.units = next(2 * line);
    group.errors = calloc(group.columns, line);
    group.levels = calloc(weights, 1);
    group.scales = calloc(2, line);
    group.loss = calloc(1, line);
    round_group_baseline(&group);
    fwrite(group.levels, 1, weights, stdout);
    fwrite(group.scales, 2, line, stdout);
    return 0;
}
