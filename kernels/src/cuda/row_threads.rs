//! How many threads a kernel gets that has one block for each row.

use candle_core::{Result, bail};

/// As in `cuda/rowwise.cuh`.
const TURNS: usize = 4;
const MAX_THREADS: usize = 1024;
/// What a block keeps in registers.
pub const MAX_NORM_WIDTH: usize = 4 * TURNS * MAX_THREADS;
/// Up to this many rows, large blocks finish soonest. Above it, small ones let more rows run at once.
const FEW_ROWS: usize = 64;

pub fn expect_aligned_rows(width: usize) -> Result<()> {
    if !width.is_multiple_of(8) {
        bail!("a layer is {width} wide; on a GPU, widths must be multiples of 8");
    }
    Ok(())
}

/// The block size of a kernel whose threads move 4 values of a row at a time.
pub fn row_threads(width: usize) -> Result<usize> {
    expect_aligned_rows(width)?;
    Ok((width / 4).min(MAX_THREADS))
}

/// The block size of a kernel that keeps a row in registers.
pub fn threads_in_turns(rows: usize, width: usize) -> Result<usize> {
    let most = row_threads(width)?;
    Ok(if rows <= FEW_ROWS { most } else { most.min(width.div_ceil(4 * TURNS)) })
}
