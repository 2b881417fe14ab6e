//! A quick check that a faster precision still answers like its baseline.
//!
//! Any working model continues these prompts in the same way, so rounding changes few of the answers, and a fault
//! changes nearly all.

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::http::{Endpoint, Target};

const PROMPTS: [&str; 20] = [
    "one, two, three, four, five,",
    "1, 2, 3, 4, 5, 6, 7,",
    "10, 20, 30, 40, 50,",
    "2001, 2002, 2003, 2004,",
    "Monday, Tuesday, Wednesday,",
    "January, February, March, April,",
    "A, B, C, D, E, F,",
    "first, second, third, fourth,",
    "Mercury, Venus, Earth, Mars,",
    "red green blue red green blue red green blue red",
    "cat dog bird fish cat dog bird fish cat dog",
    "The quick brown fox jumps over the lazy dog. The quick brown",
    "She sells sea shells by the sea shore. She sells",
    "The train leaves at noon from the old station. Again: The train leaves",
    "Name: Ada. City: Lima. Job: pilot.\nName: Ada. City:",
    "The key is under the third flower pot. Where is the key? The key is",
    "x = 1\ny = 2\nz = 3\nx = 1\ny = 2\nz = 3\nx =",
    "Chapter 1\nChapter 2\nChapter 3\nChapter 4\n",
    "1 + 1 = 2\n2 + 2 = 4\n3 + 3 = 6\n4 + 4 =",
    "north, south, east, west, north, south, east, west,",
];
const ANSWER_TOKENS: usize = 8;
const CONCURRENCY: usize = 4;
const MIN_AGREEMENT: f64 = 0.4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quality {
    pub endpoint: Endpoint,
    pub answers: Vec<Answer>,
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub prompt: String,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub baseline: String,
    /// The mean share of words that two answers have in common.
    pub agreement: f64,
    pub broken: bool,
}

impl Quality {
    pub async fn collect(target: &Target) -> Result<Self> {
        let endpoint = target.dialect.endpoint;
        let answer = async |prompt: &str| {
            let lead = if endpoint == Endpoint::Chat { "Continue this text, and add nothing else:\n\n" } else { "" };
            let reply = target.complete(&format!("{lead}{prompt}"), ANSWER_TOKENS).await;
            reply.map(|reply| Answer { prompt: prompt.into(), text: target.client.secrets.hide(&reply.text) })
        };
        let answers = stream::iter(PROMPTS).map(answer).buffered(CONCURRENCY).try_collect().await;
        let answers =
            answers.with_context(|| format!("{} did not answer the quality prompts", target.client.address))?;
        Ok(Self { endpoint, answers, comparison: None })
    }

    pub fn compare(&mut self, baseline: &Self, name: &str) -> Result<()> {
        ensure!(self.endpoint == baseline.endpoint, "the baseline answered through another route; give its --endpoint");
        let score = |own: &Answer| {
            let theirs =
                baseline.answers.iter().find(|theirs| theirs.prompt == own.prompt && !theirs.text.trim().is_empty());
            theirs.map(|theirs| overlap(&own.text, &theirs.text))
        };
        let scores: Vec<f64> = self.answers.iter().filter_map(score).collect();
        ensure!(!scores.is_empty(), "the baseline has no answer to any of the quality prompts");
        let agreement = scores.iter().sum::<f64>() / scores.len() as f64;
        self.comparison = Some(Comparison { baseline: name.into(), agreement, broken: agreement < MIN_AGREEMENT });
        Ok(())
    }

    pub fn describe(&self) -> String {
        let Some(Comparison { baseline, agreement, broken }) = &self.comparison else {
            return format!("{} answers are recorded, so this result can be a --baseline", self.answers.len());
        };
        let verdict = if *broken { "BROKEN, so its speed means nothing" } else { "passed" };
        format!(
            "{verdict}: its answers agree {:.0}% with {baseline}, and {:.0}% is needed",
            100.0 * agreement,
            100.0 * MIN_AGREEMENT
        )
    }
}

/// The share of words that two texts have in common (Dice's coefficient).
fn overlap(a: &str, b: &str) -> f64 {
    let words = |text: &str| -> Vec<String> {
        text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
    };
    let own = words(a);
    let mut others = words(b);
    let all = own.len() + others.len();
    let shared =
        own.iter().filter_map(|word| others.iter().position(|other| other == word).map(|at| others.swap_remove(at)));
    if all == 0 { f64::from(a.trim() == b.trim()) } else { 2.0 * shared.count() as f64 / all as f64 }
}

#[test]
fn overlap_counts_each_word_once() {
    assert_eq!(overlap(" six, seven", "Six seven."), 1.0);
    assert_eq!(overlap("six six six six", "six seven eight nine"), 0.25);
    assert_eq!(overlap("!!!", " six"), 0.0);
}
