//! The fields that say how tokens are chosen, and what stops them.

use paceline_core::{Sampling, TokenId};
use paceline_text::{OutputRules, ReplyParsing, StopStrings};

use super::{Dialect, Fields, token_ids};
use crate::Service;
use crate::error::{ApiError, excerpt};

const MAX_BIASES: usize = 32768;
const MAX_STOP_STRINGS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;
/// The largest count that a field may hold. The context is the real limit.
pub const MAX_COUNT: usize = i32::MAX as usize;

pub fn sampling(fields: &Fields, service: &Service, logprobs: Option<usize>) -> Result<Sampling, ApiError> {
    let defaults = &service.text.defaults.sampling;
    Ok(Sampling {
        logprobs,
        logit_bias: Some(logit_bias(fields, service.model.vocab_size)?)
            .filter(|biases| !biases.is_empty())
            .map(Into::into),
        repetition_penalty: fields.number("repetition_penalty", 0.001..=1000.0)?.unwrap_or(defaults.repetition_penalty),
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(defaults.frequency_penalty),
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(defaults.presence_penalty),
        temperature: fields.number("temperature", 0.0..=2.0)?.unwrap_or(defaults.temperature),
        min_p: fields.number("min_p", 0.0..=1.0)?.unwrap_or(defaults.min_p),
        top_k: fields.integer("top_k", -1..=MAX_COUNT as i128)?.map_or(defaults.top_k, |top_k| top_k.max(0) as usize),
        top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(defaults.top_p),
    })
}

fn logit_bias(fields: &Fields, vocab_size: usize) -> Result<Vec<(TokenId, f32)>, ApiError> {
    let entries = fields.object("logit_bias")?;
    if entries.names().count() > MAX_BIASES {
        return Err(ApiError::field("logit_bias", format_args!("has more than {MAX_BIASES} entries")));
    }
    let mut biases = Vec::new();
    for key in entries.names() {
        let Some(token) = key.parse().ok().map(TokenId).filter(|token| token.index() < vocab_size) else {
            let problem = format!("has the key {:?}; token ids run from 0 to {}", excerpt(key), vocab_size - 1);
            return Err(ApiError::field("logit_bias", problem));
        };
        let bias = entries.number(key, -100.0..=100.0).map_err(|error| error.about("logit_bias"))?;
        biases.extend(bias.map(|bias| (token, bias)));
    }
    biases.sort_by_key(|&(token, _)| token);
    if let Some([(token, _), _]) = biases.array_windows().find(|[first, second]| first.0 == second.0) {
        return Err(ApiError::field("logit_bias", format_args!("names token {} twice", token.0)));
    }
    Ok(biases)
}

/// `max_tokens` is the least that any of the request's prompts may generate.
pub fn output_rules(
    fields: &Fields,
    service: &Service,
    dialect: &Dialect,
    max_tokens: usize,
) -> Result<OutputRules, ApiError> {
    let vocab_size = service.model.vocab_size;
    let mut stop_tokens = token_ids(fields, "stop_token_ids", vocab_size)?.unwrap_or_default();
    if stop_tokens.len() > MAX_STOP_TOKENS {
        return Err(ApiError::field("stop_token_ids", format_args!("has more than {MAX_STOP_TOKENS} entries")));
    }
    let eos_tokens = service.text.defaults.eos_tokens.iter().copied();
    let eos_tokens: Vec<TokenId> = eos_tokens.filter(|token| token.index() < vocab_size).collect();
    if !fields.flag("ignore_eos")? {
        stop_tokens.extend(&eos_tokens);
    }
    Ok(OutputRules {
        stop_strings: stop_strings(fields, dialect.stop)?,
        include_stop: fields.flag("include_stop_str_in_output")? | fields.flag("no_stop_trim")?,
        show_control_tokens: fields.boolean("skip_special_tokens")?.or(service.text.defaults.skip_special_tokens)
            == Some(false),
        min_tokens: fields.count("min_tokens", 0..=max_tokens)?.unwrap_or(0),
        stop_tokens,
        eos_tokens,
        vocab_size,
        parsing: ReplyParsing::default(),
    })
}

fn stop_strings(fields: &Fields, name: &str) -> Result<StopStrings, ApiError> {
    let expected = "a string or a list of strings";
    let mut stops: Vec<String> = match fields.raw(name) {
        Some(text) if text.starts_with('"') => fields.get(name, expected)?.into_iter().collect(),
        _ => fields.get(name, expected)?.unwrap_or_default(),
    };
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MAX_STOP_STRINGS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(ApiError::field(
            name,
            format_args!("takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes"),
        ));
    }
    Ok(stops.into_iter().collect())
}
