// The router's choices with their gradient, the sorting of the choices by expert, and each token's
// sum of its rows.
#include "common.cuh"

constexpr int N = VECTOR<T>, WARPS = THREADS / 32;

struct Router {
    const T* logits;
    const int* lengths;
    u64 tokens;
    u32 sequence, experts, top_k;
    bool renormalizes;
};

// A warp's token. Lane `j` has its choice number `j`.
struct Token {
    const Router& router;
    const u64 index = thread_in_grid() / 32;
    const u32 lane = threadIdx.x % 32;
    float shift, total;

    DEVICE explicit Token(const Router& router) : router(router) {}

    DEVICE u64 row() const { return index / router.sequence; }
    DEVICE u64 place() const { return index * router.top_k + lane; }
    DEVICE bool has_choice() const { return lane < router.top_k; }
    DEVICE float logit(u32 expert) const {
        return load_one(router.logits, index * router.experts + expert);
    }

    DEVICE u32 length() const {
        return router.lengths ? min((u32)max(router.lengths[row()], 0), router.sequence)
                              : router.sequence;
    }
    DEVICE bool is_padding() const { return index % router.sequence >= length(); }
    DEVICE float balance_factor() const { return (float)router.experts / length() / length(); }

    // Combines `value(expert)` over all experts.
    template <class Combine, class Value>
    DEVICE float over_experts(float start, Combine combine, Value value) const {
        for (u32 expert = lane; expert < router.experts; expert += 32) {
            start = combine(start, value(expert));
        }
        return reduce(start, 32, combine);
    }

    // Comes before the next three.
    DEVICE void normalize() {
        shift = softmax_shift(
            over_experts(-INFINITE, Larger{}, [&](u32 expert) { return logit(expert); }));
        total = over_experts(0.0f, Add{}, [&](u32 expert) { return expf(logit(expert) - shift); });
    }

    DEVICE float probability(u32 expert) const { return expf(logit(expert) - shift) / total; }

    DEVICE float weight(u32 choice) const {
        const float own = has_choice() ? probability(choice) : 0.0f, chosen = reduce(own, 32, Add{});
        return router.renormalizes ? own / chosen : own;
    }

    DEVICE float mean_load(const float* loads) const {
        const float* own = loads + row() * router.experts;
        return over_experts(0.0f, Add{}, [&](u32 expert) { return own[expert] * probability(expert); });
    }

