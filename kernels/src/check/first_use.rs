//! Kernels that only some models use are checked when a model first asks for them.
#![allow(dead_code)]

use std::cell::{Cell, RefCell};

use candle_core::{Result, bail};

use super::{Comparison, Pair, experts, offload, quantised};
use crate::{Processor, Setup};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extra {
    Fp8,
    Int4,
    Experts,
    Offload,
}

thread_local! {
    static CHECKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs a check, whose own use of a kernel must not start another.
pub fn checking<T>(check: impl FnOnce() -> T) -> T {
    let was_checking = CHECKING.replace(true);
    let outcome = check();
    CHECKING.set(was_checking);
    outcome
}

pub struct FirstUse {
    processor: Processor,
    setup: Setup,
    verified: RefCell<Vec<Extra>>,
}

impl FirstUse {
    pub fn new(processor: Processor, setup: Setup) -> Self {
        Self { processor, setup, verified: RefCell::default() }
    }

    pub fn verify(&self, extra: Extra) -> Result<()> {
        if CHECKING.get() || self.verified.borrow().contains(&extra) {
            return Ok(());
        }
        let comparisons = checking(|| self.compare(extra))?;
        if let Some(Comparison { kernel, case, error, tolerance }) = comparisons.iter().find(|found| !found.passed()) {
            bail!(
                "on {}, the kernel for {kernel} differs from the CPU's by {error:.1e} where {tolerance:.1e} is allowed \
                 ({case}), so replies would be wrong; `paceline check` shows all kernels, and --device cpu works",
                self.processor
            );
        }
        self.verified.borrow_mut().push(extra);
        Ok(())
    }

    fn compare(&self, extra: Extra) -> Result<Vec<Comparison>> {
        let mut pair = Pair::new(&self.processor, self.setup)?;
        match extra {
            Extra::Fp8 => quantised::compare_briefly(&mut pair, quantised::FP8_BLOCKS)?,
            Extra::Int4 => quantised::compare_briefly(&mut pair, quantised::INT4_ZEROS)?,
            Extra::Experts => experts::compare_briefly(&mut pair)?,
            Extra::Offload => offload::compare(&mut pair, 96, 3, 7)?,
        }
        Ok(pair.comparisons)
    }
}
