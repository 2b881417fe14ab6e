// Every kernel, for one element type: bf16, or f16 with -DFLOAT16.

#include "attention.cuh"
#include "matmul.cuh"
#include "rotary.cuh"
#include "rowwise.cuh"
#include "sample.cuh"
