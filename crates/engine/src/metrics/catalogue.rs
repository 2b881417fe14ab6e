//! The name and meaning of each `paceline_` series. All are registered at start, so the first scrape has them.

use metrics::{Counter, Gauge, Histogram};
use paceline_core::EndReason;
use paceline_scheduler::Load;

use super::buckets::Buckets;
use super::bulk::BulkHistogram;
use super::float_counter::FloatCounter;
use super::registry::Registry;
use crate::options::{Identity, Setup};

// The descriptions that the `vllm:` series share.
pub const RUNNING: &str = "Sequences that hold a slot and KV blocks.";
pub const WAITING: &str = "Sequences in the queue, from their arrival or preemption.";
pub const KV_USAGE: &str = "Share of the KV pool that live requests hold, from 0 to 1.";
pub const PROMPT_TOKENS: &str = "Prompt tokens read, cached ones included.";
pub const CACHED_TOKENS: &str = "Prompt tokens that came from the prefix cache.";
pub const OUTPUT_TOKENS: &str = "Tokens generated.";
pub const PREEMPTIONS: &str = "Times that a sequence went back to the queue because the KV pool was full.";
pub const ENDED: &str = "Requests that have ended, by how.";
pub const TTFT: &str = "From a request's arrival to its first token.";
pub const QUEUE: &str = "From a request's arrival to its first step.";
pub const PREFILL: &str = "From a request's first step to its first token.";
pub const GAP: &str = "Between two tokens of a sequence.";
pub const TOTAL: &str = "From a request's arrival to the end of its complete reply.";
pub const STEP_TOKENS: &str = "Tokens that a step computed.";

pub struct LoadGauges {
    pub running: Gauge,
    pub waiting: Gauge,
    pub kv_usage: Gauge,
}

impl LoadGauges {
    pub fn set(&self, load: Load) {
        self.running.set(load.running as f64);
        self.waiting.set(load.waiting as f64);
        self.kv_usage.set(load.kv_usage);
    }
}

pub struct SpeculationCounters {
    drafts: Counter,
    draft_tokens: Counter,
    accepted_tokens: Counter,
}

impl SpeculationCounters {
    pub fn new(registry: &Registry, prefix: &str) -> Self {
        let counter = |name, help| registry.counter(&format!("{prefix}_{name}_total"), help);
        Self {
            drafts: counter("drafts", "Times that a step verified a draft for a sequence."),
            draft_tokens: counter("draft_tokens", "Draft tokens that were verified."),
            accepted_tokens: counter("accepted_tokens", "Draft tokens that were accepted."),
        }
    }

    pub fn count(&self, tokens: usize, accepted: usize, rows: usize) {
        self.drafts.increment(rows as u64);
        self.draft_tokens.increment((tokens * rows) as u64);
        self.accepted_tokens.increment((accepted * rows) as u64);
    }
}

const DRAFTED_AT: &str = "Draft tokens that were verified, by their position in the draft.";
pub const ACCEPTED_AT: &str = "Accepted draft tokens, by their position in the draft.";

pub fn by_position(registry: &Registry, setup: &Setup, name: &str, help: &'static str) -> Vec<Counter> {
    let positions = 0..setup.speculation.map_or(0, |speculation| speculation.drafts);
    positions.map(|position| registry.with(&[("position", &position.to_string())]).counter(name, help)).collect()
}

pub struct PacelineSeries {
    pub load: LoadGauges,
    pub ttft_target: Gauge,
    pub rate_target: Gauge,
    pub oldest_wait: Gauge,
    pub offload_usage: Gauge,
    pub saved_blocks: Counter,
    pub restored_blocks: Counter,
    pub speculation: SpeculationCounters,
    /// One for each position in a draft.
    pub drafted_at: Vec<Counter>,
    pub accepted_at: Vec<Counter>,
    pub reasoning_tokens: Counter,
    pub first_visible_token: Histogram,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub output_tokens: Counter,
    pub preemptions: Counter,
    pub busy_seconds: FloatCounter,
    /// In the order of [`EndReason::ALL`].
    pub ended: [Counter; EndReason::ALL.len()],
    pub rejected: Counter,
    pub on_target: Counter,
    pub cost_dollars: FloatCounter,
    pub ttft: Histogram,
    pub queue: Histogram,
    pub prefill: Histogram,
    pub gap: BulkHistogram,
    pub total: Histogram,
    pub user_rate: Histogram,
    pub step_time: Histogram,
    pub prediction_error: Histogram,
    pub step_sequences: Histogram,
    pub step_tokens: Histogram,
}

