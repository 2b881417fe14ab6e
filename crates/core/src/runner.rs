//! The interface between the engine and a model on a device.

use crate::{CacheShape, Step, StepOutput, TokenMask};

/// A failure after which the runner's KV cache cannot be trusted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RunnerError(pub String);

/// Runs steps on a device, in the order in which they were submitted.
///
/// Each step gets `submit`, `sample` and `wait`, in that order. A step is always sampled before the
/// next is submitted; with [`Runner::overlaps_steps`], the next is submitted before its `wait`, and
/// sampled after it.
pub trait Runner: Send {
    fn cache_shape(&self) -> CacheShape;

    /// Whether two steps should be in flight, so that the host prepares one while the other runs.
    fn overlaps_steps(&self) -> bool;

    /// Starts a step's forward pass.
    fn submit(&mut self, step: Step) -> Result<(), RunnerError>;

    /// Starts sampling the newest step, with one entry of `masks` for each of its rows. This is separate from `submit`
    /// because a mask depends on the previous step's token, which may not be known yet at that point.
    fn sample(&mut self, masks: &[Option<TokenMask>]) -> Result<(), RunnerError>;

    /// Blocks until the oldest step has finished on the device.
    fn wait(&mut self) -> Result<StepOutput, RunnerError>;
}
