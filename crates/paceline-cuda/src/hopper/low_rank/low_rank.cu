// LoRA's thin products of a wide `bf16` matrix, and its conversion to FP8, in one pass over it.
// `RANK` is 16, 32 or 64, and at least the factor's rank.
//
// A block takes the square tiles where a strip of columns crosses a band of tokens. One thread loads
// them. Of each tile, a warpgroup sums 64 rows over the columns, and 64 columns over the tokens.
// Every block leaves its partial sums in the workspace, and `finish` adds them in a fixed order.
#include "hopper.cuh"

constexpr int MULTIPLYING_WARPS = 8, BLOCK_THREADS = 3 * WARPGROUP, MOST_SECTIONS = 3;
// A tile is two panels side by side, and each takes four products along a row.
constexpr u32 TILE = 128, PANEL = 64, PANEL_BYTES = TILE * ROW_BYTES;
// The sums over the tokens stay in registers for a whole strip.
constexpr int MOST_STRIP_TILES = RANK <= 32 ? 8 : 4;

struct Section {
    // Its columns in the wide matrix, and the columns of the sections before it.
    u32 start, width, before;
    u32 first_strip, strips;
};

struct Cut {
    Section sections[MOST_SECTIONS];
    u32 section_count, tokens, rank, covered, strip_tiles, bands;
    // `[strips, tokens, rank]` and `[bands, covered, rank]`.
    float *low_sums, *factor_sums;
};

// There is none if `out` is null.
struct Quantize {
    const float* amax;
    u8* out;
    float* scale;
    u64 stride;
    float floor;
};

// This block's tiles.
struct Region {
    u32 index, first_column, columns, first_row, end_row;
    Section section;

    DEVICE explicit Region(const Cut& cut) : index(0), section(cut.sections[0]) {
        UNROLL for (int i = 1; i < MOST_SECTIONS; ++i) {
            const bool is_past = i < cut.section_count && blockIdx.x >= cut.sections[i].first_strip;
            if (is_past) index = i, section = cut.sections[i];
        }
        first_column = (blockIdx.x - section.first_strip) * cut.strip_tiles;
        columns = min(cut.strip_tiles, (section.width + TILE - 1) / TILE - first_column);
        const u32 rows = (cut.tokens + TILE - 1) / TILE;
        first_row = blockIdx.y * rows / cut.bands;
        end_row = (blockIdx.y + 1) * rows / cut.bands;
    }
};

// Stores a warpgroup's 64 rows of sums as those from `first` on of `[rows, rank]`.
DEVICE void store_sums(float* out, const float (&sums)[RANK / 2], u32 first, u32 rows, u32 rank) {
    const u32 lane = threadIdx.x % 32, top = first + threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
    UNROLL for (int i = 0; i < RANK / 2; i += 2) {
        const u32 row = top + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2;
        if (row < rows && column < rank) {
            *(float2*)(out + (u64)row * rank + column) = {sums[i], sums[i + 1]};
        }
    }
}

// A thread converts runs of 16 elements. Eight neighbours read two rows, which lie in all banks.
template <class Format>
DEVICE void quantize_tile(u32 tile, u8* out, u64 stride, u32 rows, u32 columns, float multiplier) {
    const u32 run = threadIdx.x % 4, panel = threadIdx.x / 8 % 2, column = panel * PANEL + run * 16;
    UNROLL for (int i = 0; i < 4; ++i) {
        const u32 row = i * 32 + threadIdx.x / 16 * 2 + threadIdx.x / 4 % 2;
        u32 words[4];
        UNROLL for (int half = 0; half < 2; ++half) {
            const auto loaded =
                shared_at<Packed<bf16>>(tile + panel * PANEL_BYTES + swizzled(row, 2 * run + half));
            const auto bytes = generate<Format, 8>([&](int at) { return loaded[at] * multiplier; });
            words[2 * half] = bytes.words[0], words[2 * half + 1] = bytes.words[1];
        }
        if (row < rows && column < columns) store_vector(out + row * stride + column, words);
    }
}

