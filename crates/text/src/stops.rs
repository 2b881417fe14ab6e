//! Finds stop strings in text as it comes, and holds back what might be the start of one.

/// A request's stop strings, sorted so that a token costs a few comparisons however many there are.
#[derive(Debug, Default)]
pub struct StopStrings {
    sorted: Vec<String>,
    /// Each one backwards, sorted, without those that end with another.
    endings: Vec<Vec<u8>>,
}

/// Empty strings are left out.
impl FromIterator<String> for StopStrings {
    fn from_iter<I: IntoIterator<Item = String>>(stops: I) -> Self {
        let mut sorted: Vec<String> = stops.into_iter().filter(|stop| !stop.is_empty()).collect();
        sorted.sort_unstable();
        let mut endings: Vec<Vec<u8>> = sorted.iter().map(|stop| backwards(stop)).collect();
        endings.sort_unstable();
        endings.dedup_by(|later, earlier| later.starts_with(earlier));
        Self { sorted, endings }
    }
}

impl StopStrings {
    pub const NONE: &Self = &Self { sorted: Vec::new(), endings: Vec::new() };

    fn any_starts_with(&self, text: &str) -> bool {
        let next = self.sorted.partition_point(|stop| stop.as_str() < text);
        self.sorted.get(next).is_some_and(|stop| stop.starts_with(text))
    }

    /// Whether one ends within the last `bytes` of `text`.
    fn any_ends_in(&self, text: &str, bytes: usize) -> bool {
        if self.endings.is_empty() {
            return false;
        }
        let backwards = backwards(text);
        (0..bytes).map(|skipped| &backwards[skipped..]).any(|rest| {
            let before = &self.endings[..self.endings.partition_point(|ending| ending.as_slice() <= rest)];
            before.last().is_some_and(|ending| rest.starts_with(ending))
        })
    }
}

fn backwards(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.reverse();
    bytes
}

#[derive(Debug, Default)]
pub struct StopScanner {
    held: String,
    /// Where in `held` the text of the last `append` starts.
    newest: usize,
}

impl StopScanner {
    pub fn append(&mut self, text: &str) {
        self.newest = self.held.len();
        self.held.push_str(text);
    }

    /// If the newest text completes a stop string, moves what is before the earliest into `text`, drops the rest,
    /// and returns that stop string.
    pub fn cut_at_stop<'a>(
        &mut self,
        stops: &'a StopStrings,
        include_stop: bool,
        text: &mut String,
    ) -> Option<&'a str> {
        if !stops.any_ends_in(&self.held, self.held.len() - self.newest) {
            return None;
        }
        let matches = stops.sorted.iter().filter_map(|stop| {
            let from = self.held.ceil_char_boundary((self.newest + 1).saturating_sub(stop.len()));
            Some((from + self.held[from..].find(stop.as_str())?, stop.as_str()))
        });
        let (start, stop) = matches.min()?;
        text.push_str(&self.held[..if include_stop { start + stop.len() } else { start }]);
        self.held.clear();
        Some(stop)
    }

    /// Moves into `text` what can be no part of a stop string.
    pub fn release(&mut self, stops: &StopStrings, text: &mut String) {
        let may_start_stop = |&at: &usize| stops.any_starts_with(&self.held[at..]);
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_start_stop).unwrap_or(self.held.len());
        text.extend(self.held.drain(..safe));
    }

    pub fn flush(&mut self, text: &mut String) {
        text.extend(self.held.drain(..));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..Default::default() })]

        #[test]
        fn the_text_is_cut_at_the_first_match_and_nothing_before_it_is_lost(
            pieces in prop::collection::vec("[abé]{0,3}", 0..12),
            stops in prop::collection::vec("[abé]{1,5}", 0..6),
        ) {
            let sorted: StopStrings = stops.iter().cloned().collect();
            let mut scanner = StopScanner::default();
            let mut text = String::new();
            let mut seen = String::new();
            for piece in &pieces {
                seen.push_str(piece);
                scanner.append(piece);
                let first_match = stops.iter().filter_map(|stop| seen.find(stop.as_str())).min();
                prop_assert_eq!(scanner.cut_at_stop(&sorted, false, &mut text).is_some(), first_match.is_some());
                if let Some(start) = first_match {
                    seen.truncate(start);
                    break;
                }
                scanner.release(&sorted, &mut text);
                let mut rests = seen.char_indices().map(|(at, _)| &seen[at..]);
                let held = rests.find(|rest| stops.iter().any(|stop| stop.starts_with(rest)));
                prop_assert_eq!(&seen[text.len()..], held.unwrap_or_default());
            }
            scanner.flush(&mut text);
            prop_assert_eq!(text, seen);
        }
    }
}
