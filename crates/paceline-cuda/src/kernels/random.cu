// Initial weights and dropout.
#include "philox.cuh"

constexpr int N = VECTOR<T>;

DEVICE float unit(u32 word) { return ((float)(word >> 9) + 0.5f) * (1.0f / (1 << 23)); }

// A thread for each element.
KERNEL(THREADS) draw(T* out, u64 len, u64 columns, u64 key, u64 first_index, u64 index_stride,
                     bool normal, float scale) {
    follow_previous_kernel();
    const u64 element = thread_in_grid();
    if (element >= len) return;
    const u64 index = first_index + element / columns * index_stride + element % columns;
    const auto words = philox(key, index / 4);
    const u32 even = index & 2 ? words[2] : words[0], odd = index & 2 ? words[3] : words[1];
    float value = 2.0f * unit(index & 1 ? odd : even) - 1.0f;
    if (normal) {
        float sine, cosine;
        sincosf(6.28318530717958648f * unit(odd), &sine, &cosine);
        value = sqrtf(-2.0f * logf(unit(even))) * (index & 1 ? sine : cosine);
    }
    store_one(out, element, value * scale);
}

KERNEL(THREADS) dropout(const T* input, T* out, u64 len, Mask mask) {
    follow_previous_kernel();
    const auto read = [&](Run<N> run) { return run.load(input); };
    for_each_run<N, 2>(blockIdx.x, len, aligned(input, out), read, [&](Run<N> run, auto x) {
        const u32 kept = mask.kept<N>(run.first);
        const auto value = [&](int i) { return kept >> i & 1 ? x[i] * mask.scale : 0.0f; };
        run.store(out, generate<T>(value));
    });
}
