//! `wgmma` and `setmaxnreg`. Each warp of a warpgroup computes its own 16 rows, which lie in its registers as those of
//! an `mma` do.

use super::tensor::{check_whole, whole_warp};
use super::{Action, Decoder};
use crate::Result;
use crate::machine::{CHUNK, Machine, Op, RegisterId, op};
use crate::number::{Float, little_endian};
use crate::ptx::Operand;
use crate::tensor_map::swizzled;

const WARP_ROWS: usize = 16;
const MAX_COLUMNS: usize = 256;
/// The depth of every product.
const DEPTH_BYTES: usize = 32;

enum Source {
    Registers(Vec<RegisterId>),
    Shared { descriptor: RegisterId, transposed: bool },
}

struct Product {
    sums: Vec<RegisterId>,
    a: Source,
    b: Source,
    adds: (RegisterId, bool),
    sign: f32,
}

pub fn decode(d: &mut Decoder) -> Result<Action> {
    d.require_all(&["sync", "aligned"])?;
    d.symbols.is_pipelined = true;
    let op = match d.require(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => op(|_, mask| check_whole(mask)),
        "commit_group" => op(|machine, mask| check_whole(mask).map(|()| machine.warp.products.commit())),
        "wait_group" => {
            let &[Operand::Integer(newest)] = d.operands()? else { return Err(d.unknown()) };
            op(move |machine, mask| check_whole(mask).map(|()| machine.warp.products.wait(machine.shared, newest)))
        }
        _ => product(d)?,
    };
    Ok(whole_warp(d, op))
}

/// Registers are not counted, so only the operand is checked.
pub fn set_register_limit(d: &mut Decoder) -> Result<Action> {
    d.require_all(&["sync", "aligned", "u32"])?;
    d.require(&["inc", "dec"])?;
    let &[Operand::Integer(count @ 24..=256)] = d.operands()? else { return Err(d.unknown()) };
    ensure!(count.is_multiple_of(8), InvalidPtx, "setmaxnreg takes a multiple of 8, not {count}");
    Ok(whole_warp(d, op(|_, mask| check_whole(mask))))
}

fn product(d: &mut Decoder) -> Result<Op> {
    let shape = d.take(|name| {
        let (columns, depth) = name.strip_prefix("m64n")?.split_once('k')?;
        columns.parse::<usize>().ok().zip(depth.parse::<usize>().ok())
    });
    d.require(&["f32"])?;
    let floats = [d.take(Float::named), d.take(Float::named)];
    let (Some((columns, depth)), [Some(float), Some(other)]) = (shape, floats) else { return Err(d.unknown()) };
    let fits = columns.is_multiple_of(8) && columns <= MAX_COLUMNS && float.bytes_of(depth) == DEPTH_BYTES;
    let [sums, a, b, adds, Operand::Integer(a_sign), Operand::Integer(b_sign), flags @ ..] = &d.statement.operands[..]
    else {
        return Err(d.unknown());
    };
    let in_registers = matches!(a, Operand::Vector(_));
    // Only 16-bit operands in shared memory can be transposed.
    let flag_count = if float.bytes() == 2 { 2 - usize::from(in_registers) } else { 0 };
    if !fits || float != other || flags.len() != flag_count {
        return Err(d.unknown());
    }
    let is_set = |flag: Option<&Operand>| matches!(flag, Some(Operand::Integer(1)));
    let product = Product {
        sums: d.vector(sums, columns / 2, Decoder::accumulator)?,
        a: match in_registers {
            true => Source::Registers(d.vector(a, 4, Decoder::source)?),
            false => Source::Shared { descriptor: d.source(a)?, transposed: is_set(flags.first()) },
        },
        b: Source::Shared { descriptor: d.source(b)?, transposed: is_set(flags.last()) },
        adds: d.predicate(adds)?,
        sign: if a_sign == b_sign { 1.0 } else { -1.0 },
    };
    match float {
        Float::BF16 => Ok(multiply::<2>(product, |raw| Float::BF16.decode_f32(raw))),
        Float::F16 => Ok(multiply::<2>(product, |raw| Float::F16.decode_f32(raw))),
        Float::E4M3 => Ok(multiply::<1>(product, |raw| Float::E4M3.decode_f32(raw))),
        _ => Err(d.unknown()),
    }
}

