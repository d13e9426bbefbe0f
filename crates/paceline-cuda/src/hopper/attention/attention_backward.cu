// The backward of causal attention in `bf16`, for heads of `HEAD_DIM` elements. It can take the
// gradient back through a rotation and a norm on its way out.
//
// A block owns 128 keys of one key head. In each step it takes 64 queries of one of the query heads
// that share them, from the last that see its keys back to their own. Two warpgroups hold 64 keys
// each. They make the transposed scores and their gradient, and sum the keys' and the values'
// gradient in registers. The third loads the queries, and turns the scores' gradient into the queries'.
//
// The blocks of one key head of one sequence form a team. Its members take the same steps in the
// same order, each stopping earlier than the one before, and leaving out the first steps if a mask
// hides its keys from them. They sum the queries' gradient in `f32`: the first member that a tile
// sees stores its share, the others add theirs, and the last rounds the sum. So nothing needs clearing
// or converting. They add in any order, or with `IN_TURN` in one that gives the same bits every time.
// Where there would be too few blocks, `SHARING` divides the query heads of a key head among teams.
//
// A block waits only for blocks with lower numbers, which they drew as they started before it.
#include "attention_sums.cuh"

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
        statistics.log_sum_exp[threadIdx.x] =
            has(threadIdx.x) ? problem.log_sum_exp[own] * LOG2_E : INFINITE;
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
        if (threadIdx.x % LANES == 0) statistics.row_sums[pass * ROWS + threadIdx.x / LANES] = sum;
    }
}

