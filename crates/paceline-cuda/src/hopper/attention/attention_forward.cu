// Causal attention in `bf16`, for heads of `HEAD_DIM` elements. It can normalize and rotate the
// queries on the way; the keys, which many blocks read, must have that done beforehand.
//
// A block stays on its multiprocessor and works through jobs. One thread loads, and three warpgroups
// take 64 queries each through the same keys, from their own back to the first that they see. They
// take turns at the tensor cores, so that two work on their softmaxes while the third multiplies.
#include "attention_jobs.cuh"

// Small heads leave registers for the queries, which spares shared memory's bandwidth.
constexpr bool RESIDENT = HEAD_DIM == 64;
// The block has 128 for each thread.
constexpr int TAKER_REGISTERS = 160, LOADER_REGISTERS = 32;

// A thread's share of a step's scores.
constexpr int SCORES = KEYS / 2;

// The running softmaxes of a thread's two rows.
struct Softmax {
    // The largest scaled score so far, to the base 2, and this thread's share of the weights' sum.
    float shifts[2], sums[2];
    // What the latest step has multiplied the earlier weights by.
    float factors[2];

    // Turns the scores into weights. Those from `VISIBLE` on are hidden.
    template <bool FIRST, int VISIBLE = SCORES>
    DEVICE void take(float (&scores)[SCORES]) {
        UNROLL for (int row = 0; row < 2; ++row) {
            float even = scores[2 * row], odd = scores[2 * row + 1];
            UNROLL for (int i = 4 + 2 * row; i < VISIBLE; i += 4) {
                even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
            }
            float shift = reduce(fmaxf(even, odd), 4, Larger{}) * (SCALE * LOG2_E);
            if (!FIRST) {
                shift = fmaxf(shift, shifts[row]);
                factors[row] = fast_exp2(shifts[row] - shift);
            }
            shifts[row] = shift;
            sums[row] = FIRST ? 0.0f : sums[row] * factors[row];
        }
        UNROLL for (int i = 0; i < VISIBLE; ++i) {
            scores[i] = fast_exp2(fmaf(scores[i], SCALE * LOG2_E, -shifts[i / 2 % 2]));
            sums[i / 2 % 2] += scores[i];
        }
        UNROLL for (int i = VISIBLE; i < SCORES; ++i) scores[i] = 0.0f;
    }

    // After the last step: completes the sums, and makes their reciprocals the factors.
    DEVICE void close() {
        UNROLL for (int row = 0; row < 2; ++row) {
            sums[row] = reduce(sums[row], 4, Add{});
            factors[row] = fast_reciprocal(sums[row]);
        }
    }

    DEVICE float log_sum(bool second) const {
        const float shift = second ? shifts[1] : shifts[0], sum = second ? sums[1] : sums[0];
        return (shift + __log2f(sum)) * (1.0f / LOG2_E);
    }
};

// A warpgroup that takes tiles of queries through their keys.
struct Taker {
    const Problem& problem;
    const u32 taker;
    const Turns<TAKERS> turns{1 + TAKERS, taker};
    Stage ring = {};
    PairAmax amax;
    Fragments queries, weights[KEYS / 64];
    float scores[SCORES], sums[HEAD_DIM / 2];
    Softmax softmax;

    DEVICE Taker(const Problem& problem, u32 taker) : problem(problem), taker(taker) {}

    DEVICE void run() {
        turns.open();
        DO_NOT_UNROLL for (u32 count = 0;; ++count) {
            const Slot slot(count, taker);
            slot.wait_until_loaded();
            const u32 job_steps = __shfl_sync(ALL_LANES, slot.task().steps, 0);
            if (job_steps == 0) break;
            const u32 position = __shfl_sync(ALL_LANES, slot.task().position, 0);
            // A job that lacks a tile has no hidden steps.
            DO_NOT_UNROLL for (u32 step = steps_for(position); step < job_steps; ++step) skip();
            if (position != ABSENT) {
                if (problem.angles) rotate_queries(slot);
                const u32 hidden = hidden_steps(slot);
                attend(slot, position, hidden);
                if (MASKED) {
                    const u32 from_all = __shfl_sync(ALL_LANES, slot.task().hidden_steps, 0);
                    DO_NOT_UNROLL for (u32 step = from_all; step < hidden; ++step) skip();
                }
                write(slot);
            }
            __syncwarp();
            slot.release();
        }
        amax.publish_of_warp(problem.amax);
    }

    DEVICE Stage next_stage() {
        const Stage stage = ring.take();
        stage.wait_until_loaded();
        return stage;
    }

