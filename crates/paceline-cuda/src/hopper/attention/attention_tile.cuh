// A tile of 64 tokens of one head in shared memory, and its ways to registers and to global memory.
#pragma once
#include "hopper.cuh"

constexpr int TILE = 64;
constexpr int WARPS = WARPGROUP / 32;
// A tile is this many panels of 64 by 64 elements.
constexpr int PANELS = HEAD_DIM / 64;
constexpr u32 PANEL_BYTES = TILE * ROW_BYTES, TILE_BYTES = PANELS * PANEL_BYTES;

// With `RAGGED`, a sequence may end within its last tile. The rows past its end are loaded from
// whatever follows it, reach no other row, and are never stored.
DEVICE u32 whole_tiles(u32 sequence) { return RAGGED ? (sequence + TILE - 1) / TILE * TILE : sequence; }

DEVICE void load_head(u32 tile, const TensorMap& map, u32 token, u32 column, Barrier loaded,
                      u32 panel_bytes = PANEL_BYTES) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        load_tile(tile + panel * panel_bytes, map, token, column + panel * 64, loaded);
    }
}

// The first of the calling warp's 16 rows.
DEVICE u32 first_row() { return threadIdx.x % WARPGROUP / 32 * 16; }

// A warpgroup's left operand of 64 by 64 elements, by slice.
typedef u32 Fragments[4][4];

// The 16 bytes that a lane names to move its warp's part of a slice from or to a panel.
DEVICE u32 fragment_offset(u32 slice) {
    return swizzled(first_row() + threadIdx.x % 16, 2 * slice + threadIdx.x % 32 / 16);
}

DEVICE void load_fragments(Fragments& fragments, u32 panel) {
    UNROLL for (int slice = 0; slice < 4; ++slice) {
        load_matrices(fragments[slice], &shared_at<u8>(panel + fragment_offset(slice)));
    }
}

DEVICE void store_fragments(u32 panel, const Fragments& fragments) {
    UNROLL for (int slice = 0; slice < 4; ++slice) {
        store_matrices(panel + fragment_offset(slice), fragments[slice]);
    }
}

// Rounds 32 sums.
DEVICE void round_fragments(Fragments& fragments, const float* sums, float scale = 1.0f) {
    UNROLL for (int i = 0; i < 16; ++i) {
        fragments[i / 4][i % 4] = pack_pair(bf16{}, sums[2 * i] * scale, sums[2 * i + 1] * scale);
    }
}

// Rounds a warpgroup's sums into a tile. Each warp can then read its own rows.
DEVICE void store_sums(u32 tile, const float (&sums)[HEAD_DIM / 2], float scale = 1.0f) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        Fragments rounded;
        round_fragments(rounded, sums + 32 * panel, scale);
        store_fragments(tile + panel * PANEL_BYTES, rounded);
    }
    __syncwarp();
}

// The one of its warp's rows whose place in the rotation's table a lane looks up.
DEVICE u32 lane_row() { return first_row() + threadIdx.x % 16; }

// The rotation's angles for a tile. Without `MASKED` they are consecutive rows of the table.
struct Angles {
    // Null if there is no rotation.
    const float* table;
    u32 lane_index, last_index;

    // `index` is the table's row for `lane_row()`, `first` that for the tile's first row, and
    // `last` its last.
    DEVICE Angles(const float* all, u32 first, u32 index, u32 last) : lane_index(index) {
        const u32 skipped = MASKED ? 0 : RAGGED ? min(first, last) : first;
        table = all ? all + (u64)skipped * HEAD_DIM : all;
        last_index = last - skipped;
    }

    // Which row of `table` turns one of the warp's rows. All lanes must call it.
    DEVICE u32 index(u32 row) const {
        const u32 index = MASKED ? __shfl_sync(ALL_LANES, lane_index, row % 16) : row;
        return RAGGED ? min(index, last_index) : index;
    }
};

// So many neighbouring lanes share a head while it is rotated.
constexpr int HEAD_LANES = HEAD_DIM / 2 / VECTOR<bf16>;

// A lane's share of a head: the same run of each half.
struct Halves {
    Packed<bf16> low, high;

    static constexpr int N = VECTOR<bf16>;

    DEVICE static u32 run() { return threadIdx.x % HEAD_LANES; }

    DEVICE static Halves load(const bf16* head) {
        const auto* runs = (const Packed<bf16>*)head + run();
        return {runs[0], runs[HEAD_LANES]};
    }

