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
// sees stores its share, and the others add theirs, so nothing needs clearing. They add in any order,
// or with `IN_TURN` in one that gives the same bits every time. The last member then rounds the sum.
// Where there would be too few blocks, `SHARING` divides the query heads of a key head among teams.
//
// A block waits for no other block than those with lower numbers, which they drew as they started before it.
#include "attention_prepare.cuh"
#include "attention_queries.cuh"

DEVICE float element(const Fragments& fragments, int i) {
    return element(fragments[i / 8][i / 2 % 4], i % 2);
}

// PTX forbids reading an operand's registers while its product runs, so a copy is read instead. The
// assembler needs no registers for it.
DEVICE void copy_fragments(Fragments& out, const Fragments& fragments) {
    UNROLL for (int i = 0; i < 16; ++i) {
        asm volatile("mov.b32 %0, %1;" : "=r"(out[i / 4][i % 4]) : "r"(fragments[i / 4][i % 4]) : "memory");
    }
}

// A warpgroup that holds 64 keys.
struct KeyHolder {
    const Block block;
    const u32 half, steps;
    Fragments keys, values;
    float key_sums[HEAD_DIM / 2] = {}, value_sums[HEAD_DIM / 2] = {};
    // If `RESIDENT`, each step starts with its scores made.
    float scores[32];

    DEVICE KeyHolder(const Problem& problem, Block block, u32 half)
        : block(block), half(half), steps(block.steps(problem, block.position(half))) {}

    DEVICE void run(const Problem& problem) {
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
#endif
        if (RESIDENT) {
            start_scores(scores, hidden);
            wait_for_products<0>();
            pin(scores);
        }
#if MASKED
        DO_NOT_UNROLL for (u32 step = hidden; step < cut; ++step) take<true, false>(step);
#endif
        DO_NOT_UNROLL for (u32 step = cut; step < whole; ++step) take<false, false>(step);
        if (NORMED) NormGradient<KEY>::prefetch(problem.norms, key_rows(problem), problem.qkv_gradient);
        DO_NOT_UNROLL for (u32 step = whole; step < steps; ++step) take<MASKED, true>(step);

        PairAmax amax;
        if (!SHARING || KeySums{problem, block, half}.combine(key_sums, value_sums)) write(problem, amax);
        finish_queries(problem, block, half, amax);
        amax.publish_of_warp(problem.amax);
    }

    // Each warp passes its rows through where its values were, to store them whole.
    DEVICE void write(const Problem& problem, PairAmax& amax) const {
        sync_threads(1 + half, WARPGROUP);
        const u32 tile = block.values(half), token = block.token(problem, half);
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
        announce<false>(step);
    }

    // The first steps, in which the mask hides some of our keys from some of the queries.
    DEVICE u32 cut_steps(const Problem& problem) const {
        const u32 end = block.end_of_sight(problem, block.position(half), TILE - 1);
        return max(problem.steps(end), block.skipped) - block.skipped;
    }

    // The slopes are the gradient of the weights, and then that of the scaled scores. On the
    // `DIAGONAL`, the queries have the keys' positions. If `CUT`, some may not see back to the keys.
#if HEAD_DIM == 64
    template <bool CUT, bool DIAGONAL>
    DEVICE void take(u32 step) {
        const u32 stage = step % STAGES, slot = step % SLOTS;
        const Statistics& statistics = shared_at<Statistics>(block.statistics(stage));
        float slopes[32], next_scores[32];
        Fragments rounded_weights, rounded_slopes;

        start_slopes(slopes, stage);
        UNROLL for (int i = 0; i < 32; ++i) {
            scores[i] = fast_exp2(fmaf(scores[i], SCALE * LOG2_E, -of_query(statistics.log_sums, i)));
        }
        hide<CUT, DIAGONAL>(scores, statistics);
        round_fragments(rounded_weights, scores);
        start_sums(value_sums, rounded_weights, block.gradients(stage));

        wait_for_products<1>();
        pin(slopes);
        UNROLL for (int i = 0; i < 32; ++i) {
            slopes[i] = scores[i] * (slopes[i] - of_query(statistics.row_sums, i));
        }
        round_fragments(rounded_slopes, slopes);
        block.scores_read(slot).wait(step / SLOTS - 1);
        store_fragments(block.scores(slot, half), rounded_slopes);
        start_sums(key_sums, rounded_slopes, block.queries(stage));
        start_scores(next_scores, step + 1);

        publish_shared();
        wait_for_products<1>();
        announce<DIAGONAL>(step);
        wait_for_products<0>();
        pin(next_scores);
        UNROLL for (int i = 0; i < 32; ++i) scores[i] = next_scores[i];
        pin(key_sums);
        pin(value_sums);
    }