impl PacelineSeries {
    pub fn new<'a>(registry: &Registry<'a>, setup: &'a Setup) -> Self {
        let Identity { model, device, dtype, quantization, version, .. } = &setup.identity;
        let info = [
            ("model", model),
            ("device", device),
            ("dtype", dtype),
            ("quantization", quantization),
            ("version", version),
        ];
        registry.with(&info.map(|(name, value)| (name, value.as_str()))).gauge("info", "What is being served.").set(1);
        let outcome = |name| registry.with(&[("outcome", name)]).counter("requests_total", ENDED);
        Self {
            load: LoadGauges {
                running: registry.gauge("requests_running", RUNNING),
                waiting: registry.gauge("requests_waiting", WAITING),
                kv_usage: registry.gauge("kv_cache_usage_ratio", KV_USAGE),
            },
            ttft_target: registry.gauge("ttft_target_seconds", "The time to first token to hold; 0 without a target."),
            rate_target: registry
                .gauge("user_tokens_per_second_target", "The pace to hold for each user; 0 without a target."),
            oldest_wait: registry.gauge("oldest_wait_seconds", "The longest wait of those in the queue now."),
            offload_usage: registry.gauge("kv_offload_usage_ratio", "Share of --kv-offload-gb in use, from 0 to 1."),
            saved_blocks: registry.counter("kv_offload_saved_blocks_total", "Evicted blocks copied to host memory."),
            restored_blocks: registry.counter("kv_offload_restored_blocks_total", "Blocks restored from host memory."),
            speculation: SpeculationCounters::new(registry, "speculative"),
            drafted_at: by_position(registry, setup, "speculative_draft_tokens_by_position_total", DRAFTED_AT),
            accepted_at: by_position(registry, setup, "speculative_accepted_tokens_by_position_total", ACCEPTED_AT),
            reasoning_tokens: registry.counter("reasoning_tokens_total", "Generated tokens that were thinking."),
            first_visible_token: registry
                .histogram("first_visible_token_seconds", "From a request's arrival to its first token past thinking."),
            prompt_tokens: registry.counter("prompt_tokens_total", PROMPT_TOKENS),
            cached_tokens: registry.counter("cached_prompt_tokens_total", CACHED_TOKENS),
            output_tokens: registry.counter("output_tokens_total", OUTPUT_TOKENS),
            preemptions: registry.counter("preemptions_total", PREEMPTIONS),
            busy_seconds: registry.float_counter("busy_seconds_total", "Time spent in steps."),
            ended: EndReason::ALL.map(|reason| outcome(reason.name())),
            rejected: outcome("rejected"),
            on_target: registry.counter("requests_on_target_total", "Requests that ended whole and met every target."),
            cost_dollars: registry
                .float_counter("cost_dollars_total", "The server's cost by the wall clock, idle time included."),
            ttft: registry.histogram("ttft_seconds", TTFT),
            queue: registry.histogram("queue_seconds", QUEUE),
            prefill: registry.histogram("prefill_seconds", PREFILL),
            gap: registry.bulk_histogram("inter_token_seconds", GAP, Buckets::seconds()),
            total: registry.histogram("request_seconds", TOTAL),
            user_rate: registry
                .histogram("user_tokens_per_second", "A request's pace from its first token to its last."),
            step_time: registry.histogram("step_seconds", "The time of a step."),
            prediction_error: registry
                .histogram("step_prediction_error_ratio", "How far a step's predicted time was off, over its time."),
            step_sequences: registry.histogram("step_sequences", "Sequences in a step."),
            step_tokens: registry.histogram("step_tokens", STEP_TOKENS),
        }
    }
}
