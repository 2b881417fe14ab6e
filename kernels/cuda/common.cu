// What any model needs. Like the other modules, it is compiled once for bf16, and once with -DFLOAT16.

#include "attention.cuh"
#include "experts.cuh"
#include "matmul.cuh"
#include "offload.cuh"
#include "rotary.cuh"
#include "rowwise.cuh"
#include "sample.cuh"
