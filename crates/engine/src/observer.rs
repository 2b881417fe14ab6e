//! Passes the scheduler's events to the metrics, the history, the tenants' accounts, the recent requests and the logs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use paceline_scheduler::{Config, Event, HeldBack, Refusal, Scheduler, Timeline};

use crate::logs::{Logs, Refused};
use crate::metrics::{Ledger, Metrics};
use crate::options::{Options, Settings};
use crate::record::RequestRecord;
use crate::stats::{History, RecentRequests, TenantHistory, Visible};
use crate::usage::TenantUsage;

pub struct Observer {
    pub history: History,
    pub recent: RecentRequests,
    pub ledger: Ledger,
    pub logs: Logs,
    tenant_history: TenantHistory,
    metrics: Arc<Metrics>,
    config: Config,
    hourly_cost: Option<f64>,
}

impl Observer {
    pub fn new(options: &Options, metrics: Arc<Metrics>) -> io::Result<Self> {
        let logs = Logs::open(&options.logs)?;
        logs.settings(&options.identity, options.scheduler.pace, options.hourly_cost);
        Ok(Self {
            history: History::new(&options.scheduler.pace),
            recent: RecentRequests::default(),
            ledger: Ledger::default(),
            logs,
            tenant_history: TenantHistory::default(),
            metrics,
            config: options.scheduler,
            hourly_cost: options.hourly_cost,
        })
    }

    pub fn change_settings(&mut self, settings: &Settings, now: Duration) {
        self.metrics.set_hourly_cost(settings.hourly_cost, now);
        self.hourly_cost = settings.hourly_cost;
        self.config.pace = settings.pace;
        self.history.set_pace(&settings.pace);
    }

    pub fn record(&mut self, events: &[Event], now: Duration) {
        self.history.record(events, now);
        self.logs.stepped(events, self.history.noted_load().0);
        for event in events {
            self.metrics.record(event);
            self.ledger.count(event);
            if let Event::Ended { timeline, .. } = event {
                self.book(&timeline.tenant, &TenantUsage::of_ended(timeline, self.hourly_cost), Some(timeline), now);
                let record = RequestRecord::new(timeline, now, self.hourly_cost);
                self.logs.ended(&record);
                self.recent.push(record);
            }
        }
    }

    /// For updates that are about to be sent. Each request's `Backlog` takes its own off again.
    pub fn count_unsent(&self, bytes: usize) {
        self.metrics.clients.unsent_bytes.increment(bytes as f64);
    }

    /// For any request that never entered the queue.
    pub fn record_rejection(&mut self, refused: Refused, now: Duration) {
        self.metrics.count_rejection();
        // One without a valid key is no tenant's.
        if refused.cause != "unauthorized" {
            self.book(&refused.tenant, &TenantUsage::of_refused(refused.cause), None, now);
        }
        self.logs.refused(refused);
    }

    /// What a reader may see of the time since `since`: everything, or only what belongs to `tenant`.
    pub fn visible(&self, scheduler: &Scheduler, since: Duration, tenant: Option<&str>) -> Visible {
        let mut ledger = self.ledger.with_live(scheduler);
        ledger.accounts.retain(|name, _| tenant.is_none_or(|tenant| **name == *tenant));
        Visible {
            recent: self.recent.newest_first(tenant).cloned().collect(),
            slowest: self.recent.slowest(since.as_secs(), tenant),
            ledger,
            seconds: self.tenant_history.since(since),
        }
    }

    fn book(&mut self, tenant: &Arc<str>, usage: &TenantUsage, timeline: Option<&Timeline>, now: Duration) {
        let name = self.ledger.name_for(tenant);
        let account = self.ledger.account(&name);
        account.usage.merge(usage);
        timeline.into_iter().for_each(|timeline| account.add_ttft(timeline));
        self.tenant_history.record(name, usage, timeline, now);
    }

    /// Counts only refusals for overload, since bad input says nothing about the server.
    pub fn record_refusal(&mut self, refusal: &Refusal, now: Duration) {
        if matches!(refusal, Refusal::QueueFull { .. }) {
            self.metrics.count_full_queue();
        }
        let (load, _) = self.history.noted_load();
        let for_pace = match (refusal, load.held_back) {
            (Refusal::TenantQueueFull { .. } | Refusal::TooLong { .. } | Refusal::Empty, _) => return,
            (_, Some(reason)) => reason == HeldBack::Pace,
            // With a free slot and no TTFT target, only the per-user rate can have caused the refusal.
            (Refusal::Overloaded, None) => self.config.pace.ttft.is_none() && load.running < self.config.max_running,
            (Refusal::QueueFull { .. }, None) => false,
        };
        self.history.count_refusal(for_pace, now);
    }
}
