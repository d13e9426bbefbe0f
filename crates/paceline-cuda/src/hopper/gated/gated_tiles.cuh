// A product with an epilogue, which works on the `bf16` result before it is stored. The operands are
// FP8 if `FP8` is set, else `bf16`. The file that includes this one defines `PROMOTES`, and the
// `STAGES` of the ring of slices.
//
// A block stays on its multiprocessor and works through tiles of sums. One thread loads the operands
// in slices of 128 bytes along the summed axis, and two warpgroups multiply 64 rows each. Two blocks
// form a cluster: they take tiles one above the other, and each loads half of the weights for both.
// Clusters draw their tiles from a counter, so one that finds no free multiprocessors delays nothing.
//
// A finished tile is rounded into half as many registers, and the next one starts at once. Each
// warp then finishes its 16 rows in steps between that tile's slices, while the tensor cores run.
//
// With `ADAPTED`, each tile ends with further slices in `bf16`, which add LoRA's low-rank term.
#pragma once
#include "hopper.cuh"

constexpr int BLOCKS = 2, MULTIPLYING_WARPS = 8, BLOCK_THREADS = 3 * WARPGROUP;
// FP8 tensor cores sum with fewer bits than `f32` has. A product that promotes adds each slice's
// sums in `f32`, which leaves registers for half as many columns.
constexpr int TILE_ROWS = 128, TILE_COLUMNS = PROMOTES ? 128 : 256;
// What a warp finishes at once.
constexpr int PATCH_ROWS = 16, PATCH_COLUMNS = 64;

constexpr u32 LEFT_BYTES = TILE_ROWS * ROW_BYTES, RIGHT_BYTES = TILE_COLUMNS * ROW_BYTES;
constexpr u32 STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES, PATCH_BYTES = PATCH_ROWS * ROW_BYTES;

// Shared memory holds a ring of slices, two patches for each warp, the barriers, and the notices.
constexpr u32 PATCHES = STAGES * STAGE_BYTES;
constexpr u32 BARRIERS = PATCHES + MULTIPLYING_WARPS * 2 * PATCH_BYTES;
constexpr u32 NOTICES = BARRIERS + 8 * (2 * STAGES + MULTIPLYING_WARPS), KEPT_NOTICES = 16;

static_assert(NOTICES + 16 * KEPT_NOTICES <= SHARED_BYTES);

DEVICE Barrier barrier(u32 index) { return {tile_memory() + BARRIERS + 8 * index}; }
DEVICE Barrier patches_loaded(u32 warp) { return barrier(2 * STAGES + warp); }

// The place in the ring of a block's slice number `count`, counted over all its tiles.
struct Stage {
    u32 count;

    DEVICE u32 round() const { return count / STAGES; }
    DEVICE u32 left() const { return tile_memory() + count % STAGES * STAGE_BYTES; }
    DEVICE u32 right() const { return left() + LEFT_BYTES; }
    DEVICE Barrier loaded() const { return barrier(count % STAGES); }
    // Both blocks write to a stage, so it is free once the warps of both have read it.
    DEVICE Barrier freed() const { return barrier(STAGES + count % STAGES); }

    DEVICE void release() const {
        if (threadIdx.x % 32 < BLOCKS) arrive_in_block(freed(), threadIdx.x % 32);
    }
};

// Tells both blocks which tile is their cluster's number `turn`. One past the last is the end.
struct Notice {
    u32 turn;

    // The ring of slices keeps the sender within this many tiles of the slowest reader.
    static_assert(KEPT_NOTICES >= STAGES + 4);

    DEVICE Barrier sent() const { return {tile_memory() + NOTICES + 16 * (turn % KEPT_NOTICES)}; }

    DEVICE void send(u32 tile) const {
        UNROLL for (u32 rank = 0; rank < BLOCKS; ++rank) {
            send_to_block(sent().address + 8, tile, sent(), rank);
        }
    }

