// The candidate `bisect`, which chooses and scores one token for each row of logits.
//
// Nothing is sorted: top-k and top-p search for the weight at which to cut, so tokens that tie there are all kept. The
// draw walks the kept tokens in the order of their ids, as the CPU's does.

#include "choice.cuh"

// The tokens that may still be drawn: those whose weight is at least `floor`.
struct KeptTokens {
    const float* weights;
    int vocab;
    float own_heaviest;
    float floor, count, mass;

    __device__ KeptTokens from(float weight) const {
        float2 own = {};
        // Once the floor is high, few threads have anything to read.
        if (own_heaviest >= weight) {
            FOR_OWN_TOKENS(token) {
                if (weights[token] >= weight) own = {own.x + 1, own.y + weights[token]};
            }
        }
        float2 all = across_block(own, float2{}, Sum());
        return {weights, vocab, own_heaviest, weight, all.x, all.y};
    }

    // Raises the floor as far as the rest is `enough`. Positive floats are ordered as their bits are.
    template <typename Enough>
    __device__ void cut(Enough enough) {
        unsigned too_high = __float_as_uint(1) + 1;
        float too_few = 0;
        while (too_high - __float_as_uint(floor) > 1 && count - too_few > 1) {
            unsigned middle = (__float_as_uint(floor) + too_high) / 2;
            KeptTokens rest = from(__uint_as_float(middle));
            if (enough(rest)) {
                *this = rest;
            } else {
                too_high = middle;
                too_few = rest.count;
            }
        }
    }

    // The token at which the running weight passes `mark`. Each round narrows the range to one warp's part of it.
    __device__ int pick(float mark) const {
        __shared__ float of_warp[32];
        int warp = threadIdx.x / 32, warps = blockDim.x / 32, start = 0, end = vocab;
        while (end - start > 1) {
            int part = (end - start + warps - 1) / warps;
            float own = 0;
#pragma unroll 8
            for (int token = start + warp * part + threadIdx.x % 32; token < min(start + (warp + 1) * part, end);
                 token += 32) {
                if (weights[token] >= floor) own += weights[token];
            }
            own = across_lanes(own, Sum());
            if (threadIdx.x % 32 == 0) of_warp[warp] = own;
            __syncthreads();
            // Where rounding leaves the mark beyond the end, the last part with any weight takes it.
            int chosen = 0;
            float left = mark;
            for (int other = 0; other < warps && left >= 0; other++) {
                if (of_warp[other] > 0) {
                    chosen = other;
                    mark = left;
                }
                left -= of_warp[other];
            }
            __syncthreads();
            start += chosen * part;
            end = min(start + part, end);
        }
        return start;
    }
};

__device__ inline int draw(float* weights, const float* logits, int vocab, float best, const Choice& choice) {
    KeptTokens kept = {weights, vocab, 0, __uint_as_float(1), 0, 0};
    float2 own = {};
    FOR_OWN_TOKENS(token) {
        // The best token weighs 1, so min-p is a plain floor.
        float weight = power_of_2((logits[token] - best) * choice.scale);
        if (weight < choice.min_p) weight = 0;
        weights[token] = weight;
        kept.own_heaviest = fmaxf(kept.own_heaviest, weight);
        own = {own.x + (weight > 0), own.y + weight};
    }
    float2 all = across_block(own, float2{}, Sum());
    kept.count = all.x;
    kept.mass = all.y;
    if (choice.top_k > 0 && choice.top_k < kept.count)
        kept.cut([&](const KeptTokens& rest) { return rest.count >= choice.top_k; });
    float needed = choice.top_p * kept.mass;
    if (choice.top_p < 1) kept.cut([&](const KeptTokens& rest) { return rest.count > 0 && rest.mass >= needed; });
    return kept.pick(choice.uniform * kept.mass);
}

// Writes the token's log-probability, and then the id and log-probability of each of the `top` likeliest.
__device__ inline void score(int* out, const float* logits, int vocab, int token, int top, Scored own, Scored best) {
    float total = 0, top_logit = best.logit;
    FOR_OWN_TOKENS(other) total += power_of_2((logits[other] - top_logit) * LOG2_E);
    float log_total = logf(across_block(total, 0.0f, Sum()));
    // One formula for all, since clients compare a token's score with the top one's for equality.
    auto logprob = [&](float logit) { return __float_as_int(__fsub_rn(logit - top_logit, log_total)); };
    if (threadIdx.x == 0) out[0] = logprob(logits[token]);
    for (int rank = 0; rank < top; rank++) {
        if (rank > 0) best = best_of_block(own);
        if (own.token == best.token) {
            out[1 + 2 * rank] = best.token;
            out[2 + 2 * rank] = logprob(best.logit);
            if (rank + 1 < top) own = own_best(logits, vocab, best);
        }
    }
}

// Row r is choice `first + r`, whose token goes to that word of `results`; -1 if there is none. Blocks have 2 warps or
// more.
extern "C" __global__ void __launch_bounds__(1024, 1)
    choose_bisect(int* results, float* scratch, const float* all_logits, const int* words, int first, int vocab) {
    const Choice choice = reinterpret_cast<const Choice*>(words)[first + blockIdx.x];
    const float* logits = all_logits + size_t(blockIdx.x) * vocab;
    float* work = scratch + size_t(blockIdx.x) * vocab;

    Scored own = Scored::none();
    FOR_OWN_TOKENS(token) {
        // A logit that is no finite number wins, and so fails the row.
        float logit = fabsf(logits[token]) < INFINITY ? logits[token] : INFINITY;
        if (logit > own.logit) own = {logit, token};
    }
    Scored raw_best = best_of_block(own), best = raw_best;
    int token = choice.given;
    if (raw_best.logit == INFINITY) {
        token = -1;
    } else if (token < 0) {
        bool adjusted = choice.mask >= 0 || choice.adjustment_count > 0;
        if (adjusted) {
            adjust(work, logits, vocab, choice, words);
            best = best_of_block(own_best(work, vocab));
        }
        token = best.token;
        if (token >= 0 && choice.scale > 0) token = draw(work, adjusted ? work : logits, vocab, best.logit, choice);
    }
    if (threadIdx.x == 0) results[first + blockIdx.x] = token;
    if (token >= 0 && choice.scores >= 0)
        score(results + choice.scores, logits, vocab, token, choice.top, own, raw_best);
}
