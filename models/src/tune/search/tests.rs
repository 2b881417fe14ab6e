use paceline_kernels::Shape;
use paceline_kernels::check::{Call, Problem};
use paceline_kernels::{Epilogue, MatmulShape};

use super::*;
use crate::tune::Reason;

const NAMES: [&str; 3] = ["stream", "tiled", PLAIN];

/// A GPU on which `stream` is the fastest at 8 rows and `tiled` at 16.
struct Scripted {
    /// A candidate, the rows at which it fails, and how.
    failures: Vec<(&'static str, usize, Failure)>,
    trials_in_time: usize,
    asked: Vec<Trial>,
}

impl TrialSource for Scripted {
    fn outcome(&mut self, trial: &Trial, _priority: Priority, _left: usize) -> Result<Outcome> {
        self.asked.push(trial.clone());
        let (Trial::Check(Call { candidate, rows, .. }) | Trial::Time(Call { candidate, rows, .. })) = trial else {
            return Ok(Outcome::Passed);
        };
        let failure = self.failures.iter().find(|(name, at, _)| name == candidate && at == rows);
        Ok(match (trial, failure, candidate.as_str(), rows) {
            _ if self.asked.len() > self.trials_in_time => Outcome::Skipped,
            (_, Some((.., failure)), ..) => Outcome::Failed(failure.clone()),
            (Trial::Check(_), ..) => Outcome::Passed,
            (.., "stream", 8) | (.., "tiled", 16) => Outcome::Seconds(1.0),
            (.., PLAIN, _) => Outcome::Seconds(9.0),
            _ => Outcome::Seconds(2.0),
        })
    }
}

impl Scripted {
    fn failing(failures: &[(&'static str, usize, Failure)]) -> Self {
        Self { failures: failures.to_vec(), trials_in_time: usize::MAX, asked: Vec::new() }
    }

    /// For 8 rows and for 16.
    fn choices(&mut self, autotune: bool, forced: Option<&'static str>) -> [Option<(&'static str, Reason)>; 2] {
        let shape = MatmulShape { outputs: 8, inputs: 8, format: None, epilogue: Epilogue::Logits, bias: false };
        let problem = Problem::new(Shape::Matmul(shape));
        let decision = |rows| Decision::new((problem.clone(), rows), (problem.clone(), rows), &NAMES, forced);
        let mut decisions = [8, 16].map(decision);
        run(&mut decisions, FixedKernels::default(), autotune, self).unwrap();
        decisions.map(|decision| decision.chosen())
    }
}

fn wrong() -> Failure {
    Failure::Wrong(String::new())
}

#[test]
fn each_bucket_takes_its_fastest() {
    let choices = Scripted::failing(&[]).choices(true, None);
    assert_eq!(choices, [Some(("stream", Reason::Fastest(3))), Some(("tiled", Reason::Fastest(3)))]);
}

#[test]
fn without_autotune_nothing_is_tried_after_the_first_that_passes() {
    let mut gpu = Scripted::failing(&[]);
    assert_eq!(gpu.choices(false, None), [Some(("stream", Reason::FirstToPass)); 2]);
    assert!(matches!(gpu.asked[..], [Trial::Check(_), Trial::Check(_)]));
}

#[test]
fn a_grave_failure_drops_a_candidate_also_where_it_had_passed() {
    for failure in [wrong(), Failure::Faulted(String::new()), Failure::Hung] {
        let choices = Scripted::failing(&[("stream", 16, failure)]).choices(false, None);
        assert_eq!(choices, [Some(("tiled", Reason::FirstToPass)); 2]);
    }
}

#[test]
fn a_refusal_drops_a_candidate_only_where_it_happens() {
    let choices = Scripted::failing(&[("stream", 16, Failure::Refused(String::new()))]).choices(true, None);
    assert_eq!(choices, [Some(("stream", Reason::Fastest(3))), Some(("tiled", Reason::Fastest(2)))]);
}

#[test]
fn any_one_working_candidate_is_enough() {
    for working in NAMES {
        let failures: Vec<_> =
            NAMES.into_iter().filter(|&name| name != working).map(|name| (name, 8, wrong())).collect();
        assert_eq!(Scripted::failing(&failures).choices(true, None), [Some((working, Reason::OnlyOneToPass)); 2]);
    }
    assert_eq!(Scripted::failing(&NAMES.map(|name| (name, 8, wrong()))).choices(true, None), [None; 2]);
}

#[test]
fn a_forced_candidate_is_replaced_only_if_it_fails() {
    assert_eq!(Scripted::failing(&[]).choices(true, Some("tiled")), [Some(("tiled", Reason::Forced)); 2]);
    assert_eq!(
        Scripted::failing(&[("tiled", 16, wrong())]).choices(true, Some("tiled")),
        [Some(("stream", Reason::Fastest(2))); 2]
    );
}

#[test]
fn whenever_time_runs_out_only_the_plain_candidate_is_taken_unchecked() {
    for trials_in_time in 0..16 {
        let mut gpu = Scripted { trials_in_time, ..Scripted::failing(&[("tiled", 16, wrong())]) };
        for (choice, rows) in gpu.choices(true, None).into_iter().zip([8, 16]) {
            let (name, reason) = choice.unwrap();
            let is_its_check =
                |trial: &Trial| matches!(trial, Trial::Check(call) if call.candidate == name && call.rows == rows);
            let was_checked = gpu.asked.iter().take(trials_in_time).any(is_its_check);
            assert!(was_checked || (name, reason) == (PLAIN, Reason::Unchecked));
            // Two trials are enough to leave the plain candidate behind.
            assert_eq!(name == PLAIN, trials_in_time < rows / 8);
        }
    }
}
