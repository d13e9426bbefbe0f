// The FP8 product of `gated_backward.cu`, with its output in E5M2, as it stands and transposed. It
// also makes the activation again, transposed and in E4M3, for the gradient of the weights.
//
// That is too much to do between a tile's slices. So each multiplying warpgroup hands its half of the
// rounded tile through shared memory to a further warpgroup, which finishes it while they sum the
// next. One more warp brings that half's gates and ups, and stores the results.
constexpr bool PROMOTES = true;
constexpr int STAGES = 4;
#include "gated_bound.cuh"
#include "gated_tiles.cuh"
#include "patches.cuh"

constexpr u32 HALVES = 2, HALF_ROWS = TILE_ROWS / HALVES;
// A half of the tile in FP8, and likewise 64 of its columns in `bf16`.
constexpr u32 PART_BYTES = HALF_ROWS * TILE_COLUMNS;
constexpr u32 PARTS = (NOTICES + 16 * KEPT_NOTICES + 1023) / 1024 * 1024;
static_assert(PARTS + HALVES * 4 * PART_BYTES <= SHARED_BYTES);

// They follow the multiplying and the finishing warps.
constexpr u32 LOADING_WARP = MULTIPLYING_WARPS + 4, MOVING_WARP = LOADING_WARP + 1;

// A pair has one for the gates and one for the ups.
struct Maps {
    const TensorMap *gate_up[2], *out[2], *transposed[2], *activation;
};

struct Outputs {
    // The bound with which forward quantized the activation, if that is wanted.
    const float* activation_bound;
    bool has_out, has_transposed;
};

struct Operands {
    static constexpr int WIDTH = TILE_COLUMNS;
    const TensorMap& weights;

    DEVICE void load_weights(Stage stage, u32 half, int column, int depth) const {
        load_panels<INNER>(weights, stage, half, column, depth);
    }
};

// Where a half of a tile is finished. The results overwrite what they are made from.
struct Half {
    u32 index;

    // The product lies in the patches of the warps that summed it.
    DEVICE Patch product(u32 warp, u32 panel) const { return Patch(4 * index + warp, panel); }
    DEVICE u32 part(u32 which) const {
        return tile_memory() + PARTS + (4 * index + which) * PART_BYTES;
    }
    DEVICE u32 gate_up(u32 side, u32 panel) const { return part(2 * side + panel); }
    DEVICE u32 out(u32 side) const { return part(side); }
    DEVICE u32 transposed(u32 side) const { return part(2 + side); }
    DEVICE u32 activation() const { return product(0, 0).address; }

    // A named barrier, at which some of its threads wait for the others.
    struct Meeting {
        u32 name, threads;

        DEVICE void arrive() const { arrive_among_threads(name, threads); }
        DEVICE void wait() const { sync_threads(name, threads); }
    };

    // These follow each other in every turn.
    DEVICE Meeting emptied() const { return {1 + index, WARPGROUP + 32}; }
    DEVICE Barrier fetched() const { return patches_loaded(index); }
    DEVICE Meeting summed() const { return {3 + index, 2 * WARPGROUP}; }
    DEVICE Meeting read() const { return {5, WARPGROUP}; }
    DEVICE Meeting finished() const { return {6 + index, WARPGROUP + 32}; }
};

DEVICE void sum_tiles(Tiling tiling, float scale, u32 warp) {
    const Half half = {warp / 4};
    Product<INNER> product(half.index, tiling.slices);
    for (u32 turn = 0; receive_tile(turn) < tiling.count(); ++turn) {
        Rounded tile;
        product.begin();
        product.advance(product.slices, [] {});
        product.take<INNER>(scale, 0, tile);
        half.emptied().wait();
        UNROLL for (int f = 0; f < TILE_COLUMNS / 16; ++f) {
            const Patch patch = half.product(warp % 4, f / PATCH_FRAGMENTS);
            store_matrices(patch.fragment(f % PATCH_FRAGMENTS), tile[f]);
        }
        half.summed().arrive();
    }
}

