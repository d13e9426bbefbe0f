// The main loop of the experts' products. Their operands are `OPERANDS`, and their results `bf16`.
//
// A block stays on its multiprocessor and takes tiles of sums as it becomes free, since skewed groups
// make them unequal. One warpgroup finds each from the groups' offsets, and loads the operands in
// slices of 128 bytes along the summed axis. The copy engine cannot gather rows, so for those each
// of its threads copies 16 bytes at a time. Two more warpgroups multiply 64 rows each. Blocks form
// no clusters, whose taller tiles would waste more at the end of each group.
//
// A finished tile is rounded into half as many registers, and the next one starts at once. Each warp
// then finishes its 16 rows in steps between that tile's slices, while the tensor cores run.
#pragma once
#include "groups.cuh"
#include "hopper.cuh"

constexpr bool FP8 = sizeof(OPERANDS) == 1;
constexpr int MULTIPLYING_WARPS = 8, BLOCK_THREADS = 3 * WARPGROUP, STAGES = 4;
constexpr u32 TILE_ROWS = 128, TILE_COLUMNS = 256, SLICE = ROW_BYTES / sizeof(OPERANDS);
// A warp passes a patch through shared memory, and finishes a strip of it in each step.
constexpr u32 PATCH_ROWS = 16, PATCH_COLUMNS = 64, STRIP_ROWS = 4, STRIPS = PATCH_ROWS / STRIP_ROWS;

constexpr u32 LEFT_BYTES = TILE_ROWS * ROW_BYTES, RIGHT_BYTES = TILE_COLUMNS * ROW_BYTES;
constexpr u32 STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES, PATCH_BYTES = PATCH_ROWS * ROW_BYTES;
// An operand whose rows count along the summed axis lies in panels of 64 columns.
constexpr u32 PANEL_BYTES = 64 * ROW_BYTES;

// Shared memory holds a ring of slices, two patches for each warp, the barriers, and the latest tiles.
constexpr u32 PATCHES = STAGES * STAGE_BYTES;
constexpr u32 BARRIERS = PATCHES + MULTIPLYING_WARPS * 2 * PATCH_BYTES;
constexpr u32 NOTICES = BARRIERS + 16 * STAGES, NOTICE_BYTES = 32;
static_assert(NOTICES + 2 * STAGES * NOTICE_BYTES <= SHARED_BYTES);

// The place in the ring of a block's slice number `count`, counted over all its tiles.
struct Stage {
    u32 count;

    DEVICE u32 round() const { return count / STAGES; }
    DEVICE u32 left() const { return tile_memory() + count % STAGES * STAGE_BYTES; }
    DEVICE u32 right() const { return left() + LEFT_BYTES; }
    DEVICE Barrier loaded() const { return {tile_memory() + BARRIERS + 16 * (count % STAGES)}; }
    DEVICE Barrier freed() const { return {loaded().address + 8}; }

    DEVICE void release() const {
        if (threadIdx.x % 32 == 0) freed().arrive();
    }
};

// Starts copying 16 aligned bytes, or zeros unless `present`. The next slice's come to the L2 cache.
DEVICE void copy_chunk(u32 shared, const void* global, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
                 :
                 : "r"(shared), "l"(global), "r"(present ? 16 : 0)
                 : "memory");
}

// The thread arrives once the copies that it has started are done.
DEVICE void arrive_after_copies(Barrier barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address)
                 : "memory");
}

// An operand whose rows are picked by `tokens`. Without those, the copy engine loads it.
struct Gathered {
    const u8* buffer;
    const int* tokens;
    // The stored rows, the bytes from one to the next, and those that count in each.
    u32 height, stride, width;

    // A loading thread takes the same chunk of every 16th row.
    DEVICE static u32 own_row() { return threadIdx.x % WARPGROUP / 8; }
    DEVICE static u32 own_chunk() { return threadIdx.x % 8; }

    // Copies the thread's chunk in each of `PANELS` times 128 bytes from `byte` on, to its row number
    // `turn` of as many panels. Of a chunk that is not there nothing is read, wherever it would be.
    template <u32 PANELS = 1>
    DEVICE void copy(u32 panels, int turn, u32 token, u32 byte) const {
        byte += 16 * own_chunk();
        const u8* first = buffer + (u64)min(token, height - 1) * stride + byte;
        const u32 target = panels + swizzled(own_row(), own_chunk()) + turn * 16 * ROW_BYTES;
        const int left = token < height ? width - byte : 0;
        UNROLL for (int panel = 0; panel < PANELS; ++panel) {
            copy_chunk(target + panel * PANEL_BYTES, first + panel * ROW_BYTES,
                       left > panel * (int)ROW_BYTES);
        }
    }
};

