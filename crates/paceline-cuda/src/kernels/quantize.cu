// Conversion to FP8, as the matrix stands and transposed, in one pass.
#include "common.cuh"

// A block converts a square tile, and a thread a square patch of it.
constexpr int PATCH = 8, PATCHES = 16, TILE = PATCH * PATCHES;

struct Quantize {
    const T* input;
    const float* amax;
    u8 *out, *transposed;
    float* scale;
    u64 rows, columns, padded_rows, padded_columns;
    float floor;
};

typedef Packed<u8, PATCH> Bytes;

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

// Passes the patches through shared memory, so that neighbouring lanes write neighbouring bytes.
DEVICE void write_transposed(const Quantize& job, const Bytes (&patch)[PATCH], u64 top, u64 left) {
    const int across = threadIdx.x % PATCHES, down = threadIdx.x / PATCHES;
    Bytes turned[PATCH];
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        const int lower = quarter / 2, right = quarter % 2;
        transpose_quarter(patch + 4 * lower, right, turned + 4 * right, lower);
    }
    // The exclusive or spreads a half warp over all banks.
    __shared__ Bytes tile[TILE][PATCHES];
    UNROLL for (int i = 0; i < PATCH; ++i) tile[across * PATCH + i][down ^ across] = turned[i];
    __syncthreads();
    const u64 row = top + across * PATCH;
    UNROLL for (int i = 0; i < PATCH; ++i) {
        const int column = i * PATCHES + down;
        const bool present = row < job.padded_rows && left + column < job.padded_columns;
        const Run<PATCH> run =
            {(left + column) * job.padded_rows + row, present ? PATCH : 0, WHOLE};
        run.store(job.transposed, tile[column][across ^ column / PATCH]);
    }
}

template <class Format>
DEVICE void quantize(const Quantize& job) {
    const u32 tiles_across = max((job.padded_columns + TILE - 1) / TILE, 1ull);
    const u64 top = (u64)(blockIdx.x / tiles_across) * TILE;
    const u64 left = (u64)(blockIdx.x % tiles_across) * TILE;
    const u64 row = top + threadIdx.x / PATCHES * PATCH;
    const u64 column = left + threadIdx.x % PATCHES * PATCH;
    const int rows = remaining<PATCH>(row, job.rows);
    const int columns = remaining<PATCH>(column, job.columns);
    const auto source = [&](int r) {
        return Run<PATCH>{(row + r) * job.columns + column, r < rows ? columns : 0, WHOLE};
    };
    const float amax = *job.amax;
    Packed<T, PATCH> loaded[PATCH];
    UNROLL for (int r = 0; r < PATCH; ++r) loaded[r] = source(r).load(job.input);

    const float bound = quantizing_bound(amax, job.floor);
    const float multiplier = largest(Format{}) / bound;
    if (thread_in_grid() == 0) *job.scale = bound / largest(Format{});

    const bool present = job.out && row < job.padded_rows && column < job.padded_columns;
    Bytes patch[PATCH];
    UNROLL for (int r = 0; r < PATCH; ++r) {
        // The padding stays zero even when the multiplier is NaN.
        const auto bytes = generate<Format, PATCH>([&](int i) {
            return loaded[r][i] * (source(r).has(i) ? multiplier : 0.0f);
        });
        patch[r] = {{bytes.words[0], bytes.words[1]}};
        const Run<PATCH> run =
            {(row + r) * job.padded_columns + column, present ? PATCH : 0, WHOLE};
        run.store(job.out, patch[r]);
    }
    if (job.transposed) write_transposed(job, patch, top, left);
}

KERNEL(THREADS) quantize_e4m3(Quantize job) {
    follow_previous_kernel();
    quantize<e4m3>(job);
}
KERNEL(THREADS) quantize_e5m2(Quantize job) {
    follow_previous_kernel();
    quantize<e5m2>(job);
}
