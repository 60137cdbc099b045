/* Blocks to f32, with the same bits as ggml's decoders. Each takes `count` blocks. */

/* Adding minus zero changes no value, not even the sign of a zero. */
#define NO_OFFSET -0.0f

INLINE float load_half(const void *from) {
    const uint16_t half = load_u16(from), halves[LANES] = {half, half, half, half, half, half, half, half};
    return vf_first(vf_load_f16(halves));
}

INLINE void store_weights(vi levels, float scale, float offset, char *to) {
    vf_store(to, vf_add(vf_scale(vf_of_int(levels), scale), vf_set(offset)));
}

INLINE void expand(const void *codes, int count, int lowest, float scale, float offset, char *to) {
    for (int i = 0; i < count; i += LANES) {
        store_weights(vi_add(vi_load_i8((const int8_t *)codes + i), vi_set(lowest)), scale, offset,
                      to + 4 * i);
    }
}

/* Codes i to i + 7 of the 32 in a 4-bit plane of 16 bytes. */
INLINE vi load_nibbles(const uint8_t *plane, int i) {
    return vi_and(vi_shift_right(vi_load_i8((const int8_t *)plane + i % 16), i / 16 * 4), vi_set(15));
}

/* 16 in each lane whose bit of the byte is set. */
INLINE vi spread_fifth_bits(uint8_t byte) {
    static const int32_t own_bits[LANES] = {1, 2, 4, 8, 16, 32, 64, 128};
    const vi own_bit = vf_bits(vf_load(own_bits));
    return vi_and(vi_equal(vi_and(vi_set(byte), own_bit), own_bit), vi_set(16));
}

INLINE void decode_floats(int type, const uint8_t *from, ptrdiff_t count, char *to) {
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES) vf_store(to + 4 * i, load_floats(type, (const char *)from, i));
    for (; i < count; i++) {
        const float value = load_float(type, (const char *)from + i * float_size(type));
        memcpy(to + 4 * i, &value, sizeof value);
    }
}

KERNEL void decode_f32(const uint8_t *from, ptrdiff_t count, char *to) {
    decode_floats(TYPE_F32, from, count, to);
}
KERNEL void decode_f16(const uint8_t *from, ptrdiff_t count, char *to) {
    decode_floats(TYPE_F16, from, count, to);
}
KERNEL void decode_bf16(const uint8_t *from, ptrdiff_t count, char *to) {
    decode_floats(TYPE_BF16, from, count, to);
}

KERNEL void decode_q8_0(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 34, to += 4 * 32)
        expand(from + 2, 32, 0, load_half(from), NO_OFFSET, to);
}

INLINE void decode_small(const uint8_t *from, ptrdiff_t count, char *to, int bits, int has_offset) {
    const int fifth_bits = small_fifth_bits_at(has_offset), plane = small_plane_at(bits, has_offset);
    for (; count > 0; count--, from += plane + 16, to += 4 * 32) {
        const float scale = load_half(from), offset = has_offset ? load_half(from + 2) : NO_OFFSET;
        for (int i = 0; i < 32; i += LANES) {
            vi codes = load_nibbles(from + plane, i);
            if (bits == 5) codes = vi_or(codes, spread_fifth_bits(from[fifth_bits + i / LANES]));
            store_weights(vi_sub(codes, vi_set(has_offset ? 0 : 1 << (bits - 1))), scale, offset, to + 4 * i);
        }
    }
}

KERNEL void decode_q4_0(const uint8_t *from, ptrdiff_t count, char *to) {
    decode_small(from, count, to, 4, 0);
}
KERNEL void decode_q4_1(const uint8_t *from, ptrdiff_t count, char *to) {
    decode_small(from, count, to, 4, 1);
}
KERNEL void decode_q5_0(const uint8_t *from, ptrdiff_t count, char *to) {
    decode_small(from, count, to, 5, 0);
}
KERNEL void decode_q5_1(const uint8_t *from, ptrdiff_t count, char *to) {
    decode_small(from, count, to, 5, 1);
}

KERNEL void decode_q2_0(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 18, to += 4 * 64) {
        uint8_t codes[64];
        for (int i = 0; i < 16; i++) {
            for (int j = 0; j < 4; j++) codes[4 * i + j] = (from[2 + i] >> 2 * j) & 3;
        }
        expand(codes, 64, -1, load_half(from), NO_OFFSET, to);
    }
}

INLINE void decode_tabled(const uint8_t *plane, const int8_t table[16], float scale, char *to) {
    for (int i = 0; i < 32; i += LANES)
        store_weights(vi_lookup(table, load_nibbles(plane, i)), scale, NO_OFFSET, to + 4 * i);
}

KERNEL void decode_iq4_nl(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 18, to += 4 * 32)
        decode_tabled(from + 2, IQ4_LEVELS, load_half(from), to);
}

KERNEL void decode_mxfp4(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 17, to += 4 * 32)
        decode_tabled(from + 1, MXFP4_LEVELS, mxfp4_scale(*from), to);
}

INLINE void expand_super(const SuperScales *s, const uint8_t *codes, int size, int lowest, int has_mins,
                         char *to) {
    float scales[16], offsets[16];
    for (int i = 0; i < GROUP / size; i += LANES) {
        vf_store(scales + i, vf_scale(vf_of_int(vi_load_i8(s->scales + i)), load_half(&s->d)));
        if (has_mins)
            vf_store(offsets + i, vf_scale(vf_of_int(vi_load_i8(s->mins + i)), -load_half(&s->dmin)));
    }
    for (int i = 0; i < GROUP / size; i++) {
        expand(codes + size * i, size, lowest, scales[i], has_mins ? offsets[i] : NO_OFFSET,
               to + 4 * size * i);
    }
}

#define SUPER_DECODER(name, bytes, size, lowest, has_mins)                      \
    KERNEL void decode_##name(const uint8_t *from, ptrdiff_t count, char *to) { \
        for (; count > 0; count--, from += bytes, to += 4 * GROUP) {            \
            SuperScales s;                                                      \
            uint8_t codes[GROUP];                                               \
            get_##name(from, &s, codes);                                        \
            expand_super(&s, codes, size, lowest, has_mins, to);                \
        }                                                                       \
    }

SUPER_DECODER(q2_k, 84, 16, 0, 1)
SUPER_DECODER(q3_k, 110, 16, -4, 0)
SUPER_DECODER(q4_k, 144, 32, 0, 1)
SUPER_DECODER(q5_k, 176, 32, 0, 1)
SUPER_DECODER(q6_k, 210, 16, -32, 0)

KERNEL void decode_iq4_xs(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 136, to += 4 * GROUP) {
        const float d = load_half(from);
        for (int i = 0; i < 8; i++)
            decode_tabled(from + 8 + 16 * i, IQ4_LEVELS, d * (float)iq4_xs_scale(from, i), to + 4 * 32 * i);
    }
}
