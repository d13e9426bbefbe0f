// What cuDNN needs to find documents that lie end to end. THREADS and MOST_DOCUMENTS are defined.

typedef long long i64;

// A sequence's first token starts a document whatever its position says, and so does the batch's end.
__device__ bool starts_document(const int* positions, unsigned token, unsigned sequence) {
    return token % sequence == 0 || positions[token] == 0;
}

// The sum of `value` over the block's earlier threads.
__device__ unsigned sum_before(unsigned value) {
    __shared__ unsigned warp_sums[THREADS / 32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    unsigned sum = value;
    for (unsigned distance = 1; distance < 32; distance *= 2) {
        const unsigned earlier = __shfl_up_sync(0xffffffff, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    for (unsigned other = 0; other < warp; ++other) sum += warp_sums[other];
    return sum - value;
}

struct Starts {
    i64* tables[3];
    i64 widths[3];
};

// One block describes `count` documents from number `first` on, counting only those of two tokens or
// more. Those past the last are empty.
extern "C" __global__ void __launch_bounds__(THREADS) locate_documents(
    const int* positions, unsigned tokens, unsigned sequence, unsigned first, unsigned count,
    unsigned longest, int* lengths, Starts starts) {
    __shared__ unsigned first_tokens[MOST_DOCUMENTS + 1], end_tokens[MOST_DOCUMENTS + 1];
    if (threadIdx.x <= count) first_tokens[threadIdx.x] = end_tokens[threadIdx.x] = tokens;

    // A counted document's first token is a start before none, and its last is none before a start.
    const auto starts_at = [&](unsigned token) { return starts_document(positions, token, sequence); };
    const unsigned share = (tokens + THREADS - 1) / THREADS;
    const unsigned begin = min(threadIdx.x * share, tokens), end = min(begin + share, tokens);
    unsigned found = 0;
    for (unsigned token = begin; token < end; ++token) found += starts_at(token) && !starts_at(token + 1);
    unsigned begun = sum_before(found);
    for (unsigned token = begin; token < end; ++token) {
        const bool is_first = starts_at(token);
        if (is_first == starts_at(token + 1)) continue;
        begun += is_first;
        if (begun <= first || begun - 1 - first > count) continue;
        if (is_first) first_tokens[begun - 1 - first] = token;
        else end_tokens[begun - 1 - first] = token + 1;
    }
    __syncthreads();

    if (threadIdx.x > count) return;
    const unsigned start = first_tokens[threadIdx.x];
    if (threadIdx.x < count) lengths[threadIdx.x] = min(end_tokens[threadIdx.x] - start, longest);
#pragma unroll
    for (int table = 0; table < 3; ++table) starts.tables[table][threadIdx.x] = start * starts.widths[table];
}

// Copies `len` log-sum-exps between `[tokens, heads]` and some heads of `[batch, all_heads, sequence]`.
extern "C" __global__ void move_log_sum_exp(
    float* by_head, float* by_token, i64 len, i64 sequence, i64 heads, i64 all_heads, bool to_head) {
    const i64 index = blockIdx.x * (i64)blockDim.x + threadIdx.x;
    if (index >= len) return;
    const i64 head = index % heads, token = index / heads;
    float& kept = by_head[(token / sequence * all_heads + head) * sequence + token % sequence];
    if (to_head) {
        kept = by_token[index];
    } else {
        by_token[index] = kept;
    }
}

// Copies `len` log-sum-exps between `[documents, heads, longest]` and `[batch, heads, sequence]`.
// `starts` is the table for `[tokens, heads]`.
extern "C" __global__ void move_padded_log_sum_exp(
    float* by_head, float* by_document, const int* lengths, const i64* starts, i64 len, i64 sequence,
    i64 heads, i64 longest, bool to_head) {
    const i64 index = blockIdx.x * (i64)blockDim.x + threadIdx.x;
    if (index >= len) return;
    const i64 offset = index % longest, head = index / longest % heads, document = index / longest / heads;
    const i64 token = starts[document] / heads + offset;
    const i64 kept = (token / sequence * heads + head) * sequence + token % sequence;
    const bool is_real = offset < lengths[document];
    if (!to_head) {
        by_document[index] = is_real ? by_head[kept] : 0.0f;
    } else if (is_real) {
        by_head[kept] = by_document[index];
    }
}
