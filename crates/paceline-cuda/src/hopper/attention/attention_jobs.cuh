// Which work a block of `attention_forward.cu` takes, and how that reaches its shared memory.
//
// The tiles of queries that share a key head of one sequence form a team, ordered from the
// sequence's end to its start. A job is `TAKERS` consecutive ones, which see about the same keys.
#pragma once
#include "attention_mask.cuh"

// Warpgroups that take a tile of queries each.
constexpr u32 TAKERS = 3;
// Keys in a step.
constexpr int KEYS = 128;

// Shared memory holds the queries of two jobs, a ring in which keys and values alternate, the
// tasks, the barriers and the queries' offsets in their documents.
constexpr u32 KEY_PANEL_BYTES = KEYS * ROW_BYTES, STAGE_BYTES = PANELS * KEY_PANEL_BYTES;
constexpr u32 SLOTS = 2 * TAKERS, STAGES = 8 / PANELS;

struct Problem {
    bf16 *qkv, *out;
    float* log_sum_exp;
    // The rotation's table, and the output's amax. Either may be null.
    const float* angles;
    float* amax;
    u32 teams, sequence, heads, kv_heads;
    // Query heads for each key head.
    u32 group;
    // Jobs in a team, and teams in a wave.
    u32 jobs, wave;
    Mask mask;
    Norms norms;
};

// The position of a tile that a team's last job lacks.
constexpr u32 ABSENT = ~0u;

// The steps that see the keys up to a tile's own.
DEVICE u32 steps_for(u32 position) { return position == ABSENT ? 0 : position / KEYS + 1; }

// A warpgroup's part in a job.
struct alignas(16) Task {
    u32 sample, position, head;
    // Those of the job's first tile, or zero after the block's last job.
    u32 steps;
    // How many of those, at the sequence's start, have no key that the job sees.
    u32 hidden_steps;
};

constexpr u32 RING = SLOTS * TILE_BYTES, TASKS = RING + STAGES * STAGE_BYTES;
constexpr u32 BARRIERS = TASKS + SLOTS * sizeof(Task);
constexpr u32 OFFSETS = BARRIERS + 16 * (STAGES + SLOTS), OFFSET_BYTES = TILE * sizeof(int);
static_assert(OFFSETS + SLOTS * OFFSET_BYTES <= SHARED_BYTES);

// A stage or a slot, and how often it has been filled before.
struct Place {
    u32 index, round;

    DEVICE Barrier loaded() const { return {tile_memory() + BARRIERS + 16 * index}; }
    DEVICE Barrier freed() const { return {loaded().address + 8}; }

    DEVICE void initialize() const {
        loaded().initialize(1);
        freed().initialize(index < STAGES ? TAKERS * WARPS : WARPS);
    }

    DEVICE void wait_until_loaded() const { loaded().wait(round); }
    DEVICE void wait_until_freed() const { freed().wait(round - 1); }

    // Each warp that reads it calls this.
    DEVICE void release() const {
        if (is_elected()) freed().arrive();
    }
};

// A place in the ring.
struct Stage : Place {
    DEVICE u32 tile() const { return tile_memory() + RING + index * STAGE_BYTES; }

    // Goes on to the next, and returns the present one.
    DEVICE Stage take() {
        const Stage present = *this;
        if (++index == STAGES) index = 0, ++round;
        return present;
    }
};

// The place of a warpgroup's task and queries in a block's job number `count`.
struct Slot : Place {
    DEVICE Slot(u32 count, u32 taker) : Place{STAGES + count % 2 * TAKERS + taker, count / 2} {}

    DEVICE u32 tile() const { return tile_memory() + (index - STAGES) * TILE_BYTES; }
    DEVICE Task& task() const {
        return shared_at<Task>(tile_memory() + TASKS + (index - STAGES) * sizeof(Task));
    }
    DEVICE u32 offsets() const { return tile_memory() + OFFSETS + (index - STAGES) * OFFSET_BYTES; }
};

