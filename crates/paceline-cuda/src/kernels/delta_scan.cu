// Takes the state, or its gradient, through the chunks of a sequence in turn.
//
// A job is 64 value elements of one head. Each of four warps keeps 16 rows of the transposed state
// in registers, and needs nothing from the others. Four more warps load the next chunk meanwhile.
#include "delta.cuh"

constexpr int WORKERS = 128, LOADERS = 128;

enum Pass : u32 {
    // Writes the outputs.
    FORWARD,
    // Writes `S` and `U`, for backward.
    REPLAY,
    // Goes from the last chunk to the first, and writes the gradients of `S'` and `X`.
    REVERSE,
};

struct Stage {
    Matrix<CHUNK, KEY> queries, keys;
    // The values become the outputs. In `REVERSE` they are the outputs' gradient.
    Matrix<CHUNK, CHUNK> inverse, scores, values;
    Factors factors;
};

// A card with little shared memory has room for the first stage only.
struct Memory {
    Stage stages[TENSOR_CORES ? 2 : 1];
};

DEVICE u32 jobs_of(const Problem& problem) {
    return problem.batch * problem.value_heads * (problem.padded_value_dim() / CHUNK);
}

template <Pass PASS>
struct Scan {
    const Problem& problem;
    const Gradients& gradients;
    // The outputs, in `FORWARD`.
    T* out;
    // The job's first value element, and that of this warp within the job.
    int first, own;
    Fragment<KEY> state;

    DEVICE void start_load(Stage& stage, const Chunk& chunk) const {
        const Rows values =
            PASS == REVERSE ? chunk.outputs(gradients.of_out) : chunk.values(problem.qkv);
        stage.values.start_load<LOADERS>(values.from_column(first));
        stage.keys.start_load<LOADERS>(chunk.keys(problem.qkv));
        stage.inverse.start_load<LOADERS>(chunk.inverse());
        stage.factors.start_load<LOADERS>(problem.factors[chunk.slot()]);
        if (PASS == REPLAY) return;
        stage.queries.start_load<LOADERS>(chunk.queries(problem.qkv));
        stage.scores.start_load<LOADERS>(chunk.scores());
    }

    // Multiplies each token's column by its factor.
    DEVICE static void scale(Fragment<CHUNK>& sums, const float* factors) {
        sums.for_each([&](float& sum, int, int column) { sum *= factors[own_column() + column]; });
    }

    // `state = carried * state + (factors * by_token) K`.
    DEVICE void write(Stage& stage, Fragment<CHUNK>& by_token, const float* factors) {
        const float carried = stage.factors.carried;
        state.for_each([&](float& value, int, int) { value *= carried; });
        scale(by_token, factors);
        multiply(state, rounded(by_token), stage.keys.from());
    }

    DEVICE void advance(Stage& stage, const Chunk& chunk) {
        const Factors& factors = stage.factors;
        Left<KEY> before = rounded(state);
        Fragment<CHUNK> recalled, outputs, updates;
        multiply<TRANSPOSED>(recalled, before, stage.keys.from());
        if (PASS == FORWARD) multiply<TRANSPOSED>(outputs, before, stage.queries.from());
        else before.store_blocked(gradients.states + chunk.blocked(first + own, KEY));

        const auto values = Left<CHUNK>::read<true>(stage.values.from(0, own));
        const auto drafts = Left<CHUNK>::of([&](int half, int column) {
            const int token = own_column() + column;
            return factors.strength[token] *
                   fmaf(-factors.key_read[token], recalled.at(half, column), values.at(half, column));
        });
        multiply<TRANSPOSED | LOWER>(updates, drafts, stage.inverse.from());
        if (PASS == FORWARD) {
            scale(outputs, factors.query_read);
            multiply<TRANSPOSED | LOWER>(outputs, rounded(updates), stage.scores.from());
        } else {
            rounded(updates).store_blocked(gradients.updates + chunk.blocked(first + own, CHUNK));
        }
        write(stage, updates, factors.key_write);
        if (PASS == FORWARD) store(outputs, stage, chunk.outputs(out).from_column(first + own));
    }

    // Transposes the outputs through this warp's own columns of the values.
    DEVICE void store(Fragment<CHUNK>& outputs, Stage& stage, const Rows& rows) const {
        const auto staged = stage.values.from(0, own);
        __syncwarp();
        outputs.for_each([&](float& value, int half, int column) {
            store_one(staged.at(own_column() + column, lane_row(half)), 0, value);
        });
        __syncwarp();
        constexpr int RUNS = 16 / N;
        UNROLL for (int top = 0; top < CHUNK; top += 32 / RUNS) {
            const int token = top + lane() / RUNS, column = lane() % RUNS * N;
            rows.run(token, column).store(rows.first, *(const Packed<T>*)staged.at(token, column));
        }
    }

