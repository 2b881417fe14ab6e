//! FP4 and INT8 weights. Both are widened to 16-bit integers in registers, and multiplied by inputs of that width.
//!
//! A strip starts with a unit for each output. Then each group of inputs has a header, and a *step* for every 16 of
//! them. An FP4 header has each output's scale as a [byte](crate::fp4_scales::Compact). An INT8 header has the scales as
//! 16-bit multiples of the unit, and then the zero points. That moves a weight by at most 1/500 of the coarsest step in
//! its row. A step is made of lines, each with a 32-bit word for every output.
//!
//! A row's result is a running sum over the steps in order, of integers that are exact, whatever the other rows.

mod input;
mod portable;
#[cfg(target_arch = "x86_64")]
mod simd;

use bytemuck::{cast_slice, cast_slice_mut, from_bytes};

use self::input::Piece;
use super::Shape;
use super::layout::{self, Input, Layout, Rows, Store};
use crate::Codes;
use crate::cpu::Isa;
use crate::cpu::math::vector;
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::{STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Aligned, F32x16, LANES};
use crate::fp4_scales::Compact;

/// The inputs of a step.
const DEPTH: usize = 16;
/// A step is unpacked once for this many rows, whose sums stay in L1.
const PASS_ROWS: usize = 32;
const LINE_BYTES: usize = 4 * STRIP_WIDTH;
const CACHE_LINE_BYTES: usize = 64;
/// Twice each FP4 value. The kernels put it in the high byte of an integer.
const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const FP4_UNIT: f32 = 1.0 / 512.0;

type Units = [F32x16; STRIP];

#[derive(Clone, Copy)]
pub struct Int16 {
    pub isa: Isa,
    pub shape: Shape,
    pub group: usize,
    /// If not, the codes are INT8.
    pub is_fp4: bool,
}

const fn header_bytes(is_fp4: bool) -> usize {
    if is_fp4 { STRIP_WIDTH } else { 3 * STRIP_WIDTH }
}

const fn codes_per_word(is_fp4: bool) -> usize {
    if is_fp4 { 8 } else { 4 }
}

const fn step_bytes(is_fp4: bool) -> usize {
    DEPTH / codes_per_word(is_fp4) * LINE_BYTES
}

/// Where a line's input lies in a word: even and odd ones have a half each, which the dot product sums.
const fn shift_of(input: usize) -> usize {
    input % 2 * 16 + input / 2 % 2 * 8 + input / 4 * 4
}

impl Int16 {
    fn groups_bytes(self) -> usize {
        let inputs = self.shape.inputs;
        inputs.div_ceil(self.group) * header_bytes(self.is_fp4) + inputs / DEPTH * step_bytes(self.is_fp4)
    }

    fn group_bytes(self) -> usize {
        header_bytes(self.is_fp4) + self.group / DEPTH * step_bytes(self.is_fp4)
    }

    pub fn pack(self, strip: &mut [u8], source: Codes) {
        let (units, groups) = strip.split_at_mut(size_of::<Units>());
        let groups = &mut groups[..self.groups_bytes()];
        if self.is_fp4 {
            self.pack_fp4(cast_slice_mut(units), groups, &Compact::new(source, self.shape.inputs, self.group));
        } else {
            self.pack_int8(cast_slice_mut(units), groups, &source);
        }
    }

    fn pack_fp4(self, units: &mut [f32], groups: &mut [u8], source: &Compact) {
        let mut scales = source.scales.iter();
        for (output, row) in source.codes.chunks_exact(self.shape.inputs).enumerate() {
            units[output] = source.row_scales[output] * FP4_UNIT;
            for ((group, codes), &scale) in
                groups.chunks_mut(self.group_bytes()).zip(row.chunks(self.group)).zip(&mut scales)
            {
                let (header, lines) = group.split_at_mut(header_bytes(true));
                header[output] = scale;
                put_codes::<8>(lines, output, codes, 0);
            }
        }
    }

