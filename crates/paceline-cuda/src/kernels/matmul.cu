// The general matrix product, for what cuBLASLt refuses: any strides, alignment and types.
#include "common.cuh"

// A block makes a square tile of the output, and a thread a square patch of it.
constexpr int PATCH = 4, PATCHES = 16, TILE = PATCH * PATCHES, DEPTH = 16;

// By the summed axis first; one more patch in each row keeps a column off a single bank.
typedef Floats<PATCH> Tile[DEPTH][PATCHES + 1];

struct Operand {
    const void* buffer;
    const float* scale;
    u64 outer, stride;
    Type type;
    // The summed axis is the contiguous one.
    bool inner_major;

    DEVICE float factor() const { return scale ? *scale : 1.0f; }

    // Neighbouring lanes read along the contiguous axis.
    DEVICE void load(Tile& tile, u64 first_outer, u64 first_k, u64 k) const {
        UNROLL for (int turn = 0; turn < TILE * DEPTH / THREADS; ++turn) {
            const u32 element = turn * THREADS + threadIdx.x;
            const u32 across = inner_major ? element / DEPTH : element % TILE;
            const u32 down = inner_major ? element % DEPTH : element / TILE;
            const u64 i = first_outer + across, j = first_k + down;
            const u64 index = inner_major ? i * stride + j : j * stride + i;
            tile[down][across / PATCH][across % PATCH] =
                i < outer && j < k ? load_as(type, buffer, index) : 0.0f;
        }
    }
};

struct Output {
    void* buffer;
    const void *bias, *addend;
    u64 stride;
    Type type;

    DEVICE void write(u64 row, u64 column, float value) const {
        if (bias) value += load_as(type, bias, column);
        if (addend) value += load_as(type, addend, row * stride + column);
        store_as(type, buffer, row * stride + column, value);
    }
};

KERNEL(THREADS) matmul(Operand left, Operand right, u64 k, Output out) {
    follow_previous_kernel();
    const u32 tiles_across = (right.outer - 1) / TILE + 1;
    const u64 top = (u64)(blockIdx.x / tiles_across) * TILE;
    const u64 first_column = (u64)(blockIdx.x % tiles_across) * TILE;
    const int down = threadIdx.x / PATCHES, across = threadIdx.x % PATCHES;

    __shared__ Tile lefts, rights;
    float sums[PATCH * PATCH] = {};
    for (u64 first_k = 0; first_k < k; first_k += DEPTH) {
        left.load(lefts, top, first_k, k);
        right.load(rights, first_column, first_k, k);
        __syncthreads();
        UNROLL for (int step = 0; step < DEPTH; ++step) {
            const Floats<PATCH> x = lefts[step][down], y = rights[step][across];
            UNROLL for (int i = 0; i < PATCH * PATCH; ++i) {
                sums[i] = fmaf(x[i / PATCH], y[i % PATCH], sums[i]);
            }
        }
        __syncthreads();
    }

    const float factor = left.factor() * right.factor();
    UNROLL for (int i = 0; i < PATCH * PATCH; ++i) {
        const u64 row = top + down * PATCH + i / PATCH;
        const u64 column = first_column + across * PATCH + i % PATCH;
        if (row < left.outer && column < right.outer) out.write(row, column, sums[i] * factor);
    }
}
