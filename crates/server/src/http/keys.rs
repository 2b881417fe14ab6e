//! API keys. Only their keyed hashes are kept, which compare in constant time and cannot be used to guess a key.

use axum::http::{HeaderMap, StatusCode, header};
use blake3::Hash;

use crate::error::ApiError;

pub struct Keys {
    secret: [u8; 32],
    accepted: Vec<Hash>,
}

impl Keys {
    pub fn new(keys: &[String]) -> Self {
        let secret = rand::random();
        Self { secret, accepted: keys.iter().map(|key| blake3::keyed_hash(&secret, key.as_bytes())).collect() }
    }

    /// A name for the request's key that is safe to show. A server without keys takes any, or none.
    pub fn check(&self, headers: &HeaderMap) -> Result<Option<String>, ApiError> {
        let given: Vec<Hash> = keys_in(headers).map(|key| blake3::keyed_hash(&self.secret, key)).collect();
        let is_accepted =
            |key: &&Hash| self.accepted.iter().fold(self.accepted.is_empty(), |any, known| any | (known == *key));
        match given.iter().find(is_accepted) {
            Some(key) => Ok(Some(format!("key-{}", &key.to_hex()[..10]))),
            None if self.accepted.is_empty() => Ok(None),
            None => {
                let message = match given.is_empty() {
                    true => "this server needs an API key; send `Authorization: Bearer KEY` or `x-api-key: KEY`",
                    false => "the API key is not one that this server takes",
                };
                Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
            }
        }
    }
}

fn keys_in(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
    });
    let plain = headers.get("x-api-key").map(|value| value.as_bytes());
    bearer.into_iter().chain(plain).map(<[u8]>::trim_ascii).filter(|key| !key.is_empty())
}
