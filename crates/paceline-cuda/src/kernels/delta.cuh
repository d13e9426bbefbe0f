// The gated delta rule in chunks of 64 tokens: what its three kernels share.
//
// Within a chunk, with `S` the state before it and queries and keys at their lengths:
//
//     X  = strength * (V - read * K S)     what each token would write, but for the chunk's others
//     U  = inverse X                       what it does write, along its key
//     O  = read * Q S + scores U
//     S' = carried * S + K^T (write * U)
//
// `read` is the decay from the chunk's start to a token, `write` that from the token to the chunk's
// end, and `carried` that through the chunk. With `between` the decay from one token to a later one,
// `scores = between * Q K^T`, and `inverse` is that of `I + strength * between * K K^T` below the
// diagonal. Each decay is zero across the start of a document, so chunks ignore documents otherwise.
// The products take queries and keys as they are stored, and their lengths go into those factors.
#pragma once
#include "matrices.cuh"

// Keys are padded to `KEY` elements, and values to a multiple of `CHUNK`.
constexpr int CHUNK = 64, KEY = 128;

// The factors of one chunk of one value head.
struct alignas(16) Factors {
    // The logarithm of the decay since the start of the chunk or of the document, and what that
    // has lost by rounding.
    float log_decay[CHUNK], log_decay_rest[CHUNK];
    float strength[CHUNK];
    // What brings the stored query and key to their lengths.
    float query_norm[CHUNK], key_norm[CHUNK];
    // `read` and `write`, times those.
    float query_read[CHUNK], key_read[CHUNK], key_write[CHUNK];
    // The first token of each one's document. It is negative if that lies before the chunk.
    int first[CHUNK];
    float carried;

    DEVICE float between(int token, int earlier) const {
        const float difference = log_decay[token] - log_decay[earlier] +
                                 (log_decay_rest[token] - log_decay_rest[earlier]);
        const float decay = TENSOR_CORES ? fast_exp(difference) : expf(difference);
        return earlier <= token && earlier >= first[token] ? decay : 0.0f;
    }

    template <int LOADERS>
    DEVICE void start_load(const Factors& source) {
        for (u32 at = threadIdx.x % LOADERS * 16; at < sizeof(Factors); at += LOADERS * 16) {
            start_run((u8*)this + at, (const u8*)&source + at);
        }
    }
};
static_assert(sizeof(Factors) == FACTORS_BYTES);

struct Problem {
    T* qkv;
    const T *gates, *a_log, *dt_bias;
    const int* positions;
    // The workspace. For each chunk and value head: its factors, and `inverse` and `scores`.
    Factors* factors;
    T* squares;
    u8* block_memory;
    u32 batch, sequence, key_heads, value_heads, key_dim, value_dim;
    float query_scale, epsilon;
    // All rows of queries, keys and values, and of outputs and gradients, are whole aligned runs.
    bool whole;

    DEVICE u32 chunks() const { return (sequence + CHUNK - 1) / CHUNK; }
    DEVICE u32 group() const { return value_heads / key_heads; }
    DEVICE u32 padded_value_dim() const { return (value_dim + CHUNK - 1) / CHUNK * CHUNK; }
};

// The buffers of backward.
struct Gradients {
    T *of_out, *of_qkv, *of_gates;
    // The workspace. For each chunk and value head, transposed and in blocks: `S`, the gradient of
    // `S'`, `U`, and the gradient of `X`.
    T *states, *of_states, *updates, *of_drafts;
    // `[2, all chunks, value_heads]`: shares of the gradients of `a_log` and `dt_bias`.
    float* partials;
};

// One chunk of one value head.
struct Chunk {
    const Problem& problem;
    // Among those of all sequences.
    u32 index, head;

    DEVICE u32 start() const { return index % problem.chunks() * CHUNK; }
    DEVICE int tokens() const { return min(problem.sequence - start(), CHUNK); }
    DEVICE u64 first_token() const {
        return (u64)(index / problem.chunks()) * problem.sequence + start();
    }
    // Its place in the workspace.
    DEVICE u64 slot() const { return (u64)index * problem.value_heads + head; }
    // Where the value elements from `first` on start, among its matrices with that many `columns`.
    DEVICE u64 blocked(int first, int columns) const {
        return (slot() * problem.padded_value_dim() + first) * columns;
    }

    DEVICE Rows rows(T* buffer, u32 width, u32 column, int columns) const {
        return {buffer + first_token() * width + column, width, tokens(), columns, problem.whole};
    }
    DEVICE u32 key_width() const { return problem.key_heads * problem.key_dim; }
    DEVICE u32 out_width() const { return problem.value_heads * problem.value_dim; }
    DEVICE u32 qkv_width() const { return 2 * key_width() + out_width(); }

    DEVICE Rows queries(T* qkv) const {
        return rows(qkv, qkv_width(), head / problem.group() * problem.key_dim, problem.key_dim);
    }
    DEVICE Rows keys(T* qkv) const { return queries(qkv + key_width()); }
    DEVICE Rows values(T* qkv) const {
        return rows(qkv + 2 * key_width(), qkv_width(), head * problem.value_dim, problem.value_dim);
    }
    DEVICE Rows outputs(T* out) const {
        return rows(out, out_width(), head * problem.value_dim, problem.value_dim);
    }

    DEVICE Rows inverse() const { return square(0); }
    DEVICE Rows scores() const { return square(1); }
    DEVICE Rows square(int which) const {
        return {problem.squares + (2 * slot() + which) * CHUNK * CHUNK, CHUNK, CHUNK, CHUNK, true};
    }

    // Where a token has its `b`, or with `which` its `a`.
    DEVICE u64 gate(int token, int which) const {
        return (2 * (first_token() + token) + which) * problem.value_heads + head;
    }
};

// What a token's two gates come to. Past the sequence's end it writes nothing, and nothing decays.
struct Gates {
    // `strength` and `1 - strength`, the decay's logarithm, and that one's slope by `a`.
    float strength = 0.0f, rest = 0.0f, log_decay = 0.0f, slope = 0.0f;

    DEVICE Gates(const Chunk& chunk, int token) {
        if (token >= chunk.tokens()) return;
        const Problem& problem = chunk.problem;
        const float b = load_one(problem.gates, chunk.gate(token, 0));
        const float a =
            load_one(problem.gates, chunk.gate(token, 1)) + load_one(problem.dt_bias, chunk.head);
        const float rate = expf(load_one(problem.a_log, chunk.head));
        strength = sigmoid<f32>(b), rest = sigmoid<f32>(-b);
        log_decay = -rate * (fmaxf(a, 0.0f) + log1pf(expf(-fabsf(a))));
        slope = -rate * sigmoid<f32>(a);
    }
};
