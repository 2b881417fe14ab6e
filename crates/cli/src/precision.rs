//! The flags that say how many bits weights, keys and values take.

use clap::{Args, ValueEnum};
use paceline_models::{DType, Precision};

#[derive(Args)]
pub struct PrecisionFlags {
    /// The type of the weights and the KV cache; auto keeps the checkpoint's
    #[arg(long, default_value = "auto", ignore_case = true)]
    dtype: FloatType,
}

#[derive(Clone, Copy, ValueEnum)]
enum FloatType {
    Auto,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(aliases = ["f16", "fp16", "half"])]
    Float16,
    #[value(aliases = ["f32", "fp32", "float"])]
    Float32,
}

impl PrecisionFlags {
    pub fn precision(&self) -> Precision {
        let dtype = match self.dtype {
            FloatType::Auto => None,
            FloatType::Bfloat16 => Some(DType::BF16),
            FloatType::Float16 => Some(DType::F16),
            FloatType::Float32 => Some(DType::F32),
        };
        Precision { dtype }
    }
}
