//! The lengths of synthetic conversations, and the presets.

use std::time::Duration;

use rand::Rng;

use super::{Conversation, Prompt, SampleRequest, Segment, key_of};

/// A range of token counts, from which lengths are drawn uniformly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    pub min: usize,
    pub max: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub name: String,
    /// The length of a system prompt that all conversations start with.
    pub shared_prefix: usize,
    /// The new tokens in each turn. A turn's prompt also holds the earlier turns and their replies.
    pub input: Lengths,
    pub output: Lengths,
    pub turns: usize,
    /// The mean time between a reply and the next turn.
    pub pause: Duration,
}

/// The name, shared prefix, input, output, turns, and pause in milliseconds.
type Preset = (&'static str, usize, [usize; 2], [usize; 2], usize, u64);

const PRESETS: [Preset; 15] = [
    ("1024/1024", 0, [820, 1024], [1024, 1024], 1, 0),
    ("1024/8192", 0, [820, 1024], [8192, 8192], 1, 0),
    ("8192/1024", 0, [6554, 8192], [1024, 1024], 1, 0),
    ("128/128", 0, [128, 128], [128, 128], 1, 0),
    ("2024/128", 0, [2024, 2024], [128, 128], 1, 0),
    ("1024/30", 0, [1024, 1024], [30, 30], 1, 0),
    ("200/2024", 0, [200, 200], [2024, 2024], 1, 0),
    ("pp512/tg128", 0, [512, 512], [128, 128], 1, 0),
    ("pp512", 0, [512, 512], [1, 1], 1, 0),
    ("tg128", 0, [1, 1], [128, 128], 1, 0),
    ("chat", 128, [32, 192], [64, 320], 3, 3000),
    ("rag", 256, [1500, 3500], [100, 300], 1, 0),
    ("agent", 1024, [100, 500], [40, 200], 6, 1000),
    ("reasoning", 0, [100, 400], [1500, 4000], 1, 0),
    ("voice", 256, [10, 40], [20, 60], 4, 2000),
];

impl Lengths {
    pub fn exactly(tokens: usize) -> Self {
        Self { min: tokens, max: tokens }
    }

    fn draw(self, random: &mut impl Rng) -> usize {
        random.random_range(self.min..=self.max)
    }
}

impl std::fmt::Display for Lengths {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        if self.min == self.max { write!(out, "{}", self.max) } else { write!(out, "{}-{}", self.min, self.max) }
    }
}

impl Shape {
    pub fn plain(input: Lengths, output: Lengths) -> Self {
        Self { name: format!("{input}/{output}"), shared_prefix: 0, input, output, turns: 1, pause: Duration::ZERO }
    }

    pub fn preset(name: &str) -> Result<Self, String> {
        let found = PRESETS.into_iter().find(|preset| preset.0.eq_ignore_ascii_case(name.trim()));
        let (name, shared_prefix, input, output, turns, pause) =
            found.ok_or_else(|| format!("expected one of {}", PRESETS.map(|preset| preset.0).join(", ")))?;
        let input = Lengths { min: input[0], max: input[1] };
        let output = Lengths { min: output[0], max: output[1] };
        Ok(Self { name: name.into(), shared_prefix, input, output, turns, pause: Duration::from_millis(pause) })
    }

    /// The most context that a conversation of this shape can need.
    pub fn longest(&self) -> usize {
        self.shared_prefix + self.turns * (self.input.max + self.output.max)
    }

    /// Synthetic text stands in for earlier replies, so that lengths do not depend on what the model says.
    pub fn conversation(&self, number: usize, random: &mut impl Rng) -> Conversation {
        let mut segments = vec![Segment { key: key_of("shared"), tokens: self.shared_prefix }];
        let mut last_reply = 0;
        let turn = |turn| {
            segments.push(Segment { key: key_of((number, turn)), tokens: last_reply + self.input.draw(random) });
            last_reply = self.output.draw(random);
            let pause = self.pause.mul_f64(random.random_range(0.5..1.5));
            SampleRequest { prompt: Prompt::Synthetic(segments.clone()), output_len: last_reply, pause }
        };
        (0..self.turns).map(turn).collect()
    }
}
