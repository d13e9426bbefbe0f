// General attention, for what cuDNN refuses: dropout, a bias, `f32`, and any head size.
//
// A block owns a tile of one head's tokens and walks over the tiles on the other side, so nothing
// is summed across blocks. The backward therefore runs twice: owning queries, then owning keys. A
// head larger than `SLICE` takes a block for each slice of its output, each making the scores anew.
#include "philox.cuh"
#include "tiles.cuh"

struct Problem {
    T *qkv, *out;
    // `[batch, heads, sequence]`.
    float* log_sum_exp;
    const int* positions;
    const float* bias;
    // Elements between two sequences' biases, and between their dropout masks.
    u64 bias_stride, sample_stride;
    // With a threshold of zero it keeps everything, and is never drawn.
    Mask mask;
    int sequence, heads, kv_heads, head_dim;
    // The most keys that a causal query sees.
    int window;
    float scale;
    bool causal, whole;

    DEVICE int tiles() const { return (sequence - 1) / TILE + 1; }
    DEVICE int slices() const { return (head_dim - 1) / SLICE + 1; }
    DEVICE int group() const { return heads / kv_heads; }

    DEVICE Head head_in(T* buffer, int width, u64 sample, int head) const {
        const u64 stride = (u64)width * head_dim;
        T* first = buffer + sample * sequence * stride + (u64)head * head_dim;
        return {first, stride, sequence, head_dim, whole};
    }
    // In a buffer shaped like `qkv`.
    DEVICE Head queries(T* merged, u64 sample, int head) const {
        return head_in(merged, heads + 2 * kv_heads, sample, head);
    }
    DEVICE Head keys(T* merged, u64 sample, int head) const {
        return queries(merged, sample, heads + head / group());
    }
    DEVICE Head values(T* merged, u64 sample, int head) const {
        return queries(merged, sample, heads + kv_heads + head / group());
    }
    // In a buffer shaped like `out`.
    DEVICE Head outputs(T* buffer, u64 sample, int head) const {
        return head_in(buffer, heads, sample, head);
    }
    // Where a head starts in a buffer shaped like `log_sum_exp`.
    DEVICE u64 statistics(u64 sample, int head) const { return (sample * heads + head) * sequence; }
};

// A block's tile, and the range of tokens on the other side that it may meet. Under a causal mask
// the longest walks come first.
template <bool OWNS_KEYS>
struct Walk {
    u64 sample;
    // For keys, the first query head of their group.
    int head;
    int own, begin, end;

    DEVICE explicit Walk(const Problem& problem) {
        const u32 tiles = problem.tiles(), tile = blockIdx.x % tiles;
        const u32 heads = OWNS_KEYS ? problem.kv_heads : problem.heads;
        sample = blockIdx.x / tiles / heads;
        head = blockIdx.x / tiles % heads * (OWNS_KEYS ? problem.group() : 1);
        own = (OWNS_KEYS ? tile : tiles - 1 - tile) * TILE;
        begin = 0;
        end = problem.sequence;
        if (problem.causal) {
            begin = OWNS_KEYS ? own : max(own - problem.window + 1, 0) / TILE * TILE;
            end = min(end, own + TILE + (OWNS_KEYS ? problem.window - 1 : 0));
        }
    }
};

// For each query of a tile, a bit for each key of a tile.
struct PairBits {
    u32 words[2][TILE];

    // A thread makes the bits of one query for half of the keys.
    DEVICE u32& own_word() { return words[threadIdx.x / TILE][threadIdx.x % TILE]; }

    // The bit for an element of a fragment whose rows are keys or queries.
    template <bool OWNS_KEYS>
    DEVICE bool has(int half, int column) const {
        if (OWNS_KEYS) {
            return words[warp_row() / 32][own_column() + column] >> own_row(0) % 32 & 1 << 8 * half;
        }
        return words[column / 32][own_row(half)] >> own_column() & 1u << column % 32;
    }
};

__shared__ PairBits visible, kept;

// A tile of queries and a tile of keys.
template <bool OWNS_KEYS>
struct Meeting {
    const Problem& problem;
    u64 sample;
    int head, first_query, first_key;

    DEVICE Meeting(const Problem& problem, const Walk<OWNS_KEYS>& walk, int head, int other)
        : problem(problem), sample(walk.sample), head(head),
          first_query(OWNS_KEYS ? other : walk.own), first_key(OWNS_KEYS ? walk.own : other) {}

    DEVICE int word_query() const { return first_query + threadIdx.x % TILE; }
    DEVICE int word_key() const { return first_key + threadIdx.x / TILE * 32; }

    DEVICE u32 visible_word() const {
        const int query = word_query();
        if (query >= problem.sequence) return 0;
        int reach = problem.window - 1;
        if (problem.positions) {
            reach = max(min(reach, problem.positions[sample * problem.sequence + query]), 0);
        }
        const auto keys_below = [&](int key) {
            return (u32)((1ull << min(max(key - word_key(), 0), 32)) - 1);
        };
        if (!problem.causal) return keys_below(problem.sequence);
        return keys_below(query + 1) & ~keys_below(query - reach);
    }

