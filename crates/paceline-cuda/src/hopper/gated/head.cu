// The product of a language model's head with its cross-entropy, in one pass over the logits.
//
// A softmax needs the whole row before it can divide. So the product stores `exp(logit - shift)` and
// leaves the division to a factor for each row. The shift is the target's logit, which a dot product
// gives beforehand, and the row's sum is then `exp(loss)`. If that is too large for some row, its
// shift becomes its largest logit and a second round repeats the work. Otherwise that ends at once.
constexpr bool PROMOTES = false, FP8 = false, ADAPTED = false;
constexpr int STAGES = 4;
#include "gated_tiles.cuh"

// A loss of 50. It leaves range for a sum of such rows, and for an input times its factor.
constexpr float LARGEST_SUM = 0x1p72f;
constexpr int N = VECTOR<bf16>;

// Of one row in one tile.
struct alignas(8) Part { float sum, largest_logit; };

struct Head {
    const bf16 *input, *weight;
    bf16* exponentials;
    const int* targets;
    float *losses, *factors;
    // `[column of tiles, row]`.
    Part* parts;
    // For each row.
    float *target_logits, *shifts;
    // Whether the second round is needed.
    u32* repeats;
    u64 stride;
    u32 rows, classes, width, columns;
    float gradient_scale;

    DEVICE bool has_target(u32 row) const { return targets[row] >= 0; }
    DEVICE bool has_class(u32 row) const { return (u32)targets[row] < classes; }
};

struct Exponentials {
    static constexpr Major WEIGHTS = INNER, FACTOR = INNER;
    static constexpr int WIDTH = TILE_COLUMNS, STEPS = WIDTH / PATCH_COLUMNS;
    static constexpr u32 MINUS_INFINITIES = 0xff80ff80;
    const TensorMap &weights, &out;
    const Head& head;
    // What a thread has of its two rows so far.
    mutable float shifts[2], sums[2];
    mutable u32 largest[2];

    DEVICE void load_weights(Stage stage, u32 half, int column, int depth) const {
        load_panels<WEIGHTS>(weights, stage, half, column, depth);
    }

    DEVICE void multiply(Product<WEIGHTS>& product, Finished& rows, bool has_rows) const {
        if (has_rows) {
            begin(rows);
            UNROLL for (int step = 0; step < STEPS; ++step) {
                product.advance(min(step * product.slices / STEPS + 2, product.slices), [] {});
                store(step, rows);
            }
        }
        product.advance(product.slices, [] {});
    }

    DEVICE void finish(Finished& rows) const {
        begin(rows);
        UNROLL for (int step = 0; step < STEPS; ++step) store(step, rows);
    }

    // A thread has a share of two rows.
    DEVICE static u32 row(const Finished& rows, int which) {
        return rows.corner.row + threadIdx.x % 32 / 4 + 8 * which;
    }

    DEVICE void begin(const Finished& rows) const {
        UNROLL for (int which = 0; which < 2; ++which) {
            shifts[which] = head.shifts[min(row(rows, which), head.rows - 1)];
            sums[which] = 0.0f;
            largest[which] = MINUS_INFINITIES;
        }
    }

    // Makes the logits past the last class count for nothing.
    DEVICE void pad(int step, Finished& rows) const {
        const int present = head.classes - rows.corner.column - threadIdx.x % 4 * 2;
        UNROLL for (int i = 4 * PATCH_FRAGMENTS * step; i < 4 * PATCH_FRAGMENTS * (step + 1); ++i) {
            const int column = i / 2 * 8;
            const u32 kept = column + 1 < present ? ~0u : column < present ? 0xffffu : 0;
            u32& pair = rows.tile[i / 4][i % 4];
            pair = pair & kept | MINUS_INFINITIES & ~kept;
        }
    }