// A thread finishes a square of 8 by 8 elements of each half. Neighbouring lanes' squares lie on a
// diagonal, so that they meet different banks along both axes.
struct Finisher {
    const u32 down, across;
    const float multiplier, activation_multiplier;
    PairAmax amax;

    // The gradients of the gates and of the ups, and the activations.
    typedef Bytes Squares[3][PATCH];

    template <class Format>
    DEVICE static Bytes quantize(const Fragment& pairs, float multiplier) {
        return generate_bytes<Format>([&](int i) {
            return element(pairs[i / 2], i % 2) * multiplier;
        });
    }

    DEVICE void differentiate(Half half, Squares& squares) {
        const u32 panel = across / 8, eight_rows = PATCH * ROW_BYTES;
        UNROLL for (int r = 0; r < PATCH; ++r) {
            const auto row = [&](u32 first) {
                return shared_at<Packed<bf16>>(first + swizzled(r, across % 8));
            };
            const auto gradient = row(half.product(down / 2, panel).address + down % 2 * eight_rows);
            const auto gates = row(half.gate_up(0, panel) + down * eight_rows);
            const auto ups = row(half.gate_up(1, panel) + down * eight_rows);
            Fragment of_gates, of_ups, activations;
            UNROLL for (int i = 0; i < 4; ++i) {
                GatedGradients of[2];
                float activation[2];
                UNROLL for (int h = 0; h < 2; ++h) {
                    const float gate = element(gates.words[i], h), up = element(ups.words[i], h);
                    of[h] = gated_gradients<bf16, GEGLU>(gate, up, element(gradient.words[i], h));
                    activation[h] = gated<bf16, GEGLU>(gate, up);
                }
                of_gates[i] = pack_pair(bf16{}, of[0].of_gate, of[1].of_gate);
                of_ups[i] = pack_pair(bf16{}, of[0].of_up, of[1].of_up);
                activations[i] = pack_pair(bf16{}, activation[0], activation[1]);
            }
            amax.note(of_gates), amax.note(of_ups);
            squares[0][r] = quantize<e5m2>(of_gates, multiplier);
            squares[1][r] = quantize<e5m2>(of_ups, multiplier);
            squares[2][r] = quantize<e4m3>(activations, activation_multiplier);
        }
    }

    DEVICE void store(u32 part, const Bytes (&rows)[PATCH]) const {
        const u32 first = part + down * PATCH * ROW_BYTES + across % 2 * PATCH;
        UNROLL for (int r = 0; r < PATCH; ++r) {
            shared_at<Bytes>(first + swizzled(r, across / 2)) = rows[r];
        }
    }

    // Its rows have only 64 bytes, and are not swizzled.
    DEVICE void store_transposed(u32 part, const Bytes (&rows)[PATCH]) const {
        Bytes turned[PATCH];
        transpose(rows, turned);
        UNROLL for (int i = 0; i < PATCH; ++i) {
            shared_at<Bytes>(part + (across * PATCH + i) * HALF_ROWS + down * PATCH) = turned[i];
        }
    }

    DEVICE void finish_tiles(Tiling tiling) {
        for (u32 turn = 0; receive_tile(turn) < tiling.count(); ++turn) {
            DO_NOT_UNROLL for (Half half = {0}; half.index < HALVES; ++half.index) {
                Squares squares;
                half.fetched().wait(turn);
                half.summed().wait();
                differentiate(half, squares);
                half.read().wait();
                UNROLL for (int side = 0; side < 2; ++side) {
                    store(half.out(side), squares[side]);
                    store_transposed(half.transposed(side), squares[side]);
                }
                store_transposed(half.activation(), squares[2]);
                publish_shared();
                half.finished().arrive();
            }
        }
    }
};

