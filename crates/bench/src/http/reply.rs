//! A streamed reply, and how many tokens each of its chunks held.

use std::time::Instant;

use serde_json::Value;

use crate::record::CountedBy;

#[derive(Default)]
pub struct Reply {
    chunks: Vec<Chunk>,
    /// Thinking, the answer and tool calls, as they came.
    pub text: String,
    shows_thinking: bool,
    pub usage: Option<Usage>,
    /// When the finish reason came.
    pub finished: Option<Instant>,
}

struct Chunk {
    at: Instant,
    text: std::ops::Range<usize>,
    tokens_so_far: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub input: Option<usize>,
    pub cached: usize,
    pub output: usize,
    thinking: usize,
}

/// Each token's arrival. `total` also counts those that were not streamed.
pub struct Tokens {
    pub times: Vec<Instant>,
    pub total: usize,
    pub counted_by: CountedBy,
}

/// No reply is this long, so a server that says so is not believed.
const MOST_TOKENS: u64 = 1 << 24;

impl Reply {
    /// An error is what the server said, which may hold anything.
    pub fn push(&mut self, chunk: &Value, at: Instant) -> Result<(), String> {
        if !chunk["error"].is_null() || chunk["object"] == "error" {
            return Err(error_message(chunk));
        }
        let count = |value: &Value| value.as_u64().filter(|&count| count <= MOST_TOKENS).map(|count| count as usize);
        let usage = &chunk["usage"];
        let tokens_so_far = count(&usage["completion_tokens"]);
        if let Some(output) = tokens_so_far {
            self.usage = Some(Usage {
                input: count(&usage["prompt_tokens"]),
                cached: count(&usage["prompt_tokens_details"]["cached_tokens"]).unwrap_or(0),
                output,
                thinking: count(&usage["completion_tokens_details"]["reasoning_tokens"]).unwrap_or(0),
            });
        }
        let Some(choice) = chunk["choices"].get(0) else { return Ok(()) };
        let (delta, start) = (&choice["delta"], self.text.len());
        // Some servers send the same thinking under both names.
        let thinking = ["reasoning", "reasoning_content"]
            .iter()
            .find_map(|name| delta[name].as_str().filter(|text| !text.is_empty()));
        let calls = delta["tool_calls"].as_array().into_iter().flatten();
        let calls = calls.flat_map(|call| [&call["function"]["name"], &call["function"]["arguments"]]);
        let rest = [&choice["text"], &delta["content"], &delta["refusal"]].into_iter().chain(calls);
        self.shows_thinking |= thinking.is_some();
        self.text.extend(thinking.into_iter().chain(rest.filter_map(Value::as_str)));
        self.chunks.push(Chunk { at, text: start..self.text.len(), tokens_so_far });
        match choice["finish_reason"].as_str() {
            Some(reason @ ("error" | "abort" | "cancelled")) => return Err(format!("finish_reason is `{reason}`")),
            Some("") | None => {}
            Some(_) => self.finished = Some(at),
        }
        Ok(())
    }

