// Conversion to and from the blocks of `paceline_device::blocks`. A thread takes runs of 8 weights.
#include "common.cuh"

constexpr int BLOCK = 64, N = 8;

struct Blocks {
    u32* words;
    u64 rows, columns, first_column, row_words;
    float nf4[16];
    // Of a code: 4 or 8.
    u32 bits;

    DEVICE u32* block(u64 row, u64 column) const {
        return words + row * row_words + column / BLOCK * (1 + 2 * bits);
    }
};

KERNEL(THREADS) quantize(const float* input, Blocks blocks) {
    follow_previous_kernel();
    const u64 runs = (blocks.columns + BLOCK - 1) / BLOCK * (BLOCK / N);
    const u64 row = thread_in_grid() / runs, column = thread_in_grid() % runs * N;
    const int count = row < blocks.rows ? remaining<N>(column, blocks.columns) : 0;
    const auto weights = Run<N>{row * blocks.columns + column, count, false}.load(input);
    float amax = 0.0f;
    UNROLL for (int i = 0; i < N; ++i) amax = max_or_nan(amax, fabsf(weights[i]));
    amax = reduce(amax, BLOCK / N, Larger{});
    if (row >= blocks.rows) return;

    const float top = blocks.bits == 4 ? 1.0f : largest(e4m3{});
    const float scale = amax < INFINITE ? amax / top : __uint_as_float(0x7fc00000u);
    Floats<N> ratios;
    UNROLL for (int i = 0; i < N; ++i) ratios[i] = scale > 0.0f ? weights[i] / scale : 0.0f;
    u32* block = blocks.block(row, column);
    const int run = column % BLOCK / N;
    if (run == 0) block[0] = __float_as_uint(scale);
    if (blocks.bits == 8) {
        const auto codes = pack<e4m3>(ratios);
        block[1 + 2 * run] = codes.words[0];
        block[2 + 2 * run] = codes.words[1];
        return;
    }
    u32 word = 0;
    UNROLL for (int code = 0; code < 15; ++code) {
        const float border = (blocks.nf4[code] + blocks.nf4[code + 1]) / 2.0f;
        UNROLL for (int i = 0; i < N; ++i) word += (u32)(ratios[i] > border) << 4 * i;
    }
    block[1 + run] = word;
}

// Puts the values of NF4 where every thread can index them.
DEVICE const float* shared_values(const Blocks& blocks) {
    __shared__ float values[16];
    UNROLL for (int code = 0; code < 16; ++code) {
        if (threadIdx.x == code) values[code] = blocks.nf4[code];
    }
    __syncthreads();
    return values;
}

// For rows of whole blocks and an aligned `out`, which are then one flat list of blocks.
template <int BITS>
DEVICE void dequantize_flat(const Blocks& blocks, T* out) {
    const float* nf4 = shared_values(blocks);
    struct Codes { u32 scale, words[BITS / 4]; };
    const auto read = [&](Run<N> run) {
        const u32* block = blocks.words + run.first / BLOCK * (1 + 2 * BITS);
        Codes codes = {block[0]};
        UNROLL for (int i = 0; i < BITS / 4; ++i) codes.words[i] = block[1 + run.first % BLOCK * BITS / 32 + i];
        return codes;
    };
    for_each_run<N, 4>(blockIdx.x, blocks.rows * blocks.columns, true, read, [&](Run<N> run, Codes codes) {
        run.store(out, generate<T, N>([&](int i) {
            const u32 code = codes.words[i * BITS / 32] >> i * BITS % 32;
            return (BITS == 4 ? nf4[code & 15] : decode(e4m3{}, code)) * __uint_as_float(codes.scale);
        }));
    });
}

KERNEL(THREADS) dequantize_flat_4(Blocks blocks, T* out) {
    follow_previous_kernel();
    dequantize_flat<4>(blocks, out);
}

KERNEL(THREADS) dequantize_flat_8(Blocks blocks, T* out) {
    follow_previous_kernel();
    dequantize_flat<8>(blocks, out);
}

// For any shape, with a thread for each weight.
KERNEL(THREADS) dequantize(Blocks blocks, T* out) {
    follow_previous_kernel();
    const float* nf4 = shared_values(blocks);
    const u64 row = thread_in_grid() / blocks.columns;
    if (row >= blocks.rows) return;
    const u64 column = blocks.first_column + thread_in_grid() % blocks.columns;
    const u32* block = blocks.block(row, column);
    const u32 bit = column % BLOCK * blocks.bits, code = block[1 + bit / 32] >> bit % 32;
    const float value = blocks.bits == 4 ? nf4[code & 15] : decode(e4m3{}, code);
    store_one(out, thread_in_grid(), value * __uint_as_float(block[0]));
}
