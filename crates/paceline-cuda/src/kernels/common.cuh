// What all kernels share: conversions, 16-byte accesses and reductions.
//
// A file is compiled once for each element type `T`, and never with contraction: every fused
// multiply-add is written out, so that two paths through the same arithmetic give the same bits.
// Where it is also compiled with and without `WHOLE`, that says whether all rows are whole numbers
// of aligned 16-byte runs. Alignment decides how a thread loads, never in which order it sums.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define DO_NOT_UNROLL _Pragma("unroll 1")
#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fffffffu)

// Threads in a block, unless a kernel says otherwise.
constexpr int THREADS = 256;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.44269504088896341f;

// Elements in 16 bytes.
template <class Element>
constexpr int VECTOR = 16 / sizeof(Element);

// Conversions

template <int BYTES> struct UnsignedOf { typedef u32 Type; };
template <> struct UnsignedOf<2> { typedef u16 Type; };
template <> struct UnsignedOf<1> { typedef u8 Type; };

DEVICE float decode(f32, u32 bits) { return __uint_as_float(bits); }
DEVICE float decode(bf16, u32 bits) { return __uint_as_float(bits << 16); }
DEVICE float decode(f16, u32 bits) { return widen(f16{(u16)bits}); }
DEVICE float decode(e5m2, u32 bits) { return widen(f16{(u16)(bits << 8)}); }
DEVICE float decode(e4m3, u32 bits) {
    const u16 half = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return (bits & 0x7f) == 0x7f ? NOT_A_NUMBER : widen(f16{half}) * 256.0f;
}

DEVICE constexpr float largest(e4m3) { return 448.0f; }
DEVICE constexpr float largest(e5m2) { return 57344.0f; }

// The magnitude that becomes a format's largest value. It is NaN unless `amax` is finite.
DEVICE float quantizing_bound(float amax, float floor) {
    return fabsf(amax) < INFINITE ? fmaxf(amax, floor) : NOT_A_NUMBER;
}

