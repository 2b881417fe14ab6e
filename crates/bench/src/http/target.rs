//! A server that is ready to be measured: a few short requests find what it takes, and how it counts.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value};

use super::client::{Client, Failure, FailureKind};
use super::dialect::{Content, Dialect, Extension};
use super::discover::discover;
use super::reply::Reply;
use super::words::{Lexicon, words};
use super::{Counter, Endpoint};
use crate::report::Subject;
use crate::workload::{Segment, key_of};

const PROBE_INPUT: usize = 16;
const LONG_PROBE_INPUT: usize = 64;
const PROBE_OUTPUT: usize = 2;
/// Without `--timeout`, a server that cannot answer a probe in this time is not waited for.
const PROBE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Options {
    pub model: Option<String>,
    pub endpoint: Option<Endpoint>,
    pub extra_body: Map<String, Value>,
    pub tokenizer: Option<Counter>,
    pub is_patient: bool,
}

pub struct Target {
    pub client: Client,
    pub subject: Subject,
    /// Null unless the server is Paceline.
    pub stats: Value,
    pub dialect: Dialect,
    pub lexicon: Lexicon,
    pub notes: Vec<String>,
    /// The requests that were sent so far.
    pub sent: AtomicUsize,
    options: Options,
    /// Differs between invocations, so that even with one seed they share no cache.
    salt: u64,
}

impl Target {
    /// Only reads what the server says of itself.
    pub async fn find(client: Client, options: Options) -> Result<Self> {
        let found = discover(&client, options.model.as_deref()).await?;
        Ok(Self {
            client,
            subject: found.subject,
            stats: found.stats,
            dialect: Dialect::full(Endpoint::Completions),
            lexicon: Lexicon::guessed(None),
            notes: Vec::new(),
            sent: AtomicUsize::new(0),
            options,
            salt: rand::random(),
        })
    }

    /// A server that fails for any reason but the request's form is measured all the same, so its errors are counted.
    pub async fn prepare(&mut self, seed: u64) -> Result<()> {
        let has_tokenizer = self.weigh_words().await;
        let text = self.lexicon.text(&[Segment { key: key_of("probe"), tokens: PROBE_INPUT }], seed);
        let patience = self.client.patience;
        self.client.patience = if self.options.is_patient { patience } else { PROBE_PATIENCE };
        let first = self.choose_dialect(&text).await?;
        let mut counted = first.and_then(|reply| Some((reply.usage?.input?, PROBE_INPUT)));
        if let Some((first, _)) = counted.filter(|_| !has_tokenizer) {
            counted = self.guess_weights(&text, first, seed).await.map(|own| (first, own));
        }
        match counted {
            Some((by_server, own)) => self.lexicon.overhead = by_server.saturating_sub(own),
            None if has_tokenizer => {}
            None => {
                self.notes.push("prompt lengths assume one token for each word; --tokenizer makes them exact".into())
            }
        }
        self.client.patience = patience;
        Ok(())
    }

    /// `scope` is shared by the requests that may share a cache.
    pub async fn send(
        &self,
        content: Content<'_>,
        max_tokens: usize,
        scope: u64,
        reply: &mut Reply,
    ) -> Result<(), Failure> {
        let salt = format!("{:016x}", key_of((self.salt, scope)));
        let body = self.dialect.body(&self.subject.model, content, max_tokens, &salt, &self.options.extra_body);
        self.sent.fetch_add(1, Ordering::Relaxed);
        self.client.stream(self.client.address.api(self.dialect.endpoint.path()), &body, max_tokens, reply).await
    }

    /// Tries twice, so that a passing failure is not taken for a refusal.
    pub async fn ask(&self, text: &str, max_tokens: usize) -> Result<Reply, Failure> {
        let once = async || {
            let mut reply = Reply::default();
            self.send(Content::Text(text), max_tokens, 0, &mut reply).await.map(|()| reply)
        };
        match once().await {
            Err(failure) if matches!(failure.kind, FailureKind::Broken | FailureKind::Status(429 | 500..)) => {
                once().await
            }
            answer => answer,
        }
    }

    pub async fn count(&self, text: &str) -> Option<usize> {
        self.options.tokenizer.as_ref()?.count(&self.client, &self.subject.model, text).await
    }

