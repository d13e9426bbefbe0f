// The two products beside SwiGLU, with SwiGLU done on their way out. The results are `bf16`.
//
// A block stays on its multiprocessor and works through tiles of 128 by 256 sums. One thread loads
// the operands in slices of 128 bytes along the summed axis, and two warpgroups multiply 64 rows
// each. Two blocks form a cluster: they take tiles one above the other, and each loads half of the
// weights for both.
//
// A finished tile is rounded into half as many registers, and the next one starts at once. Each
// warp then finishes its 16 rows in steps between that tile's slices, while the tensor cores run.
#include "hopper.cuh"

constexpr int BLOCKS = 2, MULTIPLYING_WARPS = 8, BLOCK_THREADS = 3 * WARPGROUP;
constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256, STAGES = 4;
// What a warp finishes at once.
constexpr int PATCH_ROWS = 16, PATCH_COLUMNS = 64;

constexpr u32 LEFT_BYTES = TILE_ROWS * ROW_BYTES, RIGHT_BYTES = TILE_COLUMNS * ROW_BYTES;
constexpr u32 STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES, PATCH_BYTES = PATCH_ROWS * ROW_BYTES;

// Shared memory holds a ring of slices, two patches for each warp, and the barriers.
constexpr u32 PATCHES = STAGES * STAGE_BYTES;
constexpr u32 BARRIERS = PATCHES + MULTIPLYING_WARPS * 2 * PATCH_BYTES;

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

// The first token, and the first column of the activation.
struct Corner { int row, column; };

// The clusters' tiles. They are taken band by band, and within a band column by column, so that the
// band's rows of the left operand stay in the L2 cache while the weights pass through it.
struct Tiling {
    u32 rows, columns, band_rows, slices;

    DEVICE u32 first() const { return blockIdx.x / BLOCKS; }
    DEVICE u32 stride() const { return gridDim.x / BLOCKS; }
    DEVICE u32 count() const { return rows * columns; }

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

DEVICE float element(u32 pair, int half) { return decode(bf16{}, pair >> 16 * half); }

// One of a warp's two places for a patch on its way from or to global memory.
struct Patch {
    u32 address;

    DEVICE Patch(u32 warp, int which)
        : address(tile_memory() + PATCHES + (2 * warp + which) * PATCH_BYTES) {}

    DEVICE u32 fragment(int index) const {
        return address + swizzled(threadIdx.x % 16, 2 * index + threadIdx.x % 32 / 16);
    }
};

// A tile is 128 gates and their 128 ups.
template <class Element>
struct Forward {
    static constexpr bool FP8 = sizeof(Element) == 1;
    static constexpr Major WEIGHTS = INNER;
    static constexpr int WIDTH = TILE_COLUMNS / 2, STEPS = 3 * WIDTH / PATCH_COLUMNS;
    const TensorMap &gate_weights, &up_weights, &gates, &ups, &activations;
    // For FP8 alone: what multiplies the sums, and the largest activation.
    float scale;
    float* maximum_out;
    Maximum<bf16> maximum;

    DEVICE void load_weights(Stage stage, u32 half, int column, int depth) const {
        broadcast_tile<BLOCKS>(stage.right() + half * (RIGHT_BYTES / 2),
                               half ? up_weights : gate_weights, column, depth, stage.loaded());
    }

    // The steps store a patch of gates, of ups and of activations in turn.
    DEVICE void finish(int step, const Rounded& tile, Corner corner, u32 warp) {
        const int across = step / 3, output = step % 3;
        const Patch patch(warp, step % 2);
        if (is_elected()) wait_for_store_sources<1>();
        __syncwarp();
        UNROLL for (int f = 0; f < PATCH_FRAGMENTS; ++f) {
            const Fragment& gate = tile[across * PATCH_FRAGMENTS + f];
            const Fragment& up = tile[across * PATCH_FRAGMENTS + f + WIDTH / 16];
            Fragment out;
            UNROLL for (int i = 0; i < 4; ++i) {
                const auto of = [&](int half) {
                    const float value = gated<bf16>(element(gate[i], half), element(up[i], half));
                    return FP8 ? maximum.note(value) : value;
                };
                out[i] = output == 0   ? gate[i]
                         : output == 1 ? up[i]
                                       : pack_pair(bf16{}, of(0), of(1));
            }
            store_matrices(patch.fragment(f), out);
        }
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            store_tile(output == 0 ? gates : output == 1 ? ups : activations, corner.row,
                       corner.column + across * PATCH_COLUMNS, patch.address);
            commit_stores();
        }
    }
};

