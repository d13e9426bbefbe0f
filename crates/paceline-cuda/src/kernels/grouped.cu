// The experts' products for every card, on the tensor cores in 16 bits, and their SwiGLU.
//
// A block makes a square tile, and a warp 32 by 64 of it. FP8 operands are widened as they are loaded.
#include "fragment.cuh"
#include "groups.cuh"

constexpr int N = VECTOR<T>, TILE = 128, DEPTH = 4 * N, WARP_ROWS = 32, WARP_COLUMNS = 64;
constexpr bool TENSOR_CORES = sizeof(T) == 2;

struct Operand {
    const void* buffer;
    const int* tokens;
    const float* scale;
    // From one row to the next, and from one expert's matrix to the next.
    u64 stride, step;
    // The stored rows, which `tokens` may name.
    u64 height;
    Type type;
    // The elements are `T`, and every row is a whole number of aligned runs.
    bool whole;

    DEVICE float factor() const { return scale ? *scale : 1.0f; }
};

// The part of an operand that a block reads: `rows` from `first` on, and the columns up to `end`.
struct Source {
    const Operand& operand;
    u64 start;
    u32 first, rows, column, end;
};

// A slice of the summed axis. With `OUTER` that counts the rows, as they are stored.
template <bool OUTER>
struct alignas(16) Slice {
    // One more run in each row spreads the rows over the banks.
    static constexpr int ROWS = OUTER ? DEPTH : TILE, RUNS = (OUTER ? TILE : DEPTH) / N;
    T elements[ROWS][(RUNS + 1) * N];

    DEVICE const T* at(int outer, int k) const {
        return OUTER ? &elements[k][outer] : &elements[outer][k];
    }

    DEVICE void start_load(const Source& source, u32 depth) {
        const Operand& operand = source.operand;
        UNROLL for (int turn = 0; turn < ROWS * RUNS / THREADS; ++turn) {
            const u32 run = turn * THREADS + threadIdx.x, row = run / RUNS + (OUTER ? depth : 0);
            const u32 column = source.column + run % RUNS * N + (OUTER ? 0 : depth);
            bool present = row < source.rows && column < source.end;
            u64 stored = source.first + row;
            if (present && operand.tokens) {
                stored = operand.tokens[stored], present = stored < operand.height;
            }
            const u64 first = present ? source.start + stored * operand.stride + column : 0;
            T* target = &elements[run / RUNS][run % RUNS * N];
            if (operand.whole) {
                start_copy(target, (const T*)operand.buffer + first, present);
                continue;
            }
            DO_NOT_UNROLL for (int i = 0; i < N; ++i) {
                const bool exists = present && column + i < source.end;
                store_one(target, i, exists ? load_as(operand.type, operand.buffer, first + i) : 0.0f);
            }
        }
    }

    // Four matrices of 8 by 8. The lane names a row of one, which starts at `(outer, k)`.
    DEVICE void read(u32 (&words)[4], int outer, int k) const {
        if (OUTER) load_matrices_transposed(words, at(outer, k + lane() % 8));
        else load_matrices(words, at(outer + lane() % 8, k));
    }
};

struct Sums {
    const int top = threadIdx.x / 64 * WARP_ROWS, left = threadIdx.x / 32 % 2 * WARP_COLUMNS;
    Fragment<WARP_COLUMNS> halves[2];

    template <class Left, class Right>
    DEVICE void add(const Left& lefts, const Right& rights) {
        if constexpr (TENSOR_CORES) {
            const int odd = lane() / 8 % 2 * 8, upper = lane() / 16 * 8;
            UNROLL for (int k = 0; k < DEPTH; k += 16) {
                u32 x[2][4], y[4];
                UNROLL for (int m = 0; m < 2; ++m) lefts.read(x[m], top + 16 * m + odd, k + upper);
                UNROLL for (int n = 0; n < WARP_COLUMNS; n += 16) {
                    rights.read(y, left + n + upper, k + odd);
                    UNROLL for (int i = 0; i < 4; ++i) {
                        tensor_product(*lefts.at(0, 0), halves[i / 2].values[n / 8 + i % 2], x[i / 2],
                                       y[i % 2 * 2], y[i % 2 * 2 + 1]);
                    }
                }
            }
        } else {
            DO_NOT_UNROLL for (int k = 0; k < DEPTH; ++k) {
                for_each([&](float& sum, int row, int column) {
                    sum = fmaf(load_one(lefts.at(row, k), 0), load_one(rights.at(column, k), 0), sum);
                });
            }
        }
    }

    // Calls `body(sum, row, column)`, counted within the tile.
    template <class Body>
    DEVICE void for_each(Body body) {
        UNROLL for (int m = 0; m < 2; ++m) {
            halves[m].for_each([&](float& sum, int half, int column) {
                body(sum, top + 16 * m + lane_row(half), left + own_column() + column);
            });
        }
    }
};

struct Product {
    Groups groups;
    void* out;
    // The columns of `out`, and the other size that the groups do not give.
    u32 n, other;
    Type type;
    bool accumulate;
};

