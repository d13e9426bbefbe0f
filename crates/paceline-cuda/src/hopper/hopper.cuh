// The instructions that only Hopper has: barriers in shared memory (mbarrier), the copy engine
// (TMA), and products of a whole warpgroup (wgmma). Shared memory has 32-bit addresses throughout.
#pragma once
#include "common.cuh"

// Threads in a warpgroup: four warps that multiply together.
constexpr int WARPGROUP = 128;

// Tiles in shared memory have rows of 128 bytes and start at a multiple of 1024. Each row's eight
// 16-byte chunks are permuted, so that a column of chunks lies in all banks.
constexpr u32 ROW_BYTES = 128;

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// The start of dynamic shared memory, aligned for tiles.
DEVICE u32 tile_memory() {
    extern __shared__ __align__(1024) u8 tile_bytes[];
    return shared_address(tile_bytes);
}

template <class Value>
DEVICE Value& shared_at(u32 address) {
    return *(Value*)__cvta_shared_to_generic(address);
}

// The calling warp's index, in a way that shows the compiler that all its lanes agree.
DEVICE u32 warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// True in one lane of a warp, always the same. All lanes must call it.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

// A warpgroup gives up registers, or waits for those that others have given up.
template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Like `__syncthreads`, which has the name 0, for some of the block's warps.
DEVICE void sync_threads(u32 name, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Counts among the `threads` for whom `sync_threads` waits, and goes on.
DEVICE void arrive_among_threads(u32 name, u32 threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Warpgroups that take turns at something, in a circle. Each needs a name, from `first_name` on.
template <u32 COUNT>
struct Turns {
    u32 first_name, own;

    // All call it once, which gives the first its turn.
    DEVICE void open() const {
        if (own == COUNT - 1) pass();
    }

    DEVICE void wait() const { sync_threads(first_name + own, 2 * WARPGROUP); }

    DEVICE void pass() const {
        arrive_among_threads(first_name + (own == COUNT - 1 ? 0 : own + 1), 2 * WARPGROUP);
    }
};

// Barriers

// Eight bytes of shared memory. A phase ends when all arrivals and all expected bytes have come.
struct Barrier {
    u32 address;

    DEVICE void initialize(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                     : "memory");
    }

    DEVICE void arrive(u32 arrivals = 1) const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(arrivals)
                     : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(address), "r"(bytes)
                     : "memory");
    }

    // Waits for the end of a phase, counted from 0. Only its parity matters, so it must be the
    // present phase or the one before; phase -1 has ended from the start.
    DEVICE void wait(u32 phase) const {
        asm volatile("{ .reg .pred ended;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                     "@!ended bra again; }"
                     :
                     : "r"(address), "r"(phase % 2)
                     : "memory");
    }
};

// Between initializing barriers and the synchronization that precedes their use.
DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives at the barrier that lies at the same place in block `rank` of the cluster.
DEVICE void arrive_in_block(Barrier barrier, u32 rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                 :
                 : "r"(barrier.address), "r"(rank)
                 : "memory");
}

// Stores `value` at `address` in block `rank` of the cluster, and arrives at that block's `barrier`.
DEVICE void send_to_block(u32 address, u32 value, Barrier barrier, u32 rank) {
    asm volatile("{ .reg .b32 place, told;\n"
                 "mapa.shared::cluster.u32 place, %0, %3; mapa.shared::cluster.u32 told, %2, %3;\n"
                 "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [told], 4;\n"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [place], %1, [told]; }"
                 :
                 : "r"(address), "r"(value), "r"(barrier.address), "r"(rank)
                 : "memory");
}

// Like `__syncthreads`, for all blocks of the cluster.
DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The copy engine

// Describes a matrix in global memory and the size of its tiles; see `tensor_map.rs`. A kernel
// takes it as a `const __grid_constant__` parameter.
struct alignas(64) TensorMap { u64 opaque[16]; };

// Between a thread's writes to shared memory and the barrier after which the copy engine or a
// warpgroup's product reads or overwrites them.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void load_tile(u32 shared, const TensorMap& map, int row, int column, Barrier loaded) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(shared), "l"(&map), "r"(column), "r"(row), "r"(loaded.address)
                 : "memory");
}

// Loads a tile to the same place in each block of the cluster, and tells each block's barrier.
template <int BLOCKS>
DEVICE void broadcast_tile(u32 shared, const TensorMap& map, int row, int column, Barrier loaded) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 :
                 : "r"(shared), "l"(&map), "r"(column), "r"(row), "r"(loaded.address),
                   "h"(u16{(1 << BLOCKS) - 1})
                 : "memory");
}

