//! INT4 weights, multiplied by 8-bit inputs with integer dot products. For 16 bits, a row of input becomes two: the
//! second has what rounding took off the first.
//!
//! A strip starts with a unit for each output. Then each group of inputs has a [`Header`] and a [`Block`] for every 32
//! of them. A header has a zero point and a scale, as a 12-bit multiple of the unit. That moves a weight by at most
//! 1/500 of the coarsest step in its row, and brings a group of 32 down to 4.5 bits a weight.
//!
//! A row's result is a running sum over the blocks in order, of integers that are exact, whatever the other rows.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod input;
mod portable;

use bytemuck::{cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};

use self::input::Piece;
use super::Shape;
use super::layout::{self, Input, Layout, Rows, Store};
use crate::cpu::Isa;
use crate::cpu::math::vector;
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::{STRIP, STRIP_WIDTH};
use crate::cpu::tile::{F32x16, LANES};
use crate::{Codes, Format};

/// The inputs of a block.
const DEPTH: usize = Format::ALIGNMENT;
/// A block is unpacked once for this many rows, whose sums stay in L1.
const PASS_ROWS: usize = 32;
const LARGEST_MULTIPLE: f32 = 4095.0;
/// VNNI multiplies by `code - zero` plus this, since one of its operands has no sign.
const ZERO_BIAS: i32 = 15;

type Units = [F32x16; STRIP];
/// For each output, `multiple << 4 | zero`.
type Header = [u16; STRIP_WIDTH];
/// `[8 inputs][output][4 bytes]`. The low nibbles have the first 4 of the 8 inputs.
type Block = [[[u8; 4]; STRIP_WIDTH]; DEPTH / 8];

#[derive(Clone, Copy)]
pub struct Int4 {
    pub isa: Isa,
    pub shape: Shape,
    pub group: usize,
    pub byte_inputs: bool,
}

impl Int4 {
    /// The rows that each row of input becomes.
    fn planes(self) -> usize {
        if self.byte_inputs { 1 } else { 2 }
    }

    fn group_bytes(self) -> usize {
        size_of::<Header>() + self.group / DEPTH * size_of::<Block>()
    }

    pub fn pack(self, strip: &mut [u8], source: &Codes) {
        let (units, groups) = strip.split_at_mut(size_of::<Units>());
        let count = self.shape.inputs.div_ceil(self.group);
        for (output, row) in source.codes.chunks_exact(self.shape.inputs).enumerate() {
            let scales = &source.scales[output * count..][..count];
            let zeros = &source.zeros[output * count..];
            let unit = scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest)) / LARGEST_MULTIPLE;
            cast_slice_mut(units)[output] = unit;
            for (index, (group, codes)) in groups.chunks_mut(self.group_bytes()).zip(row.chunks(self.group)).enumerate()
            {
                let (header, blocks) = group.split_at_mut(size_of::<Header>());
                // Mirrored codes and zeros make a negative scale positive.
                let mirror = if scales[index] < 0.0 { 0x0F } else { 0 };
                let multiple = (scales[index].abs() / unit + 0.5).min(LARGEST_MULTIPLE) as u16;
                from_bytes_mut::<Header>(header)[output] = multiple << 4 | u16::from(zeros[index] ^ mirror);
                let lines = cast_slice_mut::<_, [u32; STRIP_WIDTH]>(blocks).iter_mut();
                for (line, codes) in lines.zip(codes.as_chunks::<8>().0) {
                    let [low, high]: [u32; 2] = bytemuck::cast(*codes);
                    line[output] = (low | high << 4) ^ (u32::from(mirror) * 0x1111_1111);
                }
            }
        }
    }
}

impl Layout for Int4 {
    fn strip_bytes(&self) -> usize {
        let Shape { inputs, .. } = self.shape;
        size_of::<Units>() + inputs.div_ceil(self.group) * size_of::<Header>() + inputs / DEPTH * size_of::<Block>()
    }

    fn pass_rows(&self, _rows: usize) -> usize {
        PASS_ROWS / self.planes()
    }

    fn packed_len(&self, inputs: usize) -> usize {
        self.planes() * inputs / DEPTH * size_of::<Piece>() / size_of::<f32>()
    }

    fn pack_input(&self, out: &mut [f32], rows: Rows) {
        self.isa.vectorize(
            #[inline(always)]
            || input::quantise(out, rows, self.planes()),
        );
    }

    fn room_len(&self) -> usize {
        STRIP * PASS_ROWS * LANES
    }