    /// Whether there is a tokenizer to do it with.
    async fn weigh_words(&mut self) -> bool {
        self.options.tokenizer.get_or_insert(Counter::Server);
        // After another word, since some tokenizers treat a text's start differently.
        if let Some(alone) = self.count("the").await {
            let weigh = async |word| Some((word, self.count(&format!("the {word}")).await?.checked_sub(alone)? as f64));
            let weights: Vec<_> = stream::iter(words())
                .map(weigh)
                .buffered(4)
                .take_while(|found| std::future::ready(found.is_some()))
                .collect()
                .await;
            let weights: Vec<_> = weights.into_iter().flatten().filter(|&(_, tokens)| tokens > 0.0).collect();
            if 2 * weights.len() > words().count() {
                self.lexicon = Lexicon::new(weights);
                return true;
            }
        }
        self.options.tokenizer.take_if(|counter| matches!(counter, Counter::Server));
        false
    }

    /// From the usage of a second, longer prompt. Returns the tokens of `text` itself.
    async fn guess_weights(&mut self, text: &str, counted: usize, seed: u64) -> Option<usize> {
        let more = self.lexicon.text(&[Segment { key: key_of("longer probe"), tokens: LONG_PROBE_INPUT }], seed);
        let longer = self.ask(&format!("{more}{text}"), PROBE_OUTPUT).await.ok()?.usage?.input?;
        let added = longer.checked_sub(counted).filter(|&added| added > 0)?;
        if added == LONG_PROBE_INPUT {
            return Some(PROBE_INPUT);
        }
        let tokens_per_byte = added as f64 / more.len() as f64;
        self.lexicon = Lexicon::guessed(Some(tokens_per_byte));
        self.notes.push("prompt lengths are estimated from the server's usage; --tokenizer makes them exact".into());
        Some((tokens_per_byte * text.len() as f64).round() as usize)
    }

    /// Completions come first, since they have no template that all prompts share.
    async fn choose_dialect(&mut self, text: &str) -> Result<Option<Reply>> {
        let named = self.options.endpoint.or(self.client.address.endpoint);
        let (mut refusals, mut failing) = (Vec::new(), None);
        for endpoint in named.map_or(vec![Endpoint::Completions, Endpoint::Chat], |endpoint| vec![endpoint]) {
            let failure = match self.fit_dialect(endpoint, text).await {
                Ok(reply) => return Ok(Some(reply)),
                Err(failure) => failure,
            };
            match failure.kind {
                FailureKind::Silent if self.options.is_patient => return Ok(None),
                FailureKind::Silent | FailureKind::Unreachable | FailureKind::Status(401) => bail!(failure),
                FailureKind::Status(300..429 | 501) => {}
                FailureKind::Status(_) | FailureKind::Broken => _ = failing.get_or_insert(endpoint),
            }
            refusals.push(format!("{}{} answered {failure}", self.client.address, endpoint.path()));
        }
        let Some(endpoint) = failing else { bail!("the server refuses even a plain request: {}", refusals.join("; ")) };
        self.dialect = Dialect::full(endpoint);
        Ok(None)
    }

    /// Everything; or else nothing, and then each extension that is taken.
    async fn fit_dialect(&mut self, endpoint: Endpoint, text: &str) -> Result<Reply, Failure> {
        self.dialect = Dialect::full(endpoint);
        match self.ask(text, PROBE_OUTPUT).await {
            Err(failure) if matches!(failure.kind, FailureKind::Status(400 | 422 | 500)) => {}
            answer => return answer,
        }
        self.dialect.extensions.clear();
        let mut reply = match self.ask(text, PROBE_OUTPUT).await {
            Err(failure) if endpoint == Endpoint::Chat => {
                self.dialect.length_field = "max_completion_tokens";
                self.ask(text, PROBE_OUTPUT).await.map_err(|_| failure)?
            }
            answer => answer?,
        };
        let mut refused = Vec::new();
        for extension in Extension::ALL {
            self.dialect.extensions.push(extension);
            match self.ask(text, PROBE_OUTPUT).await {
                Ok(better) => reply = better,
                Err(_) => refused.extend(self.dialect.extensions.pop()),
            }
        }
        if !refused.is_empty() {
            self.notes
                .push(format!("the server refuses these fields, so they are left out: {}", serde_json::json!(refused)));
        }
        Ok(reply)
    }
}
