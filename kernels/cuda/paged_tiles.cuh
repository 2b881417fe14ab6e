// The producer of flash_wgmma.cu, which brings a task's keys and values from the paged cache.
//
// A stage is a tile of KEYS keys, or of their values, in panels of 64 dimensions. Keys and values take turns. A tile is
// made of pages of 16 slots, each of which lies in one block of the cache. Slots past the task's end may never have
// been written, so they become zeros. A 16-bit cache goes straight into the tiles. An FP8 cache goes into a ring of its
// own, from which the producer's other warps widen it.
#pragma once

#include "pipeline.cuh"
#include "rotary.cuh"

// As in src/cuda/attention/wgmma.rs.
constexpr int PAGE = 16, CONSUMER_QUERIES = 64;

// ROWS rows of 16-bit values, as wgmma takes them.
template <int ROWS>
struct Panels {
    static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
    unsigned address;

    __device__ unsigned chunk(int row, int index) const {
        return Tile<PANEL_ROW_BYTES>{address + index / 8 * PANEL_BYTES}.chunk(row, index % 8);
    }

    // Of 16 dimensions, from the rows' start.
    static __device__ int offset_of(int part) { return part / 4 * PANEL_BYTES + part % 4 * DEPTH_BYTES; }
};

template <typename Cached, int HEAD>
struct PagedTiles {
    static constexpr bool IS_FP8 = sizeof(Cached) == 1;
    // A head of 256 has no registers for more. One of 64 takes the steps of flash.cuh, and so rounds its weights alike.
    static constexpr int KEYS = HEAD == 128 ? 128 : 64, PAGES = KEYS / PAGE, TILE_BYTES = KEYS * HEAD * 2;
    static constexpr int QUERIES_BYTES = CONSUMER_QUERIES * HEAD * 2, WIDENING_WARPS = 3;
    // What the queries leave, counted in tiles. A stage of codes takes half of one.
    static constexpr int ROOM = (BARRIERS_AT - CONSUMERS * QUERIES_BYTES) / TILE_BYTES;
    using Codes = Ring<4, TILE_BYTES / 2>;
    using Tiles = Ring<IS_FP8 ? ROOM - 2 : ROOM, TILE_BYTES>;
    const Attention& params;
    const Task& task;
    int kv_head;
    Tiles tiles = {pipeline_memory() + CONSUMERS * QUERIES_BYTES, pipeline_memory() + BARRIERS_AT};
    Codes codes = {tiles.stages + Tiles::ALL_BYTES, tiles.barriers + Tiles::BARRIER_BYTES};

    __device__ Panels<CONSUMER_QUERIES> queries(int consumer) const {
        return {pipeline_memory() + consumer * QUERIES_BYTES};
    }

    __device__ int first_key(int turn) const { return task.start / PAGE * PAGE + turn * KEYS; }
    __device__ int turns() const { return (task.end - first_key(0) + KEYS - 1) / KEYS; }

    __device__ void initialise(int consumers) const {
        tiles.initialise(IS_FP8 ? WIDENING_WARPS : 1, 4 * consumers);
        if (IS_FP8) codes.initialise(1, WIDENING_WARPS);
    }

    __device__ void produce(const TensorMap& map) const {
        if (warp_index() == 0) {
            fetch(map);
        } else if constexpr (IS_FP8) {
#pragma unroll 1
            for (int turn = 0; turn < turns(); turn++) widen_tile<false>(turn), widen_tile<true>(turn);
        }
    }

    // Each lane looks after one page.
    __device__ void fetch(const TensorMap& map) const {
#pragma unroll 1
        for (int turn = 0; turn < turns(); turn++) {
            int key = first_key(turn) + lane() * PAGE, slots = lane() < PAGES ? min(PAGE, task.end - key) : 0;
            int line = slots > 0 ? params.key_line(task, kv_head, key) : 0;
#pragma unroll 1
            for (int step = 2 * turn; step < 2 * turn + 2; step++, line += params.heads.block_size) {
                IS_FP8 ? fetch_codes(step, line, slots) : fetch_tile(step, line, slots, map);
            }
        }
    }

