//! The answer of `/stats`.

use std::time::Duration;

use serde::Serialize;

use super::diagnosis::{Diagnosis, Evidence, diagnose};
use super::distribution::Percentiles;
use super::gaps::Gaps;
use super::series::Series;
use super::spend::{Parts, Spend};
use super::tally::{DecodeSteps, Tally};
use super::{Setup, Snapshot};
use crate::Identity;
use crate::record::RequestSummary;
use crate::units::{ms, per_second, ratio};

/// An engine drives one GPU, or one CPU.
const DEVICES: usize = 1;

#[derive(Debug, Serialize)]
pub struct Stats {
    server: Identity,
    uptime_s: f64,
    window_s: f64,
    diagnosis: Diagnosis,
    targets: Targets,
    running: usize,
    waiting: usize,
    preparing: usize,
    oldest_wait_ms: f64,
    requests: Requests,
    ttft_ms: Percentiles,
    first_visible_ms: Percentiles,
    user_tokens_per_second: Percentiles,
    tokens_per_second: f64,
    tokens_per_second_per_gpu: f64,
    prompt_tokens_per_second: f64,
    output_tokens: usize,
    reasoning_tokens: usize,
    inter_token_ms: Percentiles,
    gaps: Gaps,
    by_batch_size: Vec<BatchSize>,
    kv_cache: KvCache,
    kv_offload: Option<KvOffload>,
    speculation: Option<Speculation>,
    time_ratio: Parts,
    spend: Option<Spend>,
    step_prediction_error: Percentiles,
    series: Series,
    recent_requests: Vec<RequestSummary>,
    slowest_requests: Vec<RequestSummary>,
    scheduler: paceline_scheduler::Snapshot,
}

#[derive(Debug, Serialize)]
struct Targets {
    ttft_ms: Option<f64>,
    tokens_per_second: Option<f64>,
}

#[derive(Debug, Serialize)]
struct Requests {
    ended: usize,
    on_target: usize,
    on_target_ratio: Option<f64>,
    /// As `on_target_ratio`, with each refusal as a miss.
    goodput_ratio: Option<f64>,
    refused: usize,
    preemptions: usize,
}

#[derive(Debug, Serialize)]
struct BatchSize {
    batch: usize,
    steps: usize,
    user_tokens_per_second: f64,
    tokens_per_second: f64,
}

#[derive(Debug, Serialize)]
struct KvCache {
    tokens: usize,
    usage_ratio: f64,
    prompt_tokens: usize,
    cached_tokens: usize,
    prefix_hit_ratio: Option<f64>,
}

#[derive(Debug, Serialize)]
struct KvOffload {
    tokens: usize,
    usage_ratio: f64,
    saved_blocks: usize,
    restored_blocks: usize,
}

#[derive(Debug, Serialize)]
struct Speculation {
    draft_tokens: usize,
    accepted_tokens: usize,
    acceptance_ratio: Option<f64>,
}

impl Stats {
    pub(crate) fn new(snapshot: &Snapshot, setup: &Setup) -> Self {
        let Snapshot { window, load, live, recent, .. } = snapshot;
        let (mut tally, span) = window.last(window.length);
        tally.user_rate.merge(&live.user_rate);
        let rate = |tokens| per_second(tokens, span).unwrap_or(0.0);
        let time_ratio = Parts::of_time(&tally, snapshot.busy_share(&tally, span));
        let target_gap_ms = setup.pace.tokens_per_second.map(|target| 1e3 / target);
        Self {
            server: setup.identity.clone(),
            uptime_s: window.now.as_secs_f64(),
            window_s: span.as_secs_f64(),
            diagnosis: diagnose(&Evidence::new(snapshot, setup)),
            targets: Targets { ttft_ms: setup.pace.ttft.map(ms), tokens_per_second: setup.pace.tokens_per_second },
            running: load.running,
            waiting: load.waiting,
            preparing: snapshot.preparing,
            oldest_wait_ms: ms(load.oldest_wait),
            requests: Requests {
                ended: tally.ended,
                on_target: tally.on_target,
                on_target_ratio: ratio(tally.on_target as f64, tally.judged as f64),
                goodput_ratio: ratio(tally.on_target as f64, (tally.judged + tally.refused) as f64)
                    .filter(|_| setup.pace.is_set()),
                refused: tally.refused,
                preemptions: tally.preemptions,
            },
            ttft_ms: tally.ttft_ms.percentiles(),
            first_visible_ms: tally.first_visible_ms.percentiles(),
            user_tokens_per_second: tally.user_rate.percentiles(),
            tokens_per_second: rate(tally.output.tokens),
            tokens_per_second_per_gpu: rate(tally.output.tokens) / DEVICES as f64,
            prompt_tokens_per_second: rate(tally.input.tokens),
            output_tokens: tally.output.tokens,
            reasoning_tokens: tally.reasoning_tokens,
            inter_token_ms: tally.gap_ms.percentiles(),
            gaps: tally.gap_counts.report(target_gap_ms.or(tally.usual_gap_ms()).unwrap_or(0.0)),
            by_batch_size: tally.decode_steps.iter().filter_map(BatchSize::new).collect(),
            kv_cache: KvCache {
                tokens: setup.cache.tokens(),
                usage_ratio: load.kv_usage,
                prompt_tokens: tally.prompt_tokens,
                cached_tokens: tally.cached.tokens,
                prefix_hit_ratio: ratio(tally.cached.tokens as f64, tally.prompt_tokens as f64),
            },
            kv_offload: (setup.cache.host_slots > 0).then(|| KvOffload {
                tokens: setup.cache.offload_tokens(),
                usage_ratio: snapshot.offload_usage,
                saved_blocks: tally.saved_blocks,
                restored_blocks: tally.restored_blocks,
            }),
            speculation: setup.speculation.map(|_| Speculation {
                draft_tokens: tally.draft_tokens,
                accepted_tokens: tally.accepted_tokens,
                acceptance_ratio: ratio(tally.accepted_tokens as f64, tally.draft_tokens as f64),
            }),
            time_ratio,
            spend: setup.hourly_cost.map(|per_hour| Spend::new(&tally, time_ratio, span, per_hour)),
            step_prediction_error: tally.prediction_error.percentiles(),
            series: Series::new(window),
            recent_requests: recent.iter().map(|record| record.summary()).collect(),
            slowest_requests: snapshot.slowest.iter().map(|record| record.summary()).collect(),
            scheduler: snapshot.scheduler.clone(),
        }
    }
}

impl BatchSize {
    fn new((&batch, decode): (&usize, &DecodeSteps)) -> Option<Self> {
        let tokens_per_second = decode.tokens_per_second()?;
        let user_tokens_per_second = tokens_per_second / batch as f64;
        Some(Self { batch, steps: decode.steps, user_tokens_per_second, tokens_per_second })
    }
}

impl Snapshot {
    /// The step that is running counts, so that a long one does not look like idle time.
    pub(super) fn busy_share(&self, tally: &Tally, span: Duration) -> f64 {
        ratio((tally.busy + self.step_so_far).as_secs_f64(), span.as_secs_f64()).unwrap_or(0.0).min(1.0)
    }
}
