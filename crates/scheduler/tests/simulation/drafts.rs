//! How many guesses a draft model or a head is asked for.

use std::time::Duration;

use paceline_core::{DraftKind, RequestId, SequenceId};
use paceline_scheduler::{Event, Pace, Request, Speculation};

use crate::scenarios::{add, request};
use crate::speculation::{run, world_with};
use crate::world::World;

const MODEL: DraftKind = DraftKind::Model { state_slots: None };
const KINDS: [DraftKind; 3] = [MODEL, DraftKind::Head, DraftKind::Model { state_slots: Some(2) }];

/// A pass of the draft costs about a tenth of the target's.
fn world(kind: DraftKind, accuracy: fn(usize) -> f64, pace: Pace, overlap: bool) -> World {
    let mut world = world_with(Some(Speculation { kind, drafts: 6, ..Speculation::default() }), pace, overlap);
    world.draft.accuracy = accuracy;
    world.draft.times = [2000, 300].map(Duration::from_micros);
    world
}

fn time_without(seeds: &[u64], overlap: bool) -> f64 {
    run(&mut world_with(None, Pace::NONE, overlap), seeds).0
}

#[test]
fn the_number_of_guesses_follows_the_acceptance() {
    for (kind, overlap) in KINDS.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let accuracies: [fn(usize) -> f64; 3] = [|_| 0.95, |_| 0.6, |_| 0.0];
        let [good, fair, useless] = accuracies.map(|accuracy| {
            let mut world = world(kind, accuracy, Pace::NONE, overlap);
            let (time, drafted, _) = run(&mut world, &[1]);
            let steps = world.count(|event| matches!(event, Event::Stepped { .. }).then_some(1));
            (time_without(&[1], overlap) / time, drafted as f64 / steps as f64)
        });
        assert!(good.0 > 2.0 && fair.0 > 1.15 && useless.0 > 0.93, "{kind:?} {good:?} {fair:?} {useless:?}");
        assert!(
            good.1 > 3.0 && (1.0..3.0).contains(&fair.1) && useless.1 < 0.3,
            "{kind:?} {good:?} {fair:?} {useless:?}"
        );
    }
}

#[test]
fn a_batch_that_is_bound_by_arithmetic_loses_next_to_nothing() {
    for kind in KINDS {
        let (time, ..) = run(&mut world(kind, |_| 0.8, Pace::NONE, false), &[1; 32]);
        assert!(time < 1.02 * time_without(&[1; 32], false), "{kind:?}");
    }
}

#[test]
fn guesses_go_to_the_sequence_that_accepts_them() {
    let mut world = world(MODEL, |choice| [0.0, 0.95][choice], Pace::NONE, false);
    add(&mut world, &Request { seeds: vec![1, 2], ..request(0, 10, 300) });
    while world.scheduler.is_live(SequenceId { request: RequestId(0), choice: 1 }) {
        world.turn();
    }
    let drafted = |is_right: bool| {
        world.count(|event| match *event {
            Event::Drafted { tokens, accepted, count } if (accepted > 0) == is_right => Some(tokens * count),
            _ => None,
        })
    };
    assert!(drafted(true) > 2 * drafted(false), "{} {}", drafted(true), drafted(false));
}

#[test]
fn with_a_target_a_stream_that_is_behind_gets_guesses_first() {
    let tokens_of_the_late_one = |pace| {
        let mut world = world(DraftKind::Head, |_| 0.7, pace, false);
        let late = add(&mut world, &request(0, 10, 300));
        (0..3).for_each(|_| _ = world.turn());
        world.scheduler.pause(late);
        world.turn();
        world.now += Duration::from_secs(30);
        world.go_on(late);
        add(&mut world, &Request { seeds: vec![1; 5], ..request(1, 10, 300) });
        (0..60).for_each(|_| _ = world.turn());
        world.scheduler.timeline(late).unwrap().output_tokens()
    };
    let [paced, unpaced] =
        [Pace { tokens_per_second: Some(10.0), ..Pace::NONE }, Pace::NONE].map(tokens_of_the_late_one);
    assert!(paced as f64 > 1.4 * unpaced as f64, "{paced} {unpaced}");
}

#[test]
fn a_draft_model_reads_a_shared_prefix_once() {
    let mut world = world(MODEL, |_| 0.9, Pace::NONE, false);
    let read = [0, 1].map(|_| {
        add(&mut world, &request(0, 400, 100));
        world.finish();
        std::mem::take(&mut world.draft.tokens_read)
    });
    assert!(read[0] > 400 && (1..100).contains(&read[1]), "{read:?}");
}