#if !HAS_FP8
// Rounds to nearest even and saturates, as later GPUs do in hardware.
template <int MANTISSA, int BIAS>
DEVICE u32 encode_fp8(float value, float limit) {
    const u32 sign = __float_as_uint(value) >> 24 & 0x80;
    const float magnitude = fminf(fabsf(value), limit);
    const u32 bits = __float_as_uint(magnitude);
    constexpr int DROPPED = 23 - MANTISSA;
    const u32 rounded = (bits + (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    const u32 normal = rounded - ((127 - BIAS) << MANTISSA);
    // The last place of this power of two is the smallest subnormal, so adding it rounds to those.
    constexpr u32 ALIGNER = (128u - BIAS + DROPPED) << 23;
    const u32 subnormal = __float_as_uint(magnitude + __uint_as_float(ALIGNER)) - ALIGNER;
    return value != value ? 0x7f : sign | (bits < (128u - BIAS) << 23 ? subnormal : normal);
}

DEVICE u32 pack_pair(e4m3 format, float low, float high) {
    return encode_fp8<3, 7>(low, largest(format)) | encode_fp8<3, 7>(high, largest(format)) << 8;
}

DEVICE u32 pack_pair(e5m2 format, float low, float high) {
    return encode_fp8<2, 15>(low, largest(format)) | encode_fp8<2, 15>(high, largest(format)) << 8;
}
#endif

template <int N>
struct alignas(N % 4 ? 4 : 16) Floats {
    float values[N];

    DEVICE float& operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
};

// `N` consecutive elements in registers, as they lie in memory.
template <class Element, int N = VECTOR<Element>>
struct Packed {
    static constexpr int BITS = 8 * sizeof(Element), BYTES = N * sizeof(Element);
    static constexpr int WORDS = (BYTES + 3) / 4;
    alignas(WORDS < 4 ? 4 * WORDS : 16) u32 words[WORDS];

    // Element `i` in the low bits, with its successors above it.
    DEVICE u32 bits(int i) const { return words[i * BITS / 32] >> (i * BITS % 32); }
    // Sets bits that are still zero, from element `i` on.
    DEVICE void insert(int i, u32 bits) { words[i * BITS / 32] |= bits << (i * BITS % 32); }
    DEVICE float operator[](int i) const { return decode(Element{}, bits(i)); }

    DEVICE Floats<N> unpack() const {
        Floats<N> floats;
        UNROLL for (int i = 0; i < N; ++i) floats[i] = (*this)[i];
        return floats;
    }
};

template <class Element, int N>
DEVICE Packed<Element, N> pack(const Floats<N>& floats) {
    Packed<Element, N> packed = {};
    if constexpr (sizeof(Element) == 4) {
        UNROLL for (int i = 0; i < N; ++i) packed.words[i] = __float_as_uint(floats[i]);
    } else {
        UNROLL for (int i = 0; i < N; i += 2) {
            packed.insert(i, pack_pair(Element{}, floats[i], N > 1 ? floats[(i + 1) % N] : 0.0f));
        }
    }
    return packed;
}

// Rounds `value(0)` to `value(N - 1)`.
template <class Element, int N = VECTOR<Element>, class Value>
DEVICE Packed<Element, N> generate(Value value) {
    Floats<N> floats;
    UNROLL for (int i = 0; i < N; ++i) floats[i] = value(i);
    return pack<Element>(floats);
}

template <class Element>
DEVICE float round_to(float value) {
    return pack<Element>(Floats<1>{{value}})[0];
}

// Memory

// The `N` elements from `first` on, of which those below `count` exist; the others read as zero.
// A `whole` run is aligned to its size and exists entirely or not at all, so it takes one access.
template <int N>
struct Run {
    u64 first;
    int count;
    bool whole;

    DEVICE Run at(u64 other) const { return {other, count, whole}; }
    DEVICE bool has(int i) const { return whole ? count > 0 : i < count; }

    template <class Element>
    DEVICE Packed<Element, N> load(const Element* buffer) const {
        Packed<Element, N> packed = {};
        if (whole && packed.BYTES >= 4) {
            if (count > 0) packed = *(const Packed<Element, N>*)(buffer + first);
        } else {
            const auto* source = (const typename UnsignedOf<sizeof(Element)>::Type*)buffer + first;
            UNROLL for (int i = 0; i < N; ++i) packed.insert(i, i < count ? source[i] : 0);
        }
        return packed;
    }

    template <class Element>
    DEVICE void store(Element* buffer, const Packed<Element, N>& packed) const {
        if (whole && packed.BYTES == 16) {
            if (count > 0) store_vector(buffer + first, packed.words);
        } else if (whole && packed.BYTES >= 4) {
            if (count > 0) *(Packed<Element, N>*)(buffer + first) = packed;
        } else {
            auto* target = (typename UnsignedOf<sizeof(Element)>::Type*)buffer + first;
            UNROLL for (int i = 0; i < N; ++i) {
                if (i < count) target[i] = packed.bits(i);
            }
        }
    }
};

template <class Element>
DEVICE float load_one(const Element* buffer, u64 index) {
    return Run<1>{index, 1, true}.load(buffer)[0];
}

template <class Element>
DEVICE void store_one(Element* buffer, u64 index, float value) {
    Run<1>{index, 1, true}.store(buffer, pack<Element>(Floats<1>{{value}}));
}

// For buffers whose type is known only at run time.
enum Type : u32 { F32, BF16, F16, E4M3, E5M2 };

DEVICE float load_as(Type type, const void* buffer, u64 index) {
    switch (type) {
        case F32: return load_one((const f32*)buffer, index);
        case BF16: return load_one((const bf16*)buffer, index);
        case F16: return load_one((const f16*)buffer, index);
        case E4M3: return load_one((const e4m3*)buffer, index);
        default: return load_one((const e5m2*)buffer, index);
    }
}

DEVICE void store_as(Type type, void* buffer, u64 index, float value) {
    if (type == F32) store_one((f32*)buffer, index, value);
    else if (type == BF16) store_one((bf16*)buffer, index, value);
    else store_one((f16*)buffer, index, value);
}

// Null pointers count as aligned.
template <class... Elements>
DEVICE bool aligned(const Elements*... buffers) {
    return ((u64)buffers | ...) % 16 == 0;
}

// How many of the `N` elements from `first` on lie below `len`.
template <int N>
DEVICE int remaining(u64 first, u64 len) {
    return first < len ? (int)min(len - first, (u64)N) : 0;
}

template <class Item, int N>
struct Several {
    Item items[N];

    DEVICE const Item& operator[](int i) const { return items[i]; }
};

template <class Item, class... Items>
DEVICE Several<Item, 1 + sizeof...(Items)> several(Item first, Items... others) {
    return {{first, others...}};
}

// Calls `use(run, read(run))` for this thread's `RUNS` runs in one tile of a flat buffer. All its
// reads are in flight before the first use, which may overwrite them.
template <int N, int RUNS, class Read, class Use>
DEVICE void for_each_run(u64 tile, u64 len, bool is_aligned, Read read, Use use) {
    constexpr int STEP = THREADS * N;
    const u64 first = tile * (RUNS * STEP) + threadIdx.x * N;
    if (RUNS > 1 && is_aligned && first + ((RUNS - 1) * STEP + N) <= len) {
        decltype(read(Run<N>{})) loaded[RUNS];
        UNROLL for (int r = 0; r < RUNS; ++r) loaded[r] = read(Run<N>{first + r * STEP, N, true});
        UNROLL for (int r = 0; r < RUNS; ++r) use(Run<N>{first + r * STEP, N, true}, loaded[r]);
        return;
    }
    DO_NOT_UNROLL for (u64 at = first; at < min(first + RUNS * STEP, len); at += STEP) {
        const int count = remaining<N>(at, len);
        const Run<N> run = {at, count, is_aligned && count == N};
        // One branch around all reads keeps them together.
        use(run, run.whole ? read(Run<N>{at, N, true}) : read(Run<N>{at, count, false}));
    }
}

DEVICE u64 thread_in_grid() { return (u64)blockIdx.x * THREADS + threadIdx.x; }

// A product works from its first row to its last, and leaves the last ones in the L2 cache. A kernel
// that goes the other way finds them there, and leaves the first rows for the next product.
DEVICE u64 block_from_last() { return gridDim.x - 1 - blockIdx.x; }

// Reductions

struct Add {
    DEVICE float operator()(float left, float right) const { return left + right; }
};

struct Larger {
    DEVICE float operator()(float left, float right) const { return max_or_nan(left, right); }
};

// Combines each of `values` over teams of `lanes` consecutive threads, a power of two, and gives
// every member the same bits. All threads of the block must call it.
template <int K, class Combine>
DEVICE Floats<K> reduce(Floats<K> values, int lanes, Combine combine) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        if (distance >= lanes) break;
        UNROLL for (int k = 0; k < K; ++k) {
            values[k] = combine(values[k], __shfl_xor_sync(ALL_LANES, values[k], distance));
        }
    }
    if (lanes <= 32) return values;

    __shared__ float of_warp[K][32];
    const int warp = threadIdx.x / 32, warps = lanes / 32;
    __syncthreads();
    UNROLL for (int k = 0; k < K; ++k) {
        if (threadIdx.x % 32 == 0) of_warp[k][warp] = values[k];
    }
    __syncthreads();
    const int source = (warp & -warps) + (threadIdx.x & (warps - 1));
    UNROLL for (int k = 0; k < K; ++k) values[k] = of_warp[k][source];
    DO_NOT_UNROLL for (int distance = 1; distance < warps; distance *= 2) {
        UNROLL for (int k = 0; k < K; ++k) {
            values[k] = combine(values[k], __shfl_xor_sync(ALL_LANES, values[k], distance));
        }
    }
    return values;
}

