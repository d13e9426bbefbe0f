// The gradient's norm, and the optimizers' steps.
#include "common.cuh"

constexpr int N = 4;

// Each block sums every `gridDim.x`-th tile into its element of `out`.
template <class Element>
DEVICE void sum_squares(const Element* input, float* out, u64 len, float scale) {
    constexpr int RUNS = 4;
    Floats<N> sums = {};
    const auto read = [&](Run<N> run) { return run.load(input); };
    const auto add = [&](Run<N>, auto x) {
        UNROLL for (int i = 0; i < N; ++i) sums[i] = fmaf(x[i] * scale, x[i] * scale, sums[i]);
    };
    for (u64 tile = blockIdx.x; tile * (THREADS * RUNS * N) < len; tile += gridDim.x) {
        for_each_run<N, RUNS>(tile, len, aligned(input), read, add);
    }
    const float sum = reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), THREADS, Add{});
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

KERNEL(THREADS) sum_squares_f32(const float* input, float* out, u64 len, float scale) {
    follow_previous_kernel();
    sum_squares(input, out, len, scale);
}

KERNEL(THREADS) sum_squares_bf16(const bf16* input, float* out, u64 len, float scale) {
    follow_previous_kernel();
    sum_squares(input, out, len, scale);
}

struct Update {
    float* master;
    // Null, `bf16`, or with `working_is_f16` `f16`.
    void* working;
    const float *gradient, *sum_squares;
    u64 len;
    float gradient_scale, clip_norm, weight_scale, l2;
    bool working_is_f16;

    // Calls `step(run, state, gradients, weights)` with the clipped gradients and the decayed
    // weights, and writes the weights that it leaves.
    template <class Read, class Step>
    DEVICE void apply(bool state_aligned, Read read_state, Step step) const {
        const float total = *sum_squares;
        const auto read = [&](Run<N> run) {
            typedef decltype(read_state(run)) State;
            return Loaded<State>{run.load(master), run.load(gradient), read_state(run)};
        };
        const bool is_aligned = state_aligned && aligned(master, gradient) && (u64)working % 8 == 0;
        for_each_run<N, 1>(blockIdx.x, len, is_aligned, read, [&](Run<N> run, auto loaded) {
            if (!(fabsf(total) < INFINITE)) return;
            const float factor = gradient_scale * fminf(1.0f, clip_norm / (sqrtf(total) + 1e-6f));
            Floats<N> gradients, weights;
            UNROLL for (int i = 0; i < N; ++i) {
                weights[i] = loaded.weights[i] * weight_scale;
                gradients[i] = fmaf(l2, weights[i], loaded.gradients[i] * factor);
            }
            step(run, loaded.state, gradients, weights);
            run.store(master, pack<float>(weights));
            if (working && working_is_f16) run.store((f16*)working, pack<f16>(weights));
            else if (working) run.store((bf16*)working, pack<bf16>(weights));
        });
    }

    template <class State>
    struct Loaded {
        Packed<float> weights, gradients;
        State state;
    };
};

struct Adam {
    float *first, *second;
    float first_rate, second_rate;
    // `learning_rate / corrections[0]`, and the root of `corrections[1]`.
    float step_size, root_correction;
    float epsilon;
};

KERNEL(THREADS) adam(Update update, Adam adam) {
    follow_previous_kernel();
    const auto read = [&](Run<N> run) {
        return several(run.load(adam.first), run.load(adam.second));
    };
    const auto step = [&](Run<N> run, auto state, const Floats<N>& gradients, Floats<N>& weights) {
        Floats<N> first = state[0].unpack(), second = state[1].unpack();
        UNROLL for (int i = 0; i < N; ++i) {
            const float gradient = gradients[i];
            first[i] = fmaf(gradient - first[i], adam.first_rate, first[i]);
            second[i] = fmaf(gradient * gradient - second[i], adam.second_rate, second[i]);
            const float denominator = sqrtf(second[i]) / adam.root_correction + adam.epsilon;
            weights[i] -= adam.step_size * (first[i] / denominator);
        }
        run.store(adam.first, pack<float>(first));
        run.store(adam.second, pack<float>(second));
    };
    update.apply(aligned(adam.first, adam.second), read, step);
}

// `velocity` may be null.
KERNEL(THREADS) sgd(Update update, float* velocity, float momentum, float learning_rate) {
    follow_previous_kernel();
    const auto read = [&](Run<N> run) { return velocity ? run.load(velocity) : Packed<float>{}; };
    const auto step = [&](Run<N> run, auto old, const Floats<N>& gradients, Floats<N>& weights) {
        const auto moved = generate<float>([&](int i) { return momentum * old[i] + gradients[i]; });
        UNROLL for (int i = 0; i < N; ++i) weights[i] = fmaf(-learning_rate, moved[i], weights[i]);
        if (velocity) run.store(velocity, moved);
    };
    update.apply(aligned(velocity), read, step);
}
