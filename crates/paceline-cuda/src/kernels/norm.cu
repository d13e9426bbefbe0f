// RMSNorm, or with `LAYER` LayerNorm, and its gradients.
//
// A team of `lanes` threads shares a row, and a thread takes every `lanes`-th run of it. With
// `WHOLE` it holds its runs in registers. Without, it reads them again in each pass, element by
// element, and so takes any width and alignment; the sums have the same order.
#include "common.cuh"

constexpr int N = VECTOR<T>;
// The most runs that a thread holds. LayerNorm's backward needs registers for the bias's sums too.
constexpr int RUNS = LAYER ? 3 : 4;
constexpr int MAX_THREADS = 512;

struct Shape {
    u64 rows, groups, stride;
    int width, lanes;
    float epsilon, weight_offset;

    DEVICE int teams() const { return blockDim.x / lanes; }
    DEVICE int runs() const { return (width - 1) / (lanes * N) + 1; }
    // See `block_from_last`.
    DEVICE u64 offset_from_last(u64 index) const { return offset(rows - 1 - index); }
    DEVICE u64 offset(u64 row) const {
        return groups == 1 ? row * stride : row / groups * stride + row % groups * width;
    }
};

// A thread's share of a row. Beyond the last row, `width` is zero.
struct Share {
    int first, step, width, runs;

    DEVICE Share(const Shape& shape, bool present)
        : first((threadIdx.x & (shape.lanes - 1)) * N), step(shape.lanes * N),
          width(present ? shape.width : 0), runs(shape.runs()) {}

    DEVICE Run<N> run(int r) const {
        const int column = first + r * step;
        return {(u64)column, width - column, WHOLE};
    }

    template <class Body>
    DEVICE void for_each(Body body) const {
        if (WHOLE) {
            UNROLL for (int r = 0; r < RUNS; ++r) body(r, run(r));
        } else {
            DO_NOT_UNROLL for (int r = 0; r < runs; ++r) body(r, run(r));
        }
    }

    // Skips the runs that do not exist.
    template <class Body>
    DEVICE void for_each_present(Body body) const {
        for_each([&](int r, Run<N> run) {
            if (run.count > 0) body(r, run);
        });
    }
};

// The elements of a share.
struct Row {
    const T* elements;
    Packed<T> held[RUNS];

    DEVICE Row(const Share& share, const T* elements) : elements(elements) {
        if (WHOLE) share.for_each([&](int r, Run<N> run) { held[r] = run.load(elements); });
    }

    DEVICE Packed<T> operator()(int r, Run<N> run) {
        if (WHOLE) {
            UNROLL for (u32& word : held[r].words) forget_origin(word);
        }
        return WHOLE ? held[r] : run.load(elements);
    }
};

DEVICE float mean_of(Row& row, const Share& share, const Shape& shape) {
    if (!LAYER) return 0.0f;
    float sum = 0.0f;
    share.for_each_present([&](int r, Run<N> run) {
        const Packed<T> x = row(r, run);
        UNROLL for (int i = 0; i < N; ++i) sum += x[i];
    });
    return reduce(sum, shape.lanes, Add{}) / shape.width;
}

// Zero for the elements that a run, which is present, lacks.
DEVICE float centered(const Packed<T>& x, int i, Run<N> run, float mean) {
    return !LAYER ? x[i] : run.has(i) ? x[i] - mean : 0.0f;
}

DEVICE float inverse_deviation(float sum_squares, const Shape& shape) {
    return 1.0f / sqrtf(sum_squares / shape.width + shape.epsilon);
}

struct Forward {
    const T *input, *addend;
    T* sum;
    const T *weight, *bias;
    T* out;
    // `[rows, 2]` to use in place of the rows' own, or null.
    const float* sums;
    float* amax;
};

// Writes `input + addend`, and makes that the row.
DEVICE void add_residual(Row& row, const Share& share, const T* addend, T* sum) {
    Row addends(share, addend);
    share.for_each_present([&](int r, Run<N> run) {
        const Packed<T> x = row(r, run), y = addends(r, run);
        const Packed<T> added = generate<T>([&](int i) { return x[i] + y[i]; });
        run.store(sum, added);
        if (WHOLE) row.held[r] = added;
    });
    row.elements = sum;
}

