//! What is known of the candidates for one shape and bucket of rows, and which of them wins.

use std::fmt;

use paceline_kernels::check::{Call, Problem};
use paceline_kernels::{Operation, PLAIN, ROW_BUCKETS};

use super::trial::{Failure, Trial};

pub struct Decision {
    pub problem: Problem,
    /// The bucket's most.
    pub rows: usize,
    /// Those that support it, in the order of preference.
    pub candidates: Vec<Candidate>,
    /// The problem and rows of its trials, which are smaller on the simulator.
    tried_as: (Problem, usize),
    pub(super) forced: Option<&'static str>,
}

pub struct Candidate {
    pub name: &'static str,
    pub(super) state: State,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum State {
    Untried,
    /// Its check was left out for lack of time.
    Skipped,
    Passed,
    /// It passed, and its timing was left out for lack of time.
    Untimed,
    Timed(f64),
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Forced,
    /// Of this many that were timed.
    Fastest(usize),
    FirstToPass,
    OnlyOneToPass,
    /// The plain candidate, when time ran out before any had passed.
    Unchecked,
}

impl Candidate {
    /// `None` if it was not checked.
    pub fn passed(&self) -> Option<bool> {
        match self.state {
            State::Untried | State::Skipped => None,
            State::Passed | State::Untimed | State::Timed(_) => Some(true),
            State::Failed(_) => Some(false),
        }
    }

    pub fn seconds(&self) -> Option<f64> {
        if let State::Timed(seconds) = self.state { Some(seconds) } else { None }
    }

    /// Why it was dropped, as words that can follow its name.
    pub fn error(&self) -> Option<String> {
        self.failure().map(Failure::to_string)
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        if let State::Failed(failure) = &self.state { Some(failure) } else { None }
    }
}

impl Decision {
    /// A forced candidate counts only where it is among `names`.
    pub(super) fn new(
        (problem, rows): (Problem, usize),
        tried_as: (Problem, usize),
        names: &[&'static str],
        forced: Option<&'static str>,
    ) -> Self {
        let candidates = names.iter().map(|&name| Candidate { name, state: State::Untried }).collect();
        Self { problem, rows, candidates, tried_as, forced: forced.filter(|name| names.contains(name)) }
    }

    pub fn operation(&self) -> Operation {
        self.problem.shape.operation()
    }

    /// Such as "17 to 32 rows".
    pub fn rows_label(&self) -> String {
        rows_label(self.rows, self.rows)
    }

    /// `None` if no candidate works.
    pub fn chosen(&self) -> Option<(&'static str, Reason)> {
        let passed: Vec<_> = self.candidates.iter().filter(|candidate| candidate.passed() == Some(true)).collect();
        let Some(first) = passed.first() else {
            return self.candidate(PLAIN)?.failure().is_none().then_some((PLAIN, Reason::Unchecked));
        };
        let timed: Vec<_> =
            passed.iter().filter_map(|candidate| Some((candidate.name, candidate.seconds()?))).collect();
        let fastest = timed.iter().min_by(|a, b| a.1.total_cmp(&b.1));
        let others_failed = self.candidates.iter().all(|other| other.name == first.name || other.failure().is_some());
        Some(match fastest {
            _ if self.is_forced() => (first.name, Reason::Forced),
            _ if others_failed => (first.name, Reason::OnlyOneToPass),
            Some(&(name, _)) if timed.len() > 1 && first.seconds().is_some() => (name, Reason::Fastest(timed.len())),
            _ => (first.name, Reason::FirstToPass),
        })
    }

    /// A forced candidate that fails is dropped like any other.
    pub(super) fn is_forced(&self) -> bool {
        self.forced.and_then(|name| self.candidate(name)).is_some_and(|forced| forced.failure().is_none())
    }

    fn candidate(&self, name: &str) -> Option<&Candidate> {
        self.candidates.iter().find(|candidate| candidate.name == name)
    }

    /// The candidates that may be tried, with their places.
    pub(super) fn contenders(&self) -> impl Iterator<Item = (usize, &Candidate)> {
        let only = self.forced.filter(|_| self.is_forced());
        self.candidates.iter().enumerate().filter(move |(_, candidate)| only.is_none_or(|name| name == candidate.name))
    }

    /// What is still to be learnt of a candidate.
    pub(super) fn next_trial(&self, candidate: &Candidate) -> Option<Trial> {
        let (problem, rows) = &self.tried_as;
        let call = |rows| Call { problem: problem.clone(), rows, candidate: candidate.name.into() };
        match candidate.state {
            State::Untried => {
                Some(Trial::Check(call(if problem.check_depends_on_rows() { *rows } else { ROW_BUCKETS[0] })))
            }
            State::Passed => Some(Trial::Time(call(*rows))),
            _ => None,
        }
    }
}

/// For the buckets from `first` to `last`.
pub(super) fn rows_label(first: usize, last: usize) -> String {
    let fewest = ROW_BUCKETS.into_iter().rfind(|&rows| rows < first).map_or(1, |before| before + 1);
    if ROW_BUCKETS.last() == Some(&last) {
        format!("{fewest} or more rows")
    } else {
        format!("{fewest} to {last} rows")
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Forced => out.write_str("forced by --backend"),
            Self::Fastest(count) => write!(out, "the fastest of {count}"),
            Self::FirstToPass => out.write_str("the first to pass its check"),
            Self::OnlyOneToPass => out.write_str("the only one to pass its check"),
            Self::Unchecked => out.write_str("unchecked, since time ran out"),
        }
    }
}
