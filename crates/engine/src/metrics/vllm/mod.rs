//! The same facts under the names that dashboards, autoscalers and routers made for vLLM read.

mod histograms;

use metrics::{Counter, Gauge};
use metrics_exporter_prometheus::PrometheusRecorder;
use paceline_core::EndReason;
use paceline_scheduler::{Event, Load};

use self::histograms::Histograms;
use super::catalogue::{
    ACCEPTED_AT, CACHED_TOKENS, ENDED, KV_USAGE, LoadGauges, OUTPUT_TOKENS, PREEMPTIONS, PROMPT_TOKENS, RUNNING,
    SpeculationCounters, WAITING, by_position,
};
use super::registry::Registry;
use crate::options::Setup;

pub struct VllmSeries {
    load: LoadGauges,
    /// The name of `load.kv_usage` in older dashboards.
    gpu_cache_usage: Gauge,
    waiting_for_capacity: Gauge,
    prompt_tokens: [Counter; 2],
    cached_tokens: [Counter; 3],
    computed_tokens: Counter,
    output_tokens: Counter,
    speculation: SpeculationCounters,
    /// One for each position in a draft.
    accepted_at: Vec<Counter>,
    preemptions: Counter,
    /// In the order of [`EndReason::ALL`].
    ended: [Counter; EndReason::ALL.len()],
    pub queue_full: Counter,
    histograms: Histograms,
}

impl VllmSeries {
    pub fn new(recorder: &PrometheusRecorder, setup: &Setup) -> Self {
        let model = Registry::new(recorder, "vllm:", &[("model_name", &setup.identity.model)]);
        let registry = model.with(&[("engine", "0")]);
        register_constants(&registry, setup);
        let finished = |reason| {
            let name = match reason {
                EndReason::Stop | EndReason::ToolCalls => "stop",
                EndReason::Length => "length",
                EndReason::Cancelled => "abort",
                EndReason::Error => "error",
            };
            registry.with(&[("finished_reason", name)]).counter("request_success_total", ENDED)
        };
        Self {
            load: LoadGauges {
                running: registry.gauge("num_requests_running", RUNNING),
                waiting: registry.gauge("num_requests_waiting", WAITING),
                kv_usage: registry.gauge("kv_cache_usage_perc", KV_USAGE),
            },
            gpu_cache_usage: registry.gauge("gpu_cache_usage_perc", KV_USAGE),
            waiting_for_capacity: waiting_by_reason(&registry, "capacity"),
            prompt_tokens: ["prompt_tokens_total", "prefix_cache_queries_total"]
                .map(|name| registry.counter(name, PROMPT_TOKENS)),
            cached_tokens: [
                registry.counter("prefix_cache_hits_total", CACHED_TOKENS),
                registry.counter("prompt_tokens_cached_total", CACHED_TOKENS),
                prompt_tokens_by_source(&registry, "local_cache_hit"),
            ],
            computed_tokens: prompt_tokens_by_source(&registry, "local_compute"),
            output_tokens: registry.counter("generation_tokens_total", OUTPUT_TOKENS),
            speculation: SpeculationCounters::new(&registry, "spec_decode_num"),
            accepted_at: by_position(&registry, setup, "spec_decode_num_accepted_tokens_per_pos_total", ACCEPTED_AT),
            preemptions: registry.counter("num_preemptions_total", PREEMPTIONS),
            ended: EndReason::ALL.map(finished),
            queue_full: model
                .with(&[("reason", "max_num_queued_reqs")])
                .counter("admission_rejections_total", "Requests refused because the queue was full."),
            histograms: Histograms::new(&registry),
        }
    }

    pub fn record(&self, event: &Event) {
        self.histograms.record(event);
        match *event {
            Event::PromptRead { tokens, cached } => {
                self.prompt_tokens.iter().for_each(|counter| counter.increment(tokens as u64));
                self.cached_tokens.iter().for_each(|counter| counter.increment(cached as u64));
                self.computed_tokens.increment(tokens.saturating_sub(cached) as u64);
            }
            Event::Drafted { tokens, accepted, count } => {
                self.speculation.count(tokens, accepted, count);
                self.accepted_at.iter().take(accepted).for_each(|counter| counter.increment(count as u64));
            }
            Event::Preempted => self.preemptions.increment(1),
            Event::Ended { ref timeline, .. } => {
                timeline.ended.iter().for_each(|&(_, reason)| self.ended[reason as usize].increment(1));
            }
            Event::Stepped { output_tokens, .. } => self.output_tokens.increment(output_tokens as u64),
            _ => {}
        }
    }

    pub fn set_load(&self, load: Load) {
        self.load.set(load);
        self.gpu_cache_usage.set(load.kv_usage);
        self.waiting_for_capacity.set(load.waiting as f64);
    }

    pub fn render_histograms(&self, text: &mut String) {
        self.histograms.render(text);
    }
}

/// Series that never change here. Queries add them to others or join on them, and would find nothing without them.
fn register_constants(registry: &Registry, setup: &Setup) {
    let block_size = setup.cache.block_size.to_string();
    let blocks = setup.cache.blocks.to_string();
    let shape = [("block_size", block_size.as_str()), ("num_gpu_blocks", blocks.as_str())];
    registry.with(&shape).gauge("cache_config_info", "The shape of the KV pool.").set(1);
    for (state, value) in [("awake", 1), ("weights_offloaded", 0), ("discard_all", 0)] {
        registry.with(&[("sleep_state", state)]).gauge("engine_sleep_state", "The engine is always awake.").set(value);
    }
    waiting_by_reason(registry, "deferred").set(0);
    prompt_tokens_by_source(registry, "external_kv_transfer").absolute(0);
}

fn waiting_by_reason(registry: &Registry, reason: &str) -> Gauge {
    registry.with(&[("reason", reason)]).gauge("num_requests_waiting_by_reason", WAITING)
}

fn prompt_tokens_by_source(registry: &Registry, source: &str) -> Counter {
    let help = "Prompt tokens, by where their keys and values came from.";
    registry.with(&[("source", source)]).counter("prompt_tokens_by_source_total", help)
}
