//! Aligned allocations inside candle tensors, and their contents as slices.

use std::ops::Deref;

use candle_core::{CpuStorage, DType, Device, Error, Layout, Result, Storage, Tensor, bail};

use super::tile::{Element, with_element};

const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    /// For memory that fills gradually, and should count only as far as it has.
    Small,
    /// For memory that every step reads whole: fewer TLB misses, and fewer faults at load.
    Huge,
}

/// A flat, page-aligned tensor of zeros that the operating system backs only where it is touched.
pub fn zeroed(dtype: DType, len: usize, pages: Pages) -> Result<Tensor> {
    let alignment = if pages == Pages::Huge { 2 << 20 } else { 4096 };
    with_element!(dtype, W => {
        let padded_len = len.saturating_add(alignment / size_of::<W>());
        let Ok(mut values) = bytemuck::try_zeroed_vec::<W>(padded_len) else {
            bail!("cannot allocate {:.1} GB of memory", len as f64 * size_of::<W>() as f64 / 1e9);
        };
        let start = values.as_ptr().align_offset(alignment);
        advise(bytemuck::cast_slice_mut(&mut values[start..start + len]), pages);
        Tensor::from_vec(values, padded_len, &Device::Cpu)?.narrow(0, start, len)
    })
}

#[cfg(target_os = "linux")]
fn advise(memory: &mut [u8], pages: Pages) {
    let advice = if pages == Pages::Huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: the range is ours, and this advice does not change its contents. A refusal is harmless.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), advice) };
}

#[cfg(not(target_os = "linux"))]
fn advise(_memory: &mut [u8], _pages: Pages) {}

fn extent(layout: &Layout) -> Result<std::ops::Range<usize>> {
    let (start, end) = layout.contiguous_offsets().ok_or_else(|| Error::msg("kernels take contiguous tensors"))?;
    Ok(start..end)
}

pub fn view<'a, W: Element>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [W]> {
    Ok(&storage.as_slice()?[extent(layout)?])
}

pub fn view_mut<'a, W: Element>(storage: &'a mut CpuStorage, layout: &Layout) -> Result<&'a mut [W]> {
    let Some(values) = W::values_mut(storage) else { bail!("expected a tensor of {:?}", W::DTYPE) };
    Ok(&mut values[extent(layout)?])
}

/// Read access to a tensor beyond the three that a candle op is handed.
pub struct Borrowed<'a> {
    storage: Box<dyn Deref<Target = Storage> + 'a>,
    layout: &'a Layout,
}

impl<'a> Borrowed<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self { storage: Box::new(storage), layout }
    }

    pub fn values<W: Element>(&self) -> Result<&[W]> {
        let Storage::Cpu(storage) = &**self.storage else { bail!("expected a tensor on the CPU") };
        view(storage, self.layout)
    }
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
}
