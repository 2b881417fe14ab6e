//! A histogram that takes many equal samples at once. The exporter's own stores each sample singly, which is slow
//! for one that has a sample for every token.

use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{write_help_line, write_metric_line, write_type_line};
use parking_lot::Mutex;

pub struct BulkHistogram {
    name: String,
    help: &'static str,
    labels: LabelSet,
    bounds: Vec<f64>,
    /// The samples up to each bound and above the last, and their sum.
    samples: Mutex<(Vec<u64>, f64)>,
}

impl BulkHistogram {
    pub fn new(name: String, help: &'static str, labels: LabelSet, bounds: Vec<f64>) -> Self {
        Self { name, help, labels, samples: Mutex::new((vec![0; bounds.len() + 1], 0.0)), bounds }
    }

    pub fn record(&self, value: f64, count: usize) {
        let (counts, sum) = &mut *self.samples.lock();
        counts[self.bounds.partition_point(|&bound| bound < value)] += count as u64;
        *sum += value * count as f64;
    }

    pub fn render(&self, text: &mut String) {
        let (Self { name, labels, .. }, (counts, sum)) = (self, self.samples.lock().clone());
        write_help_line(text, name, None, None, self.help);
        write_type_line(text, name, None, None, "histogram");
        let mut total = 0;
        for (bound, count) in self.bounds.iter().map(f64::to_string).chain(["+Inf".into()]).zip(counts) {
            total += count;
            write_metric_line(text, name, Some("bucket"), labels, Some(("le", bound)), total, None);
        }
        write_metric_line::<&str, _>(text, name, Some("sum"), labels, None, sum, None);
        write_metric_line::<&str, _>(text, name, Some("count"), labels, None, total, None);
        text.push('\n');
    }
}
