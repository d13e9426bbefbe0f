// The product that gives the gradient of SwiGLU's output, and turns it into that of SwiGLU's input
// in its epilogue.
constexpr bool PROMOTES = FP8;
constexpr int STAGES = PROMOTES ? 6 : 4;
#include "gated_tiles.cuh"

// A tile is columns of the activation's gradient.
struct Backward {
    // A patch takes four steps: one fetches its gates and ups, one gives them time to arrive, and
    // two turn half of them each into gradients. Longer steps would leave the tensor cores idle.
    enum Phase : u32 { FETCH, REST, FIRST_HALF, SECOND_HALF, PHASES };
    static constexpr int HALF_FRAGMENTS = PATCH_FRAGMENTS / 2;

    static constexpr Major WEIGHTS = FP8 ? INNER : OUTER, FACTOR = OUTER;
    static constexpr int WIDTH = TILE_COLUMNS, STEPS = PHASES * WIDTH / PATCH_COLUMNS;
    const TensorMap &weights, &gates, &ups, &gate_gradients, &up_gradients;
    const TensorMap &low, &factor;
    const GatedTerm term;

    DEVICE int first_low(int) const { return 0; }

    DEVICE void load_weights(Stage stage, u32 half, int column, int depth) const {
        load_panels<WEIGHTS>(weights, stage, half, column, depth);
    }

    DEVICE void load_factor(Stage stage, u32 half, int column, int depth) const {
        load_panels<FACTOR>(factor, stage, half, column, depth);
    }

    // Spreads the steps evenly over the slices.
    DEVICE void multiply(Product<WEIGHTS>& product, Finished& rows, bool has_rows) const {
        u32 step = has_rows ? 0 : STEPS;
        product.advance(product.slices, [&] {
            const u32 due = (product.slice + 1) * STEPS;
            DO_NOT_UNROLL for (; step * product.slices < due; ++step) take(step, rows);
        });
    }

    DEVICE void finish(Finished& rows) const {
        DO_NOT_UNROLL for (u32 step = 0; step < STEPS; ++step) take(step, rows);
    }

    DEVICE void take(u32 step, Finished& rows) const {
        const u32 across = step / PHASES, phase = step % PHASES;
        const Corner at = {rows.corner.row, int(rows.corner.column + across * PATCH_COLUMNS)};
        const Patch gate(rows.warp, 0), up(rows.warp, 1);
        const Barrier fetched = patches_loaded(rows.warp);
        if (phase == FETCH && is_elected()) {
            wait_for_store_sources<0>();
            fetched.arrive_expecting(2 * PATCH_BYTES);
            load_tile(gate.address, gates, at.row, at.column, fetched);
            load_tile(up.address, ups, at.row, at.column, fetched);
            const bool is_last = step == STEPS - PHASES;
            const Corner ahead = is_last ? rows.next : Corner{at.row, at.column + PATCH_COLUMNS};
            prefetch_tile(gates, ahead.row, ahead.column);
            prefetch_tile(ups, ahead.row, ahead.column);
        }
        if (phase < FIRST_HALF) return;
        // A tile has an even number of patches, so `across` has the parity of the barrier's phase.
        if (phase == FIRST_HALF) fetched.wait(across);
        const u32 first = (phase - FIRST_HALF) * HALF_FRAGMENTS;
        Fragment gradients[HALF_FRAGMENTS];
        select(gradients, rows.tile, across * PATCH_FRAGMENTS + first);
        UNROLL for (int f = 0; f < HALF_FRAGMENTS; ++f) {
            differentiate(gate.fragment(first + f), up.fragment(first + f), gradients[f], rows);
        }
        if (phase != SECOND_HALF) return;
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            store_tile(gate_gradients, at.row, at.column, gate.address);
            store_tile(up_gradients, at.row, at.column, up.address);
            commit_stores();
        }
    }

    // Copies the fragments from `first` on. Registers cannot be indexed at run time.
    DEVICE static void select(Fragment (&some)[HALF_FRAGMENTS], const Rounded& tile, u32 first) {
        UNROLL for (int each = 0; each < WIDTH / 16; each += HALF_FRAGMENTS) {
            if (each != 0 && each != first) continue;
            UNROLL for (int i = 0; i < 4 * HALF_FRAGMENTS; ++i) {
                some[i / 4][i % 4] = tile[each + i / 4][i % 4];
            }
        }
    }

    DEVICE static void differentiate(u32 gate_place, u32 up_place, const Fragment& gradient,
                                     Finished& rows) {
        Fragment gate, up;
        load_matrices(gate, gate_place);
        load_matrices(up, up_place);
        UNROLL for (int i = 0; i < 4; ++i) {
            const auto of = [&](int half) {
                return gated_gradients<bf16, GEGLU>(element(gate[i], half), element(up[i], half),
                                                    element(gradient[i], half));
            };
            const GatedGradients low = of(0), high = of(1);
            gate[i] = pack_pair(bf16{}, low.of_gate, high.of_gate);
            up[i] = pack_pair(bf16{}, low.of_up, high.of_up);
        }
        if (FP8) rows.amax.note(gate), rows.amax.note(up);
        store_matrices(gate_place, gate);
        store_matrices(up_place, up);
    }
};

KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
product(MAP gradient, MAP weights, MAP gates, MAP ups, MAP gate_gradients, MAP up_gradients,
        MAP low, MAP factor, MAP, GatedTerm term, Tiling tiling, Scaling scaling) {
    follow_previous_kernel();
    const Backward pass = {weights, gates, ups, gate_gradients, up_gradients, low, factor, term};
    run(pass, gradient, tiling, scaling);
}
