//! Times candle-transformers' plain generation loop on the CPU, for a Llama-architecture folder.
//!
//! docs/performance.md has the command, which also optimises that crate.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig};
use clap::Parser;
use paceline_core::read_text_file;

/// A name, the prompt's tokens, and the tokens that are decoded after the first: the loads of `bench/race.py`.
const LOADS: [(&str, usize, usize); 3] =
    [("prompt, 1 user", 512, 0), ("decode, 1 user", 16, 127), ("decode, 1 user at depth", 2048, 63)];

#[derive(Parser)]
struct Flags {
    folder: PathBuf,
    /// candle has no bf16 matmul for CPUs
    #[arg(long, value_delimiter = ',', default_value = "f32,f16")]
    dtype: Vec<DType>,
    #[arg(long, default_value = "3")]
    rounds: std::num::NonZeroUsize,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let config: LlamaConfig = serde_json::from_str(&read_text_file(&flags.folder.join("config.json"))?)?;
    let config = config.into_config(false);
    for dtype in flags.dtype {
        let model = load(&flags.folder, &config, dtype)?;
        tokens_per_second(&model, &config, dtype, 16, 4)?;
        for (name, prompt, decoded) in
            LOADS.into_iter().filter(|load| load.1 + load.2 <= config.max_position_embeddings)
        {
            let rates = (0..flags.rounds.get()).map(|_| tokens_per_second(&model, &config, dtype, prompt, decoded));
            let mut rates = rates.collect::<Result<Vec<f64>>>()?;
            rates.sort_by(f64::total_cmp);
            println!("{name:24} candle-transformers {:7.1} tok/s   ({})", rates[rates.len() / 2], dtype.as_str());
        }
    }
    Ok(())
}

fn load(folder: &Path, config: &Config, dtype: DType) -> Result<Llama> {
    let mut tensors = std::collections::HashMap::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            tensors.extend(
                candle_core::safetensors::load(&path, &Device::Cpu).with_context(|| path.display().to_string())?,
            );
        }
    }
    ensure!(!tensors.is_empty(), "{} has no .safetensors file", folder.display());
    Ok(Llama::load(VarBuilder::from_tensors(tensors, dtype, &Device::Cpu), config)?)
}

/// Of the decoding, or of the prompt if nothing is decoded.
fn tokens_per_second(model: &Llama, config: &Config, dtype: DType, prompt: usize, decoded: usize) -> Result<f64> {
    let mut cache = Cache::new(true, dtype, config, &Device::Cpu)?;
    let mut next = |input: &[u32], position| -> Result<u32> {
        let logits = model.forward(&Tensor::new(input, &Device::Cpu)?.unsqueeze(0)?, position, &mut cache)?;
        Ok(logits.squeeze(0)?.argmax(0)?.to_scalar()?)
    };
    let ids: Vec<u32> =
        (0..prompt).map(|position| (1000 + 37 * position) % config.vocab_size).map(|id| id as u32).collect();
    let started = Instant::now();
    let first = next(&ids, 0)?;
    let prompt_time = started.elapsed();
    let started = Instant::now();
    (prompt..prompt + decoded).try_fold(first, |token, position| next(&[token], position))?;
    Ok(if decoded == 0 {
        prompt as f64 / prompt_time.as_secs_f64()
    } else {
        decoded as f64 / started.elapsed().as_secs_f64()
    })
}
