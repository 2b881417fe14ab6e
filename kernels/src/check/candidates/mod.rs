//! Checks and times one candidate on one of a model's shapes.

mod experts;
mod fusion;
mod latent;
mod matmul;
mod pattern;
mod problem;
mod recurrent;
mod stopwatch;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use candle_core::{DType, Result, Tensor};
use paceline_core::{BlockId, BlockTable, Sampling, TokenId};
use serde::{Deserialize, Serialize};

pub use self::problem::Problem;
use self::stopwatch::Stopwatch;
use super::matrices::Storage;
use super::quantised::FP8_BLOCKS;
use super::{Comparison, MAX_TABLE_ENTRIES, Pair, attention, cases, offload, random, sampling, upload};
use crate::{
    Attention, Backends, Batch, Choice, Format, Heads, KvCache, LayerCache, Operation, PLAIN, Processor, ROW_BUCKETS,
    Rotary, Setup, Shape, Token, row_bucket,
};

/// Attention is timed with at most this many sequences, each with at most this context.
const SEQUENCES: usize = 64;
const CONTEXT: usize = 1024;

/// A candidate's turn at a problem.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub problem: Problem,
    /// One of [`ROW_BUCKETS`].
    pub rows: usize,
    pub candidate: String,
}

/// What a model uses of the kernels that have no alternative, beside the norm and the rotations.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FixedKernels {
    pub fp8_embedding: bool,
    pub offload: bool,
    #[serde(default)]
    pub streams: bool,
    #[serde(default)]
    pub encoder: bool,
}

/// It keeps each problem's operands on the device, for the next candidate.
pub struct Tester {
    pair: Pair,
    simulated: bool,
    matmuls: HashMap<Problem, matmul::Operands>,
    mixtures: HashMap<Problem, experts::Operands>,
    checked_fusions: HashSet<(String, Format)>,
}

impl Tester {
    pub fn new(processor: &Processor, setup: Setup) -> Result<Self> {
        Ok(Self {
            pair: Pair::new(processor, setup, &Backends::default())?,
            simulated: processor.is_simulated(),
            matmuls: HashMap::new(),
            mixtures: HashMap::new(),
            checked_fusions: HashSet::new(),
        })
    }

    /// After a fault, the driver fails every call of this process.
    pub fn has_faulted(&self) -> bool {
        self.pair.subject.finish().is_err()
    }

    /// Returns the first case in which the candidate differs from the CPU.
    pub fn check(&mut self, call: &Call) -> Result<Option<Comparison>> {
        self.force(call.problem.shape.operation(), &call.candidate);
        // The odd number leaves the last tile ragged.
        let mut all_rows = vec![call.rows / 2 + 1];
        if !self.simulated {
            all_rows.push(call.rows);
            all_rows.extend((call.rows == ROW_BUCKETS[0]).then_some(1));
        }
        let pair = &mut self.pair;
        match call.problem.shape {
            Shape::Matmul(shape) => {
                let load = || matmul::Operands::load(pair, shape, call.problem.reordered, most_rows(self.simulated));
                let operands = loaded(&mut self.matmuls, &call.problem, load)?;
                all_rows.into_iter().try_for_each(|rows| operands.compare(pair, rows))?;
                if let Some(format) = fusion::format_for(shape, call.rows).filter(|_| call.candidate != PLAIN)
                    && !self.checked_fusions.contains(&(call.candidate.clone(), format))
                {
                    fusion::compare(pair, format, call.rows / 2 + 1, self.simulated)?;
                    self.checked_fusions.insert((call.candidate.clone(), format));
                }
            }
            Shape::Experts(shape) => {
                let load = || experts::Operands::load(pair, shape, &call.problem, most_rows(self.simulated));
                let operands = loaded(&mut self.mixtures, &call.problem, load)?;
                all_rows.into_iter().try_for_each(|rows| operands.compare(pair, rows))?;
            }
            // The plain kernel never splits a context, and a long one would take it seconds on the simulator.
            Shape::Attention(heads) => {
                attention::compare_briefly(pair, heads, !(self.simulated && call.candidate == PLAIN))?;
                if !self.simulated {
                    attention::compare_deeply(pair, heads)?;
                }
                if !(self.simulated || pair.setup.fp8_cache) {
                    super::encoders::compare_attention(pair, heads, 70)?;
                }
            }
            Shape::Recurrent(shape) => super::recurrent::compare(pair, shape, recurrent::LINES_PER_BLOCK)?,
            Shape::LatentAttention(heads) => {
                let is_quick = call.candidate != PLAIN && heads.query <= 4 && !pair.setup.fp8_cache;
                super::latent::compare_attention(pair, heads, !self.simulated || is_quick)?
            }
            Shape::Indexer(heads) => super::latent::compare_indexer(pair, heads, !self.simulated)?,
            Shape::Sampling { vocab_size } => sampling::compare(pair, vocab_size.max(sampling::SMALLEST_VOCABULARY))?,
        }
        Ok(self.first_failure())
    }

    /// The embedding reads tokens that `sampler` has left on the device.
    pub fn check_fixed(&mut self, fixed: FixedKernels, sampler: &str) -> Result<Option<Comparison>> {
        self.force(Operation::Sampling, sampler);
        cases::compare_fixed(&mut self.pair)?;
        if fixed.fp8_embedding {
            cases::embed(&mut self.pair, Storage::Quantised(FP8_BLOCKS), 2, 160)?;
        }
        if fixed.streams {
            super::streams::compare(&mut self.pair)?;
        }
        if fixed.encoder {
            super::encoders::compare_rowwise(&mut self.pair)?;
        }
        if fixed.offload {
            offload::compare(&mut self.pair, 8192, 3, 7)?;
        }
        Ok(self.first_failure())
    }