    fn pack_int8(self, units: &mut [f32], groups: &mut [u8], source: &Codes) {
        let count = self.shape.inputs.div_ceil(self.group);
        for (output, row) in source.codes.chunks_exact(self.shape.inputs).enumerate() {
            let scales = &source.scales[output * count..][..count];
            let zeros = &source.zeros[output * count..];
            let unit = scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest)) / f32::from(u16::MAX);
            units[output] = unit;
            for (index, (group, codes)) in groups.chunks_mut(self.group_bytes()).zip(row.chunks(self.group)).enumerate()
            {
                let (header, lines) = group.split_at_mut(header_bytes(false));
                // Mirrored codes and zeros make a negative scale positive.
                let mirror = if scales[index] < 0.0 { u8::MAX } else { 0 };
                let multiple = (scales[index].abs() / unit + 0.5) as u16;
                header[2 * output..][..2].copy_from_slice(&multiple.to_le_bytes());
                header[2 * STRIP_WIDTH + output] = zeros[index] ^ mirror;
                put_codes::<4>(lines, output, codes, mirror);
            }
        }
    }
}

impl Layout for Int16 {
    fn strip_bytes(&self) -> usize {
        (size_of::<Units>() + self.groups_bytes()).next_multiple_of(CACHE_LINE_BYTES)
    }

    fn pass_rows(&self, _rows: usize) -> usize {
        PASS_ROWS
    }

    fn packed_len(&self, inputs: usize) -> usize {
        inputs / DEPTH * size_of::<Piece>() / size_of::<f32>()
    }

    fn pack_input(&self, out: &mut [f32], rows: Rows) {
        self.isa.vectorize(
            #[inline(always)]
            || input::quantise(out, rows),
        );
    }

    fn multiply(&self, strip: layout::Strip, input: Input, store: &mut Store) {
        let kernel = if self.is_fp4 { kernel::<true>(self.isa) } else { kernel::<false>(self.isa) };
        let (units, groups) = strip.bytes.split_at(size_of::<Units>());
        let prefetcher = Prefetcher::new(strip.upcoming, input.pass_count() * self.shape.inputs / DEPTH);
        let strip = &mut Strip { groups: &groups[..self.groups_bytes()], group_bytes: self.group_bytes(), prefetcher };
        for (rows, packed) in input.passes() {
            let Aligned(sums) = &mut Aligned([[0.0; LANES]; STRIP * PASS_ROWS]);
            let sums = &mut sums[..STRIP * rows.len()];
            // SAFETY: the kernel is one that this CPU can run.
            unsafe { kernel(sums, cast_slice(packed), strip) };
            self.isa.vectorize(
                #[inline(always)]
                || {
                    for (sums, units) in sums.chunks_exact_mut(rows.len()).zip(*from_bytes::<Units>(units)) {
                        sums.iter_mut().for_each(|sums| *sums = vector(|at| sums[at] * units[at]));
                    }
                },
            );
            store(rows, sums);
        }
    }
}

/// One output's codes of a group, each with the bits of `mirror` flipped.
fn put_codes<const PER_WORD: usize>(lines: &mut [u8], output: usize, codes: &[u8], mirror: u8) {
    for (line, codes) in lines.chunks_exact_mut(LINE_BYTES).zip(codes.as_chunks::<PER_WORD>().0) {
        let word = (0..PER_WORD).fold(0, |word, input| word | u32::from(codes[input] ^ mirror) << shift_of(input));
        line[4 * output..][..4].copy_from_slice(&u32::to_le_bytes(word));
    }
}

struct Strip<'a> {
    groups: &'a [u8],
    group_bytes: usize,
    /// Each step is a turn.
    prefetcher: Prefetcher<'a>,
}

impl Strip<'_> {
    /// Calls `work` with each step's group, which starts with its header, its own bytes, and the rows' inputs for it.
    #[inline(always)]
    fn for_steps<const IS_FP4: bool>(
        &mut self,
        input: &[Piece],
        rows: usize,
        mut work: impl FnMut(&[u8], &[u8], &[Piece]),
    ) {
        let mut input = input.chunks_exact(rows);
        for group in self.groups.chunks(self.group_bytes) {
            for (step, pieces) in group[header_bytes(IS_FP4)..].chunks_exact(step_bytes(IS_FP4)).zip(&mut input) {
                self.prefetcher.advance(1);
                work(group, step, pieces);
            }
        }
    }
}

/// Adds rows of input, `[step][row]`, times a strip to their sums, `[panel][row]`.
type Kernel = unsafe fn(&mut [F32x16], &[Piece], &mut Strip);

fn kernel<const IS_FP4: bool>(isa: Isa) -> Kernel {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 | Isa::Avx512Bf16 => simd::avx512::kernel::<IS_FP4>,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => simd::avx2::kernel::<IS_FP4>,
        _ => portable::kernel::<IS_FP4>,
    }
}