    // Here `state` is the gradient of `S'`, and becomes that of `S`.
    DEVICE void retreat(Stage& stage, const Chunk& chunk) {
        const Factors& factors = stage.factors;
        Left<KEY> after = rounded(state);
        Fragment<CHUNK> of_updates, of_drafts;
        multiply<TRANSPOSED>(of_updates, after, stage.keys.from());
        after.store_blocked(gradients.of_states + chunk.blocked(first + own, KEY));
        scale(of_updates, factors.key_write);
        const auto of_outputs = Left<CHUNK>::read<true>(stage.values.from(0, own));
        multiply<LOWER>(of_updates, of_outputs, stage.scores.from());
        multiply<LOWER>(of_drafts, rounded(of_updates), stage.inverse.from());
        rounded(of_drafts).store_blocked(gradients.of_drafts + chunk.blocked(first + own, CHUNK));

        of_drafts.for_each([&](float& value, int, int column) {
            value *= -factors.strength[own_column() + column];
        });
        write(stage, of_drafts, factors.key_read);
        const auto read = Left<CHUNK>::of([&](int half, int column) {
            return of_outputs.at(half, column) * factors.query_read[own_column() + column];
        });
        multiply(state, read, stage.queries.from());
    }

    // Calls `body(value, stored)` for each of this lane's elements of a head's stored state.
    template <class Body>
    DEVICE void for_each_stored(float* stored, Body body) {
        state.for_each([&](float& value, int half, int column) {
            const u32 row = first + own + lane_row(half), key = own_column() + column;
            if (row < problem.value_dim && key < problem.key_dim) {
                body(value, stored[row * problem.key_dim + key]);
            }
        });
    }

    // `carried` are the states of all heads, or null.
    DEVICE void run(u32 job, u32 stages, float* carried) {
        Memory& memory = block_memory<Memory>(problem.block_memory);
        const u32 parts = problem.padded_value_dim() / CHUNK, head = job / parts;
        const u32 chunks = problem.chunks();
        const auto chunk_at = [&](u32 step) {
            const u32 index = PASS == REVERSE ? chunks - 1 - step : step;
            const u32 sample = head / problem.value_heads;
            return Chunk{problem, sample * chunks + index, head % problem.value_heads};
        };
        first = job % parts * CHUNK, own = threadIdx.x / 32 * 16;
        const bool is_worker = threadIdx.x < WORKERS;
        const bool carries = carried && is_worker;
        carried += (u64)head * problem.value_dim * problem.key_dim;
        if (carries) for_each_stored(carried, [](float& value, float& stored) { value = stored; });
        // In each turn the loaders fill one stage, while the workers take the chunk before.
        DO_NOT_UNROLL for (u32 turn = 0; turn <= chunks; ++turn) {
            if (is_worker && turn > 0) {
                Stage& stage = memory.stages[(turn - 1) & (stages - 1)];
                if (PASS == REVERSE) retreat(stage, chunk_at(turn - 1));
                else advance(stage, chunk_at(turn - 1));
            }
            if (stages == 1) __syncthreads();
            if (!is_worker && turn < chunks) {
                start_load(memory.stages[turn & (stages - 1)], chunk_at(turn));
                finish_copies();
            }
            __syncthreads();
        }
        if (carries) for_each_stored(carried, [](float& value, float& stored) { stored = value; });
    }
};

KERNEL(WORKERS + LOADERS, 1)
forward(const __grid_constant__ Problem problem, u32 stages, float* carried, T* out) {
    follow_previous_kernel();
    const Gradients none = {};
    for (u32 job = blockIdx.x; job < jobs_of(problem); job += gridDim.x) {
        Scan<FORWARD>{problem, none, out}.run(job, stages, carried);
    }
}

// The two scans of backward do not depend on each other, so they run side by side.
KERNEL(WORKERS + LOADERS, 1)
backward(const __grid_constant__ Problem problem, u32 stages,
         const __grid_constant__ Gradients gradients) {
    follow_previous_kernel();
    const u32 jobs = jobs_of(problem);
    for (u32 job = blockIdx.x; job < 2 * jobs; job += gridDim.x) {
        if (job < jobs) Scan<REVERSE>{problem, gradients}.run(job, stages, nullptr);
        else Scan<REPLAY>{problem, gradients}.run(job - jobs, stages, nullptr);
    }
}
