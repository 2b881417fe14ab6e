//! Splits text into thinking and answer. It drops only the markers and the white space next to them.

use super::{Phase, ReasoningFormat};
use crate::marker::MarkerScanner;

pub struct Splitter {
    format: ReasoningFormat,
    phase: Phase,
    scanner: MarkerScanner,
    has_thought: bool,
    trims_answer: bool,
    after_marker: bool,
}

impl Splitter {
    pub fn new(format: ReasoningFormat, phase: Phase, trims_answer: bool) -> Self {
        let has_thought = phase == Phase::Thinking;
        Self { format, phase, scanner: MarkerScanner::default(), has_thought, trims_answer, after_marker: has_thought }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn has_thought(&self) -> bool {
        self.has_thought
    }

    pub fn may_be_opening(&self) -> bool {
        self.phase == Phase::Undecided && self.scanner.has_begun()
    }

    pub fn awaited(&self) -> Option<&'static str> {
        match self.phase {
            Phase::Undecided => Some(self.format.open),
            Phase::Thinking => Some(self.format.close),
            Phase::Answer => None,
        }
    }

    pub fn push(&mut self, text: &str, reasoning: &mut String, answer: &mut String) {
        for letter in text.chars() {
            self.after_marker &= letter.is_whitespace();
            match self.phase {
                _ if self.after_marker => {}
                Phase::Undecided => {
                    let answered = answer.len();
                    if self.scanner.push(letter, self.format.open, answer) {
                        self.scanner.take();
                        self.phase = Phase::Thinking;
                        self.has_thought = true;
                        self.after_marker = true;
                    } else if answer.len() > answered {
                        self.scanner.release(answer);
                        self.phase = Phase::Answer;
                    }
                }
                Phase::Thinking => {
                    if self.scanner.push(letter, self.format.close, reasoning) {
                        self.scanner.take();
                        self.phase = Phase::Answer;
                        self.after_marker = self.trims_answer;
                    }
                }
                Phase::Answer => answer.push(letter),
            }
        }
    }

    pub fn finish(&mut self, reasoning: &mut String, answer: &mut String) {
        self.scanner.release(if self.phase == Phase::Thinking { reasoning } else { answer });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::reasoning::THINK;

    fn split<'a>(start: Phase, pieces: impl IntoIterator<Item = &'a str>) -> (String, String) {
        let mut splitter = Splitter::new(THINK, start, true);
        let mut reasoning = String::new();
        let mut answer = String::new();
        pieces.into_iter().for_each(|piece| splitter.push(piece, &mut reasoning, &mut answer));
        splitter.finish(&mut reasoning, &mut answer);
        (reasoning, answer)
    }

    /// The same job, done on the whole text.
    fn expected(start: Phase, text: &str) -> (&str, &str) {
        let opened = if start == Phase::Thinking { Some(text) } else { text.trim_start().strip_prefix("<think>") };
        match opened.map(|rest| (rest, rest.split_once("</think>"))) {
            None => ("", text),
            Some((rest, None)) => (rest.trim_start(), ""),
            Some((_, Some((reasoning, answer)))) => (reasoning.trim(), answer.trim_start()),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Default::default() })]

        #[test]
        fn any_cut_gives_the_split_of_the_whole(
            words in prop::collection::vec(prop::sample::select(&["<think>", "</think>", "<", "</th", "ink>", "\n", " ", "é"][..]), 0..10),
            start in prop::sample::select(&[Phase::Undecided, Phase::Thinking][..]),
            cuts in prop::collection::vec(1..9usize, 1..6),
        ) {
            let text = words.concat();
            let (reasoning, answer) = split(start, crate::marker::cut(&text, &cuts));
            prop_assert_eq!((&*reasoning, &*answer), expected(start, &text));
        }
    }
}