template <class Combine>
DEVICE float reduce(float value, int lanes, Combine combine) {
    return reduce(Floats<1>{{value}}, lanes, combine)[0];
}

// The largest magnitude among a kernel's outputs. Rounding keeps order, so it is done once, last.
template <class Element>
struct Amax {
    float magnitude = 0.0f;

    DEVICE float note(float value) {
        magnitude = max_or_nan(magnitude, fabsf(value));
        return value;
    }

    // `out` is null or starts at zero. As integers, magnitudes keep their order and NaN is the
    // largest. All threads of the block must call it.
    DEVICE void publish(float* out) const {
        if (out) raise(out, reduce(magnitude, blockDim.x, Larger{}), threadIdx.x == 0);
    }

    // The same, for a warp on its own.
    DEVICE void publish_of_warp(float* out) const {
        if (out) raise(out, reduce(magnitude, 32, Larger{}), threadIdx.x % 32 == 0);
    }

    DEVICE static void raise(float* out, float largest, bool writes) {
        const u32 bits = __float_as_uint(round_to<Element>(largest)) & 0x7fffffffu;
        if (writes) atomicMax((u32*)out, bits);
    }
};

// Functions

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// What to subtract before `exp`: the largest value, but finite where all are minus infinity.
DEVICE float softmax_shift(float largest) { return max_or_nan(largest, -3.402823466e38f); }