    // Lets a step pass whose keys only the others see.
    DEVICE void skip() {
        next_stage().release();
        next_stage().release();
        turns.wait();
        turns.pass();
    }

    // The index of one of the slot's queries in its document.
    DEVICE u32 offset(Slot slot, u32 row) const {
        const u32 position = slot.task().position + row;
        if (RAGGED || !MASKED || !problem.mask.offsets) {
            return problem.mask.offset(slot.task().sample * problem.sequence + position, position);
        }
        return problem.mask.clamped(shared_at<int>(slot.offsets() + row * sizeof(int)));
    }

    DEVICE u32 first_key(Slot slot, u32 row) const {
        return problem.mask.first_key(slot.task().position + row, offset(slot, row));
    }

    // The steps at the sequence's start of which the slot's queries see nothing.
    DEVICE u32 hidden_steps(Slot slot) const {
        if (!MASKED) return 0;
        return __shfl_sync(ALL_LANES, max(first_key(slot, 0) / KEYS, slot.task().hidden_steps), 0);
    }

    // The slot's tile, and its head in a buffer with that many heads.
    DEVICE Rows rows(Slot slot, bf16* buffer, u32 heads) const {
        const Task task = slot.task();
        const u64 token = task.sample * problem.sequence + task.position;
        return {slot.tile(), buffer + (token * heads + task.head) * HEAD_DIM, heads * HEAD_DIM,
                int(problem.sequence - task.position)};
    }

    // Both in shared and in global memory.
    DEVICE void rotate_queries(Slot slot) const {
        const Rows own = rows(slot, problem.qkv, problem.heads + 2 * problem.kv_heads);
        const Angles angles(problem.angles, slot.task().position, offset(slot, lane_row()),
                            problem.mask.last_offset);
        const Halves weight = NORMED ? Halves::load(problem.norms.weights[QUERY]) : Halves{};
        PairAmax ignored;
        own.for_each<2 * PANELS>(
            angles, [](u32) { return 0; },
            [&](u32 row, Halves x, const Turn& turn, int) {
                x = turn.of<false>(NORMED ? problem.norms.apply(x, weight) : x);
                own.shared(row, Halves::run()) = x.low;
                own.shared(row, Halves::run() + HEAD_LANES) = x.high;
                if (RESIDENT) own.store(row, x, ignored);
            });
        if (RESIDENT) return __syncwarp();
        // This fence would wait for stores to global memory, so those follow it.
        publish_shared();
        sync_threads(1 + taker, WARPGROUP);
        own.write(ignored);
    }

    DEVICE void attend(Slot slot, u32 position, u32 hidden) {
        const u32 tile = slot.tile();
        // All of this warp's queries see the keys from here to their own.
        const u32 border = MASKED ? __shfl_sync(ALL_LANES, first_key(slot, first_row() + 15), 0) : 0;
        if (RESIDENT) load_fragments(queries, tile);
        const Stage own_keys = next_stage();
        turns.wait();
        start_scores(tile, own_keys);
        turns.pass();
        finish_scores(own_keys);
        if (MASKED && position / KEYS * KEYS < border) hide_early_keys(slot, position / KEYS * KEYS);
        if (position % KEYS) take_diagonal<32>();
        else take_diagonal<0>();
        round_weights();
        UNROLL for (float& sum : sums) sum = 0.0f;
        pin(sums);

        Stage values = next_stage();
        DO_NOT_UNROLL for (u32 steps = position / KEYS; steps > hidden; --steps) {
            turns.wait();
            start_sums(values);
            const Stage keys = next_stage();
            // There are no registers for the weights beside the next scores.
            finish_sums();
            start_scores(tile, keys);
            turns.pass();
            values.release();
            values = next_stage();
            finish_scores(keys);
            if (MASKED && (steps - 1) * KEYS < border) hide_early_keys(slot, (steps - 1) * KEYS);
            softmax.take<false>(scores);
            rescale();
            round_weights();
            pin(sums);
        }
        start_sums(values);
        softmax.close();
        finish_sums();
        values.release();
        rescale();
    }

    DEVICE void start_scores(u32 tile, Stage keys) {
        const SharedOperand<INNER> left(tile), right(keys.tile());
        begin_products();
        UNROLL for (int i = 0; i < 4 * PANELS; ++i) {
            const auto theirs = right.skip(i / 4 * KEY_PANEL_BYTES).slice(i % 4);
            if constexpr (RESIDENT) multiply(scores, queries[i], theirs, i > 0);
            else multiply(scores, left.skip(i / 4 * PANEL_BYTES).slice(i % 4), theirs, i > 0);
        }
        commit_products();
    }

