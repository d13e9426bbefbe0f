// The product before SwiGLU, with SwiGLU in its epilogue. In `FP8` it accumulates fast.
constexpr bool PROMOTES = false;
#include "gated_tiles.cuh"

// A tile is 128 gates and their 128 ups.
struct Forward {
    static constexpr Major WEIGHTS = INNER, FACTOR = INNER;
    static constexpr int WIDTH = TILE_COLUMNS / 2, STEPS = 3 * WIDTH / PATCH_COLUMNS;
    const TensorMap &gate_weights, &up_weights, &gates, &ups, &activations;
    const TensorMap &low, &gate_factor, &up_factor;
    const GatedTerm term;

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

    // The steps store a patch of gates, of ups and of activations in turn.
    DEVICE void store(int step, Finished& rows) const {
        const int across = step / 3, output = step % 3;
        const Patch patch(rows.warp, step % 2);
        if (is_elected()) wait_for_store_sources<1>();
        __syncwarp();
        UNROLL for (int f = 0; f < PATCH_FRAGMENTS; ++f) {
            const Fragment& gate = rows.tile[across * PATCH_FRAGMENTS + f];
            const Fragment& up = rows.tile[across * PATCH_FRAGMENTS + f + WIDTH / 16];
            Fragment out;
            UNROLL for (int i = 0; i < 4; ++i) {
                const auto of = [&](int half) {
                    return gated<bf16, GEGLU>(element(gate[i], half), element(up[i], half));
                };
                out[i] = output == 0   ? gate[i]
                         : output == 1 ? up[i]
                                       : pack_pair(bf16{}, of(0), of(1));
            }
            if (FP8 && output == 2) rows.amax.note(out);
            store_matrices(patch.fragment(f), out);
        }
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            store_tile(output == 0 ? gates : output == 1 ? ups : activations, rows.corner.row,
                       rows.corner.column + across * PATCH_COLUMNS, patch.address);
            commit_stores();
        }
    }
};

KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
product(MAP input, MAP gate_weights, MAP up_weights, MAP gates, MAP ups, MAP activations,
        MAP low, MAP gate_factor, MAP up_factor, GatedTerm term, Tiling tiling, Scaling scaling) {
    follow_previous_kernel();
    const Forward pass =
        {gate_weights, up_weights, gates, ups, activations, low, gate_factor, up_factor, term};
    run(pass, input, tiling, scaling);
}
