// Filling, converting and combining flat buffers.
#include "common.cuh"

constexpr int N = VECTOR<T>;

KERNEL(THREADS) fill(T* out, u64 len, float value) {
    follow_previous_kernel();
    const auto make = [&](Run<N>) { return generate<T>([&](int) { return value; }); };
    const auto write = [&](Run<N> run, auto packed) { run.store(out, packed); };
    for_each_run<N, 4>(blockIdx.x, len, aligned(out), make, write);
}

// Runs of four, so that the lanes' accesses to the `f32` side touch.
template <class Out>
DEVICE void convert(const T* input, Out* out, u64 len) {
    const auto read = [&](Run<4> run) { return run.load(input); };
    const auto write = [&](Run<4> run, auto x) { run.store(out, pack<Out>(x.unpack())); };
    for_each_run<4, 4>(blockIdx.x, len, aligned(input, out), read, write);
}

KERNEL(THREADS) convert_to_f32(const T* input, f32* out, u64 len) {
    follow_previous_kernel();
    convert(input, out, len);
}
KERNEL(THREADS) convert_to_bf16(const T* input, bf16* out, u64 len) {
    follow_previous_kernel();
    convert(input, out, len);
}
KERNEL(THREADS) convert_to_f16(const T* input, f16* out, u64 len) {
    follow_previous_kernel();
    convert(input, out, len);
}

enum Operator : u32 { ADD, SUBTRACT, MULTIPLY, DIVIDE };

DEVICE Packed<T> combine(Operator operation, Packed<T> x, Packed<T> y) {
    switch (operation) {
        case ADD: return generate<T>([&](int i) { return x[i] + y[i]; });
        case SUBTRACT: return generate<T>([&](int i) { return x[i] - y[i]; });
        case MULTIPLY: return generate<T>([&](int i) { return x[i] * y[i]; });
        default: return generate<T>([&](int i) { return x[i] / y[i]; });
    }
}

KERNEL(THREADS) scale_rows(const T* input, const float* factors, T* out, u64 len, u64 width) {
    follow_previous_kernel();
    const auto read = [&](Run<N> run) { return run.load(input); };
    for_each_run<N, 1>(blockIdx.x, len, aligned(input, out), read, [&](Run<N> run, auto x) {
        u64 row = run.first / width, column = run.first - row * width;
        run.store(out, generate<T>([&](int i) {
            if (column++ == width) ++row, column = 1;
            return run.has(i) ? x[i] * factors[row] : 0.0f;
        }));
    });
}

KERNEL(THREADS) binary(const T* left, const T* right, T* out, u64 len, Operator operation) {
    follow_previous_kernel();
    const auto read = [&](Run<N> run) { return several(run.load(left), run.load(right)); };
    const auto write = [&](Run<N> run, auto x) { run.store(out, combine(operation, x[0], x[1])); };
    for_each_run<N, 1>(blockIdx.x, len, aligned(left, right, out), read, write);
}
