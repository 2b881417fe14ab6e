//! A histogram that records many equal samples at once, and whose `le` labels can be spelled as vLLM spells them.
//!
//! The exporter's own histogram stores each sample separately, which is too slow for one sample per token.

use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{write_help_line, write_metric_line, write_type_line};
use parking_lot::Mutex;

use super::buckets::Buckets;

pub struct BulkHistogram {
    name: String,
    help: &'static str,
    labels: LabelSet,
    buckets: Buckets,
    samples: Mutex<Samples>,
}

#[derive(Clone, Default)]
pub struct Samples {
    /// For each bucket and then for `+Inf`, from the first sample on.
    counts: Vec<u64>,
    sum: f64,
}

impl BulkHistogram {
    pub fn new(name: String, help: &'static str, labels: LabelSet, buckets: Buckets) -> Self {
        Self { name, help, labels, samples: Mutex::default(), buckets }
    }

    pub fn record(&self, value: f64) {
        self.record_many(value, 1);
    }

    pub fn record_many(&self, value: f64, count: usize) {
        self.samples.lock().add(&self.buckets, value, count);
    }

    pub fn render(&self, text: &mut String) {
        self.render_as(&self.name, text);
    }

    pub fn render_as(&self, name: &str, text: &mut String) {
        let samples = self.samples.lock().clone();
        write_help_line(text, name, None, None, self.help);
        write_type_line(text, name, None, None, "histogram");
        samples.render(&self.buckets, name, &self.labels, text);
        text.push('\n');
    }
}

impl Samples {
    pub fn add(&mut self, buckets: &Buckets, value: f64, count: usize) {
        self.counts.resize(buckets.bounds().len() + 1, 0);
        self.counts[buckets.index_of(value)] += count as u64;
        self.sum += value * count as f64;
    }

    pub fn render(&self, buckets: &Buckets, name: &str, labels: &LabelSet, text: &mut String) {
        let mut total = 0;
        for (index, bound) in buckets.labels().chain(["+Inf"]).enumerate() {
            total += self.counts.get(index).unwrap_or(&0);
            write_metric_line(text, name, Some("bucket"), labels, Some(("le", bound)), total, None);
        }
        write_metric_line::<&str, _>(text, name, Some("sum"), labels, None, self.sum, None);
        write_metric_line::<&str, _>(text, name, Some("count"), labels, None, total, None);
    }
}
