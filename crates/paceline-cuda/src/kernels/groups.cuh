// Rows that are grouped by expert, and the arithmetic of their SwiGLU, for every card's kernels.
#pragma once
#include "common.cuh"

// Some rows of one expert.
struct Span { u32 expert, first, count; };

struct Groups {
    const int* offsets;
    u32 experts, rows;

    DEVICE u32 bound(u32 index) const { return min((u32)offsets[min(index, experts)], rows); }
    DEVICE u32 used() const { return bound(experts); }

    DEVICE Span of(u32 expert) const {
        const u32 first = bound(expert);
        return {expert, first, max(bound(expert + 1), first) - first};
    }

    // Each group is cut into tiles of `height` rows, and this is number `index` of them all. One past
    // the last has no rows, and the number of tiles as its `first`. All lanes must call it.
    DEVICE Span tile(u32 index, u32 height) const {
        const u32 lane = threadIdx.x % 32;
        u32 before = 0;
        DO_NOT_UNROLL for (u32 base = 0; base < experts; base += 32) {
            const Span own = of(base + lane);
            const u32 tiles = (own.count + height - 1) / height;
            u32 end = tiles;
            UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
                const u32 earlier = __shfl_up_sync(ALL_LANES, end, distance);
                if (lane >= distance) end += earlier;
            }
            end += before;
            if (const u32 later = __ballot_sync(ALL_LANES, index < end)) {
                const u32 source = __ffs(later) - 1, skipped = (index - (end - tiles)) * height;
                return {base + source, __shfl_sync(ALL_LANES, own.first + skipped, source),
                        __shfl_sync(ALL_LANES, min(own.count - skipped, height), source)};
            }
            before = __shfl_sync(ALL_LANES, end, 31);
        }
        return {0, before, 0};
    }
};

// Tiles are taken band by band, and within a band column by column, so that what runs at one time
// shares its operands in the L2 cache.
struct Place { u32 row, column; };

DEVICE Place place_in_bands(u32 tile, u32 rows, u32 columns) {
    constexpr u32 BAND = 16;
    const u32 top = tile / (BAND * columns) * BAND, within = tile - top * columns;
    const u32 height = min(BAND, rows - top);
    return {top + within % height, within / height};
}

template <class Element, int N>
DEVICE Packed<Element, N> weighted_swiglu(const Packed<Element, N>& gates,
                                          const Packed<Element, N>& ups, float weight) {
    return generate<Element, N>(
        [&](int i) { return gated<Element, false>(gates[i], ups[i]) * weight; });
}

// Replaces the gates and the ups with their gradients, and adds to that of the weight.
template <class Element, int N>
DEVICE void weighted_swiglu_backward(Packed<Element, N>& gates, Packed<Element, N>& ups, float weight,
                                     const Packed<Element, N>& gradients, float& of_weight) {
    Floats<N> of_gates, of_ups;
    UNROLL for (int i = 0; i < N; ++i) {
        const GatedGradients both = gated_gradients<Element, false>(gates[i], ups[i], gradients[i]);
        of_weight = fmaf(both.of_up, ups[i], of_weight);
        of_gates[i] = both.of_gate * weight, of_ups[i] = both.of_up * weight;
    }
    gates = pack<Element>(of_gates), ups = pack<Element>(of_ups);
}