KERNEL(MAX_THREADS, 2) norm_forward(Forward buffers, Shape shape) {
    follow_previous_kernel();
    const u64 index = block_from_last() * shape.teams() + threadIdx.x / shape.lanes;
    const u64 offset = shape.offset(index);
    const Share share(shape, index < shape.rows);
    Row row(share, buffers.input + offset);
    if (buffers.addend) add_residual(row, share, buffers.addend + offset, buffers.sum + offset);
    Row weights(share, buffers.weight);

    const float mean = mean_of(row, share, shape);
    float squares = 0.0f;
    share.for_each_present([&](int r, Run<N> run) {
        const Packed<T> x = row(r, run);
        UNROLL for (int i = 0; i < N; ++i) {
            squares = fmaf(centered(x, i, run, mean), centered(x, i, run, mean), squares);
        }
    });
    squares = reduce(squares, shape.lanes, Add{});
    if (buffers.sums && index < shape.rows) squares = buffers.sums[2 * index];
    const float inverse = inverse_deviation(squares, shape);

    Amax<T> amax;
    share.for_each_present([&](int r, Run<N> run) {
        const Packed<T> x = row(r, run), weight = weights(r, run);
        const Packed<T> bias = buffers.bias ? run.load(buffers.bias) : Packed<T>{};
        run.store(buffers.out + offset, generate<T>([&](int i) {
            const float factor = weight[i] + shape.weight_offset;
            return amax.note(fmaf(centered(x, i, run, mean) * inverse, factor, bias[i]));
        }));
    });
    amax.publish(buffers.amax);
}

struct Backward {
    const T *input, *weight, *gradient, *addend;
    T* out;
    // `[blocks, width]` each, or null.
    float *weight_partials, *bias_partials;
    // Without `WHOLE`: `[2, runs, threads in the grid]`.
    Floats<N>* scratch;
    const float* sums;
    float* amax;
};

// A thread's sums over its rows, for its columns of a parameter's gradient.
struct ColumnSums {
    Floats<N> held[RUNS];
    Floats<N>* scratch;

    DEVICE ColumnSums(const Shape& shape, Floats<N>* all, int parameter) {
        const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
        scratch = all + parameter * shape.runs() * threads() + thread;
        Share(shape, true).for_each([&](int r, Run<N>) { (*this)[r] = {}; });
    }

    DEVICE static u64 threads() { return gridDim.x * blockDim.x; }
    DEVICE Floats<N>& operator[](int r) { return WHOLE ? held[r] : scratch[r * threads()]; }

    // Adds up the block's teams, in their order, into its row of `partials`.
    DEVICE void publish(const Shape& shape, float* partials) {
        if (!partials) return;
        __shared__ Floats<N> of_thread[MAX_THREADS];
        const Share share(shape, true);
        partials += (u64)blockIdx.x * shape.width;
        share.for_each([&](int r, Run<N>) {
            __syncthreads();
            of_thread[threadIdx.x] = (*this)[r];
            __syncthreads();
            const int columns = min(share.step, shape.width - r * share.step);
            DO_NOT_UNROLL for (int column = threadIdx.x; column < columns; column += blockDim.x) {
                float sum = 0.0f;
                DO_NOT_UNROLL for (u32 first = 0; first < blockDim.x; first += shape.lanes) {
                    sum += of_thread[first + column / N].values[column % N];
                }
                partials[r * share.step + column] = sum;
            }
        });
    }
};

// With `c` the centered row and `g = gradient * weight`, the input's gradient is
// `inverse * (g - mean(g) - c * inverse^2 * mean(g * c))`; RMSNorm has no `mean(g)`.
struct Statistics {
    float mean, inverse, mean_gradient, projection;
};

// The row's two sums are `given`, unless that is null.
DEVICE Statistics statistics_of(Row& row, Row& gradients, const T* weights, const float* given,
                                const Share& share, const Shape& shape) {
    const float mean = mean_of(row, share, shape);
    constexpr int LAST = LAYER ? 2 : 1;
    Floats<LAST + 1> sums = {};
    share.for_each_present([&](int r, Run<N> run) {
        const Packed<T> x = row(r, run), gradient = gradients(r, run), weight = run.load(weights);
        UNROLL for (int i = 0; i < N; ++i) {
            const float c = centered(x, i, run, mean);
            const float g = gradient[i] * (weight[i] + shape.weight_offset);
            sums[0] = fmaf(c, c, sums[0]);
            sums[1] = fmaf(g, c, sums[1]);
            if (LAYER) sums[LAST] += g;
        }
    });
    sums = reduce(sums, shape.lanes, Add{});
    if (given) sums[0] = given[0], sums[1] = given[1];
    const float inverse = inverse_deviation(sums[0], shape);
    const float mean_gradient = LAYER ? sums[LAST] / shape.width : 0.0f;
    return {mean, inverse, mean_gradient, sums[1] / shape.width * inverse};
}