// The warp that moves the halves from and to global memory.
struct Mover {
    const Maps maps;
    const Outputs outputs;
    const Tiling tiling;

    DEVICE Corner corner(u32 tile, Half half) const {
        const Corner first = tiling.corner(tile, TILE_COLUMNS);
        return {int(first.row + half.index * HALF_ROWS), first.column};
    }

    // Gives the half's memory to a tile, unless that is past the last.
    DEVICE void open(u32 tile, Half half) const {
        if (tile >= tiling.count()) return;
        half.emptied().arrive();
        const Corner at = corner(tile, half);
        if (!is_elected()) return;
        half.fetched().arrive_expecting(4 * PART_BYTES);
        UNROLL for (int i = 0; i < 4; ++i) {
            load_tile(half.gate_up(i / 2, i % 2), *maps.gate_up[i / 2], at.row,
                      at.column + i % 2 * PATCH_COLUMNS, half.fetched());
        }
    }

    // Stores its results, and waits until they have left.
    DEVICE void close(u32 tile, Half half) const {
        const Corner at = corner(tile, half);
        half.finished().wait();
        if (!is_elected()) return;
        UNROLL for (int side = 0; side < 2; ++side) {
            if (outputs.has_out) store_tile(*maps.out[side], at.row, at.column, half.out(side));
            if (!outputs.has_transposed) continue;
            store_tile(*maps.transposed[side], at.column, at.row, half.transposed(side));
        }
        if (outputs.activation_bound) {
            store_tile(*maps.activation, at.column, at.row, half.activation());
        }
        commit_stores();
        wait_for_store_sources<0>();
    }

    DEVICE void move_tiles() const {
        u32 tile = receive_tile(0);
        DO_NOT_UNROLL for (u32 half = 0; half < HALVES; ++half) open(tile, {half}), __syncwarp();
        for (u32 turn = 1; tile < tiling.count(); ++turn) {
            const u32 next = receive_tile(turn);
            DO_NOT_UNROLL for (u32 half = 0; half < HALVES; ++half) {
                close(tile, {half}), __syncwarp();
                open(next, {half}), __syncwarp();
            }
            tile = next;
        }
        if (is_elected()) wait_for_stores<0>();
    }
};

KERNEL(4 * WARPGROUP, 1) __cluster_dims__(BLOCKS)
product(MAP gradient, MAP weights, MAP gates, MAP ups, MAP of_gates, MAP of_ups,
        MAP of_gates_transposed, MAP of_ups_transposed, MAP activation, Outputs outputs,
        Tiling tiling, Scaling scaling, Bounding bounding) {
    follow_previous_kernel();
    if (bounding.settle(e5m2{})) return;
    initialize_barriers();
    const u32 warp = warp_index(), thread = threadIdx.x % WARPGROUP;
    if (warp >= LOADING_WARP) {
        shrink_registers<40>();
        if (warp == MOVING_WARP) {
            const Maps maps = {{&gates, &ups}, {&of_gates, &of_ups},
                               {&of_gates_transposed, &of_ups_transposed}, &activation};
            Mover{maps, outputs, tiling}.move_tiles();
        }
        if (warp == LOADING_WARP && is_elected()) load_operands(Operands{weights}, gradient, tiling);
    } else if (warp >= MULTIPLYING_WARPS) {
        grow_registers<152>();
        const float bound = outputs.activation_bound ? *outputs.activation_bound : 1.0f;
        Finisher finisher = {(thread / 16 + thread) % 8, thread % 16, bounding.multiplier(e5m2{}),
                             largest(e4m3{}) / quantizing_bound(bound, bounding.floor)};
        finisher.finish_tiles(tiling);
        finisher.amax.publish_of_warp(bounding.amax());
    } else {
        grow_registers<160>();
        sum_tiles(tiling, *scaling.left * *scaling.weight, warp);
    }
    // A block must outlive the other's arrivals at its barriers.
    sync_cluster();
}
