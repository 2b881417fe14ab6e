//! Sampling on the device. Settings go up as words; only tokens and the scores that were asked for come back.
//! The records mirror those in `cuda/choice.cuh`.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor};
use paceline_core::{Sampled, Sampling, Scores, TokenId};

use super::address::{Address, address, uninitialised};
use super::candidate::{Candidate, Context, HotOperation};
use super::launch::{Argument, arguments};
use super::staging::Staging;
use crate::choice::{exponent_scale, penalised, uniform};
use crate::kernels::pieces;
use crate::{Choice, Chosen, PLAIN, Shape};

const NONE: i32 = -1;
const RECORD_WORDS: usize = size_of::<Record>() / 4;
/// A token, its score, and the 20 likeliest that the API allows.
const RESULT_WORDS: usize = 2 + 2 * 20;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Record {
    given: i32,
    top: i32,
    scores: i32,
    mask: i32,
    adjustments: i32,
    adjustment_count: i32,
    repetition_penalty: f32,
    scale: f32,
    min_p: f32,
    top_k: i32,
    top_p: f32,
    uniform: f32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Adjustment {
    token: u32,
    bias: f32,
    repeated: u32,
    penalty: f32,
}

pub struct Sampler {
    /// Grows when masks and penalties need more room.
    settings: Staging,
    /// Each choice's token, and then the scores. It never moves, since graphs read the tokens.
    results: Staging,
    /// Room to work on logits, which grows to the largest that were seen.
    scratch: Tensor,
    pending: Vec<Record>,
}

impl HotOperation for Sampler {
    /// The vocabulary's size.
    type Shape = usize;
    type Needs = ();
    type Call<'a> = Sample;

    const CANDIDATES: &[&dyn Candidate<Self>] = &[&Chooser("bisect"), &Chooser(PLAIN)];

    fn describe(vocab_size: usize) -> Shape {
        Shape::Sampling { vocab_size }
    }
}

pub struct Sample {
    rows: usize,
    vocab_size: usize,
    arguments: [Argument; 6],
}

/// A kernel with a block for each row, in the module of that name.
struct Chooser(&'static str);

impl Candidate<Sampler> for Chooser {
    fn name(&self) -> &'static str {
        self.0
    }

    fn supports(&self, _: &Context, _: usize, _: usize) -> bool {
        true
    }

    fn needs(&self, _: &Context, _: usize) -> Result<()> {
        Ok(())
    }

    fn launch(&self, context: &Context, &Sample { rows, vocab_size, arguments }: &Sample) -> Result<()> {
        let threads = (vocab_size / 16).clamp(64, 1024);
        context.kernel(self.0, &format!("choose_{}", self.0))?.launch((rows, 1), threads, arguments)
    }
}

impl Sampler {
    pub fn new(Context { gpu, setup, .. }: &Context) -> Result<Self> {
        Ok(Self {
            settings: Staging::new(gpu, setup.max_rows * RECORD_WORDS)?,
            results: Staging::new(gpu, setup.max_rows * RESULT_WORDS)?,
            scratch: uninitialised(&gpu.device, DType::F32, &[1])?,
            pending: Vec::new(),
        })
    }

    pub fn chosen_tokens(&self) -> Result<Address> {
        self.results.address()
    }

    pub fn start(
        &mut self,
        context: &Context,
        choices: &[Choice],
        rows_at_once: usize,
        logits: &dyn Fn(Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        self.pending.clear();
        let mut result_words = 0;
        for rows in pieces(choices.len(), rows_at_once) {
            let logits = logits(rows.clone())?;
            let vocab_size = logits.dim(1)?;
            if rows.start == 0 {
                result_words = self.upload(context, choices, vocab_size)?;
            }
            if self.scratch.elem_count() < logits.elem_count() {
                self.scratch = uninitialised(&context.gpu.device, DType::F32, logits.dims())?;
            }
            let scratch = address(&self.scratch, DType::F32, self.scratch.dims())?;
            let logits = address(&logits, DType::F32, &[rows.len(), vocab_size])?;
            let (results, settings) = (self.results.address()?, self.settings.address()?);
            let arguments = arguments![results, scratch, logits, settings, rows.start, vocab_size];
            let sample = Sample { rows: rows.len(), vocab_size, arguments };
            context.choose::<Self>(vocab_size, rows.len())?.launch(context, &sample)?;
        }
        self.results.start_download(result_words)
    }

    pub fn finish(&mut self) -> Result<Vec<Chosen>> {
        let words = self.results.downloaded()?;
        let scores = |record: &Record| {
            let words = &words[usize::try_from(record.scores).ok()?..][..1 + 2 * record.top as usize];
            let top = words[1..].as_chunks().0.iter().map(|&[token, bits]| (TokenId(token), f32::from_bits(bits)));
            Some(Scores { logprob: f32::from_bits(words[0]), top: top.collect() })
        };
        let chosen = |(record, &token): (&Record, &u32)| {
            (token as i32 != NONE).then(|| Sampled { token: TokenId(token), scores: scores(record) })
        };
        Ok(self.pending.iter().zip(words).map(chosen).collect())
    }

    /// Returns how many words the results will take.
    fn upload(&mut self, context: &Context, choices: &[Choice], vocab_size: usize) -> Result<usize> {
        let (mut words, mut result_words) = (vec![0; choices.len() * RECORD_WORDS], choices.len());
        for &choice in choices {
            let (mut record, top) = encode(choice, vocab_size, &mut words);
            if let Some(top) = top.map(|top| top.min(vocab_size)) {
                (record.scores, record.top) = (result_words as i32, top as i32);
                result_words += 1 + 2 * top;
            }
            self.pending.push(record);
        }
        if result_words > self.results.capacity() {
            candle_core::bail!("{} choices ask for more scores than a step has room for", choices.len());
        }
        words[..choices.len() * RECORD_WORDS].copy_from_slice(bytemuck::cast_slice(&self.pending));
        if words.len() > self.settings.capacity() {
            self.settings = Staging::new(&context.gpu, words.len().next_power_of_two())?;
        }
        self.settings.upload(&words)?;
        Ok(result_words)
    }
}

/// Appends the choice's mask and adjustments to `words`. Returns its record, and how many top scores it wants.
fn encode(choice: Choice, vocab_size: usize, words: &mut Vec<u32>) -> (Record, Option<usize>) {
    let blank = Record { given: NONE, scores: NONE, mask: NONE, ..Record::default() };
    let mut append = |more: &[u32]| {
        words.extend(more);
        (words.len() - more.len()) as i32
    };
    match choice {
        Choice::Given { token, top } => (Record { given: token.0 as i32, ..blank }, Some(top)),
        Choice::Sample { sampling, mask, seed, position, prompt, output } => {
            let adjustments = adjustments(sampling, penalised(sampling, prompt, output, vocab_size));
            let record = Record {
                mask: mask.map_or(NONE, |mask| append(mask.words())),
                adjustments: append(bytemuck::cast_slice(&adjustments)),
                adjustment_count: adjustments.len() as i32,
                repetition_penalty: sampling.repetition_penalty,
                scale: exponent_scale(sampling).unwrap_or(0.0),
                min_p: sampling.min_p,
                top_k: sampling.top_k.min(vocab_size) as i32,
                top_p: sampling.top_p,
                uniform: uniform(seed, position) as f32,
                ..blank
            };
            (record, sampling.logprobs)
        }
    }
}

/// One for each token, since threads apply them at the same time.
fn adjustments(sampling: &Sampling, penalised: Vec<(TokenId, f32)>) -> Vec<Adjustment> {
    let mut biases: BTreeMap<TokenId, f32> = sampling.biases().iter().copied().collect();
    let repeated = |(token, penalty): (TokenId, f32)| Adjustment {
        token: token.0,
        bias: biases.remove(&token).unwrap_or(0.0),
        repeated: 1,
        penalty,
    };
    let mut all: Vec<Adjustment> = penalised.into_iter().map(repeated).collect();
    all.extend(biases.into_iter().map(|(token, bias)| Adjustment { token: token.0, bias, ..Adjustment::default() }));
    all
}
