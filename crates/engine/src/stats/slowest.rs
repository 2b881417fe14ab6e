//! Keeps the requests that `/stats` could list as the slowest, for any length of window.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use paceline_scheduler::Timeline;

use super::history::LONGEST_WINDOW;
use crate::record::RequestRecord;

/// How many requests a window lists for each measure.
const LISTED: usize = 10;
/// The memory limit for each measure. The slowest request is always kept.
const MAX_BYTES: usize = 8 << 20;

type Measure = fn(&Timeline) -> Option<Duration>;

const MEASURES: [Measure; 3] = [Timeline::total_time, wait_for_first_token, Timeline::mean_gap];

/// A client that gave up before its first token waited for all of its time.
fn wait_for_first_token(timeline: &Timeline) -> Option<Duration> {
    timeline.time_to_first_token().or(timeline.total_time())
}

#[derive(Default)]
pub struct SlowestRequests([Ranking; MEASURES.len()]);

/// Slowest first.
#[derive(Default)]
struct Ranking(Vec<Entry>);

struct Entry {
    record: Arc<RequestRecord>,
    time: Duration,
    ended_second: u64,
    bytes: usize,
    /// Slower requests that ended in the same second or later. Every window that has this one has them too.
    outranked_by: usize,
}

impl SlowestRequests {
    pub fn push(&mut self, record: &Arc<RequestRecord>) {
        let Some((ended, _)) = record.timeline().ended else { return };
        let bytes = record.bytes();
        for (ranking, measure) in self.0.iter_mut().zip(MEASURES) {
            let Some(time) = measure(record.timeline()) else { continue };
            let entry =
                Entry { record: Arc::clone(record), time, ended_second: ended.as_secs(), bytes, outranked_by: 0 };
            ranking.insert(entry);
            ranking.forget_before(ended.saturating_sub(LONGEST_WINDOW).as_secs());
            ranking.fit_memory();
        }
    }

    /// The slowest requests that ended in `second` or later, longest total time first.
    pub fn since(&self, second: u64) -> Vec<Arc<RequestRecord>> {
        let mut records: Vec<Arc<RequestRecord>> = Vec::new();
        for Ranking(entries) in &self.0 {
            for entry in entries.iter().filter(|entry| entry.ended_second >= second).take(LISTED) {
                if !records.iter().any(|listed| Arc::ptr_eq(listed, &entry.record)) {
                    records.push(Arc::clone(&entry.record));
                }
            }
        }
        records.sort_by_key(|record| Reverse(record.timeline().total_time()));
        records
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<RequestRecord>> {
        self.0.iter().flat_map(|ranking| &ranking.0).map(|entry| &entry.record)
    }
}

impl Ranking {
    fn insert(&mut self, mut new: Entry) {
        let rank = self.0.partition_point(|entry| entry.time > new.time);
        let (slower, faster) = self.0.split_at_mut(rank);
        new.outranked_by = slower.iter().filter(|entry| entry.ended_second >= new.ended_second).count();
        faster.iter_mut().for_each(|entry| entry.outranked_by += 1);
        self.0.insert(rank, new);
        self.0.retain(|entry| entry.outranked_by < LISTED);
    }

    fn forget_before(&mut self, second: u64) {
        self.0.retain(|entry| entry.ended_second >= second);
    }

    /// Drops the most outranked entries first.
    fn fit_memory(&mut self) {
        let mut bytes: usize = self.0.iter().map(|entry| entry.bytes).sum();
        while bytes > MAX_BYTES
            && let Some(rank) = (1..self.0.len()).max_by_key(|&rank| self.0[rank].outranked_by)
        {
            bytes -= self.0.remove(rank).bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use paceline_core::EndReason;
    use paceline_scheduler::TokenTime;

    use super::*;

    /// Its tokens all come at its end.
    fn record(ended: Duration, total: Duration, tokens: usize) -> Arc<RequestRecord> {
        let timeline = Timeline {
            arrived: ended - total,
            ended: Some((ended, EndReason::Stop)),
            choices: vec![vec![TokenTime { at: ended, batch: 1 }; tokens]].into(),
            ..Timeline::default()
        };
        RequestRecord::new(&timeline, ended, None)
    }

    fn totals(records: &[Arc<RequestRecord>]) -> Vec<Duration> {
        records.iter().map(|record| record.timeline().total_time().unwrap()).collect()
    }

    #[test]
    fn every_window_lists_its_own_slowest() {
        let scattered = |number: u64| number * 7919 % 10_007;
        let recovering = |number: u64| 10_000 - number;
        for total_ms in [scattered as fn(u64) -> u64, recovering] {
            let request =
                |number| (Duration::from_millis(20_000 + 200 * number), Duration::from_millis(total_ms(number)));
            let requests: Vec<_> = (0..6000).map(request).collect();
            let mut slowest = SlowestRequests::default();
            requests.iter().for_each(|&(ended, total)| slowest.push(&record(ended, total, 1)));
            for second in [319, 900, 1160, 1210, 1219, 1220] {
                let inside = requests.iter().filter(|(ended, _)| ended.as_secs() >= second);
                let mut expected: Vec<Duration> = inside.map(|&(_, total)| total).collect();
                expected.sort_by_key(|&total| Reverse(total));
                expected.truncate(LISTED);
                assert_eq!(totals(&slowest.since(second)), expected, "from second {second}");
            }
            assert!(slowest.records().all(|record| record.timeline().ended.unwrap().0.as_secs() >= 319));
        }
    }

    #[test]
    fn a_late_first_token_is_kept_among_longer_replies() {
        let seconds = Duration::from_secs;
        let mut slowest = SlowestRequests::default();
        slowest.push(&record(seconds(100), seconds(5), 1));
        let long = record(seconds(100), seconds(60), 1);
        let prompt_start = Timeline { first_token: Some(seconds(41)), ..long.timeline().clone() };
        (0..100).for_each(|_| slowest.push(&RequestRecord::new(&prompt_start, seconds(100), None)));
        assert_eq!(totals(&slowest.since(0)).last(), Some(&seconds(5)));
    }

    #[test]
    fn long_replies_leave_room_for_fewer_but_never_push_out_the_slowest() {
        let seconds = Duration::from_secs;
        let mut slowest = SlowestRequests::default();
        for total in [3, 9, 4, 5, 2, 1] {
            slowest.push(&record(seconds(100), seconds(total), 100_000));
        }
        assert_eq!(totals(&slowest.since(0)), [9, 5, 4].map(seconds));
    }
}
