//! When guesses are made, and what they gain, on devices with different costs.

use std::time::Duration;

use paceline_core::CacheShape;
use paceline_scheduler::{Config, CostModel, Event, Pace, Request, Speculation, Work};

use crate::device::REPEATING;
use crate::scenarios::{CONFIG, add, request};
use crate::world::World;

/// Up to 4 tokens cost little more than one, and beyond that each costs the same.
pub fn step_time(work: Work) -> Duration {
    Duration::from_secs_f64(0.02f64.hypot(5e-3 * work.tokens as f64))
}

fn world(speculates: bool, pace: Pace, overlap: bool) -> World {
    world_with(speculates.then(Speculation::default), pace, overlap)
}

pub fn world_with(speculation: Option<Speculation>, pace: Pace, overlap: bool) -> World {
    let mut costs = CostModel::default();
    for rows in [1, 4, 8, 16, 32, 64, 128].repeat(3) {
        let work = vec![Work::new(100, 1, 1); rows].into_iter().sum();
        costs.learn(work, step_time(work));
    }
    let config = Config { max_running: 32, pace, speculation, ..CONFIG };
    let mut world = World::with_costs(config, CacheShape::new(1024, 16), overlap, costs);
    world.step_time = Box::new(step_time);
    world
}

/// Serves a reply of 300 tokens for each seed. Returns the time, and the drafted and the accepted tokens.
pub fn run(world: &mut World, seeds: &[u64]) -> (f64, usize, usize) {
    add(world, &Request { seeds: seeds.to_vec(), ..request(0, 10, 300) });
    world.finish();
    assert!(world.choices.values().all(|choice| choice.received == choice.solo.reply()));
    let drafted =
        world.count(|event| if let Event::Drafted { tokens, count, .. } = event { Some(tokens * count) } else { None });
    let right = world
        .count(|event| if let Event::Drafted { accepted, count, .. } = event { Some(accepted * count) } else { None });
    (world.now.as_secs_f64(), drafted, right)
}

fn with_and_without(seeds: &[u64], overlap: bool) -> [(f64, usize, usize); 2] {
    [true, false].map(|speculates| run(&mut world(speculates, Pace::default(), overlap), seeds))
}

#[test]
fn a_reply_that_repeats_itself_comes_several_tokens_a_step() {
    for overlap in [false, true] {
        let [(time, drafted, accepted), (plain, ..)] = with_and_without(&[REPEATING], overlap);
        assert!(drafted == accepted && accepted > 225 && time < plain / 2.5, "{drafted} {accepted} {time} {plain}");
    }
}

#[test]
fn guesses_that_keep_failing_or_a_large_batch_cost_next_to_nothing() {
    for (seeds, overlap) in
        [&[1][..], &[1, 2, 3, 4], &[REPEATING; 32]].into_iter().flat_map(|seeds| [(seeds, false), (seeds, true)])
    {
        let [(time, drafted, _), (plain, ..)] = with_and_without(seeds, overlap);
        assert!(
            time < 1.01 * plain && (seeds.len() == 1 || drafted < 30 * seeds.len()),
            "{seeds:?} {time} {plain} {drafted}"
        );
    }
}

#[test]
fn one_streams_guesses_do_not_take_another_below_its_target() {
    let mut world = world(true, Pace { tokens_per_second: Some(32.0), ..Pace::default() }, false);
    assert!(run(&mut world, &[REPEATING, 1]).2 > 0);
    let other = &world.ended.values().next().unwrap().choices[1];
    assert!(other[..100].windows(2).all(|pair| pair[1].at - pair[0].at <= Duration::from_secs(1) / 32));
}

#[test]
fn a_snapshot_rebuilds_an_equal_scheduler_also_from_fewer_or_more_fields() {
    let mut world = world(true, Pace::default(), false);
    run(&mut world, &[1, 2]);
    let snapshot = world.scheduler.snapshot();
    let read = |json: &serde_json::Value| serde_json::from_value::<paceline_scheduler::Snapshot>(json.clone()).unwrap();
    let mut json = serde_json::json!(snapshot);
    json["config"]["from_the_future"] = 1.into();
    assert_eq!(read(&json).scheduler().unwrap().snapshot(), snapshot);
    json["config"].as_object_mut().unwrap().remove("speculation");
    assert_eq!(read(&json).config, Config { speculation: None, ..snapshot.config });
    json["cache"]["block_size"] = 0.into();
    assert!(read(&json).scheduler().is_err_and(|error| error.to_string().contains("cache.block_size")));
}
