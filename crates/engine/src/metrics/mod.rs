//! The scheduler's events as Prometheus series.

mod buckets;
mod bulk;
mod catalogue;
mod clients;
mod gpu;
mod registry;
mod vllm;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusHandle;
use paceline_core::GpuSensors;
use paceline_scheduler::{Event, Load, Timeline};
use parking_lot::Mutex;
use serde::Serialize;

use self::catalogue::{FRACTIONAL_COUNTERS, Own};
use self::clients::ClientSeries;
use self::gpu::GpuGauges;
use self::registry::Registry;
use self::vllm::Vllm;
use crate::stats::Setup;
use crate::units::{dollars, prediction_error};

/// The exporter keeps each sample until it is scraped or told to fold them into buckets.
const STEPS_BETWEEN_FOLDS: usize = 256;

/// The labels of `paceline_info`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Identity {
    pub model: String,
    pub device: String,
    pub dtype: String,
    pub quantization: String,
    pub version: String,
}

/// What a scrape finds.
#[derive(Default)]
pub struct Readings {
    pub load: Load,
    pub offload_usage: f64,
    pub uptime: Duration,
}

pub struct Metrics {
    pub clients: ClientSeries,
    own: Own,
    vllm: Option<Vllm>,
    gpu: Option<GpuGauges>,
    /// Locked for a whole scrape, so that two scrapes cannot mix their gauges.
    exporter: Mutex<PrometheusHandle>,
    steps: AtomicUsize,
    hourly_cost: f64,
}

impl Metrics {
    pub fn new(setup: &Setup, vllm_names: bool, sensors: Option<GpuSensors>) -> Self {
        let recorder = registry::recorder();
        let registry = Registry::new(&recorder, "paceline_", &[]);
        let (own, gpu) = (Own::new(&registry, setup), sensors.map(|sensors| GpuGauges::new(&registry, sensors)));
        let vllm = vllm_names.then(|| Vllm::new(&recorder, setup));
        let hourly_cost = setup.hourly_cost.unwrap_or(0.0);
        let clients = ClientSeries::new(&registry);
        Self {
            clients,
            own,
            vllm,
            gpu,
            exporter: Mutex::new(recorder.handle()),
            steps: AtomicUsize::new(0),
            hourly_cost,
        }
    }

    pub fn record(&self, event: &Event) {
        self.vllm.iter().for_each(|vllm| vllm.record(event));
        let own = &self.own;
        match *event {
            Event::Started { queue } => own.queue.record(queue),
            Event::PromptRead { tokens, cached } => {
                own.prompt_tokens.increment(tokens as u64);
                own.cached_tokens.increment(cached as u64);
            }
            Event::FirstToken { ttft, prefill } => {
                own.ttft.record(ttft);
                own.prefill.record(prefill);
            }
            Event::FirstVisibleToken(time) => own.first_visible_token.record(time),
            Event::Reasoned(tokens) => own.reasoning_tokens.increment(tokens as u64),
            Event::Drafted { tokens, accepted } => own.speculation.count(tokens, accepted),
            Event::Copied { saved, restored } => {
                own.saved_blocks.increment(saved as u64);
                own.restored_blocks.increment(restored as u64);
            }
            Event::Gaps { gap, count } => own.gap.record_many(gap.as_secs_f64(), count),
            Event::Preempted => own.preemptions.increment(1),
            Event::Ended { ref timeline, .. } => self.record_end(timeline),
            Event::Stepped { time, sequences, input_tokens, output_tokens, predicted, .. } => {
                own.busy_seconds.increment(time);
                own.step_time.record(time);
                if let Some(error) = prediction_error(predicted, time) {
                    own.prediction_error.record(error);
                }
                own.step_sequences.record(sequences as f64);
                own.step_tokens.record(input_tokens as f64);
                own.output_tokens.increment(output_tokens as u64);
            }
        }
    }

    pub fn count_rejection(&self) {
        self.own.rejected.increment(1);
    }

    pub fn count_full_queue(&self) {
        self.vllm.iter().for_each(|vllm| vllm.queue_full.increment(1));
    }

    /// Called after each step, since a timer would keep an idle server awake.
    pub fn fold_samples_now_and_then(&self) {
        if self.steps.fetch_add(1, Relaxed).is_multiple_of(STEPS_BETWEEN_FOLDS)
            && let Some(exporter) = self.exporter.try_lock()
        {
            exporter.run_upkeep();
        }
    }

    pub fn render(&self, read: impl FnOnce() -> Readings) -> String {
        let exporter = self.exporter.lock();
        self.gpu.iter().for_each(GpuGauges::read);
        let Readings { load, offload_usage, uptime } = read();
        self.own.load.set(load);
        self.vllm.iter().for_each(|vllm| vllm.set_load(load));
        self.own.offload_usage.set(offload_usage);
        self.own.oldest_wait.set(load.oldest_wait);
        self.own.cost_dollars.set(dollars(uptime, self.hourly_cost));
        let mut text = exporter.render();
        self.own.gap.render(&mut text);
        self.vllm.iter().for_each(|vllm| vllm.render_histograms(&mut text));
        FRACTIONAL_COUNTERS.iter().fold(text, |text, name| {
            let declared = |kind| format!("# TYPE paceline_{name} {kind}\n");
            text.replacen(&declared("gauge"), &declared("counter"), 1)
        })
    }

    fn record_end(&self, timeline: &Timeline) {
        let own = &self.own;
        let (Some((_, reason)), Some(total)) = (timeline.ended, timeline.total_time()) else { return };
        own.ended[reason as usize].increment(1);
        own.on_target.increment(u64::from(timeline.on_target == Some(true)));
        if let Some(gap) = timeline.mean_gap() {
            own.user_rate.record(gap.as_secs_f64().recip());
        }
        // A request that was cut short says nothing about how long a reply takes.
        if timeline.is_complete() {
            own.total.record(total);
        }
    }
}

#[cfg(test)]
mod tests;
