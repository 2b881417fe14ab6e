//! From a model's folder to a runner: the check, the weights, the buffers, the pool and the graphs.

use std::path::Path;

use anyhow::{Result, bail};
use candle_core::DType;
use paceline_core::{CacheShape, Sampling};
use paceline_kernels::{Batch, Choice, Processor, Setup, check};

use crate::checkpoint::Checkpoint;
use crate::decoder::{Capacity, Decoder};
use crate::groups::Grouping;
use crate::memory::{Memory, size};
use crate::plan::Plan;
use crate::precision::Width;
use crate::random_weights::RandomWeights;
use crate::source::TensorSource;
use crate::weights::Weights;
use crate::{ModelConfig, ModelRunner, Precision};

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
    /// The same in bytes, where no tokens are given.
    pub kv_cache_bytes: Option<u64>,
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

impl ModelRunner {
    pub fn load(folder: &Path, config: &ModelConfig, options: &LoadOptions) -> Result<Self> {
        let (processor, on_gpu, precision) = (&options.processor, options.processor.gpu().is_some(), options.precision);
        let checkpoint = (!options.random_weights).then(|| Checkpoint::open(folder, config)).transpose()?;
        if config.quantisation.as_ref().is_some_and(|quantisation| quantisation.is_only_beside)
            && checkpoint.as_ref().is_some_and(|checkpoint| !checkpoint.has_awq_or_gptq_codes())
        {
            return Self::load(folder, &ModelConfig { quantisation: None, ..config.clone() }, options);
        }
        let conversion = precision.conversion(config)?;
        let source: Box<dyn TensorSource> = match checkpoint {
            Some(checkpoint) => Box::new(checkpoint),
            None => Box::new(RandomWeights::new(config)?),
        };
        let dtype = precision.resolve_dtype(config, source.dtype(), on_gpu)?;
        let plan = Plan::new(&*source, config, conversion)?;
        let grouping = Grouping::new(&config.layers, config.window, options.context_len);
        let (groups, block_size) = (grouping.groups, options.block_size);
        let sequences = options.max_sequences.min(options.max_step_tokens);
        let max_rows = options.max_step_tokens.min(sequences.saturating_mul(options.context_len));
        let max_table_entries = sequences.saturating_mul(options.context_len.div_ceil(block_size));
        let setup = Setup {
            fp8_cache: precision.fp8_cache,
            // A checkpoint that is stored as W4A16 keeps its 16-bit inputs, and so does one who asks for float32.
            byte_inputs: conversion == Some(Width::Int4) && precision.dtype != Some(DType::F32),
            groups,
            max_rows,
            max_table_entries,
            ..Setup::new(dtype, block_size)
        };

        let memory = Memory::before_weights(options, plan.bytes(dtype))?;
        let buckets = if on_gpu && options.graphs { buckets(sequences) } else { Vec::new() };
        let prepare = || {
            if on_gpu {
                verify_kernels(processor, &setup, config)?;
            }
            let kernels = processor.kernels(setup)?;
            let in_16_bits = 2.0 * plan.parameters();
            let weights = Weights::load(&*kernels, &*source, config, plan, precision.fp8_cache)?;
            let (bytes, share) = (weights.bytes, weights.bytes as f64 / in_16_bits);
            tracing::info!("the weights take {} ({bytes} bytes), {share:.3} of their 16-bit size", size(bytes as f64));
            let capacity = capacity(on_gpu, max_rows, config.vocab_size);
            let decoder = Decoder::new(kernels, weights, config, &grouping, capacity)?;
            if on_gpu {
                rehearse(&decoder, &buckets)?;
            }
            Ok(decoder)
        };
        let mut decoder = prepare().map_err(|error| memory.explain(error))?;

        let block_bytes = (grouping.size * decoder.block_bytes()) as u64;
        let blocks = groups.count() * memory.pool_blocks(groups.count() as u64 * block_bytes)?;
        let host_slots = (options.offload_bytes / block_bytes) as usize;
        let mut finish = || {
            decoder.resize_pool(blocks, host_slots)?;
            buckets.iter().try_for_each(|&rows| decoder.record(&Batch::blank(rows)))?;
            Ok(decoder.kernels().finish()?)
        };
        finish().map_err(|error| memory.explain(error))?;
        let cache = CacheShape { blocks, block_size, groups, host_slots };
        Ok(Self::new(decoder, dtype, precision.quantization_name(config), cache, buckets))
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

fn verify_kernels(processor: &Processor, setup: &Setup, config: &ModelConfig) -> Result<()> {
    match check::compare_briefly(processor, setup, config.heads)?.iter().find(|comparison| !comparison.passed()) {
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
