// A block's matrices, and a warp's products of 16 rows in registers with one of them.
//
// With 16-bit elements they lie in shared memory and are multiplied on the tensor cores. In `f32`
// they would not fit every card, so they lie in the workspace, and the ordinary cores multiply.
#pragma once
#include "fragment.cuh"

constexpr int N = VECTOR<T>;
constexpr bool TENSOR_CORES = sizeof(T) == 2;

// This block's `MEMORY_BYTES`.
template <class Memory>
DEVICE Memory& block_memory(u8* workspace) {
    static_assert(sizeof(Memory) <= MEMORY_BYTES);
    return *(Memory*)(TENSOR_CORES ? dynamic_shared() : workspace + (u64)blockIdx.x * MEMORY_BYTES);
}

// Starts copying 16 aligned bytes to the block's memory. `finish_copies` and a barrier complete it.
DEVICE void start_run(void* to, const void* from) {
    if constexpr (TENSOR_CORES) start_copy(to, from, true);
    else *(Floats<4>*)to = *(const Floats<4>*)from;
}

// Rows of a buffer. Zeros stand for the rows and columns that it lacks.
struct Rows {
    T* first;
    u64 stride;
    int rows, columns;
    // Every row is a whole number of aligned runs.
    bool whole;

    template <int LEN = N>
    DEVICE Run<LEN> run(int row, int column) const {
        return {row * stride + column, row < rows ? columns - column : 0, whole};
    }

    DEVICE Rows from_column(int column) const {
        return {first + column, stride, rows, columns - column, whole};
    }
};

// A matrix from some element on.
template <int PITCH>
struct Corner {
    T* first;

    DEVICE T* at(int row, int column) const { return first + row * PITCH + column; }
    DEVICE float operator()(int row, int column) const { return load_one(at(row, column), 0); }
};

template <int ROWS, int COLUMNS>
struct alignas(16) Matrix {
    // One more run in each row spreads the rows over the banks.
    static constexpr int PITCH = COLUMNS + N, RUNS = COLUMNS / N;
    T elements[ROWS * PITCH];

    DEVICE Corner<PITCH> from(int row = 0, int column = 0) {
        return {elements + row * PITCH + column};
    }

    // `LOADERS` threads call it together, and likewise the next.
    template <int LOADERS>
    DEVICE void start_load(const Rows& source) {
        constexpr int STEP = LOADERS / RUNS;
        u32 thread = threadIdx.x % LOADERS;
        forget_origin(thread);
        const int top = thread / RUNS, column = thread % RUNS * N;
        if (TENSOR_CORES && source.whole) {
            UNROLL for (int row = 0; row < ROWS; row += STEP) {
                const Run<N> run = source.run(top + row, column);
                const bool present = run.count > 0;
                const T* first = source.first + (present ? run.first : 0);
                start_copy(from().at(top + row, column), first, present);
            }
        } else {
            DO_NOT_UNROLL for (int row = top; row < ROWS; row += STEP) {
                *(Packed<T>*)from().at(row, column) = source.run(row, column).load(source.first);
            }
        }
    }

    // From what `Left::store_blocked` wrote.
    template <int LOADERS>
    DEVICE void start_load_blocked(const T* source) {
        u32 thread = threadIdx.x % LOADERS;
        forget_origin(thread);
        UNROLL for (u32 first = 0; first < ROWS * COLUMNS; first += LOADERS * N) {
            const u32 at = first + thread * N, row = at / (8 * COLUMNS) * 8 + at / 8 % 8;
            start_run(from().at(row, at / 64 % (COLUMNS / 8) * 8 + at % 8), source + at);
        }
    }
};

// A lane's part of 16 rows of a product's left operand, in a `Fragment`'s layout.
template <int DEPTH>
struct Left {
    // By group of 8 columns, and by row.
    Packed<T, 2> pairs[DEPTH / 8][2];

    DEVICE float at(int half, int column) const { return pairs[column / 8][half][column % 2]; }

    // Rounds each `value(half, column)`.
    template <class Value>
    DEVICE static Left of(Value value) {
        Left left;
        left.for_each([&](Packed<T, 2>& pair, int half, int column) {
            pair = generate<T, 2>([&](int i) { return value(half, column + i); });
        });
        return left;
    }

