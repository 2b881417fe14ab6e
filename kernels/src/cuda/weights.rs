//! Matrices on the device, and how they get there.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::thread;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, bail};

use super::device::CudaGpu;
use super::expect_aligned_rows;
use super::launch::Address;
use super::memory::Buffer;
use super::packing::{Packing, STRIP, UNIT};
use crate::kernels::pieces;
use crate::{Format, MatrixSource, QuantisedSource, Source};

/// The 16-bit values that loading holds on the host at a time, and the codes that each of its threads does.
const LOAD_VALUES: usize = 4 << 20;
const PACKED_VALUES: usize = 512 << 10;

/// Mirrors the record in `cuda/strips.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Weights {
    pub data: Address,
    pub order: Address,
    pub outputs: u32,
    first_output: u32,
    strip_bytes: u32,
    record_bytes: u32,
    pub group_units: u32,
    pub inputs: u32,
}

impl Weights {
    /// As a part of a [`crate::Linear`].
    pub fn starting_at(self, first_output: usize) -> Self {
        Self { first_output: first_output as u32, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Floats,
    Fp8,
    Int4,
}

impl Kind {
    pub fn of(source: Source) -> Self {
        match source {
            Source::Floats(_) => Self::Floats,
            Source::Quantised(source) if matches!(source.format(), Format::Fp8 { .. }) => Self::Fp8,
            Source::Quantised(_) => Self::Int4,
        }
    }
}

/// What a [`crate::Matrix`] holds on a GPU.
pub struct Stored {
    pub kind: Kind,
    pub weights: Weights,
    /// For inputs that are reordered or quantised first.
    pub input_room: Buffer,
    pub bytes: usize,
    data: Buffer,
    _order: Option<Buffer>,
}

pub fn load(gpu: &CudaGpu, dtype: DType, sources: &[Source], input_room: &Buffer) -> Result<Vec<Stored>> {
    let all = sources.iter().map(|&source| allocate(gpu, dtype, source, input_room)).collect::<Result<Vec<_>>>()?;
    let mut to_pack = Vec::new();
    for (stored, &source) in all.iter().zip(sources) {
        match source {
            Source::Floats(source) => fill_floats(gpu, dtype, &stored.data, source)?,
            Source::Quantised(source) => {
                let (outputs, inputs) = source.shape();
                let rows_at_once = PACKED_VALUES.div_ceil(inputs).next_multiple_of(STRIP);
                to_pack.extend(pieces(outputs, rows_at_once).map(|rows| (&stored.data, source, rows)));
            }
        }
    }
    on_all_threads(to_pack, |(data, source, rows)| fill_strips(gpu, dtype, data, source, rows))?;
    Ok(all)
}

fn allocate(gpu: &CudaGpu, dtype: DType, source: Source, input_room: &Buffer) -> Result<Stored> {
    let (outputs, inputs) = source.shape();
    let mut weights = Weights { outputs: outputs as u32, inputs: inputs as u32, group_units: 1, ..Weights::default() };
    let (bytes, order) = match source {
        Source::Floats(_) => {
            expect_aligned_rows(inputs)?;
            (outputs * inputs * dtype.size_in_bytes(), None)
        }
        Source::Quantised(source) => {
            source.format().check(inputs)?;
            let packing = Packing { format: source.format(), inputs, dtype };
            weights.strip_bytes = packing.strip_bytes() as u32;
            weights.record_bytes = packing.record_bytes() as u32;
            weights.group_units = (source.format().group().min(inputs) / UNIT) as u32;
            (outputs.div_ceil(STRIP) * packing.strip_bytes(), source.input_order())
        }
    };
    if order.is_some_and(|order| order.len() != inputs || order.iter().any(|&input| input as usize >= inputs)) {
        bail!("a matrix has an order of inputs that does not fit its {inputs} columns");
    }
    let (data, order) = (Buffer::new(gpu, bytes)?, order.map(|order| Buffer::holding(gpu, order)).transpose()?);
    (weights.data, weights.order) = (data.start, order.as_ref().map_or(0, |order| order.start));
    Ok(Stored { kind: Kind::of(source), weights, input_room: input_room.clone(), bytes, data, _order: order })
}

fn fill_floats(gpu: &CudaGpu, dtype: DType, data: &Buffer, source: &dyn MatrixSource) -> Result<()> {
    let (outputs, inputs) = source.shape();
    pieces(outputs, LOAD_VALUES.div_ceil(inputs)).try_for_each(|rows| {
        let part = source.read(rows.clone())?.to_device(&gpu.device)?.to_dtype(dtype)?;
        let offset = rows.start * inputs * dtype.size_in_bytes();
        gpu.copy_to(data.start + offset as Address, &part, &[rows.len(), inputs])
    })
}

fn fill_strips(
    gpu: &CudaGpu,
    dtype: DType,
    data: &Buffer,
    source: &dyn QuantisedSource,
    rows: Range<usize>,
) -> Result<()> {
    let packing = Packing { format: source.format(), inputs: source.shape().1, dtype };
    data.write(gpu, rows.start / STRIP * packing.strip_bytes(), &packing.pack(source.read(rows)?))
}

/// The first failure ends the work.
fn on_all_threads<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let items = Mutex::new(items.into_iter());
    let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
    let take_turns = || {
        let outcome = std::iter::from_fn(next).try_for_each(&work);
        std::iter::from_fn(next).for_each(drop);
        outcome
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(take_turns)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
