//! `--speculative-config`, in vLLM's keys.

use paceline_engine::Speculation;
use serde_json::{Map, Value};

const METHODS: [&str; 2] = ["ngram", "[ngram]"];
/// More guesses than this are hardly ever all right, and longer n-grams find no better place.
const MOST_TOKENS: u64 = 64;
const LARGEST_BATCH: u64 = 1 << 20;

pub fn parse(text: &str) -> Result<Speculation, String> {
    let mut fields: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
        format!(r#"expected a JSON object such as {{"method":"ngram","num_speculative_tokens":4}}: {error}"#)
    })?;
    fields.retain(|_, value| !value.is_null());
    let is_ngram = |name: &Value| name.as_str().is_some_and(|name| METHODS.contains(&name.to_lowercase().as_str()));
    let names = ["method", "model"].map(|key| fields.remove(key).map(|name| (key, name)));
    if let Some((key, name)) = names.iter().flatten().find(|(_, name)| !is_ngram(name)) {
        return Err(format!(r#"the {key} {name} is not supported; the only method is "ngram", which needs no model"#));
    }
    if names.iter().all(Option::is_none) {
        return Err(r#"method is missing; the only one is "ngram""#.into());
    }

    let mut count = |key: &str, most: u64| {
        let checked = |value: Value| {
            let count = value.as_u64().filter(|count| (1..=most).contains(count));
            count
                .map(|count| count as usize)
                .ok_or(format!("{key} is {value}; expected a whole number from 1 to {most}"))
        };
        fields.remove(key).map(checked).transpose()
    };
    let usual = Speculation::default();
    let drafts = count("num_speculative_tokens", MOST_TOKENS)?.unwrap_or(usual.drafts);
    let shortest = count("prompt_lookup_min", MOST_TOKENS)?;
    let longest = count("prompt_lookup_max", MOST_TOKENS)?;
    let largest_batch = count("disable_by_batch_size", LARGEST_BATCH)?;
    if let Some(key) = fields.keys().next() {
        return Err(format!(
            "the key {key:?} is not supported; the keys are method, num_speculative_tokens, prompt_lookup_min, \
             prompt_lookup_max and disable_by_batch_size"
        ));
    }
    let longest_match = longest.unwrap_or(usual.longest_match.max(shortest.unwrap_or(0)));
    let shortest_match = shortest.unwrap_or(usual.shortest_match.min(longest_match));
    if shortest_match > longest_match {
        return Err(format!("prompt_lookup_min ({shortest_match}) is above prompt_lookup_max ({longest_match})"));
    }
    Ok(Speculation { drafts, shortest_match, longest_match, largest_batch })
}
