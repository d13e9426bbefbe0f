// Sums in bf16, and AdamW on the compact state of `paceline_device::compact`, with the CPU's bits.
#include "philox.cuh"

template <class Element>
DEVICE void add(const Element* input, bf16* out, u64 len, u64 key, bool accumulate) {
    constexpr int N = 8;
    struct Terms {
        Packed<Element, N> term;
        Packed<bf16, N> old;
    };
    const auto read = [&](Run<N> run) {
        return Terms{run.load(input), accumulate ? run.load(out) : Packed<bf16, N>{}};
    };
    for_each_run<N, 2>(blockIdx.x, len, aligned(input, out), read, [&](Run<N> run, Terms terms) {
        const auto noise = philox(key, run.first / N);
        Packed<bf16, N> rounded = {};
        UNROLL for (int i = 0; i < N; ++i) {
            const float sum = accumulate ? terms.term[i] + terms.old[i] : terms.term[i];
            const u32 raised = __float_as_uint(sum) + (noise[i / 2] >> i % 2 * 16 & 0xffff);
            rounded.insert(i, sum != sum ? 0x7fc0 : raised >> 16);
        }
        run.store(out, rounded);
    });
}

KERNEL(THREADS) add_f32(const float* input, bf16* out, u64 len, u64 key, bool accumulate) {
    follow_previous_kernel();
    add(input, out, len, key, accumulate);
}

KERNEL(THREADS) add_bf16(const bf16* input, bf16* out, u64 len, u64 key, bool accumulate) {
    follow_previous_kernel();
    add(input, out, len, key, accumulate);
}

constexpr int GROUP = 4;
constexpr float RATIO_OFFSET = 0.0625f;
constexpr u32 RATIO_OFFSET_BITS = (127 - 4) << 23, SECOND_BASE = (127 - 96) << 4;

struct Values { float weight, first, second; };
struct Encoded { u32 working, code; };

DEVICE float second_of(u32 code) { return code ? __uint_as_float((code + SECOND_BASE) << 19) : 0.0f; }

DEVICE Values decoded(Encoded stored) {
    const u32 code = stored.code, distance = (int)(code << 26) >> 16;
    const float size = __uint_as_float(((code >> 6 & 63) << 20) + RATIO_OFFSET_BITS) - RATIO_OFFSET;
    const float ratio = __uint_as_float(__float_as_uint(size) | (code >> 12 & 1) << 31);
    const float second = second_of(code >> 13);
    return {__uint_as_float((stored.working << 16) + distance), ratio * sqrtf(second), second};
}

DEVICE Encoded encoded(Values values, u32 noise) {
    const bool is_finite = fabsf(values.weight) < INFINITE;
    const u32 master = (is_finite ? __float_as_uint(values.weight) + (noise & 0x3ff) : 0x7fc00000u) >> 10;

    const u32 square = (__float_as_uint(fabsf(values.second)) + ((noise >> 10 & 0x1fff) << 6 | 32)) >> 19;
    const u32 second = values.second != 0.0f ? min(max(square, SECOND_BASE + 1) - SECOND_BASE, 2047u) : 0;
    const float ratio = second ? values.first / sqrtf(second_of(second)) : 0.0f;
    const u32 raised = __float_as_uint(fabsf(ratio) + RATIO_OFFSET) + ((noise >> 23) << 11 | 1024);
    const u32 size = min((raised - RATIO_OFFSET_BITS) >> 20, 63u);

    const u32 code = (master & 63) | size << 6 | (__float_as_uint(ratio) >> 31) << 12 | second << 13;
    return {(master + 32) >> 6 & 0xffff, code};
}

struct CompactAdam {
    bf16* weights;
    u32* codes;
    const bf16* gradient;
    const float* sum_squares;
    u64 len, key, first_group;
    float gradient_scale, clip_norm, weight_scale, l2;
    float first_rate, second_rate;
    // `learning_rate / corrections[0]`, and the root of `corrections[1]`.
    float step_size, root_correction;
    float epsilon;

    DEVICE Values step(Values old, float scaled_gradient) const {
        const float weight = old.weight * weight_scale, g = fmaf(weight, l2, scaled_gradient);
        const float first = fmaf(g - old.first, first_rate, old.first);
        const float second = fmaf(g * g - old.second, second_rate, old.second);
        const float denominator = sqrtf(second) / root_correction + epsilon;
        return {weight - step_size * (first / denominator), first, second};
    }
};

// A thread takes one group.
KERNEL(THREADS) adam(CompactAdam job) {
    follow_previous_kernel();
    const u64 group = thread_in_grid();
    const int count = remaining<GROUP>(group * GROUP, job.len);
    const float total = *job.sum_squares;
    if (count == 0 || !(fabsf(total) < INFINITE)) return;
    const bool is_whole = count == GROUP && ((u64)job.weights | (u64)job.gradient) % 8 == 0;
    const Run<GROUP> run = {group * GROUP, count, is_whole};
    const auto weights = run.load(job.weights), gradients = run.load(job.gradient);
    u32* words = job.codes + 3 * group;
    const u32 a = words[0], b = words[1], c = words[2];
    u32 codes[GROUP] = {a & 0xffffff, b & 0xffffff, c & 0xffffff, a >> 24 | (b >> 24) << 8 | (c >> 24) << 16};

    const float factor = job.gradient_scale * fminf(1.0f, job.clip_norm / (sqrtf(total) + 1e-6f));
    const auto noise = philox(job.key, job.first_group + group);
    Packed<bf16, GROUP> working = {};
    UNROLL for (int i = 0; i < GROUP; ++i) {
        const Values old = decoded({weights.bits(i) & 0xffff, codes[i]});
        const Encoded stored = encoded(job.step(old, gradients[i] * factor), noise[i]);
        working.insert(i, stored.working);
        if (i < count) codes[i] = stored.code;
    }
    run.store(job.weights, working);
    UNROLL for (int i = 0; i < 3; ++i) words[i] = codes[i] | (codes[3] >> 8 * i) << 24;
}