    /// Of one call with the bucket's most rows, or in the first bucket with one user's single row.
    pub fn time(&mut self, call: &Call) -> Result<Duration> {
        self.force(call.problem.shape.operation(), &call.candidate);
        let rows = match call.rows {
            rows if rows == ROW_BUCKETS[0] => 1,
            rows if self.simulated => rows / 2 + 1,
            rows => rows,
        };
        let pair = &self.pair;
        let stopwatch = Stopwatch { kernels: &*pair.subject, simulated: self.simulated };
        match call.problem.shape {
            Shape::Matmul(shape) => {
                let load = || matmul::Operands::load(pair, shape, call.problem.reordered, most_rows(self.simulated));
                loaded(&mut self.matmuls, &call.problem, load)?.time(stopwatch, rows)
            }
            Shape::Experts(shape) => {
                let load = || experts::Operands::load(pair, shape, &call.problem, most_rows(self.simulated));
                loaded(&mut self.mixtures, &call.problem, load)?.time(stopwatch, rows)
            }
            Shape::Attention(heads) => time_attention(stopwatch, &pair.setup, heads, rows),
            Shape::Recurrent(shape) => recurrent::time(stopwatch, pair.setup, shape, rows),
            Shape::LatentAttention(heads) => latent::time_attention(stopwatch, &pair.setup, heads, rows),
            Shape::Indexer(heads) => latent::time_indexer(stopwatch, &pair.setup, heads, rows),
            Shape::Sampling { vocab_size } => time_sampling(stopwatch, vocab_size, rows),
        }
    }

    fn force(&mut self, operation: Operation, candidate: &str) {
        self.pair.comparisons.clear();
        let mut backends = Backends::forcing(operation, candidate);
        backends.dropped = all_but_plain();
        self.pair.subject.use_backends(backends);
    }

    fn first_failure(&mut self) -> Option<Comparison> {
        self.pair.comparisons.drain(..).find(|comparison| !comparison.passed())
    }
}

/// As [`Backends::dropped`], it leaves the plain candidate to any call that has none selected.
pub fn all_but_plain() -> Vec<(Operation, String)> {
    let others = |operation: Operation| {
        operation.candidates().into_iter().filter(|&name| name != PLAIN).map(move |name| (operation, name.into()))
    };
    Operation::ALL.into_iter().flat_map(others).collect()
}

fn most_rows(simulated: bool) -> usize {
    if simulated { problem::SIMULATED_ROWS } else { ROW_BUCKETS[ROW_BUCKETS.len() - 1] }
}

fn loaded<'a, T>(
    all: &'a mut HashMap<Problem, T>,
    problem: &Problem,
    load: impl FnOnce() -> Result<T>,
) -> Result<&'a mut T> {
    Ok(match all.entry(problem.clone()) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(load()?),
    })
}

/// Sequences that decode. In the larger buckets, most rows are a chunk of a prompt beside them.
fn time_attention(stopwatch: Stopwatch, setup: &Setup, heads: Heads, rows: usize) -> Result<Duration> {
    let Setup { dtype, block_size, groups, .. } = *setup;
    let kernels = stopwatch.kernels;
    let decoding = if row_bucket(rows) < problem::PROMPT_ROWS { rows } else { (rows / 4).min(SEQUENCES) };
    let longest = if stopwatch.simulated { SEQUENCES } else { CONTEXT };
    let context = longest.min(MAX_TABLE_ENTRIES / 2 / (decoding + 1) * block_size);
    let mut batch = Batch::default();
    let mut blocks = 0;
    for tokens in std::iter::repeat_n(1, decoding).chain((rows > decoding).then_some(rows - decoding)) {
        let end = context.max(tokens);
        let table = BlockTable::whole((blocks..).take(end.div_ceil(block_size)).map(BlockId).collect());
        blocks += table.blocks.len() as u32;
        batch.push(vec![Token::Known(TokenId(0)); tokens], end - tokens, &vec![table; groups.count()]);
    }
    let layer = kernels.attention_layer(heads, 0)?;
    let block_bytes = layer.block_bytes();
    let memory = Tensor::zeros((blocks as usize, block_bytes), DType::U8, kernels.device())?;
    let cache = KvCache { memory, block_bytes };
    let qkv = kernels.buffer(dtype, batch.rows(), heads.qkv_width())?;
    let rotations = kernels.buffer(DType::F32, batch.rows(), heads.size)?;
    let out = kernels.buffer(dtype, batch.rows(), heads.query_width())?;
    let attention = Attention::new(layer, 0.1);
    stopwatch.in_graph(&batch, 1, &|_| {
        kernels.attention(&out, &qkv, Rotary::new(&rotations), LayerCache::unscaled(&cache), attention, &batch)
    })
}

fn time_sampling(stopwatch: Stopwatch, vocab_size: usize, rows: usize) -> Result<Duration> {
    let kernels = stopwatch.kernels;
    let row = (random(1, vocab_size, 1)? * 8.0)?;
    let logits = upload(kernels, &Tensor::cat(&vec![row; rows], 0)?, DType::F32)?;
    let sampling = &Sampling { top_p: 0.9, ..Sampling::default() };
    let choice = |position| Choice::Sample { sampling, mask: None, seed: 0, position, prompt: &[], output: &[] };
    let choices: Vec<_> = (0..rows).map(choice).collect();
    stopwatch.least(&|| kernels.choose(&choices, rows, &|_| Ok(logits.clone())))
}