    DEVICE u32 receive() const {
        sent().wait(turn / KEPT_NOTICES);
        return shared_at<volatile u32>(sent().address + 8);
    }
};

// For a whole warp.
DEVICE u32 receive_tile(u32 turn) { return __shfl_sync(ALL_LANES, Notice{turn}.receive(), 0); }

// The first token, and the first column of the activation.
struct Corner { int row, column; };

// The clusters' tiles. They are taken band by band, and within a band column by column, so that the
// band's rows of the left operand stay in the L2 cache while the weights pass through it.
struct Tiling {
    u32 rows, columns, band_rows, slices;

    DEVICE u32 count() const { return rows * columns; }
    DEVICE u32 draw() const { return draw_ticket(count() + gridDim.x / BLOCKS); }

    // This block's part of a tile that spans `width` columns of the activation.
    DEVICE Corner corner(u32 tile, u32 width) const {
        const u32 top = tile / (band_rows * columns) * band_rows, within = tile - top * columns;
        const u32 height = min(band_rows, rows - top), row = top + within % height;
        return {int((row * BLOCKS + blockIdx.x % BLOCKS) * TILE_ROWS),
                int(within / height * width)};
    }
};

// A thread's share of 16 by 16 elements, and of a warp's rows of a tile.
typedef u32 Fragment[4];
typedef Fragment Rounded[TILE_COLUMNS / 16];
constexpr int PATCH_FRAGMENTS = PATCH_COLUMNS / 16;

// One of a warp's two places for a patch on its way from or to global memory.
struct Patch {
    u32 address;

    DEVICE Patch(u32 warp, int which)
        : address(tile_memory() + PATCHES + (2 * warp + which) * PATCH_BYTES) {}

    DEVICE u32 fragment(int index) const {
        return address + swizzled(threadIdx.x % 16, 2 * index + threadIdx.x % 32 / 16);
    }

    // Starts storing what the warp has written to it.
    DEVICE void store(const TensorMap& map, int row, int column) const {
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            store_tile(map, row, column, address);
            commit_stores();
        }
    }
};

// What the operands are multiplied by, and where the output's amax goes. Only for `FP8`.
struct Scaling {
    const float *left, *weight;
    float* amax;
};

// Starts loading `half` of a slice of the right operand for both blocks, in panels of 64 columns.
template <Major MAJOR>
DEVICE void load_panels(const TensorMap& map, Stage stage, u32 half, int column, int depth) {
    constexpr int PANELS = TILE_COLUMNS / 64;
    UNROLL for (int i = 0; i < PANELS / BLOCKS; ++i) {
        const int panel = PANELS / BLOCKS * half + i, first = column + panel * 64;
        broadcast_tile<BLOCKS>(stage.right() + panel * (RIGHT_BYTES / PANELS), map,
                               MAJOR == INNER ? first : depth, MAJOR == INNER ? depth : first,
                               stage.loaded());
    }
}

// A term is loaded like the operands, with `low` on the left and the factor on the right. It is
// counted in products of 16 along the summed axis.
constexpr u32 SLICE_PRODUCTS = ROW_BYTES / 32;

template <class Pass>
DEVICE void load_term(const Pass& pass, Corner corner, Stage& stage) {
    const int term_depth = 16 * pass.term.products;
    DO_NOT_UNROLL for (int depth = 0; depth < term_depth; depth += ROW_BYTES / 2) {
        stage.freed().wait(stage.round() - 1);
        stage.loaded().arrive_expecting(STAGE_BYTES);
        const int in_low = pass.first_low(corner.column) + depth;
        load_tile(stage.left(), pass.low, corner.row, in_low, stage.loaded());
        pass.load_factor(stage, blockIdx.x % BLOCKS, corner.column, depth);
        ++stage.count;
    }
}

