//! Weights in bf16, f16 or f32: [tiles](super::tiled), zero-padded to whole strips. In bf16, a strip is usually stored
//! [compressed](crate::cpu::compression).

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{DType, Result, Tensor};
use half::bf16;

use super::Shape;
use super::layout::{Input, Layout, Rows, Store, Strip};
use super::tiled::{self, tile_start};
use crate::MatrixSource;
use crate::cpu::Isa;
use crate::cpu::compression::{self, SideInfo, compressed_len};
use crate::cpu::memory::{Plain, read};
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::product::{CompressedMultiplier, MAX_ROWS, Multiplier, STRIP};
use crate::cpu::tile::{Aligned, Element, LANES, TILE};
use crate::kernels::even_size;

pub struct Floats<W: 'static> {
    isa: Isa,
    inputs: usize,
    multiplier: Multiplier<W>,
}

impl<W: Element> Floats<W> {
    pub fn new(isa: Isa, shape: Shape) -> Self {
        Self { isa, inputs: shape.inputs, multiplier: Multiplier::new(isa) }
    }
}

impl<W: Element> Layout for Floats<W> {
    fn strip_bytes(&self) -> usize {
        strip_len(self.inputs, false) * size_of::<W>()
    }

    fn pass_rows(&self, rows: usize) -> usize {
        even_size(rows, self.multiplier.max_rows())
    }

    fn reads_strip_once(&self, rows: usize) -> bool {
        self.multiplier.reads_strip_once(rows)
    }

    fn packed_len(&self, inputs: usize) -> usize {
        inputs.div_ceil(LANES) * self.multiplier.piece_len()
    }

    fn pack_input(&self, out: &mut [f32], rows: Rows) {
        self.isa.vectorize(
            #[inline(always)]
            || tiled::pack_input(&self.multiplier, out, rows),
        );
    }

    fn multiply(&self, strip: Strip, input: Input, store: &mut Store) {
        let panels = tiled::panels::<W>(cast_slice(strip.bytes), strip.depths);
        let prefetcher = &mut Prefetcher::new(strip.upcoming, input.pass_count() * panels.values.len() / TILE);
        let Aligned(sums) = &mut Aligned([[0.0; LANES]; STRIP * MAX_ROWS]);
        for (rows, packed) in input.passes() {
            self.multiplier.multiply(sums, packed, rows.len(), &panels, prefetcher);
            store(rows, sums);
        }
    }

    fn unpack_row(&self, out: &mut [f32], strip: Strip, output: usize) -> Result<()> {
        let tiles: &[W] = cast_slice(strip.bytes);
        out.iter_mut().enumerate().for_each(|(input, out)| *out = tiles[tiled::place::<W>(input, output)].widen());
        Ok(())
    }
}

pub struct Compressed {
    pub plain: Floats<bf16>,
    pub multiplier: CompressedMultiplier,
    /// For each strip.
    pub side_info: Vec<SideInfo>,
}

impl Compressed {
    fn decompresses_in_registers(&self, rows: usize) -> bool {
        rows <= self.plain.multiplier.most_rows_without_copy()
    }

    /// Into its room.
    fn decompressed<'a>(&self, strip: Strip<'a>) -> Strip<'a> {
        let tiles: &mut [u16] = cast_slice_mut(&mut strip.room[..self.room_len()]);
        self.plain.isa.vectorize(
            #[inline(always)]
            || compression::decompress(tiles, cast_slice(strip.bytes), &self.side_info[strip.index]),
        );
        Strip { bytes: cast_slice(tiles), room: &mut [], ..strip }
    }
}

impl Layout for Compressed {
    fn strip_bytes(&self) -> usize {
        compressed_len(self.plain.strip_bytes())
    }

    fn pass_rows(&self, rows: usize) -> usize {
        if self.decompresses_in_registers(rows) {
            even_size(rows, self.multiplier.max_rows())
        } else {
            self.plain.pass_rows(rows)
        }
    }

    fn reads_strip_once(&self, rows: usize) -> bool {
        self.multiplier.reads_strip_once(rows)
    }

    fn packed_len(&self, inputs: usize) -> usize {
        self.plain.packed_len(inputs)
    }

    fn pack_input(&self, out: &mut [f32], rows: Rows) {
        self.plain.pack_input(out, rows);
    }

    fn room_len(&self) -> usize {
        self.plain.strip_bytes() / size_of::<f32>()
    }

    fn multiply(&self, strip: Strip, input: Input, store: &mut Store) {
        self.side_info.get(strip.index + 1).into_iter().for_each(SideInfo::prefetch);
        if !self.decompresses_in_registers(input.rows) {
            return self.plain.multiply(self.decompressed(strip), input, store);
        }
        let weights = (cast_slice(strip.bytes), &self.side_info[strip.index]);
        let tiles = strip_len(self.plain.inputs, false) / TILE;
        let prefetcher = &mut Prefetcher::new(strip.upcoming, input.pass_count() * tiles);
        let Aligned(sums) = &mut Aligned([[0.0; LANES]; STRIP * MAX_ROWS]);
        for (rows, packed) in input.passes() {
            self.multiplier.multiply(sums, packed, rows.len(), weights, prefetcher);
            store(rows, sums);
        }
    }

    fn unpack_row(&self, out: &mut [f32], strip: Strip, output: usize) -> Result<()> {
        self.plain.unpack_row(out, self.decompressed(strip), output)
    }
}

/// The elements of a strip.
pub fn strip_len(inputs: usize, compressed: bool) -> usize {
    let len = tile_start(inputs.div_ceil(LANES), 0);
    if compressed { compressed_len(len) } else { len }
}

/// The kernels for the matrix, if it is worth compressing. Its middle strip decides.
pub fn compression(
    isa: Isa,
    dtype: DType,
    source: &dyn MatrixSource,
    shape: Shape,
) -> Result<Option<CompressedMultiplier>> {
    let Some(multiplier) = CompressedMultiplier::new(isa).filter(|_| dtype == DType::BF16) else { return Ok(None) };
    let mut sample = vec![bf16::ZERO; strip_len(shape.inputs, false)];
    pack(isa, &mut sample, &source.read(shape.rows_of(shape.strips() / 2))?, shape, false)?;
    Ok(compression::is_worthwhile(cast_slice(&sample)).then_some(multiplier))
}

/// Fills a strip from its `rows`. Returns its side information if it is `compressed`.
pub fn pack<W: Element + Plain>(
    isa: Isa,
    out: &mut [W],
    rows: &Tensor,
    shape: Shape,
    compressed: bool,
) -> Result<Option<SideInfo>> {
    if compressed {
        let mut whole = vec![W::zeroed(); strip_len(shape.inputs, false)];
        pack(isa, &mut whole, rows, shape, false)?;
        return Ok(Some(isa.vectorize(
            #[inline(always)]
            || compression::compress(cast_slice_mut(out), cast_slice(&whole)),
        )));
    }
    let rows = rows.to_dtype(W::DTYPE)?;
    for (output, row) in read::<W>(&rows, &[rows.dim(0)?, shape.inputs])?.chunks_exact(shape.inputs).enumerate() {
        tiled::put_row(out, output, row);
    }
    Ok(None)
}
