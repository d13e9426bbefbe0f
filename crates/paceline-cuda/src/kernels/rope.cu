// Rotary positions, in place.
#include "common.cuh"

constexpr int N = WHOLE ? VECTOR<T> : 1;
// A thread turns the same elements of this many heads, since the angles are larger than a head.
constexpr int HEADS_PER_THREAD = 4;

struct Shape {
    u64 tokens, sequence, token_width, table_rows;
    // The heads to turn, their size, and half of the elements that are turned in each.
    u32 heads, head_dim, half;
};

// `direction` is 1, or -1 for the inverse.
KERNEL(THREADS, 3) rope(T* qkv, const float* table, const int* positions, Shape shape,
                        float direction) {
    follow_previous_kernel();
    const u32 runs = shape.half / N, teams = (shape.heads - 1) / HEADS_PER_THREAD + 1;
    const u64 thread = block_from_last() * THREADS + threadIdx.x;
    const u64 token = thread / (runs * teams);
    if (token >= shape.tokens) return;
    const u32 in_token = thread - token * (runs * teams);
    const u32 team = in_token / runs, column = in_token % runs * N;
    const u64 position = positions ? min((u64)max(positions[token], 0), shape.table_rows - 1)
                                   : token % shape.sequence;

    Run<N> lows[HEADS_PER_THREAD];
    Packed<T, N> x[HEADS_PER_THREAD], y[HEADS_PER_THREAD];
    qkv += token * shape.token_width + column;
    UNROLL for (int h = 0; h < HEADS_PER_THREAD; ++h) {
        const u32 head = team + h * teams;
        lows[h] = {head * shape.head_dim, head < shape.heads ? N : 0, true};
        x[h] = lows[h].load(qkv);
        y[h] = lows[h].load(qkv + shape.half);
    }
    const Run<N> angles = {position * 2 * shape.half + column, N, true};
    const Floats<N> cosines = angles.load(table).unpack();
    Floats<N> sines = angles.load(table + shape.half).unpack();
    UNROLL for (int i = 0; i < N; ++i) sines[i] *= direction;

    UNROLL for (int h = 0; h < HEADS_PER_THREAD; ++h) {
        const auto turn = [&](int i) { return rotated(x[h][i], y[h][i], cosines[i], sines[i]); };
        lows[h].store(qkv, generate<T, N>([&](int i) { return turn(i).x; }));
        lows[h].store(qkv + shape.half, generate<T, N>([&](int i) { return turn(i).y; }));
    }
}
