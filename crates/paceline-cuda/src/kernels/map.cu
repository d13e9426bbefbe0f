// Functions of one number, and their slopes.
#include "common.cuh"

constexpr int N = VECTOR<T>;

enum Kind : u32 { AFFINE, RELU, GELU, GELU_TANH, SILU, TANH, EXP, LOG, SQRT, SIGMOID };

struct Function {
    Kind kind;
    float scale, shift;
};

DEVICE float normal_share(float x) { return fmaf(0.5f, erff(x * 0.707106781186547524f), 0.5f); }
DEVICE float normal_density(float x) { return 0.398942280401432678f * expf(-0.5f * x * x); }

// The slope is even, and on the negative side `1 - sigmoid` does not cancel.
DEVICE float sigmoid_slope(float x) {
    const float small = sigmoid<T>(-fabsf(x));
    return small * (1.0f - small);
}

DEVICE float tanh_slope(float x) {
    const float small = sigmoid<T>(-2.0f * fabsf(x));
    return 4.0f * small * (1.0f - small);
}

// It selects, since a slope of zero times an infinite gradient would be NaN.
DEVICE float relu_gradient(float x, float gradient) {
    return x > 0.0f ? gradient : x <= 0.0f ? 0.0f : x;
}

DEVICE Packed<T> apply(Function function, Packed<T> input) {
    const auto each = [&](auto of) { return generate<T>([&](int i) { return of(input[i]); }); };
    switch (function.kind) {
        case AFFINE: return each([&](float x) { return fmaf(x, function.scale, function.shift); });
        case RELU: return each([](float x) { return max_or_nan(x, 0.0f); });
        case GELU: return each([](float x) { return x * normal_share(x); });
        case GELU_TANH: return each([](float x) { return x * tanh_gate<T>(x); });
        case SILU: return each([](float x) { return x * sigmoid<T>(x); });
        case SIGMOID: return each([](float x) { return sigmoid<T>(x); });
        case TANH: return each([](float x) { return tanhf(x); });
        case EXP: return each([](float x) { return expf(x); });
        case LOG: return each([](float x) { return logf(x); });
        default: return each([](float x) { return sqrtf(x); });
    }
}

DEVICE Packed<T> apply_slope(Function function, Packed<T> input, Packed<T> gradient) {
    const auto each = [&](auto slope) {
        return generate<T>([&](int i) { return gradient[i] * slope(input[i]); });
    };
    switch (function.kind) {
        case AFFINE: return each([&](float) { return function.scale; });
        case RELU: return generate<T>([&](int i) { return relu_gradient(input[i], gradient[i]); });
        case GELU: return each([](float x) { return fmaf(x, normal_density(x), normal_share(x)); });
        case GELU_TANH: return each([](float x) { return gelu_tanh_slope(x, tanh_gate<T>(x)); });
        case SILU: return each([](float x) { return silu_slope(x, sigmoid<T>(x)); });
        case SIGMOID: return each([](float x) { return sigmoid_slope(x); });
        case TANH: return each([](float x) { return tanh_slope(x); });
        case EXP: return each([](float x) { return expf(x); });
        case LOG: return generate<T>([&](int i) { return gradient[i] / input[i]; });
        default: return each([](float x) { return 0.5f / sqrtf(x); });
    }
}

KERNEL(THREADS, 6) map(const T* input, T* out, u64 len, Function function) {
    follow_previous_kernel();
    const auto read = [&](Run<N> run) { return run.load(input); };
    const auto write = [&](Run<N> run, auto x) { run.store(out, apply(function, x)); };
    for_each_run<N, 1>(blockIdx.x, len, aligned(input, out), read, write);
}

KERNEL(THREADS) map_backward(const T* input, const T* gradient, T* out, u64 len,
                             Function function) {
    follow_previous_kernel();
    const auto read = [&](Run<N> run) { return several(run.load(input), run.load(gradient)); };
    const auto write = [&](Run<N> run, auto x) {
        run.store(out, apply_slope(function, x[0], x[1]));
    };
    for_each_run<N, 1>(blockIdx.x, len, aligned(input, gradient, out), read, write);
}