    fn multiply(&self, strip: layout::Strip, input: Input, store: &mut Store) {
        let kernel = kernel(self.isa);
        let (units, groups) = strip.bytes.split_at(size_of::<Units>());
        let prefetcher = Prefetcher::new(strip.upcoming, input.pass_count() * self.shape.inputs / DEPTH);
        let room = cast_slice_mut(strip.room);
        let strip = &mut Strip { units: from_bytes(units), groups, group_bytes: self.group_bytes(), prefetcher };
        for (rows, packed) in input.passes() {
            let mut store = |sums: &mut [F32x16]| {
                if self.planes() == 2 {
                    self.isa.vectorize(
                        #[inline(always)]
                        || add_pairs(&mut sums[..2 * STRIP * rows.len()]),
                    );
                }
                store(rows.clone(), sums);
            };
            let pass = Pass { input: cast_slice(packed), rows: self.planes() * rows.len(), room, store: &mut store };
            // SAFETY: the kernel is one that this CPU can run.
            unsafe { kernel(pass, strip) };
        }
    }
}

/// Leaves the sum of each two neighbours in the first half.
#[inline(always)]
fn add_pairs(sums: &mut [F32x16]) {
    for index in 0..sums.len() / 2 {
        let coarse = sums[2 * index];
        let fine = sums[2 * index + 1];
        sums[index] = vector(|lane| coarse[lane] + fine[lane]);
    }
}

struct Strip<'a> {
    units: &'a Units,
    groups: &'a [u8],
    group_bytes: usize,
    /// Each block is a turn.
    prefetcher: Prefetcher<'a>,
}

/// Some rows' walk through a strip.
struct Pass<'a> {
    input: &'a [Piece],
    rows: usize,
    /// For the sums.
    room: &'a mut [F32x16],
    /// Gets the sums, `[panel][row]`.
    store: &'a mut dyn FnMut(&mut [F32x16]),
}

type Kernel = unsafe fn(Pass, &mut Strip);

fn kernel(isa: Isa) -> Kernel {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 | Isa::Avx512Bf16 if std::arch::is_x86_feature_detected!("avx512vnni") => avx512::vnni_kernel,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 | Isa::Avx512Bf16 => avx512::kernel,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => avx2::kernel,
        _ => multiply::<portable::Portable>,
    }
}

trait Simd {
    /// Adds each row's piece of input times the block to its sums, `[panel][row]`.
    ///
    /// # Safety
    /// The CPU must have the instruction set.
    unsafe fn add_block(sums: &mut [F32x16], rows: &[Piece], header: &Header, block: &Block);
}

#[inline(always)]
unsafe fn multiply<S: Simd>(Pass { input, rows, room, store }: Pass, strip: &mut Strip) {
    // SAFETY: this function has the same requirement of its caller.
    unsafe {
        // A number of rows that is known at compile time keeps their sums in registers.
        match rows {
            1 => store(&mut sum_few::<S, STRIP>(input, strip)),
            2 => store(&mut sum_few::<S, { 2 * STRIP }>(input, strip)),
            _ => {
                let sums = &mut room[..STRIP * rows];
                // A loop of stores is quicker than a call of memset.
                sums.iter_mut().for_each(|sums| *sums = vector(|_| 0.0));
                sum_blocks::<S>(sums, input, strip);
                store(sums);
            }
        }
    }
}

#[inline(always)]
unsafe fn sum_few<S: Simd, const SUMS: usize>(input: &[Piece], strip: &mut Strip) -> [F32x16; SUMS] {
    let mut sums = [[0.0; LANES]; SUMS];
    // SAFETY: this function has the same requirement of its caller.
    unsafe { sum_blocks::<S>(&mut sums, input, strip) };
    sums
}

#[inline(always)]
unsafe fn sum_blocks<S: Simd>(sums: &mut [F32x16], mut input: &[Piece], strip: &mut Strip) {
    let rows = sums.len() / STRIP;
    let mut prefetcher = strip.prefetcher;
    for group in strip.groups.chunks(strip.group_bytes) {
        let (header, blocks) = group.split_at(size_of::<Header>());
        for block in cast_slice(blocks) {
            prefetcher.advance(1);
            // SAFETY: this function has the same requirement of its caller.
            unsafe { S::add_block(sums, &input[..rows], from_bytes(header), block) };
            input = &input[rows..];
        }
    }
    strip.prefetcher = prefetcher;
    for (sums, units) in sums.chunks_exact_mut(rows).zip(*strip.units) {
        for sums in sums {
            let before = *sums;
            *sums = vector(|lane| before[lane] * units[lane]);
        }
    }
}
