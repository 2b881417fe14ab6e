//! From candle's tensors to the addresses that kernels take.

use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::cuda_backend::cudarc::driver::{CudaSlice, DevicePtr};
use candle_core::{DType, Device, Result, Storage, Tensor, bail};

use crate::kernels::expect_shape;

/// A pointer to device memory; 0 for none.
pub type Address = u64;

/// The widest load of a kernel.
pub const ALIGNMENT: Address = 16;

/// Where a tensor starts. An error if it has another type or shape.
pub fn address(tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<Address> {
    expect_shape(tensor, dtype, shape)?;
    let (start, _) = extent(tensor)?;
    if !start.is_multiple_of(ALIGNMENT) {
        bail!("{tensor:?} does not start at a multiple of {ALIGNMENT} bytes");
    }
    Ok(start)
}

/// Whether a matrix's allocation goes on for `rows` from its first.
pub fn has_room_for_rows(matrix: &Tensor, rows: usize) -> Result<bool> {
    let (_, values) = extent(matrix)?;
    Ok(values >= rows * matrix.dim(1)?)
}

/// Where a tensor starts, and how many values its allocation has from there on.
fn extent(tensor: &Tensor) -> Result<(Address, usize)> {
    fn after<T>(values: &CudaSlice<T>, offset: usize) -> (Address, usize) {
        (values.device_ptr(values.stream()).0 + (offset * size_of::<T>()) as Address, values.len() - offset)
    }
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("a CUDA kernel cannot use {tensor:?}") };
    Ok(match &storage.slice {
        CudaStorageSlice::BF16(values) => after(values, layout.start_offset()),
        CudaStorageSlice::F16(values) => after(values, layout.start_offset()),
        CudaStorageSlice::F32(values) => after(values, layout.start_offset()),
        CudaStorageSlice::U8(values) => after(values, layout.start_offset()),
        CudaStorageSlice::U32(values) => after(values, layout.start_offset()),
        _ => bail!("there are no kernels for {:?}", tensor.dtype()),
    })
}

/// For memory that is written before it is read, which the simulator can then check.
pub fn uninitialised(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    // SAFETY: any bits are a valid number, and the host never maps this memory.
    unsafe { Tensor::empty(shape, dtype, device) }
}
