// Which earlier keys a query sees. Without `MASKED` it sees all of its sequence.
//
// Packed documents and a sliding window both give each query a first key, which never lies before
// that of an earlier query. So a tile's first and last query tell which keys any and all of its
// queries see. Positions that break this rule give wrong numbers, but no stray access or endless wait.
#pragma once
#include "attention_norm.cuh"

// A token's `position` is its index in its sequence, and its `offset` that in its document.
struct Mask {
    // `[tokens]`. Null if each sequence is one document.
    const int* offsets;
    // The most keys that a query sees before its own, and the rotation table's last row.
    u32 reach, last_offset;

    DEVICE u32 clamped(int offset) const { return min((u32)max(offset, 0), last_offset); }

    // Past the sequence's end, each row is a document.
    DEVICE u32 offset(u32 token, u32 position) const {
        if (!MASKED || !offsets) return position;
        return RAGGED && position > last_offset ? 0 : clamped(offsets[token]);
    }

    // The position of the first key that a query sees.
    DEVICE u32 first_key(u32 position, u32 offset) const {
        return position - min(min(offset, reach), position);
    }

    // The same for a query of the sequence that starts at the token `start`.
    DEVICE u32 first_key_in(u32 start, u32 position) const {
        return first_key(position, offset(start + position, position));
    }
};
