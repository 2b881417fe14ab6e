const MAX_CHOICES_PER_PROMPT: usize = 128;

/// How an API spells the fields that all have.
pub struct Dialect {
    /// The first that is given counts.
    pub max_tokens: &'static [&'static str],
    pub stop: &'static str,
    pub max_choices: usize,
    /// Whether a request may ask for no tokens, only to fill the prefix cache.
    pub takes_zero_tokens: bool,
}

impl Dialect {
    pub const COMPLETIONS: Self = Self {
        max_tokens: &["max_completion_tokens", "max_tokens"],
        stop: "stop",
        max_choices: MAX_CHOICES_PER_PROMPT,
        takes_zero_tokens: false,
    };
}
