// Picking elements along the middle axis of `[outer, len, inner]`, and its gradient.
#include "common.cuh"

struct GatherShape {
    u64 outer, len, picks, inner;

    DEVICE bool contains(int index) const { return index >= 0 && (u64)index < len; }
};

// A thread for each output element.
KERNEL(THREADS) gather(const T* input, const int* indices, T* out, GatherShape shape) {
    follow_previous_kernel();
    const u64 at = thread_in_grid(), slab = at / (shape.picks * shape.inner);
    if (slab >= shape.outer) return;
    const int index = indices[at];
    const u64 from = (slab * shape.len + index) * shape.inner + at % shape.inner;
    out[at] = shape.contains(index) ? input[from] : T{};
}

// `out` starts as zeros. A column is one `[o, .., i]`, and `shares` threads, a power of two, divide
// its indices among them by their low bits. Each goes through all picks in order and adds those of
// its share, so every sum has one writer and a fixed order. `columns` is padded to whole warps.
KERNEL(THREADS) gather_backward(const T* gradient, const int* indices, float* out,
                                GatherShape shape, u64 columns, u32 shares) {
    follow_previous_kernel();
    const u64 column = thread_in_grid() % columns, share = thread_in_grid() / columns;
    const u64 slab = column / shape.inner, offset = column % shape.inner;
    if (share >= shares || slab >= shape.outer) return;
    for (u64 pick = 0; pick < shape.picks; ++pick) {
        const u64 at = (slab * shape.picks + pick) * shape.inner + offset;
        const int index = indices[at];
        if (shape.contains(index) && (index & (shares - 1)) == share) {
            out[(slab * shape.len + index) * shape.inner + offset] += load_one(gradient, at);
        }
    }
}
