// The gradients of a chunk's inputs, from what the two scans have left.
//
// A job is one chunk of one key head. It takes the value heads that share that in turn, so nothing
// is added across blocks. A warp has 16 tokens, and one side of their columns.
#include "delta.cuh"

constexpr int WARPS = THREADS / 32, SLICE = 32, SIDE = KEY / 2, SQUARE_SIDE = CHUNK / 2;

// What sums over a head's value elements need of `SLICE` of them.
struct Values {
    Matrix<SLICE, KEY> states, of_states;
    Matrix<SLICE, CHUNK> updates, of_drafts;
    Matrix<CHUNK, SLICE> of_outputs;
};

struct Directions {
    Matrix<CHUNK, KEY> queries, keys;
};

// A head's slices pass through the stages, and then its queries and keys.
union Stage {
    Values values;
    Directions directions;
};

// The warps' shares of sums for each token. All but `strengths` are gradients of decays' logarithms.
struct Shares {
    // Of the decays that end at the token, and of `write`. By side.
    float ending[2][CHUNK], written[2][CHUNK];
    // Of those between the token and a later one. By the later one's warp.
    float starting[WARPS / 2][CHUNK];
    float carried[WARPS];
    // The strength times its gradient.
    float strengths[CHUNK];
    // A query's and a key's product with its gradient. By side.
    float along[2][2][CHUNK];
};

struct Memory {
    Stage stages[2];
    // The gradients of `Q K^T` and of `K K^T`.
    Matrix<CHUNK, CHUNK> of_matches, of_overlaps;
    Factors factors[2];
    Shares shares;
};

DEVICE int top() { return threadIdx.x / 32 % 4 * 16; }
DEVICE int side() { return threadIdx.x / 128; }

// Sums the four lanes' parts of their two rows.
DEVICE void publish(Floats<2> parts, float* by_token) {
    parts = reduce(parts, 4, Add{});
    UNROLL for (int half = 0; half < 2; ++half) {
        if (own_column() == 0) by_token[top() + lane_row(half)] = parts[half];
    }
}

// One value head's sums over its value elements.
struct Head {
    // `dO S^T`, `dX S^T` and `U dS'^T`.
    Fragment<SIDE> query_reads, key_reads, key_writes;
    // `dO U^T` and `dX U^T`.
    Fragment<SQUARE_SIDE> of_scores, of_lower;
    Floats<2> strengths = {};
    float carried = 0.0f;

    DEVICE void add(Values& slice, const Factors& factors, const Rows& of_values) {
        const auto states = slice.states.from(0, side() * SIDE);
        const auto all_updates = slice.updates.from(0, side() * SQUARE_SIDE);
        const auto of_outputs = Left<SLICE>::read(slice.of_outputs.from(top()));
        multiply(query_reads, of_outputs, states);
        multiply(of_scores, of_outputs, all_updates);
        const auto of_drafts = Left<SLICE>::read<true>(slice.of_drafts.from(0, top()));
        multiply(key_reads, of_drafts, states);
        multiply(of_lower, of_drafts, all_updates);
        const auto updates = Left<SLICE>::read<true>(slice.updates.from(0, top()));
        multiply(key_writes, updates, slice.of_states.from(0, side() * SIDE));
        if (side() == 0) {
            Fragment<SLICE>().for_each([&](float&, int half, int column) {
                float& sum = strengths[half];
                sum = fmaf(of_drafts.at(half, column), updates.at(half, column), sum);
            });
        } else {
            Left<SLICE>::of([&](int half, int column) {
                return of_drafts.at(half, column) * factors.strength[top() + lane_row(half)];
            }).store(of_values, top());
        }
        DO_NOT_UNROLL for (int at = threadIdx.x * N; at < SLICE * KEY; at += THREADS * N) {
            const auto run = [&](auto& matrix) {
                return *(const Packed<T>*)matrix.from().at(at / KEY, at % KEY);
            };
            const Packed<T> state = run(slice.states), gradient = run(slice.of_states);
            UNROLL for (int i = 0; i < N; ++i) carried = fmaf(state[i], gradient[i], carried);
        }
    }
};

// The gradients of the queries and the keys at their lengths, times the factors that gave them those.
struct Totals {
    Fragment<SIDE> of_queries, of_keys;

    // Adds what passes through the states, and returns its part of `Shares::ending`.
    DEVICE Floats<2> add_states(Head& head, Directions& own, const Factors& factors, Shares& shares) {
        Floats<2> ending = {}, written = {};
        const auto queries = Left<SIDE>::read(own.queries.from(top(), side() * SIDE));
        of_queries.for_each([&](float& sum, int half, int column) {
            const int token = top() + lane_row(half);
            const float read = head.query_reads.at(half, column) * factors.query_read[token];
            sum += read, ending[half] = fmaf(read, queries.at(half, column), ending[half]);
        });
        const auto keys = Left<SIDE>::read(own.keys.from(top(), side() * SIDE));
        of_keys.for_each([&](float& sum, int half, int column) {
            const int token = top() + lane_row(half);
            const float read = head.key_reads.at(half, column) *
                               -(factors.key_read[token] * factors.strength[token]);
            const float write = head.key_writes.at(half, column) * factors.key_write[token];
            sum += read + write;
            ending[half] = fmaf(read, keys.at(half, column), ending[half]);
            written[half] = fmaf(write, keys.at(half, column), written[half]);
        });
        publish(written, shares.written[side()]);
        if (side() == 0) publish(head.strengths, shares.strengths);
        const float carried = reduce(head.carried, 32, Add{});
        if (lane() == 0) shares.carried[threadIdx.x / 32] = carried * factors.carried;
        return ending;
    }

