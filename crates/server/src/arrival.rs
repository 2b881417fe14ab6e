use std::sync::Arc;
use std::time::Instant;

/// What is known of a request beside its body.
#[derive(Clone)]
pub struct Arrival {
    pub at: Instant,
    pub request_id: Arc<str>,
    pub key_name: Option<String>,
    pub shares_prefixes: bool,
}

impl Arrival {
    /// Who shares limits with this request. Those without a key count as one client.
    pub fn client(&self) -> &str {
        self.key_name.as_deref().unwrap_or_default()
    }

    /// The salt for the prefix cache, from the request's own. A cache hit tells what another request began with, so
    /// each key has salts of its own.
    pub fn cache_salt(&self, given: &str) -> String {
        let owner = if self.shares_prefixes { "" } else { self.client() };
        format!("{owner} {}", blake3::hash(given.as_bytes()))
    }
}
