//! From a model's folder to a runner: the check, the weights, the buffers, the pool and the graphs.

use std::path::Path;

use anyhow::{Result, bail};
use candle_core::DType;
use paceline_core::{CacheShape, Sampling};
use paceline_kernels::{Batch, Choice, Processor, Setup, check};

use crate::checkpoint::Checkpoint;
use crate::decoder::{Capacity, Decoder};
use crate::memory::Memory;
use crate::random_weights::RandomWeights;
use crate::weights::{TensorSource, Weights};
use crate::{ModelConfig, ModelRunner};

/// Few enough tokens for activations to stay in a CPU's caches, whatever the token budget.
const CPU_PASS_TOKENS: usize = 256;
const CPU_LOGIT_VALUES: usize = 4 << 20;
const GPU_LOGIT_VALUES: usize = 32 << 20;
/// Above this, a step takes so long that launching its kernels one by one costs nothing.
const MAX_GRAPH_ROWS: usize = 512;

#[derive(Clone)]
pub struct LoadOptions {
    pub processor: Processor,
    pub precision: Precision,
    /// In place of the weight files, which need not exist.
    pub random_weights: bool,
    pub block_size: usize,
    /// `None` sizes the pool from the memory that is available.
    pub kv_cache_tokens: Option<usize>,
    /// Host memory for blocks that the pool evicts.
    pub offload_bytes: u64,
    /// On a CPU, let the pool take half of the free memory, however much that is.
    pub large_pool: bool,
    /// The share of a GPU's memory that the model and its pool take.
    pub gpu_memory_share: f64,
    /// Run a GPU's decode steps as CUDA graphs.
    pub graphs: bool,
    pub context_len: usize,
    pub max_step_tokens: usize,
    pub max_sequences: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Precision {
    /// Of the weights and the KV cache; `None` keeps the checkpoint's, if the processor can.
    pub dtype: Option<DType>,
}

impl ModelRunner {
    pub fn load(folder: &Path, config: &ModelConfig, options: &LoadOptions) -> Result<Self> {
        let (processor, on_gpu) = (&options.processor, options.processor.gpu().is_some());
        let source: Box<dyn TensorSource> = match options.random_weights {
            true => Box::new(RandomWeights::new(config)?),
            false => Box::new(Checkpoint::open(folder)?),
        };
        let dtype = match (options.precision.dtype, source.dtype(config)?) {
            (None, DType::F32) if on_gpu => DType::BF16,
            (chosen, stored) => chosen.unwrap_or(stored),
        };
        let sequences = options.max_sequences.min(options.max_step_tokens);
        let max_rows = options.max_step_tokens.min(sequences.saturating_mul(options.context_len));
        let max_table_entries = sequences.saturating_mul(options.context_len.div_ceil(options.block_size));
        let setup = Setup { max_rows, max_table_entries, ..Setup::new(dtype, config.heads, options.block_size) };

        let memory = Memory::before_weights(options, source.parameters(config) * dtype.size_in_bytes() as f64)?;
        let buckets = if on_gpu && options.graphs { buckets(sequences) } else { Vec::new() };
        let prepare = || {
            if on_gpu {
                verify_kernels(processor, &setup)?;
            }
            let kernels = processor.kernels(setup)?;
            let weights = Weights::load(&*kernels, &*source, config)?;
            let decoder = Decoder::new(kernels, weights, config, capacity(on_gpu, max_rows, config.vocab_size))?;
            if on_gpu {
                rehearse(&decoder, &buckets)?;
            }
            Ok(decoder)
        };
        let mut decoder = prepare().map_err(|error| memory.explain(error))?;

        let block_bytes = (config.layers * decoder.kernels().kv_block_bytes()) as u64;
        let (blocks, host_slots) = (memory.pool_blocks(block_bytes)?, (options.offload_bytes / block_bytes) as usize);
        let mut finish = || {
            decoder.resize_pool(blocks, host_slots)?;
            buckets.iter().try_for_each(|&rows| decoder.record(&Batch::blank(rows)))?;
            Ok(decoder.kernels().finish()?)
        };
        finish().map_err(|error| memory.explain(error))?;
        Ok(Self::new(decoder, dtype, CacheShape { host_slots, ..CacheShape::new(blocks, options.block_size) }, buckets))
    }
}

fn capacity(on_gpu: bool, max_rows: usize, vocab_size: usize) -> Capacity {
    let (pass, logit_values) = if on_gpu { (max_rows, GPU_LOGIT_VALUES) } else { (CPU_PASS_TOKENS, CPU_LOGIT_VALUES) };
    Capacity { pass, picks: max_rows, logits: (logit_values / vocab_size).clamp(1, pass) }
}

/// Padding is cheap while a step is bound by reading the weights, so the small buckets can be far apart.
fn buckets(sequences: usize) -> Vec<usize> {
    let largest = sequences.min(MAX_GRAPH_ROWS);
    let usual = [1, 2, 4, 8, 16, 32, 48].into_iter().chain((64..).step_by(32));
    usual.take_while(|&rows| rows < largest).chain([largest]).collect()
}

fn verify_kernels(processor: &Processor, setup: &Setup) -> Result<()> {
    match check::compare_briefly(processor, setup)?.iter().find(|comparison| !comparison.passed()) {
        None => Ok(()),
        Some(check::Comparison { kernel, case, error, tolerance }) => bail!(
            "on {processor}, the kernel for {kernel} differs from the CPU's by {error:.1e} where {tolerance:.1e} is \
             allowed ({case}), so replies would be wrong; `paceline check` shows all kernels, and --device cpu works"
        ),
    }
}

/// Runs the largest step and each bucket's, so that the driver and cuBLAS have taken all the memory they will.
fn rehearse(decoder: &Decoder, buckets: &[usize]) -> Result<()> {
    let Capacity { pass, logits, .. } = decoder.capacity();
    for &rows in buckets.iter().chain([&pass]) {
        decoder.forward(&Batch::blank(rows), 0)?;
    }
    let sampling = &Sampling::greedy();
    let choices = vec![Choice::Sample { sampling, mask: None, seed: 0, position: 0, prompt: &[], output: &[] }; logits];
    decoder.kernels().choose(&choices, logits, &|picks| decoder.logits(picks))?;
    Ok(decoder.kernels().finish()?)
}

#[cfg(test)]
mod tests {
    use super::buckets;

    #[test]
    fn the_last_bucket_is_the_largest_batch() {
        assert_eq!(buckets(1), [1]);
        assert_eq!(buckets(5), [1, 2, 4, 5]);
        assert_eq!(buckets(128), [1, 2, 4, 8, 16, 32, 48, 64, 96, 128]);
        assert_eq!(buckets(4096).last(), Some(&512));
    }
}
