// The counter-based generator of `paceline_device::random`, and dropout masks from it.
#pragma once
#include "common.cuh"

DEVICE Several<u32, 4> philox(u64 key, u64 counter) {
    u32 key_low = key, key_high = key >> 32, a = counter, b = counter >> 32, c = 0, d = 0;
    UNROLL for (int round = 0; round < 10; ++round) {
        const u64 first = (u64)0xD2511F53u * a, second = (u64)0xCD9E8D57u * c;
        a = (u32)(second >> 32) ^ b ^ key_low;
        b = second;
        c = (u32)(first >> 32) ^ d ^ key_high;
        d = first;
        key_low += 0x9E3779B9u;
        key_high += 0xBB67AE85u;
    }
    return several(a, b, c, d);
}

struct Mask {
    u64 key;
    u64 first_index;
    u32 threshold;
    float scale;

    DEVICE u32 kept_in_block(u64 block) const {
        const auto words = philox(key, block);
        u32 kept = 0;
        UNROLL for (int i = 0; i < 4; ++i) kept |= (u32)(words[i] >= threshold) << i;
        return kept;
    }

    // Bit `i` says whether element `first + i` is kept, for `i` below `N`: 4 to 32, in fours.
    template <int N>
    DEVICE u32 kept(u64 first) const {
        const u64 index = first_index + first;
        const int skipped = index % 4;
        u64 bits = 0;
        _Pragma("unroll 2") for (int block = 0; block < N / 4; ++block) {
            bits |= kept_in_block(index / 4 + block) << 4 * block;
        }
        if (skipped) bits |= (u64)kept_in_block(index / 4 + N / 4) << N;
        return bits >> skipped;
    }
};
