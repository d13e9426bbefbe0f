// How the blocks of `attention_backward.cu` add up the gradients that several of them have a share in.
#pragma once
#include "attention_block.cuh"

// A warp's part in its team's sums of the queries' gradient. Its arguments count the block's steps,
// and `progress` the team's.
struct QuerySums {
    const Block block;
    const u32 warp;
    float* const first_piece;
    u32* const progress;
    // The first key that the block's last token sees.
    const u32 earliest_key;
    // The steps that the members waited for are known to have delivered.
    u32 known = 0;
    // The first of those members.
    u32 awaited = 0;

    DEVICE QuerySums(const Problem& problem, Block block, u32 warp)
        : block(block),
          warp(warp),
          first_piece(problem.query_sums +
                      (((u64)block.team * problem.steps() + block.skipped) * PANELS * WARPS + warp) *
                          PIECE),
          progress(problem.progress + (block.team * WARPS + warp) * problem.members()),
          earliest_key(block.first_key(problem, KEYS - 1)) {}

    DEVICE float* piece(u32 step, u32 panel) const {
        return first_piece + (u64)(step * PANELS + panel) * WARPS * PIECE;
    }

    // The first member with a share in a step that later members take too. Those queries see our
    // last key, so they lie in its document.
    DEVICE u32 first_member(const Problem& problem, u32 step) const {
        if (!MASKED) return 0;
        if (problem.mask.reach >= problem.mask.last_offset) return earliest_key / KEYS;
        const u32 tiles = (block.skipped + step) / problem.group + 1;
        const u32 position = whole_tiles(problem.sequence) - tiles * TILE;
        return max(earliest_key, problem.mask.first_key(position, ~0u)) / KEYS;
    }

    // The same for the queries at the positions of one of the block's halves.
    DEVICE u32 first_member_for(const Problem& problem, u32 half) const {
        return block.first_key(problem, half * TILE) / KEYS;
    }

    // Waits until the members from `first` to before `end` have delivered a step.
    DEVICE void wait_for(u32 first, u32 end, u32 step) {
        if (first != awaited) awaited = first, known = 0;
        while (known <= block.skipped + step) {
            u32 least = ~0u;
            DO_NOT_UNROLL for (u32 member = first + threadIdx.x % 32; member < end; member += 32) {
                least = min(least, load_acquiring(progress + member));
            }
            known = __reduce_min_sync(ALL_LANES, least);
            __syncwarp();
        }
    }

    // Waits until this block may deliver a step, in which the `first` member has a share.
    DEVICE void wait_for_turn(u32 first, u32 step) {
        const u32 before = IN_TURN && block.member > first ? block.member - 1 : first;
        wait_for(before, min(block.member, before + 1), step);
    }

    // The `first` member stores its share, and the others add theirs.
    DEVICE void deliver(u32 first, u32 step, u32 panel, const float (&sums)[32]) const {
        float* const runs = piece(step, panel) + threadIdx.x % 32 * 4;
        if (block.member == first) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const auto run = generate<f32>([&](int j) { return sums[4 * i + j]; });
                store_vector(runs + 128 * i, run.words);
            }
        } else {
            UNROLL for (int i = 0; i < 8; ++i) add_vector(runs + 128 * i, sums + 4 * i);
        }
    }

    // Says that so many steps are delivered.
    DEVICE void announce(u32 steps) const {
        __syncwarp();
        if (is_elected()) store_releasing(progress + block.member, block.skipped + steps);
    }

    // The whole sums of a step that no later member takes.
    DEVICE void collect(u32 first, u32 step, float (&sums)[PANELS][32]) {
        wait_for(first, block.member + 1, step);
        UNROLL for (int panel = 0; panel < PANELS; ++panel) {
            const auto* runs = (const Floats<4>*)piece(step, panel) + threadIdx.x % 32;
            UNROLL for (int i = 0; i < 8; ++i) {
                const Floats<4> run = runs[32 * i];
                UNROLL for (int j = 0; j < 4; ++j) sums[panel][4 * i + j] = run[j];
            }
        }
    }
};

// A warp's part in the sums of the teams that share a key head. The last adds the others' to its own.
struct KeySums {
    const Problem& problem;
    const Block block;
    const u32 half;

    typedef float Sums[HEAD_DIM / 2];

    // Whether the warp holds the whole gradient afterwards.
    DEVICE bool combine(Sums& keys, Sums& values) const {
        const u32 others = problem.sharers() - 1, own = block.team % problem.sharers();
        if (own < others) {
            store(keys, runs(own));
            store(values, runs(own) + RUNS);
            __syncwarp();
            if (is_elected()) store_releasing(problem.key_sums_ready + place(own), 1);
            return false;
        }
        DO_NOT_UNROLL for (u32 other = 0; other < others; ++other) {
            while (!load_acquiring(problem.key_sums_ready + place(other))) {}
            __syncwarp();
            add(keys, runs(other));
            add(values, runs(other) + RUNS);
        }
        return true;
    }

    // The runs of four numbers in a warp's `Sums`.
    static constexpr u32 RUNS = 32 * HEAD_DIM / 8;

    DEVICE u32 place(u32 sharer) const {
        const u32 team = block.team / problem.sharers() * (problem.sharers() - 1) + sharer;
        const u32 warp = threadIdx.x % WARPGROUP / 32;
        return ((team * problem.members() + block.member) * HALVES + half) * WARPS + warp;
    }

    DEVICE Floats<4>* runs(u32 sharer) const {
        return (Floats<4>*)problem.key_sums + (u64)place(sharer) * 2 * RUNS + threadIdx.x % 32;
    }

    DEVICE static void store(const Sums& sums, Floats<4>* runs) {
        UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i) {
            store_vector(runs + 32 * i, generate<f32>([&](int j) { return sums[4 * i + j]; }).words);
        }
    }

    DEVICE static void add(Sums& sums, const Floats<4>* runs) {
        UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i) {
            const Floats<4> run = runs[32 * i];
            UNROLL for (int j = 0; j < 4; ++j) sums[4 * i + j] += run[j];
        }
    }
};