    // Rounds what `value` gives for each index.
    template <class Value>
    DEVICE static Halves of(Value value) {
        return {generate<bf16>(value), generate<bf16>([&](int i) { return value(N + i); })};
    }

    DEVICE void store(bf16* head) const {
        store_vector(head + run() * N, low.words);
        store_vector(head + (run() + HEAD_LANES) * N, high.words);
    }

    DEVICE float operator[](int i) const { return i < N ? low[i % N] : high[i % N]; }
};

// The angles of a lane's `Halves`.
struct Turn {
    Floats<Halves::N> cosines, sines;

    DEVICE static Turn load(const float* table, u32 row) {
        const auto* runs = (const Floats<Halves::N>*)table + (row * 2 * HEAD_LANES + Halves::run());
        return {runs[0], runs[HEAD_LANES]};
    }

    // As `rope.cu` would leave them.
    template <bool INVERSE>
    DEVICE Halves of(const Halves& x) const {
        const auto pair = [&](int i) {
            return rotated(x.low[i], x.high[i], cosines[i], INVERSE ? -sines[i] : sines[i]);
        };
        return {generate<bf16>([&](int i) { return pair(i).x; }),
                generate<bf16>([&](int i) { return pair(i).y; })};
    }
};

// A warp's 16 rows of a tile, and where the tile's first row lies in global memory.
struct Rows {
    u32 tile;
    bf16* global;
    u32 stride;
    // The tile's rows before its sequence ends.
    int count;

    static constexpr int RUNS = HEAD_DIM / VECTOR<bf16>;

    DEVICE Packed<bf16>& shared(u32 row, u32 run) const {
        return shared_at<Packed<bf16>>(tile + run / 8 * PANEL_BYTES + swizzled(row, run % 8));
    }

    DEVICE void store(u32 row, u32 run, const Packed<bf16>& elements) const {
        if (has(row)) store_vector(global + (row * stride + run * VECTOR<bf16>), elements.words);
    }

    DEVICE bool has(u32 row) const { return !RAGGED || (int)row < count; }

    // Copies them to global memory.
    DEVICE void write(PairAmax& amax) const {
        UNROLL for (int pass = 0; pass < RUNS / 2; ++pass) {
            const u32 index = pass * 32 + threadIdx.x % 32, row = first_row() + index / RUNS;
            const Packed<bf16> elements = shared(row, index % RUNS);
            if (has(row)) amax.note(elements.words);
            store(row, index % RUNS, elements);
        }
    }

    // Calls `use` with each row, the lane's share of it, its angles, and what `fetch` has given for
    // it. A lane loads those two for `AT_ONCE` rows together; a row's angles take 16 registers.
    template <int AT_ONCE, class Fetch, class Use>
    DEVICE void for_each(Angles angles, Fetch fetch, Use use) const {
        DO_NOT_UNROLL for (int first = 0; first < HEAD_LANES / 2; first += AT_ONCE) {
            const auto row = [&](int pass) {
                return first_row() + ((first + pass) * 32 + threadIdx.x % 32) / HEAD_LANES;
            };
            Turn turns[AT_ONCE];
            decltype(fetch(0)) fetched[AT_ONCE];
            UNROLL for (int pass = 0; pass < AT_ONCE; ++pass) {
                fetched[pass] = fetch(row(pass));
                turns[pass] = Turn::load(angles.table, angles.index(row(pass)));
            }
            UNROLL for (int pass = 0; pass < AT_ONCE; ++pass) {
                const u32 own = row(pass), run = Halves::run();
                use(own, Halves{shared(own, run), shared(own, run + HEAD_LANES)}, turns[pass],
                    fetched[pass]);
            }
        }
    }

    DEVICE void store(u32 row, const Halves& elements, PairAmax& amax) const {
        if (!has(row)) return;
        amax.note(elements.low.words);
        amax.note(elements.high.words);
        elements.store(global + row * stride);
    }

    // Copies a gradient to global memory, through the inverse rotation if there is one.
    template <int AT_ONCE>
    DEVICE void write_unrotated(Angles angles, PairAmax& amax) const {
        if (!angles.table) return write(amax);
        for_each<AT_ONCE>(
            angles, [](u32) { return 0; },
            [&](u32 row, Halves own, const Turn& turn, int) { store(row, turn.of<true>(own), amax); });
    }
};
