//! What `cuTensorMapEncodeTiled` tells TMA about a tensor. The 128 bytes are opaque, so this layout is our own.

use crate::Result;
use crate::number::{Float, little_endian};

pub const TENSOR_MAP_BYTES: usize = 128;
pub const MAX_RANK: usize = 5;
const MARK: u64 = 0x7061_6d72_6f73_6e74;

/// `CUtensorMapDataType` in its order, as far as it is simulated: the name, the bytes, and the float that it is.
pub const DATA_TYPES: [(&str, u64, Option<Float>); 10] = [
    ("UINT8", 1, None),
    ("UINT16", 2, None),
    ("UINT32", 4, None),
    ("INT32", 4, None),
    ("UINT64", 8, None),
    ("INT64", 8, None),
    ("FLOAT16", 2, Some(Float::F16)),
    ("FLOAT32", 4, Some(Float::F32)),
    ("FLOAT64", 8, Some(Float::F64)),
    ("BFLOAT16", 2, Some(Float::BF16)),
];

/// Dimensions are innermost first, and enums have the numbers of `cuda.h`.
#[derive(Clone, Debug)]
pub struct TensorMap {
    pub address: u64,
    pub data_type: u32,
    pub sizes: Vec<u64>,
    /// In bytes, for all dimensions but the first.
    pub strides: Vec<u64>,
    pub box_sizes: Vec<u64>,
    pub swizzle: u32,
    pub fills_with_nan: bool,
}

/// Moves a 16-byte chunk within its `span` of bytes, by the number of its 128-byte line in shared memory.
pub fn swizzled(address: usize, span: usize) -> usize {
    address ^ (address >> 3 & (span - 16))
}

impl TensorMap {
    pub fn element_bytes(&self) -> u64 {
        DATA_TYPES[self.data_type as usize].1
    }

    /// The bytes within which chunks trade places. 16 leaves them in order.
    pub fn span(&self) -> usize {
        16 << self.swizzle
    }

    /// The element that stands for those outside the tensor.
    pub fn filling(&self) -> u64 {
        let float = DATA_TYPES[self.data_type as usize].2.filter(|_| self.fills_with_nan);
        float.map_or(0, |float| float.sign_bit() - 1)
    }

    fn check(&self) -> Result {
        let Self { address, data_type, sizes, strides, box_sizes, swizzle, .. } = self;
        ensure!((*data_type as usize) < DATA_TYPES.len(), NotSupported, "tensor data type {data_type}");
        ensure!(*swizzle <= 3, NotSupported, "tensor swizzle {swizzle}");
        let rank = sizes.len();
        let agree = (1..=MAX_RANK).contains(&rank) && box_sizes.len() == rank && strides.len() == rank - 1;
        ensure!(agree, InvalidValue, "a tensor map of rank {rank}");
        ensure!(address.is_multiple_of(16), InvalidValue, "a tensor at {address:#x}, which is no multiple of 16");
        ensure!(sizes.iter().all(|size| (1..=1 << 32).contains(size)), InvalidValue, "a tensor of {sizes:?}");
        let are_aligned = strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40);
        ensure!(are_aligned, InvalidValue, "a tensor with strides of {strides:?} bytes");
        ensure!(box_sizes.iter().all(|size| (1..=256).contains(size)), InvalidValue, "a box of {box_sizes:?}");
        let row_bytes = (box_sizes[0] * self.element_bytes()) as usize;
        let fits = row_bytes.is_multiple_of(16) && (*swizzle == 0 || row_bytes <= self.span());
        ensure!(fits, InvalidValue, "a box with rows of {row_bytes} bytes and swizzle {swizzle}");
        ensure!(*swizzle == 0 || row_bytes == self.span(), NotSupported, "a box that is narrower than its swizzle");
        ensure!(!self.fills_with_nan || self.filling() != 0, InvalidValue, "a tensor of integers has no NaN");
        Ok(())
    }

    /// The second word stays 0, since programs clear one of its bits to work around some drivers.
    pub fn encode(&self) -> Result<[u8; TENSOR_MAP_BYTES]> {
        self.check()?;
        let mut words = [0; TENSOR_MAP_BYTES / 8];
        let kind = [self.sizes.len() as u8, self.data_type as u8, self.swizzle as u8, self.fills_with_nan.into()];
        words[..4].copy_from_slice(&[self.address, 0, MARK, little_endian(&kind)]);
        for (word, (size, box_size)) in words[4..].iter_mut().zip(self.sizes.iter().zip(&self.box_sizes)) {
            *word = size << 16 | box_size;
        }
        words[4 + MAX_RANK..][..self.strides.len()].copy_from_slice(&self.strides);
        Ok(std::array::from_fn(|index| words[index / 8].to_le_bytes()[index % 8]))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let words: Vec<u64> = bytes.chunks(8).map(little_endian).collect();
        ensure!(words[2] == MARK, IllegalInstruction, "illegal operand: a tensor map that the driver did not encode");
        let [rank, data_type, swizzle, fills_with_nan, ..] = words[3].to_le_bytes();
        let dimensions = &words[4..][..rank.into()];
        Ok(Self {
            address: words[0],
            data_type: data_type.into(),
            sizes: dimensions.iter().map(|word| word >> 16).collect(),
            strides: words[4 + MAX_RANK..][..dimensions.len() - 1].to_vec(),
            box_sizes: dimensions.iter().map(|word| word & 0xffff).collect(),
            swizzle: swizzle.into(),
            fills_with_nan: fills_with_nan != 0,
        })
    }
}