// Either pass multiplies by the factor, which has the layout `FACTOR`, and may quantize to `Format`.
// One that `TRAINS` also makes the factor's gradient.
template <Major FACTOR, bool TRAINS, class Format>
struct Pass {
    // A stage has a tile, the factor for its columns, and `low` for its rows.
    static constexpr u32 FACTOR_PANEL_BYTES = (FACTOR == INNER ? RANK : PANEL) * ROW_BYTES;
    static constexpr u32 FACTOR_AT = 2 * PANEL_BYTES;
    static constexpr u32 LOW_AT = FACTOR_AT + 2 * FACTOR_PANEL_BYTES;
    static constexpr u32 STAGE_BYTES = LOW_AT + (TRAINS ? PANEL_BYTES : 0);
    static constexpr u32 STAGES = (SHARED_BYTES - 1024) / STAGE_BYTES;

    // The place in the ring of the block's tile number `count`.
    struct Stage {
        u32 count;

        DEVICE u32 round() const { return count / STAGES; }
        DEVICE u32 tile() const { return tile_memory() + count % STAGES * STAGE_BYTES; }
        DEVICE Barrier loaded() const {
            return {tile_memory() + STAGES * STAGE_BYTES + count % STAGES * 16};
        }
        DEVICE Barrier freed() const { return {loaded().address + 8}; }
    };

    DEVICE static void load(const Cut& cut, const Region& region, const TensorMap& wide,
                            const TensorMap& factor, const TensorMap& low) {
        Stage stage = {0};
        for (u32 row = region.first_row; row < region.end_row; ++row) {
            DO_NOT_UNROLL for (u32 step = 0; step < region.columns; ++step, ++stage.count) {
                const u32 tile = stage.tile(), column = (region.first_column + step) * TILE;
                const u32 in_factor = region.section.before + column;
                const Barrier loaded = stage.loaded();
                stage.freed().wait(stage.round() - 1);
                loaded.arrive_expecting(STAGE_BYTES);
                UNROLL for (u32 panel = 0; panel < 2; ++panel) {
                    const u32 across = panel * PANEL;
                    load_tile(tile + panel * PANEL_BYTES, wide, row * TILE, column + across, loaded);
                    load_tile(tile + FACTOR_AT + panel * FACTOR_PANEL_BYTES, factor,
                              FACTOR == INNER ? 0 : in_factor + across,
                              FACTOR == INNER ? in_factor + across : 0, loaded);
                }
                if (TRAINS) load_tile(tile + LOW_AT, low, row * TILE, region.index * cut.rank, loaded);
            }
        }
    }

    DEVICE static void start(u32 tile, u32 warpgroup, float (&low_sums)[RANK / 2],
                             float (&factor_sums)[RANK / 2]) {
        begin_products();
        UNROLL for (int i = 0; i < TILE / 16; ++i) {
            const SharedOperand<INNER> rows(tile + warpgroup * (PANEL_BYTES / 2));
            const SharedOperand<FACTOR> factor(tile + FACTOR_AT);
            multiply(low_sums, rows.skip(i / 4 * PANEL_BYTES).slice(i % 4),
                     factor.skip(i / 4 * FACTOR_PANEL_BYTES).slice(i % 4), true);
            if constexpr (TRAINS) {
                const SharedOperand<OUTER> columns(tile + warpgroup * PANEL_BYTES);
                const SharedOperand<OUTER> low(tile + LOW_AT);
                multiply(factor_sums, columns.slice(i), low.slice(i), true);
            }
        }
        commit_products();
    }

    DEVICE static void sum(const Cut& cut, const Region& region, const Quantize& quantize,
                           u32 warpgroup) {
        constexpr int UNROLLED = TRAINS ? MOST_STRIP_TILES : 1;
        const Section& section = region.section;
        float multiplier = 0.0f;
        if (quantize.out) {
            const float limit = largest(Format{});
            const float bound = quantizing_bound(*quantize.amax, quantize.floor);
            multiplier = limit / bound;
            if (blockIdx.x + blockIdx.y + threadIdx.x == 0) *quantize.scale = bound / limit;
        }
        float factor_sums[UNROLLED][RANK / 2] = {};
        Stage stage = {0};
        DO_NOT_UNROLL for (u32 row = region.first_row; row < region.end_row; ++row) {
            float low_sums[RANK / 2] = {};
            DO_NOT_UNROLL for (u32 first = 0; first < region.columns; first += UNROLLED) {
                UNROLL for (int step = 0; step < UNROLLED; ++step) {
                    if (first + step >= region.columns) break;
                    stage.loaded().wait(stage.round());
                    pin(low_sums);
                    if (TRAINS) pin(factor_sums[step]);
                    start(stage.tile(), warpgroup, low_sums, factor_sums[step]);
                    if (quantize.out) {
                        const u32 column = (region.first_column + first + step) * TILE;
                        u8* out = quantize.out + row * TILE * quantize.stride + section.start + column;
                        const u32 rows = cut.tokens - row * TILE, columns = section.width - column;
                        quantize_tile<Format>(stage.tile(), out, quantize.stride, rows, columns,
                                              multiplier);
                    }
                    wait_for_products<0>();
                    pin(low_sums);
                    if (TRAINS) pin(factor_sums[step]);
                    __syncwarp();
                    if (threadIdx.x % 32 == 0) stage.freed().arrive();
                    ++stage.count;
                }
            }
            store_sums(cut.low_sums + (u64)blockIdx.x * cut.tokens * cut.rank, low_sums,
                       row * TILE + warpgroup * PANEL, cut.tokens, cut.rank);
        }
        if (!TRAINS) return;
        float* out = cut.factor_sums + ((u64)blockIdx.y * cut.covered + section.before) * cut.rank;
        UNROLL for (int step = 0; step < UNROLLED; ++step) {
            if (step >= region.columns) break;
            const u32 first = (region.first_column + step) * TILE + warpgroup * PANEL;
            store_sums(out, factor_sums[step], first, section.width, cut.rank);
        }
    }

