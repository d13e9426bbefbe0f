// The product before SwiGLU, with SwiGLU in its epilogue. In `FP8` it accumulates fast. With
// `QUANTIZES` it stores the activation in E4M3.
constexpr bool PROMOTES = false;
constexpr int STAGES = 4;
#include "gated_bound.cuh"
#include "gated_tiles.cuh"

// A tile is 128 gates and their 128 ups.
struct Forward {
    static constexpr Major WEIGHTS = INNER, FACTOR = INNER;
    static constexpr int WIDTH = TILE_COLUMNS / 2, STEPS = 3 * WIDTH / PATCH_COLUMNS;
    const TensorMap &gate_weights, &up_weights, &gates, &ups, &activations;
    const TensorMap &low, &gate_factor, &up_factor;
    const GatedTerm term;
    // For `QUANTIZES`.
    const float multiplier;
    const bool is_sample;

    DEVICE int first_low(int) const { return 0; }

    DEVICE void load_weights(Stage stage, u32 half, int column, int depth) const {
        broadcast_tile<BLOCKS>(stage.right() + half * (RIGHT_BYTES / 2),
                               half ? up_weights : gate_weights, column, depth, stage.loaded());
    }

    // Outside its own columns of `low`, a half reads zeros.
    DEVICE void load_factor(Stage stage, u32 half, int column, int depth) const {
        broadcast_tile<BLOCKS>(stage.right() + half * (RIGHT_BYTES / 2),
                               half ? up_factor : gate_factor, column,
                               depth - (half ? term.first_low[1] : term.first_low[0]),
                               stage.loaded());
    }

    // The steps differ, so each has its own code and its own loop over a share of the slices.
    DEVICE void multiply(Product<WEIGHTS>& product, Finished& rows, bool has_rows) const {
        if (has_rows) {
            UNROLL for (int step = 0; step < STEPS; ++step) {
                product.advance(step * product.slices / STEPS + 1, [] {});
                store(step, rows);
            }
        }
        product.advance(product.slices, [] {});
    }

    DEVICE void finish(Finished& rows) const {
        UNROLL for (int step = 0; step < STEPS; ++step) store(step, rows);
    }

    enum Output { GATES, UPS, ACTIVATIONS };

    // The steps store a patch of gates, of ups and of activations in turn. Quantized activations
    // come last, and their two steps fill one patch.
    DEVICE void store(int step, Finished& rows) const {
        const int output = QUANTIZES ? (step < 4 ? step % 2 : ACTIVATIONS) : step % 3;
        const int across = QUANTIZES ? (step < 4 ? step / 2 : step - 4) : step / 3;
        const bool quantizes = QUANTIZES && output == ACTIVATIONS;
        const Patch patch(rows.warp, quantizes ? 0 : step % 2);
        if (is_elected()) {
            if (QUANTIZES && step == 0) wait_for_store_sources<0>();
            else wait_for_store_sources<1>();
        }
        __syncwarp();
        UNROLL for (int f = 0; f < PATCH_FRAGMENTS; ++f) {
            const int index = across * PATCH_FRAGMENTS + f;
            const Fragment &gate = rows.tile[index], &up = rows.tile[index + WIDTH / 16];
            Fragment out;
            UNROLL for (int i = 0; i < 4; ++i) {
                const auto of = [&](int half) {
                    return gated<bf16, GEGLU>(element(gate[i], half), element(up[i], half));
                };
                out[i] = output == GATES ? gate[i]
                         : output == UPS ? up[i]
                                         : pack_pair(bf16{}, of(0), of(1));
            }
            if (FP8 && output == ACTIVATIONS) rows.amax.note(out);
            if (quantizes) quantize(patch, index, out);
            else store_matrices(patch.fragment(f), out);
        }
        if (is_sample || (quantizes && across == 0)) return;
        patch.store(output == GATES ? gates : output == UPS ? ups : activations, rows.corner.row,
                    rows.corner.column + (quantizes ? 0 : across * PATCH_COLUMNS));
    }

    // In E4M3 the fragment with that `index` is one chunk of each of the patch's rows.
    DEVICE void quantize(Patch patch, int index, const Fragment& values) const {
        const u32 lane = threadIdx.x % 32;
        const u32 first = patch.address + swizzled(lane / 4, index) + lane % 4 * 2;
        UNROLL for (int i = 0; i < 4; ++i) {
            const auto of = [&](int half) { return element(values[i], half) * multiplier; };
            shared_at<u16>(first + i % 2 * 8 * ROW_BYTES + i / 2 * 8) =
                pack_pair(e4m3{}, of(0), of(1));
        }
    }
};

KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
product(MAP input, MAP gate_weights, MAP up_weights, MAP gates, MAP ups, MAP activations,
        MAP low, MAP gate_factor, MAP up_factor, GatedTerm term, Tiling tiling, Scaling scaling,
        Bounding bounding) {
    follow_previous_kernel();
    const Forward pass = {gate_weights, up_weights, gates, ups, activations, low, gate_factor,
                          up_factor, term, QUANTIZES ? bounding.multiplier(e4m3{}) : 1.0f,
                          QUANTIZES && bounding.launch == Bounding::SAMPLE};
    if (QUANTIZES) scaling.amax = bounding.amax();
    run(pass, input, tiling, scaling);
}

#if QUANTIZES
// The third launch. The gates and ups are stored, so it needs no product.
KERNEL(THREADS) correct(const bf16* gate_up, e4m3* out, u64 tokens, u64 width, Bounding bounding) {
    follow_previous_kernel();
    if (bounding.settle(e4m3{})) return;
    const float multiplier = bounding.multiplier(e4m3{});
    constexpr int N = VECTOR<bf16>;
    for (u64 row = blockIdx.x; row < tokens; row += gridDim.x) {
        for (u64 column = threadIdx.x * N; column < width; column += THREADS * N) {
            const Run<N> run = {2 * row * width + column, N, true};
            const auto gate = run.load(gate_up), up = run.load(gate_up + width);
            run.at(row * width + column).store(out, generate<e4m3, N>([&](int i) {
                return round_to<bf16>(gated<bf16, GEGLU>(gate[i], up[i])) * multiplier;
            }));
        }
    }
}
#endif
