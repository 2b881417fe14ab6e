//! Events for the tests of this folder.

use std::time::Duration;

use paceline_scheduler::{Event, Spent};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A step whose time goes to prompts, cached tokens and output as in `spent_ms`.
pub fn step(decoding: usize, prompt_tokens: usize, spent_ms: [u64; 3]) -> Event {
    let [prompt, cached, output] = spent_ms.map(ms);
    let time = prompt + cached + output;
    Event::Stepped {
        time,
        sequences: decoding + prompt_tokens.min(1),
        input_tokens: decoding + prompt_tokens,
        output_tokens: decoding,
        predicted: Some(time * 5 / 4),
        decoding,
        prompt_tokens,
        spent: Spent { prompt, cached, output },
    }
}