// Starts bringing a tile to the L2 cache.
DEVICE void prefetch_tile(const TensorMap& map, int row, int column) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
                 :
                 : "l"(&map), "r"(column), "r"(row)
                 : "memory");
}

DEVICE void store_tile(const TensorMap& map, int row, int column, u32 shared) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 :
                 : "l"(&map), "r"(column), "r"(row), "r"(shared)
                 : "memory");
}

// Addresses and sizes of plain bytes are multiples of 16.
DEVICE void load_bytes(u32 shared, const void* global, u32 bytes, Barrier loaded) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];"
                 :
                 : "r"(shared), "l"(global), "r"(bytes), "r"(loaded.address)
                 : "memory");
}

// Makes a group of the stores that this thread has started since the last one.
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest `PENDING` groups have read their shared memory.
template <int PENDING>
DEVICE void wait_for_store_sources() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Waits until all but the latest `PENDING` groups are written.
template <int PENDING>
DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Other accesses

// Adds four aligned numbers, each atomically.
DEVICE void add_vector(float* global, const float* values) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(global), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
}

// A thread that loads what another has stored this way sees all that the other did before.
DEVICE void store_releasing(u32* global, u32 value) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(global), "r"(value) : "memory");
}

DEVICE u32 load_acquiring(const u32* global) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
    return value;
}

// The next number below `tickets`, by which blocks share out work as they become free. A launch must
// draw them all, which leaves the counter at zero for the next. Each loaded file has its own counter.
DEVICE u32 draw_ticket(u32 tickets) {
    static u32 drawn = 0;
    return atomicInc(&drawn, tickets - 1);
}

