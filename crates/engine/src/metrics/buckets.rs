//! The upper bounds of histograms' buckets.

/// Each upper bound in rising order, with its `le` label.
#[derive(Clone)]
pub struct Buckets(pub Vec<(f64, String)>);

impl Buckets {
    pub fn seconds() -> Self {
        Self::new(round_numbers(5e-4, 3e3))
    }

    pub fn counts() -> Self {
        Self::new((0..=20).map(|power| f64::from(1 << power)))
    }

    pub fn rates() -> Self {
        Self::new(round_numbers(0.1, 1e4))
    }

    pub fn ratios() -> Self {
        Self::new(round_numbers(0.01, 10.0))
    }

    pub fn new(bounds: impl IntoIterator<Item = f64>) -> Self {
        Self(bounds.into_iter().map(|bound| (bound, bound.to_string())).collect())
    }

    /// Adds vLLM's bounds as vLLM spells them, since Prometheus 2 compares `le` as text.
    pub fn with_vllm_bounds(mut self, bounds: &[f64]) -> Self {
        self.0.retain(|(bound, _)| !bounds.contains(bound));
        self.0.extend(bounds.iter().map(|&bound| (bound, python_client_label(bound))));
        self.0.sort_by(|(left, _), (right, _)| left.total_cmp(right));
        self
    }

    pub fn bounds(&self) -> Vec<f64> {
        self.0.iter().map(|(bound, _)| *bound).collect()
    }
}

/// At most 1.7 times apart, so that a quantile read from them is never off by more.
fn round_numbers(lowest: f64, highest: f64) -> impl Iterator<Item = f64> {
    // Dividing whole numbers gives the floats that print as round decimals.
    let all =
        (0..9).flat_map(|power| [10, 15, 20, 30, 50, 70].map(|digits: u64| (digits * 10u64.pow(power)) as f64 / 1e5));
    all.filter(move |bound| (lowest..=highest).contains(bound))
}

/// Prometheus' Python client writes `1.0` for 1, and `1e+06` for a million.
fn python_client_label(bound: f64) -> String {
    if bound < 1e6 { format!("{bound:?}") } else { format!("{bound:e}").replace('e', "e+0") }
}
