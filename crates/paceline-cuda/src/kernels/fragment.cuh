// A warp's 16 rows of a product, in the tensor cores' layout: a lane has two rows, 8 apart, and in
// each group of 8 columns two neighbours.
#pragma once
#include "common.cuh"

DEVICE int lane() { return threadIdx.x % 32; }
// The lane's first or second row among the 16, and its first column in each group.
DEVICE int lane_row(int half) { return lane() / 4 + 8 * half; }
DEVICE int own_column() { return lane() % 4 * 2; }

// A lane's part of 16 rows.
template <int COLUMNS>
struct Fragment {
    float values[COLUMNS / 8][4] = {};

    // Calls `body(value, half, column)`, where `column` counts from `own_column()`.
    template <class Body>
    DEVICE void for_each(Body body) {
        UNROLL for (int group = 0; group < COLUMNS / 8; ++group) {
            UNROLL for (int i = 0; i < 4; ++i) body(values[group][i], i / 2, group * 8 + i % 2);
        }
    }

    DEVICE float& at(int half, int column) { return values[column / 8][half * 2 + column % 2]; }
};
