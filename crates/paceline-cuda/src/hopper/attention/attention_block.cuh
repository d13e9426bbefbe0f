// Which work a block of `attention_backward.cu` takes, and how that reaches its shared memory.
#pragma once
#include "attention_mask.cuh"

// Warpgroups that hold keys, a tile of them each.
constexpr int HALVES = 2;
constexpr u32 KEYS = HALVES * TILE;
// A warp's part of a panel of the queries' gradient, which is summed as it lies in registers.
constexpr u32 PIECE = TILE * 64 / WARPS;

// Small heads leave registers for keys and values, which spares shared memory's bandwidth.
constexpr bool RESIDENT = HEAD_DIM == 64;
// The block has 168 for each thread. With fewer than these, the compiler serializes the products.
constexpr int KEY_REGISTERS = RESIDENT ? 208 : 216, QUERY_REGISTERS = 3 * 168 - 2 * KEY_REGISTERS;
// The steps whose inputs fit in shared memory, and those whose scores do.
constexpr int STAGES = RESIDENT ? 6 : 3, SLOTS = RESIDENT ? 4 : 3;
// A warp announces its deliveries after this many steps, since that takes about as long as a step. In
// turn, each member waits that long for the one before it.
constexpr int STEPS_UNANNOUNCED = IN_TURN ? 2 : 4;
// So many of the last wave's long members start together; see `Block`.
constexpr u32 GANG = 4;

// What a step needs to know of its queries' softmaxes: each one's log-sum-exp, which is taken from its
// scores, and its row sum, the product of the output and its gradient, which is taken from its slopes.
struct Statistics {
#if HEAD_DIM == 64
    // To the base 2.
    float log_sums[TILE];
    float row_sums[TILE];

    DEVICE void set_log_sum(u32 query, float value) { log_sums[query] = value * LOG2_E; }
    DEVICE void set_row_sum(u32 query, float value) { row_sums[query] = value; }
#else
    // Large heads' products leave too little of shared memory's bandwidth for every thread to load
    // them. So they are negated, and added in one more slice of those products. Each is three `bf16`
    // that add up to its `f32`, and a zero.
    uint2 terms[TILE][2];

    DEVICE void set_log_sum(u32 query, float value) { terms[query][0] = split(value * (-1.0f / SCALE)); }
    DEVICE void set_row_sum(u32 query, float value) { terms[query][1] = split(-value); }

    DEVICE static uint2 split(float value) {
        const float high = element(pack_pair(bf16{}, value, 0.0f), 0);
        const u32 pair = pack_pair(bf16{}, high, value - high);
        return {pair, pack_pair(bf16{}, value - high - element(pair, 1), 0.0f)};
    }
#endif
#if MASKED
    // The position of the first key that each sees.
    u32 first_keys[TILE];
#endif
};

struct Problem {
    const bf16* out;
    const bf16* gradient;
    const float* log_sum_exp;
    bf16* qkv_gradient;
    // The rotation's table, and the gradient's amax. Either may be null.
    const float* angles;
    float* amax;
    // `[teams, steps]`.
    Statistics* statistics;
    // `[teams, steps, PANELS, WARPS, PIECE]`.
    float* query_sums;
    // `[teams, WARPS, members]`: how many steps a warp has delivered.
    u32* progress;
    // For all but the last of the teams that share a key head, `[members, HALVES, WARPS]`: a warp's
    // sums of the keys' and the values' gradient, `[HEAD_DIM / 4, 32, 4]`, and whether they are there.
    float* key_sums;
    u32* key_sums_ready;
    // Under `NORMED`, each warp's share of the gradient of a norm's weight. That is
    // `[members, HALVES, WARPS, HEAD_DIM]` for each team's queries, and for each key head's keys.
    float* norm_sums[2];
    u32 teams, sequence, heads, kv_heads;
    // Query heads in a team.
    u32 group;
    // How many teams start together, and how many do at the end.
    u32 wave, last_wave;
    // The teams that share a key head, if `SHARING`.
    u32 sharing_teams;
    Mask mask;
    Norms norms;

    DEVICE u32 members() const { return (sequence + (RAGGED ? KEYS - 1 : 0)) / KEYS; }
    DEVICE u32 sharers() const { return SHARING ? sharing_teams : 1; }
    DEVICE u32 teams_per_sample() const { return kv_heads * sharers(); }
    DEVICE u32 first_token(u32 team) const { return team / teams_per_sample() * sequence; }
    DEVICE u32 qkv_width() const { return (heads + 2 * kv_heads) * HEAD_DIM; }