    __device__ const Cached* cached(int line) const {
        return static_cast<const Cached*>(params.cache) + size_t(line) * params.heads.size;
    }

    __device__ void fetch_codes(int step, int line, int slots) const {
        int size = params.heads.size;
        unsigned stage = codes.await_room(step);
        if (lane() == 0) codes.filled(step).arrive_expecting(min(KEYS, task.end - first_key(step / 2)) * size);
        __syncwarp();
        if (slots > 0) codes.filled(step).copy(stage + lane() * PAGE * size, cached(line), slots * size);
    }

    __device__ void fetch_tile(int step, int line, int slots, const TensorMap& map) const {
        Panels<KEYS> tile = {tiles.await_room(step)};
        bool is_ragged = slots > 0 && slots < PAGE;
        unsigned ragged = __ballot_sync(ALL_LANES, is_ragged);
        if (ragged) {
            int page = 31 - __clz(ragged);
            copy_ragged(tile, page, __shfl_sync(ALL_LANES, line, page), __shfl_sync(ALL_LANES, slots, page));
        }
        if (lane() == 0) tiles.filled(step).arrive_expecting(TILE_BYTES - (ragged ? TILE_BYTES / PAGES : 0));
        __syncwarp();
        if (lane() >= PAGES || is_ragged) return;
#pragma unroll
        for (int panel = 0; panel < HEAD / 64; panel++) {
            // A page outside the cache gives zeros.
            tiles.filled(step).copy_box(tile.chunk(lane() * PAGE, 8 * panel), map, 64 * panel,
                                        slots > 0 ? line : -PAGE);
        }
    }

    // TMA takes only whole pages.
    __device__ void copy_ragged(Panels<KEYS> tile, int page, int line, int slots) const {
#pragma unroll 1
        for (int at = lane(); at < PAGE * HEAD / 8; at += 32) {
            int slot = at / (HEAD / 8), chunk = at % (HEAD / 8);
            bool wanted = slot < slots && chunk * 8 < params.heads.size;
            copy_chunk(tile.chunk(page * PAGE + slot, chunk), wanted ? cached(line + slot) + chunk * 8 : cached(0),
                       wanted);
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        fence_async_proxy();
        __syncwarp();
    }

    // Also puts the dimensions back in order, from that of `key_place` and `value_place`.
    template <bool OF_VALUES>
    __device__ void widen_tile(int turn) const {
        constexpr int PARTS = HEAD / 16;
        int step = 2 * turn + OF_VALUES, size = params.heads.size, keys = task.end - first_key(turn);
        unsigned from = codes.await_contents(step);
        Panels<KEYS> tile = {tiles.await_room(step)};
        auto low = [](unsigned word) { return widen_codes<__half, 0, OF_VALUES ? 2 : 1>(word); };
        auto high = [](unsigned word) { return widen_codes<__half, OF_VALUES ? 1 : 2, 3>(word); };
#pragma unroll 2
        for (unsigned at = threadIdx.x - 32; at < KEYS * PARTS; at += 32 * WIDENING_WARPS) {
            // Every other panel takes the neighbouring row, which falls into other banks.
            int part = at % PARTS, row = at / PARTS ^ part / 4 % 2;
            uint4 words = {};
            if (row < keys && 16 * part < size) words = read_shared<uint4>(from + row * size + 16 * part);
            write_shared(tile.chunk(row, 2 * part), uint4{low(words.x), low(words.y), low(words.z), low(words.w)});
            write_shared(tile.chunk(row, 2 * part + 1),
                         uint4{high(words.x), high(words.y), high(words.z), high(words.w)});
        }
        fence_async_proxy();
        tiles.filled(step).arrive_for_warp();
        codes.release(step);
    }
};