// A thread's share of 16 by 16 elements.
typedef u32 Fragment[4];
typedef Packed<bf16> Chunk;

// A warp's rows of the tile that it is finishing. In a step, a lane has a chunk of one row of a strip.
struct Finished {
    const u32 warp;
    Fragment sums[TILE_COLUMNS / 16];
    // Where they lie in the output, and how many of them exist.
    u32 row, column;
    int rows = 0;
    // The routing weight of the row that has the lane's number.
    float weight;
    // The lane's parts of the gradients of its four rows' weights, the next step's first.
    float shares[STRIPS];
    PairAmax amax;

    DEVICE u32 patch(int which) const {
        return tile_memory() + PATCHES + (2 * warp + which) * PATCH_BYTES;
    }
    DEVICE static int own_row(u32 step) { return step % STRIPS * STRIP_ROWS + threadIdx.x % 32 / 8; }
    DEVICE u32 own_column(u32 step) const {
        return column + step / STRIPS * PATCH_COLUMNS + threadIdx.x % 8 * 8;
    }

    // Puts patch number `first + step / STRIPS` of the sums into shared memory, if `step` is its first.
    template <u32 FIRST = 0, u32 COUNT = TILE_COLUMNS / PATCH_COLUMNS>
    DEVICE void lay_out(u32 step, int which = 0) const {
        if (step % STRIPS != 0) return;
        __syncwarp();
        // Registers cannot be indexed at run time, so the compiler must not see an index in this.
        UNROLL for (u32 across = 0; across < COUNT; ++across) {
            u32 wanted = step / STRIPS;
            forget_origin(wanted);
            if (wanted != across) continue;
            UNROLL for (int f = 0; f < 4; ++f) {
                store_matrices(patch(which) + swizzled(threadIdx.x % 16, 2 * f + threadIdx.x % 32 / 16),
                               sums[4 * (FIRST + across) + f]);
            }
        }
        __syncwarp();
    }

    DEVICE Chunk own_chunk(u32 step, int which = 0) const {
        return shared_at<Chunk>(patch(which) + swizzled(own_row(step), threadIdx.x % 8));
    }
};

// The sums of `count` rows of the output from `row` on, and of the columns from `column` on.
struct Tile { u32 expert, row, count, column, slices; };

// What the first loading thread tells the others of the block's tile number `turn`. The multiplying
// warps read it once its first slice is there. A tile without slices is the end.
struct Notice { Tile tile; u32 index; };

DEVICE Notice& notice(u32 turn) {
    return shared_at<Notice>(tile_memory() + NOTICES + turn % (2 * STAGES) * NOTICE_BYTES);
}

template <Major LEFT, Major RIGHT>
DEVICE void start_products(float (&sums)[TILE_COLUMNS / 2], Stage stage, u32 warpgroup, bool add) {
    const SharedOperand<LEFT> left(stage.left() + warpgroup * (LEFT_BYTES / 2));
    const SharedOperand<RIGHT> right(stage.right());
    begin_products();
    UNROLL for (int i = 0; i < ROW_BYTES / 32; ++i) {
        if constexpr (FP8) multiply_fp8(OPERANDS{}, sums, left.slice(i), right.slice(i), add || i > 0);
        else multiply(sums, left.slice(i), right.slice(i), add || i > 0);
    }
    commit_products();
}

