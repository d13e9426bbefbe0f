// Conversion to FP8, as the matrix stands and transposed, in one pass. Also transposition alone.
#include "patches.cuh"

// A block converts a square tile, and a thread a square patch of it.
constexpr int PATCHES = 16, TILE = PATCH * PATCHES;

struct Quantize {
    const T* input;
    const float* amax;
    u8 *out, *transposed;
    float* scale;
    u64 rows, columns, padded_rows, padded_columns;
    float floor;
};

// Where the tile of this block starts in a matrix, and the patch of this thread.
struct Place {
    u64 top, left, row, column;

    DEVICE explicit Place(u64 columns) {
        const u32 tiles_across = max((columns + TILE - 1) / TILE, 1ull);
        top = (u64)(blockIdx.x / tiles_across) * TILE;
        left = (u64)(blockIdx.x % tiles_across) * TILE;
        row = top + threadIdx.x / PATCHES * PATCH;
        column = left + threadIdx.x % PATCHES * PATCH;
    }
};

// Writes a tile of a matrix of `rows` and `columns` to its transpose `out`. The patches pass through
// shared memory, so that neighbouring lanes write neighbouring bytes.
DEVICE void write_transposed(u8* out, u64 rows, u64 columns, const Bytes (&patch)[PATCH],
                             Place place) {
    const int across = threadIdx.x % PATCHES, down = threadIdx.x / PATCHES;
    Bytes turned[PATCH];
    transpose(patch, turned);
    // The exclusive or spreads a half warp over all banks.
    __shared__ Bytes tile[TILE][PATCHES];
    UNROLL for (int i = 0; i < PATCH; ++i) tile[across * PATCH + i][down ^ across] = turned[i];
    __syncthreads();
    const u64 row = place.top + across * PATCH;
    UNROLL for (int i = 0; i < PATCH; ++i) {
        const int column = i * PATCHES + down;
        const bool present = row < rows && place.left + column < columns;
        const Run<PATCH> run = {(place.left + column) * rows + row, present ? PATCH : 0, WHOLE};
        run.store(out, tile[column][across ^ column / PATCH]);
    }
}

template <class Format>
DEVICE void quantize(const Quantize& job) {
    const Place place(job.padded_columns);
    const u64 row = place.row, column = place.column;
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
        patch[r] = generate_bytes<Format>([&](int i) {
            return loaded[r][i] * (source(r).has(i) ? multiplier : 0.0f);
        });
        const Run<PATCH> run =
            {(row + r) * job.padded_columns + column, present ? PATCH : 0, WHOLE};
        run.store(job.out, patch[r]);
    }
    if (!job.transposed) return;
    write_transposed(job.transposed, job.padded_rows, job.padded_columns, patch, place);
}

KERNEL(THREADS) quantize_e4m3(Quantize job) {
    follow_previous_kernel();
    quantize<e4m3>(job);
}
KERNEL(THREADS) quantize_e5m2(Quantize job) {
    follow_previous_kernel();
    quantize<e5m2>(job);
}

// Of a matrix of bytes whose sides are whole numbers of patches.
KERNEL(THREADS) transpose_bytes(const u8* input, u8* out, u64 rows, u64 columns) {
    follow_previous_kernel();
    const Place place(columns);
    const int count = place.row < rows && place.column < columns ? PATCH : 0;
    Bytes patch[PATCH];
    UNROLL for (int r = 0; r < PATCH; ++r) {
        patch[r] = Run<PATCH>{(place.row + r) * columns + place.column, count, WHOLE}.load(input);
    }
    write_transposed(out, rows, columns, patch, place);
}
