// Programmatic dependent launch. Every kernel of a module that is compiled for sm_90 may start while those before it
// still run. Until its wait it writes no global memory, and reads only what no kernel of the pass writes.
//
// A short kernel lets its successor start at once, so that the matmul after a norm fetches weights during the matmul
// before it. A long one waits first, which keeps the GPU from filling up with blocks that only wait.
// What a predecessor writes must not be read through ld.global.nc, which the assembler may move above the wait.
#pragma once

__device__ inline void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void start_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void begin_short_kernel() {
    start_successor();
    await_predecessor();
}

__device__ inline void begin_long_kernel() {
    await_predecessor();
    start_successor();
}

// Starts bringing a line into the L2 cache, where there is a wait to fill.
__device__ inline void prefetch(const void* address) {
#if __CUDA_ARCH__ >= 900
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}
