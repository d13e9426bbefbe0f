// Kernels that move bits. Those named for a size move units of that many bytes, and count in them.
#include "common.cuh"

KERNEL(THREADS) copy(const u8* input, u8* out, u64 len) {
    follow_previous_kernel();
    const auto read = [&](Run<16> run) { return run.load(input); };
    const auto write = [&](Run<16> run, auto bytes) { run.store(out, bytes); };
    for_each_run<16, 2>(blockIdx.x, len, aligned(input, out), read, write);
}

constexpr int MAX_AXES = 6;

// Innermost first.
struct PerAxis {
    u64 of[MAX_AXES];
};

// A thread for each unit.
template <class Unit>
DEVICE void rearrange(const Unit* input, Unit* out, u64 len, const PerAxis& lens,
                      const PerAxis& input_strides, const PerAxis& out_strides) {
    u64 rest = thread_in_grid();
    if (rest >= len) return;
    UNROLL for (int axis = 0; axis < MAX_AXES; ++axis) {
        if (rest == 0) break;
        const u64 index = rest % lens.of[axis];
        rest /= lens.of[axis];
        input += index * input_strides.of[axis];
        out += index * out_strides.of[axis];
    }
    *out = *input;
}

// A thread for each `RUNS` units, so that it waits for ids only once.
template <class Unit>
DEVICE void embedding(const Unit* table, const int* ids, Unit* out, u64 len, u64 rows, u64 width,
                      u64 first_id) {
    constexpr int RUNS = 4;
    const u64 first = (u64)blockIdx.x * (THREADS * RUNS) + threadIdx.x;
    u64 columns[RUNS];
    int id[RUNS];
    UNROLL for (int r = 0; r < RUNS; ++r) {
        const u64 index = min(first + r * THREADS, len - 1);
        columns[r] = index % width;
        id[r] = ids[index / width];
    }
    Unit units[RUNS] = {};
    UNROLL for (int r = 0; r < RUNS; ++r) {
        const u64 row = (u64)id[r] - first_id;
        if (id[r] >= 0 && row < rows) units[r] = table[row * width + columns[r]];
    }
    UNROLL for (int r = 0; r < RUNS; ++r) {
        if (first + r * THREADS < len) out[first + r * THREADS] = units[r];
    }
}

#define MOVE_UNITS(BYTES, Unit)                                                                   \
    KERNEL(THREADS) rearrange_##BYTES(const Unit* input, Unit* out, u64 len, PerAxis lens,        \
                                      PerAxis input_strides, PerAxis out_strides) {               \
        follow_previous_kernel();                                                                 \
        rearrange(input, out, len, lens, input_strides, out_strides);                             \
    }                                                                                             \
    KERNEL(THREADS) embedding_##BYTES(const Unit* table, const int* ids, Unit* out, u64 len,      \
                                      u64 rows, u64 width, u64 first_id) {                        \
        follow_previous_kernel();                                                                 \
        embedding(table, ids, out, len, rows, width, first_id);                                   \
    }
MOVE_UNITS(1, u8)
MOVE_UNITS(2, u16)
MOVE_UNITS(4, u32)
MOVE_UNITS(16, Packed<u32>)
