//! Two steps in flight, and several tokens from one step, change no bit of a reply.

use std::path::PathBuf;
use std::time::Duration;

use paceline_core::{CacheShape, Runner, RunnerError, Sampling, SequenceId, Step, StepOutput, TokenId, TokenMask};
use paceline_engine::Request;
use paceline_models::ModelRunner;
use paceline_scheduler::{RowResult, Scheduler};

use crate::{engine, gather, load, scheduling, submit};

fn tiny(pool_tokens: usize) -> ModelRunner {
    load(&PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/tiny-llama3"), None, pool_tokens)
}

fn request(index: u32) -> Request {
    let prompt: Vec<TokenId> = (0..20 + index * 17).map(|position| TokenId(position * 7 % 200)).collect();
    let sampling = Sampling { logprobs: Some(3), frequency_penalty: 0.3 * (index % 2) as f32, ..Sampling::default() };
    let score_prompt = (index == 2).then_some(1);
    Request { sampling, seeds: vec![index.into()], score_prompt, ..Request::greedy(&prompt, 150) }
}

struct Overlapped(ModelRunner);

impl Runner for Overlapped {
    fn cache_shape(&self) -> CacheShape {
        self.0.cache_shape()
    }

    fn overlaps_steps(&self) -> bool {
        true
    }

    fn submit(&mut self, step: Step) -> Result<(), RunnerError> {
        self.0.submit(step)
    }

    fn sample(&mut self, masks: &[Option<TokenMask>]) -> Result<(), RunnerError> {
        self.0.sample(masks)
    }

    fn wait(&mut self) -> Result<StepOutput, RunnerError> {
        self.0.wait()
    }
}

#[test]
fn overlapped_steps_give_the_solo_replies_with_masks_penalties_and_preemption() {
    let solo = [0, 1, 2, 3, 4, 5].map(|index| gather(submit(&engine(tiny(512), 512), &request(index), true)));
    let busy = engine(Overlapped(tiny(320)), 24);
    let together = [0, 1, 2, 3, 4, 5].map(|index| submit(&busy, &request(index), true)).map(gather);
    assert!(together.iter().any(|reply| reply.timeline.as_ref().unwrap().preemptions > 0));
    for (solo, together) in solo.iter().zip(&together) {
        assert_eq!((&solo.tokens, &solo.prompt_scores), (&together.tokens, &together.prompt_scores));
        assert!(together.tokens.array_windows().all(|[first, second]| first.token != second.token));
    }
}

#[test]
fn drafts_save_steps_and_leave_the_reply_as_it_was() {
    let solo = gather(submit(&engine(tiny(512), 512), &request(1), false)).tokens;
    let mut runner = tiny(512);
    let mut scheduler = Scheduler::new(scheduling(64), runner.cache_shape(), Default::default());
    let sequence = SequenceId { request: scheduler.add(&request(1), Duration::ZERO).unwrap(), choice: 0 };
    let mut reply = Vec::new();
    let mut steps = 0;
    while scheduler.is_live(sequence) {
        let right = solo[reply.len()..].iter().take(steps % 5).map(|sampled| sampled.token);
        scheduler.propose(sequence, &right.chain([TokenId(287); 2]).collect::<Vec<_>>());
        runner.submit(scheduler.schedule(Duration::ZERO).unwrap()).unwrap();
        runner.sample(&[None]).unwrap();
        let drawn = runner.wait().unwrap().remove(0).tokens;
        scheduler.commit(
            &[RowResult { tokens: drawn.iter().map(|sampled| sampled.token).collect(), ..RowResult::default() }],
            Duration::ZERO,
        );
        reply.extend(drawn);
        steps += 1;
    }
    assert_eq!(reply, solo);
    assert!(steps < solo.len() / 2);
}
