//! The scheduler's events as Prometheus series.

mod adapters;
mod buckets;
mod bulk;
mod catalogue;
mod clients;
mod float_counter;
mod gpu;
mod ledger;
mod registry;
mod tenants;
mod vllm;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusHandle;
use paceline_core::GpuSensors;
use paceline_scheduler::{Event, Load, Pace, Timeline};
use parking_lot::Mutex;

use self::adapters::{AdapterSeries, ByAdapter};
use self::catalogue::PacelineSeries;
use self::clients::ClientSeries;
use self::gpu::GpuGauges;
pub use self::ledger::Ledger;
use self::registry::Registry;
use self::vllm::VllmSeries;
use crate::options::Setup;
use crate::units::{dollars, prediction_error};
use crate::usage::Tokens;

/// In steps. The exporter stores each histogram sample until a scrape or its upkeep adds it to a bucket.
const UPKEEP_INTERVAL: usize = 256;

/// The values that are read at each scrape.
#[derive(Default)]
pub struct Readings {
    pub load: Load,
    pub offload_usage: f64,
    pub pace: Pace,
    pub uptime: Duration,
    /// Read at the same instant as `tenants`, so that those add up to it.
    pub tokens: Tokens,
    pub tenants: Option<Ledger>,
    pub adapters: ByAdapter,
}

pub struct Metrics {
    pub clients: ClientSeries,
    pub adapters: Option<AdapterSeries>,
    series: PacelineSeries,
    vllm: Option<VllmSeries>,
    gpus: Vec<GpuGauges>,
    /// Locked for a whole scrape, so that two scrapes cannot mix their gauges.
    exporter: Mutex<PrometheusHandle>,
    steps: AtomicUsize,
    price: Mutex<Price>,
}

#[derive(Default)]
struct Price {
    hourly: f64,
    /// When it came into force, and what the server had cost until then.
    since: Duration,
    before: f64,
}

impl Price {
    fn total_at(&self, uptime: Duration) -> f64 {
        self.before + dollars(uptime.saturating_sub(self.since), self.hourly)
    }
}

impl Metrics {
    pub fn new(setup: &Setup, vllm_names: bool, sensors: &[(String, GpuSensors)]) -> Self {
        let recorder = registry::recorder();
        let registry = Registry::new(&recorder, "paceline_", &[]);
        Self {
            series: PacelineSeries::new(&registry, setup),
            clients: ClientSeries::new(&registry),
            adapters: setup.adapter_slots.map(|slots| AdapterSeries::new(vllm_names.then_some(slots))),
            gpus: GpuGauges::of_each(&registry, sensors),
            vllm: vllm_names.then(|| VllmSeries::new(&recorder, setup)),
            exporter: Mutex::new(recorder.handle()),
            steps: AtomicUsize::new(0),
            price: Mutex::new(Price { hourly: setup.hourly_cost.unwrap_or(0.0), ..Price::default() }),
        }
    }

    pub fn record(&self, event: &Event) {
        self.vllm.iter().for_each(|vllm| vllm.record(event));
        let series = &self.series;
        match *event {
            Event::Started { queue } => series.queue.record(queue),
            // The ledger counts tokens.
            Event::PromptRead { .. } => {}
            Event::FirstToken { ttft, prefill } => {
                series.ttft.record(ttft);
                series.prefill.record(prefill);
            }
            Event::FirstVisibleToken(time) => series.first_visible_token.record(time),
            Event::Reasoned(tokens) => series.reasoning_tokens.increment(tokens as u64),
            Event::Drafted { tokens, accepted, count } => {
                series.speculation.count(tokens, accepted, count);
                series.drafted_at.iter().take(tokens).for_each(|counter| counter.increment(count as u64));
                series.accepted_at.iter().take(accepted).for_each(|counter| counter.increment(count as u64));
            }
            Event::Copied { saved, restored } => {
                series.saved_blocks.increment(saved as u64);
                series.restored_blocks.increment(restored as u64);
            }
            Event::Gaps { gap, count } => series.gap.record_many(gap.as_secs_f64(), count),
            Event::Preempted => series.preemptions.increment(1),
            Event::Ended { ref timeline, .. } => self.record_end(timeline),
            Event::Stepped { time, sequences, input_tokens, predicted, .. } => {
                series.busy_seconds.increment(time.as_secs_f64());
                series.step_time.record(time);
                if let Some(error) = prediction_error(predicted, time) {
                    series.prediction_error.record(error);
                }
                series.step_sequences.record(sequences as f64);
                series.step_tokens.record(input_tokens as f64);
            }
        }
    }

    pub fn set_hourly_cost(&self, hourly_cost: Option<f64>, now: Duration) {
        let mut price = self.price.lock();
        *price = Price { hourly: hourly_cost.unwrap_or(0.0), since: now, before: price.total_at(now) };
    }

    pub fn count_rejection(&self) {
        self.series.rejected.increment(1);
    }

    pub fn count_full_queue(&self) {
        self.vllm.iter().for_each(|vllm| vllm.queue_full.increment(1));
    }

    /// Called after each step, since a timer would keep an idle server awake.
    pub fn run_periodic_upkeep(&self) {
        if self.steps.fetch_add(1, Relaxed).is_multiple_of(UPKEEP_INTERVAL)
            && let Some(exporter) = self.exporter.try_lock()
        {
            exporter.run_upkeep();
        }
    }

    pub fn render(&self, read: impl FnOnce() -> Readings) -> String {
        let exporter = self.exporter.lock();
        self.gpus.iter().for_each(GpuGauges::read);
        let Readings { load, offload_usage, pace, uptime, tokens, tenants, adapters } = read();
        self.series.load.set(load);
        self.vllm.iter().for_each(|vllm| vllm.set_load(load));
        self.series.offload_usage.set(offload_usage);
        self.series.oldest_wait.set(load.oldest_wait);
        self.series.ttft_target.set(pace.ttft.unwrap_or_default());
        self.series.rate_target.set(pace.tokens_per_second.unwrap_or_default());
        self.series.cost_dollars.set(self.price.lock().total_at(uptime));
        self.series.prompt_tokens.absolute(tokens.prompt_tokens as u64);
        self.series.cached_tokens.absolute(tokens.cached_tokens as u64);
        self.series.output_tokens.absolute(tokens.output_tokens as u64);
        let mut text = exporter.render();
        self.series.busy_seconds.render(&mut text);
        self.series.cost_dollars.render(&mut text);
        self.series.gap.render(&mut text);
        self.vllm.iter().for_each(|vllm| vllm.render_histograms(&mut text));
        self.adapters.iter().for_each(|series| series.render(&adapters, &mut text));
        tenants.iter().for_each(|ledger| tenants::render(ledger, &mut text));
        text
    }

    fn record_end(&self, timeline: &Timeline) {
        let series = &self.series;
        let Some((_, reason)) = timeline.ended else { return };
        self.adapters.iter().for_each(|adapters| adapters.record_end(timeline));
        series.ended[reason as usize].increment(1);
        series.on_target.increment(u64::from(timeline.on_target == Some(true)));
        if let Some(gap) = timeline.mean_gap() {
            series.user_rate.record(gap.as_secs_f64().recip());
        }
        // A request that was cut short says nothing about how long a reply takes.
        if let Some(total) = timeline.total_time().filter(|_| timeline.is_complete()) {
            series.total.record(total);
        }
    }
}

#[cfg(test)]
mod tests;
