//! When requests will get their first token: the scheduler's own rules, run on a model of the batch that has counts in
//! place of tokens and blocks.
//!
//! The forecast cannot know of later arrivals, of how long replies will really be, or of what will be evicted. It also
//! takes every stream to be on pace.

mod batch;

use std::time::Duration;

use ahash::HashMap;
use paceline_core::RequestId;

use self::batch::ModelBatch;
use crate::admission::{Admission, Batch};
use crate::cache::CacheManager;
use crate::queue::Queue;
use crate::sequences::Sequences;
use crate::targets::Promises;

/// The most changes of the batch that a forecast looks ahead.
const MAX_STRIDES: usize = 256;

pub(crate) struct Forecast {
    first_tokens: HashMap<RequestId, Duration>,
    /// How far it has looked ahead. Any other request gets its first token after this.
    reached: Duration,
    /// The requests that the very next step has room for.
    start_at_once: Vec<RequestId>,
}

impl Forecast {
    pub fn first_token(&self, request: RequestId) -> Option<Duration> {
        self.first_tokens.get(&request).copied()
    }

    /// No request that is due later can be seen to miss.
    pub fn reached(&self) -> Duration {
        self.reached
    }

    pub fn misses(&self, request: RequestId, deadline: Duration) -> bool {
        self.first_token(request).unwrap_or(self.reached) > deadline
    }

    pub fn starts_at_once(&self, request: RequestId) -> bool {
        self.start_at_once.contains(&request)
    }
}

pub(crate) struct Forecaster<'a> {
    pub admission: Admission<'a>,
    pub sequences: &'a Sequences,
    pub cache: &'a CacheManager,
    pub promises: &'a Promises,
}

impl Forecaster<'_> {
    /// Looks ahead from `start` until `horizon`, or until all that are promised a first token have it.
    pub fn forecast(&self, start: Duration, horizon: Duration) -> Forecast {
        let mut batch = ModelBatch::new(self, self.sequences.queue().cursor(), self.cache.available(), start);
        self.sequences.running().for_each(|sequence| batch.add_running(sequence));
        self.play(batch, horizon, |forecast| {
            self.promises.newest_first().all(|request| forecast.first_tokens.contains_key(&request))
        })
    }

    /// The same for a new request on a server that has nothing else to do.
    pub fn forecast_alone(&self, request: RequestId, start: Duration, horizon: Duration) -> Forecast {
        let empty = Queue::default();
        let mut batch = ModelBatch::new(self, empty.cursor(), self.cache.shape().blocks, start);
        let own = self.sequences.of_request(request).take(self.admission.slots);
        own.for_each(|id| batch.add_waiting(&self.sequences[id]));
        self.play(batch, horizon, |forecast| !forecast.first_tokens.is_empty())
    }

    fn play(&self, mut batch: ModelBatch, horizon: Duration, is_done: impl Fn(&Forecast) -> bool) -> Forecast {
        for stride in 0..MAX_STRIDES {
            let now = batch.forecast.reached;
            let is_affordable = batch.grow().and_then(|()| self.admission.admit(&mut batch, now)).is_ok();
            if stride == 0 {
                batch.forecast.start_at_once = batch.requests().collect();
            }
            if !is_affordable
                || batch.is_too_costly()
                || batch.running() == 0
                || now > horizon
                || is_done(&batch.forecast)
            {
                break;
            }
            batch.stride();
        }
        batch.forecast
    }
}
