//! Registers series with the exporter, and chooses their buckets.

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{LabelSet, Matcher, PrometheusBuilder, PrometheusRecorder};

use super::bulk::BulkHistogram;

static METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);

pub fn recorder() -> PrometheusRecorder {
    let counts: Vec<f64> = (0..=20).map(|power| f64::from(1 << power)).collect();
    let builder = PrometheusBuilder::new()
        .set_buckets(&counts)
        .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &time_bounds()))
        .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("_per_second".into()), &bounds(0.1, 1e4)))
        .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("_ratio".into()), &bounds(0.01, 10.0)));
    builder.expect("buckets that are not empty").build_recorder()
}

fn time_bounds() -> Vec<f64> {
    bounds(5e-4, 3e3)
}

/// Round numbers at most 1.7 times apart, so that a quantile read from them is never off by more.
fn bounds(lowest: f64, highest: f64) -> Vec<f64> {
    // Dividing whole numbers gives the floats that print as round decimals.
    let all =
        (0..9).flat_map(|power| [10, 15, 20, 30, 50, 70].map(|digits: u64| (digits * 10u64.pow(power)) as f64 / 1e5));
    all.filter(|bound| (lowest..=highest).contains(bound)).collect()
}

/// Series with a common prefix and labels. Without a recorder they do nothing.
pub struct Registry<'a> {
    recorder: Option<&'a PrometheusRecorder>,
    prefix: &'a str,
    labels: Vec<(&'a str, &'a str)>,
}

impl<'a> Registry<'a> {
    pub fn new(recorder: Option<&'a PrometheusRecorder>, prefix: &'a str, labels: &[(&'a str, &'a str)]) -> Self {
        Self { recorder, prefix, labels: labels.to_vec() }
    }

    pub fn with(&self, labels: &[(&'a str, &'a str)]) -> Self {
        Self { labels: [&self.labels, labels].concat(), ..*self }
    }

    pub fn counter(&self, name: &str, help: &'static str) -> Counter {
        let (Some(recorder), key) = (self.recorder, self.key(name)) else { return Counter::noop() };
        recorder.describe_counter(key.name().to_owned().into(), None, help.into());
        recorder.register_counter(&key, &METADATA)
    }

    pub fn gauge(&self, name: &str, help: &'static str) -> Gauge {
        let (Some(recorder), key) = (self.recorder, self.key(name)) else { return Gauge::noop() };
        recorder.describe_gauge(key.name().to_owned().into(), None, help.into());
        recorder.register_gauge(&key, &METADATA)
    }

    pub fn histogram(&self, name: &str, help: &'static str) -> Histogram {
        let (Some(recorder), key) = (self.recorder, self.key(name)) else { return Histogram::noop() };
        recorder.describe_histogram(key.name().to_owned().into(), None, help.into());
        recorder.register_histogram(&key, &METADATA)
    }

    /// For seconds. The exporter does not render it.
    pub fn bulk_histogram(&self, name: &str, help: &'static str) -> Option<BulkHistogram> {
        let key = self.recorder.map(|_| self.key(name))?;
        let labels = LabelSet::from_key_and_global(&key, &Default::default());
        Some(BulkHistogram::new(key.name().into(), help, labels, time_bounds()))
    }

    fn key(&self, name: &str) -> Key {
        // The exporter takes a backslash before a quote or another backslash as an escape that is done already.
        let label = |&(name, value): &(&str, &str)| Label::new(name.to_owned(), value.replace('\\', r"\\"));
        Key::from_parts(format!("{}{name}", self.prefix), self.labels.iter().map(label).collect::<Vec<_>>())
    }
}
