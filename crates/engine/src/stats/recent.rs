//! The most recent and the slowest finished requests, with their whole timelines.

use std::collections::VecDeque;
use std::sync::Arc;

use super::slowest::SlowestRequests;
use crate::record::RequestRecord;

const MAX_REQUESTS: usize = 50;
/// With very long replies, fewer requests are kept. The newest is always kept.
const MAX_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct RecentRequests {
    newest_first: VecDeque<Arc<RequestRecord>>,
    bytes: usize,
    pub slowest: SlowestRequests,
}

impl RecentRequests {
    pub fn push(&mut self, record: Arc<RequestRecord>) {
        self.slowest.push(&record);
        self.bytes += record.bytes();
        while (self.newest_first.len() >= MAX_REQUESTS || self.bytes > MAX_BYTES)
            && let Some(oldest) = self.newest_first.pop_back()
        {
            self.bytes -= oldest.bytes();
        }
        self.newest_first.push_front(record);
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &Arc<RequestRecord>> {
        self.newest_first.iter()
    }

    pub fn find(&self, id: &str) -> Option<&Arc<RequestRecord>> {
        self.newest_first().chain(self.slowest.records()).find(|record| record.id() == id)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use paceline_scheduler::{Timeline, TokenTime};

    use super::*;

    #[test]
    fn long_replies_leave_room_for_fewer() {
        let mut recent = RecentRequests::default();
        for (tokens, pushed, kept) in [(10, 200, 50), (100_000, 10, 3), (1_000_000, 2, 1), (10, 60, 50)] {
            let choices = vec![vec![TokenTime { at: Duration::ZERO, batch: 1 }; tokens]].into();
            let record = RequestRecord::new(&Timeline { choices, ..Timeline::default() }, Duration::ZERO, None);
            (0..pushed).for_each(|_| recent.push(Arc::clone(&record)));
            assert_eq!(recent.newest_first().count(), kept, "with {tokens} tokens each");
        }
    }
}
