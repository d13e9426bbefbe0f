// What cuDNN needs to find documents that lie end to end. THREADS and MOST_DOCUMENTS are defined.

typedef long long i64;

// A sequence's first token starts a document whatever its position says, so none is longer than a sequence.
__device__ bool starts_document(const int* positions, unsigned token, unsigned sequence) {
    return positions[token] == 0 || token % sequence == 0;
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

// One block describes the `count` documents from number `first` on. Those past the last are empty.
extern "C" __global__ void __launch_bounds__(THREADS) locate_documents(
    const int* positions, unsigned tokens, unsigned sequence, unsigned first, unsigned count, int* lengths,
    Starts starts) {
    __shared__ unsigned first_tokens[MOST_DOCUMENTS + 1];
    if (threadIdx.x <= count) first_tokens[threadIdx.x] = tokens;

    const unsigned share = (tokens + THREADS - 1) / THREADS;
    const unsigned begin = min(threadIdx.x * share, tokens), end = min(begin + share, tokens);
    unsigned found = 0;
    for (unsigned token = begin; token < end; ++token) found += starts_document(positions, token, sequence);
    unsigned document = sum_before(found);
    for (unsigned token = begin; found > 0 && token < end; ++token) {
        if (!starts_document(positions, token, sequence)) continue;
        if (document >= first && document - first <= count) first_tokens[document - first] = token;
        ++document;
    }
    __syncthreads();

    if (threadIdx.x > count) return;
    const unsigned start = first_tokens[threadIdx.x];
    if (threadIdx.x < count) lengths[threadIdx.x] = first_tokens[threadIdx.x + 1] - start;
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
