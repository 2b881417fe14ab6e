//! Times a few made-up steps, so that the scheduler knows this hardware before the first request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_core::{
    BlockId, BlockTable, Draw, Input, RequestId, Row, Runner, RunnerError, Sampling, SequenceId, Step, TokenId,
};
use paceline_scheduler::{Config, CostModel, Work};

/// Without a target, nothing depends on early predictions, so a quick start counts for more.
const TIME_WITHOUT_TARGET: Duration = Duration::from_millis(150);
const TIME_WITH_TARGET: Duration = Duration::from_millis(800);
const DEEPEST: usize = 2048;

/// Sequences that each have this many tokens from this position on.
type Probe = (usize, usize, usize);

pub fn warm_up(runner: &mut dyn Runner, config: &Config, context_len: usize) -> Result<CostModel, RunnerError> {
    let end = Instant::now() + if config.pace.is_set() { TIME_WITH_TARGET } else { TIME_WITHOUT_TARGET };
    let (most_rows, most_tokens) =
        (config.max_running.min(config.step_tokens), config.step_tokens.min(context_len / 2).max(1));
    let mut costs = CostModel::default();

    // Every position maps to one block, so a deep context costs neither time to fill nor memory. That block must
    // have been written, though. These first steps also wake the device, and so are not typical.
    let filled = runner.cache_shape().block_size.min(context_len / 2).min(DEEPEST);
    for position in (0..filled).step_by(most_tokens) {
        time(runner, (1, most_tokens.min(filled - position), position))?;
    }
    // The most telling first, since time may run out.
    let probes =
        [(1, 1, 0), (4, 1, 0), (1, 32, 0), (4, 1, DEEPEST), (1, 32, DEEPEST), (16, 1, 0), (1, 128, 0), (32, 1, 0)];
    let larger = [(1, 512, 0), (128, 1, 0), (32, 1, DEEPEST), (1, 512, DEEPEST), (1, 2048, 0)];
    for (rows, tokens, position) in [&[(1, 1, 0)][..], &probes, &larger].concat().repeat(2) {
        let probe =
            (rows.min(most_rows), tokens.min(most_tokens), position.min(filled.max(context_len / 2)).saturating_sub(1));
        let work = vec![Work::new(probe.2, probe.1, 1); probe.0].into_iter().sum();
        if costs.predict(work).is_none_or(|needed| needed < end.saturating_duration_since(Instant::now())) {
            costs.learn(work, time(runner, probe)?);
        }
    }
    Ok(costs)
}

fn time(runner: &mut dyn Runner, (rows, tokens, position): Probe) -> Result<Duration, RunnerError> {
    let (blocks, sampling) =
        ((position + tokens).div_ceil(runner.cache_shape().block_size), Arc::new(Sampling::greedy()));
    let groups = runner.cache_shape().groups.count();
    let row = |choice| Row {
        sequence: SequenceId { request: RequestId(u64::MAX), choice },
        position,
        input: Input::Tokens(vec![TokenId(0); tokens]),
        tables: vec![BlockTable::whole(vec![BlockId(0); blocks]); groups],
        scoring: None,
        draw: Some(Draw { sampling: Arc::clone(&sampling), seed: 0, drafts: 0, history: None }),
    };
    let (step, start) = (Step { rows: (0..rows).map(row).collect(), ..Step::default() }, Instant::now());
    runner.submit(step)?;
    runner.sample(&vec![None; rows])?;
    runner.wait()?;
    Ok(start.elapsed())
}