// Stores four 8 by 8 matrices of 16-bit elements. Lanes `8i` to `8i + 7` name matrix `i`'s rows.
DEVICE void store_matrices(u32 row, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

DEVICE void store_matrices_transposed(u32 row, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// Undoes `store_matrices`.
DEVICE void load_matrices(u32 (&words)[4], u32 row) {
    load_matrices(words, __cvta_shared_to_generic(row));
}

// The low or the high `bf16` of a word.
DEVICE float element(u32 pair, int half) {
    return __uint_as_float(half ? pair & 0xffff0000u : pair << 16);
}

// The largest magnitude among rounded elements, which it takes in pairs.
struct PairAmax {
    u32 pair = 0;

    DEVICE void note(const u32 (&words)[4]) {
        UNROLL for (const u32 word : words) {
            asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(word));
        }
    }

    // As `Amax::publish_of_warp`.
    DEVICE void publish_of_warp(float* out) const {
        Amax<bf16> both;
        both.note(decode(bf16{}, pair));
        both.note(decode(bf16{}, pair >> 16));
        both.publish_of_warp(out);
    }
};

// Products

// Which axis runs along an operand's rows: the one that is summed over, or the other.
enum Major { INNER, OUTER };

// An operand in shared memory. One that is wider than 128 bytes is a series of tiles.
template <Major MAJOR>
struct SharedOperand {
    static constexpr Major LAYOUT = MAJOR;
    // The address, and from bit 16 the distance between those tiles, both in units of 16 bytes.
    u32 place;

    DEVICE explicit SharedOperand(u32 address, u32 tile_bytes = 64 * ROW_BYTES)
        : place(address / 16 % (1 << 14) | tile_bytes / 16 << 16) {}

    DEVICE SharedOperand skip(u32 bytes) const {
        SharedOperand rest = *this;
        rest.place += bytes / 16;
        return rest;
    }

    // What the tile's product number `index` reads: each sums over 16 elements.
    DEVICE SharedOperand slice(int index) const {
        return skip(index * (MAJOR == INNER ? 32 : 16 * ROW_BYTES));
    }

    DEVICE u64 descriptor() const {
        constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64{8 * ROW_BYTES / 16} << 32;
        return SWIZZLE_128 | EIGHT_ROWS | place;
    }
};

// A right operand with rows of 8 elements along the summed axis, one after the other and not permuted.
// A product reads each row twice.
struct NarrowOperand {
    static constexpr Major LAYOUT = INNER;
    u32 address;

    DEVICE u64 descriptor() const {
        constexpr u64 EIGHT_ROWS = u64{8} << 32;
        return EIGHT_ROWS | address / 16 % (1 << 14);
    }
};

// Before products whose registers other instructions have touched.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the products that have been started since the last one.
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest `PENDING` groups are done.
template <int PENDING>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of `sums` across this point, such as ahead of a wait.
template <int COUNT>
DEVICE void pin(float (&sums)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_8(at) SUMS_4(at), SUMS_4(at + 4)
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 64)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32                                                                                  \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "  \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                  \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
             "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128                                                                                 \
    NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
             "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "   \
             "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, "   \
             "%110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, "     \
             "%123, %124, %125, %126, %127"

// `multiply` starts `sums = left * right`, or `+=` if `add`, in `bf16`: 64 by 16 times 16 by twice
// the length of `sums`. Warp `w` has rows `16w` to `16w + 15`. With `r = lane / 4` and
// `c = 8j + lane % 4 * 2`, `sums[4j]` to `sums[4j + 3]` are `(r, c)`, `(r, c + 1)`, `(r + 8, c)`
// and `(r + 8, c + 1)`. A left operand in registers is eight such numbers, packed in pairs.
//
// The macro takes the columns, the length of `sums`, and the seven numbers from that length on.
#define WARPGROUP_PRODUCT(COLUMNS, COUNT, A, B, C, D, E, F, G)                                    \
    template <Major LEFT, Major RIGHT>                                                            \
    DEVICE void multiply(float (&sums)[COUNT], SharedOperand<LEFT> left,                          \
                         SharedOperand<RIGHT> right, bool add) {                                  \
        asm volatile("{ .reg .pred add; setp.ne.u32 add, %" #A ", 0;\n"                           \
                     "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 "            \
                     "{" NAMES_##COUNT "}, %" #B ", %" #C ", add, 1, 1, %" #D ", %" #E "; }"      \
                     : SUMS_##COUNT(0)                                                            \
                     : "r"((u32)add), "l"(left.descriptor()), "l"(right.descriptor()),            \
                       "n"((int)LEFT), "n"((int)RIGHT));                                          \
    }                                                                                             \
    template <class Right>                                                                        \
    DEVICE void multiply(float (&sums)[COUNT], const u32 (&left)[4], Right right, bool add) {     \
        asm volatile("{ .reg .pred add; setp.ne.u32 add, %" #A ", 0;\n"                           \
                     "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 "            \
                     "{" NAMES_##COUNT "}, {%" #B ", %" #C ", %" #D ", %" #E "}, %" #F            \
                     ", add, 1, 1, %" #G "; }"                                                    \
                     : SUMS_##COUNT(0)                                                            \
                     : "r"((u32)add), "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]),     \
                       "l"(right.descriptor()), "n"((int)Right::LAYOUT));                         \
    }
WARPGROUP_PRODUCT(16, 8, 8, 9, 10, 11, 12, 13, 14)
WARPGROUP_PRODUCT(32, 16, 16, 17, 18, 19, 20, 21, 22)
WARPGROUP_PRODUCT(64, 32, 32, 33, 34, 35, 36, 37, 38)
WARPGROUP_PRODUCT(128, 64, 64, 65, 66, 67, 68, 69, 70)
WARPGROUP_PRODUCT(256, 128, 128, 129, 130, 131, 132, 133, 134)

// Like `multiply`, for a left operand in `Format` and a right one in E4M3: 64 by 32 times 32 by 256.
// The sums keep fewer bits than `f32` has.
#define FP8_PRODUCT(Format)                                                                       \
    DEVICE void multiply_fp8(Format, float (&sums)[128], SharedOperand<INNER> left,               \
                             SharedOperand<INNER> right, bool add) {                              \
        asm volatile("{ .reg .pred add; setp.ne.u32 add, %128, 0;\n"                              \
                     "wgmma.mma_async.sync.aligned.m64n256k32.f32." #Format ".e4m3 "              \
                     "{" NAMES_128 "}, %129, %130, add, 1, 1; }"                                  \
                     : SUMS_128(0)                                                                \
                     : "r"((u32)add), "l"(left.descriptor()), "l"(right.descriptor()));           \
    }
FP8_PRODUCT(e4m3)
FP8_PRODUCT(e5m2)

// Likewise E5M2 times E4M3: 64 by 32 times 32 by 128.
DEVICE void multiply_e5m2(float (&sums)[64], SharedOperand<INNER> left, SharedOperand<INNER> right,
                          bool add) {
    asm volatile("{ .reg .pred add; setp.ne.u32 add, %64, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k32.f32.e5m2.e4m3 "
                 "{" NAMES_64 "}, %65, %66, add, 1, 1; }"
                 : SUMS_64(0)
                 : "r"((u32)add), "l"(left.descriptor()), "l"(right.descriptor()));
}