    DEVICE Rows rows(u32 tile, u32 token, u32 position, u32 column) const {
        return {tile, qkv_gradient + (u64)token * qkv_width() + column, qkv_width(),
                int(sequence - position)};
    }

    // The steps that see the keys from `position` on.
    DEVICE u32 steps(u32 position = 0) const {
        const u32 end = whole_tiles(sequence);
        return (end - (RAGGED ? min(position, end) : position)) / TILE * group;
    }
};

// The queries of a team's step.
struct Queries {
    u32 token, head, heads_left;

    DEVICE Queries(const Problem& problem, u32 team, u32 step)
        : token(problem.first_token(team) + whole_tiles(problem.sequence) -
                (step / problem.group + 1) * TILE),
          head(team % problem.teams_per_sample() * problem.group + step % problem.group),
          heads_left(problem.group - step % problem.group) {}

    // Goes on to the next step.
    DEVICE void advance(const Problem& problem) {
        ++head;
        if (--heads_left > 0) return;
        token -= TILE;
        head -= problem.group;
        heads_left = problem.group;
    }
};

// A block's place in its team, and its shared memory.
struct Block {
    u32 team, member, memory;
    // The team's first steps, which see none of this block's keys. It counts its own from there.
    u32 skipped = 0;

    // Teams start in waves, so that members meet the same queries while those are cached. In a
    // wave the longest members come first, and the last wave is large enough to end evenly.
    // That spreads a team out in time, so there its longer half goes in gangs, which share the cache.
    // Every thread must construct it, and the block must synchronize before it reads an `offset`.
    DEVICE explicit Block(const Problem& problem) : memory(tile_memory()) {
        const u32 ticket = draw();
        const u32 turn = ticket / problem.members(), last = problem.teams - problem.last_wave;
        const u32 first = turn < last ? turn - turn % problem.wave : last;
        const u32 teams = turn < last ? min(problem.wave, last - first) : problem.last_wave;
        const u32 index = ticket - first * problem.members();
        team = first + index % teams;
        member = index / teams;
        if (!MASKED && !IN_TURN && turn >= last && member < problem.members() / 2 / GANG * GANG) {
            team = first + index / GANG % teams;
            member = index / (GANG * teams) * GANG + index % GANG;
        }
        if (!MASKED) return;
        const u32 row = threadIdx.x % KEYS;
        const u32 own = problem.mask.offset(token(problem, 0) + row, position(0) + row);
        skipped = problem.steps(end_of_sight(problem, position(HALVES) - 1, 0));
        if (threadIdx.x < KEYS) offset(row) = own;
    }

    // The block's number, in the order in which blocks start. The card promises no order of indices.
    DEVICE u32 draw() const {
        u32& ticket = shared_at<u32>(memory + TICKET);
        if (threadIdx.x == 0) ticket = draw_ticket(gridDim.x);
        __syncthreads();
        return __shfl_sync(ALL_LANES, ticket, 0);
    }

    // The position of the first tile after that of `key` whose query number `row` does not see the
    // key, or else the sequence's end. All lanes must call it.
    DEVICE u32 end_of_sight(const Problem& problem, u32 key, u32 row) const {
        const u32 start = problem.first_token(team);
        DO_NOT_UNROLL for (u32 from = (key / TILE + 1) * TILE;; from += 32 * TILE) {
            const u32 tile = from + threadIdx.x % 32 * TILE;
            const bool ends =
                tile >= problem.sequence || problem.mask.first_key_in(start, tile + row) > key;
            const u32 end = __reduce_min_sync(ALL_LANES, ends ? tile : ~0u);
            if (end != ~0u) return end;
        }
    }

    // This block's steps whose queries lie at `position` or later.
    DEVICE u32 steps(const Problem& problem, u32 position) const {
        return problem.steps(position) - skipped;
    }

    DEVICE u32 position(u32 half) const { return (member * HALVES + half) * TILE; }

    DEVICE u32 token(const Problem& problem, u32 half) const {
        return problem.first_token(team) + position(half);
    }

    DEVICE u32 key_column(const Problem& problem) const {
        return (problem.heads + team / problem.sharers() % problem.kv_heads) * HEAD_DIM;
    }

    DEVICE u32 value_column(const Problem& problem) const {
        return key_column(problem) + problem.kv_heads * HEAD_DIM;
    }