struct Job {
    u32 team, first_tile;

    // Teams run in waves, whose keys and values stay cached. Jobs grow through one wave and shrink
    // through the next, so that those with neighbouring indices are about as long.
    DEVICE Job(const Problem& problem, u32 index) {
        const u32 wave = index / (problem.wave * problem.jobs), first = wave * problem.wave;
        const u32 teams = min(problem.wave, problem.teams - first);
        const u32 within = index - first * problem.jobs, rank = within / teams;
        team = first + within % teams;
        first_tile = (wave % 2 ? rank : problem.jobs - 1 - rank) * TAKERS;
    }

    DEVICE u32 position(const Problem& problem, u32 taker) const {
        const u32 from_end = ((first_tile + taker) / problem.group + 1) * TILE;
        const u32 end = whole_tiles(problem.sequence);
        return from_end <= end ? end - from_end : ABSENT;
    }
};

// Starts a block's loads, from a single thread.
struct Loader {
    const Problem& problem;
    // The merged buffer before any norms in tiles of `TILE` rows, and after them in tiles of `KEYS`.
    const TensorMap &queries, &keys;
    Stage ring = {};

    // The shortest jobs come last. Blocks draw them as they become free.
    DEVICE void run() {
        const u32 jobs = problem.teams * problem.jobs;
        u32 count = 0;
        DO_NOT_UNROLL for (;; ++count) {
            const u32 ticket = draw_ticket(jobs + gridDim.x);
            if (ticket >= jobs) break;
            load(Job(problem, jobs - 1 - ticket), count);
        }
        DO_NOT_UNROLL for (u32 taker = 0; taker < TAKERS; ++taker) {
            hand_over(Slot(count, taker), {0, ABSENT, 0, 0, 0});
        }
    }

    DEVICE void load(Job job, u32 count) {
        const u32 sample = job.team / problem.kv_heads, key_head = job.team % problem.kv_heads;
        const u32 steps = steps_for(job.position(problem, 0));
        // A job that lacks a tile reaches the sequence's start.
        const u32 earliest = job.position(problem, TAKERS - 1);
        const u32 hidden = MASKED && earliest != ABSENT
                               ? problem.mask.first_key_in(sample * problem.sequence, earliest) / KEYS
                               : 0;
        DO_NOT_UNROLL for (u32 taker = 0; taker < TAKERS; ++taker) {
            const u32 head = key_head * problem.group + (job.first_tile + taker) % problem.group;
            const u32 position = job.position(problem, taker);
            hand_over(Slot(count, taker), {sample, position, head, steps, hidden});
        }
        DO_NOT_UNROLL for (u32 left = 2 * steps; left-- > 2 * hidden;) {
            const Stage stage = ring.take();
            const u32 token = sample * problem.sequence + left / 2 * KEYS;
            const u32 head = problem.heads + key_head + (left % 2 ? 0 : problem.kv_heads);
            stage.wait_until_freed();
            stage.loaded().arrive_expecting(STAGE_BYTES);
            load_head(stage.tile(), keys, token, head * HEAD_DIM, stage.loaded(), KEY_PANEL_BYTES);
        }
    }

    DEVICE void hand_over(Slot slot, Task task) const {
        slot.wait_until_freed();
        slot.task() = task;
        if (task.position == ABSENT) return slot.loaded().arrive();
        // In a ragged sequence the offsets lack the alignment for this.
        const int* offsets = MASKED && !RAGGED ? problem.mask.offsets : nullptr;
        slot.loaded().arrive_expecting(TILE_BYTES + (offsets ? OFFSET_BYTES : 0));
        const u32 token = task.sample * problem.sequence + task.position;
        load_head(slot.tile(), queries, token, task.head * HEAD_DIM, slot.loaded());
        if (offsets) load_bytes(slot.offsets(), offsets + token, OFFSET_BYTES, slot.loaded());
    }
};
