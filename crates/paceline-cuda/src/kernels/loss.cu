// Cross-entropy, with a block for each row of logits.
//
// The gradient needs the row twice. Between the passes a thread keeps its first `kept` runs in
// shared memory, and the second pass goes backwards, so that it finds the others in the cache.
#include "common.cuh"

constexpr int N = VECTOR<T>;
constexpr int RUNS = 4, MAX_THREADS = 1024;

struct Logits {
    T* buffer;
    const int* targets;
    u64 first_class;
    int classes, stride;
};

// The largest logit, and the sum of `exp(logit - largest)`.
struct Summary {
    float largest, sum;

    DEVICE float sum_below(float larger) const {
        return sum * fast_exp(largest - softmax_shift(larger));
    }
};

struct Row {
    T* logits;
    int classes, stride, kept;
    // The target's column, or a negative number if it is not among this row's classes.
    int target;
    bool masked;

    DEVICE Row(const Logits& all, int kept)
        : logits(all.buffer + (u64)blockIdx.x * all.stride), classes(all.classes),
          stride(all.stride), kept(kept) {
        const int id = all.targets[blockIdx.x];
        masked = id < 0;
        const u64 place = (u64)id - all.first_class;
        target = !masked && place < (u64)classes ? (int)place : -1;
    }

    DEVICE int column(int r) const { return (r * blockDim.x + threadIdx.x) * N; }
    DEVICE int runs(int len) const { return (len - 1) / (blockDim.x * N) + 1; }
    DEVICE Run<N> run(int r, int len) const { return {(u64)column(r), len - column(r), WHOLE}; }
    DEVICE Packed<T>& stash(int r) const {
        return ((Packed<T>*)dynamic_shared())[r * blockDim.x + threadIdx.x];
    }

    DEVICE float target_logit() const { return target < 0 ? 0.0f : load_one(logits, target); }

    // Replaces what follows the classes.
    DEVICE void pad(Floats<N>& values, int r, float padding) const {
        const int count = classes - column(r);
        if (count >= N) return;
        UNROLL for (int i = 0; i < N; ++i) values[i] = i < count ? values[i] : padding;
    }

    DEVICE Summary summarize() const {
        Summary own = {-INFINITE, 0.0f};
        const int end = runs(classes);
        for (int first = 0; first < end; first += RUNS) {
            Packed<T> loaded[RUNS];
            UNROLL for (int r = 0; r < RUNS; ++r) loaded[r] = run(first + r, classes).load(logits);
            UNROLL for (int r = 0; r < RUNS; ++r) {
                if (column(first + r) >= classes) break;
                if (first + r < kept) stash(first + r) = loaded[r];
                Floats<N> x = loaded[r].unpack();
                pad(x, first + r, -INFINITE);
                float largest = own.largest;
                UNROLL for (int i = 0; i < N; ++i) largest = max_or_nan(largest, x[i]);
                own = {largest, own.sum_below(largest)};
                const float shift = softmax_shift(largest);
                UNROLL for (int i = 0; i < N; ++i) own.sum += fast_exp(x[i] - shift);
            }
        }
        const float largest = reduce(own.largest, blockDim.x, Larger{});
        return {largest, reduce(own.sum_below(largest), blockDim.x, Add{})};
    }

    DEVICE void write_gradient(Summary summary, float scale) const {
        const float factor = scale / summary.sum;
        for (int first = (runs(stride) - 1) / RUNS * RUNS; first >= 0; first -= RUNS) {
            Packed<T> loaded[RUNS];
            UNROLL for (int r = 0; r < RUNS; ++r) {
                loaded[r] =
                    first + r < kept ? stash(first + r) : run(first + r, classes).load(logits);
            }
            UNROLL for (int r = 0; r < RUNS; ++r) {
                if (column(first + r) >= stride) break;
                Floats<N> out;
                UNROLL for (int i = 0; i < N; ++i) {
                    out[i] = fast_exp(loaded[r][i] - summary.largest) * factor;
                }
                const u32 hot = target - column(first + r);
                if (hot < N) {
                    UNROLL for (int i = 0; i < N; ++i) out[i] -= i == hot ? scale : 0.0f;
                }
                pad(out, first + r, 0.0f);
                run(first + r, stride).store(logits, pack<T>(out));
            }
        }
    }

    DEVICE void write_zeros() const {
        for (int r = 0; column(r) < stride; ++r) run(r, stride).store(logits, Packed<T>{});
    }
};

struct Loss {
    // `[ranks, rows, 3]`, or null. With them the row is read once, and `kept` is zero.
    const float* summaries;
    float* losses;
    int ranks, kept;
    float gradient_scale;
    bool gradient;
};

// Merges the ranks' summaries, and adds their target logits to `target_logit`.
DEVICE Summary merge(const Loss& loss, float& target_logit) {
    const auto of = [&](u64 rank) { return loss.summaries + (rank * gridDim.x + blockIdx.x) * 3; };
    Summary all = {-INFINITE, 0.0f};
    DO_NOT_UNROLL for (int rank = 0; rank < loss.ranks; ++rank) {
        all.largest = max_or_nan(all.largest, of(rank)[0]);
    }
    DO_NOT_UNROLL for (int rank = 0; rank < loss.ranks; ++rank) {
        all.sum += Summary{of(rank)[0], of(rank)[1]}.sum_below(all.largest);
        target_logit += of(rank)[2];
    }
    return all;
}

KERNEL(MAX_THREADS) cross_entropy(Logits logits, Loss loss) {
    follow_previous_kernel();
    const Row row(logits, loss.kept);
    if (row.masked) {
        if (threadIdx.x == 0) loss.losses[blockIdx.x] = 0.0f;
        if (loss.gradient) row.write_zeros();
        return;
    }
    // The thread that will overwrite the target's logit is the one that reads it.
    const bool reports = threadIdx.x == max(row.target, 0) / N % blockDim.x;
    float target_logit = reports && !loss.summaries ? row.target_logit() : 0.0f;
    const Summary summary = loss.summaries ? merge(loss, target_logit) : row.summarize();
    if (reports) loss.losses[blockIdx.x] = logf(summary.sum) + (summary.largest - target_logit);
    if (loss.gradient) row.write_gradient(summary, loss.gradient_scale);
}

KERNEL(MAX_THREADS) logit_summary(Logits logits, float* out) {
    follow_previous_kernel();
    const Row row(logits, 0);
    const Summary summary = row.summarize();
    if (threadIdx.x > 0) return;
    out += (u64)blockIdx.x * 3;
    out[0] = summary.largest;
    out[1] = summary.sum;
    out[2] = row.target_logit();
}