    DEVICE void finish_scores(Stage keys) {
        wait_for_products<0>();
        pin(scores);
        keys.release();
    }

    // Starts adding the weighted values.
    DEVICE void start_sums(Stage values) {
        const SharedOperand<OUTER> right(values.tile(), KEY_PANEL_BYTES);
        begin_products();
        UNROLL for (int i = 0; i < KEYS / 16; ++i) {
            multiply(sums, weights[i / 4][i % 4], right.slice(i), true);
        }
        commit_products();
    }

    DEVICE void finish_sums() {
        wait_for_products<0>();
        pin(sums);
    }

    // Hides what lies before each query's first key, in the step whose keys begin at `start`. Each
    // query has seen its own key by then, so its largest score is finite even if all these are hidden.
    DEVICE void hide_early_keys(Slot slot, u32 start) {
        const u32 lane = threadIdx.x % 32;
        UNROLL for (int row = 0; row < 2; ++row) {
            const int lead = first_key(slot, first_row() + lane / 4 + 8 * row) - start - lane % 4 * 2;
            UNROLL for (int i = 0; i < SCORES; ++i) {
                if (i / 2 % 2 == row && i / 4 * 8 + i % 2 < lead) scores[i] = -INFINITE;
            }
        }
    }

    // The first step, in which the 32 scores from `OWN` on are of keys at the queries' positions.
    template <int OWN>
    DEVICE void take_diagonal() {
        const int lead = first_row() + threadIdx.x % 32 / 4 - threadIdx.x % 4 * 2;
        UNROLL for (int i = 0; i < 32; ++i) {
            if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > lead) scores[OWN + i] = -INFINITE;
        }
        softmax.take<true, OWN + 32>(scores);
    }

    DEVICE void round_weights() {
        UNROLL for (int i = 0; i < KEYS / 64; ++i) round_fragments(weights[i], scores + 32 * i);
    }

    DEVICE void rescale() {
        UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) sums[i] *= softmax.factors[i / 2 % 2];
    }

    // The output passes through where the queries were, to be stored in whole rows.
    DEVICE void write(Slot slot) {
        if (!RESIDENT) sync_threads(1 + taker, WARPGROUP);
        store_sums(slot.tile(), sums);
        // The copy engine writes the tile next.
        publish_shared();
        rows(slot, problem.out, problem.heads).write(amax);

        const Task task = slot.task();
        const u32 lane = threadIdx.x % 32, row = first_row() + lane / 4 + lane % 2 * 8;
        const u64 first = ((u64)task.sample * problem.heads + task.head) * problem.sequence;
        if (lane % 4 < 2 && (!RAGGED || task.position + row < problem.sequence)) {
            problem.log_sum_exp[first + task.position + row] = softmax.log_sum(lane % 2);
        }
    }
};

#if NORMED
// Normalizes and rotates the keys, and copies the values. `HEAD_LANES` threads take a head of each.
KERNEL(THREADS) prepare_keys(const __grid_constant__ Problem problem) {
    follow_previous_kernel();
    const u32 count = problem.teams * problem.sequence;
    const u32 own = (block_from_last() * THREADS + threadIdx.x) / HEAD_LANES, index = min(own, count - 1);
    const u32 token = index / problem.kv_heads, head = problem.heads + index % problem.kv_heads;
    const u64 key = ((u64)token * (problem.heads + 2 * problem.kv_heads) + head) * HEAD_DIM;
    const u64 value = key + problem.kv_heads * HEAD_DIM;
    const Norms& norms = problem.norms;
    const Halves keys = Halves::load(norms.input + key), values = Halves::load(norms.input + value);
    const Turn turn = Turn::load(problem.angles, problem.mask.offset(token, token % problem.sequence));
    const Halves turned = turn.of<false>(norms.apply(keys, Halves::load(norms.weights[KEY])));
    if (own != index) return;
    turned.store(problem.qkv + key);
    values.store(problem.qkv + value);
}
#endif

KERNEL((TAKERS + 1) * WARPGROUP, 1)
forward(const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap keys,
        const __grid_constant__ Problem problem) {
    follow_previous_kernel();
    if (threadIdx.x < STAGES + SLOTS) {
        Place{threadIdx.x}.initialize();
        publish_barriers();
    }
    __syncthreads();
    const u32 warp = warp_index();
    if (warp >= TAKERS * WARPS) {
        shrink_registers<LOADER_REGISTERS>();
        if (warp == TAKERS * WARPS && is_elected()) Loader{problem, queries, keys}.run();
    } else {
        grow_registers<TAKER_REGISTERS>();
        Taker(problem, warp / WARPS).run();
    }
}
