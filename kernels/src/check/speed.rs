//! Each kernel's time on the shapes of an 8B Llama, as a share of what the GPU was measured to do at best.

use std::ops::Range;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor, bail};
use paceline_core::{BlockId, BlockTable, Sampling, TokenId};

use super::cases::frequencies;
use super::matrices::Storage;
use super::quantised::INT4_ZEROS;
use super::{Side, random};
use crate::{
    Activation, Attention, Backends, Batch, Choice, Format, Gpu, Heads, Kernels, KvCache, LayerCache, Linear, Matrix,
    MatrixSource, Norm, PositionScaling, Processor, Rotary, Setup, Source, Token,
};

const BLOCK_SIZE: usize = 16;
const DTYPE: DType = DType::BF16;

#[derive(Clone, Debug, Default)]
pub struct Speed {
    /// Of the driver's copy, counting what it reads and what it writes.
    pub bytes_per_second: f64,
    /// Of a large matmul through cuBLAS.
    pub flops_per_second: f64,
    pub timings: Vec<Timing>,
    pub decode: Vec<Decode>,
    pub causal_attention: CausalAttention,
}

/// Attention over one long prompt. Its time includes the rotary embedding and the cache write.
#[derive(Clone, Debug, Default)]
pub struct CausalAttention {
    pub tokens: usize,
    /// Counting only the keys that a query sees.
    pub flops_per_second: f64,
    /// What 8,192 tokens should reach on an H100.
    pub h100_target: f64,
}

/// One user's speed with a short context, if a step took no more than the sum of its kernels' times.
#[derive(Clone, Debug)]
pub struct Decode {
    pub weights: &'static str,
    pub tokens_per_second: f64,
    /// What a whole server should reach with the 8B shape on an H100.
    pub h100_target: f64,
}

/// As `--quantization` makes them, with their targets. An FP8 group that is longer than any row is one scale for each.
const WEIGHTS: [(&str, Storage, f64); 3] =
    [("16-bit", Storage::Floats, 180.0), ("FP8", FP8_ROWS, 300.0), ("INT4", Storage::Quantised(INT4_ZEROS), 420.0)];
const FP8_ROWS: Storage = Storage::Quantised(Format::Fp8 { group: 1 << 20 });
const CAUSAL_ATTENTION_TARGET: f64 = 550e12;

#[derive(Clone, Debug)]
pub struct Timing {
    pub kernel: String,
    pub time: Duration,
    /// The limit that would allow the least speed.
    pub bound: Bound,
    /// The time that this limit allows, over the time that was measured.
    pub share: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Bandwidth,
    Arithmetic,
}

#[derive(Clone, Copy)]
struct Sizes {
    layers: usize,
    hidden: usize,
    inner: usize,
    vocab: usize,
    heads: Heads,
    prompt: usize,
    /// Repeats of a kernel rotate through this much data, so that the L2 cache does not help.
    working_bytes: usize,
    samples: usize,
}

const LLAMA_8B: Sizes = Sizes {
    layers: 32,
    hidden: 4096,
    inner: 14336,
    vocab: 128_256,
    heads: Heads { query: 32, kv: 8, size: 128 },
    prompt: 4096,
    working_bytes: 512 << 20,
    samples: 9,
};
/// What a simulator gets through.
const TOY: Sizes = Sizes {
    layers: 2,
    hidden: 128,
    inner: 256,
    vocab: 512,
    heads: Heads { query: 2, kv: 1, size: 64 },
    prompt: 128,
    working_bytes: 128 << 10,
    samples: 1,
};

