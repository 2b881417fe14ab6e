//! Turns a [`Step`] into forward passes and sampling.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use paceline_core::{
    CacheShape, Input, Row, RowOutput, Runner, RunnerError, SequenceId, Step, StepOutput, TokenId, TokenMask,
};
use paceline_kernels::{Batch, Choice, Chosen, Isa, Kernels};

use crate::checkpoint::Checkpoint;
use crate::decoder::Decoder;
use crate::weights::{self, Weights};
use crate::{ModelConfig, machine};

#[derive(Clone, Debug)]
pub struct LoadOptions {
    pub isa: Isa,
    pub threads: usize,
    /// Of the weights and the KV cache; `None` keeps the checkpoint's.
    pub dtype: Option<DType>,
    pub block_size: usize,
    /// `None` sizes the pool from the memory that is available.
    pub kv_cache_tokens: Option<usize>,
    pub context_len: usize,
    pub max_step_tokens: usize,
}

/// On a CPU, `submit` and `sample` do their work before they return.
pub struct ModelRunner {
    decoder: Decoder,
    dtype: DType,
    cache: CacheShape,
    batch: Batch,
    unsampled: Vec<Resolved>,
    finished: VecDeque<StepOutput>,
    last_sampled: HashMap<SequenceId, TokenId>,
}

/// A row whose input tokens are all known.
struct Resolved {
    row: Row,
    /// The row's history, if it has one, and then its inputs.
    tokens: Vec<TokenId>,
}

impl ModelRunner {
    pub fn load(folder: &Path, config: &ModelConfig, options: &LoadOptions) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let dtype = options.dtype.map_or_else(|| weights::stored_dtype(&checkpoint, config), Ok)?;
        let kernels = Kernels::cpu(options.isa, options.threads)?;
        let weights = Weights::load(&kernels, &checkpoint, config, dtype)?;

        let block_bytes = config.layers * kernels.kv_block_bytes(dtype, config.heads, options.block_size);
        let cache = size_pool(options, block_bytes as u64)?;
        let decoder =
            Decoder::new(kernels, weights, config, dtype, cache, options.max_step_tokens.min(cache.tokens()))?;
        Ok(Self {
            decoder,
            dtype,
            cache,
            batch: Batch::default(),
            unsampled: Vec::new(),
            finished: VecDeque::new(),
            last_sampled: HashMap::new(),
        })
    }

    /// The type of the weights, as `config.json` would name it.
    pub fn dtype_name(&self) -> &'static str {
        match self.dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        }
    }

    fn resolve(&self, row: Row) -> Result<Resolved> {
        let history = row.draw.as_ref().and_then(|draw| draw.history.as_ref());
        let mut tokens = history.map_or_else(Vec::new, |history| history.tokens.clone());
        match &row.input {
            Input::Tokens(input) => tokens.extend(input),
            Input::LastSampled => {
                tokens.push(*self.last_sampled.get(&row.sequence).context("a row has no token to go on from")?)
            }
        }
        Ok(Resolved { row, tokens })
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        let rows = step.rows.into_iter().map(|row| self.resolve(row)).collect::<Result<Vec<_>>>()?;
        let (mut picks, mut picks_done) = (Vec::new(), 0);
        self.batch.clear();
        for (index, resolved) in rows.iter().enumerate() {
            let input = resolved.input();
            let mut start = 0;
            while start < input.len() {
                let batch_row = self.batch.tokens().len();
                let end = input.len().min(start + self.decoder.max_pass_tokens() - batch_row);
                self.batch.push(&input[start..end], resolved.row.position + start, &resolved.row.blocks);
                picks.extend(
                    resolved.picks().filter(|pick| (start..end).contains(pick)).map(|pick| batch_row + pick - start),
                );
                start = end;

                let step_done = index + 1 == rows.len() && end == input.len();
                if step_done || self.batch.tokens().len() == self.decoder.max_pass_tokens() {
                    self.decoder.forward(&self.batch, &picks, picks_done)?;
                    picks_done += picks.len();
                    picks.clear();
                    self.batch.clear();
                }
            }
        }
        self.unsampled = rows;
        Ok(())
    }

    fn choose(&mut self, masks: &[Option<TokenMask>]) -> Result<()> {
        let rows = std::mem::take(&mut self.unsampled);
        ensure!(masks.len() == rows.len(), "{} masks came for {} rows", masks.len(), rows.len());
        let choices: Vec<Choice> = rows.iter().zip(masks).flat_map(|(row, mask)| row.choices(mask.as_ref())).collect();
        let mut chosen = Vec::with_capacity(choices.len());
        for choices in choices.chunks(self.decoder.max_logit_rows()) {
            let logits = self.decoder.logits(chosen.len(), choices.len())?;
            chosen.extend(self.decoder.kernels().choose(&logits, choices)?);
        }

        let mut chosen = chosen.into_iter();
        self.last_sampled.clear();
        let mut outputs = Vec::with_capacity(rows.len());
        for (resolved, mask) in rows.iter().zip(masks) {
            let output = resolved.output(chosen.by_ref().take(resolved.picks().count()).collect(), mask.is_some());
            // A row that failed may already have a successor in flight, whose result nothing will read.
            let last = output.tokens.last().map_or(TokenId(0), |sampled| sampled.token);
            self.last_sampled.insert(resolved.row.sequence, last);
            outputs.push(output);
        }
        self.finished.push_back(outputs);
        Ok(())
    }
}