    // Integers in the order in which experts are chosen, with one zero and one NaN.
    DEVICE u64 priority(u32 expert) const {
        const float value = logit(expert) + 0.0f;
        const u32 bits = __float_as_uint(value);
        return (u64)(value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (~expert - 1);
    }
};

KERNEL(THREADS) choose(Router router, int* choices, float* weights) {
    follow_previous_kernel();
    Token token(router);
    if (token.index >= router.tokens) return;
    int choice = -1;
    float weight = 0.0f;
    if (!token.is_padding()) {
        u64 last = ~0ull;
        for (u32 turn = 0; turn < router.top_k; ++turn) {
            u64 best = 0;
            for (u32 expert = token.lane; expert < router.experts; expert += 32) {
                const u64 priority = token.priority(expert);
                if (priority < last) best = max(best, priority);
            }
            const u32 high = __reduce_max_sync(ALL_LANES, u32(best >> 32));
            const u32 low = __reduce_max_sync(ALL_LANES, best >> 32 == high ? (u32)best : 0u);
            last = (u64)high << 32 | low;
            if (token.lane == turn) choice = ~(low + 1);
        }
        token.normalize();
        weight = token.weight(choice);
    }
    if (token.has_choice()) choices[token.place()] = choice, weights[token.place()] = weight;
}

// A block takes a sequence.
KERNEL(MOST_EXPERTS) count_loads(Router router, const int* choices, float* loads) {
    follow_previous_kernel();
    __shared__ u32 counts[MOST_EXPERTS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    const u64 len = (u64)router.sequence * router.top_k;
    _Pragma("unroll 8") for (u64 at = threadIdx.x; at < len; at += MOST_EXPERTS) {
        const u32 expert = choices[blockIdx.x * len + at];
        if (expert < router.experts) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    if (threadIdx.x < router.experts) {
        loads[(u64)blockIdx.x * router.experts + threadIdx.x] = counts[threadIdx.x];
    }
}

KERNEL(THREADS) balance(Router router, const float* loads, float* terms) {
    follow_previous_kernel();
    Token token(router);
    if (token.index >= router.tokens) return;
    token.normalize();
    const float term = token.is_padding() ? 0.0f : token.balance_factor() * token.mean_load(loads);
    if (token.lane == 0) terms[token.index] = term;
}

KERNEL(THREADS) route_backward(Router router, const int* choices, const float* loads,
                               const float* gradients, float balance_gradient, T* out) {
    follow_previous_kernel();
    Token token(router);
    if (token.index >= router.tokens) return;
    token.normalize();
    const u32 choice = token.has_choice() ? min((u32)choices[token.place()], router.experts - 1) : 0;
    const float gradient = token.has_choice() ? gradients[token.place()] : 0.0f;
    const float weight = token.weight(choice), mean = reduce(weight * gradient, 32, Add{});
    const float shared = router.renormalizes ? 0.0f : mean, own = weight * (gradient - (mean - shared));
    const float factor = balance_gradient * token.balance_factor(), mean_load = token.mean_load(loads);
    const bool is_padding = token.is_padding();
    for (u32 first = 0; first < router.experts; first += 32) {
        const u32 expert = min(first + token.lane, router.experts - 1);
        const float load = loads[token.row() * router.experts + expert];
        float result = token.probability(expert) * (factor * (load - mean_load) - shared);
        for (u32 turn = 0; turn < router.top_k; ++turn) {
            const float term = __shfl_sync(ALL_LANES, own, turn);
            if (__shfl_sync(ALL_LANES, choice, turn) == expert) result += term;
        }
        if (first + token.lane == expert) {
            store_one(out, token.index * router.experts + expert, is_padding ? 0.0f : result);
        }
    }
}

// A counting sort. A warp takes a `CHUNK` of the choices, and has a row of `counts`.
struct Sort {
    const int* choices;
    const float* weights;
    int *offsets, *rows, *tokens;
    float* row_weights;
    u32* counts;
    u32 len, top_k, first_expert, experts, room;

    DEVICE u32 chunk() const { return thread_in_grid() / 32; }
    DEVICE u32 chunks() const { return (len + CHUNK - 1) / CHUNK; }

    // Calls `use(place, turn)` for each of the chunk's choices. Those of an expert take their turns in
    // order, counted on from its entry in `cursors`. A choice of another expert gets the turn -1.
    template <class Use>
    DEVICE void take_turns(u32* cursors, Use use) const {
        const u32 lane = threadIdx.x % 32, start = chunk() * CHUNK + lane;
        u32 chosen[CHUNK / 32];
        UNROLL for (u32 i = 0; i < CHUNK / 32; ++i) {
            chosen[i] = start + 32 * i < len ? choices[start + 32 * i] - first_expert : ~0u;
        }
        UNROLL for (u32 i = 0; i < CHUNK / 32; ++i) {
            const u32 expert = chosen[i], peers = __match_any_sync(ALL_LANES, expert);
            __syncwarp();
            const u32 turn =
                expert < experts ? cursors[expert] + __popc(peers & ((1u << lane) - 1)) : ~0u;
            __syncwarp();
            if (expert < experts && peers >> lane == 1) cursors[expert] = turn + 1;
            if (start + 32 * i < len) use(start + 32 * i, turn);
        }
        __syncwarp();
    }
};

KERNEL(THREADS) count_chunks(Sort sort) {
    follow_previous_kernel();
    __shared__ u32 all[WARPS][MOST_EXPERTS];
    u32* counts = all[threadIdx.x / 32];
    if (sort.chunk() >= sort.chunks()) return;
    for (u32 expert = threadIdx.x % 32; expert < sort.experts; expert += 32) counts[expert] = 0;
    sort.take_turns(counts, [](u32, u32) {});
    for (u32 expert = threadIdx.x % 32; expert < sort.experts; expert += 32) {
        sort.counts[(u64)sort.chunk() * sort.experts + expert] = counts[expert];
    }
}

// Turns each count into the sum of the earlier chunks', and writes the offsets. One block does it, in
// which several threads share an expert's chunks.
KERNEL(MOST_EXPERTS) find_offsets(Sort sort) {
    follow_previous_kernel();
    __shared__ u32 sums[MOST_EXPERTS], totals[MOST_EXPERTS];
    const u32 experts = max(sort.experts, 1u), parts = MOST_EXPERTS / experts;
    const u32 expert = threadIdx.x % experts, part = threadIdx.x / experts;
    const u32 share = sort.experts ? (sort.chunks() + parts - 1) / parts : 0;
    const u32 first = min(part * share, sort.chunks()), end = min(first + share, sort.chunks());
    u32 sum = 0;
    _Pragma("unroll 8") for (u32 chunk = first; chunk < end; ++chunk) sum += sort.counts[(u64)chunk * experts + expert];
    sums[threadIdx.x] = sum;
    __syncthreads();
    u32 before = 0;
    for (u32 earlier = 0; earlier < part; ++earlier) before += sums[earlier * experts + expert];
    if (part == parts - 1) totals[expert] = before + sum;
    for (u32 chunk = first; chunk < end; ++chunk) {
        u32& count = sort.counts[(u64)chunk * experts + expert];
        const u32 own = count;
        count = before;
        before += own;
    }
    __syncthreads();
    for (u32 bound = threadIdx.x; bound <= sort.experts; bound += MOST_EXPERTS) {
        u32 offset = 0;
        for (u32 earlier = 0; earlier < bound; ++earlier) offset += totals[earlier];
        sort.offsets[bound] = min(offset, sort.room);
    }
}

KERNEL(THREADS) place_choices(Sort sort) {
    follow_previous_kernel();
    __shared__ u32 all[WARPS][MOST_EXPERTS];
    u32* cursors = all[threadIdx.x / 32];
    for (u64 row = sort.offsets[sort.experts] + thread_in_grid(); row < sort.room;
         row += gridDim.x * THREADS) {
        sort.tokens[row] = -1, sort.row_weights[row] = 0.0f;
    }
    if (sort.chunk() >= sort.chunks()) return;
    for (u32 expert = threadIdx.x % 32; expert < sort.experts; expert += 32) {
        cursors[expert] = sort.offsets[expert] + sort.counts[(u64)sort.chunk() * sort.experts + expert];
    }
    sort.take_turns(cursors, [&](u32 place, u32 row) {
        sort.rows[place] = row < sort.room ? (int)row : -1;
        if (row < sort.room) {
            sort.tokens[row] = place / sort.top_k, sort.row_weights[row] = sort.weights[place];
        }
    });
}

// A thread takes a run of one token's columns.
KERNEL(THREADS) sum_choices(const T* input, const int* rows, T* out, u64 tokens, u32 top_k,
                            u32 width, u64 height, bool whole) {
    follow_previous_kernel();
    constexpr int AT_ONCE = 4;
    const u32 runs = (width + N - 1) / N, column = thread_in_grid() % runs * N;
    const u64 token = thread_in_grid() / runs;
    if (token >= tokens) return;
    const int count = remaining<N>(column, width);
    Floats<N> sums = {};
    for (u32 first = 0; first < top_k; first += AT_ONCE) {
        Packed<T> loaded[AT_ONCE];
        UNROLL for (u32 j = 0; j < AT_ONCE; ++j) {
            const u64 row = first + j < top_k ? rows[token * top_k + first + j] : -1;
            loaded[j] = Run<N>{row * width + column, row < height ? count : 0, whole}.load(input);
        }
        UNROLL for (int j = 0; j < AT_ONCE; ++j) {
            UNROLL for (int i = 0; i < N; ++i) sums[i] += loaded[j][i];
        }
    }
    Run<N>{token * width + column, count, whole}.store(out, pack<T>(sums));
}
