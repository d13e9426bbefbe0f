// A linear layer's product with LoRA's term, and with a residual added in its epilogue. In `FP8` it
// accumulates fast. With `BACKWARD`, the weights and the factor have their columns along their rows.
constexpr bool PROMOTES = false, ADAPTED = true;
constexpr int STAGES = 4;
#include "gated_tiles.cuh"

constexpr int MOST_SECTIONS = 3;

// No tile spans two sections. Those that the term lacks are empty.
struct Term {
    u32 products;
    int rank, starts[MOST_SECTIONS], ends[MOST_SECTIONS];
};

struct Adapted {
    static constexpr Major WEIGHTS = BACKWARD ? OUTER : INNER, FACTOR = WEIGHTS;
    static constexpr int WIDTH = TILE_COLUMNS, STEPS = WIDTH / PATCH_COLUMNS;
    const TensorMap &weights, &low, &factor, &residual, &out;
    const Term& term;
    const bool has_residual;

    DEVICE void load_weights(Stage stage, u32 half, int column, int depth) const {
        load_panels<WEIGHTS>(weights, stage, half, column, depth);
    }

    DEVICE int first_low(int column) const {
        int first = 0;
        UNROLL for (int i = 1; i < MOST_SECTIONS; ++i) {
            if (column >= term.starts[i] && column < term.ends[i]) first = i * term.rank;
        }
        return first;
    }

    // A tile outside all sections reads the zeros before the factor.
    DEVICE void load_factor(Stage stage, u32 half, int column, int depth) const {
        int in_factor = -TILE_COLUMNS, before = 0;
        UNROLL for (int i = 0; i < MOST_SECTIONS; ++i) {
            if (column >= term.starts[i] && column < term.ends[i]) {
                in_factor = before + column - term.starts[i];
            }
            before += term.ends[i] - term.starts[i];
        }
        load_panels<FACTOR>(factor, stage, half, in_factor, depth);
    }

    // Each step stores a patch, whose residual has been arriving since the step before.
    DEVICE void multiply(Product<WEIGHTS>& product, Finished& rows, bool has_rows) const {
        if (has_rows) {
            product.advance(1, [] {});
            fetch(0, rows);
            UNROLL for (int step = 0; step < STEPS; ++step) {
                product.advance((step + 1) * product.slices / (STEPS + 1), [] {});
                store(step, rows);
            }
        }
        product.advance(product.slices, [] {});
    }

    DEVICE void finish(Finished& rows) const {
        fetch(0, rows);
        UNROLL for (int step = 0; step < STEPS; ++step) store(step, rows);
    }

    // Waits until the step's place is free, and starts loading any residual into it.
    DEVICE void fetch(int step, const Finished& rows) const {
        if (is_elected()) {
            wait_for_store_sources<1>();
            if (has_residual) {
                const Barrier fetched = patches_loaded(rows.warp);
                fetched.arrive_expecting(PATCH_BYTES);
                load_tile(Patch(rows.warp, step % 2).address, residual, rows.corner.row,
                          rows.corner.column + step * PATCH_COLUMNS, fetched);
            }
        }
        __syncwarp();
    }

    DEVICE void store(int step, Finished& rows) const {
        const Patch patch(rows.warp, step % 2);
        // A tile has an even number of patches, so `step` has the parity of the barrier's phase.
        if (has_residual) patches_loaded(rows.warp).wait(step);
        UNROLL for (int f = 0; f < PATCH_FRAGMENTS; ++f) {
            Fragment& sums = rows.tile[step * PATCH_FRAGMENTS + f];
            if (has_residual) {
                Fragment earlier;
                load_matrices(earlier, patch.fragment(f));
                UNROLL for (int i = 0; i < 4; ++i) {
                    sums[i] = pack_pair(bf16{}, element(earlier[i], 0) + element(sums[i], 0),
                                        element(earlier[i], 1) + element(sums[i], 1));
                }
            }
            store_matrices(patch.fragment(f), sums);
        }
        patch.store(out, rows.corner.row, rows.corner.column + step * PATCH_COLUMNS);
        if (step + 1 < STEPS) fetch(step + 1, rows);
    }
};

KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
product(MAP input, MAP weights, MAP low, MAP factor, MAP residual, MAP out,
        const __grid_constant__ Term term, bool has_residual, Tiling tiling, Scaling scaling) {
    follow_previous_kernel();
    run(Adapted{weights, low, factor, residual, out, term, has_residual}, input, tiling, scaling);
}