    DEVICE static void run(const TensorMap& first, const TensorMap& second, const TensorMap& third,
                           const TensorMap& factor, const TensorMap& low, const Cut& cut,
                           const Quantize& quantize) {
        if (threadIdx.x == 0) {
            for (u32 count = 0; count < STAGES; ++count) {
                Stage{count}.loaded().initialize(1);
                Stage{count}.freed().initialize(MULTIPLYING_WARPS);
            }
            publish_barriers();
        }
        __syncthreads();
        const Region region(cut);
        const u32 warp = warp_index();
        if (warp >= MULTIPLYING_WARPS) {
            shrink_registers<40>();
            const TensorMap& wide = region.index == 0 ? first : region.index == 1 ? second : third;
            if (warp == MULTIPLYING_WARPS && is_elected()) load(cut, region, wide, factor, low);
        } else {
            grow_registers<232>();
            sum(cut, region, quantize, warp / 4);
        }
    }
};

#define MAP const __grid_constant__ TensorMap
// Each section has a map of its own, so that a tile reads zeros beyond it.
#define PASS(name, ...)                                                                           \
    KERNEL(BLOCK_THREADS, 1)                                                                      \
    name(MAP first, MAP second, MAP third, MAP factor, MAP low, Cut cut, Quantize quantize) {     \
        follow_previous_kernel();                                                                 \
        Pass<__VA_ARGS__>::run(first, second, third, factor, low, cut, quantize);                 \
    }
PASS(forward, INNER, false, e4m3)
PASS(backward, OUTER, true, e5m2)

struct Outputs {
    bf16* low;
    float* gradient;
    u64 low_stride;
    bool accumulate;
};

DEVICE Floats<4> add_parts(const float* parts, u32 count, u64 stride) {
    Floats<4> sum = {};
    _Pragma("unroll 8") for (u32 part = 0; part < count; ++part) {
        const Floats<4> one = *(const Floats<4>*)(parts + part * stride);
        UNROLL for (int i = 0; i < 4; ++i) sum[i] += one[i];
    }
    return sum;
}

// A thread finishes four sums. Along y are the sections of `low`, and then any gradient.
KERNEL(THREADS) finish(const __grid_constant__ Cut cut, Outputs outputs) {
    follow_previous_kernel();
    const u32 first = thread_in_grid() * 4, row = first / cut.rank, thin = first % cut.rank;
    if (blockIdx.y < cut.section_count) {
        if (row >= cut.tokens) return;
        const Section& section = cut.sections[blockIdx.y];
        const u64 len = (u64)cut.tokens * cut.rank;
        const auto sum =
            add_parts(cut.low_sums + section.first_strip * len + first, section.strips, len);
        const Run<4> run = {row * outputs.low_stride + blockIdx.y * cut.rank + thin, 4, true};
        run.store(outputs.low, pack<bf16>(sum));
    } else if (row < cut.covered) {
        const auto sum = add_parts(cut.factor_sums + first, cut.bands, (u64)cut.covered * cut.rank);
        const Run<4> run = {first, 4, true};
        const auto earlier = outputs.accumulate ? run.load(outputs.gradient) : Packed<f32>{};
        run.store(outputs.gradient, generate<f32>([&](int i) { return earlier[i] + sum[i]; }));
    }
}
