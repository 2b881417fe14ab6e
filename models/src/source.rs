//! Where a model's tensors come from: its files, or random numbers.

use anyhow::Result;
use candle_core::DType;
use paceline_kernels::{CacheScales, MatrixSource, QuantisedSource, Source};

use crate::module::Module;

/// Nothing large is read until the kernels ask for it.
pub trait TensorSource {
    /// The type of the matrices that are not quantised.
    fn dtype(&self) -> DType;

    fn has(&self, name: &str) -> bool;

    /// The matrix that is both the embedding and the head, if they are one.
    fn shared_table(&self) -> Result<Option<&'static str>>;

    /// As a matrix of one column.
    fn vector(&self, name: &str, len: usize) -> Result<Box<dyn MatrixSource>>;

    fn matrix(&self, module: &Module) -> Result<Weight>;

    /// What a layer's keys and values were calibrated to, for an FP8 cache.
    fn cache_scales(&self, _layer: usize) -> Result<CacheScales> {
        Ok(CacheScales::ONE)
    }

    /// Fails if a tensor that could change the results has not been asked for.
    fn check_nothing_is_left(&self) -> Result<()>;
}

pub enum Weight {
    Floats(Box<dyn MatrixSource>),
    Quantised(Box<dyn QuantisedSource>),
}

impl Weight {
    pub fn source(&self) -> Source<'_> {
        match self {
            Self::Floats(source) => Source::Floats(&**source),
            Self::Quantised(source) => Source::Quantised(&**source),
        }
    }
}