// A `Pass` has the layouts `LEFT` and `RIGHT`, the `STEPS` that finish a tile, and these:
// - `gathers` says whether threads copy an operand, and `scale` what the sums are multiplied by.
// - `count` is the number of tiles, and `tile` finds one. Each has a slice. All lanes call both.
// - `load` takes the loading warpgroup through a tile's slices.
// - `weight` gives a row's routing weight, `begin` comes before the first step, and `end` after all.
template <class Pass>
DEVICE void multiply_tiles(const Pass& pass, u32 warp) {
    const u32 top = warp * PATCH_ROWS;
    const float scale = pass.scale();
    float sums[TILE_COLUMNS / 2];
    Finished finished = {warp};
    Stage stage = {0};
    for (u32 turn = 0;; ++turn) {
        stage.loaded().wait(stage.round());
        const Tile tile = notice(turn).tile;
        const u32 slices = __shfl_sync(ALL_LANES, tile.slices, 0), own = top + threadIdx.x % PATCH_ROWS;
        if (slices == 0) break;
        const float weight = own < tile.count ? pass.weight(tile.row + own) : 0.0f;
        u32 step = finished.rows > 0 ? 0 : Pass::STEPS;
        const auto meanwhile = [&](u32 slice) {
            DO_NOT_UNROLL for (; (step + 1) * slices <= (slice + 1) * Pass::STEPS; ++step) {
                pass.step(step, finished);
            }
        };
        // Shows the compiler that all lanes agree, so that it makes the descriptors once a warp.
        stage.count = __shfl_sync(ALL_LANES, stage.count, 0);
        // A warpgroup without rows leaves the tensor cores to the other.
        if (__shfl_sync(ALL_LANES, warp / 4 * 64 >= tile.count, 0)) {
            DO_NOT_UNROLL for (u32 slice = 0; slice < slices; ++slice, ++stage.count) {
                stage.loaded().wait(stage.round());
                __syncwarp();
                stage.release();
                meanwhile(slice);
            }
            finished.rows = 0;
            continue;
        }
        DO_NOT_UNROLL for (u32 slice = 0; slice < slices; ++slice, ++stage.count) {
            stage.loaded().wait(stage.round());
            if (pass.gathers()) publish_shared();
            start_products<Pass::LEFT, Pass::RIGHT>(sums, stage, warp / 4, slice > 0);
            wait_for_products<1>();
            if (slice > 0) Stage{stage.count - 1}.release();
            meanwhile(slice);
        }
        wait_for_products<0>();
        pin(sums);
        Stage{stage.count - 1}.release();
        if (FP8) UNROLL for (float& sum : sums) sum *= scale;
        UNROLL for (int i = 0; i < TILE_COLUMNS / 4; ++i) {
            finished.sums[i / 4][i % 4] = pack_pair(bf16{}, sums[2 * i], sums[2 * i + 1]);
        }
        finished.row = tile.row + top, finished.rows = tile.count - top;
        finished.column = tile.column, finished.weight = weight;
        if (finished.rows > 0) pass.begin(finished);
    }
    DO_NOT_UNROLL for (u32 step = 0; step < Pass::STEPS && finished.rows > 0; ++step) {
        pass.step(step, finished);
    }
    pass.end(finished);
}

template <class Pass>
DEVICE void load_tiles(const Pass& pass, bool leads) {
    const bool is_first = threadIdx.x % WARPGROUP == 0;
    const u32 count = pass.count(), loaders = pass.gathers() ? WARPGROUP : 32;
    Stage stage = {0};
    u32 turn = 0;
    if (is_first) notice(0).index = draw_ticket(count + gridDim.x);
    for (;; ++turn) {
        sync_threads(1, loaders);
        const u32 index = notice(turn).index;
        if (index >= count) break;
        const u32 next = is_first ? draw_ticket(count + gridDim.x) : 0;
        const Tile tile = pass.tile(index, count);
        if (is_first) notice(turn).tile = tile;
        pass.load(tile, stage, leads);
        if (is_first) notice(turn + 1).index = next;
    }
    stage.freed().wait(stage.round() - 1);
    if (is_first) notice(turn).tile.slices = 0, stage.loaded().arrive();
    if (pass.gathers()) stage.loaded().arrive();
    finish_copies();
}

template <class Pass>
DEVICE void run(const Pass& pass) {
    if (threadIdx.x == 0) {
        for (u32 count = 0; count < STAGES; ++count) {
            Stage{count}.loaded().initialize(1 + (pass.gathers() ? WARPGROUP : 0));
            Stage{count}.freed().initialize(MULTIPLYING_WARPS);
        }
        publish_barriers();
    }
    __syncthreads();
    const u32 warp = warp_index();
    if (warp < MULTIPLYING_WARPS) {
        grow_registers<232>();
        multiply_tiles(pass, warp);
        return;
    }
    shrink_registers<40>();
    if (warp == MULTIPLYING_WARPS || pass.gathers()) load_tiles(pass, warp == MULTIPLYING_WARPS);
}

#define CONSTANT const __grid_constant__
