//! The CPU kernels, on plain slices.
//!
//! Their words for the layout of a matrix, from small to large:
//! - A *tile* is 16 inputs by 16 outputs, and its *depth* is its index along the inputs.
//! - A *panel* is the tiles of 16 outputs, over all inputs.
//! - A *strip* is two panels, and is what one task multiplies by.
//! - A *pass* multiplies a strip by as many rows as fit in registers.

mod attention;
mod cache_write;
mod compression;
mod encoding;
mod experts;
mod gate;
mod guesses;
mod isa;
mod kernels;
mod lanes;
mod latent;
mod linear;
mod lora;
pub(crate) mod math;
mod memory;
mod offload;
mod paging;
mod per_layer;
mod pool;
mod prefetch;
mod product;
mod recurrent;
mod rotary;
mod routing;
mod rowwise;
mod sample;
mod shares;
mod state;
mod streams;
mod tile;

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{Result, bail};

pub use isa::Isa;
pub use kernels::CpuKernels;

pub struct Cpu {
    isa: Isa,
    /// A model and its draft take turns on one.
    pool: Arc<pool::Pool>,
    /// Working memory that one operation's threads share.
    scratch: RefCell<memory::Scratch>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        // Every `unsafe` call into SIMD code rests on this check.
        if !isa.is_supported() {
            bail!("this CPU does not have the {isa} instruction set");
        }
        Ok(Self { isa, pool: Arc::new(pool::Pool::new(threads)?), scratch: RefCell::default() })
    }

    fn sibling(&self) -> Self {
        Self { isa: self.isa, pool: Arc::clone(&self.pool), scratch: RefCell::default() }
    }
}
