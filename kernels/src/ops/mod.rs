//! Each operation's signature and shape checks, and its candle op.

mod attention;
mod linear;
mod rowwise;
mod sample;

use candle_core::{Result, Tensor, bail};

pub use linear::Write;
pub use sample::{Choice, Chosen};

fn expect_shape(what: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
    if tensor.dims() != shape {
        bail!("{what} has shape {:?}, not {shape:?}", tensor.dims());
    }
    Ok(())
}
