/* Where each type keeps its bits. One description serves both reading and writing. */

/* Numbered as in ggml. */
enum { IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ3_S = 21, IQ2_S = 22, IQ1_M = 29 };

/* A block in plain form. A set bit of `signs` is a minus, or a shift downwards. */
typedef struct {
    uint16_t d, scales[BLOCK / 16], indices[BLOCK / 4], signs[BLOCK / OCTET];
} Fields;

typedef struct {
    const uint8_t *from;
    uint8_t *to; /* null when reading */
} Bits;

/* Ties `width` bits of a field, from its bit `shift` up, to the block's bits from `bit` of `byte` on.
 * They span two bytes at most, and the side that is written starts as zeros. */
static inline void tie(Bits bits, int byte, int bit, int width, uint16_t *field, int shift) {
    const unsigned mask = (1u << width) - 1;
    const int first = byte + bit / 8, last = byte + (bit + width - 1) / 8;
    if (bits.to) {
        const unsigned placed = (*field >> shift & mask) << bit % 8;
        bits.to[first] |= (uint8_t)placed;
        bits.to[last] |= (uint8_t)(placed >> 8);
    } else {
        const unsigned both = bits.from[first] | (unsigned)bits.from[last] << 8;
        *field |= (uint16_t)((both >> bit % 8 & mask) << shift);
    }
}

/* The same for `count` fields, `apart` bits from each other. */
static inline void tie_run(Bits bits, int byte, int bit, int apart, int count, int width, uint16_t *fields,
                           int shift) {
    for (int i = 0; i < count; i++) tie(bits, byte, bit + i * apart, width, fields + i, shift);
}

/* Four bytes with seven signs for each of a group's octets, and then its scale. */
static inline void tie_signs_and_scale(Bits bits, int byte, Fields *f, int group) {
    tie_run(bits, byte, 0, 7, 4, 7, f->signs + 4 * group, 0);
    tie(bits, byte, 28, 4, f->scales + group, 0);
}

INLINE void tie_block(int type, Bits bits, Fields *f) {
    if (type != IQ1_M) tie(bits, 0, 0, 16, &f->d, 0);
    switch (type) {
    case IQ2_XXS:
        for (int group = 0; group < 8; group++) {
            tie_run(bits, 2 + 8 * group, 0, 8, 4, 8, f->indices + 4 * group, 0);
            tie_signs_and_scale(bits, 6 + 8 * group, f, group);
        }
        break;
    case IQ2_XS:
        tie_run(bits, 2, 0, 16, 32, 9, f->indices, 0);
        tie_run(bits, 2, 9, 16, 32, 7, f->signs, 0);
        tie_run(bits, 66, 0, 4, 16, 4, f->scales, 0);
        break;
    case IQ2_S:
        tie_run(bits, 2, 0, 8, 32, 8, f->indices, 0);
        tie_run(bits, 34, 0, 8, 32, 8, f->signs, 0);
        tie_run(bits, 66, 0, 2, 32, 2, f->indices, 8);
        tie_run(bits, 74, 0, 4, 16, 4, f->scales, 0);
        break;
    case IQ3_XXS:
        tie_run(bits, 2, 0, 8, 64, 8, f->indices, 0);
        for (int group = 0; group < 8; group++) tie_signs_and_scale(bits, 66 + 4 * group, f, group);
        break;
    case IQ3_S:
        tie_run(bits, 2, 0, 8, 64, 8, f->indices, 0);
        tie_run(bits, 66, 0, 1, 64, 1, f->indices, 8);
        tie_run(bits, 74, 0, 8, 32, 8, f->signs, 0);
        tie_run(bits, 106, 0, 4, 8, 4, f->scales, 0);
        break;
    case IQ1_S:
        tie_run(bits, 2, 0, 8, 32, 8, f->indices, 0);
        tie_run(bits, 34, 12, 16, 8, 3, f->scales, 0);
        for (int group = 0; group < 8; group++) {
            tie_run(bits, 34 + 2 * group, 0, 3, 4, 3, f->indices + 4 * group, 8);
            /* The four octets of a group share one bit. */
            tie_run(bits, 34 + 2 * group, 15, 0, 4, 1, f->signs + 4 * group, 0);
        }
        break;
    case IQ1_M:
        tie_run(bits, 0, 0, 8, 32, 8, f->indices, 0);
        tie_run(bits, 32, 0, 4, 32, 3, f->indices, 8);
        tie_run(bits, 32, 3, 4, 32, 1, f->signs, 0);
        for (int quarter = 0; quarter < 4; quarter++) {
            tie_run(bits, 48 + 2 * quarter, 0, 3, 4, 3, f->scales + 4 * quarter, 0);
            tie(bits, 48 + 2 * quarter, 12, 4, &f->d, 4 * quarter);
        }
        break;
    }
}

