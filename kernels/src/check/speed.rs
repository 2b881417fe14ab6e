//! Each kernel's time on the shapes of an 8B Llama, as a share of what the GPU was measured to do at best.

use std::ops::Range;
use std::time::{Duration, Instant};

use candle_core::{DType, Result, Tensor, bail};
use paceline_core::{BlockId, BlockTable, Sampling, TokenId};

use super::cases::frequencies;
use super::random;
use crate::{
    Activation, Attention, Batch, Choice, Gpu, Heads, Kernels, Linear, Matrix, MatrixSource, Norm, Processor, Setup,
    Source, Token,
};

const BLOCK_SIZE: usize = 16;
const DTYPE: DType = DType::BF16;

#[derive(Clone, Debug)]
pub struct Speed {
    /// Of the driver's copy, counting what it reads and what it writes.
    pub bytes_per_second: f64,
    /// Of a large matmul through cuBLAS.
    pub flops_per_second: f64,
    pub timings: Vec<Timing>,
}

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
    hidden: 128,
    inner: 256,
    vocab: 512,
    heads: Heads { query: 2, kv: 1, size: 64 },
    prompt: 128,
    working_bytes: 128 << 10,
    samples: 1,
};

pub fn time(processor: &Processor) -> Result<Speed> {
    let Some(gpu) = processor.gpu() else { bail!("only a GPU's kernels are timed") };
    let sizes = if processor.is_simulated() { TOY } else { LLAMA_8B };
    let (heads, max_rows) = (sizes.heads, 2 * sizes.prompt);
    let setup = Setup { max_rows, max_table_entries: 4 * sizes.prompt, ..Setup::new(DTYPE, heads, BLOCK_SIZE) };
    let noise = random(1, sizes.inner * sizes.hidden / 8, 1)?.flatten_all()?.affine(0.02, 0.0)?.to_dtype(DTYPE)?;
    let speed = Speed { bytes_per_second: 0.0, flops_per_second: 0.0, timings: Vec::new() };
    let mut bench = Bench { kernels: &*processor.kernels(setup)?, gpu, sizes, noise, speed };
    bench.limits()?;
    bench.matmuls()?;
    for (sequences, context, tokens) in [(1, 2, 1), (16, 1, 1), (1, 1, sizes.prompt)] {
        bench.attention(sequences, context * sizes.prompt, tokens)?;
    }
    bench.rowwise()?;
    bench.sampling()?;
    Ok(bench.speed)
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
        let (moving, computing) =
            (bytes as f64 / self.speed.bytes_per_second, flops as f64 / self.speed.flops_per_second);
        let bound = if moving >= computing { Bound::Bandwidth } else { Bound::Arithmetic };
        let (time, share) = (Duration::from_secs_f64(seconds), moving.max(computing) / seconds);
        self.speed.timings.push(Timing { kernel, time, bound, share });
    }

    fn limits(&mut self) -> Result<()> {
        let (side, bytes) = (2 * self.sizes.hidden, self.sizes.working_bytes);
        let (from, to) = (self.values(bytes / 2 / side, side)?, self.kernels.buffer(DTYPE, bytes / 2 / side, side)?);
        self.speed.bytes_per_second = 2.0 * bytes as f64 / self.median_seconds(&|| self.gpu.copy(&to, &from))?;
        let (input, out) = (self.values(side, side)?, self.kernels.buffer(DTYPE, side, side)?);
        let linear = Linear { parts: vec![self.matrix(side, side)?], bias: None };
        let seconds = self.median_seconds(&|| self.kernels.linear(&out, &input, &linear))?;
        self.speed.flops_per_second = 2.0 * side.pow(3) as f64 / seconds;
        Ok(())
    }

    fn matmuls(&mut self) -> Result<()> {
        let (Sizes { hidden, inner, vocab, heads, prompt, working_bytes, .. }, kernels) = (self.sizes, self.kernels);
        for (name, outputs, inputs, out_dtype) in [
            ("qkv", heads.qkv_width(), hidden, DTYPE),
            ("attention output", hidden, heads.query_width(), DTYPE),
            ("gate and up", 2 * inner, hidden, DTYPE),
            ("down", hidden, inner, DTYPE),
            ("logits", vocab, hidden, DType::F32),
        ] {
            let (bytes, gated) = (2 * outputs * inputs, name == "gate and up");
            let linear = |_| Ok(Linear { parts: vec![self.matrix(outputs, inputs)?], bias: None });
            let linears = (0..working_bytes.div_ceil(bytes)).map(linear).collect::<Result<Vec<_>>>()?;
            for rows in [1, 16, 64, if out_dtype == DTYPE { prompt } else { 256 }] {
                let (input, out) = (self.values(rows, inputs)?, kernels.buffer(out_dtype, rows, outputs)?);
                let activated = kernels.buffer(DTYPE, rows, inner)?;
                let seconds = self.seconds(&Batch::blank(1), linears.len(), &|index| match gated {
                    true => kernels.gated_linear(&activated, &out, &input, &linears[index], Activation::Silu),
                    false => kernels.linear(&out, &input, &linears[index]),
                })?;
                self.report(format!("matmul, {name}, {rows} tokens"), seconds, bytes, bytes * rows);
            }
        }
        Ok(())
    }

    /// The last `tokens` of each context are new.
    fn attention(&mut self, sequences: usize, context: usize, tokens: usize) -> Result<()> {
        let (heads, kernels, blocks) = (self.sizes.heads, self.kernels, context / BLOCK_SIZE);
        let mut batch = Batch::default();
        for sequence in 0..sequences {
            let table: Vec<_> = (0..blocks).map(|block| BlockId((block * sequences + sequence) as u32)).collect();
            batch.push(vec![Token::Known(TokenId(0)); tokens], context - tokens, &[BlockTable::whole(table)]);
        }
        let (rows, bytes) = (batch.rows(), sequences * blocks * kernels.kv_block_bytes());
        let filled = |_| {
            let cache = kernels.kv_cache(sequences * blocks)?;
            self.gpu.copy(&cache.0, &self.values(cache.0.dim(0)?, heads.size)?)?;
            Ok(cache)
        };
        let caches = (0..self.sizes.working_bytes.div_ceil(bytes)).map(filled).collect::<Result<Vec<_>>>()?;
        let (qkv, out) = (self.values(rows, heads.qkv_width())?, kernels.buffer(DTYPE, rows, heads.query_width())?);
        let (rotations, frequencies) =
            (kernels.buffer(DType::F32, rows, heads.size)?, frequencies(kernels, heads.size)?);
        kernels.run(&batch, &|| kernels.rotations(&rotations, &frequencies, &batch))?;
        let attend = |index: usize| {
            kernels.attention(
                &out,
                &qkv,
                &rotations,
                Attention { cache: &caches[index], group: 0, scale: 0.1, head_norms: None },
                &batch,
            )
        };
        let seconds = self.seconds(&batch, caches.len(), &attend)?;
        let flops = 4 * rows * (context - tokens / 2) * heads.query_width();
        self.report(format!("attention, {sequences} x {tokens} tokens at {context}"), seconds, bytes, flops);
        Ok(())
    }

    fn rowwise(&mut self) -> Result<()> {
        let (Sizes { hidden, heads, prompt, .. }, kernels) = (self.sizes, self.kernels);
        for rows in [1, 2 * prompt] {
            let (mut batch, count, table) = (Batch::default(), rows * hidden, self.matrix(rows, hidden)?);
            batch.push(
                (0..rows as u32).map(|token| Token::Known(TokenId(token))),
                0,
                &[BlockTable::whole(vec![BlockId(0); rows])],
            );
            batch.pick(0..rows);
            let values = self.values(rows, hidden)?;
            let (residual, out) = (values.to_dtype(DType::F32)?, kernels.buffer(DTYPE, rows, hidden)?);
            let (weight, frequencies) = (residual.get(0)?.copy()?, frequencies(kernels, heads.size)?);
            let rotations = kernels.buffer(DType::F32, rows, heads.size)?;
            let calls: [(_, _, &dyn Fn(usize) -> Result<()>); 4] = [
                ("embed", 6 * count, &|_| kernels.embed(&residual, &table, 1.0, &batch)),
                ("rotations", 4 * rows * heads.size, &|_| kernels.rotations(&rotations, &frequencies, &batch)),
                ("residual and norm", 12 * count, &|_| {
                    kernels.add_norm(
                        &out,
                        &residual,
                        Some(&values),
                        None,
                        &Norm { weight: weight.clone(), epsilon: 1e-5 },
                    )
                }),
                ("gather", 4 * count, &|_| kernels.gather_picks(&out, &values, &batch)),
            ];
            for (name, bytes, call) in calls {
                let seconds = self.seconds(&batch, self.sizes.samples, call)?;
                self.report(format!("{name}, {rows} tokens"), seconds, bytes, 0);
            }
        }
        Ok(())
    }

    fn sampling(&mut self) -> Result<()> {
        let (vocab, kernels) = (self.sizes.vocab, self.kernels);
        let top_p = Sampling { temperature: 0.002, top_p: 0.9, ..Sampling::default() };
        for (name, sampling, rows) in [("greedy", &Sampling::greedy(), 1), ("top-p", &top_p, 1), ("top-p", &top_p, 64)]
        {
            let logits = self.values(rows, vocab)?.to_dtype(DType::F32)?;
            let choice =
                |position| Choice::Sample { sampling, mask: None, seed: 0, position, prompt: &[], output: &[] };
            let choices: Vec<_> = (0..rows).map(choice).collect();
            let seconds = self.median_seconds(&|| kernels.choose(&choices, rows, &|_| Ok(logits.clone())))?;
            self.report(format!("sampling, {name}, {rows} rows"), seconds, 4 * rows * vocab, 0);
        }
        Ok(())
    }
}