    // Adds what passes between the chunk's own tokens.
    DEVICE void add_squares(Memory& memory, Directions& own) {
        const auto keys = own.keys.from(0, side() * SIDE);
        multiply(of_queries, Left<CHUNK>::read(memory.of_matches.from(top())), keys);
        multiply(of_keys, Left<CHUNK>::read<true>(memory.of_matches.from(0, top())),
                 own.queries.from(0, side() * SIDE));
        multiply(of_keys, Left<CHUNK>::read(memory.of_overlaps.from(top())), keys);
        multiply(of_keys, Left<CHUNK>::read<true>(memory.of_overlaps.from(0, top())), keys);
    }
};

// Writes the gradients of `Q K^T` and `K K^T`, and the shares of the decays between tokens.
DEVICE void find_squares(Head& head, Memory& memory, Directions& own, const Factors& factors,
                         Floats<2> ending) {
    const int left = side() * SQUARE_SIDE;
    Fragment<SQUARE_SIDE> matches, overlaps;
    multiply<TRANSPOSED>(matches, Left<KEY>::read(own.queries.from(top())), own.keys.from(left));
    multiply<TRANSPOSED>(overlaps, Left<KEY>::read(own.keys.from(top())), own.keys.from(left));
    Floats<SQUARE_SIDE / 4> starting = {};
    head.of_scores.for_each([&](float& of_match, int half, int column) {
        const int token = top() + lane_row(half), earlier = left + own_column() + column;
        const float factor = factors.between(token, earlier) * factors.key_norm[earlier];
        const float strength = earlier < token ? factors.strength[token] : 0.0f;
        float& of_overlap = head.of_lower.at(half, column);
        of_match *= factor * factors.query_norm[token];
        of_overlap *= -factor * (strength * factors.key_norm[token]);
        const float of_decay =
            fmaf(of_match, matches.at(half, column), of_overlap * overlaps.at(half, column));
        if (earlier < token) ending[half] += of_decay, starting[column / 4 + column % 2] += of_decay;
    });
    const auto put = [&](Fragment<SQUARE_SIDE>& sums, Matrix<CHUNK, CHUNK>& square) {
        rounded(sums).for_each([&](Packed<T, 2>& pair, int half, int column) {
            *(Packed<T, 2>*)square.from(top(), left).at(lane_row(half), own_column() + column) = pair;
        });
    };
    put(head.of_scores, memory.of_matches);
    put(head.of_lower, memory.of_overlaps);
    publish(ending, memory.shares.ending[side()]);
    UNROLL for (int i = 0; i < SQUARE_SIDE / 4; ++i) {
        UNROLL for (int distance = 4; distance < 32; distance *= 2) {
            starting[i] += __shfl_xor_sync(ALL_LANES, starting[i], distance);
        }
        const int earlier = left + own_column() + i / 2 * 8 + i % 2;
        if (lane() < 4) memory.shares.starting[top() / 16][earlier] = starting[i];
    }
}

// The sum of `value` over the lanes before this one, or if `BACKWARDS` over those after it.
template <bool BACKWARDS = false>
DEVICE float sum_of_earlier_lanes(float value) {
    const auto from = [&](float sum, int distance) {
        const int source = BACKWARDS ? lane() + distance : lane() - distance;
        const float theirs = __shfl_sync(ALL_LANES, sum, source);
        return source >= 0 && source < 32 ? theirs : 0.0f;
    };
    UNROLL for (int distance = 1; distance < 32; distance *= 2) value += from(value, distance);
    return from(value, 1);
}

// A token's decay is a part of every decay that starts before it, and ends at it or later. One warp
// calls this, and a lane takes two tokens.
DEVICE void write_gates(const Chunk& chunk, const Shares& shares, const Gradients& gradients) {
    const Gates gates[2] = {{chunk, 2 * lane()}, {chunk, 2 * lane() + 1}};
    Floats<2> ending, written, sums = {};
    UNROLL for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane() + i;
        ending[i] = shares.ending[0][token] + shares.ending[1][token];
        for (const auto& starting : shares.starting) ending[i] -= starting[token];
        written[i] = shares.written[0][token] + shares.written[1][token];
    }
    float common = sum_of_earlier_lanes<true>(ending[0] + ending[1]) + ending[1] +
                   sum_of_earlier_lanes(written[0] + written[1]);
    for (const float carried : shares.carried) common += carried;
    UNROLL for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane() + i;
        if (token >= chunk.tokens()) continue;
        const float of_log_decay = common + (i == 0 ? ending[0] : written[0]);
        store_one(gradients.of_gates, chunk.gate(token, 0), shares.strengths[token] * gates[i].rest);
        store_one(gradients.of_gates, chunk.gate(token, 1), of_log_decay * gates[i].slope);
        sums[0] += of_log_decay * gates[i].log_decay, sums[1] += of_log_decay * gates[i].slope;
    }
    sums = reduce(sums, 32, Add{});
    const Problem& problem = chunk.problem;
    const u64 slots = (u64)problem.batch * problem.chunks() * problem.value_heads;
    if (lane() < 2) gradients.partials[lane() * slots + chunk.slot()] = lane() ? sums[1] : sums[0];
}