// A block takes every `gridDim.x`-th group of rows. `WHOLE` RMSNorm has no bias gradient.
KERNEL(MAX_THREADS, 1) norm_backward(Backward buffers, Shape shape) {
    follow_previous_kernel();
    constexpr bool BIAS = LAYER || !WHOLE;
    ColumnSums weight_sums(shape, buffers.scratch, 0), bias_sums(shape, buffers.scratch, 1);
    Amax<T> amax;
    const u32 teams = shape.teams(), team = threadIdx.x / shape.lanes;
    for (u64 first = blockIdx.x * teams; first < shape.rows; first += gridDim.x * teams) {
        const u64 offset = shape.offset_from_last(first + team);
        const bool present = first + team < shape.rows;
        const Share share(shape, present);
        Row row(share, buffers.input + offset), gradients(share, buffers.gradient + offset);
        Row addends(Share(shape, present && buffers.addend), buffers.addend + offset);
        const float* sums =
            present && buffers.sums ? buffers.sums + 2 * (shape.rows - 1 - first - team) : nullptr;
        const Statistics of_row = statistics_of(row, gradients, buffers.weight, sums, share, shape);

        share.for_each_present([&](int r, Run<N> run) {
            const Packed<T> x = row(r, run), gradient = gradients(r, run);
            const Packed<T> weight = run.load(buffers.weight);
            Floats<N> out;
            UNROLL for (int i = 0; i < N; ++i) {
                const float normalized = centered(x, i, run, of_row.mean) * of_row.inverse;
                const float factor = weight[i] + shape.weight_offset;
                const float g = fmaf(gradient[i], factor, -of_row.mean_gradient);
                const float across = fmaf(-normalized, of_row.projection, g);
                out[i] = run.has(i) ? of_row.inverse * across : 0.0f;
                weight_sums[r][i] = fmaf(gradient[i], normalized, weight_sums[r][i]);
                if (BIAS) bias_sums[r][i] += gradient[i];
            }
            if (buffers.addend) {
                const Packed<T> rounded = pack<T>(out), addend = addends(r, run);
                UNROLL for (int i = 0; i < N; ++i) out[i] = rounded[i] + addend[i];
            }
            UNROLL for (int i = 0; i < N; ++i) amax.note(out[i]);
            run.store(buffers.out + offset, pack<T>(out));
        });
    }
    weight_sums.publish(shape, buffers.weight_partials);
    if (BIAS) bias_sums.publish(shape, buffers.bias_partials);
    amax.publish(buffers.amax);
}

// A warp takes a row. `gradient` and `weight` may be null.
KERNEL(THREADS) norm_sums(const T* input, const T* gradient, const T* weight, float* out,
                          Shape shape, float scale) {
    follow_previous_kernel();
    const u64 row = thread_in_grid() / 32;
    if (row >= shape.rows) return;
    const u64 offset = shape.offset(row);
    Floats<2> sums = {};
    for (int column = threadIdx.x % 32 * N; column < shape.width; column += 32 * N) {
        const Run<N> run = {(u64)column, shape.width - column, WHOLE};
        const Packed<T> x = run.load(input + offset);
        UNROLL for (int i = 0; i < N; ++i) sums[0] = fmaf(x[i], x[i], sums[0]);
        if (!gradient) continue;
        const Packed<T> g = run.load(gradient + offset), w = run.load(weight);
        UNROLL for (int i = 0; i < N; ++i) sums[1] = fmaf(g[i] * w[i], x[i], sums[1]);
    }
    sums = reduce(sums, 32, Add{});
    if (threadIdx.x % 32 == 0) out[2 * row] = sums[0] * scale, out[2 * row + 1] = sums[1] * scale;
}