// A tile is 256 columns of the activation's gradient.
struct Backward {
    static constexpr bool FP8 = false;
    static constexpr Major WEIGHTS = OUTER;
    static constexpr int WIDTH = TILE_COLUMNS, STEPS = 2 * WIDTH / PATCH_COLUMNS;
    const TensorMap &weights, &gates, &ups, &gate_gradients, &up_gradients;

    DEVICE void load_weights(Stage stage, u32 half, int column, int depth) const {
        UNROLL for (int i = 0; i < 2; ++i) {
            const int quarter = 2 * half + i;
            broadcast_tile<BLOCKS>(stage.right() + quarter * (RIGHT_BYTES / 4), weights, depth,
                                   column + quarter * (TILE_COLUMNS / 4), stage.loaded());
        }
    }

    // One step fetches a patch of gates and one of ups, and the next turns them into gradients.
    DEVICE void finish(int step, const Rounded& tile, Corner corner, u32 warp) const {
        const int across = step / 2, column = corner.column + across * PATCH_COLUMNS;
        const Patch gate(warp, 0), up(warp, 1);
        const Barrier fetched = patches_loaded(warp);
        if (step % 2 == 0) {
            if (is_elected()) {
                wait_for_store_sources<0>();
                fetched.arrive_expecting(2 * PATCH_BYTES);
                load_tile(gate.address, gates, corner.row, column, fetched);
                load_tile(up.address, ups, corner.row, column, fetched);
            }
            return;
        }
        // A tile has an even number of patches, so `across` has the parity of the phase.
        fetched.wait(across);
        UNROLL for (int f = 0; f < PATCH_FRAGMENTS; ++f) {
            differentiate(gate.fragment(f), up.fragment(f), tile[across * PATCH_FRAGMENTS + f]);
        }
        publish_shared();
        __syncwarp();
        if (is_elected()) {
            store_tile(gate_gradients, corner.row, column, gate.address);
            store_tile(up_gradients, corner.row, column, up.address);
            commit_stores();
        }
    }

    DEVICE static void differentiate(u32 gate_place, u32 up_place, const Fragment& gradient) {
        Fragment gate, up;
        load_matrices(gate, gate_place);
        load_matrices(up, up_place);
        UNROLL for (int i = 0; i < 4; ++i) {
            const auto of = [&](int half) {
                return gated_gradients<bf16>(element(gate[i], half), element(up[i], half),
                                             element(gradient[i], half));
            };
            const GatedGradients low = of(0), high = of(1);
            gate[i] = pack_pair(bf16{}, low.of_gate, high.of_gate);
            up[i] = pack_pair(bf16{}, low.of_up, high.of_up);
        }
        store_matrices(gate_place, gate);
        store_matrices(up_place, up);
    }
};

template <class Pass>
DEVICE void load_operands(const Pass& pass, const TensorMap& left, Tiling tiling) {
    constexpr u32 SLICE = ROW_BYTES / (Pass::FP8 ? 1 : 2);
    Stage stage = {0};
    for (u32 tile = tiling.first(); tile < tiling.count(); tile += tiling.stride()) {
        const Corner corner = tiling.corner(tile, Pass::WIDTH);
        DO_NOT_UNROLL for (u32 slice = 0; slice < tiling.slices; ++slice, ++stage.count) {
            stage.freed().wait(stage.round() - 1);
            stage.loaded().arrive_expecting(STAGE_BYTES);
            load_tile(stage.left(), left, corner.row, slice * SLICE, stage.loaded());
            pass.load_weights(stage, blockIdx.x % BLOCKS, corner.column, slice * SLICE);
        }
    }
}

// A warpgroup's 64 rows of the tile that is being summed.
template <class Pass>
struct Product {
    float sums[TILE_COLUMNS / 2];
    u32 slices_started = 0;
    Stage stage = {0};

    // Starts slices until `end` have been started, and leaves the last one running.
    DEVICE void advance(u32 end, u32 warpgroup) {
        // Shows the compiler that all lanes agree, so that it makes the descriptors once a warp.
        stage.count = __shfl_sync(ALL_LANES, stage.count, 0);
        DO_NOT_UNROLL for (; slices_started < end; ++slices_started, ++stage.count) {
            const SharedOperand<INNER> left(stage.left() + warpgroup * (LEFT_BYTES / 2));
            const SharedOperand<Pass::WEIGHTS> right(stage.right());
            stage.loaded().wait(stage.round());
            begin_products();
            UNROLL for (int i = 0; i < ROW_BYTES / 32; ++i) {
                const bool add = i > 0 || slices_started > 0;
                if constexpr (Pass::FP8) multiply_e4m3(sums, left.slice(i), right.slice(i), add);
                else multiply(sums, left.slice(i), right.slice(i), add);
            }
            commit_products();
            wait_for_products<1>();
            if (slices_started > 0) Stage{stage.count - 1}.release();
        }
    }

