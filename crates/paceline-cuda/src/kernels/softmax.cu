// Softmax and its gradient, with a team of `lanes` threads for each row.
//
// Each pass reads the row again, mostly from the cache. A thread writes only the runs that it has
// read itself, so the output may be an input.
#include "common.cuh"

constexpr int N = VECTOR<T>;

struct Shape {
    u64 rows;
    int width, lanes;
    // All rows are whole numbers of aligned 16-byte runs.
    bool whole;

    // Calls `use` with each of this thread's runs. A team past the last row has none.
    template <class Use>
    DEVICE void each_run(Use use) const {
        const u64 row = thread_in_grid() / lanes;
        if (row >= rows) return;
        for (int column = threadIdx.x % lanes * N; column < width; column += lanes * N) {
            use(Run<N>{row * width + column, width - column, whole});
        }
    }
};

KERNEL(THREADS) softmax(const T* input, T* out, Shape shape) {
    follow_previous_kernel();
    float largest = -INFINITE, sum = 0.0f;
    shape.each_run([&](Run<N> run) {
        const Packed<T> x = run.load(input);
        UNROLL for (int i = 0; i < N; ++i) {
            if (run.has(i)) largest = max_or_nan(largest, x[i]);
        }
    });
    largest = reduce(largest, shape.lanes, Larger{});
    shape.each_run([&](Run<N> run) {
        const Packed<T> x = run.load(input);
        UNROLL for (int i = 0; i < N; ++i) {
            if (run.has(i)) sum += expf(x[i] - largest);
        }
    });
    const float factor = 1.0f / reduce(sum, shape.lanes, Add{});
    shape.each_run([&](Run<N> run) {
        const Packed<T> x = run.load(input);
        run.store(out, generate<T>([&](int i) { return expf(x[i] - largest) * factor; }));
    });
}

KERNEL(THREADS) softmax_backward(const T* softmax, const T* gradient, T* out, Shape shape) {
    follow_previous_kernel();
    float mean = 0.0f;
    shape.each_run([&](Run<N> run) {
        const Packed<T> weights = run.load(softmax), g = run.load(gradient);
        UNROLL for (int i = 0; i < N; ++i) mean = fmaf(weights[i], g[i], mean);
    });
    mean = reduce(mean, shape.lanes, Add{});
    shape.each_run([&](Run<N> run) {
        const Packed<T> weights = run.load(softmax), g = run.load(gradient);
        run.store(out, generate<T>([&](int i) { return weights[i] * (g[i] - mean); }));
    });
}
