//! The ways to run an operation, and which of them a call takes.
//!
//! To add a candidate, put its kernels in `cuda/` and their module in `cuda/modules`, implement [`Candidate`], and list
//! it in its operation's [`Op::CANDIDATES`] and in [`crate::Operation::candidates`]. It is then checked and timed
//! at the start like the others.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{Error, Result};

use super::device::CudaGpu;
use super::launch::Kernel;
use super::split_k::SplitKWorkspace;
use crate::{Backends, Setup, Shape};

/// An operation that has candidates.
pub trait Op: Sized + 'static {
    type Shape: Copy;
    /// What the caller must know of a candidate before it can make a call.
    type Requirements;
    type Call<'a>;

    /// In any order: [`crate::Operation::candidates`] has the order of preference.
    const CANDIDATES: &[&dyn Candidate<Self>];

    fn describe(shape: Self::Shape) -> Shape;
}

/// One way to run an operation. The names of its kernels contain its own, so that a profile shows which one ran.
pub trait Candidate<O: Op> {
    fn name(&self) -> &'static str;

    /// The answer must be the same for all rows of a bucket, and must not load a module, which the driver may refuse.
    fn supports(&self, context: &Context, shape: O::Shape, rows: usize) -> bool;

    fn requirements(&self, context: &Context, shape: O::Shape) -> Result<O::Requirements>;

    fn launch(&self, context: &Context, call: &O::Call<'_>) -> Result<()>;
}

/// What all operations share.
pub struct Context {
    pub gpu: Arc<CudaGpu>,
    pub setup: Setup,
    pub backends: RefCell<Backends>,
    pub split_k: SplitKWorkspace,
}

impl Context {
    pub fn new(gpu: Arc<CudaGpu>, setup: Setup) -> Result<Self> {
        Ok(Self { split_k: SplitKWorkspace::new(&gpu)?, gpu, setup, backends: RefCell::default() })
    }

    pub fn kernel(&self, module: &'static str, name: &str) -> Result<Kernel<'_>> {
        Kernel::load(&self.gpu, module, self.setup.dtype, name)
    }

    pub fn candidates<O: Op>(&self, shape: O::Shape, rows: usize) -> Vec<&'static str> {
        let names = O::describe(shape).operation().candidates().into_iter();
        names.filter(|name| self.supporting::<O>(name, shape, rows).is_some()).collect()
    }

    pub fn choose<O: Op>(&self, shape: O::Shape, rows: usize) -> Result<&'static dyn Candidate<O>> {
        self.choose_among(shape, rows, |_| true)
    }

    pub fn choose_among<O: Op>(
        &self,
        shape: O::Shape,
        rows: usize,
        suits: impl Fn(&dyn Candidate<O>) -> bool,
    ) -> Result<&'static dyn Candidate<O>> {
        let backends = self.backends.borrow();
        let described = O::describe(shape);
        let mut supporting =
            backends.preferences(described, rows).filter_map(|name| self.supporting(name, shape, rows));
        let none = || Error::msg(format!("no candidate is left for {} with {rows} rows", described.operation()));
        supporting.find(|&candidate| suits(candidate)).ok_or_else(none)
    }

    fn supporting<O: Op>(&self, name: &str, shape: O::Shape, rows: usize) -> Option<&'static dyn Candidate<O>> {
        O::CANDIDATES
            .iter()
            .copied()
            .find(|candidate| candidate.name() == name && candidate.supports(self, shape, rows))
    }
}
