/* Blocks to f32, with the same bits as ggml's decoders. Each takes `count` blocks. */

/* Adding minus zero changes no value, not even the sign of a zero. */
#define NO_OFFSET -0.0f

INLINE float load_half(const void *from) {
    const uint16_t half = load_u16(from), halves[LANES] = {half, half, half, half, half, half, half, half};
    return vf_first(vf_load_f16(halves));
}

INLINE void expand(const void *codes, int count, int lowest, float scale, float offset, char *to) {
    for (int i = 0; i < count; i += LANES) {
        const vi levels = vi_add(vi_load_i8((const int8_t *)codes + i), vi_set(lowest));
        vf_store(to + 4 * i, vf_add(vf_scale(vf_of_int(levels), scale), vf_set(offset)));
    }
}

INLINE void look_up_levels(const int8_t table[16], uint8_t *codes, int count) {
    for (int i = 0; i < count; i += 16) bytes_lookup(table, (int8_t *)codes + i);
}

INLINE void decode_floats(int type, const uint8_t *from, ptrdiff_t count, char *to) {
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES) vf_store(to + 4 * i, load_floats(type, (const char *)from, i));
    for (; i < count; i++) {
        const float value = load_float(type, (const char *)from + i * float_size(type));
        memcpy(to + 4 * i, &value, sizeof value);
    }
}

KERNEL void decode_f32(const uint8_t *from, ptrdiff_t count, char *to) { decode_floats(TYPE_F32, from, count, to); }
KERNEL void decode_f16(const uint8_t *from, ptrdiff_t count, char *to) { decode_floats(TYPE_F16, from, count, to); }
KERNEL void decode_bf16(const uint8_t *from, ptrdiff_t count, char *to) { decode_floats(TYPE_BF16, from, count, to); }

KERNEL void decode_q8_0(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 34, to += 4 * 32) expand(from + 2, 32, 0, load_half(from), NO_OFFSET, to);
}

/* q4_0, q4_1, q5_0 and q5_1: d, then an offset or not, then fifth bits or not, then a 4-bit plane. */
INLINE void decode_small(const uint8_t *from, ptrdiff_t count, char *to, int bits, int has_offset) {
    const int fifth_bits = has_offset ? 4 : 2, plane = fifth_bits + (bits == 5 ? 4 : 0);
    for (; count > 0; count--, from += plane + 16, to += 4 * 32) {
        uint8_t codes[32];
        get_plane(from + plane, codes, 16, 2, 0);
        if (bits == 5) get_fifth_bits(from + fifth_bits, codes);
        if (has_offset) expand(codes, 32, 0, load_half(from), load_half(from + 2), to);
        else expand(codes, 32, -(1 << (bits - 1)), load_half(from), NO_OFFSET, to);
    }
}

KERNEL void decode_q4_0(const uint8_t *from, ptrdiff_t count, char *to) { decode_small(from, count, to, 4, 0); }
KERNEL void decode_q4_1(const uint8_t *from, ptrdiff_t count, char *to) { decode_small(from, count, to, 4, 1); }
KERNEL void decode_q5_0(const uint8_t *from, ptrdiff_t count, char *to) { decode_small(from, count, to, 5, 0); }
KERNEL void decode_q5_1(const uint8_t *from, ptrdiff_t count, char *to) { decode_small(from, count, to, 5, 1); }

INLINE void decode_tabled(const uint8_t *plane, const int8_t table[16], float scale, char *to) {
    uint8_t codes[32];
    get_plane(plane, codes, 16, 2, 0);
    look_up_levels(table, codes, 32);
    expand(codes, 32, 0, scale, NO_OFFSET, to);
}

KERNEL void decode_iq4_nl(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 18, to += 4 * 32) decode_tabled(from + 2, IQ4_LEVELS, load_half(from), to);
}

KERNEL void decode_mxfp4(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 17, to += 4 * 32) decode_tabled(from + 1, MXFP4_LEVELS, mxfp4_scale(*from), to);
}

INLINE void expand_super(const SuperScales *s, const uint8_t *codes, int size, int lowest, int has_mins, char *to) {
    float scales[16], offsets[16];
    for (int i = 0; i < GROUP / size; i += LANES) {
        vf_store(scales + i, vf_scale(vf_of_int(vi_load_i8(s->scales + i)), load_half(&s->d)));
        if (has_mins) vf_store(offsets + i, vf_scale(vf_of_int(vi_load_i8(s->mins + i)), -load_half(&s->dmin)));
    }
    for (int i = 0; i < GROUP / size; i++) {
        expand(codes + size * i, size, lowest, scales[i], has_mins ? offsets[i] : NO_OFFSET, to + 4 * size * i);
    }
}

#define SUPER_DECODER(name, bytes, size, lowest, has_mins)                     \
    KERNEL void decode_##name(const uint8_t *from, ptrdiff_t count, char *to) { \
        for (; count > 0; count--, from += bytes, to += 4 * GROUP) {           \
            SuperScales s;                                                     \
            uint8_t codes[GROUP];                                              \
            get_##name(from, &s, codes);                                       \
            expand_super(&s, codes, size, lowest, has_mins, to);               \
        }                                                                      \
    }

SUPER_DECODER(q2_k, 84, 16, 0, 1)
SUPER_DECODER(q3_k, 110, 16, -4, 0)
SUPER_DECODER(q4_k, 144, 32, 0, 1)
SUPER_DECODER(q5_k, 176, 32, 0, 1)
SUPER_DECODER(q6_k, 210, 16, -32, 0)

KERNEL void decode_iq4_xs(const uint8_t *from, ptrdiff_t count, char *to) {
    for (; count > 0; count--, from += 136, to += 4 * GROUP) {
        SuperScales s;
        uint8_t codes[GROUP];
        get_iq4_xs(from, &s, codes);
        look_up_levels(IQ4_LEVELS, codes, GROUP);
        expand_super(&s, codes, 32, 0, 0, to);
    }
}
