//! From a model's folder to a runner: the choice of kernels, the weights, the buffers, the pool and the graphs.

use std::path::Path;

use anyhow::Result;
use candle_core::DType;
use paceline_core::{CacheShape, Sampling};
use paceline_kernels::{Batch, Choice, ROW_BUCKETS, Setup};

use crate::checkpoint::Checkpoint;
use crate::decoder::{Capacity, Decoder};
use crate::groups::Grouping;
use crate::memory::{Memory, size};
use crate::plan::Plan;
use crate::precision::Width;
use crate::random_weights::RandomWeights;
use crate::source::TensorSource;
use crate::tune::tune;
use crate::weights::{Stacked, Weights};
use crate::{LoadOptions, ModelConfig, ModelRunner, problems};

/// Few enough tokens for activations to stay in a CPU's caches, whatever the token budget.
const CPU_PASS_TOKENS: usize = 256;
const CPU_LOGIT_VALUES: usize = 4 << 20;
const GPU_LOGIT_VALUES: usize = 32 << 20;
/// Above this, a step takes so long that launching its kernels one by one costs nothing.
const MAX_GRAPH_ROWS: usize = 512;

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
        let buckets = |sequences| if on_gpu && options.graphs { buckets(sequences) } else { Vec::new() };
        let capacity = capacity(on_gpu, max_rows, config.vocab_size);
        let prepare = || {
            let kernels = processor.kernels(setup)?;
            let in_16_bits = 2.0 * plan.parameters();
            let linears = Stacked::all(plan)?;
            if on_gpu {
                let workload = problems::workload(&linears, config, setup, capacity.logits, options.offload_bytes > 0);
                let tuning = tune(processor, &*kernels, &workload, &options.tuning)?;
                tuning.ensure_usable()?;
                tuning.log(&options.tuning);
                kernels.use_backends(tuning.backends());
            }
            let weights = Weights::load(&*kernels, &*source, config, linears, precision.fp8_cache)?;
            let (bytes, share) = (weights.bytes, weights.bytes as f64 / in_16_bits);
            tracing::info!("the weights take {} ({bytes} bytes), {share:.3} of their 16-bit size", size(bytes as f64));
            let decoder = Decoder::new(kernels, weights, config, &grouping, capacity)?;
            // The simulator takes no memory for its work, and a real model's largest step would take it hours.
            if on_gpu && !processor.is_simulated() {
                rehearse(&decoder, &buckets(sequences))?;
            }
            Ok(decoder)
        };
        let mut decoder = prepare().map_err(|error| memory.explain(error))?;

        let block_bytes = decoder.block_bytes() as u64;
        let blocks = groups.count() * memory.pool_blocks(groups.count() as u64 * block_bytes)?;
        let host_slots = (options.offload_bytes / block_bytes) as usize;
        let cache = CacheShape { blocks, block_size, groups, host_slots };
        let sequences = sequences.min(options.sequences(cache));
        let buckets = buckets(sequences);
        if on_gpu {
            tracing::info!("up to {sequences} sequences run at once");
        }
        let mut finish = || {
            decoder.resize_pool(blocks, host_slots)?;
            buckets.iter().try_for_each(|&rows| decoder.record(&Batch::blank(rows)))?;
            Ok(decoder.kernels().finish()?)
        };
        finish().map_err(|error| memory.explain(error))?;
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

/// Runs the largest step, each graph's, and one for each choice of kernels, so that the driver and cuBLAS have taken
/// all the memory they will, and no request waits for a kernel to load.
fn rehearse(decoder: &Decoder, buckets: &[usize]) -> Result<()> {
    let Capacity { pass, logits, .. } = decoder.capacity();
    let up_to = |most: usize| ROW_BUCKETS.into_iter().filter(move |&rows| rows < most).chain([most]);
    for rows in buckets.iter().copied().chain(up_to(pass)) {
        decoder.forward(&Batch::blank(rows), 0)?;
    }
    let sampling = &Sampling::greedy();
    let choice = Choice::Sample { sampling, mask: None, seed: 0, position: 0, prompt: &[], output: &[] };
    for rows in up_to(logits) {
        decoder.kernels().choose(&vec![choice; rows], rows, &|picks| decoder.logits(picks))?;
        decoder.kernels().chosen()?;
    }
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
