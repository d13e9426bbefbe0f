// With `NORMED`, the RMSNorm of each query and key head before its rotation, and that norm's gradients.
#pragma once
#include "attention_tile.cuh"

enum Part { QUERY, KEY };

struct Norms {
    // The merged buffer before the norms.
    const bf16* input;
    const bf16* weights[2];
    float epsilon, weight_offset;

    DEVICE float inverse_deviation(float sum_squares) const {
        return rsqrtf(sum_squares * (1.0f / HEAD_DIM) + epsilon);
    }

    // All lanes must call it.
    DEVICE Halves apply(const Halves& x, const Halves& weight) const {
        float squares = 0.0f;
        UNROLL for (int i = 0; i < 2 * Halves::N; ++i) squares = fmaf(x[i], x[i], squares);
        const float inverse = inverse_deviation(reduce(squares, HEAD_LANES, Add{}));
        return Halves::of([&](int i) { return x[i] * inverse * (weight[i] + weight_offset); });
    }
};

// Takes a warp's rows back through a norm, and sums the gradient of its weight over them.
template <Part PART>
struct NormGradient {
    // Each column belongs to one lane.
    static constexpr int COLUMNS = HEAD_DIM / 32;
    float sums[COLUMNS] = {};

    // The norm's input for `rows`, which lie in the gradient `all`.
    DEVICE static const bf16* input(const Norms& norms, const Rows& rows, const bf16* all) {
        return norms.input + (rows.global - all);
    }

    // Starts to bring that into the L2 cache.
    DEVICE static void prefetch(const Norms& norms, const Rows& rows, const bf16* all) {
        const u32 panel = threadIdx.x % 32 / 16;
        if (panel >= PANELS || !rows.has(lane_row())) return;
        const bf16* line = input(norms, rows, all) + (lane_row() * rows.stride + panel * 64);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
    }

    // Like `Rows::write_unrotated`.
    template <int AT_ONCE>
    DEVICE void write(const Norms& norms, const Rows& rows, const bf16* all, Angles angles,
                      PairAmax& amax) {
        const bf16* first = input(norms, rows, all);
        // A row past the sequence's end has no gradient, and a finite norm.
        const Halves ones = Halves::of([](int) { return 1.0f; });
        rows.for_each<AT_ONCE>(
            angles,
            [&](u32 row) { return rows.has(row) ? Halves::load(first + row * rows.stride) : ones; },
            [&](u32 row, Halves own, const Turn& turn, const Halves& x) {
                const Halves gradient = rows.has(row) ? turn.of<true>(own) : Halves{};
                rows.store(row, take(norms, x, gradient), amax);
            });
    }

    // See `norm.cu` for the formula.
    DEVICE Halves take(const Norms& norms, Halves x, Halves gradient) {
        constexpr int N = Halves::N;
        Halves weight = Halves::load(norms.weights[PART]);
        const auto weighted = [&](int i) { return gradient[i] * (weight[i] + norms.weight_offset); };
        Floats<2> of_row = {};
        UNROLL for (int i = 0; i < 2 * N; ++i) {
            of_row[0] = fmaf(x[i], x[i], of_row[0]);
            of_row[1] = fmaf(weighted(i), x[i], of_row[1]);
        }
        of_row = reduce(of_row, HEAD_LANES, Add{});
        const float inverse = norms.inverse_deviation(of_row[0]);
        const float projection = of_row[1] * (1.0f / HEAD_DIM) * inverse;

        // There are no registers to keep them unpacked.
        unpack_again(x), unpack_again(gradient), unpack_again(weight);
        UNROLL for (int i = 0; i < COLUMNS; ++i) {
            sums[i] += over_rows<COLUMNS>(i, [&](int j) { return gradient[j] * (x[j] * inverse); });
        }
        unpack_again(x), unpack_again(gradient);
        return Halves::of(
            [&](int i) { return inverse * fmaf(-x[i] * inverse, projection, weighted(i)); });
    }

    DEVICE static void unpack_again(Halves& x) {
        UNROLL for (int i = 0; i < 4; ++i) forget_origin(x.low.words[i]), forget_origin(x.high.words[i]);
    }

    // Sums one of the lanes' `term`s over the rows that the warp holds side by side. In each round two
    // lanes trade terms `STEP` apart, so the lane's row decides which of them it ends up with.
    template <int STEP, class Term>
    DEVICE static float over_rows(int index, Term term) {
        if constexpr (STEP == 2 * Halves::N) {
            return term(index);
        } else {
            constexpr int DISTANCE = STEP / COLUMNS * HEAD_LANES;
            const float low = over_rows<2 * STEP>(index, term);
            const float high = over_rows<2 * STEP>(index + STEP, term);
            const bool is_high = threadIdx.x & DISTANCE;
            return (is_high ? high : low) + __shfl_xor_sync(ALL_LANES, is_high ? low : high, DISTANCE);
        }
    }

    // Writes the warp's `HEAD_DIM` sums.
    DEVICE void publish(float* out) const {
        const u32 first = threadIdx.x % 32 / HEAD_LANES * COLUMNS;
        out += (first / Halves::N * HEAD_LANES + Halves::run()) * Halves::N + first % Halves::N;
        UNROLL for (int i = 0; i < COLUMNS; ++i) out[i] = sums[i];
    }
};