    // The one of `numbers` for the query of a thread's score.
    DEVICE static float of_query(const float (&numbers)[TILE], int score) {
        const float2 pair = ((const float2*)numbers)[score / 4 * 4 + int(threadIdx.x % 4)];
        return score % 2 ? pair.y : pair.x;
    }
#else
    // Large heads have no registers for the weights beside the slopes, unless they are rounded.
    template <bool CUT, bool DIAGONAL>
    DEVICE void take(u32 step) {
        const u32 stage = step % STAGES, slot = step % SLOTS;
        float weights[32], slopes[32];
        Fragments rounded_weights, kept_weights, rounded_slopes;

        start_scores(weights, step);
        wait_for_products<0>();
        pin(weights);
        UNROLL for (float& weight : weights) weight = fast_exp2(weight * (SCALE * LOG2_E));
        hide<CUT, DIAGONAL>(weights, shared_at<Statistics>(block.statistics(stage)));
        round_fragments(rounded_weights, weights);
        copy_fragments(kept_weights, rounded_weights);

        // Here, this wait also keeps the compiler from starting the slopes beside the weights.
        block.scores_read(slot).wait(step / SLOTS - 1);
        start_slopes(slopes, stage);
        start_sums(value_sums, rounded_weights, block.gradients(stage));
        wait_for_products<1>();
        pin(slopes);
        UNROLL for (int i = 0; i < 32; ++i) slopes[i] *= element(kept_weights, i);
        round_fragments(rounded_slopes, slopes);
        store_fragments(block.scores(slot, half), rounded_slopes);
        start_sums(key_sums, rounded_slopes, block.queries(stage));

        publish_shared();
        wait_for_products<0>();
        pin(key_sums);
        pin(value_sums);
        announce<DIAGONAL>(step);
    }
#endif

    // Gives the weight zero to each key that its query does not see.
    template <bool CUT, bool DIAGONAL>
    DEVICE void hide(float (&weights)[32], const Statistics& statistics) const {
        const int lane = threadIdx.x % 32, row = first_row() + lane / 4, lead = row - lane % 4 * 2;
        UNROLL for (int i = 0; i < 32; ++i) {
            if (DIAGONAL && lead > i / 4 * 8 + i % 2 - i / 2 % 2 * 8) weights[i] = 0.0f;
        }
#if MASKED
        const u32 key = block.position(half) + row;
        UNROLL for (int j = 0; j < (CUT ? 8 : 0); ++j) {
            const uint2 firsts = ((const uint2*)statistics.first_keys)[4 * j + lane % 4];
            UNROLL for (int i = 0; i < 4; ++i) {
                if (key + i / 2 * 8 < (i % 2 ? firsts.y : firsts.x)) weights[4 * j + i] = 0.0f;
            }
        }
#endif
    }

    // Says that a step's scores are written, and its inputs no longer needed. On its `DIAGONAL` the
    // first half is alone, and also arrives at the barrier on behalf of the second.
    template <bool DIAGONAL>
    DEVICE void announce(u32 step) const {
        __syncwarp();
        if (is_elected()) block.scores_written(step % SLOTS).arrive(DIAGONAL && half == 0 ? 2 : 1);
    }

    // Past our last step, which only `RESIDENT` asks for, they are made of whatever the stage holds.
    DEVICE void start_scores(float (&out)[32], u32 step) const {
        const u32 stage = step % STAGES;
        if (!RESIDENT || step < steps) block.queries_loaded(stage).wait(step / STAGES);
        start_products<0>(out, keys, block.keys(half), block.queries(stage), stage);
    }

    DEVICE void start_slopes(float (&out)[32], u32 stage) const {
        start_products<1>(out, values, block.values(half), block.gradients(stage), stage);
    }

    // Starts the products of each of our rows with each row of the tile at `theirs`. Unless our rows
    // are `resident`, each query's term number `TERM` of the `Statistics` is added.
    template <int TERM>
    DEVICE void start_products(float (&out)[32], const Fragments& resident, u32 ours, u32 theirs,
                               u32 stage) const {
        constexpr u32 ONES = 0x3f803f80;
        const SharedOperand<INNER> left(ours), right(theirs);
        const u32 picks = threadIdx.x / 2 % 2 == TERM ? ONES : 0;
        u32 picking[4] = {picks, picks, 0, 0};
        if (!RESIDENT) UNROLL for (u32& word : picking) forget_origin(word);
        begin_products();
        UNROLL for (int i = 0; i < 4 * PANELS; ++i) {
            const auto slice = [&](auto of) { return of.skip(i / 4 * PANEL_BYTES).slice(i % 4); };
            if constexpr (RESIDENT) multiply(out, resident[i], slice(right), i > 0);
            else multiply(out, slice(left), slice(right), i > 0);
        }
        if (!RESIDENT) multiply(out, picking, NarrowOperand{block.statistics(stage)}, true);
        commit_products();
    }

    // Starts adding the rows of the tile at `rows`, weighted by `factors`.
    DEVICE static void start_sums(float (&sums)[HEAD_DIM / 2], const Fragments& factors, u32 rows) {
        const SharedOperand<OUTER> right(rows);
        begin_products();
        UNROLL for (int i = 0; i < 4; ++i) multiply(sums, factors[i], right.slice(i), true);
        commit_products();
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
