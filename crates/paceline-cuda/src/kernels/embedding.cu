// The embedding's gradient, without atomics: tokens are sorted by row, and added in that order.
//
// Text repeats a few ids thousands of times, so the work is cut by position in the sorted list, not
// by row. A row belongs to the chunk where it starts; later chunks leave their part as a carry.
#include "common.cuh"

constexpr int TILE = 1024, CHUNK = 32, SEARCHERS = 8;
// Stands for ids that the table lacks and for the padding of the last tile, and sorts last.
constexpr u32 NO_ROW = 0xffffffffu;

// A key is a row with a token below it, so no two are equal.
DEVICE u32 row_of(u64 key) { return key >> 32; }
DEVICE u32 token_of(u64 key) { return key; }

// A bitonic sort of each tile, with a thread for each key.
KERNEL(TILE) sort_tiles(const int* ids, u64* tiles, u32 tokens, u64 rows, u64 first_id) {
    follow_previous_kernel();
    const u32 lane = threadIdx.x, token = blockIdx.x * TILE + lane;
    const int id = token < tokens ? ids[token] : -1;
    const u64 row = (u64)id - first_id;
    u64 key = (id >= 0 && row < rows ? row : NO_ROW) << 32 | token;

    __shared__ u64 keys[TILE];
    UNROLL for (u32 size = 2; size <= TILE; size *= 2) {
        UNROLL for (u32 distance = size / 2; distance > 0; distance /= 2) {
            u64 other;
            if (distance < 32) {
                other = __shfl_xor_sync(ALL_LANES, key, distance);
            } else {
                __syncthreads();
                keys[lane] = key;
                __syncthreads();
                other = keys[lane ^ distance];
            }
            const bool wants_smaller = ((lane & distance) == 0) == ((lane & size) == 0);
            if ((other < key) == wants_smaller) key = other;
        }
    }
    tiles[token] = key;
}

// Puts each key at its rank: the count of smaller keys, which `SEARCHERS` threads search for.
KERNEL(THREADS) merge_tiles(const u64* tiles, u64* sorted, u32 len) {
    follow_previous_kernel();
    constexpr int AT_ONCE = 4;
    const u32 searcher = threadIdx.x % SEARCHERS;
    const u64 key = tiles[thread_in_grid() / SEARCHERS];
    u32 rank = 0;
    for (u32 first = searcher * TILE; first < len; first += AT_ONCE * SEARCHERS * TILE) {
        u32 smaller[AT_ONCE] = {};
        // The last step, of one again, reaches a tile's last key.
        UNROLL for (u32 span = TILE; span > 0; span /= 2) {
            const u32 step = max(span / 2, 1u);
            UNROLL for (int s = 0; s < AT_ONCE; ++s) {
                const u32 tile = first + s * SEARCHERS * TILE;
                if (tile < len && tiles[tile + smaller[s] + step - 1] < key) smaller[s] += step;
            }
        }
        UNROLL for (int s = 0; s < AT_ONCE; ++s) rank += smaller[s];
    }
    UNROLL for (int distance = 1; distance < SEARCHERS; distance *= 2) {
        rank += __shfl_xor_sync(ALL_LANES, rank, distance);
    }
    if (searcher == 0) sorted[rank] = key;
}

struct Scatter {
    const T* gradient;
    const u64* sorted;
    // `[chunks, width]`.
    float* carries;
    float* out;
    u64 width;
    u32 chunks;

    // The row that was under way before `chunk`.
    DEVICE u32 row_before(u32 chunk) const {
        return chunk ? row_of(sorted[chunk * CHUNK - 1]) : NO_ROW;
    }
    DEVICE u32 first_row(u32 chunk) const { return row_of(sorted[chunk * CHUNK]); }
};

// A thread's `N` columns in one chunk.
template <int N>
struct Work {
    u64 chunk, column;

    DEVICE explicit Work(u64 width)
        : chunk(thread_in_grid() / (width / N)), column(thread_in_grid() % (width / N) * N) {}

    DEVICE Run<N> in_row(u64 row, u64 width, bool present = true) const {
        return {row * width + column, present ? N : 0, true};
    }
};

KERNEL(THREADS) add_chunks(Scatter scatter) {
    follow_previous_kernel();
    constexpr int N = WHOLE ? 4 : 1, AT_ONCE = 4;
    const u64 width = scatter.width;
    const Work<N> work(width);
    if (work.chunk >= scatter.chunks) return;
    const u64* keys = scatter.sorted + work.chunk * CHUNK;
    const u32 carried = scatter.row_before(work.chunk);
    Floats<N> sums = {};
    DO_NOT_UNROLL for (int first = 0; first < CHUNK; first += AT_ONCE) {
        u32 rows[AT_ONCE];
        bool ends[AT_ONCE];
        Packed<T, N> gradients[AT_ONCE];
        Packed<float, N> old[AT_ONCE];
        UNROLL for (int k = 0; k < AT_ONCE; ++k) {
            const u64 key = keys[first + k];
            rows[k] = row_of(key);
            const u32 next = first + k + 1 < CHUNK ? row_of(keys[first + k + 1]) : NO_ROW;
            ends[k] = next != rows[k];
            gradients[k] =
                work.in_row(token_of(key), width, rows[k] != NO_ROW).load(scatter.gradient);
            old[k] = work.in_row(rows[k], width, ends[k] && rows[k] != carried).load(scatter.out);
        }
        UNROLL for (int k = 0; k < AT_ONCE; ++k) {
            UNROLL for (int i = 0; i < N; ++i) sums[i] += gradients[k][i];
            if (!ends[k]) continue;
            const auto total = generate<float, N>([&](int i) { return old[k][i] + sums[i]; });
            if (rows[k] == carried) work.in_row(work.chunk, width).store(scatter.carries, total);
            else work.in_row(rows[k], width).store(scatter.out, total);
            sums = {};
        }
    }
}

// The first chunk that carries a row adds all of that row's carries.
KERNEL(THREADS, 3) add_carries(Scatter scatter) {
    follow_previous_kernel();
    constexpr int N = WHOLE ? 4 : 1, AT_ONCE = 16;
    const u64 width = scatter.width;
    const Work<N> work(width);
    if (work.chunk >= scatter.chunks) return;
    const u32 row = scatter.first_row(work.chunk);
    if (row == NO_ROW || scatter.row_before(work.chunk) != row) return;
    if (scatter.row_before(work.chunk - 1) == row) return;

    Floats<N> sums = {};
    bool more = true;
    for (u32 first = work.chunk; more; first += AT_ONCE) {
        u32 rows[AT_ONCE];
        Packed<float, N> carries[AT_ONCE];
        UNROLL for (int k = 0; k < AT_ONCE; ++k) {
            rows[k] = first + k < scatter.chunks ? scatter.first_row(first + k) : NO_ROW;
        }
        UNROLL for (int k = 0; k < AT_ONCE; ++k) {
            carries[k] = work.in_row(first + k, width, rows[k] == row).load(scatter.carries);
        }
        UNROLL for (int k = 0; k < AT_ONCE; ++k) {
            UNROLL for (int i = 0; i < N; ++i) sums[i] += carries[k][i];
        }
        more = rows[AT_ONCE - 1] == row;
    }
    const Run<N> run = work.in_row(row, width);
    const Packed<float, N> old = run.load(scatter.out);
    run.store(scatter.out, generate<float, N>([&](int i) { return old[i] + sums[i]; }));
}
