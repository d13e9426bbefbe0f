// The queries' gradient in `attention_backward.cu`: a block's share of it, and how its sums are finished.
#pragma once
#include "attention_sums.cuh"

// What a lane names to move its warp's 16 columns of a panel's slice, transposed.
DEVICE u32 transposed_fragment_offset(u32 slice) {
    const u32 warp = threadIdx.x % WARPGROUP / 32, lane = threadIdx.x % 32;
    return swizzled(16 * slice + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
}

// The warpgroup that loads, and makes the block's share. That is transposed, so that the keys are the
// left operand.
struct QueryHolder {
    Loader loader;
    const Block block;
    const u32 warp;
    // The first half's, if `RESIDENT`. There are no registers for the second's.
    Fragments keys;

    DEVICE QueryHolder(Loader loader, u32 warp) : loader(loader), block(loader.block), warp(warp) {}

    DEVICE void run(const Problem& problem) {
        QuerySums team(problem, block, warp);
        DO_NOT_UNROLL for (int stage = 0; stage < STAGES; ++stage) loader.load_next(warp);
        block.keys_loaded().wait(0);
        UNROLL for (int slice = 0; slice < (RESIDENT ? 4 : 0); ++slice) {
            const u32 at = block.keys(0) + transposed_fragment_offset(slice);
            load_matrices_transposed(keys[slice], &shared_at<u8>(at));
        }

        // Later members take the first steps too, and only the first half takes the last.
        const u32 shared_steps = block.steps(problem, block.position(HALVES));
        const u32 joint_steps = block.steps(problem, block.position(1));
        const u32 steps = block.steps(problem, block.position(0));
        DO_NOT_UNROLL for (u32 step = 0; step < joint_steps; ++step) {
            const u32 first =
                step < shared_steps ? team.first_member(problem, step) : team.first_member_for(problem, 1);
            take<HALVES>(team, first, step, step % STEPS_UNANNOUNCED == 0 && step > 0);
        }
        DO_NOT_UNROLL for (u32 step = joint_steps; step < steps; ++step) {
            take<1>(team, team.first_member_for(problem, 0), step, step == joint_steps);
        }
        team.announce(steps);
    }

    // Delivers the share of the first `SEEN` halves in a step. If it `announces` the earlier steps,
    // that and all other waits pass while the first product runs.
    template <int SEEN>
    DEVICE void take(QuerySums& team, u32 first, u32 step, bool announces) {
        const u32 slot = step % SLOTS;
        const SharedOperand<OUTER> right(block.scores(slot, 0));
        block.scores_written(slot).wait(step / SLOTS);
        UNROLL for (int panel = 0; panel < PANELS; ++panel) {
            const SharedOperand<OUTER> left(block.keys(0) + panel * PANEL_BYTES);
            float sums[32];
            begin_products();
            UNROLL for (int i = 0; i < 4 * SEEN; ++i) {
                const auto stored = left.skip(i / 4 * TILE_BYTES).slice(i % 4);
                if (RESIDENT && i < 4) multiply(sums, keys[i % 4], right.slice(i), i > 0);
                else multiply(sums, stored, right.slice(i), i > 0);
            }
            commit_products();
            if (panel == 0) {
                loader.load_next(warp);
                if (announces) team.announce(step);
                team.wait_for_turn(first, step);
            }
            wait_for_products<0>();
            pin(sums);
            __syncwarp();
            if (panel == PANELS - 1 && is_elected()) block.scores_read(slot).arrive();
            team.deliver(first, step, panel, sums);
        }
    }
};

// Rounds a step's sums and turns them into a `half`'s tile. Each warp can then read its own rows.
DEVICE void store_transposed_sums(u32 tile, const float (&sums)[PANELS][32], u32 half) {
    sync_threads(1 + half, WARPGROUP);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        Fragments rounded;
        round_fragments(rounded, sums[panel], SCALE);
        UNROLL for (int slice = 0; slice < 4; ++slice) {
            const u32 at = tile + panel * PANEL_BYTES + transposed_fragment_offset(slice);
            store_matrices_transposed(at, rounded[slice]);
        }
    }
    sync_threads(1 + half, WARPGROUP);
}

// Writes the gradient of the queries at the block's own positions. Both halves call it once they are
// done with their keys, since they then have the registers to load a whole step at once. The second
// is done sooner, and so takes more of the steps.
DEVICE void finish_queries(const Problem& problem, Block block, u32 half, PairAmax& amax) {
    const u32 warp = warp_index() % WARPS, tile = block.values(half);
    const u32 joint_steps = block.steps(problem, block.position(1));
    const u32 middle = joint_steps + (problem.group + 1) / 3;
    const u32 begin = half ? block.steps(problem, block.position(HALVES)) : middle;
    const u32 end = half ? middle : block.steps(problem, block.position(0));
    const auto half_of = [&](u32 step) { return u32(step < joint_steps); };

    QuerySums team(problem, block, warp);
    Queries queries(problem, block.team, block.skipped + begin);
    NormGradient<QUERY> norm;
    float sums[PANELS][32];
    const auto collect = [&](u32 step) {
        if (step < end) team.collect(team.first_member_for(problem, half_of(step)), step, sums);
    };
    collect(begin);
    DO_NOT_UNROLL for (u32 step = begin; step < end; ++step, queries.advance(problem)) {
        const Rows rows =
            problem.rows(tile, queries.token, block.position(half_of(step)), queries.head * HEAD_DIM);
        if (NORMED) norm.prefetch(problem.norms, rows, problem.qkv_gradient);
        store_transposed_sums(tile, sums, half);
        collect(step + 1);
        const Angles angles = block.angles(problem, half_of(step));
        if (NORMED) norm.write<2>(problem.norms, rows, problem.qkv_gradient, angles, amax);
        else rows.write_unrotated<2 * PANELS>(angles, amax);
    }
    const u32 own = (block.team * problem.members() + block.member) * HALVES + half;
    if (NORMED) norm.publish(problem.norm_sums[QUERY] + ((u64)own * WARPS + warp) * HEAD_DIM);
}