fn size_pool(options: &LoadOptions, block_bytes: u64) -> Result<CacheShape> {
    let (block_size, available) = (options.block_size, machine::available_memory());
    let gigabytes = |bytes: f64| format!("{:.1} GB", bytes / 1e9);
    let blocks = match options.kv_cache_tokens {
        Some(tokens) => tokens.div_ceil(block_size),
        None => machine::default_blocks(block_bytes, options.context_len.div_ceil(block_size) as u64, available),
    };
    let needed = blocks.max(1) as f64 * block_bytes as f64;
    ensure!(
        blocks > 0 && needed <= available as f64,
        "the KV cache needs {}, and {} of memory are left after the weights; try a smaller --kv-cache-tokens",
        gigabytes(needed),
        gigabytes(available as f64),
    );
    Ok(CacheShape { blocks, block_size })
}

impl Resolved {
    fn input(&self) -> &[TokenId] {
        &self.tokens[self.tokens.len() - self.row.input.token_count()..]
    }

    /// The inputs after which a known token is scored.
    fn scored(&self) -> Range<usize> {
        self.row.scoring.as_ref().map_or(0..0, |scoring| scoring.first..scoring.first + scoring.targets.len())
    }

    /// The inputs after which a token is drawn.
    fn drawn(&self) -> Range<usize> {
        let inputs = self.row.input.token_count();
        self.row.draw.as_ref().map_or(0..0, |draw| inputs - 1 - draw.drafts..inputs)
    }

    /// The inputs that need logits.
    fn picks(&self) -> impl Iterator<Item = usize> {
        self.scored().chain(self.drawn())
    }

    /// What to take from each pick's logits.
    fn choices<'a>(&'a self, mask: Option<&'a TokenMask>) -> impl Iterator<Item = Choice<'a>> {
        let scoring = self.row.scoring.iter();
        let given =
            scoring.flat_map(|scoring| scoring.targets.iter().map(|&token| Choice::Given { token, top: scoring.top }));
        let drawn = self.row.draw.iter().flat_map(move |draw| {
            self.drawn().map(move |input| {
                let position = self.row.position + input + 1;
                let (prompt, output) = match &draw.history {
                    Some(history) => self.tokens[..position].split_at(history.prompt_len),
                    None => Default::default(),
                };
                Choice::Sample { sampling: &draw.sampling, mask, seed: draw.seed, position, prompt, output }
            })
        });
        given.chain(drawn)
    }

    fn output(&self, chosen: Vec<Chosen>, masked: bool) -> RowOutput {
        let Some(mut given) = chosen.into_iter().collect::<Option<Vec<_>>>() else {
            return RowOutput { failed: true, ..RowOutput::default() };
        };
        let mut tokens = given.split_off(self.scored().len());
        let drafts = self.input().iter().skip(self.drawn().start + 1);
        let confirmed =
            tokens.iter().zip(drafts).take_while(|(sampled, draft)| !masked && sampled.token == **draft).count();
        tokens.truncate(confirmed + 1);
        RowOutput { scores: given.into_iter().filter_map(|sampled| sampled.scores).collect(), tokens, failed: false }
    }
}

impl Runner for ModelRunner {
    fn cache_shape(&self) -> CacheShape {
        self.cache
    }

    fn overlaps_steps(&self) -> bool {
        false
    }

    fn submit(&mut self, step: Step) -> Result<(), RunnerError> {
        self.forward(step).map_err(|error| RunnerError(format!("{error:#}")))
    }

    fn sample(&mut self, masks: &[Option<TokenMask>]) -> Result<(), RunnerError> {
        self.choose(masks).map_err(|error| RunnerError(format!("{error:#}")))
    }

    fn wait(&mut self) -> Result<StepOutput, RunnerError> {
        self.finished.pop_front().ok_or_else(|| RunnerError("no step has been sampled".into()))
    }
}
