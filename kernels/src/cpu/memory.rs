//! Aligned allocations inside candle tensors, and their contents as slices.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{
    CpuStorage, DType, Device, Error, InplaceOp1, Layout, Result, Storage, StorageRef, Tensor, WithDType, bail,
};
use half::{bf16, f16};

use super::tile::{F32x16, LANES, with_element};
use crate::kernels::expect_shape;

const CACHE_LINE: usize = 64;
const SMALL_PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    /// For memory that fills gradually, and should count only as far as it has.
    Small,
    /// For memory that every step reads whole: fewer TLB misses, and fewer faults at load.
    Huge,
}

/// What a CPU tensor can hold.
pub trait Plain: WithDType + bytemuck::Pod {
    fn values_mut(storage: &mut CpuStorage) -> Option<&mut [Self]>;
}

macro_rules! plain {
    ($($type:ty: $variant:ident),+) => {
        $(impl Plain for $type {
            fn values_mut(storage: &mut CpuStorage) -> Option<&mut [Self]> {
                if let CpuStorage::$variant(values) = storage { Some(values) } else { None }
            }
        })+
    };
}

plain!(u8: U8, bf16: BF16, f16: F16, f32: F32);

pub fn buffer(dtype: DType, len: usize) -> Result<Tensor> {
    with_element!(dtype, W => zeroed::<W>(len, Pages::Small))
}

/// A flat, page-aligned tensor of zeros that the operating system backs only where it is touched.
pub fn zeroed<W: Plain>(len: usize, pages: Pages) -> Result<Tensor> {
    let alignment = if pages == Pages::Huge { HUGE_PAGE } else { SMALL_PAGE };
    let padded_len = len.saturating_add(alignment / size_of::<W>());
    let Ok(mut values) = bytemuck::try_zeroed_vec::<W>(padded_len) else {
        bail!("cannot allocate {:.1} GB of memory", len as f64 * size_of::<W>() as f64 / 1e9);
    };
    let start = values.as_ptr().align_offset(alignment);
    advise(bytemuck::cast_slice_mut(&mut values[start..start + len]), pages);
    Tensor::from_vec(values, padded_len, &Device::Cpu)?.narrow(0, start, len)
}

/// Zeros in huge pages, for one of many pools that fill side by side. The first touch of such a page takes milliseconds,
/// so each pool starts at another place in its first one. Otherwise one step would touch a new page of every layer.
pub fn staggered(len: usize) -> Result<Tensor> {
    static POOLS: AtomicUsize = AtomicUsize::new(0);
    // The golden section of a huge page spreads any number of pools evenly.
    let start = POOLS.fetch_add(1, Ordering::Relaxed).wrapping_mul(317 * SMALL_PAGE) % HUGE_PAGE;
    zeroed::<u8>(len.saturating_add(start), Pages::Huge)?.narrow(0, start, len)
}

#[cfg(target_os = "linux")]
fn advise(memory: &mut [u8], pages: Pages) {
    let advice = if pages == Pages::Huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: the range is ours, and this advice does not change its contents. A refusal is harmless.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), advice) };
}

#[cfg(not(target_os = "linux"))]
fn advise(_memory: &mut [u8], _pages: Pages) {}

/// A tensor's values, for as long as this lives.
pub struct Values<'a, W> {
    storage: StorageRef<'a>,
    extent: Range<usize>,
    element: PhantomData<W>,
}

pub fn read<'a, W: Plain>(tensor: &'a Tensor, shape: &[usize]) -> Result<Values<'a, W>> {
    expect_on_cpu::<W>(tensor, shape)?;
    let (storage, layout) = tensor.storage_and_layout();
    Ok(Values { storage, extent: extent(layout), element: PhantomData })
}

impl<W: Plain> Deref for Values<'_, W> {
    type Target = [W];

    fn deref(&self) -> &[W] {
        let Storage::Cpu(storage) = &*self.storage else { unreachable!("`read` has checked the device") };
        &storage.as_slice().expect("`read` has checked the type")[self.extent.clone()]
    }
}

/// Runs `body` on a tensor's values, as an in-place candle op.
pub fn write<W: Plain, R>(tensor: &Tensor, shape: &[usize], body: impl FnOnce(&mut [W]) -> R) -> Result<R> {
    expect_on_cpu::<W>(tensor, shape)?;
    let body = Cell::new(Some(body));
    let result = Cell::new(None);
    tensor.inplace_op1(&InPlace(&|storage, layout| {
        let values = W::values_mut(storage).zip(body.take());
        result.set(values.map(|(values, body)| body(&mut values[extent(layout)])));
    }))?;
    result.into_inner().ok_or_else(|| Error::msg("an in-place op did not run"))
}

struct InPlace<'a>(&'a dyn Fn(&mut CpuStorage, &Layout));

impl InplaceOp1 for InPlace<'_> {
    fn name(&self) -> &'static str {
        "paceline-kernel"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.0(storage, layout);
        Ok(())
    }
}

fn expect_on_cpu<W: Plain>(tensor: &Tensor, shape: &[usize]) -> Result<()> {
    if !tensor.device().is_cpu() {
        bail!("a CPU kernel cannot use {tensor:?}");
    }
    expect_shape(tensor, W::DTYPE, shape)
}

fn extent(layout: &Layout) -> Range<usize> {
    layout.start_offset()..layout.start_offset() + layout.shape().elem_count()
}

thread_local! {
    /// Working memory of one task.
    pub static THREAD_SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Working memory that grows to the largest size asked of it.
#[derive(Default)]
pub struct Scratch(Vec<f32>);

impl Scratch {
    /// `len` values with unspecified contents, starting on a cache line.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        let padded_len = len + CACHE_LINE / size_of::<f32>();
        if self.0.len() < padded_len {
            self.0 = vec![0.0; padded_len.next_power_of_two()];
        }
        let start = self.0.as_ptr().align_offset(CACHE_LINE);
        &mut self.0[start..start + len]
    }

    /// Parts of so many values each, which start on cache lines.
    #[inline(always)]
    pub fn take_parts<const PARTS: usize>(&mut self, lens: [usize; PARTS]) -> [&mut [f32]; PARTS] {
        let mut values = self.take(lens.iter().map(|len| len.next_multiple_of(LANES)).sum());
        lens.map(|len| &mut values.split_off_mut(..len.next_multiple_of(LANES)).expect("the lengths add up")[..len])
    }

    /// Parts of so many cache lines each.
    #[inline(always)]
    pub fn take_lines<const PARTS: usize>(&mut self, lens: [usize; PARTS]) -> [&mut [F32x16]; PARTS] {
        self.take_parts(lens.map(|len| len * LANES)).map(|part| part.as_chunks_mut().0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_reach_their_next_huge_page_at_different_times() {
        let start = |_| read::<u8>(&staggered(1).unwrap(), &[1]).unwrap().as_ptr() as usize % HUGE_PAGE;
        let mut starts = Vec::from_iter((0..32).map(start));
        starts.sort_unstable();
        assert!(starts.windows(8).all(|eight| eight[7] - eight[0] > HUGE_PAGE / 32), "{starts:?}");
    }
}
