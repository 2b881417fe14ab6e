//! A matmul in which each head has a matrix and an input of its own. A task is one head.

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{DType, Result, Tensor};

use crate::cpu::Cpu;
use crate::cpu::memory::{self, Pages, THREAD_SCRATCH, read, write};
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::{Prefetch, Prefetcher};
use crate::cpu::product::{MAX_ROWS, Multiplier, Panels, STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Element, LANES, TILE, with_element};

/// Fills in the input of a row and a head.
pub type Input<'a> = &'a (dyn Fn(&mut [f32], usize, usize) + Sync);

pub struct HeadMatrices {
    /// `[head][strip][depth][panel]` tiles.
    bytes: Tensor,
    dtype: DType,
    shape: Shape,
}

#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    outputs: usize,
    inputs: usize,
}

impl Shape {
    fn strips(self) -> usize {
        self.outputs.div_ceil(STRIP_WIDTH)
    }

    fn depth(self) -> usize {
        self.inputs.div_ceil(LANES)
    }

    fn strip_start(self, head: usize, strip: usize) -> usize {
        (head * self.strips() + strip) * self.depth() * STRIP * TILE
    }
}

impl HeadMatrices {
    pub fn zeros(dtype: DType, heads: usize, outputs: usize, inputs: usize) -> Result<Self> {
        let shape = Shape { heads, outputs, inputs };
        let bytes = memory::zeroed::<u8>(shape.strip_start(heads, 0) * dtype.size_in_bytes(), Pages::Huge)?;
        Ok(Self { bytes, dtype, shape })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.elem_count()
    }

    /// `matrix` is `[outputs, inputs]` in `f32`.
    pub fn put(&self, head: usize, matrix: &Tensor) -> Result<()> {
        let shape = self.shape;
        let matrix = read::<f32>(matrix, &[shape.outputs, shape.inputs])?;
        with_element!(self.dtype, W => write(&self.bytes, self.bytes.dims(), |bytes: &mut [u8]| {
            let tiles: &mut [W] = cast_slice_mut(bytes);
            for (output, weights) in matrix.chunks_exact(shape.inputs).enumerate() {
                let panel = shape.strip_start(head, output / STRIP_WIDTH) + output % STRIP_WIDTH / LANES * TILE;
                for (input, &weight) in weights.iter().enumerate() {
                    let tile = panel + input / LANES * STRIP * TILE;
                    tiles[tile + W::place(input % LANES, output % LANES)] = W::narrow(weight);
                }
            }
        }))
    }

    /// `out` is `[row][head]`, with room for `stride` values at each, of which the first are written.
    pub fn multiply(&self, cpu: &Cpu, out: &mut [f32], stride: usize, input: Input) -> Result<()> {
        let bytes = read::<u8>(&self.bytes, self.bytes.dims())?;
        with_element!(self.dtype, W => {
            multiply::<W>(cpu, out, stride, cast_slice(&bytes), self.shape, input);
            Ok(())
        })
    }
}

fn multiply<W: Element>(cpu: &Cpu, out: &mut [f32], stride: usize, tiles: &[W], shape: Shape, input: Input) {
    let isa = cpu.isa;
    let multiplier = Multiplier::<W>::new(isa);
    let rows = out.len() / (shape.heads * stride);
    let depths: Vec<usize> = (0..shape.depth()).map(|depth| depth * STRIP * TILE).collect();
    let out = Disjoint::new(out);
    cpu.pool.run(shape.heads, |head| {
        THREAD_SCRATCH.with_borrow_mut(|scratch| {
            let padded = shape.depth() * LANES;
            let (packed, values) = scratch.take((MAX_ROWS + 1) * padded).split_at_mut(MAX_ROWS * padded);
            let values = &mut values[..shape.inputs];
            let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
            for group in multiplier.row_groups(rows) {
                for (index, row) in group.clone().enumerate() {
                    input(values, row, head);
                    isa.vectorize(
                        #[inline(always)]
                        || multiplier.put_row(packed, index, group.len(), values),
                    );
                }
                for strip in 0..shape.strips() {
                    let start = shape.strip_start(head, strip);
                    let next = shape.strip_start(head, strip + 1)..shape.strip_start(head, strip + 2);
                    let starts: [usize; STRIP] = std::array::from_fn(|panel| start + panel * TILE);
                    let weights = Panels { values: tiles, starts: &starts, depths: &depths };
                    let upcoming = (group.start == 0).then(|| Prefetch::of(tiles, next));
                    let prefetcher = &mut Prefetcher::new(upcoming.as_slice(), STRIP * depths.len());
                    multiplier.multiply(&mut sums, packed, group.len(), &weights, prefetcher);
                    let columns = (strip * STRIP_WIDTH..shape.outputs).step_by(LANES).take(STRIP);
                    for (sums, column) in sums.chunks_exact(group.len()).zip(columns) {
                        let width = LANES.min(shape.outputs - column);
                        for (sums, row) in sums.iter().zip(group.clone()) {
                            let start = (row * shape.heads + head) * stride + column;
                            // SAFETY: these values belong to this head.
                            unsafe { out.slice(start..start + width) }.copy_from_slice(&sums[..width]);
                        }
                    }
                }
            }
        });
    });
}