DEVICE void load_fragments_transposed(Fragments& fragments, u32 panel) {
    const u32 warp = threadIdx.x % WARPGROUP / 32, lane = threadIdx.x % 32;
    UNROLL for (int slice = 0; slice < 4; ++slice) {
        const u32 at = swizzled(16 * slice + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
        load_matrices_transposed(fragments[slice], &shared_at<u8>(panel + at));
    }
}

DEVICE float element(const Fragments& fragments, int i) {
    return element(fragments[i / 8][i / 2 % 4], i % 2);
}

// A warpgroup that holds 64 keys.
struct KeyHolder {
    const Block block;
    const u32 half;
    // The steps that both halves take.
    const u32 joint_steps;
    Fragments keys, values;
    float key_sums[HEAD_DIM / 2] = {}, value_sums[HEAD_DIM / 2] = {};

    DEVICE KeyHolder(const Problem& problem, Block block, u32 half)
        : block(block), half(half), joint_steps(block.steps(problem, block.position(1))) {}

    DEVICE void run(const Problem& problem) {
        const u32 steps = block.steps(problem, block.position(half));
        // A half past the sequence's end has no steps.
        const u32 whole = RAGGED && steps == 0 ? 0 : steps - problem.group;
        const u32 hidden = MASKED ? hidden_steps(problem) : 0;
        const u32 cut = MASKED ? max(cut_steps(problem), hidden) : 0;
        block.keys_loaded().wait(0);
        if (RESIDENT) {
            load_fragments(keys, block.keys(half));
            load_fragments(values, block.values(half));
        }
#if MASKED
        DO_NOT_UNROLL for (u32 step = 0; step < hidden; ++step) pass(step);
        DO_NOT_UNROLL for (u32 step = hidden; step < cut; ++step) take<true, false>(step);
#endif
        DO_NOT_UNROLL for (u32 step = cut; step < whole; ++step) take<false, false>(step);
        if (NORMED) NormGradient<KEY>::prefetch(problem.norms, key_rows(problem), problem.qkv_gradient);
        DO_NOT_UNROLL for (u32 step = whole; step < steps; ++step) take<MASKED, true>(step);

        if (SHARING && !KeySums{problem, block, half}.combine(key_sums, value_sums)) return;

        // Each warp passes its rows through where its values were, to store them whole.
        sync_threads(1 + half, WARPGROUP);
        const u32 tile = block.values(half), token = block.token(problem, half);
        PairAmax amax;
        store_sums(tile, value_sums);
        problem.rows(tile, token, block.position(half), block.value_column(problem)).write(amax);
        __syncwarp();
        store_sums(tile, key_sums, SCALE);
        const Angles angles = block.angles(problem, half);
        if (NORMED) {
            NormGradient<KEY> norm;
            norm.write<2 * PANELS>(problem.norms, key_rows(problem), problem.qkv_gradient, angles, amax);
            const u32 own = (block.team / problem.sharers() * problem.members() + block.member) * HALVES + half;
            norm.publish(problem.norm_sums[KEY] + ((u64)own * WARPS + warp_index() % WARPS) * HEAD_DIM);
        } else {
            key_rows(problem).write_unrotated<2 * PANELS>(angles, amax);
        }
        amax.publish_of_warp(problem.amax);
    }

    DEVICE Rows key_rows(const Problem& problem) const {
        return problem.rows(block.values(half), block.token(problem, half), block.position(half),
                            block.key_column(problem));
    }

    // The first steps, which see none of our keys since a document starts among the other half's.
    DEVICE u32 hidden_steps(const Problem& problem) const {
        const bool is_behind = block.first_key(problem, KEYS - 1) >= block.position(half) + TILE;
        return is_behind ? block.steps(problem, block.position(HALVES)) : 0;
    }

    // A step that sees none of our keys, so that their scores have no gradient.
    DEVICE void pass(u32 step) const {
        block.queries_loaded(step % STAGES).wait(step / STAGES);
        block.scores_read(step % SLOTS).wait(step / SLOTS - 1);
        store_fragments(block.scores(step % SLOTS, half), Fragments{});
        publish_shared();
        announce(step);
    }

    // The first steps, in which the mask hides some of our keys from some of the queries.
    DEVICE u32 cut_steps(const Problem& problem) const {
        const u32 end = block.end_of_sight(problem, block.position(half), TILE - 1);
        return max(problem.steps(end), block.skipped) - block.skipped;
    }

    // The slopes are the gradient of the weights, and then that of the scaled scores. On the
    // `DIAGONAL`, the queries have the keys' positions. If `CUT`, some may not see back to the keys.
    template <bool CUT, bool DIAGONAL>
    DEVICE void take(u32 step) {
        const u32 stage = step % STAGES, slot = step % SLOTS;
        const u32 queries = block.queries(stage), gradients = block.gradients(stage);
        const Statistics& statistics = shared_at<Statistics>(block.statistics(stage));
        float weights[32], slopes[32];
        Fragments rounded_weights, rounded_slopes;
        // Large heads have no registers for both, so their weights are rounded first.
        constexpr int AHEAD = RESIDENT ? 1 : 0;

        block.queries_loaded(stage).wait(step / STAGES);
        start_scores(weights, keys, block.keys(half), queries);
        if (AHEAD) start_scores(slopes, values, block.values(half), gradients);
        wait_for_products<AHEAD>();
        pin(weights);
        for_each_score(statistics.log_sum_exp, [&](int i, bool visible, float log_sum) {
            const float weight = fast_exp2(fmaf(weights[i], SCALE * LOG2_E, -log_sum));
            weights[i] = !DIAGONAL || visible ? weight : 0.0f;
        });
        if constexpr (CUT) hide_early_keys(weights, statistics);
        round_fragments(rounded_weights, weights);

        start_sums(value_sums, rounded_weights, gradients);
        if (!AHEAD) start_scores(slopes, values, block.values(half), gradients);
        wait_for_products<AHEAD>();
        pin(slopes);
        for_each_score(statistics.row_sums, [&](int i, bool, float row_sum) {
            slopes[i] = (AHEAD ? weights[i] : element(rounded_weights, i)) * (slopes[i] - row_sum);
        });
        round_fragments(rounded_slopes, slopes);

        block.scores_read(slot).wait(step / SLOTS - 1);
        store_fragments(block.scores(slot, half), rounded_slopes);
        start_sums(key_sums, rounded_slopes, queries);
        publish_shared();
        wait_for_products<0>();
        pin(key_sums);
        pin(value_sums);
        announce(step);
    }

    DEVICE void hide_early_keys(float (&weights)[32], const Statistics& statistics) const {
#if MASKED
        const u32 lane = threadIdx.x % 32, key = block.position(half) + first_row() + lane / 4;
        UNROLL for (int j = 0; j < 8; ++j) {
            const uint2 firsts = ((const uint2*)statistics.first_keys)[4 * j + lane % 4];
            UNROLL for (int i = 0; i < 4; ++i) {
                if (key + i / 2 * 8 < (i % 2 ? firsts.y : firsts.x)) weights[4 * j + i] = 0.0f;
            }
        }
#endif
    }

    // Says that a step's scores are written, and its inputs no longer needed. Once the second half
    // has ended, the first also arrives at the barrier on its behalf.
    DEVICE void announce(u32 step) const {
        __syncwarp();
        if (is_elected()) block.scores_written(step % SLOTS).arrive(step < joint_steps ? 1 : 2);
    }

    // Starts the products of each of our rows with each row of the tile at `theirs`.
    DEVICE static void start_scores(float (&scores)[32], const Fragments& resident, u32 ours,
                                    u32 theirs) {
        const SharedOperand<INNER> left(ours), right(theirs);
        begin_products();
        UNROLL for (int i = 0; i < 4 * PANELS; ++i) {
            const auto slice = [&](auto of) { return of.skip(i / 4 * PANEL_BYTES).slice(i % 4); };
            if constexpr (RESIDENT) multiply(scores, resident[i], slice(right), i > 0);
            else multiply(scores, slice(left), slice(right), i > 0);
        }
        commit_products();
    }

    // Starts adding the rows of the tile at `rows`, weighted by `factors`.
    DEVICE static void start_sums(float (&sums)[HEAD_DIM / 2], const Fragments& factors, u32 rows) {
        const SharedOperand<OUTER> right(rows);
        begin_products();
        UNROLL for (int i = 0; i < 4; ++i) multiply(sums, factors[i], right.slice(i), true);
        commit_products();
    }

    // Calls `visit` with each of a thread's scores' index, whether its key's row is at most its
    // query's, and its query's number in `by_query`.
    template <class Visit>
    DEVICE static void for_each_score(const float (&by_query)[TILE], Visit visit) {
        const int lane = threadIdx.x % 32, key = threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
        UNROLL for (int j = 0; j < 8; ++j) {
            const int query = 8 * j + lane % 4 * 2;
            const float2 pair = ((const float2*)by_query)[4 * j + lane % 4];
            UNROLL for (int i = 0; i < 4; ++i) {
                visit(4 * j + i, key + i / 2 * 8 <= query + i % 2, i % 2 ? pair.y : pair.x);
            }
        }
    }
};

// The warpgroup that makes the queries' gradient, transposed so that the keys are the left operand.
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
        if (RESIDENT) load_fragments_transposed(keys, block.keys(0));

        // Later members see these queries too.
        const u32 shared_steps = block.steps(problem, block.position(HALVES));
        DO_NOT_UNROLL for (u32 index = 0; index < shared_steps * PANELS; ++index) {
            float sums[32];
            make_piece<HALVES>(sums, index, false);
            team.deliver(team.first_member(problem, index), index, sums);
        }
        team.end_deliveries(shared_steps * PANELS);

        Queries queries(problem, block.team, block.skipped + shared_steps);
        PairAmax amax;
        NormGradient<QUERY> norm;
        const u32 pieces = block.steps(problem, block.position(0)) * PANELS;
        const u32 joint_pieces = block.steps(problem, block.position(1)) * PANELS;
        DO_NOT_UNROLL for (u32 index = shared_steps * PANELS; index < pieces; ++index) {
            float sums[32];
            const u32 half = index < joint_pieces ? 1 : 0;
            const auto rows = [&] {
                return problem.rows(block.finished(), queries.token, block.position(half),
                                    queries.head * HEAD_DIM);
            };
            if (NORMED && index % PANELS == 0) norm.prefetch(problem.norms, rows(), problem.qkv_gradient);
            team.collect(block.first_key(problem, half * TILE) / KEYS, index, sums);
            if (index < joint_pieces) make_piece<HALVES>(sums, index, true);
            else make_piece<1>(sums, index, true);
            transpose(sums, index % PANELS);
            if (index % PANELS != PANELS - 1) continue;
            const Angles angles = block.angles(problem, half);
            if (NORMED) norm.write<1>(problem.norms, rows(), problem.qkv_gradient, angles, amax);
            else rows().write_unrotated<1>(angles, amax);
            queries.advance(problem);
        }
        const u32 own = block.team * problem.members() + block.member;
        if (NORMED) norm.publish(problem.norm_sums[QUERY] + ((u64)own * WARPS + warp) * HEAD_DIM);
        amax.publish_of_warp(problem.amax);
    }

    // Rounds a finished piece into 16 columns of the finished tile. After the last panel's, each
    // warp can read its rows.
    DEVICE void transpose(const float (&sums)[32], u32 panel) const {
        constexpr u32 NAME = 1 + HALVES;
        const u32 lane = threadIdx.x % 32, staged = block.finished() + panel * PANEL_BYTES;
        Fragments rounded;
        round_fragments(rounded, sums, SCALE);
        if (panel == 0) sync_threads(NAME, WARPGROUP);
        UNROLL for (int i = 0; i < 4; ++i) {
            const u32 query = 16 * i + lane / 16 * 8 + lane % 8;
            const u32 run = 2 * warp + lane / 8 % 2;
            store_matrices_transposed(staged + swizzled(query, run), rounded[i]);
        }
        if (panel == PANELS - 1) sync_threads(NAME, WARPGROUP);
    }

    // The share of the first `SEEN` halves in a piece.
    template <int SEEN>
    DEVICE void make_piece(float (&sums)[32], u32 index, bool add) {
        const u32 step = index / PANELS, panel = index % PANELS, slot = step % SLOTS;
        const SharedOperand<OUTER> left(block.keys(0) + panel * PANEL_BYTES);
        const SharedOperand<OUTER> right(block.scores(slot, 0));
        if (panel == 0) block.scores_written(slot).wait(step / SLOTS);
        begin_products();
        UNROLL for (int i = 0; i < 4 * SEEN; ++i) {
            const auto stored = left.skip(i / 4 * TILE_BYTES).slice(i % 4);
            if (RESIDENT && i < 4) multiply(sums, keys[i % 4], right.slice(i), add || i > 0);
            else multiply(sums, stored, right.slice(i), add || i > 0);
        }
        commit_products();
        if (panel == 0) loader.load_next(warp);
        wait_for_products<0>();
        pin(sums);
        __syncwarp();
        if (panel == PANELS - 1 && is_elected()) block.scores_read(slot).arrive();
    }
};

// One block for each member of each team.
KERNEL((HALVES + 1) * WARPGROUP, 1)
backward(const __grid_constant__ TensorMap qkv, const __grid_constant__ TensorMap gradient,
         const __grid_constant__ Problem problem) {
    follow_previous_kernel();
    const Block block(problem);
    const Loader loader{problem, block, qkv, gradient};
    const u32 warp = warp_index();
    if (warp == 0 && is_elected()) {
        block.keys_loaded().initialize(1);
        for (int stage = 0; stage < STAGES; ++stage) block.queries_loaded(stage).initialize(1);
        for (int slot = 0; slot < SLOTS; ++slot) {
            block.scores_written(slot).initialize(HALVES * WARPS);
            block.scores_read(slot).initialize(WARPS);
        }
        publish_barriers();
        loader.load_keys();
    }
    __syncthreads();
    if (warp < WARPS) {
        shrink_registers<QUERY_REGISTERS>();
        QueryHolder(loader, warp).run(problem);
    } else {
        grow_registers<KEY_REGISTERS>();
        KeyHolder(problem, block, warp / WARPS - 1).run(problem);
    }
}
