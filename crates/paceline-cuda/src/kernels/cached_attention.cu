// Attention of a sequence's new tokens to its key-value cache.
//
// A block owns a tile of the queries that share one key head, counted by token and then by query
// head, so a single new token reads the cache once for the whole group. Where that makes too few
// blocks, the keys are split among several, and `join_splits` weighs their results (flash
// decoding). A head larger than `SLICE` takes a block for each slice of its output.
#include "tiles.cuh"

struct Problem {
    T *qkv, *cache, *out;
    // With several splits, each one's result and log-sum-exp: `[splits, sequence, heads, ..]`.
    float *partials, *log_sum_exp;
    int past, sequence, heads, kv_heads, head_dim;
    // The most keys that a query sees.
    int window;
    int splits;
    float scale;
    bool whole;

    DEVICE int group() const { return heads / kv_heads; }
    DEVICE int slices() const { return (head_dim - 1) / SLICE + 1; }
    // The queries of one key head, and of all.
    DEVICE int rows() const { return sequence * group(); }
    DEVICE u64 queries() const { return (u64)sequence * heads; }

    // One of the cache's heads, which are the keys' and then the values'.
    DEVICE Head cached(int head) const {
        const u64 stride = 2ull * kv_heads * head_dim;
        return {cache + (u64)head * head_dim, stride, past + sequence, head_dim, whole};
    }
};

// A block's tile of queries, and its split of the keys that they see.
struct Queries {
    const Problem& problem;
    int kv_head, first_row, begin, end;

    DEVICE explicit Queries(const Problem& problem) : problem(problem) {
        kv_head = blockIdx.x % problem.kv_heads;
        // The longest walks come first.
        first_row = (gridDim.x - 1 - blockIdx.x) / problem.kv_heads * TILE;
        const int first_key = max(position(0) - problem.window + 1, 0);
        const int last_key = position(min(TILE, problem.rows() - first_row) - 1);
        const int keys_per_split = ((last_key - first_key) / TILE / problem.splits + 1) * TILE;
        begin = first_key + blockIdx.z * keys_per_split;
        end = min(begin + keys_per_split, last_key + 1);
    }

    DEVICE bool has(int row) const { return first_row + row < problem.rows(); }
    DEVICE int token(int row) const { return (first_row + row) / problem.group(); }
    DEVICE int position(int row) const { return problem.past + token(row); }

    // Which head a query is in a buffer that has `width` heads for each new token.
    DEVICE u64 index(int row, int width) const {
        const int head = kv_head * problem.group() + (first_row + row) % problem.group();
        return (u64)token(row) * width + head;
    }

    DEVICE void load(Tile tile, int slice) const {
        constexpr int RUNS = SLICE / N;
        DO_NOT_UNROLL for (int at = threadIdx.x; at < TILE * RUNS; at += TILE_THREADS) {
            const int row = at / RUNS, column = slice * SLICE + at % RUNS * N;
            const u64 head = index(row, problem.heads + 2 * problem.kv_heads);
            const Run<N> run = {head * problem.head_dim + column,
                                has(row) ? problem.head_dim - column : 0, problem.whole};
            *(Packed<T>*)tile.at(row, at % RUNS * N) = run.load(problem.qkv);
        }
    }

    // Turns products into scores, with minus infinity for hidden keys.
    DEVICE void finish_scores(Fragment<TILE>& scores, int first_key) const {
        const int positions[2] = {position(own_row(0)), position(own_row(1))};
        scores.for_each([&](float& score, int half, int column) {
            const int distance = positions[half] - (first_key + own_column() + column);
            score = distance >= 0 && distance < problem.window ? score * problem.scale : -INFINITE;
        });
    }

    // Writes the block's slice of the heads to `out`, which is shaped like the problem's.
    template <class Element>
    DEVICE void store(Element* out, Fragment<SLICE>& mixed, Floats<2> sums) const {
        UNROLL for (int half = 0; half < 2; ++half) {
            if (!has(own_row(half))) continue;
            const u64 head = index(own_row(half), problem.heads);
            const float factor = sums[half] == 0.0f ? 0.0f : 1.0f / sums[half];
            UNROLL for (int column = 0; column < SLICE; column += 8) {
                const int element = blockIdx.y * SLICE + column + own_column();
                const Run<2> run = {head * problem.head_dim + element, problem.head_dim - element,
                                    problem.whole};
                run.store(out, generate<Element, 2>([&](int i) {
                    return mixed.at(half, column + i) * factor;
                }));
            }
        }
    }
};

KERNEL(TILE_THREADS, 2) cached_attention(Problem problem) {
    follow_previous_kernel();
    const Queries own(problem);
    const Tile queries(0), keys(1), values(2);
    Softmax softmax;
    Fragment<SLICE> mixed;
    for (int first_key = own.begin; first_key < own.end; first_key += TILE) {
        Fragment<TILE> scores;
        DO_NOT_UNROLL for (int slice = 0; slice < problem.slices(); ++slice) {
            __syncthreads();
            keys.start_load(problem.cached(own.kv_head), first_key, slice);
            if (slice == 0) {
                values.start_load(problem.cached(problem.kv_heads + own.kv_head), first_key,
                                  blockIdx.y);
            }
            if (first_key == own.begin || problem.slices() > 1) own.load(queries, slice);
            finish_copies();
            __syncthreads();
            multiply_rows(scores, queries, keys);
        }
        own.finish_scores(scores, first_key);
        softmax.absorb(scores, mixed);
        multiply_weights(mixed, scores, values);
    }

    const Floats<2> sums = reduce(softmax.sums, 4, Add{});
    if (problem.splits == 1) return own.store(problem.out, mixed, sums);
    const u64 before = blockIdx.z * problem.queries();
    own.store((f32*)problem.partials + before * problem.head_dim, mixed, sums);
    UNROLL for (int half = 0; half < 2; ++half) {
        if (blockIdx.y == 0 && own_column() == 0 && own.has(own_row(half))) {
            problem.log_sum_exp[before + own.index(own_row(half), problem.heads)] =
                softmax.largest[half] + logf(sums[half]);
        }
    }
}

// A thread for each output element, which takes the splits in order.
KERNEL(THREADS) join_splits(Problem problem) {
    follow_previous_kernel();
    const u64 at = thread_in_grid(), query = at / problem.head_dim, queries = problem.queries();
    if (query >= queries) return;
    const auto log_sum_exp = [&](int split) { return problem.log_sum_exp[split * queries + query]; };
    float largest = -INFINITE, sum = 0.0f, mixed = 0.0f;
    for (int split = 0; split < problem.splits; ++split) {
        largest = max_or_nan(largest, log_sum_exp(split));
    }
    for (int split = 0; split < problem.splits; ++split) {
        const float weight = fast_exp(log_sum_exp(split) - softmax_shift(largest));
        sum += weight;
        mixed = fmaf(weight, problem.partials[split * queries * problem.head_dim + at], mixed);
    }
    store_one(problem.out, at, mixed / sum);
}
