// Documents of one token, such as padding, which cuDNN is not given. Such a token's only weight is 1.
#include "common.cuh"

struct Shape {
    u32 tokens, sequence, heads, kv_heads, head_dim;
    // Otherwise the elements are `f16`.
    u32 is_bf16;

    DEVICE float read(u16 bits) const { return is_bf16 ? decode(bf16{}, bits) : decode(f16{}, bits); }
    DEVICE u16 round(float value) const {
        return is_bf16 ? pack_pair(bf16{}, value, 0.0f) : pack_pair(f16{}, value, 0.0f);
    }
};

// A warp takes one key head of one token, with the query heads that share it.
struct Place {
    const Shape shape;
    const u64 token = thread_in_grid() / 32 / shape.kv_heads;
    const u32 kv_head = thread_in_grid() / 32 % shape.kv_heads, lane = threadIdx.x % 32;
    const u32 first_head = kv_head * (shape.heads / shape.kv_heads);
    const u32 end_head = first_head + shape.heads / shape.kv_heads;

    DEVICE bool is_single(const int* positions) const {
        const auto starts = [&](u64 at) { return at % shape.sequence == 0 || positions[at] == 0; };
        return token < shape.tokens && starts(token) && starts(token + 1);
    }

    // Where a head starts in the merged buffer, and in the output.
    DEVICE u64 query(u32 head) const {
        return (token * (shape.heads + 2 * shape.kv_heads) + head) * shape.head_dim;
    }
    DEVICE u64 key() const { return query(shape.heads + kv_head); }
    DEVICE u64 value() const { return query(shape.heads + shape.kv_heads + kv_head); }
    DEVICE u64 out(u32 head) const { return (token * shape.heads + head) * shape.head_dim; }
};

KERNEL(THREADS) forward(const int* positions, Shape shape, const u16* qkv, u16* out,
                        float* log_sum_exp, float scale) {
    const Place place{shape};
    if (!place.is_single(positions)) return;
    for (u32 head = place.first_head; head < place.end_head; ++head) {
        float score = 0.0f;
        for (u32 i = place.lane; i < shape.head_dim; i += 32) {
            const float query = shape.read(qkv[place.query(head) + i]);
            score = fmaf(query, shape.read(qkv[place.key() + i]), score);
            out[place.out(head) + i] = qkv[place.value() + i];
        }
        score = reduce(score, 32, Add{}) * scale;
        const u64 row = place.token / shape.sequence * shape.heads + head;
        if (place.lane == 0) log_sum_exp[row * shape.sequence + place.token % shape.sequence] = score;
    }
}

KERNEL(THREADS) backward(const int* positions, Shape shape, const u16* gradient, u16* qkv_gradient) {
    const Place place{shape};
    if (!place.is_single(positions)) return;
    for (u32 i = place.lane; i < shape.head_dim; i += 32) {
        float sum = 0.0f;
        for (u32 head = place.first_head; head < place.end_head; ++head) {
            sum += shape.read(gradient[place.out(head) + i]);
            qkv_gradient[place.query(head) + i] = 0;
        }
        qkv_gradient[place.key() + i] = 0;
        qkv_gradient[place.value() + i] = shape.round(sum);
    }
}
