// The gradient of the experts' matrices, which sums over each group's rows. One operand is gathered.
//
// A group's slices end with its last row. So the first one may begin with rows of earlier groups,
// which meet zeros in the gathered operand, and none reaches rows that nothing has written.
#include "grouped_tiles.cuh"

struct Problem {
    Groups groups;
    Gathered gathered;
    void* out;
    u32 m, n;
    bool gathers_left, is_f32, accumulate;
};

struct Gradient {
    static constexpr Major LEFT = OUTER, RIGHT = OUTER;
    static constexpr u32 STEPS = STRIPS * TILE_COLUMNS / PATCH_COLUMNS;
    const Problem& it;
    const TensorMap& dense;

    DEVICE bool gathers() const { return true; }
    DEVICE float scale() const { return 1.0f; }
    DEVICE float weight(u32) const { return 0.0f; }
    DEVICE u32 down() const { return (it.m + TILE_ROWS - 1) / TILE_ROWS; }
    DEVICE u32 across() const { return (it.n + TILE_COLUMNS - 1) / TILE_COLUMNS; }
    DEVICE u32 count() const { return it.groups.experts * down() * across(); }

    DEVICE Tile tile(u32 index, u32) const {
        const u32 expert = index / (down() * across());
        const Place place = place_in_bands(index % (down() * across()), down(), across());
        const u32 top = place.row * TILE_ROWS;
        const u32 slices = (it.groups.of(expert).count + SLICE - 1) / SLICE;
        return {expert, expert * it.m + top, min(it.m - top, TILE_ROWS),
                place.column * TILE_COLUMNS, max(slices, 1u)};
    }

    DEVICE void load(Tile tile, Stage& stage, bool leads) const {
        const Span span = it.groups.of(tile.expert);
        const u32 top = tile.row - tile.expert * it.m;
        const int end = span.first + span.count;
        // A warp needs 16 tokens for a slice. Its lanes read them two slices ahead, or it would wait.
        const u32 lane = threadIdx.x % 32;
        const u32 own_row = Gathered::own_row() / 4 * 4 + lane % 4 + lane % 16 / 4 * 16;
        const auto token_at = [&](int row) {
            row += own_row;
            return row >= (int)span.first && row < end ? it.gathered.tokens[row] : -1;
        };
        int row = end - tile.slices * SLICE, present = token_at(row), coming = token_at(row + SLICE);
        DO_NOT_UNROLL for (; row < end; row += SLICE, ++stage.count) {
            u32 tokens[SLICE / 16];
            UNROLL for (int turn = 0; turn < SLICE / 16; ++turn) {
                tokens[turn] = __shfl_sync(ALL_LANES, present, 4 * turn + lane / 8);
            }
            present = coming, coming = token_at(row + 2 * SLICE);
            stage.freed().wait(stage.round() - 1);
            __syncwarp();
            if (it.gathers_left) {
                if (leads && is_elected()) {
                    start_engine<TILE_COLUMNS>(stage, stage.right(), row, tile.column);
                }
                gather<TILE_ROWS>(stage.left(), tokens, top);
            } else {
                if (leads && is_elected()) start_engine<TILE_ROWS>(stage, stage.left(), row, top);
                gather<TILE_COLUMNS>(stage.right(), tokens, tile.column);
            }
            arrive_after_copies(stage.loaded());
        }
    }

    template <u32 COLUMNS>
    DEVICE void start_engine(Stage stage, u32 panels, int row, u32 column) const {
        stage.loaded().arrive_expecting(COLUMNS * ROW_BYTES);
        UNROLL for (u32 panel = 0; panel < COLUMNS / 64; ++panel) {
            load_tile(panels + panel * PANEL_BYTES, dense, row, column + 64 * panel, stage.loaded());
        }
    }

    template <u32 COLUMNS>
    DEVICE void gather(u32 panels, const u32 (&tokens)[SLICE / 16], u32 column) const {
        UNROLL for (int turn = 0; turn < SLICE / 16; ++turn) {
            it.gathered.copy<COLUMNS / 64>(panels, turn, tokens[turn], 2 * column);
        }
    }

    DEVICE void begin(const Finished&) const {}
    DEVICE void end(const Finished&) const {}

    DEVICE void step(u32 step, Finished& rows) const {
        rows.lay_out(step);
        const int row = rows.own_row(step);
        if (row >= rows.rows) return;
        const u64 first = (u64)(rows.row + row) * it.n;
        if (!it.is_f32) {
            const u32 column = rows.own_column(step);
            if (column < it.n) store_vector((bf16*)it.out + first + column, rows.own_chunk(step).words);
            return;
        }
        // Eight lanes write 128 bytes. The L2 cache does the adding, so that no thread waits for the
        // earlier sums. Each gets one term from this launch, so no order can change them.
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const u32 within = 32 * half + threadIdx.x % 8 * 4;
            const u32 place = rows.patch(0) + swizzled(row, within / 8) + within % 8 * 2;
            const Floats<4> sums = shared_at<Packed<bf16, 4>>(place).unpack();
            const u32 column = rows.column + step / STRIPS * PATCH_COLUMNS + within;
            float* out = (float*)it.out + first + column;
            if (column >= it.n) continue;
            if (it.accumulate) add_vector(out, sums.values);
            else store_vector(out, pack<f32>(sums).words);
        }
    }
};

KERNEL(BLOCK_THREADS, 1) product(CONSTANT Problem problem, CONSTANT TensorMap dense) {
    follow_previous_kernel();
    run(Gradient{problem, dense});
}
