//! Keeps API keys out of results and messages, even if a server repeats them.

use std::cmp::Reverse;

use serde_json::Value;

const MASK: &str = "[hidden]";
const SECRET_NAMES: [&str; 8] = ["key", "token", "secret", "passw", "auth", "credential", "cookie", "salt"];
/// Hiding anything shorter would garble every message.
const SHORTEST_SECRET: usize = 4;

pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn new(secrets: impl Iterator<Item = String>) -> Self {
        let mut secrets: Vec<String> = secrets.filter(|secret| secret.len() >= SHORTEST_SECRET).collect();
        secrets.sort_by_key(|secret| Reverse(secret.len()));
        Self(secrets)
    }

    pub fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
    }
}

/// A copy of `value` in which strings under names such as `api_key` are hidden. They are appended to `found`.
pub fn masked(value: &Value, found: &mut Vec<String>) -> Value {
    mask(value, false, found)
}

fn mask(value: &Value, is_secret: bool, found: &mut Vec<String>) -> Value {
    match value {
        Value::String(text) if is_secret => {
            found.push(text.clone());
            MASK.into()
        }
        Value::Array(items) => items.iter().map(|item| mask(item, is_secret, found)).collect(),
        Value::Object(fields) => {
            let names_secret = |name: &str| SECRET_NAMES.iter().any(|word| name.to_lowercase().contains(word));
            fields.iter().map(|(name, field)| (name, mask(field, is_secret || names_secret(name), found))).collect()
        }
        other => other.clone(),
    }
}