    DEVICE void store(int step, Finished& rows) const {
        const Patch patch(rows.warp, step % 2);
        if (rows.corner.column + WIDTH > head.classes) pad(step, rows);
        if (is_elected()) wait_for_store_sources<1>();
        __syncwarp();
        UNROLL for (int f = 0; f < PATCH_FRAGMENTS; ++f) {
            Fragment& pairs = rows.tile[step * PATCH_FRAGMENTS + f];
            UNROLL for (int i = 0; i < 4; ++i) {
                const auto of = [&](int half) {
                    return fast_exp(element(pairs[i], half) - shifts[i % 2]);
                };
                asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(largest[i % 2]) : "r"(pairs[i]));
                pairs[i] = pack_pair(bf16{}, of(0), of(1));
                sums[i % 2] += element(pairs[i], 0) + element(pairs[i], 1);
            }
            store_matrices(patch.fragment(f), pairs);
        }
        patch.store(out, rows.corner.row, rows.corner.column + step * PATCH_COLUMNS);
        if (step == STEPS - 1) store_parts(rows);
    }

    DEVICE void store_parts(const Finished& rows) const {
        UNROLL for (int which = 0; which < 2; ++which) {
            const u32 pair = largest[which];
            const Part part = {reduce(sums[which], 4, Add{}),
                               reduce(max_or_nan(element(pair, 0), element(pair, 1)), 4, Larger{})};
            if (threadIdx.x % 4 > 0 || row(rows, which) >= head.rows) continue;
            head.parts[(u64)(rows.corner.column / WIDTH) * head.rows + row(rows, which)] = part;
        }
    }
};

// A warp for each row. One without a target gets exponentials of zero.
KERNEL(THREADS) begin(const Head head) {
    follow_previous_kernel();
    const u32 row = thread_in_grid() / 32, lane = threadIdx.x % 32;
    if (row >= head.rows) return;
    if (thread_in_grid() == 0) *head.repeats = 0;
    float sum = 0.0f;
    for (u32 column = lane * N; head.has_class(row) && column < head.width; column += 32 * N) {
        const Run<N> run = {column, N, true};
        const auto x = run.load(head.input + (u64)row * head.width);
        const auto weight = run.load(head.weight + (u64)head.targets[row] * head.width);
        UNROLL for (int i = 0; i < N; ++i) sum = fmaf(x[i], weight[i], sum);
    }
    const float logit = round_to<bf16>(reduce(sum, 32, Add{}));
    if (lane > 0) return;
    head.target_logits[row] = logit;
    head.shifts[row] = head.has_target(row) ? logit : INFINITE;
}

KERNEL(BLOCK_THREADS, 1) __cluster_dims__(BLOCKS)
product(MAP input, MAP weights, MAP out, Tiling tiling, const __grid_constant__ Head head,
        bool is_repeat) {
    follow_previous_kernel();
    if (is_repeat && !*head.repeats) return;
    run(Exponentials{weights, out, head}, input, tiling, Scaling{});
}

// A warp for each row. It turns the target's exponential into that of `softmax - one_hot`.
KERNEL(THREADS) end(const Head head, bool is_repeat) {
    follow_previous_kernel();
    const u32 row = thread_in_grid() / 32, lane = threadIdx.x % 32;
    if (row >= head.rows || (is_repeat && !*head.repeats)) return;
    float sum = 0.0f, largest = -INFINITE;
#pragma unroll 8
    for (u32 column = lane; column < head.columns; column += 32) {
        const Part part = head.parts[(u64)column * head.rows + row];
        sum += part.sum;
        largest = max_or_nan(largest, part.largest_logit);
    }
    sum = reduce(sum, 32, Add{});
    largest = reduce(largest, 32, Larger{});
    bf16* const exponentials = head.exponentials + row * head.stride;
    if (!head.has_target(row)) {
        // Only logits that are not finite leave something there.
        for (u32 at = lane; sum != 0.0f && at < head.classes; at += 32) exponentials[at] = {0};
        if (lane == 0) head.losses[row] = head.factors[row] = 0.0f;
        return;
    }
    if (lane > 0) return;
    const float shift = head.shifts[row], target_logit = head.target_logits[row];
    if (!is_repeat && !(sum >= 1.0f / LARGEST_SUM && sum <= LARGEST_SUM)) {
        head.shifts[row] = largest;
        *head.repeats = 1;
    }
    // The product may have rounded the target's logit otherwise than the dot product did.
    const bool has_own = head.has_class(row);
    const float own = has_own ? load_one(exponentials, head.targets[row]) : 0.0f;
    head.losses[row] = has_own && shift == target_logit ? logf(sum / own)
                                                        : logf(sum) + (shift - target_logit);
    head.factors[row] = head.gradient_scale / sum;
    if (has_own) store_one(exponentials, head.targets[row], own - sum);
}
