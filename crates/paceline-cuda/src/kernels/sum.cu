// Sums `[outer, summed, inner]` over its middle axis, into `[outer, splits, inner]`.
//
// `depth` threads share each sum, taking every `depth`-th row, and then add up as a tree. A team is
// `lanes` of those side by side, each with `N` columns. The order of a sum thus follows from
// `splits` and `depth` alone.
#include "common.cuh"

constexpr int N = WHOLE ? VECTOR<T> : 1;

struct Cut {
    u64 outer, summed, inner, splits;
    // Powers of two whose product divides `THREADS`.
    u32 depth, lanes;
};

struct Output {
    void* buffer;
    Type type;
    float scale;
    bool accumulate;

    DEVICE void write(u64 index, float sum) const {
        const float scaled = sum * scale;
        store_as(type, buffer, index, accumulate ? load_as(type, buffer, index) + scaled : scaled);
    }
};

// Adds the rows from `row` to `end`, `step` apart.
DEVICE Floats<N> add_rows(const T* input, u64 inner, u64 row, u64 end, u32 step) {
    constexpr int RUNS = 8;
    Floats<N> sums = {};
    input += row * inner;
    for (; row < end; row += RUNS * step) {
        const u32 rows = min(end - row, (u64)RUNS * step);
        Packed<T, N> loaded[RUNS];
        UNROLL for (int r = 0; r < RUNS; ++r, input += step * inner) {
            loaded[r] = Run<N>{0, r * step < rows ? N : 0, true}.load(input);
        }
        UNROLL for (int r = 0; r < RUNS; ++r) {
            UNROLL for (int i = 0; i < N; ++i) sums[i] += loaded[r][i];
        }
    }
    return sums;
}

KERNEL(THREADS, 4) sum(const T* input, Cut cut, Output out) {
    follow_previous_kernel();
    const u32 lane = threadIdx.x % cut.lanes, level = threadIdx.x / cut.lanes % cut.depth;
    const u32 team_size = cut.lanes * cut.depth;
    const u64 team = thread_in_grid() / team_size;
    const u64 tiles = (cut.inner - 1) / (cut.lanes * N) + 1;
    const u64 column = (team % tiles * cut.lanes + lane) * N, out_row = team / tiles;
    const u64 outer = out_row / cut.splits, split = out_row % cut.splits;
    const bool active = outer < cut.outer && column < cut.inner;

    const u64 share = (cut.summed + cut.splits - 1) / cut.splits;
    const u64 end = active ? min((split + 1) * share, cut.summed) : 0;
    input += outer * cut.summed * cut.inner + column;
    Floats<N> sums = add_rows(input, cut.inner, split * share + level, end, cut.depth);

    __shared__ Floats<N> of_thread[THREADS];
    for (u32 half = cut.depth / 2; half > 0; half /= 2) {
        if (level >= half && level < 2 * half) of_thread[threadIdx.x] = sums;
        __syncthreads();
        if (level < half) {
            const Floats<N> others = of_thread[threadIdx.x + half * cut.lanes];
            UNROLL for (int i = 0; i < N; ++i) sums[i] += others[i];
        }
    }
    if (level == 0) of_thread[threadIdx.x] = sums;
    __syncthreads();
    // The team writes its columns side by side.
    const u64 first = column - lane * N;
    const Floats<N>* totals = of_thread + (threadIdx.x & -team_size);
    if (outer >= cut.outer) return;
    DO_NOT_UNROLL for (u32 i = threadIdx.x % team_size; i < cut.lanes * N; i += team_size) {
        if (first + i < cut.inner) out.write(out_row * cut.inner + first + i, totals[i / N][i % N]);
    }
}