pub fn time(processor: &Processor, backends: &Backends) -> Result<Speed> {
    let Some(gpu) = processor.gpu() else { bail!("only a GPU's kernels are timed") };
    let sizes = if processor.is_simulated() { TOY } else { LLAMA_8B };
    let max_rows = 2 * sizes.prompt;
    let setup = Setup { max_rows, max_table_entries: 4 * sizes.prompt, ..Setup::new(DTYPE, BLOCK_SIZE) };
    let noise = random(1, sizes.inner * sizes.hidden / 8, 1)?.flatten_all()?.affine(0.02, 0.0)?.to_dtype(DTYPE)?;
    let mut bench = Bench { kernels: &*processor.kernels(setup)?, gpu, sizes, noise, speed: Speed::default() };
    bench.kernels.use_backends(backends.clone());
    bench.limits()?;
    let matmuls = WEIGHTS.map(|(name, storage, _)| bench.matmuls(name, storage));
    let attention = bench.attention(1, sizes.prompt / 8, 1)?;
    for (sequences, context, tokens) in [(1, 2, 1), (16, 1, 1), (1, 1, sizes.prompt)] {
        bench.attention(sequences, context * sizes.prompt, tokens)?;
    }
    let tokens = 2 * sizes.prompt;
    let flops_per_second = attention_flops(sizes.heads, tokens, tokens) as f64 / bench.attention(1, tokens, tokens)?;
    bench.speed.causal_attention = CausalAttention { tokens, flops_per_second, h100_target: CAUSAL_ATTENTION_TARGET };
    let rest = sizes.layers as f64 * (attention + 2.0 * bench.rowwise()?) + bench.sampling()?;
    for ((weights, _, h100_target), matmuls) in WEIGHTS.into_iter().zip(matmuls) {
        bench.speed.decode.push(Decode { weights, tokens_per_second: (matmuls? + rest).recip(), h100_target });
    }
    Ok(bench.speed)
}

/// Of a sequence whose last `tokens` are new.
fn attention_flops(heads: Heads, context: usize, tokens: usize) -> usize {
    4 * tokens * (context - tokens / 2) * heads.query_width()
}

struct Bench<'a> {
    kernels: &'a dyn Kernels,
    gpu: &'a dyn Gpu,
    sizes: Sizes,
    noise: Tensor,
    speed: Speed,
}

/// Random values over and over, since zeros would run faster than real data.
struct Repeated<'a>(&'a Tensor, (usize, usize));

impl MatrixSource for Repeated<'_> {
    fn shape(&self) -> (usize, usize) {
        self.1
    }

    fn read(&self, rows: Range<usize>) -> Result<Tensor> {
        self.0.narrow(0, 0, rows.len() * self.1.1)?.force_contiguous()?.reshape((rows.len(), self.1.1))
    }
}