    // Says whether any query sees any key, once all threads are done with the last meeting.
    DEVICE bool begin() const {
        const u32 word = visible_word();
        if (!__syncthreads_or(word != 0)) return false;
        visible.own_word() = word;
        return true;
    }

    DEVICE void draw_mask() const {
        if (problem.mask.threshold == 0 || visible.own_word() == 0) return;
        const u64 row = (u64)head * problem.sequence + word_query();
        const u64 first = sample * problem.sample_stride + row * problem.sequence + word_key();
        kept.own_word() = problem.mask.template kept<32>(first);
    }

    // Calls `load(slice)` and then `multiply()` for each slice of the head, ending with the block's
    // own. The mask is drawn while the first loads are under way.
    template <class Load, class Multiply>
    DEVICE void over_slices(int last, Load load, Multiply multiply) const {
        const int slices = problem.slices();
        DO_NOT_UNROLL for (int turn = 1; turn <= slices; ++turn) {
            if (turn > 1) __syncthreads();
            load(last + turn - (last + turn < slices ? 0 : slices));
            if (turn == 1) draw_mask();
            finish_copies();
            __syncthreads();
            multiply();
        }
    }

    // Turns products into scores, with minus infinity for hidden keys.
    DEVICE void finish_scores(Fragment<TILE>& scores) const {
        scores.for_each([&](float& score, int half, int column) {
            score = visible.has<OWNS_KEYS>(half, column) ? score * problem.scale : -INFINITE;
        });
        if (!problem.bias) return;
        const float* bias = problem.bias + sample * problem.bias_stride +
                            (u64)first_query * problem.sequence + first_key;
        u32 stride = problem.sequence;
        forget_origin(stride);
        scores.for_each([&](float& score, int half, int column) {
            const u64 row = own_row(half), other = own_column() + column;
            const u64 index = OWNS_KEYS ? other * stride + row : row * stride + other;
            if (visible.has<OWNS_KEYS>(half, column)) score += bias[index];
        });
    }

    // Zeroes the dropped elements. The caller scales the others.
    DEVICE void drop(Fragment<TILE>& weights) const {
        if (problem.mask.threshold == 0) return;
        weights.for_each([&](float& weight, int half, int column) {
            if (!kept.has<OWNS_KEYS>(half, column)) weight = 0.0f;
        });
    }
};

// As many blocks as fit a multiprocessor without spilling.
constexpr int FORWARD_BLOCKS = SLICE * sizeof(T) <= 128 ? 4 : 2;
constexpr int BACKWARD_BLOCKS = SLICE * sizeof(T) <= 128 ? 3 : 2;

KERNEL(TILE_THREADS, FORWARD_BLOCKS) attention(Problem problem) {
    follow_previous_kernel();
    const Walk<false> walk(problem);
    const Tile queries(0), keys(1), values(2);
    const Head query_head = problem.queries(problem.qkv, walk.sample, walk.head);
    Softmax softmax;
    Fragment<SLICE> mixed;
    bool holds_own = false;
    for (int other = walk.begin; other < walk.end; other += TILE) {
        const Meeting<false> meeting(problem, walk, walk.head, other);
        if (!meeting.begin()) continue;
        Fragment<TILE> scores;
        values.start_load(problem.values(problem.qkv, walk.sample, walk.head), other, blockIdx.y);
        const auto load = [&](int slice) {
            if (!holds_own) queries.start_load(query_head, walk.own, slice);
            keys.start_load(problem.keys(problem.qkv, walk.sample, walk.head), other, slice);
        };
        // All slices of the output sum their scores in one order, and so share one softmax.
        meeting.over_slices(0, load, [&] { multiply_rows(scores, queries, keys); });
        holds_own = problem.slices() == 1;
        meeting.finish_scores(scores);
        softmax.absorb(scores, mixed);
        meeting.drop(scores);
        multiply_weights(mixed, scores, values);
    }

    const Floats<2> sums = reduce(softmax.sums, 4, Add{});
    Floats<2> factors;
    UNROLL for (int half = 0; half < 2; ++half) {
        factors[half] = sums[half] == 0.0f ? 0.0f : problem.mask.scale / sums[half];
        const int query = walk.own + own_row(half);
        if (blockIdx.y == 0 && own_column() == 0 && query < problem.sequence) {
            problem.log_sum_exp[problem.statistics(walk.sample, walk.head) + query] =
                softmax.largest[half] + logf(sums[half]);
        }
    }
    const Head out = problem.outputs(problem.out, walk.sample, walk.head);
    out.store(walk.own, blockIdx.y, mixed, factors);
}

struct Gradients {
    T *of_out, *of_qkv;
    // Each query's `sum(of_out * out)`, laid out like `log_sum_exp`.
    float* projections;
};

// What the backward needs to know of each query in a tile.
__shared__ float shifts[TILE], projections[TILE];

