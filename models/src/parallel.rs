//! Tensor parallelism: which part of each matrix a device holds, and the sum of the devices' partial results.

use std::ops::Range;

use candle_core::{Result, Tensor};

/// One device's place among those that share a model.
#[derive(Clone, Copy, Debug)]
pub struct TensorParallel {
    rank: usize,
    size: usize,
}

/// How a matrix is divided among devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Replicated,
    /// Column-parallel: each device computes some of the outputs.
    Outputs,
    /// Row-parallel: each device multiplies some of the inputs, and an all-reduce sums the results.
    Inputs,
}

/// The part of a matrix that one device holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

impl TensorParallel {
    /// A model on one device, which is the only arrangement that is served.
    pub const SINGLE: Self = Self { rank: 0, size: 1 };

    pub fn shard(self, split: Split, outputs: usize, inputs: usize) -> Shard {
        let part = |len: usize, is_split| match is_split {
            true => len * self.rank / self.size..len * (self.rank + 1) / self.size,
            false => 0..len,
        };
        Shard { outputs: part(outputs, split == Split::Outputs), inputs: part(inputs, split == Split::Inputs) }
    }

    /// Sums `partial` over all devices, in place. One device's result is already the sum.
    pub fn all_reduce(self, _partial: &Tensor) -> Result<()> {
        debug_assert_eq!(self.size, 1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_holds_its_share_of_the_split_side_and_all_of_the_other() {
        let second_of_four = TensorParallel { rank: 1, size: 4 };
        assert_eq!(second_of_four.shard(Split::Outputs, 8, 12), Shard { outputs: 2..4, inputs: 0..12 });
        assert_eq!(second_of_four.shard(Split::Inputs, 8, 12), Shard { outputs: 0..8, inputs: 3..6 });
        assert_eq!(second_of_four.shard(Split::Replicated, 8, 12), TensorParallel::SINGLE.shard(Split::Inputs, 8, 12));
    }
}
