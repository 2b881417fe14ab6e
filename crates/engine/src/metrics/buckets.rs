//! The upper bounds of histograms' buckets.

#[derive(Clone)]
pub struct Buckets {
    /// In rising order.
    bounds: Vec<f64>,
    /// The `le` of each.
    labels: Vec<String>,
}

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
        Self::labelled(bounds.into_iter().map(|bound| (bound, bound.to_string())))
    }

    /// Adds vLLM's bounds as vLLM spells them, since Prometheus 2 compares `le` as text.
    pub fn with_vllm_bounds(self, bounds: &[f64]) -> Self {
        let own = self.bounds.into_iter().zip(self.labels).filter(|(bound, _)| !bounds.contains(bound));
        let mut all: Vec<_> = own.chain(bounds.iter().map(|&bound| (bound, python_client_label(bound)))).collect();
        all.sort_by(|(left, _), (right, _)| left.total_cmp(right));
        Self::labelled(all)
    }

    pub fn bounds(&self) -> &[f64] {
        &self.bounds
    }

    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.labels.iter().map(String::as_str)
    }

    /// The bounds are rarely in the processor's caches, and a binary search would wait for each line in turn.
    pub fn index_of(&self, value: f64) -> usize {
        self.bounds.iter().filter(|&&bound| bound < value).count()
    }

    fn labelled(bounds: impl IntoIterator<Item = (f64, String)>) -> Self {
        let (bounds, labels) = bounds.into_iter().unzip();
        Self { bounds, labels }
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