/* The two words of an octet of short codewords are the halves of its integer. */
KERNEL void lay_out_blocks(const Codebook *book, const uint16_t *units, const int32_t *scales,
                           const int32_t *words, const int32_t *signs, ptrdiff_t count, uint8_t *to) {
    const uint16_t *indices = index_by_word(book);
    const int groups = BLOCK / book->group, parts = OCTET / book->size;
    for (; count > 0; count--, to += book->block_bytes) {
        Fields f = {.d = *units++};
        for (int i = 0; i < groups; i++) f.scales[i] = (uint16_t)*scales++;
        for (int i = 0; i < BLOCK / OCTET; i++, words++) {
            f.signs[i] = (uint16_t)*signs++;
            for (int part = 0; part < parts; part++)
                f.indices[i * parts + part] = indices[(uint32_t)*words >> 16 * part & 0xffff];
        }
        memset(to, 0, (size_t)book->block_bytes);
        tie_block(book->type, (Bits){to, to}, &f);
    }
}

INLINE unsigned with_even_parity(unsigned seven) {
    return seven | (0x6996u >> ((seven ^ seven >> 4) & 15) & 1) << 7;
}

/* Every product here is exact, so the bits are ggml's. */
KERNEL void decode_row(const Codebook *book, const uint8_t *from, ptrdiff_t count, char *to) {
    static const int32_t own_bits[LANES] = {1, 2, 4, 8, 16, 32, 64, 128};
    const vi own_bit = vf_bits(vf_load(own_bits));
    const float *levels = levels_by_index(book);
    const int size = book->size, kind = book->signs, octets = book->group / OCTET;
    for (; count > 0; count--, from += book->block_bytes) {
        Fields f = {0};
        tie_block(book->type, (Bits){from, NULL}, &f);
        const float unit = float_of_half(f.d) * book->gain;
        for (int i = 0, group = 0; i < BLOCK / OCTET; group++) {
            const float scale = unit * (float)(2 * f.scales[group] + 1);
            for (const int stop = i + octets; i < stop; i++, to += OCTET * sizeof(float)) {
                float joined[OCTET];
                const float *first = levels + size * f.indices[size == OCTET ? i : 2 * i];
                memcpy(joined, first, sizeof joined / 2);
                memcpy(joined + 4, size == OCTET ? first + 4 : levels + size * f.indices[2 * i + 1],
                       sizeof joined / 2);
                vf octet = vf_load(joined);
                if (kind >= GROUP_SHIFT) {
                    octet = vf_add(octet, vf_set(SHIFT - 2 * SHIFT * f.signs[i]));
                } else {
                    const unsigned signs = kind == EVEN_SIGNS ? with_even_parity(f.signs[i]) : f.signs[i];
                    const vi minus = vi_equal(vi_and(vi_set((int32_t)signs), own_bit), own_bit);
                    octet = vf_select(minus, vf_negate(octet), octet);
                }
                vf_store(to, vf_scale(octet, scale));
            }
        }
    }
}