// Finds the projections of the block's own queries, for itself and for the keys' blocks.
DEVICE void project(const Problem& problem, const Gradients& gradients, const Walk<false>& walk) {
    const Head out = problem.outputs(problem.out, walk.sample, walk.head);
    const Head of_out = problem.outputs(gradients.of_out, walk.sample, walk.head);
    const int row = threadIdx.x / 2, query = walk.own + row;
    float sum = 0.0f;
    for (int column = threadIdx.x % 2 * N; column < problem.head_dim; column += 2 * N) {
        const Run<N> run = out.run(query, column);
        const Packed<T> x = run.load(out.first), y = run.load(of_out.first);
        UNROLL for (int i = 0; i < N; ++i) sum = fmaf(x[i], y[i], sum);
    }
    sum = reduce(sum, 2, Add{});
    if (threadIdx.x % 2) return;
    const u64 index = problem.statistics(walk.sample, walk.head) + query;
    const bool present = query < problem.sequence;
    projections[row] = sum;
    shifts[row] = present ? softmax_shift(problem.log_sum_exp[index]) : 0.0f;
    if (present && blockIdx.y == 0) gradients.projections[index] = sum;
}

DEVICE void load_statistics(const Problem& problem, const Gradients& gradients, u64 sample,
                            int head, int first_query) {
    if (threadIdx.x >= TILE) return;
    const int query = first_query + threadIdx.x;
    const u64 index = problem.statistics(sample, head) + query;
    const bool present = query < problem.sequence;
    projections[threadIdx.x] = present ? gradients.projections[index] : 0.0f;
    shifts[threadIdx.x] = present ? softmax_shift(problem.log_sum_exp[index]) : 0.0f;
}

// Turns products into the softmax's weights, and the gradient of the kept weights into the scores'.
template <bool OWNS_KEYS>
DEVICE void differentiate(const Meeting<OWNS_KEYS>& meeting, Fragment<TILE>& weights,
                          Fragment<TILE>& slopes) {
    meeting.finish_scores(weights);
    meeting.drop(slopes);
    weights.for_each([&](float& weight, int half, int column) {
        const int query = OWNS_KEYS ? own_column() + column : own_row(half);
        weight = fast_exp(weight - shifts[query]);
        float& slope = slopes.at(half, column);
        slope = weight * fmaf(slope, meeting.problem.mask.scale, -projections[query]);
    });
}

template <bool OWNS_KEYS>
DEVICE void backward(const Problem& problem, const Gradients& gradients) {
    const Walk<OWNS_KEYS> walk(problem);
    const u64 sample = walk.sample;
    const Tile queries(0), of_outs(1), keys(2), values(3);
    if constexpr (!OWNS_KEYS) project(problem, gradients, walk);
    Fragment<SLICE> of_own, of_values;
    bool holds_own = false;
    for (int head = walk.head; head < walk.head + (OWNS_KEYS ? problem.group() : 1); ++head) {
        for (int other = walk.begin; other < walk.end; other += TILE) {
            const Meeting<OWNS_KEYS> meeting(problem, walk, head, other);
            if (!meeting.begin()) continue;
            Fragment<TILE> weights, slopes;
            const int query = meeting.first_query, key = meeting.first_key;
            const auto load = [&](int slice) {
                if (OWNS_KEYS || !holds_own) {
                    queries.start_load(problem.queries(problem.qkv, sample, head), query, slice);
                    const Head of_out = problem.outputs(gradients.of_out, sample, head);
                    of_outs.start_load(of_out, query, slice);
                }
                if (!OWNS_KEYS || !holds_own) {
                    keys.start_load(problem.keys(problem.qkv, sample, walk.head), key, slice);
                    values.start_load(problem.values(problem.qkv, sample, walk.head), key, slice);
                }
                if (OWNS_KEYS) load_statistics(problem, gradients, sample, head, other);
            };
            meeting.over_slices(blockIdx.y, load, [&] {
                multiply_rows(weights, OWNS_KEYS ? keys : queries, OWNS_KEYS ? queries : keys);
                multiply_rows(slopes, OWNS_KEYS ? values : of_outs, OWNS_KEYS ? of_outs : values);
            });
            holds_own = problem.slices() == 1;
            differentiate(meeting, weights, slopes);
            multiply_weights(of_own, slopes, OWNS_KEYS ? queries : keys);
            if (OWNS_KEYS) {
                meeting.drop(weights);
                multiply_weights(of_values, weights, of_outs);
            }
        }
    }

    const auto write = [&](const Head& head, Fragment<SLICE>& sums, float factor) {
        head.store(walk.own, blockIdx.y, sums, {{factor, factor}});
    };
    if (OWNS_KEYS) {
        write(problem.keys(gradients.of_qkv, sample, walk.head), of_own, problem.scale);
        write(problem.values(gradients.of_qkv, sample, walk.head), of_values, problem.mask.scale);
    } else {
        write(problem.queries(gradients.of_qkv, sample, walk.head), of_own, problem.scale);
    }
}

KERNEL(TILE_THREADS, BACKWARD_BLOCKS)
attention_backward_queries(Problem problem, Gradients gradients) {
    follow_previous_kernel();
    backward<false>(problem, gradients);
}

KERNEL(TILE_THREADS, 2) attention_backward_keys(Problem problem, Gradients gradients) {
    follow_previous_kernel();
    backward<true>(problem, gradients);
}