// Takes out of a gradient the part that would only change the stored vector's length, and writes it.
DEVICE void write_directions(Fragment<SIDE>& sums, Matrix<CHUNK, KEY>& stored, const float* norms,
                             float length, float (&shares)[2][CHUNK], const Rows& out) {
    const auto own = Left<SIDE>::read(stored.from(top(), side() * SIDE));
    Floats<2> along = {};
    sums.for_each([&](float& sum, int half, int column) {
        along[half] = fmaf(sum, own.at(half, column), along[half]);
    });
    publish(along, shares[side()]);
    __syncthreads();
    UNROLL for (int half = 0; half < 2; ++half) {
        const int token = top() + lane_row(half);
        const float inverse = norms[token] / length;
        along[half] = (shares[0][token] + shares[1][token]) * inverse * inverse;
    }
    Left<SIDE>::of([&](int half, int column) {
        return fmaf(-along[half], own.at(half, column), sums.at(half, column));
    }).store(out.from_column(side() * SIDE), top());
}

struct Job {
    const Problem& problem;
    const Gradients& gradients;
    Memory& memory;
    Chunk chunk;
    // The stages that have been used.
    u32 turn = 0;

    // Starts loading what `head` needs at value element `first`. Past its last, that is its queries
    // and keys.
    DEVICE void start_load(u32 head, u32 first) const {
        const Chunk chunk = {problem, this->chunk.index, head};
        Stage& stage = memory.stages[turn % 2];
        if (first >= problem.value_dim) {
            stage.directions.queries.start_load<THREADS>(chunk.queries(problem.qkv));
            stage.directions.keys.start_load<THREADS>(chunk.keys(problem.qkv));
            return;
        }
        if (first == 0) memory.factors[head % 2].start_load<THREADS>(problem.factors[chunk.slot()]);
        const u64 by_key = chunk.blocked(first, KEY), by_token = chunk.blocked(first, CHUNK);
        Values& slice = stage.values;
        slice.states.start_load_blocked<THREADS>(gradients.states + by_key);
        slice.of_states.start_load_blocked<THREADS>(gradients.of_states + by_key);
        slice.updates.start_load_blocked<THREADS>(gradients.updates + by_token);
        slice.of_drafts.start_load_blocked<THREADS>(gradients.of_drafts + by_token);
        slice.of_outputs.start_load<THREADS>(chunk.outputs(gradients.of_out).from_column(first));
    }

    // Waits for the stage that is being loaded. The other one is then free.
    DEVICE Stage& next_stage() {
        finish_copies();
        __syncthreads();
        return memory.stages[turn++ % 2];
    }

    DEVICE void run() {
        Totals totals;
        const u32 last = chunk.head + problem.group() - 1;
        __syncthreads();
        start_load(chunk.head, 0);
        DO_NOT_UNROLL for (;; ++chunk.head) {
            const Factors& factors = memory.factors[chunk.head % 2];
            Head head;
            DO_NOT_UNROLL for (u32 first = 0; first < problem.value_dim; first += SLICE) {
                Values& slice = next_stage().values;
                start_load(chunk.head, first + SLICE);
                head.add(slice, factors, chunk.values(gradients.of_qkv).from_column(first));
            }
            Directions& own = next_stage().directions;
            if (chunk.head < last) start_load(chunk.head + 1, 0);
            const Floats<2> ending = totals.add_states(head, own, factors, memory.shares);
            find_squares(head, memory, own, factors, ending);
            __syncthreads();
            if (threadIdx.x < 32) write_gates(chunk, memory.shares, gradients);
            totals.add_squares(memory, own);
            if (chunk.head < last) continue;
            write_directions(totals.of_queries, own.queries, factors.query_norm, problem.query_scale,
                             memory.shares.along[0], chunk.queries(gradients.of_qkv));
            write_directions(totals.of_keys, own.keys, factors.key_norm, 1.0f,
                             memory.shares.along[1], chunk.keys(gradients.of_qkv));
            return;
        }
    }
};

KERNEL(THREADS, 1)
gradients(const __grid_constant__ Problem problem, const __grid_constant__ Gradients buffers) {
    follow_previous_kernel();
    Memory& memory = block_memory<Memory>(problem.block_memory);
    const u32 jobs = problem.batch * problem.chunks() * problem.key_heads;
    for (u32 job = blockIdx.x; job < jobs; job += gridDim.x) {
        const u32 first_head = job % problem.key_heads * problem.group();
        Job{problem, buffers, memory, {problem, job / problem.key_heads, first_head}}.run();
    }
}