    // Reads `[16, DEPTH]`, or if `TRANSPOSED` the transpose of `[DEPTH, 16]`.
    template <bool TRANSPOSED = false, int PITCH>
    DEVICE static Left read(Corner<PITCH> matrix) {
        if constexpr (TENSOR_CORES) {
            Left left;
            UNROLL for (int k = 0; k < DEPTH; k += 16) {
                u32 words[4];
                if (TRANSPOSED) {
                    const int row = k + lane() % 8 + lane() / 16 * 8;
                    load_matrices_transposed(words, matrix.at(row, lane() / 8 % 2 * 8));
                } else {
                    load_matrices(words, matrix.at(lane() % 16, k + lane() / 16 * 8));
                }
                UNROLL for (int i = 0; i < 4; ++i) left.pairs[k / 8 + i / 2][i % 2] = {{words[i]}};
            }
            return left;
        } else {
            return of([&](int half, int column) {
                const int row = lane_row(half), k = own_column() + column;
                return TRANSPOSED ? matrix(k, row) : matrix(row, k);
            });
        }
    }

    // Calls `body(pair, half, column)`, where `column` counts from `own_column()`.
    template <class Body>
    DEVICE void for_each(Body body) {
        UNROLL for (int group = 0; group < DEPTH / 8; ++group) {
            UNROLL for (int half = 0; half < 2; ++half) body(pairs[group][half], half, group * 8);
        }
    }

    // Writes the 16 rows of `out` from `top` on.
    DEVICE void store(const Rows& out, int top) {
        for_each([&](Packed<T, 2>& pair, int half, int column) {
            out.run<2>(top + lane_row(half), own_column() + column).store(out.first, pair);
        });
    }

    // Writes `16 * DEPTH` elements as blocks of 8 by 8, so that each store of the warp is contiguous.
    DEVICE void store_blocked(T* out) {
        for_each([&](Packed<T, 2>& pair, int half, int column) {
            *(Packed<T, 2>*)(out + (half * DEPTH + column) * 8 + 2 * lane()) = pair;
        });
    }
};

template <int COLUMNS>
DEVICE Left<COLUMNS> rounded(Fragment<COLUMNS>& sums) {
    return Left<COLUMNS>::of([&](int half, int column) { return sums.at(half, column); });
}

// How a right operand is stored. A `LOWER` one has only zeros above its diagonal, as it is stored.
enum Form : u32 { PLAIN = 0, TRANSPOSED = 1, LOWER = 2 };

// `sums += left * right`.
template <u32 FORM = PLAIN, int COLUMNS, int DEPTH, int PITCH>
DEVICE void multiply(Fragment<COLUMNS>& sums, const Left<DEPTH>& left, Corner<PITCH> right) {
    if constexpr (TENSOR_CORES) {
        const T* rights = FORM & TRANSPOSED
                              ? right.at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 8)
                              : right.at(lane() % 16, lane() / 16 * 8);
        UNROLL for (int k = 0; k < DEPTH; k += 16) {
            u32 x[4], y[4];
            UNROLL for (int i = 0; i < 4; ++i) x[i] = left.pairs[k / 8 + i / 2][i % 2].words[0];
            UNROLL for (int n = 0; n < COLUMNS; n += 16) {
                if (FORM & LOWER && (FORM & TRANSPOSED ? k > n : n > k)) continue;
                if (FORM & TRANSPOSED) load_matrices(y, rights + n * PITCH + k);
                else load_matrices_transposed(y, rights + k * PITCH + n);
                tensor_product(*rights, sums.values[n / 8], x, y[0], y[1]);
                tensor_product(*rights, sums.values[n / 8 + 1], x, y[2], y[3]);
            }
        }
    } else {
        DO_NOT_UNROLL for (int k = 0; k < DEPTH; ++k) {
            const auto from_lane = [&](int half) {
                return __shfl_sync(ALL_LANES, left.at(half, k), k % 8 / 2, 4);
            };
            const float x[2] = {from_lane(0), from_lane(1)};
            sums.for_each([&](float& sum, int half, int column) {
                const int n = own_column() + column;
                sum = fmaf(x[half], FORM & TRANSPOSED ? right(n, k) : right(k, n), sum);
            });
        }
    }
}
