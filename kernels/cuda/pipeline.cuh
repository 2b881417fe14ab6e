// What the kernels for Hopper share. A block has three warpgroups. The first produces: it fills a ring of stages in
// shared memory, mostly through TMA. The other two consume the stages with wgmma, and get most of the registers.
#pragma once

#include "reduce.cuh"
#include "tile.cuh"
#include "wgmma.cuh"

constexpr int WARPGROUP = 128, CONSUMERS = 2, PIPELINE_THREADS = (1 + CONSUMERS) * WARPGROUP;
// A block gets all the shared memory that it can have, as in src/cuda/hopper.rs. The last part is for barriers.
constexpr int PIPELINE_BYTES = 227 << 10, BARRIERS_AT = PIPELINE_BYTES - 1024;

__device__ inline unsigned pipeline_memory() {
    extern __shared__ __align__(1024) char pipeline_shared[];
    return shared_address(pipeline_shared);
}

// The shuffle tells the compiler that it is the same for a whole warp.
__device__ inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// Runs each warpgroup's role. A consumer is given its number.
template <int PRODUCER_REGISTERS, typename Produce, typename Consume>
__device__ inline void take_roles(Produce produce, Consume consume) {
    constexpr int AT_LAUNCH = 168, CONSUMER_REGISTERS = AT_LAUNCH + (AT_LAUNCH - PRODUCER_REGISTERS) / CONSUMERS;
    int warpgroup = warp_index() / 4;
    if (warpgroup == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        produce();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        consume(warpgroup - 1);
    }
}

// TMA and wgmma see ordinary writes to shared memory only after this.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier for some of a block's warps. Number 0 is that of __syncthreads.
struct NamedBarrier {
    int number, threads;

    __device__ void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
    __device__ void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
};

// What cuTensorMapEncodeTiled gives.
struct alignas(64) TensorMap {
    unsigned long long opaque[16];

    // Before the first use of one that is in global memory.
    __device__ void acquire() const {
        asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(this) : "memory");
    }
};

// A phase ends once it has all its arrivals, and all the bytes that they announced have been copied.
struct MBarrier {
    unsigned address;

    __device__ void initialise(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    __device__ void arrive_for_warp() const {
        __syncwarp();
        if (lane() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    __device__ void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // The thread arrives when the chunks that it has asked for are there.
    __device__ void arrive_after_chunks() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }

    __device__ void await(unsigned parity) const {
        asm volatile(
            "{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra AGAIN; "
            "}" ::"r"(address),
            "r"(parity)
            : "memory");
    }

    // The addresses and the size are multiples of 16.
    __device__ void copy(unsigned to, const void* from, int bytes) const {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
            "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(address)
            : "memory");
    }

    // What lies outside the tensor becomes zeros, and counts as copied.
    __device__ void copy_box(unsigned to, const TensorMap& map, int column, int row) const {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::
                "r"(to),
            "l"(&map), "r"(column), "r"(row), "r"(address)
            : "memory");
    }
};

// Step s of a kernel uses stage s % COUNT. One barrier says that a stage is filled, and another that it is read.
template <int COUNT, int BYTES>
struct Ring {
    static_assert(COUNT >= 3 && BYTES % 1024 == 0);
    static constexpr int ALL_BYTES = COUNT * BYTES, BARRIER_BYTES = 16 * COUNT;
    unsigned stages, barriers;

    __device__ unsigned stage(unsigned step) const { return stages + step % COUNT * BYTES; }
    __device__ MBarrier filled(unsigned step) const { return {barriers + step % COUNT * 16}; }
    __device__ MBarrier emptied(unsigned step) const { return {filled(step).address + 8}; }

    // By one thread, before a barrier for the block.
    __device__ void initialise(int filling_arrivals, int reading_warps) const {
#pragma unroll
        for (int step = 0; step < COUNT; step++) {
            filled(step).initialise(filling_arrivals);
            emptied(step).initialise(reading_warps);
        }
        fence_async_proxy();
    }

    // A new barrier counts the phase before its first as ended, so the first round does not wait.
    __device__ unsigned await_room(unsigned step) const {
        emptied(step).await(~(step / COUNT) & 1);
        return stage(step);
    }

    __device__ unsigned await_contents(unsigned step) const {
        filled(step).await(step / COUNT & 1);
        return stage(step);
    }

    __device__ void release(unsigned step) const { emptied(step).arrive_for_warp(); }
};
