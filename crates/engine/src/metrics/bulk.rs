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
    /// The count in each bucket, with one more for `+Inf`, and the sum of all samples.
    samples: Mutex<(Vec<u64>, f64)>,
}

impl BulkHistogram {
    pub fn new(name: String, help: &'static str, labels: LabelSet, buckets: Buckets) -> Self {
        Self { name, help, labels, samples: Mutex::new((vec![0; buckets.0.len() + 1], 0.0)), buckets }
    }

    pub fn record(&self, value: f64) {
        self.record_many(value, 1);
    }

    pub fn record_many(&self, value: f64, count: usize) {
        let (counts, sum) = &mut *self.samples.lock();
        counts[self.buckets.0.partition_point(|(bound, _)| *bound < value)] += count as u64;
        *sum += value * count as f64;
    }

    pub fn render(&self, text: &mut String) {
        self.render_as(&self.name, text);
    }

    pub fn render_as(&self, name: &str, text: &mut String) {
        let (counts, sum) = self.samples.lock().clone();
        write_help_line(text, name, None, None, self.help);
        write_type_line(text, name, None, None, "histogram");
        let mut total = 0;
        for (bound, count) in self.buckets.0.iter().map(|(_, label)| label.as_str()).chain(["+Inf"]).zip(counts) {
            total += count;
            write_metric_line(text, name, Some("bucket"), &self.labels, Some(("le", bound)), total, None);
        }
        write_metric_line::<&str, _>(text, name, Some("sum"), &self.labels, None, sum, None);
        write_metric_line::<&str, _>(text, name, Some("count"), &self.labels, None, total, None);
        text.push('\n');
    }
}
