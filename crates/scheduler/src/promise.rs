//! Which requests can still get their first token in time. The others go behind them, or are refused.

use std::time::Duration;

use paceline_core::RequestId;

use crate::forecast::Forecast;
use crate::{Refusal, Scheduler};

/// Where requests may be refused, one is accepted if it is predicted within this share of the target.
const SAFE_SHARE: f64 = 0.85;
/// Giving up on one request may save the next, so the forecast is made again, this often at most for one arrival.
const MAX_DEMOTIONS: usize = 4;

impl Scheduler {
    /// Call before `request` is queued; `queue` does that. After a refusal it is still there.
    pub(crate) fn judge(
        &mut self,
        request: RequestId,
        now: Duration,
        queue: impl FnOnce(&mut Self),
    ) -> Result<(), Refusal> {
        let (pace, horizon) = (self.config.pace, now.saturating_add(self.config.pace.ttft.unwrap_or_default()));
        let before = (pace.reject && !self.promised.is_empty()).then(|| self.forecast(now, horizon));
        queue(self);
        if pace.ttft.is_none() {
            // With no time to wait, a request is accepted only if it can join the streams now.
            let refused = pace.reject && !self.forecast(now, now).start_at_once.contains(&request);
            return if refused { Err(Refusal::Overloaded) } else { Ok(()) };
        }
        self.promised.insert(request);
        let mut forecast = self.forecast(now, horizon);
        let timeline = &mut self.requests.get_mut(&request).expect("a new request").timeline;
        timeline.predicted_ttft = forecast.first_token(request).map(|at| at.saturating_sub(timeline.arrived));
        if pace.reject {
            return self.accept_or_refuse(request, before.as_ref(), &forecast, now, horizon);
        }
        for _ in 0..MAX_DEMOTIONS {
            let Some(&miss) = self.promised.iter().find(|&&id| forecast.misses(id, self.deadline(id, 1.0))) else {
                break;
            };
            self.demote(miss);
            forecast = self.forecast(now, horizon);
        }
        Ok(())
    }

    /// An accepted request keeps its place where others may be refused, so this is only for a queue.
    pub(crate) fn demote_missed(&mut self, now: Duration) {
        while let Some(&oldest) = self.promised.first().filter(|&&oldest| self.deadline(oldest, 1.0) < now) {
            if self.config.pace.reject { _ = self.promised.remove(&oldest) } else { self.demote(oldest) }
        }
    }

    fn accept_or_refuse(
        &mut self,
        request: RequestId,
        before: Option<&Forecast>,
        after: &Forecast,
        now: Duration,
        horizon: Duration,
    ) -> Result<(), Refusal> {
        let at_risk = |forecast: &Forecast, id| forecast.misses(id, self.deadline(id, SAFE_SHARE));
        let class = |id| self.sequences_of(id).next().map(|id| self.sequences[&id].rank.class);
        let harmed = |&other: &RequestId| {
            at_risk(after, other)
                && before.is_some_and(|before| !at_risk(before, other))
                && class(other) <= class(request)
        };
        if !at_risk(after, request) && !self.promised.iter().any(harmed) {
            return Ok(());
        }
        // No other server would do better, so trying elsewhere would not help its client.
        if at_risk(&self.forecast_alone(request, now, horizon), request) {
            self.demote(request);
            return Ok(());
        }
        Err(Refusal::Overloaded)
    }

    pub(crate) fn deadline(&self, request: RequestId, share: f64) -> Duration {
        self.requests[&request].timeline.arrived + self.config.pace.ttft.unwrap_or_default().mul_f64(share)
    }

    fn demote(&mut self, request: RequestId) {
        self.promised.remove(&request);
        for id in self.sequences_of(request).collect::<Vec<_>>() {
            self.sequences.get_mut(&id).expect("a live sequence").late = true;
            if self.queue.remove(id).is_some() {
                self.enqueue(id);
            }
        }
    }
}
