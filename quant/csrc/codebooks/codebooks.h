/* What the codebook kernels offer to the Python module and to the test driver. */
#ifndef GGUFSMITH_CODEBOOKS_H
#define GGUFSMITH_CODEBOOKS_H

#include <stddef.h>
#include <stdint.h>

#include "cpu.h"

#define BLOCK 256
/* Weights that share a byte of signs: one codeword of 8, or two of 4. */
#define OCTET 8
#define LARGEST_GROUP 32
/* Shortlists are read this many codewords at a time. */
#define BATCH 8

enum { FAULT_NON_FINITE = 1, FAULT_RANGE = 2 };

/* Codewords are magnitudes with any signs or an even number of minuses. Or they are signed, and all their
 * levels move up or down by SHIFT, with one direction for each group or for each octet. */
enum { FREE_SIGNS, EVEN_SIGNS, GROUP_SHIFT, OCTET_SHIFT };
#define SHIFT 0.125f

/* A weight is d * gain * (2 * scale + 1) * level, with an f16 d for the block and a scale for the group.
 * A "word" is a codeword in 16 bits: the rank of each of its levels, in fields of equal width.
 * quant/codebooks.py builds this, and the tables that follow it in memory. */
typedef struct {
    int32_t type, block_bytes, size, group, signs, top_scale, codewords;
    /* A cell is a bin for each weight of a codeword, and its shortlist the `listed` words nearest to it. */
    int32_t bins, cells, listed;
    /* Scales are compared on the first `quick` words of each. The rest is as in the type's record. */
    int32_t quick, trials, feedback_trials;
    float gain;
    /* Searches take the levels to be evenly spaced, which they nearly are. */
    float lowest, step;
    float bins_per_step;
    float usual_level, trial_ratio, restored, stretch, shrinkage_cost;
    int8_t levels[24]; /* with room to spare, so that no batch of a shortlist spans two cache lines */
} Codebook;

#define WORDS 65536
static inline const float *levels_by_index(const Codebook *book) { return (const float *)(book + 1); }
static inline const uint16_t *index_by_word(const Codebook *book) {
    return (const uint16_t *)(levels_by_index(book) + book->codewords * book->size);
}
/* [listed / BATCH, cells, BATCH], so that quick searches keep to a small part. */
static inline const uint16_t *shortlists(const Codebook *book) { return index_by_word(book) + WORDS; }

/* One group of columns in many rows, to be rounded so that |root * (targets - values)| is least.
 * Matrices are [columns or octets, rows], and the rows are a multiple of 8. */
typedef struct {
    ptrdiff_t rows;
    const float *targets;
    const float *root;     /* [group, group], lower triangular */
    const float *feedback; /* [group, group]: the shares of earlier octets' errors that a column takes on */
    const float *units;    /* [rows]: d */
    float *values;         /* out */
    int32_t *codes;        /* out, [2, octets, rows]: words, then signs */
    int32_t *scales;       /* out, [rows] */
    float *loss;           /* out, [rows] */
} Group;

typedef struct {
    const char *name;
    /* Rows of `count` blocks. `importance` has a weight for each column. Returns faults. */
    int (*encode)(const Codebook *book, const char *from, ptrdiff_t rows, ptrdiff_t count,
                  const float *importance, uint8_t *to);
    void (*decode)(const Codebook *book, const uint8_t *from, ptrdiff_t count, char *to);
    void (*round_group)(const Codebook *book, const Group *group);
    /* For each block an f16 d, its groups' scales, and the words and signs of its octets. */
    void (*lay_out)(const Codebook *book, const uint16_t *units, const int32_t *scales, const int32_t *words,
                    const int32_t *signs, ptrdiff_t count, uint8_t *to);
} Kernels;

extern const Kernels portable_codebooks, avx2_codebooks, neon_codebooks;

#endif
