// A tensor's largest magnitude, and conversion from FP8.
#include "common.cuh"

constexpr int N = VECTOR<T>;

KERNEL(THREADS) abs_max(const T* input, float* out, u64 len) {
    follow_previous_kernel();
    Amax<T> amax;
    const auto read = [&](Run<N> run) { return run.load(input); };
    for_each_run<N, 8>(block_from_last(), len, aligned(input), read, [&](Run<N>, auto x) {
        UNROLL for (int i = 0; i < N; ++i) amax.note(x[i]);
    });
    amax.publish(out);
}

template <class Format>
DEVICE void dequantize(const Format* input, const float* scale, T* out, u64 len) {
    const auto read = [&](Run<N> run) { return run.load(input); };
    for_each_run<N, 1>(blockIdx.x, len, aligned(input, out), read, [&](Run<N> run, auto x) {
        run.store(out, generate<T>([&](int i) { return x[i] * *scale; }));
    });
}

KERNEL(THREADS) dequantize_e4m3(const e4m3* input, const float* scale, T* out, u64 len) {
    follow_previous_kernel();
    dequantize(input, scale, out, len);
}

KERNEL(THREADS) dequantize_e5m2(const e5m2* input, const float* scale, T* out, u64 len) {
    follow_previous_kernel();
    dequantize(input, scale, out, len);
}
