// Tiles of `TILE` tokens by `SLICE` elements of a head, a warp's products of them, and its softmax.
//
// Each of a block's four warps owns 16 rows of a product. `f32` keeps the tensor cores' layout, and
// multiplies on the ordinary cores.
#pragma once
#include "fragment.cuh"

constexpr int TILE = 64, TILE_THREADS = 128;
constexpr int N = VECTOR<T>;
// One more run in each row spreads the rows over the banks.
constexpr int PITCH = SLICE + N;

DEVICE int warp_row() { return threadIdx.x / 32 * 16; }
// The lane's first or second row in the tile.
DEVICE int own_row(int half) { return warp_row() + lane_row(half); }

// One head's elements for all tokens of a sequence.
struct Head {
    T* first;
    u64 stride;
    int tokens, head_dim;
    // Every row of every head is a whole number of aligned runs.
    bool whole;

    DEVICE Run<N> run(int token, int column) const {
        return {token * stride + column, token < tokens ? head_dim - column : 0, whole};
    }

    // Writes `sums` times each row's factor.
    DEVICE void store(int first_token, int slice, Fragment<SLICE>& sums, Floats<2> factors) const {
        UNROLL for (int half = 0; half < 2; ++half) {
            UNROLL for (int column = 0; column < SLICE; column += 8) {
                const Run<N> at =
                    run(first_token + own_row(half), slice * SLICE + column + own_column());
                Run<2>{at.first, at.count, whole}.store(first, generate<T, 2>([&](int i) {
                    return sums.at(half, column + i) * factors[half];
                }));
            }
        }
    }
};

// One of the block's tiles in shared memory.
struct Tile {
    T* elements;

    DEVICE explicit Tile(int index) : elements((T*)dynamic_shared() + index * TILE * PITCH) {}

    DEVICE T* at(int row, int column) const { return elements + row * PITCH + column; }

    // Zeros stand for what the head lacks. `finish_copies` and a barrier complete the load.
    DEVICE void start_load(const Head& head, int first_token, int slice) const {
        constexpr int RUNS = SLICE / N, ROWS = TILE_THREADS / RUNS;
        u32 thread = threadIdx.x;
        forget_origin(thread);
        const int top = thread / RUNS, column = thread % RUNS * N;
        const auto source = [&](int row) {
            return head.run(first_token + row, slice * SLICE + column);
        };
        if (head.whole) {
            UNROLL for (int row = 0; row < TILE; row += ROWS) {
                const Run<N> run = source(top + row);
                const bool present = run.count > 0;
                start_copy(at(top + row, column), head.first + (present ? run.first : 0), present);
            }
        } else {
            DO_NOT_UNROLL for (int row = top; row < TILE; row += ROWS) {
                *(Packed<T>*)at(row, column) = source(row).load(head.first);
            }
        }
    }
};

// `sums += left * transposed(right)`, for the warp's rows of `left`.
template <class Element = T>
DEVICE void multiply_rows(Fragment<TILE>& sums, Tile left, Tile right) {
    if constexpr (sizeof(Element) == 2) {
        const T* lefts = left.at(warp_row() + lane() % 16, lane() / 16 * 8);
        const T* rights = right.at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 8);
        UNROLL for (int k = 0; k < SLICE; k += 16) {
            u32 x[4], y[4];
            load_matrices(x, lefts + k);
            UNROLL for (int group = 0; group < TILE / 8; group += 2) {
                load_matrices(y, rights + group * 8 * PITCH + k);
                tensor_product(Element{}, sums.values[group], x, y[0], y[1]);
                tensor_product(Element{}, sums.values[group + 1], x, y[2], y[3]);
            }
        }
    } else {
        DO_NOT_UNROLL for (int k = 0; k < SLICE; k += 4) {
            const auto four = [&](Tile tile, int row) {
                return *(const Floats<4>*)tile.at(row, k);
            };
            sums.for_each([&](float& sum, int half, int column) {
                const Floats<4> x = four(left, own_row(half));
                const Floats<4> y = four(right, own_column() + column);
                UNROLL for (int i = 0; i < 4; ++i) sum = fmaf(x[i], y[i], sum);
            });
        }
    }
}

// `sums += weights * right`, with the weights rounded to the element type.
template <class Element = T>
DEVICE void multiply_weights(Fragment<SLICE>& sums, const Fragment<TILE>& weights, Tile right) {
    if constexpr (sizeof(Element) == 2) {
        const T* rights = right.at(lane() % 16, lane() / 16 * 8);
        UNROLL for (int k = 0; k < TILE; k += 16) {
            u32 x[4], y[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const float* pair = weights.values[k / 8 + i / 2] + i % 2 * 2;
                x[i] = pack_pair(Element{}, pair[0], pair[1]);
            }
            UNROLL for (int group = 0; group < SLICE / 8; group += 2) {
                load_matrices_transposed(y, rights + k * PITCH + group * 8);
                tensor_product(Element{}, sums.values[group], x, y[0], y[1]);
                tensor_product(Element{}, sums.values[group + 1], x, y[2], y[3]);
            }
        }
    } else {
        UNROLL for (int group = 0; group < TILE / 8; ++group) {
            DO_NOT_UNROLL for (int k = 0; k < 8; ++k) {
                const float* held = weights.values[group];
                const float x[2] = {__shfl_sync(ALL_LANES, k % 2 ? held[1] : held[0], k / 2, 4),
                                    __shfl_sync(ALL_LANES, k % 2 ? held[3] : held[2], k / 2, 4)};
                const float* y = (const float*)right.at(group * 8 + k, own_column());
                sums.for_each([&](float& sum, int half, int column) {
                    sum = fmaf(x[half], y[column], sum);
                });
            }
        }
    }
}

// The running softmax of a lane's two rows. Each lane sums only its own columns until the end.
struct Softmax {
    Floats<2> largest = {{-INFINITE, -INFINITE}}, sums = {};

    // Turns scores into weights, and rescales what `mixed` holds so far to match them.
    DEVICE void absorb(Fragment<TILE>& scores, Fragment<SLICE>& mixed) {
        Floats<2> larger = largest, shifts, shrink;
        scores.for_each([&](float& score, int half, int) {
            larger[half] = max_or_nan(larger[half], score);
        });
        larger = reduce(larger, 4, Larger{});
        UNROLL for (int half = 0; half < 2; ++half) {
            shifts[half] = softmax_shift(larger[half]);
            shrink[half] = fast_exp(largest[half] - shifts[half]);
            sums[half] *= shrink[half];
        }
        largest = larger;
        mixed.for_each([&](float& value, int half, int) { value *= shrink[half]; });
        scores.for_each([&](float& score, int half, int) {
            score = fast_exp(score - shifts[half]);
            sums[half] += score;
        });
    }
};