// The approximations' error is far below the last place of a 16-bit type.
template <class Element>
DEVICE float sigmoid(float x) {
    if constexpr (sizeof(Element) == 4) return 1.0f / (1.0f + expf(-x));
    else return fast_reciprocal(1.0f + fast_exp(-x));
}

// The slope of `x * sigmoid(x)`.
DEVICE float silu_slope(float x, float sigmoid) { return sigmoid * fmaf(x, 1.0f - sigmoid, 1.0f); }

// GELU by tanh is `x * tanh_gate(x)`, since `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`. Here
// `2 * u = x * (LINEAR + CUBIC * x^2)`.
constexpr float LINEAR = 1.59576912160573071f, CUBIC = LINEAR * 0.044715f;

template <class Element>
DEVICE float tanh_gate(float x) { return sigmoid<Element>(x * fmaf(CUBIC, x * x, LINEAR)); }

// Its slope, where `gate` is `tanh_gate(x)`.
DEVICE float gelu_tanh_slope(float x, float gate) {
    // Beyond this the slope is 0 or 1, and the cube could overflow.
    if (fabsf(x) > 20.0f) x = copysignf(20.0f, x);
    return fmaf(x * gate * (1.0f - gate), fmaf(3.0f * CUBIC, x * x, LINEAR), gate);
}

// SwiGLU, or with `GELU` GeGLU, and its two gradients, for all the kernels that must agree on their
// bits.
template <class Element, bool GELU>
DEVICE float opening(float gate) { return GELU ? tanh_gate<Element>(gate) : sigmoid<Element>(gate); }

template <class Element, bool GELU>
DEVICE float gated(float gate, float up) { return gate * opening<Element, GELU>(gate) * up; }

struct GatedGradients { float of_gate, of_up; };

template <class Element, bool GELU>
DEVICE GatedGradients gated_gradients(float gate, float up, float gradient) {
    const float open = opening<Element, GELU>(gate);
    const float slope = GELU ? gelu_tanh_slope(gate, open) : silu_slope(gate, open);
    return {gradient * up * slope, gradient * (gate * open)};
}

// The same element of a head's two halves, turned by an angle.
DEVICE float2 rotated(float x, float y, float cosine, float sine) {
    return {fmaf(x, cosine, -(y * sine)), fmaf(y, cosine, x * sine)};
}
