// Squares of 8 by 8 bytes that one thread holds, and transposes in its registers.
#pragma once
#include "common.cuh"

constexpr int PATCH = 8;

// One row of a patch.
typedef Packed<u8, PATCH> Bytes;

// Rounds `value(0)` to `value(7)` to an FP8 `Format`.
template <class Format, class Value>
DEVICE Bytes generate_bytes(Value value) {
    const auto packed = generate<Format, PATCH>(value);
    return {{packed.words[0], packed.words[1]}};
}

// Turns the 4 by 4 bytes in `word` of four rows into `turned_word` of four columns.
DEVICE void transpose_quarter(const Bytes* rows, int word, Bytes* columns, int turned_word) {
    UNROLL for (int half = 0; half < 2; ++half) {
        const u32 interleave = half ? 0x7362 : 0x5140;
        const u32 upper = __byte_perm(rows[0].words[word], rows[1].words[word], interleave);
        const u32 lower = __byte_perm(rows[2].words[word], rows[3].words[word], interleave);
        columns[2 * half].words[turned_word] = __byte_perm(upper, lower, 0x5410);
        columns[2 * half + 1].words[turned_word] = __byte_perm(upper, lower, 0x7632);
    }
}

DEVICE void transpose(const Bytes (&patch)[PATCH], Bytes (&turned)[PATCH]) {
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        const int lower = quarter / 2, right = quarter % 2;
        transpose_quarter(patch + 4 * lower, right, turned + 4 * right, lower);
    }
}
