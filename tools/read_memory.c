/* The memory bandwidth probe of bench_engine.py: reads `streams` equal parts of a buffer side by side. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t half_line __attribute__((vector_size(32), aligned(8)));

uint64_t read_memory(const char *data, size_t size, size_t streams, size_t ahead) {
    half_line front = {0}, back = {0};
    size_t length = size / streams / 64 * 64;
    for (size_t at = 0; at < length; at += 64) {
        for (const char *line = data + at; line < data + streams * length; line += length) {
            if (ahead) __builtin_prefetch((const void *)((uintptr_t)line + ahead));
            front ^= ((const half_line *)line)[0];
            back ^= ((const half_line *)line)[1];
        }
    }
    front ^= back;
    return front[0] ^ front[1] ^ front[2] ^ front[3];
}