/// `E` is the bytes of an element.
fn multiply<const E: usize>(product: Product, decode: impl Fn(u32) -> f32 + Send + Sync + 'static) -> Op {
    let Product { sums, a, b, adds, sign } = product;
    let columns = 2 * sums.len();
    // The order in which `mma` sums here, so that two kernels differ only where their own arithmetic does.
    let mut depths = Vec::from_iter(0..DEPTH_BYTES / E);
    depths.sort_by_key(|depth| (depth * E / CHUNK, depth * E % 4));
    op(
        #[inline(always)]
        move |machine, mask| {
            check_whole(mask)?;
            let mut chunks = Vec::new();
            let first_row = machine.warp.index % 4 * WARP_ROWS;
            let left = a.read::<E>(machine, first_row, WARP_ROWS, &decode, &mut chunks)?;
            let right = b.read::<E>(machine, 0, columns, &decode, &mut chunks)?;
            let adds = machine.holds(adds) != 0;
            for row in 0..WARP_ROWS {
                let mut totals = [0f32; MAX_COLUMNS];
                for &depth in &depths {
                    let left = left[depth * WARP_ROWS + row];
                    let right = &right[depth * columns..][..columns];
                    totals.iter_mut().zip(right).for_each(|(total, right)| *total += left * right);
                }
                for (column, total) in totals[..columns].iter().enumerate() {
                    let register = sums[column / 8 * 4 + row / 8 * 2 + column % 2];
                    let sum = &mut machine.warp.registers[register][row % 8 * 4 + column % 8 / 2];
                    let before = if adds { f32::from_bits(*sum as u32) } else { 0.0 };
                    *sum = (before + sign * total).to_bits().into();
                }
            }
            machine.warp.products.add(chunks, &sums);
            if let Some(counters) = &mut machine.counters {
                counters.mma += 1;
                counters.warpgroup_mma += 1;
            }
            Ok(())
        },
    )
}

impl Source {
    /// Returns `[depth][line]`, where the lines are `count` rows of A or columns of B.
    #[inline(always)]
    fn read<const E: usize>(
        &self,
        machine: &mut Machine,
        first: usize,
        count: usize,
        decode: &impl Fn(u32) -> f32,
        chunks: &mut Vec<u32>,
    ) -> Result<Vec<f32>> {
        let mut values = vec![0.0; DEPTH_BYTES / E * count];
        let mut put = |bytes: &[u8], at: usize, step: usize| {
            for (index, element) in bytes.as_chunks::<E>().0.iter().enumerate() {
                values[at + index * step] = decode(little_endian(element) as u32);
            }
        };
        match *self {
            Self::Registers(ref registers) => {
                for (index, &register) in registers.iter().enumerate() {
                    for (lane, word) in machine.get(register).iter().enumerate() {
                        let depth = (index / 2 * CHUNK + lane % 4 * 4) / E;
                        put(&word.to_le_bytes()[..4], depth * count + index % 2 * 8 + lane / 4, count);
                    }
                }
            }
            Self::Shared { descriptor, transposed: false } => {
                let layout = Layout::of(machine, descriptor)?;
                for (line, half) in (0..count).flat_map(|line| [(line, 0), (line, 1)]) {
                    let bytes = machine.shared.read_async(layout.along_depth(first + line, half), chunks)?;
                    put(&bytes, half * CHUNK / E * count + line, count);
                }
            }
            Self::Shared { descriptor, transposed: true } => {
                let layout = Layout::of(machine, descriptor)?;
                for depth in 0..DEPTH_BYTES / E {
                    for line in (0..count).step_by(8) {
                        let bytes = machine.shared.read_async(layout.across_lines(first + line, depth), chunks)?;
                        put(&bytes, depth * count + line, 1);
                    }
                }
            }
        }
        Ok(values)
    }
}

/// A matrix descriptor. The matrix is made of atoms, each of 8 rows of `span` bytes.
struct Layout {
    start: usize,
    leading: usize,
    stride: usize,
    span: usize,
}

impl Layout {
    fn of(machine: &Machine, descriptor: RegisterId) -> Result<Self> {
        let &[bits, ref others @ ..] = machine.get(descriptor);
        let is_uniform = others.iter().all(|&other| other == bits);
        ensure!(is_uniform, IllegalInstruction, "illegal operand: the lanes' matrix descriptors differ");
        ensure!(bits >> 49 & 7 == 0, IllegalInstruction, "unknown instruction: wgmma with a base offset");
        let [start, leading, stride] = [0, 16, 32].map(|shift| (bits >> shift & 0x3fff) as usize * CHUNK);
        Ok(Self { start, leading, stride, span: [CHUNK, 128, 64, 32][(bits >> 62) as usize] })
    }

    /// The chunk with one half of a line.
    fn along_depth(&self, line: usize, half: usize) -> usize {
        let &Self { start, leading, stride, span } = self;
        let next_half = if span == CHUNK { leading } else { CHUNK };
        swizzled(start + line / 8 * stride + line % 8 * span + half * next_half, span)
    }

    /// The chunk with one element of each of 8 lines, in a transposed matrix.
    fn across_lines(&self, line: usize, depth: usize) -> usize {
        let &Self { start, leading, stride, span } = self;
        let (next_lines, next_depths) = if span == CHUNK { (stride, leading) } else { (leading, stride) };
        let byte = 2 * line;
        swizzled(start + byte / span * next_lines + byte % span + depth / 8 * next_depths + depth % 8 * span, span)
    }
}