// A `Pass` has its `WEIGHTS`' layout, the `WIDTH` of the activation that a tile spans, and these:
// - `load_weights` starts loading half of a slice of them.
// - With `ADAPTED`, `load_factor` does the same for its `term`, whose factor has the layout `FACTOR`.
// - `first_low` is where the term of a tile with that column starts in `low`.
// - `multiply` takes a `Product` through its slices, and finishes any tile before it meanwhile.
// - `finish` finishes the last tile.
template <class Pass>
DEVICE void load_operands(const Pass& pass, const TensorMap& left, Tiling tiling) {
    constexpr u32 SLICE = ROW_BYTES / (FP8 ? 1 : 2);
    const bool draws = blockIdx.x % BLOCKS == 0;
    Stage stage = {0};
    if (draws) Notice{0}.send(tiling.draw());
    for (u32 turn = 0;; ++turn) {
        const u32 tile = Notice{turn}.receive();
        if (tile >= tiling.count()) break;
        const u32 next = draws ? tiling.draw() : 0;
        const Corner corner = tiling.corner(tile, Pass::WIDTH);
        DO_NOT_UNROLL for (u32 slice = 0; slice < tiling.slices; ++slice, ++stage.count) {
            stage.freed().wait(stage.round() - 1);
            stage.loaded().arrive_expecting(STAGE_BYTES);
            load_tile(stage.left(), left, corner.row, slice * SLICE, stage.loaded());
            pass.load_weights(stage, blockIdx.x % BLOCKS, corner.column, slice * SLICE);
        }
        if constexpr (ADAPTED) load_term(pass, corner, stage);
        if (draws) Notice{turn + 1}.send(next);
    }
}

// A warpgroup's 64 rows of the tile that is being summed.
template <Major WEIGHTS>
struct Product {
    const u32 warpgroup, slices;
    float sums[TILE_COLUMNS / 2], slice_sums[PROMOTES ? TILE_COLUMNS / 2 : 1];
    // The present slice, in the tile and in the ring.
    u32 slice;
    Stage stage = {0};

    DEVICE Product(u32 warpgroup, u32 slices) : warpgroup(warpgroup), slices(slices) {}

    DEVICE void begin() {
        slice = 0;
        if (PROMOTES) UNROLL for (float& sum : sums) sum = 0.0f;
    }

    // Goes on to slice `end`, and calls `meanwhile` while each runs. Unless it promotes, it leaves
    // the last one running.
    template <class Work>
    DEVICE void advance(u32 end, Work meanwhile) {
        // Shows the compiler that all lanes agree, so that it makes the descriptors once a warp.
        stage.count = __shfl_sync(ALL_LANES, stage.count, 0);
        DO_NOT_UNROLL for (; slice < end; ++slice, ++stage.count) {
            start();
            if (!PROMOTES) {
                wait_for_products<1>();
                if (slice > 0) Stage{stage.count - 1}.release();
            }
            meanwhile();
            if constexpr (PROMOTES) {
                wait_for_products<0>();
                pin(slice_sums);
                stage.release();
                UNROLL for (int i = 0; i < TILE_COLUMNS / 2; ++i) sums[i] += slice_sums[i];
            }
        }
    }

    DEVICE void start() {
        const SharedOperand<INNER> left(stage.left() + warpgroup * (LEFT_BYTES / 2));
        const SharedOperand<WEIGHTS> right(stage.right());
        stage.loaded().wait(stage.round());
        begin_products();
        UNROLL for (int i = 0; i < ROW_BYTES / 32; ++i) {
            const bool add = i > 0 || (!PROMOTES && slice > 0);
            if constexpr (PROMOTES) multiply_e5m2(slice_sums, left.slice(i), right.slice(i), add);
            else if constexpr (FP8) multiply_fp8(e4m3{}, sums, left.slice(i), right.slice(i), add);
            else multiply(sums, left.slice(i), right.slice(i), add);
        }
        commit_products();
    }