    /// Such a reply is whole, also from a server that sends no finish reason.
    pub fn has(&self, tokens: usize) -> bool {
        self.tokens(None, false).total >= tokens
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    /// `tokenized` is the count of `text`, for a reply without usage. Paceline's `empty_chunks_hold_tokens`; other
    /// servers send them before the first token and after the last.
    pub fn tokens(&self, tokenized: Option<usize>, empty_chunks_hold_tokens: bool) -> Tokens {
        let full: Vec<&Chunk> =
            self.chunks.iter().filter(|chunk| empty_chunks_hold_tokens || !chunk.text.is_empty()).collect();
        let is_continuous = match full.as_slice() {
            [first, .., last] => first.tokens_so_far.zip(last.tokens_so_far).is_some_and(|(first, last)| first < last),
            _ => full.iter().all(|chunk| chunk.tokens_so_far > Some(0)),
        };
        let (total, counted_by) = match (self.usage.filter(|usage| usage.output > 0), tokenized) {
            (Some(usage), _) if is_continuous => (usage.output, CountedBy::ContinuousUsage),
            (Some(usage), _) => (usage.output, CountedBy::Usage),
            (None, Some(tokens)) => (tokens.max(full.len()), CountedBy::Tokenizer),
            (None, None) => (full.len(), CountedBy::Chunks),
        };
        let mut times = Vec::new();
        let mut reach = |chunk: &Chunk, so_far: usize| times.resize(so_far.min(total).max(times.len()), chunk.at);
        if counted_by == CountedBy::ContinuousUsage {
            self.chunks.iter().for_each(|chunk| reach(chunk, chunk.tokens_so_far.unwrap_or(0)));
        } else {
            let hidden = self.usage.filter(|_| !self.shows_thinking).map_or(0, |usage| usage.thinking);
            let texts: Vec<&str> = full.iter().map(|chunk| &self.text[chunk.text.clone()]).collect();
            full.iter()
                .zip(share_out(total.saturating_sub(hidden), &texts))
                .for_each(|(chunk, so_far)| reach(chunk, so_far));
        }
        Tokens { times, total, counted_by }
    }
}

/// The tokens up to each chunk's end. They are the words if those add up. Otherwise each chunk has one, and the rest
/// go by length.
fn share_out(total: usize, texts: &[&str]) -> Vec<usize> {
    let sums = |size: fn(&str) -> usize| -> Vec<usize> {
        let add = |sum: &mut usize, text: &&str| {
            *sum += size(text).max(1);
            Some(*sum)
        };
        texts.iter().scan(0, add).collect()
    };
    let (words, bytes) = (sums(|text| text.split_whitespace().count()), sums(str::len));
    if words.last() == Some(&total) {
        return words;
    }
    let (rest, all_bytes) = (total.saturating_sub(texts.len()), bytes.last().copied().unwrap_or(1));
    let own = |chunks: usize| (chunks * (total - rest)).div_ceil(texts.len());
    (1..).zip(&bytes).map(|(chunks, bytes)| own(chunks) + (rest * bytes + all_bytes / 2) / all_bytes).collect()
}

pub fn error_message(body: &Value) -> String {
    let places = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"], body];
    places.iter().find_map(|place| place.as_str()).map_or_else(|| body.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use serde_json::{Value, json};

    use super::{CountedBy, Reply};

    fn delta(delta: Value) -> Value {
        json!({"choices": [{"delta": delta}]})
    }

    fn text(text: &str) -> Value {
        delta(json!({"content": text}))
    }

    fn usage(tokens: usize) -> Value {
        json!({"choices": [], "usage": {"completion_tokens": tokens}})
    }

    /// For each token, the number of its chunk.
    fn check(chunks: &[Value], tokenized: Option<usize>, empty_hold_tokens: bool) -> (Vec<u64>, CountedBy) {
        let (start, mut reply) = (Instant::now(), Reply::default());
        (0..).zip(chunks).for_each(|(number, chunk)| reply.push(chunk, start + Duration::from_secs(number)).unwrap());
        let tokens = reply.tokens(tokenized, empty_hold_tokens);
        (tokens.times.iter().map(|&at| (at - start).as_secs()).collect(), tokens.counted_by)
    }

    #[test]
    fn an_empty_chunk_is_a_token_only_where_the_server_counts_it() {
        let chunks = [delta(json!({"role": "assistant", "content": ""})), text("a"), text("b")];
        assert_eq!(check(&[&chunks[..], &[usage(2)]].concat(), None, false), (vec![1, 2], CountedBy::Usage));
        assert_eq!(check(&[&chunks[..], &[usage(3)]].concat(), None, true).0, [0, 1, 2]);
        for (so_far, expected) in [([0, 1, 3], [1, 2, 2]), ([1, 2, 3], [0, 1, 2])] {
            let mut chunks = chunks.clone();
            chunks
                .iter_mut()
                .zip(so_far)
                .for_each(|(chunk, tokens)| chunk["usage"] = json!({"completion_tokens": tokens}));
            assert_eq!(check(&chunks, None, false), (expected.into(), CountedBy::ContinuousUsage));
        }
    }

    #[test]
    fn several_tokens_in_a_chunk_are_shared_out() {
        assert_eq!(check(&[text(" one"), text(" a b c"), usage(4)], None, false).0, [0, 1, 1, 1]);
        assert_eq!(check(&[text("abc"), text("def")], Some(6), false), (vec![0, 0, 0, 1, 1, 1], CountedBy::Tokenizer));
        assert_eq!(check(&[text("abc"), text("def")], None, false), (vec![0, 1], CountedBy::Chunks));
    }

    #[test]
    fn thinking_and_tool_calls_are_tokens() {
        let call = json!({"tool_calls": [{"function": {"arguments": "{"}}]});
        let chunks = [delta(json!({"reasoning": "a"})), delta(json!({"reasoning_content": "b"})), delta(call)];
        assert_eq!(check(&chunks, None, false).0, [0, 1, 2]);

        let hidden = json!({"usage": {"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 7}}});
        assert_eq!(check(&[text("a"), text("b"), hidden], None, false).0, [0, 1]);
    }
}
