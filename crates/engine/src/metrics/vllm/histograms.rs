//! vLLM's histograms. Each has vLLM's bucket bounds among ours, so that a rule on `le` carries over.

use paceline_scheduler::{Event, Timeline};

use crate::metrics::buckets::Buckets;
use crate::metrics::bulk::BulkHistogram;
use crate::metrics::catalogue::{GAP, PREFILL, QUEUE, STEP_TOKENS, TOTAL, TTFT};
use crate::metrics::registry::Registry;

const REQUEST_SECONDS: &[f64] =
    &[0.3, 0.5, 0.8, 1., 1.5, 2., 2.5, 5., 10., 15., 20., 30., 40., 50., 60., 120., 240., 480., 960., 1920., 7680.];
const TTFT_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1., 2.5, 5., 7.5, 10., 20., 40., 80., 160., 640.,
    2560.,
];
const GAP_SECONDS: &[f64] =
    &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1., 2.5, 5., 7.5, 10., 20., 40., 80.];
/// vLLM's bounds stop at the model's context length. These cover any model.
const REQUEST_TOKENS: &[f64] =
    &[1., 2., 5., 10., 20., 50., 100., 200., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 2e6, 5e6, 1e7];
const ITERATION_TOKENS: &[f64] = &[1., 8., 16., 32., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384.];
const CHOICES: &[f64] = &[1., 2., 5., 10., 20.];
const PREEMPTIONS: &[f64] = &[1., 2., 3., 4., 5., 10., 20.];

/// What a complete request adds to a histogram.
type Sample = fn(&Timeline) -> f64;

pub struct Histograms {
    ttft: BulkHistogram,
    queue: BulkHistogram,
    prefill: BulkHistogram,
    gap: BulkHistogram,
    mean_gap: BulkHistogram,
    step_tokens: BulkHistogram,
    of_complete_requests: Vec<(BulkHistogram, Sample)>,
}

impl Histograms {
    pub fn new(registry: &Registry) -> Self {
        let seconds =
            |name, help, bounds| registry.bulk_histogram(name, help, Buckets::seconds().with_vllm_bounds(bounds));
        let counts =
            |name, help, bounds| registry.bulk_histogram(name, help, Buckets::counts().with_vllm_bounds(bounds));
        let few = |name, help, bounds| registry.bulk_histogram(name, help, Buckets::new([]).with_vllm_bounds(bounds));
        let time = |name, help, sample: Sample| (seconds(name, help, REQUEST_SECONDS), sample);
        let tokens = |name, help, sample: Sample| (counts(name, help, REQUEST_TOKENS), sample);
        let of_complete_requests = vec![
            time("e2e_request_latency_seconds", TOTAL, |request| {
                request.total_time().unwrap_or_default().as_secs_f64()
            }),
            time("request_decode_time_seconds", "From a request's first token to its last.", |request| {
                request.decode_time().unwrap_or_default().as_secs_f64()
            }),
            time("request_inference_time_seconds", "From a request's first step to its end.", |request| {
                let total = request.total_time().unwrap_or_default();
                total.saturating_sub(request.queue_time().unwrap_or_default()).as_secs_f64()
            }),
            tokens("request_prompt_tokens", "A request's prompt tokens.", |request| request.prompt_tokens as f64),
            tokens("request_prefill_kv_computed_tokens", "A request's prompt tokens that were computed.", |request| {
                request.prompt_tokens.saturating_sub(request.cached_tokens) as f64
            }),
            tokens("request_generation_tokens", "A request's generated tokens.", |request| {
                request.output_tokens() as f64
            }),
            tokens("request_max_num_generation_tokens", "The tokens of a request's longest choice.", |request| {
                request.choices.iter().map(Vec::len).max().unwrap_or(0) as f64
            }),
            tokens("request_params_max_tokens", "The most tokens that a request allowed a choice.", |request| {
                request.max_tokens as f64
            }),
            (few("request_params_n", "A request's choices.", CHOICES), |request| request.choices.len() as f64),
            (few("request_num_preemptions", "A request's preemptions.", PREEMPTIONS), |request| {
                request.preemptions as f64
            }),
        ];
        Self {
            ttft: seconds("time_to_first_token_seconds", TTFT, TTFT_SECONDS),
            queue: seconds("request_queue_time_seconds", QUEUE, REQUEST_SECONDS),
            prefill: seconds("request_prefill_time_seconds", PREFILL, REQUEST_SECONDS),
            gap: seconds("inter_token_latency_seconds", GAP, GAP_SECONDS),
            mean_gap: seconds(
                "request_time_per_output_token_seconds",
                "A request's mean gap between tokens.",
                GAP_SECONDS,
            ),
            step_tokens: counts("iteration_tokens_total", STEP_TOKENS, ITERATION_TOKENS),
            of_complete_requests,
        }
    }

    pub fn record(&self, event: &Event) {
        match *event {
            Event::Started { queue } => self.queue.record(queue.as_secs_f64()),
            Event::FirstToken { ttft, prefill } => {
                self.ttft.record(ttft.as_secs_f64());
                self.prefill.record(prefill.as_secs_f64());
            }
            Event::Gaps { gap, count } => self.gap.record_many(gap.as_secs_f64(), count),
            Event::Stepped { input_tokens, .. } => self.step_tokens.record(input_tokens as f64),
            Event::Ended { ref timeline, .. } => {
                timeline.mean_gap().iter().for_each(|gap| self.mean_gap.record(gap.as_secs_f64()));
                if timeline.is_complete() {
                    self.of_complete_requests.iter().for_each(|(histogram, sample)| histogram.record(sample(timeline)));
                }
            }
            _ => {}
        }
    }

    pub fn render(&self, text: &mut String) {
        let named = [&self.ttft, &self.queue, &self.prefill, &self.gap, &self.mean_gap, &self.step_tokens];
        let listed = self.of_complete_requests.iter().map(|(histogram, _)| histogram);
        named.into_iter().chain(listed).for_each(|histogram| histogram.render(text));
        // The name in older dashboards.
        self.gap.render_as("vllm:time_per_output_token_seconds", text);
    }
}
