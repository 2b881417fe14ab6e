//! The scales that a checkpoint was calibrated with for an FP8 cache.

use anyhow::{Result, ensure};
use paceline_kernels::CacheScales;

use crate::checkpoint::Checkpoint;

pub fn read(checkpoint: &Checkpoint, attention: &str) -> Result<CacheScales> {
    Ok(CacheScales { key: scale(checkpoint, attention, 'k')?, value: scale(checkpoint, attention, 'v')? })
}

fn scale(checkpoint: &Checkpoint, attention: &str, kind: char) -> Result<f32> {
    let spellings = [
        // compressed-tensors and AutoFP8.
        format!("{kind}_scale"),
        // What vLLM saves.
        format!("attn.{kind}_scale"),
        // ModelOpt.
        format!("{kind}_proj.{kind}_scale"),
        // Older files: one scale for both, or those of the projections' outputs.
        "kv_scale".into(),
        "attn.kv_scale".into(),
        format!("{kind}_proj.output_scale"),
    ];
    let mut names = spellings.iter().map(|spelling| format!("{attention}.{spelling}"));
    let Some(name) = names.find(|name| checkpoint.has(name)) else { return Ok(1.0) };
    let stored = checkpoint.stored(&name)?;
    let scales = stored.finite_floats(0..stored.count())?;
    // A file may have one for each head. The largest clips no head, and E4M3's relative error does not depend on it.
    let largest = scales.into_iter().reduce(f32::max).unwrap_or(0.0);
    ensure!(
        largest >= f32::MIN_POSITIVE,
        "{stored} is {largest}, but an FP8 cache needs a scale above 0; serve this checkpoint without --kv-cache-dtype fp8"
    );
    Ok(largest)
}
