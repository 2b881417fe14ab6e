//! Weights for any `config.json`, to time a model's shape without its files.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use paceline_kernels::MatrixSource;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::ModelConfig;
use crate::weights::TensorSource;

/// Each row is a window into one run of noise, which is much quicker than drawing billions of numbers.
const WINDOWS: usize = 1 << 20;
/// Uniform up to this gives the standard deviation of 0.02 that models are initialised with.
const LARGEST: f32 = 0.0346;

pub struct RandomWeights {
    noise: Tensor,
}

struct Windows {
    noise: Tensor,
    name: String,
    shape: (usize, usize),
}

impl RandomWeights {
    pub fn new(config: &ModelConfig) -> Result<Self> {
        let widest = config.hidden_size.max(config.intermediate_size).max(config.heads.query_width());
        let mut rng = StdRng::seed_from_u64(0);
        let noise = (0..WINDOWS + widest).map(|_| rng.random_range(-LARGEST..LARGEST));
        Ok(Self { noise: Tensor::from_iter(noise, &Device::Cpu)?.to_dtype(config.dtype)? })
    }
}

impl TensorSource for RandomWeights {
    fn dtype(&self, config: &ModelConfig) -> Result<DType> {
        Ok(config.dtype)
    }

    fn has(&self, _name: &str) -> bool {
        false
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<Box<dyn MatrixSource>> {
        Ok(match *shape {
            [rows, columns] => {
                Box::new(Windows { noise: self.noise.clone(), name: name.into(), shape: (rows, columns) })
            }
            // Norms of 1 and biases of 0 keep activations at their usual size.
            _ => Box::new(Tensor::full(f32::from(name.ends_with("weight")), (shape[0], 1), &Device::Cpu)?),
        })
    }
}

impl MatrixSource for Windows {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read(&self, rows: Range<usize>) -> candle_core::Result<Tensor> {
        let window = |row: usize| {
            let mut hasher = DefaultHasher::new();
            (&self.name, row).hash(&mut hasher);
            self.noise.narrow(0, hasher.finish() as usize % WINDOWS, self.shape.1)
        };
        let windows = rows.clone().map(window).collect::<candle_core::Result<Vec<_>>>()?;
        Tensor::cat(&windows, 0)?.reshape((rows.len(), self.shape.1))
    }
}