impl Bench<'_> {
    fn matrix(&self, rows: usize, width: usize) -> Result<Matrix> {
        let repeats = (rows * width).min(8 << 20).div_ceil(self.noise.elem_count());
        Ok(self
            .kernels
            .load_matrices(&[Source::Floats(&Repeated(&self.noise.repeat(repeats)?, (rows, width)))])?
            .remove(0))
    }

    fn values(&self, rows: usize, width: usize) -> Result<Tensor> {
        let noise =
            self.noise.to_device(self.kernels.device())?.repeat((rows * width).div_ceil(self.noise.elem_count()))?;
        noise.narrow(0, 0, rows * width)?.reshape((rows, width))
    }

    /// The median time of one of `count` calls, which a graph replays so that launching them costs nothing.
    fn seconds(&self, batch: &Batch, count: usize, call: &dyn Fn(usize) -> Result<()>) -> Result<f64> {
        let pass = || (0..count).try_for_each(call);
        self.kernels.record(batch, &pass)?;
        Ok(self.median_seconds(&|| self.kernels.run(batch, &pass))? / count as f64)
    }

    fn median_seconds(&self, work: &dyn Fn() -> Result<()>) -> Result<f64> {
        // Several in a row, so that the wait at the end hardly counts.
        let samples = self.sizes.samples;
        let sample = |_| {
            let start = Instant::now();
            (0..samples).try_for_each(|_| work())?;
            self.kernels.finish()?;
            Ok(start.elapsed().as_secs_f64() / samples as f64)
        };
        let mut times = (0..=samples).map(sample).collect::<Result<Vec<f64>>>()?.split_off(1);
        times.sort_by(f64::total_cmp);
        Ok(times[samples / 2])
    }

    fn report(&mut self, kernel: String, seconds: f64, bytes: usize, flops: usize) {
        let moving = bytes as f64 / self.speed.bytes_per_second;
        let computing = flops as f64 / self.speed.flops_per_second;
        let bound = if moving >= computing { Bound::Bandwidth } else { Bound::Arithmetic };
        let time = Duration::from_secs_f64(seconds);
        let share = moving.max(computing) / seconds;
        self.speed.timings.push(Timing { kernel, time, bound, share });
    }

    fn limits(&mut self) -> Result<()> {
        let side = 2 * self.sizes.hidden;
        let bytes = self.sizes.working_bytes;
        let from = self.values(bytes / 2 / side, side)?;
        let to = self.kernels.buffer(DTYPE, bytes / 2 / side, side)?;
        self.speed.bytes_per_second = 2.0 * bytes as f64 / self.median_seconds(&|| self.gpu.copy(&to, &from))?;
        let input = self.values(side, side)?;
        let out = self.kernels.buffer(DTYPE, side, side)?;
        let linear = Linear { parts: vec![self.matrix(side, side)?], bias: None };
        let seconds = self.median_seconds(&|| self.kernels.linear(&out, &input, &linear))?;
        self.speed.flops_per_second = 2.0 * side.pow(3) as f64 / seconds;
        Ok(())
    }

    /// Returns the seconds that all matmuls of a step take for one token.
    fn matmuls(&mut self, weights: &str, storage: Storage) -> Result<f64> {
        let mut step = 0.0;
        let Sizes { layers, hidden, inner, vocab, heads, prompt, working_bytes, .. } = self.sizes;
        let kernels = self.kernels;
        for (name, outputs, inputs, out_dtype) in [
            ("qkv", heads.qkv_width(), hidden, DTYPE),
            ("attention output", hidden, heads.query_width(), DTYPE),
            ("gate and up", 2 * inner, hidden, DTYPE),
            ("down", hidden, inner, DTYPE),
            ("logits", vocab, hidden, DType::F32),
        ] {
            let is_head = out_dtype == DType::F32;
            let gated = name == "gate and up";
            let linear = |seed| {
                let side = Side { kernels, is_reference: false };
                let shape = (outputs, inputs);
                let matrix = match storage {
                    Storage::Floats => self.matrix(outputs, inputs)?,
                    _ if is_head => FP8_ROWS.load(side, shape, seed)?,
                    _ => storage.load(side, shape, seed)?,
                };
                Ok::<_, candle_core::Error>(Linear { parts: vec![matrix], bias: None })
            };
            let mut linears = vec![linear(0)?];
            let bytes = linears[0].parts[0].bytes();
            (1..working_bytes.div_ceil(bytes))
                .try_for_each(|seed| linear(seed as u64).map(|more| linears.push(more)))?;
            for rows in [1, 16, 32, 64, if is_head { 256 } else { prompt }] {
                let input = self.values(rows, inputs)?;
                let out = kernels.buffer(out_dtype, rows, outputs)?;
                let activated = kernels.buffer(DTYPE, rows, inner)?;
                let seconds = self.seconds(&Batch::blank(1), linears.len(), &|index| match gated {
                    true => kernels.gated_linear(&activated, &out, &input, &linears[index], Activation::Silu),
                    false => kernels.linear(&out, &input, &linears[index]),
                })?;
                let prefix = if storage.format().is_some() { format!("{weights} ") } else { String::new() };
                let flops = 2 * outputs * inputs * rows;
                self.report(format!("{prefix}matmul, {name}, {rows} tokens"), seconds, bytes, flops);
                if rows == 1 {
                    step += seconds * if is_head { 1.0 } else { layers as f64 };
                }
            }
        }
        Ok(step)
    }

    /// The last `tokens` of each context are new. Returns the seconds.
    fn attention(&mut self, sequences: usize, context: usize, tokens: usize) -> Result<f64> {
        let heads = self.sizes.heads;
        let kernels = self.kernels;
        let blocks = context / BLOCK_SIZE;
        let mut batch = Batch::default();
        for sequence in 0..sequences {
            let table: Vec<_> = (0..blocks).map(|block| BlockId((block * sequences + sequence) as u32)).collect();
            batch.push(vec![Token::Known(TokenId(0)); tokens], context - tokens, &[BlockTable::whole(table)]);
        }
        let layer = kernels.attention_layer(heads, 0)?;
        let block_bytes = layer.block_bytes();
        let rows = batch.rows();
        let bytes = sequences * blocks * block_bytes;
        // Any two of these bytes are a small number in 16 bits.
        let contents = (0..bytes).map(|index| 0x38 + (index % 7) as u8).collect();
        let contents = Tensor::from_vec(contents, (sequences * blocks, block_bytes), &Device::Cpu)?;
        let filled = |_| Ok(KvCache { memory: contents.to_device(kernels.device())?, block_bytes });
        let caches = (0..self.sizes.working_bytes.div_ceil(bytes)).map(filled).collect::<Result<Vec<_>>>()?;
        let qkv = self.values(rows, heads.qkv_width())?;
        let out = kernels.buffer(DTYPE, rows, heads.query_width())?;
        let rotations = kernels.buffer(DType::F32, rows, heads.size)?;
        let frequencies = frequencies(kernels, heads.size)?;
        // Recorded too, or an earlier batch of this form would be replayed.
        self.seconds(&batch, 1, &|_| kernels.rotations(&rotations, &frequencies, PositionScaling::NONE, &batch))?;
        let attend = |index: usize| {
            let cache = LayerCache::unscaled(&caches[index]);
            kernels.attention(&out, &qkv, Rotary::new(&rotations), cache, Attention::new(layer, 0.1), &batch)
        };
        let seconds = self.seconds(&batch, caches.len(), &attend)?;
        let flops = sequences * attention_flops(heads, context, tokens);
        self.report(format!("attention, {sequences} x {tokens} tokens at {context}"), seconds, bytes, flops);
        Ok(seconds)
    }

    /// Returns the seconds of one token's norm.
    fn rowwise(&mut self) -> Result<f64> {
        let mut norm_seconds = 0.0;
        let Sizes { hidden, heads, prompt, .. } = self.sizes;
        let kernels = self.kernels;
        for rows in [1, 2 * prompt] {
            let mut batch = Batch::default();
            let count = rows * hidden;
            let table = self.matrix(rows, hidden)?;
            batch.push(
                (0..rows as u32).map(|token| Token::Known(TokenId(token))),
                0,
                &[BlockTable::whole(vec![BlockId(0); rows])],
            );
            batch.pick(0..rows);
            let values = self.values(rows, hidden)?;
            let residual = values.to_dtype(DType::F32)?;
            let out = kernels.buffer(DTYPE, rows, hidden)?;
            let weight = residual.get(0)?.copy()?;
            let frequencies = frequencies(kernels, heads.size)?;
            let rotations = kernels.buffer(DType::F32, rows, heads.size)?;
            let calls: [(_, _, &dyn Fn(usize) -> Result<()>); 4] = [
                ("embed", 6 * count, &|_| kernels.embed(&residual, &table, 1.0, &batch)),
                ("rotations", 4 * rows * heads.size, &|_| {
                    kernels.rotations(&rotations, &frequencies, PositionScaling::NONE, &batch)
                }),
                ("residual and norm", 12 * count, &|_| {
                    kernels.add_norm(
                        &out,
                        &residual,
                        Some(&values),
                        None,
                        Some(&Norm { weight: weight.clone(), epsilon: 1e-5 }),
                    )
                }),
                ("gather", 4 * count, &|_| kernels.gather_picks(&out, &values, &batch)),
            ];
            for (name, bytes, call) in calls {
                let seconds = self.seconds(&batch, self.sizes.samples, call)?;
                self.report(format!("{name}, {rows} tokens"), seconds, bytes, 0);
                if (name, rows) == ("residual and norm", 1) {
                    norm_seconds = seconds;
                }
            }
        }
        Ok(norm_seconds)
    }

    /// Returns the seconds of the quickest.
    fn sampling(&mut self) -> Result<f64> {
        let mut least = f64::INFINITY;
        let vocab = self.sizes.vocab;
        let kernels = self.kernels;
        let top_p = Sampling { temperature: 0.002, top_p: 0.9, ..Sampling::default() };
        for (name, sampling, rows) in [("greedy", &Sampling::greedy(), 1), ("top-p", &top_p, 1), ("top-p", &top_p, 64)]
        {
            let logits = self.values(rows, vocab)?.to_dtype(DType::F32)?;
            let choice =
                |position| Choice::Sample { sampling, mask: None, seed: 0, position, prompt: &[], output: &[] };
            let choices: Vec<_> = (0..rows).map(choice).collect();
            let seconds = self.median_seconds(&|| kernels.choose(&choices, rows, &|_| Ok(logits.clone())))?;
            self.report(format!("sampling, {name}, {rows} rows"), seconds, 4 * rows * vocab, 0);
            least = least.min(seconds);
        }
        Ok(least)
    }
}