    // Waits for the sums and rounds them, which frees their registers for the next tile.
    DEVICE void take(const Pass& pass, Rounded& tile) {
        wait_for_products<0>();
        pin(sums);
        Stage{stage.count - 1}.release();
        UNROLL for (int i = 0; i < TILE_COLUMNS / 4; ++i) {
            float low = sums[2 * i], high = sums[2 * i + 1];
            if constexpr (Pass::FP8) low *= pass.scale, high *= pass.scale;
            tile[i / 4][i % 4] = pack_pair(bf16{}, low, high);
        }
        slices_started = 0;
    }
};

// Spreads the steps that finish one tile evenly over the slices of the next.
template <class Pass>
DEVICE void multiply_tiles(Pass& pass, Tiling tiling, u32 warp) {
    Product<Pass> product;
    Rounded previous;
    Corner corner;
    for (u32 tile = tiling.first(); tile < tiling.count(); tile += tiling.stride()) {
        if (tile != tiling.first()) {
            UNROLL for (int step = 0; step < Pass::STEPS; ++step) {
                product.advance(step * tiling.slices / Pass::STEPS + 1, warp / 4);
                pass.finish(step, previous, corner, warp);
            }
        }
        product.advance(tiling.slices, warp / 4);
        product.take(pass, previous);
        corner = tiling.corner(tile, Pass::WIDTH);
        corner.row += warp * PATCH_ROWS;
    }
    UNROLL for (int step = 0; step < Pass::STEPS; ++step) pass.finish(step, previous, corner, warp);
    if constexpr (Pass::FP8) pass.maximum.publish_of_warp(pass.maximum_out);
    if (is_elected()) wait_for_stores<0>();
}

// Every cluster must have a tile, and every tile a slice.
template <class Pass>
DEVICE void run(Pass pass, const TensorMap& left, Tiling tiling) {
    if (threadIdx.x == 0) {
        for (u32 count = 0; count < STAGES; ++count) {
            Stage{count}.loaded().initialize(1);
            Stage{count}.freed().initialize(BLOCKS * MULTIPLYING_WARPS);
        }
        for (u32 warp = 0; warp < MULTIPLYING_WARPS; ++warp) patches_loaded(warp).initialize(1);
        publish_barriers();
    }
    sync_cluster();
    const u32 warp = warp_index();
    if (warp >= MULTIPLYING_WARPS) {
        shrink_registers<40>();
        if (warp == MULTIPLYING_WARPS && is_elected()) load_operands(pass, left, tiling);
    } else {
        grow_registers<232>();
        multiply_tiles(pass, tiling, warp);
    }
    // A block must outlive the other's arrivals at its barriers.
    sync_cluster();
}

#define MAP const __grid_constant__ TensorMap

// Each kernel takes seconds to compile, so each is compiled alone, beside the others.
#ifdef ONLY_GATED_MATMUL
KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
gated_matmul(MAP input, MAP gate_weights, MAP up_weights, MAP gates, MAP ups, MAP activations,
             Tiling tiling) {
    follow_previous_kernel();
    run(Forward<bf16>{gate_weights, up_weights, gates, ups, activations}, input, tiling);
}
#endif

#ifdef ONLY_GATED_MATMUL_E4M3
KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
gated_matmul_e4m3(MAP input, MAP gate_weights, MAP up_weights, MAP gates, MAP ups, MAP activations,
                  Tiling tiling, const float* input_scale, const float* weight_scale,
                  float* maximum) {
    follow_previous_kernel();
    const float scale = *input_scale * *weight_scale;
    run(Forward<e4m3>{gate_weights, up_weights, gates, ups, activations, scale, maximum}, input,
        tiling);
}
#endif

#ifdef ONLY_GATED_MATMUL_BACKWARD
KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
gated_matmul_backward(MAP gradient, MAP weights, MAP gates, MAP ups, MAP gate_gradients,
                      MAP up_gradients, Tiling tiling) {
    follow_previous_kernel();
    run(Backward{weights, gates, ups, gate_gradients, up_gradients}, gradient, tiling);
}
#endif