// Writes `rows` by `columns` of the product to the output, from element `corner` on.
template <bool LEFT_OUTER, bool RIGHT_OUTER>
DEVICE void multiply_tile(const Product& product, const Source& left, const Source& right, u32 k,
                          u64 corner, u32 rows, u32 columns) {
    __shared__ Slice<LEFT_OUTER> lefts[2];
    __shared__ Slice<RIGHT_OUTER> rights[2];
    Sums sums;
    // Each turn starts loading one slice, and multiplies the one before.
    DO_NOT_UNROLL for (u32 turn = 0; turn * DEPTH < k + DEPTH; ++turn) {
        finish_copies();
        __syncthreads();
        if (turn * DEPTH < k) {
            lefts[turn % 2].start_load(left, turn * DEPTH);
            rights[turn % 2].start_load(right, turn * DEPTH);
        }
        if (turn > 0 && sums.top < rows && sums.left < columns) {
            sums.add(lefts[~turn % 2], rights[~turn % 2]);
        }
    }
    const float factor = left.operand.factor() * right.operand.factor();
    const auto write = [&](auto* out) {
        sums.for_each([&](float sum, u32 row, u32 column) {
            if (row >= rows || column >= columns) return;
            const u64 index = corner + (u64)row * product.n + column;
            store_one(out, index, sum * factor + (product.accumulate ? load_one(out, index) : -0.0f));
        });
    };
    if (LEFT_OUTER && TENSOR_CORES && product.type == F32) write((f32*)product.out);
    else write((T*)product.out);
}

// The grid has enough blocks for the most tiles that the groups can make.
template <bool RIGHT_OUTER>
DEVICE void multiply_rows(const Product& product, const Operand& left, const Operand& right) {
    const u32 n = product.n, k = product.other, across = (n + TILE - 1) / TILE;
    const Place place = place_in_bands(blockIdx.x, gridDim.x / across, across);
    const Span span = product.groups.tile(place.row, TILE);
    if (span.count == 0) return;
    const u32 column = place.column * TILE;
    const u64 start = span.expert * right.step;
    multiply_tile<false, RIGHT_OUTER>(product, {left, 0, span.first, span.count, 0, k},
                                      RIGHT_OUTER ? Source{right, start, 0, k, column, n}
                                                  : Source{right, start, column, n - column, 0, k},
                                      k, (u64)span.first * n + column, span.count, n - column);
}

KERNEL(THREADS, 2) product_inner(Product product, Operand left, Operand right) {
    follow_previous_kernel();
    multiply_rows<false>(product, left, right);
}

KERNEL(THREADS, 2) product_outer(Product product, Operand left, Operand right) {
    follow_previous_kernel();
    multiply_rows<true>(product, left, right);
}

KERNEL(THREADS, 2) gradient(Product product, Operand left, Operand right) {
    follow_previous_kernel();
    const u32 m = product.other, n = product.n;
    const Place place = place_in_bands(blockIdx.x, (m + TILE - 1) / TILE, (n + TILE - 1) / TILE);
    const Span span = product.groups.of(blockIdx.y);
    const u32 top = place.row * TILE, column = place.column * TILE;
    multiply_tile<true, true>(product, {left, 0, span.first, span.count, top, m},
                              {right, 0, span.first, span.count, column, n}, span.count,
                              ((u64)span.expert * m + top) * n + column, m - top, n - column);
}

// A warp takes a row.
struct GatesAndUps {
    Groups groups;
    const T* gate_up;
    const float* weights;
    u32 width;
    bool whole;

    DEVICE u64 row() const { return thread_in_grid() / 32; }

    // Calls `body(gates, ups, activations, weight)` with the places of each of the lane's runs.
    template <class Body>
    DEVICE void for_each(Body body) const {
        if (row() >= groups.used()) return;
        for (u32 column = lane() * N; column < width; column += 32 * N) {
            const Run<N> gates = {2 * row() * width + column, remaining<N>(column, width), whole};
            body(gates, gates.at(gates.first + width), gates.at(row() * width + column),
                 weights[row()]);
        }
    }
};

KERNEL(THREADS) swiglu(GatesAndUps inputs, T* out, float* largest) {
    follow_previous_kernel();
    Amax<T> amax;
    inputs.for_each([&](Run<N> gates, Run<N> ups, Run<N> made, float weight) {
        const Packed<T> values =
            weighted_swiglu(gates.load(inputs.gate_up), ups.load(inputs.gate_up), weight);
        UNROLL for (int i = 0; i < N; ++i) amax.note(values[i]);
        made.store(out, values);
    });
    amax.publish(largest);
}

KERNEL(THREADS) swiglu_backward(GatesAndUps inputs, const T* gradient, T* out, float* of_weights,
                                float* largest) {
    follow_previous_kernel();
    Amax<T> amax;
    float of_weight = 0.0f;
    inputs.for_each([&](Run<N> gates, Run<N> ups, Run<N> made, float weight) {
        Packed<T> gate = gates.load(inputs.gate_up), up = ups.load(inputs.gate_up);
        weighted_swiglu_backward(gate, up, weight, made.load(gradient), of_weight);
        UNROLL for (int i = 0; i < N; ++i) amax.note(gate[i]), amax.note(up[i]);
        gates.store(out, gate);
        ups.store(out, up);
    });
    of_weight = reduce(of_weight, 32, Add{});
    if (lane() == 0 && inputs.row() < inputs.groups.used()) of_weights[inputs.row()] = of_weight;
    amax.publish(largest);
}
