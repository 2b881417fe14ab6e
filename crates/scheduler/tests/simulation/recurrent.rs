//! Models with recurrent layers, which can go on only from a checkpoint of their state.

use std::time::Duration;

use paceline_core::{CacheShape, EndReason, TokenId};
use paceline_scheduler::{Config, Event, Request, Speculation};

use crate::device::REPEATING;
use crate::scenarios::{CONFIG, add, request, serve};
use crate::world::World;

const POOL: CacheShape = CacheShape { state_blocks: 20, ..CacheShape::new(1024, 16) };

fn worlds(config: Config, cache: CacheShape) -> [World; 2] {
    [false, true].map(|overlap| World::new(config, cache, overlap))
}

fn joined(parts: &[(u32, usize)]) -> Vec<TokenId> {
    parts.iter().flat_map(|&(token, count)| vec![TokenId(token); count]).collect()
}

#[test]
fn the_same_prompt_again_computes_only_its_last_block() {
    for mut world in worlds(CONFIG, POOL) {
        assert_eq!([0; 2].map(|_| serve(&mut world, &request(0, 90, 5))), [0, 80]);
    }
}

#[test]
fn a_next_turn_that_parts_just_before_the_prompts_end_reuses_nearly_all() {
    for dropped in [1, 8, 19, 31] {
        for mut world in worlds(CONFIG, POOL) {
            serve(&mut world, &request(0, 2000, 100));
            let cached = serve(&mut world, &Request::greedy(&joined(&[(100, 2000 - dropped), (9, 200)]), 5));
            assert!(cached >= 1968, "{dropped} {cached}");
        }
    }
}

#[test]
fn a_next_turn_that_holds_the_reply_reuses_that_too() {
    let speculating = Config { speculation: Some(Speculation::default()), ..CONFIG };
    for mut world in [CONFIG, speculating].into_iter().flat_map(|config| worlds(config, POOL)) {
        serve(&mut world, &Request { seeds: vec![REPEATING], ..request(0, 100, 300) });
        assert_eq!(serve(&mut world, &Request::greedy(&joined(&[(100, 100), (1, 300), (9, 50)]), 5)), 384);
    }
}

#[test]
fn a_shared_system_prompt_is_found_in_part_at_once_and_then_whole() {
    for mut world in worlds(CONFIG, POOL) {
        let cached = [1, 2, 3].map(|user| serve(&mut world, &Request::greedy(&joined(&[(7, 1600), (user, 100)]), 5)));
        assert_eq!(cached, [0, 1568, 1600]);
    }
}

#[test]
fn prompts_that_arrive_together_compute_their_prefix_about_once() {
    for mut world in worlds(CONFIG, POOL) {
        (0..8).for_each(|user| _ = add(&mut world, &Request::greedy(&joined(&[(50, 800), (user, 40)]), 1)));
        world.finish();
        assert!(world.computed_tokens() <= 800 + 8 * 40 + 200, "{}", world.computed_tokens());
    }
    for mut world in worlds(CONFIG, POOL) {
        add(&mut world, &Request { seeds: vec![1, 2, 3, 4], ..request(0, 808, 1) });
        world.finish();
        assert!(world.computed_tokens() <= 808 + 3 * 40, "{}", world.computed_tokens());
    }
}

#[test]
fn states_count_in_the_pool_and_a_long_reply_leaves_one_checkpoint() {
    for mut world in worlds(CONFIG, CacheShape { blocks: 110, ..POOL }) {
        (0..8).for_each(|kind| _ = add(&mut world, &request(kind, 10, 4)));
        world.turn();
        assert_eq!(world.scheduler.load(world.now).running, 5);
        world.finish();
    }
    for mut world in worlds(CONFIG, CacheShape { blocks: 300, ..POOL }) {
        serve(&mut world, &request(0, 100, 1));
        serve(&mut world, &request(1, 10, 2000));
        assert_eq!(serve(&mut world, &request(0, 100, 1)), 96);
    }
}

#[test]
fn a_checkpoint_outlives_one_off_traffic_if_it_is_kept_or_offloaded() {
    let keeping = Config { keep_context: Duration::from_secs(300), ..CONFIG };
    let small = CacheShape { blocks: 200, ..POOL };
    for (config, host_slots, expected) in [(CONFIG, 0, 0), (keeping, 0, 192), (CONFIG, 2000, 192)] {
        for mut world in worlds(config, CacheShape { host_slots, ..small }) {
            world.stop_reason = EndReason::ToolCalls;
            world.add(&request(0, 200, 10), 5).unwrap();
            world.finish();
            (1..10).for_each(|kind| _ = serve(&mut world, &request(kind, 200, 5)));
            assert_eq!(serve(&mut world, &request(0, 260, 5)), expected, "{host_slots}");
        }
    }
}

#[test]
fn drafts_are_checked_and_a_late_mask_costs_one_token() {
    for mut world in worlds(Config { speculation: Some(Speculation::default()), ..CONFIG }, POOL) {
        serve(&mut world, &Request { seeds: vec![REPEATING], ..request(0, 20, 200) });
        assert!(
            world.count(|event| if let Event::Drafted { accepted, count, .. } = event {
                Some(accepted * count)
            } else {
                None
            }) > 100
        );
    }
    for mut world in worlds(CONFIG, POOL) {
        let id = add(&mut world, &Request { has_grammar: true, ..request(0, 100, 30) });
        (0..10).for_each(|_| _ = world.turn());
        world.delay_masks(id);
        (0..5).for_each(|_| _ = world.turn());
        world.go_on(id);
        world.finish();
        assert_eq!(world.computed_tokens(), 100 + 29 + 1);
    }
}
