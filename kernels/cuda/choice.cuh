// What the candidates for sampling share. Each has one block for a row of logits, whose threads take turns at its
// tokens.
#pragma once

#include "element.cuh"
#include "reduce.cuh"

// These two mirror the structs in src/cuda/sample.rs. Offsets count words, and -1 stands for none.
struct Choice {
    int given;
    int top;
    int scores;
    int mask;
    int adjustments;
    int adjustment_count;
    float repetition_penalty;
    // log2(e) over the temperature; 0 for greedy.
    float scale;
    float min_p;
    int top_k;
    float top_p;
    float uniform;
};

struct Adjustment {
    int token;
    float bias;
    int repeated;
    float penalty;
};

#define FOR_OWN_TOKENS(token) _Pragma("unroll 8") for (int token = threadIdx.x; token < vocab; token += blockDim.x)

struct alignas(8) Scored {
    float logit;
    int token;

    __device__ static Scored none() { return {-INFINITY, -1}; }
    __device__ bool beats(Scored other) const {
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

__device__ inline Scored best_of_block(Scored own) {
    return across_block(own, Scored::none(), [](Scored a, Scored b) { return a.beats(b) ? a : b; });
}

// The best of this thread's tokens that rank below `limit`.
__device__ inline Scored own_best(const float* logits, int vocab, Scored limit = {INFINITY, -1}) {
    Scored best = Scored::none();
    FOR_OWN_TOKENS(token) {
        Scored other = {logits[token], token};
        if (other.logit > best.logit && limit.beats(other)) best = other;
    }
    return best;
}

__device__ inline void adjust(float* out, const float* logits, int vocab, const Choice& choice, const int* words) {
    auto allows = [&](int token) { return choice.mask < 0 || (words[choice.mask + token / 32] >> token % 32 & 1); };
    FOR_OWN_TOKENS(token) out[token] = allows(token) ? logits[token] : -INFINITY;
    __syncthreads();
    for (int index = threadIdx.x; index < choice.adjustment_count; index += blockDim.x) {
        Adjustment change = reinterpret_cast<const Adjustment*>(words + choice.adjustments)[index];
        float logit = logits[change.token] + change.bias;
        if (change.repeated) {
            logit = logit > 0 ? logit / choice.repetition_penalty : logit * choice.repetition_penalty;
            logit = fminf(fmaxf(logit, -3.40282347e38f), 3.40282347e38f);
        }
        if (allows(change.token)) out[change.token] = logit - change.penalty;
    }
    __syncthreads();
}
