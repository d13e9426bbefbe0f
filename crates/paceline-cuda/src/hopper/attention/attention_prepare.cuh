// The launch before `attention_backward.cu`'s own. It finds each step's `Statistics`, and clears the
// counters by which the blocks wait for each other.
#pragma once
#include "attention_block.cuh"

// One block for each step of each team. It goes backwards, so that the first teams stay cached.
KERNEL(THREADS) prepare(const Problem problem) {
    follow_previous_kernel();
    constexpr int LANES = HEAD_DIM / VECTOR<bf16>, ROWS = THREADS / LANES;
    const u32 index = gridDim.x - 1 - blockIdx.x;
    const u32 team = index / problem.steps(), step = index % problem.steps();
    const Queries queries(problem, team, step);
    Statistics& statistics = problem.statistics[index];

    const u32 position = queries.token - problem.first_token(team);
    const auto has = [&](u32 row) { return !RAGGED || position + row < problem.sequence; };
    Packed<bf16> outs[TILE / ROWS] = {}, gradients[TILE / ROWS] = {};
    UNROLL for (int pass = 0; pass < TILE / ROWS; ++pass) {
        if (!has(pass * ROWS + threadIdx.x / LANES)) continue;
        const u64 token = queries.token + pass * ROWS + threadIdx.x / LANES;
        const u64 run = (token * problem.heads + queries.head) * LANES + threadIdx.x % LANES;
        outs[pass] = ((const Packed<bf16>*)problem.out)[run];
        gradients[pass] = ((const Packed<bf16>*)problem.gradient)[run];
    }
    if (threadIdx.x < TILE) {
        const u64 row = (u64)(team / problem.teams_per_sample()) * problem.heads + queries.head;
        const u64 own = row * problem.sequence + position + threadIdx.x;
        // A row past the sequence's end gives every key the weight zero.
        statistics.set_log_sum(threadIdx.x, has(threadIdx.x) ? problem.log_sum_exp[own] : 1e30f * SCALE);
#if MASKED
        statistics.first_keys[threadIdx.x] =
            problem.mask.first_key_in(problem.first_token(team), position + threadIdx.x);
#endif
    }
    if (index == 0 && threadIdx.x == 0 && problem.amax) *problem.amax = 0.0f;
    if (threadIdx.x < WARPS && step < problem.members()) {
        problem.progress[(team * WARPS + threadIdx.x) * problem.members() + step] = 0;
    }
    const u32 handing_teams = problem.teams - problem.teams / problem.sharers();
    if (threadIdx.x < HALVES * WARPS && index < handing_teams * problem.members()) {
        problem.key_sums_ready[index * HALVES * WARPS + threadIdx.x] = 0;
    }
    UNROLL for (int pass = 0; pass < TILE / ROWS; ++pass) {
        float sum = 0.0f;
        UNROLL for (int i = 0; i < VECTOR<bf16>; ++i) {
            sum = fmaf(outs[pass][i], gradients[pass][i], sum);
        }
        UNROLL for (int lanes = 1; lanes < LANES; lanes *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
        }
        if (threadIdx.x % LANES == 0) statistics.set_row_sum(pass * ROWS + threadIdx.x / LANES, sum);
    }
}
