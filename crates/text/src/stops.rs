//! Finds stop strings in text as it comes, and holds back what might be the start of one.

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
    pub fn cut_at_stop<'a>(&mut self, stops: &'a [String], include_stop: bool, text: &mut String) -> Option<&'a str> {
        let matches = stops.iter().filter_map(|stop| {
            let from = self.held.ceil_char_boundary((self.newest + 1).saturating_sub(stop.len()));
            Some((from + self.held[from..].find(stop.as_str())?, stop.as_str()))
        });
        let (start, stop) = matches.min()?;
        text.push_str(&self.held[..if include_stop { start + stop.len() } else { start }]);
        self.held.clear();
        Some(stop)
    }

    /// Moves into `text` what can be no part of a stop string.
    pub fn release(&mut self, stops: &[String], text: &mut String) {
        let may_start_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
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
            stops in prop::collection::vec("[abé]{1,4}", 0..3),
        ) {
            let (mut scanner, mut text, mut seen) = (StopScanner::default(), String::new(), String::new());
            for piece in &pieces {
                seen.push_str(piece);
                scanner.append(piece);
                let first_match = stops.iter().filter_map(|stop| seen.find(stop.as_str())).min();
                prop_assert_eq!(scanner.cut_at_stop(&stops, false, &mut text).is_some(), first_match.is_some());
                if let Some(start) = first_match {
                    seen.truncate(start);
                    break;
                }
                scanner.release(&stops, &mut text);
                let held = &seen[text.len()..];
                prop_assert!(held.is_empty() || stops.iter().any(|stop| stop.starts_with(held)));
            }
            scanner.flush(&mut text);
            prop_assert_eq!(text, seen);
        }
    }
}
