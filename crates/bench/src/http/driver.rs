//! Plays a workload against a server, by the wall clock.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::watch;

use super::clock::{Clock, unless};
use super::dialect::Content;
use super::reply::Reply;
use super::{Target, queue};
use crate::experiment::Driver;
use crate::record::{Observed, Outcome, Record, ms};
use crate::workload::{Ask, Conversation, Prompt, Workload};

const SCRAPE_EVERY: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_millis(50);
/// An open loop runs for this long, and has at least this many requests.
const OPEN_LOOP_SECONDS: f64 = 10.0;
const OPEN_LOOP_REQUESTS: usize = 20;

pub struct HttpDriver<'a> {
    pub clock: &'a Clock,
    pub target: Arc<Target>,
}

/// A request that has ended. Its tokens are counted after the run, when that disturbs nothing.
struct Exchange {
    ask: Ask,
    due: Instant,
    sent: Instant,
    ended: Instant,
    reply: Reply,
    outcome: Outcome,
    error: Option<String>,
}

impl Driver for HttpDriver<'_> {
    /// This thread keeps the time, since the runtime's timers are only good to a millisecond.
    fn run(&mut self, mut workload: Workload, label: &str) -> Observed {
        let (runtime, bar) = (&self.clock.runtime, progress_bar(&workload, label));
        let (end_watching, ended) = watch::channel(false);
        let depths = runtime.spawn(watch_queue(Arc::clone(&self.target), ended.clone()));
        let lags = runtime.spawn(watch_lag(ended));
        let (report, reports) = mpsc::channel::<(Exchange, Conversation)>();
        let (start, mut exchanges) = (Instant::now(), Vec::new());
        while !workload.is_done() && (workload.in_flight() > 0 || !self.is_interrupted()) {
            while !self.is_interrupted()
                && let Some(due) = workload.take_due(start.elapsed())
            {
                let (target, stop, report) = (Arc::clone(&self.target), self.clock.interrupted.clone(), report.clone());
                let sending = exchange(target, due.ask, workload.key, start + due.at, stop);
                runtime.spawn(async move { _ = report.send((sending.await, due.rest)) });
            }
            let next = workload.next_due().filter(|_| !self.is_interrupted());
            if let Ok((exchange, mut rest)) =
                reports.recv_timeout(next.map_or(TICK, |at| at.saturating_sub(start.elapsed()).min(TICK)))
            {
                if let Prompt::Chat(earlier) = &exchange.ask.prompt
                    && let Some(Ask { prompt: Prompt::Chat(next), .. }) = rest.front_mut()
                {
                    next.follow(earlier, &exchange.reply.text);
                }
                workload.ended(rest, exchange.ended - start, exchange.error.is_some());
                exchanges.push(exchange);
                bar.inc(1);
            } else {
                bar.tick();
            }
        }
        bar.finish_and_clear();
        _ = end_watching.send(true);
        Observed {
            records: exchanges
                .into_iter()
                .map(|exchange| self.record(exchange, start, workload.is_open_loop()))
                .collect(),
            queue_depths: runtime.block_on(depths).unwrap_or_default(),
            client_lags_ms: runtime.block_on(lags).unwrap_or_default(),
        }
    }

    fn is_interrupted(&self) -> bool {
        self.clock.is_interrupted()
    }

    fn usual_requests(&self, rate: f64) -> usize {
        OPEN_LOOP_REQUESTS.max((rate * OPEN_LOOP_SECONDS) as usize)
    }
}

impl HttpDriver<'_> {
    fn record(&self, exchange: Exchange, run_start: Instant, is_open_loop: bool) -> Record {
        let Exchange { ask, due, sent, ended, reply, outcome, error } = exchange;
        let (start, usage) = (if is_open_loop { due } else { sent }, reply.usage.unwrap_or_default());
        let count =
            |text: &str| (outcome == Outcome::Completed).then(|| self.clock.wait(self.target.count(text))?)?;
        let tokenized = (usage.output == 0).then(|| count(&reply.text)).flatten();
        let tokens = reply.tokens(tokenized, !self.target.stats.is_null());
        let own_count = || if let Prompt::Text(text) = &ask.prompt { count(text) } else { None };
        let input_tokens = usage.input.or_else(own_count).unwrap_or_else(|| ask.prompt.tokens());
        Record {
            start_ms: ms(start - run_start),
            late_ms: ms(sent - due),
            total_ms: ms(
                reply.finished.max(tokens.times.last().copied()).filter(|_| error.is_none()).unwrap_or(ended) - start
            ),
            outcome,
            error,
            // An interrupted request may not have been read yet.
            input_tokens: if outcome == Outcome::Interrupted && tokens.total == 0 { 0 } else { input_tokens },
            cached_tokens: usage.cached,
            output_tokens: tokens.total,
            asked_output_tokens: ask.output_len,
            counted_by: tokens.counted_by,
            token_ms: tokens.times.iter().map(|&at| ms(at - start)).collect(),
        }
    }
}

async fn exchange(target: Arc<Target>, ask: Ask, run_key: u64, due: Instant, stop: watch::Receiver<bool>) -> Exchange {
    let content = match &ask.prompt {
        Prompt::Made(segments) => Content::Text(&target.lexicon.text(segments, run_key)),
        Prompt::Text(text) => Content::Text(text),
        Prompt::Messages(messages) => Content::Messages(messages),
        Prompt::Chat(chat) => Content::Messages(&chat.messages()),
    };
    let (sent, mut reply) = (Instant::now(), Reply::default());
    let (outcome, error) = match unless(stop, target.send(content, ask.output_len, run_key, &mut reply)).await {
        Some(Ok(())) => (Outcome::Completed, None),
        Some(Err(failure)) => (Outcome::Error, Some(failure.to_string())),
        None => (Outcome::Interrupted, None),
    };
    Exchange { ask, due, sent, ended: Instant::now(), reply, outcome, error }
}

async fn watch_queue(target: Arc<Target>, stop: watch::Receiver<bool>) -> Vec<f64> {
    let mut depths = Vec::new();
    let watching = async {
        // A server that fails the first scrape has no such gauge.
        depths.push(queue::depth(&target.client).await?);
        loop {
            tokio::time::sleep(SCRAPE_EVERY).await;
            depths.extend(queue::depth(&target.client).await);
        }
    };
    let _: Option<Option<()>> = unless(stop, watching).await;
    depths
}

async fn watch_lag(stop: watch::Receiver<bool>) -> Vec<f64> {
    let mut lags = Vec::new();
    loop {
        let due = Instant::now() + TICK;
        if unless(stop.clone(), tokio::time::sleep_until(due.into())).await.is_none() {
            return lags;
        }
        // A long pause counts for every tick that it swallowed.
        let late = due.elapsed();
        lags.extend((0..).map_while(|ticks| late.checked_sub(TICK * ticks)).map(ms));
    }
}

fn progress_bar(workload: &Workload, label: &str) -> ProgressBar {
    let count = if workload.deadline.is_some() { "{spinner} {pos}" } else { "{bar:32} {pos}/{len}" };
    let style = ProgressStyle::with_template(&format!("{{prefix:>12}} {count} requests, {{elapsed}}"));
    ProgressBar::new(workload.requests as u64)
        .with_style(style.expect("a valid template"))
        .with_prefix(label.to_owned())
}
