// Makes the factors, `inverse` and `scores` of every chunk. A job is one chunk of one key head.
#include "delta.cuh"

constexpr int BLOCK = 2 * CHUNK;

struct Memory {
    Matrix<CHUNK, KEY> queries, keys;
    // The matrix to invert, without its diagonal of ones, by column.
    Floats<4> columns[CHUNK][CHUNK / 4 + 1];
    Factors factors;
};

// A thread takes one query or one key.
DEVICE void find_norms(const Problem& problem, Memory& memory) {
    const int token = threadIdx.x % CHUNK;
    const bool is_query = threadIdx.x < CHUNK;
    const auto row = (is_query ? memory.queries : memory.keys).from(token);
    Floats<2> squares = {};
    UNROLL for (int column = 0; column < KEY; column += N) {
        const Packed<T> x = *(const Packed<T>*)row.at(0, column);
        UNROLL for (int i = 0; i < N; ++i) squares[i % 2] = fmaf(x[i], x[i], squares[i % 2]);
    }
    (is_query ? memory.factors.query_norm : memory.factors.key_norm)[token] =
        (is_query ? problem.query_scale : 1.0f) / sqrtf(squares[0] + squares[1] + problem.epsilon);
}

// One warp calls it, and a lane takes two tokens.
DEVICE void find_decays(const Chunk& chunk, Factors& factors) {
    const Gates gates[2] = {{chunk, 2 * lane()}, {chunk, 2 * lane() + 1}};
    const int* positions = chunk.problem.positions;
    int first[2];
    UNROLL for (int i = 0; i < 2; ++i) {
        const int real = min(2 * lane() + i, chunk.tokens() - 1);
        first[i] = positions ? real - max(positions[chunk.first_token() + real], 0) : -1;
    }
    // The sums restart with each document, so that no bit of one depends on another.
    double sums[2] = {gates[0].log_decay, gates[1].log_decay};
    if (first[1] <= 2 * lane()) sums[1] += sums[0];
    const auto earlier = [&](int i, int lanes) {
        const double theirs = __shfl_up_sync(ALL_LANES, sums[1], lanes);
        return 2 * (lane() - lanes) + 1 >= max(first[i], 0) ? theirs : 0.0;
    };
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) sums[1] += earlier(1, lanes);
    sums[0] += earlier(0, 1);
    UNROLL for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane() + i;
        factors.log_decay[token] = sums[i], factors.log_decay_rest[token] = sums[i] - (float)sums[i];
        factors.strength[token] = gates[i].strength, factors.first[token] = first[i];
    }
    __syncwarp();
    UNROLL for (int token = lane(); token < CHUNK; token += 32) {
        const float read = factors.first[token] < 0 ? expf(factors.log_decay[token]) : 0.0f;
        factors.query_read[token] = read * factors.query_norm[token];
        factors.key_read[token] = read * factors.key_norm[token];
        factors.key_write[token] = factors.between(CHUNK - 1, token) * factors.key_norm[token];
        if (token == CHUNK - 1) factors.carried = read;
    }
}

// Forward substitution in `f32`. A thread takes one column of the inverse.
DEVICE void invert(Memory& memory, T* out) {
    float column[CHUNK];
    UNROLL for (int row = 0; row < CHUNK; ++row) column[row] = row == threadIdx.x;
    UNROLL for (int pivot = 0; pivot < CHUNK; ++pivot) {
        store_one(out, pivot * CHUNK + threadIdx.x, column[pivot]);
        UNROLL for (int four = (pivot + 1) / 4; four < CHUNK / 4; ++four) {
            const Floats<4> below = memory.columns[pivot][four];
            UNROLL for (int i = 0; i < 4; ++i) {
                float& entry = column[4 * four + i];
                if (4 * four + i > pivot) entry = fmaf(-below[i], column[pivot], entry);
            }
        }
    }
}

KERNEL(BLOCK, 3) prepare(const __grid_constant__ Problem problem) {
    follow_previous_kernel();
    Memory& memory = block_memory<Memory>(problem.block_memory);
    const Factors& factors = memory.factors;
    const int top = threadIdx.x / 32 * 16;
    const u32 jobs = problem.batch * problem.chunks() * problem.key_heads;
    for (u32 job = blockIdx.x; job < jobs; job += gridDim.x) {
        Chunk chunk = {problem, job / problem.key_heads, job % problem.key_heads * problem.group()};
        __syncthreads();
        memory.queries.start_load<BLOCK>(chunk.queries(problem.qkv));
        memory.keys.start_load<BLOCK>(chunk.keys(problem.qkv));
        finish_copies();
        __syncthreads();
        find_norms(problem, memory);
        Fragment<CHUNK> matches, overlaps;
        multiply<TRANSPOSED>(matches, Left<KEY>::read(memory.queries.from(top)), memory.keys.from());
        multiply<TRANSPOSED>(overlaps, Left<KEY>::read(memory.keys.from(top)), memory.keys.from());

        DO_NOT_UNROLL for (u32 member = 0; member < problem.group(); ++member, ++chunk.head) {
            __syncthreads();
            if (top == 0) find_decays(chunk, memory.factors);
            __syncthreads();
            Left<CHUNK>::of([&](int half, int column) {
                const int token = top + lane_row(half), earlier = own_column() + column;
                const float factor = factors.between(token, earlier) * factors.key_norm[earlier];
                memory.columns[earlier][token / 4][token % 4] =
                    overlaps.at(half, column) * factor *
                    (factors.strength[token] * factors.key_norm[token]);
                return matches.at(half, column) * factor * factors.query_norm[token];
            }).store(chunk.scores(), top);
            for (u32 at = threadIdx.x; at < sizeof(Factors) / 16; at += BLOCK) {
                ((Floats<4>*)(problem.factors + chunk.slot()))[at] = ((const Floats<4>*)&factors)[at];
            }
            __syncthreads();
            if (threadIdx.x < CHUNK) invert(memory, chunk.inverse().first);
        }
    }
}
