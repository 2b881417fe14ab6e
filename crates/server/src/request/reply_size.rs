//! The size of a reply, in the tokens that it lists: those of its prompts that it repeats, and log-probabilities.
//! A small request can ask for gigabytes of either.

use paceline_engine::Prompt;

use super::presentation::Presentation;
use crate::error::ApiError;

/// Some 200 MB of JSON.
const MAX_LISTED_TOKENS: usize = 1 << 23;

/// How many tokens one choice lists.
#[derive(Clone, Copy)]
pub struct Listing {
    pub per_prompt_token: usize,
    pub per_generated_token: usize,
}

impl Listing {
    pub fn new(presentation: &Presentation, logprobs: Option<usize>) -> Self {
        let scores = logprobs.map_or(0, |top| 1 + top);
        let echoed = if presentation.echo { scores.max(1) } else { 0 };
        Self {
            per_prompt_token: echoed + usize::from(presentation.token_ids),
            // A stream is never held whole, and its tokens come no faster than the model writes them.
            per_generated_token: if presentation.stream { 0 } else { scores },
        }
    }

    /// Refuses a reply that could pass the limit. If the request has left the length open, that is lowered instead.
    pub fn fit(self, prompts: &mut [Prompt], choices: usize, is_length_open: bool) -> Result<(), ApiError> {
        let repeated = self.per_prompt_token * prompts.iter().map(|prompt| prompt.tokens.len()).sum::<usize>();
        let room = (MAX_LISTED_TOKENS / choices).saturating_sub(repeated);
        if is_length_open && let Some(most @ 1..) = room.checked_div(self.per_generated_token * prompts.len()) {
            prompts.iter_mut().for_each(|prompt| prompt.max_tokens = prompt.max_tokens.min(most));
        }
        let generated = self.per_generated_token * prompts.iter().map(|prompt| prompt.max_tokens).sum::<usize>();
        let listed = choices * (repeated + generated);
        if listed > MAX_LISTED_TOKENS {
            let message = format!(
                "the reply could list {listed} tokens, counting log-probabilities and repeated prompts, and the limit \
                 is {MAX_LISTED_TOKENS}; lower `n`, the number of log-probabilities or `max_tokens`, or send less"
            );
            let param = if choices > 1 { "n" } else { "logprobs" };
            return Err(ApiError::bad_request(message).about(param).with_code("reply_too_large"));
        }
        Ok(())
    }
}
