//! Registers series with the exporter.

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{LabelSet, Matcher, PrometheusBuilder, PrometheusRecorder};

use super::buckets::Buckets;
use super::bulk::BulkHistogram;
use super::float_counter::FloatCounter;

static METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);

pub fn recorder() -> PrometheusRecorder {
    let by_suffix =
        [("_seconds", Buckets::seconds()), ("_per_second", Buckets::rates()), ("_ratio", Buckets::ratios())];
    let builder = PrometheusBuilder::new().set_buckets(Buckets::counts().bounds()).and_then(|builder| {
        by_suffix.into_iter().try_fold(builder, |builder, (suffix, buckets)| {
            builder.set_buckets_for_metric(Matcher::Suffix(suffix.into()), buckets.bounds())
        })
    });
    builder.expect("buckets that are not empty").build_recorder()
}

/// Series with a common prefix and labels.
pub struct Registry<'a> {
    recorder: &'a PrometheusRecorder,
    prefix: &'a str,
    labels: Vec<(&'a str, &'a str)>,
}

impl<'a> Registry<'a> {
    pub fn new(recorder: &'a PrometheusRecorder, prefix: &'a str, labels: &[(&'a str, &'a str)]) -> Self {
        Self { recorder, prefix, labels: labels.to_vec() }
    }

    pub fn with(&self, labels: &[(&'a str, &'a str)]) -> Self {
        Self { labels: [&self.labels, labels].concat(), ..*self }
    }

    pub fn counter(&self, name: &str, help: &'static str) -> Counter {
        let key = self.key(name);
        self.recorder.describe_counter(key.name().to_owned().into(), None, help.into());
        self.recorder.register_counter(&key, &METADATA)
    }

    pub fn gauge(&self, name: &str, help: &'static str) -> Gauge {
        let key = self.key(name);
        self.recorder.describe_gauge(key.name().to_owned().into(), None, help.into());
        self.recorder.register_gauge(&key, &METADATA)
    }

    pub fn histogram(&self, name: &str, help: &'static str) -> Histogram {
        let key = self.key(name);
        self.recorder.describe_histogram(key.name().to_owned().into(), None, help.into());
        self.recorder.register_histogram(&key, &METADATA)
    }

    /// The exporter does not know this series, so its owner must render it.
    pub fn bulk_histogram(&self, name: &str, help: &'static str, buckets: Buckets) -> BulkHistogram {
        let key = self.key(name);
        BulkHistogram::new(key.name().into(), help, label_set(&key), buckets)
    }

    /// The exporter does not know this series, so its owner must render it.
    pub fn float_counter(&self, name: &str, help: &'static str) -> FloatCounter {
        let key = self.key(name);
        FloatCounter::new(key.name().into(), help, label_set(&key))
    }

    fn key(&self, name: &str) -> Key {
        key(format!("{}{name}", self.prefix), &self.labels)
    }
}

/// For a series that is rendered without the exporter.
pub fn labels(labels: &[(&str, &str)]) -> LabelSet {
    label_set(&key(String::new(), labels))
}

fn key(name: String, labels: &[(&str, &str)]) -> Key {
    // The exporter assumes that a backslash before a quote or another backslash is already an escape.
    let label = |&(name, value): &(&str, &str)| Label::new(name.to_owned(), value.replace('\\', r"\\"));
    Key::from_parts(name, labels.iter().map(label).collect::<Vec<_>>())
}

fn label_set(key: &Key) -> LabelSet {
    LabelSet::from_key_and_global(key, &Default::default())
}
