/* Reading the three float types, and converting between them. */

/* Encoders take this many weights at a time: one block of 256, or a block of 32 for each lane. */
#define GROUP 256

/* Calls function(type, ...) with the type as a constant, so that each gets a loop of its own. */
#define FOR_FLOAT_TYPE(type, function, ...)                  \
    ((type) == TYPE_BF16  ? function(TYPE_BF16, __VA_ARGS__) \
     : (type) == TYPE_F16 ? function(TYPE_F16, __VA_ARGS__)  \
                          : function(TYPE_F32, __VA_ARGS__))

/* Whole groups of contiguous floats, and where their blocks go. */
typedef struct {
    const char *from;
    int type;
    ptrdiff_t groups;
    const float *importance;
    uint8_t *to;
} Run;

INLINE int float_size(int type) { return type == TYPE_F32 ? 4 : 2; }

INLINE vf load_floats(int type, const char *from, ptrdiff_t index) {
    from += index * float_size(type);
    return type == TYPE_BF16 ? vf_load_bf16(from) : type == TYPE_F16 ? vf_load_f16(from) : vf_load(from);
}

INLINE float load_float(int type, const char *from) {
    if (type == TYPE_BF16) return float_of_bits((uint32_t)load_u16(from) << 16);
    if (type == TYPE_F16) return float_of_half(load_u16(from));
    float value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE int non_finite_fault(vi largest_bits) {
    return any_reaches(largest_bits, FLOAT_EXPONENT) ? FAULT_NON_FINITE : 0;
}

INLINE int f16_range_fault(vi largest_bits) {
    return any_reaches(largest_bits, bits_of_float(F16_OVERFLOW)) ? FAULT_RANGE : 0;
}

INLINE vi bf16_nearest_even(vi bits) {
    const vi odd = vi_and(vi_shift_right(bits, 16), vi_set(1));
    return vi_shift_right(vi_add(vi_add(bits, vi_set(0x7fff)), odd), 16);
}

INLINE int convert_floats(int type, int to_type, const Run *run) {
    const uint32_t bf16_overflow = 0x7f7f8000;
    const char *from = run->from;
    uint8_t *to = run->to;
    vi largest = vi_set(0);
    for (ptrdiff_t i = 0, count = run->groups * GROUP; i < count; i += LANES) {
        const vf x = load_floats(type, from, i);
        largest = vi_max(largest, vf_magnitude_bits(x));
        if (to_type == TYPE_F32) vf_store(to + 4 * i, x);
        else if (to_type == type) memcpy(to + 2 * i, from + 2 * i, 2 * LANES);
        else if (to_type == TYPE_F16) vf_store_f16(to + 2 * i, x);
        else vi_store_u16(to + 2 * i, bf16_nearest_even(vf_bits(x)));
    }
    const int faults = non_finite_fault(largest);
    if (to_type == TYPE_F16) return faults | f16_range_fault(largest);
    return faults | (to_type == TYPE_BF16 && any_reaches(largest, bf16_overflow) ? FAULT_RANGE : 0);
}

KERNEL int encode_f32(const Run *run) { return FOR_FLOAT_TYPE(run->type, convert_floats, TYPE_F32, run); }
KERNEL int encode_f16(const Run *run) { return FOR_FLOAT_TYPE(run->type, convert_floats, TYPE_F16, run); }
KERNEL int encode_bf16(const Run *run) { return FOR_FLOAT_TYPE(run->type, convert_floats, TYPE_BF16, run); }
