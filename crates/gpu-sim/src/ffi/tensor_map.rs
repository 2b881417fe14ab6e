//! The descriptions of tensors that TMA takes.

use super::query;
use crate::TensorMap;
use crate::tensor_map::{MAX_RANK, TENSOR_MAP_BYTES};

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    out: *mut [u8; TENSOR_MAP_BYTES],
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    element_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    filling: u32,
) -> u32 {
    query("cuTensorMapEncodeTiled", |config| {
        let rank = rank as usize;
        ensure!(config.arch >= 90, NotSupported, "a tensor map needs sm_90, and the device is sm_{}", config.arch);
        ensure!(!out.is_null() && out.addr().is_multiple_of(64), InvalidValue, "a tensor map is not aligned to 64");
        ensure!((1..=MAX_RANK).contains(&rank), InvalidValue, "a tensor map of rank {rank}");
        let has_null = sizes.is_null() || strides.is_null() || box_sizes.is_null() || element_strides.is_null();
        ensure!(!has_null, InvalidValue, "an array of a tensor map is null");
        ensure!(l2_promotion <= 3 && filling <= 1, InvalidValue, "L2 promotion {l2_promotion} or filling {filling}");
        // SAFETY: the caller gives arrays of these lengths.
        let (sizes, strides, box_sizes, element_strides) = unsafe {
            use std::slice::from_raw_parts as array;
            (array(sizes, rank), array(strides, rank - 1), array(box_sizes, rank), array(element_strides, rank))
        };
        let is_dense = interleave == 0 && element_strides.iter().all(|&stride| stride == 1);
        ensure!(is_dense, NotSupported, "interleaved tensors and strides of elements are not implemented");
        let map = TensorMap {
            address,
            data_type,
            sizes: sizes.to_vec(),
            strides: strides.to_vec(),
            box_sizes: box_sizes.iter().map(|&size| size.into()).collect(),
            swizzle,
            fills_with_nan: filling == 1,
        };
        // SAFETY: the caller gives room for a map.
        map.encode().map(|bytes| unsafe { out.write(bytes) })
    })
}
