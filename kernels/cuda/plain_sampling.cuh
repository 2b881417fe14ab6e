// Sampling in which every question is one pass over all of a row's tokens.
#pragma once

#include "choice.cuh"

template <typename Term>
__device__ inline float sum_over_tokens(int vocab, Term term) {
    float own = 0;
#pragma unroll 1
    for (int token = threadIdx.x; token < vocab; token += blockDim.x) own += term(token);
    return across_block(own, 0.0f, Sum());
}

// The last number below `end` that `holds` for. It holds for `first`, and for none after one for which it does not.
template <typename Holds>
__device__ inline unsigned last_that(unsigned first, unsigned end, Holds holds) {
    while (end - first > 1) {
        unsigned middle = first + (end - first) / 2;
        holds(middle) ? first = middle : end = middle;
    }
    return first;
}

__device__ inline int draw_plainly(const float* logits, int vocab, float best, const Choice& choice) {
    // The best token weighs 1, and those that weigh at least `floor` are kept. Positive floats are ordered as their
    // bits.
    auto weight = [&](int token, unsigned floor) {
        float own = power_of_2((logits[token] - best) * choice.scale);
        return __float_as_uint(own) >= floor ? own : 0;
    };
    auto count = [&](unsigned floor) {
        return sum_over_tokens(vocab, [&](int token) { return weight(token, floor) > 0; });
    };
    auto mass = [&](unsigned floor, int end) {
        return sum_over_tokens(end, [&](int token) { return weight(token, floor); });
    };
    unsigned floor = __float_as_uint(fabsf(choice.min_p)), above_all = __float_as_uint(1) + 1;
    if (choice.top_k > 0 && choice.top_k < count(floor)) {
        floor = last_that(floor, above_all, [&](unsigned higher) { return count(higher) >= choice.top_k; });
    }
    if (choice.top_p < 1) {
        float needed = choice.top_p * mass(floor, vocab);
        floor = last_that(floor, above_all, [&](unsigned higher) { return mass(higher, vocab) >= needed; });
    }
    float total = mass(floor, vocab), mark = choice.uniform * total;
    // Rounding may put the mark at the very end, where the last token with any weight takes it.
    return last_that(0, vocab, [&](int token) {
        float before = mass(floor, token);
        return before <= mark && before < total;
    });
}

// The parameters are those of `choose_bisect`.
extern "C" __global__ void __launch_bounds__(1024, 1)
    choose_plain(int* results, float* scratch, const float* all_logits, const int* words, int first, int vocab) {
    const Choice choice = reinterpret_cast<const Choice*>(words)[first + blockIdx.x];
    const float* logits = all_logits + size_t(blockIdx.x) * vocab;
    float* adjusted = scratch + size_t(blockIdx.x) * vocab;

    int token = choice.given;
    if (sum_over_tokens(vocab, [&](int other) { return !(fabsf(logits[other]) < INFINITY); }) > 0) {
        token = -1;
    } else if (token < 0) {
        adjust(adjusted, logits, vocab, choice, words);
        Scored best = best_of_block(own_best(adjusted, vocab));
        token = best.token;
        if (token >= 0 && choice.scale > 0) token = draw_plainly(adjusted, vocab, best.logit, choice);
    }
    if (threadIdx.x == 0) results[first + blockIdx.x] = token;
    if (token < 0 || choice.scores < 0) return;

    Scored best = best_of_block(own_best(logits, vocab));
    float top = best.logit;
    float log_total =
        logf(sum_over_tokens(vocab, [&](int other) { return power_of_2((logits[other] - top) * LOG2_E); }));
    auto logprob = [&](int of) { return __float_as_int(__fsub_rn(logits[of] - top, log_total)); };
    int* scores = results + choice.scores;
    if (threadIdx.x == 0) scores[0] = logprob(token);
    for (int rank = 0; rank < choice.top; rank++) {
        if (rank > 0) best = best_of_block(own_best(logits, vocab, best));
        if (threadIdx.x == 0) scores[1 + 2 * rank] = best.token, scores[2 + 2 * rank] = logprob(best.token);
    }
}
