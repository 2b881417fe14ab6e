//! A counter of seconds or dollars. The `metrics` crate's counters hold only whole numbers.

use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{write_help_line, write_metric_line, write_type_line};
use parking_lot::Mutex;

pub struct FloatCounter {
    name: String,
    help: &'static str,
    labels: LabelSet,
    total: Mutex<f64>,
}

impl FloatCounter {
    pub fn new(name: String, help: &'static str, labels: LabelSet) -> Self {
        Self { name, help, labels, total: Mutex::new(0.0) }
    }

    pub fn increment(&self, amount: f64) {
        *self.total.lock() += amount;
    }

    /// For a total that is computed elsewhere, and never falls.
    pub fn set(&self, total: f64) {
        *self.total.lock() = total;
    }

    pub fn render(&self, text: &mut String) {
        write_help_line(text, &self.name, None, None, self.help);
        write_type_line(text, &self.name, None, None, "counter");
        write_metric_line::<&str, _>(text, &self.name, None, &self.labels, None, *self.total.lock(), None);
        text.push('\n');
    }
}
