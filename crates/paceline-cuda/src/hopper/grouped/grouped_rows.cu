// The products of the groups' rows with their experts' matrices: `PLAIN`, or with SwiGLU (`GATED`) or
// its backward (`GATED_BACKWARD`) as the `EPILOGUE`. The matrices have the layout `MATRICES`.
#include "grouped_tiles.cuh"

enum Epilogue { PLAIN, GATED, GATED_BACKWARD };

struct Problem {
    Groups groups;
    Gathered left;
    const float *left_scale, *right_scale, *weights;
    // The result, or the gates and ups. Beside SwiGLU, `other` is its output or their gradient.
    bf16 *out, *other;
    // Each row's shares of its weight's gradient, one for each tile.
    float *shares, *amax;
    // The columns of the result or of the activation, and where each expert's matrix lies in its map.
    u32 width, slices, row_step, column_step;
};

struct Rows {
    static constexpr Major LEFT = INNER, RIGHT = MATRICES;
    // A tile that is `GATED` has 128 gates and their 128 ups.
    static constexpr u32 WIDTH = EPILOGUE == GATED ? TILE_COLUMNS / 2 : TILE_COLUMNS;
    static constexpr u32 STEPS = STRIPS * WIDTH / PATCH_COLUMNS;
    const Problem& it;
    const TensorMap &left, &right;

    DEVICE bool gathers() const { return it.left.tokens; }
    DEVICE float scale() const { return FP8 ? *it.left_scale * *it.right_scale : 1.0f; }
    DEVICE float weight(u32 row) const { return EPILOGUE == PLAIN ? 0.0f : it.weights[row]; }
    DEVICE u32 across() const { return (it.width + WIDTH - 1) / WIDTH; }
    DEVICE u32 count() const { return it.groups.tile(~0u, TILE_ROWS).first * across(); }

    DEVICE Tile tile(u32 index, u32 count) const {
        const Place place = place_in_bands(index, count / across(), across());
        const Span span = it.groups.tile(place.row, TILE_ROWS);
        return {span.expert, span.first, span.count, place.column * WIDTH, it.slices};
    }

    DEVICE void load(Tile tile, Stage& stage, bool leads) const {
        u32 tokens[TILE_ROWS / 16];
        UNROLL for (int turn = 0; turn < TILE_ROWS / 16; ++turn) {
            const u32 row = Gathered::own_row() + 16 * turn;
            tokens[turn] = gathers() && row < tile.count ? it.left.tokens[tile.row + row] : ~0u;
        }
        DO_NOT_UNROLL for (u32 slice = 0; slice < it.slices; ++slice, ++stage.count) {
            stage.freed().wait(stage.round() - 1);
            __syncwarp();
            if (leads && is_elected()) start_engine(tile, stage, slice * SLICE);
            if (!gathers()) continue;
            UNROLL for (int turn = 0; turn < TILE_ROWS / 16; ++turn) {
                it.left.copy(stage.left(), turn, tokens[turn], slice * ROW_BYTES);
            }
            arrive_after_copies(stage.loaded());
        }
    }

    // Past the summed axis the left operand is zeros, so the right may run into the next matrix.
    DEVICE void start_engine(Tile tile, Stage stage, u32 depth) const {
        const u32 row = tile.expert * it.row_step, column = tile.expert * it.column_step;
        stage.loaded().arrive_expecting(gathers() ? RIGHT_BYTES : STAGE_BYTES);
        if (!gathers()) load_tile(stage.left(), left, tile.row, depth, stage.loaded());
        if (RIGHT == INNER) {
            UNROLL for (u32 half = 0; half < 2; ++half) {
                const u32 first =
                    row + tile.column + half * (EPILOGUE == GATED ? it.width : TILE_COLUMNS / 2);
                load_tile(stage.right() + half * (RIGHT_BYTES / 2), right, first, column + depth,
                          stage.loaded());
            }
        } else {
            UNROLL for (u32 panel = 0; panel < TILE_COLUMNS / 64; ++panel) {
                load_tile(stage.right() + panel * PANEL_BYTES, right, row + depth,
                          tile.column + 64 * panel, stage.loaded());
            }
        }
    }

    DEVICE bool exists(u32 step, const Finished& rows) const {
        return rows.own_row(step) < rows.rows && rows.own_column(step) < it.width;
    }

