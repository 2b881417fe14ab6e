//! What the kernels of `cuda/pipeline.cuh` need of the host.

use bytemuck::{Pod, Zeroable};
use candle_core::Result;
use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::sys;

use super::address::Address;
use super::device::CudaGpu;
use super::driver_version;

pub const PIPELINE_BLOCK: [usize; 3] = [384, 1, 1];
pub const PIPELINE_BYTES: usize = 227 << 10;
/// As in `cuda/wgmma.cuh`.
const PANEL_ROW_BYTES: u32 = 128;

/// Drivers up to this CUDA set a bit in the maps of small tensors that NVIDIA's own libraries clear.
const LAST_FLAWED_DRIVER: u32 = 13010;
const SMALL_TENSOR_BYTES: usize = 128 << 10;
const FLAWED_BIT: u64 = 1 << 21;

/// No later GPU has `wgmma`.
pub fn has_wgmma(gpu: &CudaGpu) -> bool {
    gpu.architecture == 90 && gpu.shared_bytes >= PIPELINE_BYTES
}

/// Tells TMA how to copy some rows of a matrix into a panel.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct TensorMap([u64; 16]);

/// Of bytes or of 16-bit values, with no gaps between its rows.
pub struct DenseMatrix {
    pub start: Address,
    pub rows: usize,
    pub columns: usize,
    pub element_bytes: usize,
}

impl TensorMap {
    pub fn new(gpu: &CudaGpu, matrix: DenseMatrix, box_rows: usize) -> Result<Self> {
        let DenseMatrix { start, rows, columns, element_bytes } = matrix;
        let data_type = match element_bytes {
            1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        };
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        gpu.bound_stream()?;
        // SAFETY: the arrays have the lengths of a matrix's, and the driver writes only the map.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &raw mut map,
                data_type,
                2,
                start as _,
                [columns as u64, rows as u64].as_ptr(),
                [(columns * element_bytes) as u64].as_ptr(),
                [PANEL_ROW_BYTES / element_bytes as u32, box_rows as u32].as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().w()?;
        if rows * columns * element_bytes < SMALL_TENSOR_BYTES && driver_version::newest_cuda()? <= LAST_FLAWED_DRIVER {
            map.opaque[1] &= !FLAWED_BIT;
        }
        Ok(Self(map.opaque))
    }
}