    // Adds to sums that have ended and are scaled.
    template <Major FACTOR>
    DEVICE void add_term(u32 products) {
        DO_NOT_UNROLL for (u32 product = 0; product < products; ++product) {
            const u32 within = product % SLICE_PRODUCTS;
            const SharedOperand<INNER> low(stage.left() + warpgroup * (LEFT_BYTES / 2));
            const SharedOperand<FACTOR> factor(stage.right());
            if (within == 0) stage.loaded().wait(stage.round());
            pin(sums);
            begin_products();
            multiply(sums, low.slice(within), factor.slice(within), true);
            commit_products();
            wait_for_products<0>();
            pin(sums);
            if (within + 1 == SLICE_PRODUCTS || product + 1 == products) {
                stage.release();
                ++stage.count;
            }
        }
    }

    // Waits for the sums and rounds them, which frees their registers for the next tile.
    template <Major FACTOR>
    DEVICE void take(float scale, u32 term_products, Rounded& tile) {
        if (!PROMOTES) {
            wait_for_products<0>();
            pin(sums);
            Stage{stage.count - 1}.release();
        }
        if (FP8) UNROLL for (float& sum : sums) sum *= scale;
        if (ADAPTED) add_term<FACTOR>(term_products);
        UNROLL for (int i = 0; i < TILE_COLUMNS / 4; ++i) {
            tile[i / 4][i % 4] = pack_pair(bf16{}, sums[2 * i], sums[2 * i + 1]);
        }
    }
};

// A warp's rows of the tile that it is finishing.
struct Finished {
    const u32 warp;
    Rounded tile;
    // Where they start, and where the rows start that it will finish next.
    Corner corner, next;
    PairAmax amax;
};

template <class Pass>
DEVICE void multiply_tiles(const Pass& pass, Tiling tiling, Scaling scaling, u32 warp) {
    const float scale = FP8 ? *scaling.left * *scaling.weight : 1.0f;
    Product<Pass::WEIGHTS> product(warp / 4, tiling.slices);
    Finished finished = {warp};
    for (u32 turn = 0;; ++turn) {
        const u32 tile = receive_tile(turn);
        if (tile >= tiling.count() && turn == 0) return;
        if (tile >= tiling.count()) break;
        finished.next = tiling.corner(tile, Pass::WIDTH);
        finished.next.row += warp * PATCH_ROWS;
        product.begin();
        pass.multiply(product, finished, turn > 0);
        u32 term_products = 0;
        if constexpr (ADAPTED) term_products = pass.term.products;
        product.template take<Pass::FACTOR>(scale, term_products, finished.tile);
        finished.corner = finished.next;
    }
    pass.finish(finished);
    if (FP8) finished.amax.publish_of_warp(scaling.amax);
    if (is_elected()) wait_for_stores<0>();
}

// All threads call it before any other work.
DEVICE void initialize_barriers() {
    if (threadIdx.x == 0) {
        for (u32 count = 0; count < STAGES; ++count) {
            Stage{count}.loaded().initialize(1);
            Stage{count}.freed().initialize(BLOCKS * MULTIPLYING_WARPS);
        }
        for (u32 warp = 0; warp < MULTIPLYING_WARPS; ++warp) patches_loaded(warp).initialize(1);
        for (u32 turn = 0; turn < KEPT_NOTICES; ++turn) Notice{turn}.sent().initialize(1);
        publish_barriers();
    }
    sync_cluster();
}

// Every tile must have a slice.
template <class Pass>
DEVICE void run(const Pass& pass, const TensorMap& left, Tiling tiling, Scaling scaling) {
    initialize_barriers();
    const u32 warp = warp_index();
    if (warp >= MULTIPLYING_WARPS) {
        shrink_registers<40>();
        if (warp == MULTIPLYING_WARPS && is_elected()) load_operands(pass, left, tiling);
    } else {
        grow_registers<232>();
        multiply_tiles(pass, tiling, scaling, warp);
    }
    // A block must outlive the other's arrivals at its barriers.
    sync_cluster();
}

// The term of the two products beside SwiGLU.
struct GatedTerm {
    u32 products;
    // For the gates and for the ups: the column of `low` that meets the factor's first.
    int first_low[2];
};

#define MAP const __grid_constant__ TensorMap