    // The lane's chunk in a buffer whose rows have so many `parts` of the width.
    DEVICE bf16* chunk_in(bf16* buffer, u32 parts, u32 step, const Finished& rows) const {
        return buffer + (u64)(rows.row + rows.own_row(step)) * (parts * it.width) +
               rows.own_column(step);
    }

    // Backward fetches its gates and ups two steps ahead, into the second patch. Each lane reads only
    // what it has fetched itself.
    DEVICE static u32 fetched(u32 step, const Finished& rows) {
        return rows.patch(1) + step % 2 * (PATCH_BYTES / 2) + threadIdx.x % 32 * 16;
    }

    DEVICE void fetch(u32 step, const Finished& rows) const {
        if (step < STEPS && exists(step, rows)) {
            const bf16* gates = chunk_in(it.out, 2, step, rows);
            copy_chunk(fetched(step, rows), gates, true);
            copy_chunk(fetched(step, rows) + PATCH_BYTES / 4, gates + it.width, true);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    DEVICE void begin(const Finished& rows) const {
        if (EPILOGUE == GATED_BACKWARD) fetch(0, rows), fetch(1, rows);
    }

    DEVICE void step(u32 step, Finished& rows) const {
        rows.lay_out<0, WIDTH / PATCH_COLUMNS>(step);
        if (EPILOGUE == GATED) rows.lay_out<2, 2>(step, 1);
        const Chunk sums = rows.own_chunk(step);
        const bool is_there = exists(step, rows);
        if (EPILOGUE == PLAIN) {
            if (is_there) store_vector(chunk_in(it.out, 1, step, rows), sums.words);
            return;
        }
        const float weight = __shfl_sync(ALL_LANES, rows.weight, rows.own_row(step));
        if (EPILOGUE == GATED) {
            const Chunk ups = rows.own_chunk(step, 1), made = weighted_swiglu(sums, ups, weight);
            if (!is_there) return;
            store_both(chunk_in(it.out, 2, step, rows), sums, ups);
            store_vector(chunk_in(it.other, 1, step, rows), made.words);
            if (FP8) rows.amax.note(made.words);
            return;
        }
        asm volatile("cp.async.wait_group 1;" ::: "memory");
        Chunk gates = shared_at<Chunk>(fetched(step, rows));
        Chunk ups = shared_at<Chunk>(fetched(step, rows) + PATCH_BYTES / 4);
        float share = 0.0f;
        weighted_swiglu_backward(gates, ups, weight, sums, share);
        fetch(step + 2, rows);
        add_share(is_there ? share : 0.0f, step, rows);
        if (!is_there) return;
        store_both(chunk_in(it.other, 2, step, rows), gates, ups);
        if (FP8) rows.amax.note(gates.words), rows.amax.note(ups.words);
    }

    // Only the last patch's steps sum over the lanes, which waits for shared memory.
    DEVICE void add_share(float share, u32 step, Finished& rows) const {
        if (step >= STRIPS) share += rows.shares[0];
        UNROLL for (u32 i = 0; i < STRIPS; ++i) {
            rows.shares[i] = i + 1 < STRIPS ? rows.shares[(i + 1) % STRIPS] : share;
        }
        if (step + STRIPS < STEPS) return;
        share = reduce(share, 8, Add{});
        const u64 place = (u64)(rows.column / WIDTH) * it.groups.rows + rows.row + rows.own_row(step);
        if (threadIdx.x % 8 == 0 && rows.own_row(step) < rows.rows) it.shares[place] = share;
    }

    DEVICE void store_both(bf16* first, const Chunk& gates, const Chunk& ups) const {
        store_vector(first, gates.words);
        store_vector(first + it.width, ups.words);
    }

    DEVICE void end(const Finished& rows) const {
        if (FP8) rows.amax.publish_of_warp(it.amax);
    }
};

KERNEL(BLOCK_THREADS, 1) product(CONSTANT Problem problem, CONSTANT TensorMap left, CONSTANT TensorMap right) {
    follow_previous_kernel();
    run(Rows{problem, left, right});
}

KERNEL(THREADS) sum_shares(Problem problem, float* out) {
    follow_previous_kernel();
    if (thread_in_grid() >= problem.groups.used()) return;
    float sum = 0.0f;
    for (u64 tile = 0; tile * TILE_COLUMNS < problem.width; ++tile) {
        sum += problem.shares[tile * problem.groups.rows + thread_in_grid()];
    }
    out[thread_in_grid()] = sum;
}
