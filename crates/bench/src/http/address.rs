//! A server's URL, in any of the forms in which people copy it.

use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};
use reqwest::Url;

use super::Endpoint;

/// Credentials and the query string are sent with requests, but never displayed.
pub struct Address {
    url: Url,
    /// The path of OpenAI's routes, such as `/v1`.
    api: String,
    /// The endpoint, if the URL ends in one.
    pub endpoint: Option<Endpoint>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("http://{text}")) };
        let url =
            url.map_err(|cause| anyhow!("the URL cannot be read: {cause}; expected one like http://127.0.0.1:8000"))?;
        ensure!(matches!(url.scheme(), "http" | "https"), "the URL must start with http:// or https://");
        let path = url.path().trim_end_matches('/');
        let named = [Endpoint::Chat, Endpoint::Completions]
            .into_iter()
            .find_map(|endpoint| Some((path.strip_suffix(endpoint.path())?, endpoint)));
        let is_version =
            |part: &str| part.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        let api = match named {
            Some((api, _)) => api.into(),
            None if path.split('/').any(is_version) => path.into(),
            None => format!("{path}/v1"),
        };
        Ok(Self { api, endpoint: named.map(|(_, endpoint)| endpoint), url })
    }

    /// The URL of one of OpenAI's routes, such as `/models`.
    pub fn api(&self, route: &str) -> Url {
        self.at(&self.api, route)
    }

    /// The URL of a route outside `/v1`, such as `/metrics`.
    pub fn root(&self, route: &str) -> Url {
        self.at(self.api.strip_suffix("/v1").unwrap_or(&self.api), route)
    }

    fn at(&self, base: &str, route: &str) -> Url {
        let mut url = self.url.clone();
        url.set_path(&format!("{base}{route}"));
        url
    }

    pub fn is_loopback(&self) -> bool {
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_own = |address: IpAddr| address.to_canonical().is_loopback() || address.is_unspecified();
        host == "localhost" || host.ends_with(".localhost") || host.parse().is_ok_and(is_own)
    }

    pub fn secrets(&self) -> impl Iterator<Item = String> {
        let login = [self.url.username(), self.url.password().unwrap_or_default()];
        let decoded = login.map(|part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned());
        let query = self.url.query_pairs().map(|(_, value)| value.into_owned());
        login.map(str::to_owned).into_iter().chain(decoded).chain(query).chain(self.url.query().map(str::to_owned))
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}{}", self.url.origin().ascii_serialization(), self.api)
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn every_spelling_finds_the_same_routes() {
        for text in
            ["127.0.0.1:9", "http://127.0.0.1:9/", "http://127.0.0.1:9/v1/", "http://127.0.0.1:9/v1/chat/completions"]
        {
            let address = Address::parse(text).unwrap();
            assert_eq!(address.api("/models").as_str(), "http://127.0.0.1:9/v1/models");
            assert_eq!(address.root("/metrics").as_str(), "http://127.0.0.1:9/metrics");
            assert!(address.is_loopback());
        }
    }

    #[test]
    fn credentials_are_sent_but_not_shown() {
        let address = Address::parse("https://me:p%40ss@example.test/v1beta/openai?key=abc").unwrap();
        assert_eq!(address.to_string(), "https://example.test/v1beta/openai");
        assert_eq!(address.api("/models").as_str(), "https://me:p%40ss@example.test/v1beta/openai/models?key=abc");
        assert!(address.secrets().any(|secret| secret == "p@ss") && !address.is_loopback());
    }
}
