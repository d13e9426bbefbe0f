// The number types, and every instruction that C++ cannot spell without CUDA's headers.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

typedef float f32;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define HAS_FP8 (__CUDA_ARCH__ >= 890)

// Every kernel's first statement. From Hopper on, a kernel is launched while the one before it is
// still ending, and waits here until that one's results can be seen. It lets the next start likewise.
DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE u8* dynamic_shared() {
    extern __shared__ __align__(16) u8 bytes[];
    return bytes;
}

// In the packed `cvt` forms the first source operand lands in the upper half.
DEVICE u32 pack_pair(bf16, float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack_pair(f16, float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

#if HAS_FP8
DEVICE u32 pack_pair(e4m3, float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack_pair(e5m2, float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

DEVICE float widen(f16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
    return value;
}

// Unlike `fmaxf`, it passes a NaN on.
DEVICE float max_or_nan(float left, float right) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(left), "f"(right));
    return larger;
}

// One instruction each, right to two units in the last place; subnormal numbers become zero.
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Hides where a word came from, so that the compiler derives values from it again instead of
// keeping them in registers.
DEVICE void forget_origin(u32& word) { asm volatile("" : "+r"(word)); }

// The compiler sometimes splits a plain store of 16 bytes into four.
DEVICE void store_vector(void* global, const u32* words) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts copying 16 aligned bytes to shared memory, or zeros unless `present`.
DEVICE void start_copy(void* shared, const void* global, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(present ? 16 : 0)
                 : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 by 8 matrices of 16-bit elements. Lanes `8i` to `8i + 7` name matrix `i`'s rows.
DEVICE void load_matrices(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// `sums += left * right` on a warp's tensor core: 16 by 16 times 16 by 8.
#define TENSOR_PRODUCT(Element)                                                                   \
    DEVICE void tensor_product(Element, float (&sums)[4], const u32 (&left)[4], u32 right_low,    \
                               u32 right_high) {                                                  \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #Element "." #Element ".f32 "       \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                 \
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low),    \
                       "r"(right_high));                                                          \
    }
TENSOR_PRODUCT(bf16)
TENSOR_PRODUCT(f16)
