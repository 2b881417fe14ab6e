// Attention over prompts on Hopper, for the candidate `flash_wgmma`. The rotary kernel of flash.cu comes first.
//
// A block runs one task of up to 128 queries for one KV head, over its whole context. Each consumer has 64 queries in
// shared memory, and its scores and sums in registers. It starts the scores of one tile together with the weighted
// values of the tile before, and works out the softmax while the latter run. The two consumers take turns at starting
// products, so that one's softmax also overlaps the other's products.

#include "flash.cuh"
#include "paged_tiles.cuh"

template <typename Cached, int HEAD>
struct Consumer {
    using T = Operand<Cached>;
    using Source = PagedTiles<Cached, HEAD>;
    static constexpr int KEYS = Source::KEYS;
    const Source& source;
    const Attention& params;
    const Task& task;
    int number;
    bool takes_turns;
    // The first of the warp's 16.
    int first_query = (warp_index() - 4) * 16;
    Accumulator<Cached, HEAD, HEAD> result = {0};
    float4 scores[KEYS / 8] = {};
    uint4 weights[KEYS / 16] = {};

    static __device__ NamedBarrier turn_of(int consumer) { return {1 + consumer, CONSUMERS * WARPGROUP}; }

    // Those past the task's last become zeros.
    __device__ void fetch_queries() const {
#pragma unroll 4
        for (int at = lane(); at < 16 * HEAD / 8; at += 32) {
            int query = first_query + at / (HEAD / 8), chunk = at % (HEAD / 8);
            bool wanted = query < task.queries && chunk * 8 < params.heads.size;
            const Element* from = wanted ? params.query(task, source.kv_head, query) + chunk * 8 : params.qkv;
            copy_chunk(source.queries(number).chunk(query % CONSUMER_QUERIES, chunk), from, wanted);
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        fence_async_proxy();
        NamedBarrier{1 + CONSUMERS + number, WARPGROUP}.sync();
    }

    __device__ void start_scores(unsigned tile) {
        Descriptor queries = describe(source.queries(number).address), keys = describe(tile);
        pin(scores);
        begin_products();
#pragma unroll
        for (int part = 0; part < HEAD / 16; part++) {
            start_product<T>(scores, advanced(queries, Panels<CONSUMER_QUERIES>::offset_of(part)),
                             advanced(keys, Panels<KEYS>::offset_of(part)), part > 0);
        }
        commit_products();
    }

    __device__ void start_values(unsigned tile) {
        Descriptor values = describe(tile, Panels<KEYS>::PANEL_BYTES);
        pin(result.sums), pin(weights);
        begin_products();
#pragma unroll
        for (int part = 0; part < KEYS / 16; part++) {
            start_product<T, true>(result.sums, weights[part], advanced(values, part * 16 * PANEL_ROW_BYTES));
        }
        commit_products();
    }

    __device__ void hide_unseen(int first_key, int upper_position, int lower_position) {
        // Keys are counted from the lane's first.
        int own = first_key + lane() % 4 * 2;
        auto last_unseen = [&](int position) { return max(position - params.window, -1); };
        int upper_last = task.last_seen(upper_position) - own, upper_unseen = last_unseen(upper_position) - own;
        int lower_last = task.last_seen(lower_position) - own, lower_unseen = last_unseen(lower_position) - own;
#pragma unroll
        for (int group = 0; group < KEYS / 8; group++) {
            int key = 8 * group;
            if (key > upper_last || key <= upper_unseen) scores[group].x = -INFINITY;
            if (key + 1 > upper_last || key + 1 <= upper_unseen) scores[group].y = -INFINITY;
            if (key > lower_last || key <= lower_unseen) scores[group].z = -INFINITY;
            if (key + 1 > lower_last || key + 1 <= lower_unseen) scores[group].w = -INFINITY;
        }
    }

    // Turns the scores into weights where they are. Returns the factors by which the earlier sums shrink.
    __device__ float4 exponentiate() {
        float upper_top = -INFINITY, lower_top = -INFINITY, scale = params.score_scale;
#pragma unroll
        for (int group = 0; group < KEYS / 8; group++) {
            float4 score = scores[group];
            upper_top = fmaxf(upper_top, fmaxf(score.x, score.y));
            lower_top = fmaxf(lower_top, fmaxf(score.z, score.w));
        }
        Softmax &upper = result.upper, &lower = result.lower;
        float upper_shrink = upper.raise_to(upper_top * scale), lower_shrink = lower.raise_to(lower_top * scale);
#pragma unroll
        for (int group = 0; group < KEYS / 8; group++) {
            float4& score = scores[group];
            score = {power_of_2(score.x * scale - upper.top), power_of_2(score.y * scale - upper.top),
                     power_of_2(score.z * scale - lower.top), power_of_2(score.w * scale - lower.top)};
            upper.total += score.x + score.y;
            lower.total += score.z + score.w;
        }
        return {upper_shrink, upper_shrink, lower_shrink, lower_shrink};
    }

    __device__ void narrow_weights() {
#pragma unroll
        for (int part = 0; part < KEYS / 16; part++) {
            float4 left = scores[2 * part], right = scores[2 * part + 1];
            weights[part] = {narrow<T>(left.x, left.y), narrow<T>(left.z, left.w), narrow<T>(right.x, right.y),
                             narrow<T>(right.z, right.w)};
        }
    }

    __device__ void run() {
        const auto& tiles = source.tiles;
        int turns = source.turns();
        int upper_position = params.position(task, first_query + lane() / 4);
        int lower_position = params.position(task, first_query + lane() / 4 + 8);
        // Between these, all the warp's queries see every key.
        int last_unseen = params.position(task, first_query + 15) - params.window;
        int last_seen = task.last_seen(params.position(task, first_query));
        auto softmax = [&](int turn) {
            pin(scores);
            tiles.release(2 * turn);
            int first_key = source.first_key(turn);
            if (first_key <= last_unseen || first_key + KEYS - 1 > last_seen) {
                hide_unseen(first_key, upper_position, lower_position);
            }
            return exponentiate();
        };
        fetch_queries();
        start_scores(tiles.await_contents(0));
        await_products<0>();
        softmax(0);
        narrow_weights();
        unsigned values = tiles.await_contents(1);
        if (takes_turns && number == 1 && turns > 1) turn_of(0).arrive();
#pragma unroll 1
        for (int turn = 1; turn < turns; turn++) {
            unsigned keys = tiles.await_contents(2 * turn);
            if (takes_turns) turn_of(number).sync();
            start_scores(keys);
            start_values(values);
            if (takes_turns && (number == 0 || turn + 1 < turns)) turn_of(1 - number).arrive();
            await_products<1>();
            float4 shrink = softmax(turn);
            pin(scores);
            // With no loop between them, ptxas would move the wait for the products above the softmax.
            values = tiles.await_contents(2 * turn + 1);
            await_products<0>();
            pin(result.sums);
            tiles.release(2 * turn - 1);
#pragma unroll
            for (int group = 0; group < HEAD / 8; group++) result.sums[group] = result.sums[group] * shrink;
            narrow_weights();
        }
        start_values(values);
        await_products<0>();
        pin(result.sums);
        result.store_results(params, task, source.kv_head, first_query);
    }
};

template <typename Cached, int HEAD>
__device__ inline void run_prompt_task(const Attention& params, const TensorMap& cache) {
    const Task task = params.tasks[blockIdx.x / params.heads.kv];
    const PagedTiles<Cached, HEAD> source = {params, task, int(blockIdx.x % params.heads.kv)};
    int consumers = task.queries > CONSUMER_QUERIES ? 2 : 1;
    if (threadIdx.x == 0) source.initialise(consumers);
    __syncthreads();
    begin_long_kernel();
    auto consume = [&](int number) {
        if (number < consumers) Consumer<Cached, HEAD>{source, params, task, number, consumers == 2}.run();
    };
    take_roles<40>([&] { source.produce(cache); }, consume);
}

// `cache` has a row for each line of a 16-bit cache.
#define FLASH_WGMMA(suffix, Cached, HEAD)                                                                 \
    extern "C" __global__ void __launch_bounds__(PIPELINE_THREADS, 1)                                     \
        attention_flash_wgmma_##suffix(const Attention params, const __grid_constant__ TensorMap cache) { \
        run_prompt_task<Cached, HEAD>(params, cache);                                                     \
    }

FLASH_WGMMA(64, Element, 64)
FLASH_WGMMA(128, Element, 128)
FLASH_WGMMA(256, Element, 256)
FLASH_WGMMA(64_fp8, unsigned char, 64)
FLASH_WGMMA(128_fp8, unsigned char, 128)
FLASH_WGMMA(256_fp8, unsigned char, 256)