    static constexpr u32 VALUES = HALVES * TILE_BYTES, QUERIES = 2 * VALUES,
                         SCORES = QUERIES + STAGES * 2 * TILE_BYTES,
                         STATISTICS = SCORES + SLOTS * HALVES * PANEL_BYTES,
                         OFFSETS = STATISTICS + STAGES * sizeof(Statistics),
                         BARRIERS = OFFSETS + (MASKED ? KEYS * sizeof(u32) : 0),
                         TICKET = BARRIERS + 8 * (1 + STAGES + 2 * SLOTS);
    static_assert(TICKET + sizeof(u32) <= SHARED_BYTES);

    DEVICE u32 keys(u32 half) const { return memory + half * TILE_BYTES; }
    DEVICE u32 values(u32 half) const { return keys(half) + VALUES; }
    DEVICE Barrier keys_loaded() const { return barrier(0); }

    // A step's inputs, in a ring of `STAGES`.
    DEVICE u32 queries(u32 stage) const { return memory + QUERIES + stage * 2 * TILE_BYTES; }
    DEVICE u32 gradients(u32 stage) const { return queries(stage) + TILE_BYTES; }
    DEVICE u32 statistics(u32 stage) const {
        return memory + STATISTICS + stage * sizeof(Statistics);
    }
    DEVICE Barrier queries_loaded(u32 stage) const { return barrier(1 + stage); }

    // The gradient of a half's scores, by key and then query, in a ring of `SLOTS`.
    DEVICE u32 scores(u32 slot, u32 half) const {
        return memory + SCORES + (slot * HALVES + half) * PANEL_BYTES;
    }
    DEVICE Barrier scores_written(u32 slot) const { return barrier(1 + STAGES + 2 * slot); }
    DEVICE Barrier scores_read(u32 slot) const { return barrier(2 + STAGES + 2 * slot); }

    // Under `MASKED`, the index of each of the block's tokens in its document.
    DEVICE u32& offset(u32 row) const { return shared_at<u32>(memory + OFFSETS + row * sizeof(u32)); }

    // The first key that one of the block's tokens sees. The shuffle shows the compiler that all
    // lanes agree, without which the products' operands leave the uniform registers.
    DEVICE u32 first_key(const Problem& problem, u32 row) const {
        if (!MASKED) return 0;
        return problem.mask.first_key(position(0) + row, __shfl_sync(ALL_LANES, offset(row), 0));
    }

    DEVICE Angles angles(const Problem& problem, u32 half) const {
        return {problem.angles, position(half), MASKED ? offset(half * TILE + lane_row()) : 0,
                problem.mask.last_offset};
    }

    DEVICE Barrier barrier(u32 index) const { return {memory + BARRIERS + 8 * index}; }
};

// Starts a block's loads, each from a single thread.
struct Loader {
    const Problem& problem;
    const Block block;
    const TensorMap &qkv, &gradient;
    // The step to load next, and its queries.
    u32 step = 0;
    Queries queries{problem, block.team, block.skipped};

    DEVICE void load_keys() const {
        const Barrier loaded = block.keys_loaded();
        loaded.arrive_expecting(2 * HALVES * TILE_BYTES);
        UNROLL for (int half = 0; half < HALVES; ++half) {
            const u32 token = block.token(problem, half);
            load_head(block.keys(half), qkv, token, block.key_column(problem), loaded);
            load_head(block.values(half), qkv, token, block.value_column(problem), loaded);
        }
    }

    // All warps of a warpgroup call it, and they take turns.
    DEVICE void load_next(u32 warp) {
        const bool is_due = step % WARPS == warp && step < block.steps(problem, block.position(0));
        if (is_due && is_elected()) load_step();
        ++step;
        queries.advance(problem);
    }

    DEVICE void load_step() const {
        const u32 stage = step % STAGES;
        const Barrier loaded = block.queries_loaded(stage);
        loaded.arrive_expecting(2 * TILE_BYTES + sizeof(Statistics));
        load_head(block.queries(stage), qkv, queries.token, queries.head * HEAD_DIM, loaded);
        load_head(block.gradients(stage), gradient, queries.token, queries.head * HEAD_DIM, loaded);
        const Statistics* statistics =
            problem.statistics + block.team * problem.steps() + (block.skipped + step);
        load_bytes(block.statistics(stage), statistics, sizeof(Statistics), loaded);
    }
};
