//! Which requests can still get their first token in time. The others go behind them, or are refused.

use std::time::Duration;

use paceline_core::RequestId;

use crate::forecast::Forecast;
use crate::sequence::Sequence;
use crate::{Refusal, Scheduler};

/// Where requests may be refused, one is accepted if it is predicted within this share of the target.
const SAFE_SHARE: f64 = 0.9;
/// Giving up on one request may save the next, so the forecast is made again, this often at most for one arrival.
const MAX_DEMOTIONS: usize = 4;
/// Requests are numbered once they are tokenized, so their deadlines are in order only to within about this.
const ARRIVAL_DISORDER: Duration = Duration::from_millis(100);

/// A promise must hold even if steps are this many times slower than predicted. Near a full batch, prompts get
/// only the small rest of each step, so a little slowness there delays them a lot; on a quiet server it hardly does.
pub(crate) struct Caution(f64);

impl Caution {
    pub const USUAL: Self = Self(1.1);

    /// Settles where about one promise in 80 is broken.
    pub fn learn(&mut self, kept: bool) {
        self.0 = (self.0 + if kept { -0.0005 } else { 0.04 }).clamp(1.05, 1.4);
    }
}

impl Scheduler {
    /// Call before `request` is queued; `queue` does that. After a refusal it is still there.
    pub(crate) fn judge(
        &mut self,
        request: RequestId,
        now: Duration,
        queue: impl FnOnce(&mut Self),
    ) -> Result<(), Refusal> {
        let (pace, was_idle) = (self.config.pace, self.sequences.is_empty());
        let horizon = now.saturating_add(pace.ttft.unwrap_or_default());
        let before = (pace.reject && !self.promised.is_empty()).then(|| self.forecast(now, horizon, self.caution.0));
        queue(self);
        if pace.ttft.is_none() {
            // With no time to wait, a request is accepted only if it can join the streams now.
            let refused = pace.reject && !self.forecast(now, now, 1.0).start_at_once.contains(&request);
            return if refused { Err(Refusal::Overloaded) } else { Ok(()) };
        }
        self.promised.insert(request);
        let forecast = self.forecast(now, horizon, 1.0);
        let timeline = &mut self.requests.get_mut(&request).expect("a new request").timeline;
        timeline.predicted_ttft = forecast.first_token(request).map(|at| at.saturating_sub(timeline.arrived));

        if !pace.reject {
            self.demote_those_that_will_miss(request, forecast, now, horizon);
        } else if self.at_risk(&self.forecast_alone(request, now, horizon), request) {
            // No other server would do better, so trying elsewhere would not help its client.
            self.demote(request);
        } else if !was_idle && self.breaks_a_promise(request, before, &self.forecast(now, horizon, self.caution.0)) {
            return Err(Refusal::Overloaded);
        }
        Ok(())
    }

    /// Where others may be refused, a request that was accepted keeps its place even so.
    pub(crate) fn note_broken_promises(&mut self, now: Duration) {
        while let Some(&oldest) = self.promised.first().filter(|&&oldest| self.deadline(oldest, 1.0) < now) {
            self.caution.learn(false);
            if self.config.pace.reject { _ = self.promised.remove(&oldest) } else { self.demote(oldest) }
        }
    }

    /// For a request whose prompt has been read.
    pub(crate) fn settle_promise(&mut self, request: RequestId, now: Duration) {
        if self.promised.remove(&request) {
            self.caution.learn(now <= self.deadline(request, 1.0));
        }
    }

    pub(crate) fn deadline(&self, request: RequestId, share: f64) -> Duration {
        self.requests[&request].timeline.arrived + self.config.pace.ttft.unwrap_or_default().mul_f64(share)
    }

    fn demote_those_that_will_miss(
        &mut self,
        request: RequestId,
        mut forecast: Forecast,
        now: Duration,
        horizon: Duration,
    ) {
        let first_miss = |scheduler: &Self, forecast: &Forecast| {
            scheduler.in_sight(request, forecast, 1.0).find(|&id| forecast.misses(id, scheduler.deadline(id, 1.0)))
        };
        for _ in 0..MAX_DEMOTIONS {
            let Some(miss) = first_miss(self, &forecast) else { break };
            self.demote(miss);
            if first_miss(self, &forecast).is_some() {
                forecast = self.forecast(now, horizon, 1.0);
            }
        }
    }

    /// The promises that `forecast` may see broken, and the new `request`. However many there are beyond, they cost
    /// nothing.
    fn in_sight(&self, request: RequestId, forecast: &Forecast, share: f64) -> impl Iterator<Item = RequestId> {
        let reached = forecast.reached().saturating_add(ARRIVAL_DISORDER);
        let earlier = self.promised.range(..request).take_while(move |&&id| self.deadline(id, share) < reached);
        earlier.chain(self.promised.get(&request)).copied()
    }

    /// Its own, or one that held without it to a request that is as important. A flood's promises do not count, or
    /// it could keep everyone else out.
    fn breaks_a_promise(&self, request: RequestId, before: Option<Forecast>, after: &Forecast) -> bool {
        let first = |id| &self.sequences[&self.sequences_of(id).next().expect("a live request's sequence")];
        let matters = |other: &Sequence, own: &Sequence| {
            other.rank.class <= own.rank.class && !self.queue.tenants.floods(other.account, own.account)
        };
        let was_safe = |other| before.as_ref().is_some_and(|before| !self.at_risk(before, other));
        let counts = |other| other == request || (was_safe(other) && matters(first(other), first(request)));
        self.in_sight(request, after, SAFE_SHARE).any(|other| self.at_risk(after, other) && counts(other))
    }

    fn at_risk(&self, forecast: &Forecast, request: RequestId) -> bool {
        forecast.misses(request, self.deadline(request, SAFE_SHARE))
    }

    fn demote(&mut self, request: RequestId) {
        self.promised.remove(&request);
        if self.config.first_come_first_served {
            return;
        }
        for id in self.sequences_of(request).collect::<Vec<_>>() {
            self.sequences.get_mut(&id).expect("a live sequence").late = true;
            if self.queue.remove(id).is_some() {
                self.enqueue(id);
            }
        }
    }
}
