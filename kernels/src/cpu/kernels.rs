//! From tensors to the CPU kernels' slices.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::{DType, Device, Error, Result, Tensor};
use paceline_core::TokenId;

use super::memory::{self, Pages, read, write};
use super::paging::Paging;
use super::rotary::{self, Projections};
use super::tile::with_element;
use super::weights::{self, Packed, Weights};
use super::{Cpu, Isa, attention, cache_write, linear, rowwise, sample};
use crate::kernels::pieces;
use crate::{Batch, Choice, Chosen, Kernels, KvCache, Linear, Matrix, MatrixSource, Setup, Token};

pub struct CpuKernels {
    cpu: Cpu,
    dtype: DType,
    paging: Paging,
    chosen: RefCell<Vec<Chosen>>,
}

impl CpuKernels {
    pub fn new(isa: Isa, threads: usize, setup: Setup) -> Result<Self> {
        let paging = Paging::new(setup.heads, setup.block_size);
        Ok(Self { cpu: Cpu::new(isa, threads)?, dtype: setup.dtype, paging, chosen: RefCell::default() })
    }

    fn resolve(&self, token: Token, vocab_size: usize) -> Result<TokenId> {
        let token = match token {
            Token::Known(token) => token,
            // Nothing reads the row that follows a choice that failed.
            Token::Chosen(choice) => self.chosen.borrow()[choice].as_ref().map_or(TokenId(0), |chosen| chosen.token),
        };
        let outside = || Error::msg(format!("token id {} is outside the vocabulary of {vocab_size}", token.0));
        (token.index() < vocab_size).then_some(token).ok_or_else(outside)
    }
}

impl Kernels for CpuKernels {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn activation_dtype(&self) -> DType {
        DType::F32
    }

    fn buffer(&self, dtype: DType, rows: usize, width: usize) -> Result<Tensor> {
        memory::zeroed(dtype, rows * width, Pages::Small)?.reshape((rows, width))
    }

    /// The matrices share one allocation, so that huge pages can cover them all.
    fn load_matrices(&self, sources: &[&dyn MatrixSource]) -> Result<Vec<Matrix>> {
        let measure = |&source: &&dyn MatrixSource| {
            let (shape, squeezed) =
                (Packed::new(source.shape()), weights::can_squeeze(self.cpu.isa, self.dtype, source)?);
            Ok((shape.strips() * shape.stored_strip_len(squeezed), squeezed))
        };
        let forms = sources.iter().map(measure).collect::<Result<Vec<_>>>()?;
        let all = memory::zeroed(self.dtype, forms.iter().map(|(len, _)| len).sum(), Pages::Huge)?;
        let mut start = 0;
        let load = |(&source, (len, squeezed)): (&&dyn MatrixSource, (usize, bool))| {
            let (data, (outputs, inputs)) = (all.narrow(0, start, len)?, source.shape());
            start += len;
            let keys = with_element!(self.dtype, W => {
                write(&data, &[len], |out| weights::pack::<W>(&self.cpu, out, source, squeezed))?
            })?;
            Ok(Matrix { data, keys, outputs, inputs })
        };
        sources.iter().zip(forms).map(load).collect()
    }

    fn kv_block_bytes(&self) -> usize {
        self.paging.block_len() * self.dtype.size_in_bytes()
    }

    /// A block takes memory from when it is first written.
    fn kv_cache(&self, blocks: usize) -> Result<KvCache> {
        memory::zeroed(self.dtype, self.paging.block_len().saturating_mul(blocks), Pages::Small).map(KvCache)
    }

    fn run(&self, _batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        pass()
    }

    fn record(&self, _batch: &Batch, _pass: &dyn Fn() -> Result<()>) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn embed(&self, residual: &Tensor, table: &Matrix, batch: &Batch) -> Result<()> {
        let shape = Packed::new((table.outputs, table.inputs));
        with_element!(self.dtype, W => {
            let values = read::<W>(&table.data, table.data.dims())?;
            let table = Weights { values: &values, keys: table.keys.as_deref(), shape };
            write(residual, &[batch.rows(), shape.inputs], |out| {
                out.chunks_exact_mut(shape.inputs).zip(batch.tokens()).try_for_each(|(row, &token)| {
                    table.unpack_row(self.cpu.isa, row, self.resolve(token, shape.outputs)?.index());
                    Ok(())
                })
            })?
        })
    }

    fn rotations(&self, out: &Tensor, frequencies: &Tensor, batch: &Batch) -> Result<()> {
        let size = self.paging.heads.size;
        let frequencies = read(frequencies, &[size / 2])?;
        write(out, &[batch.rows(), size], |out| rotary::fill_rotations(out, &frequencies, batch))
    }

    fn add_norm(
        &self,
        out: &Tensor,
        residual: &Tensor,
        delta: Option<&Tensor>,
        weight: &Tensor,
        epsilon: f32,
    ) -> Result<()> {
        let shape = residual.dims();
        let (delta, weight) = (delta.map(|delta| read(delta, shape)).transpose()?, read(weight, &[residual.dim(1)?])?);
        write(out, shape, |out| {
            write(residual, shape, |residual| {
                rowwise::add_norm(&self.cpu, out, residual, delta.as_deref(), &weight, epsilon);
            })
        })?
    }

    fn linear(&self, out: &Tensor, input: &Tensor, Linear { matrix, bias }: &Linear) -> Result<()> {
        let (rows, shape) = (input.dim(0)?, Packed::new((matrix.outputs, matrix.inputs)));
        let input = read(input, &[rows, shape.inputs])?;
        let bias = bias.as_ref().map(|bias| read(bias, &[shape.outputs])).transpose()?;
        with_element!(self.dtype, W => {
            let values = read::<W>(&matrix.data, matrix.data.dims())?;
            let weights = Weights { values: &values, keys: matrix.keys.as_deref(), shape };
            let job = linear::Job { input: &input, weights, bias: bias.as_deref() };
            write(out, &[rows, shape.outputs], |out| job.run(&self.cpu, out))
        })
    }

    fn gated_linear(&self, out: &Tensor, gate_up: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        self.linear(gate_up, input, linear)?;
        let (rows, width) = out.dims2()?;
        let gate_up = read(gate_up, &[rows, 2 * width])?;
        write(out, &[rows, width], |out| rowwise::gated_silu(&self.cpu, out, &gate_up, width))
    }

    fn attention(&self, out: &Tensor, qkv: &Tensor, rotations: &Tensor, cache: &KvCache, batch: &Batch) -> Result<()> {
        let (rows, paging, heads) = (batch.rows(), self.paging, self.paging.heads);
        let (qkv, rotations) = (read(qkv, &[rows, heads.qkv_width()])?, read(rotations, &[rows, heads.size])?);
        let input = Projections { qkv: &qkv, rotations: &rotations, heads };
        with_element!(self.dtype, W => write(&cache.0, cache.0.dims(), |cache| {
            cache_write::run::<W>(&self.cpu, cache, paging, input, batch);
            let job = attention::Job { input, cache, paging, batch };
            write(out, &[rows, heads.query_width()], |out| job.run(&self.cpu, out))
        })?)
    }

    fn gather_picks(&self, out: &Tensor, input: &Tensor, batch: &Batch) -> Result<()> {
        let width = input.dim(1)?;
        let input = read::<f32>(input, &[batch.rows(), width])?;
        write(out, &[batch.picks().len(), width], |out| {
            for (out, row) in out.chunks_exact_mut(width).zip(batch.picks()) {
                out.copy_from_slice(&input[row * width..][..width]);
            }
        })
    }

    fn choose(
        &self,
        choices: &[Choice],
        rows_at_once: usize,
        logits: &dyn Fn(Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        let mut chosen = Vec::with_capacity(choices.len());
        for rows in pieces(choices.len(), rows_at_once) {
            let (logits, choices) = (logits(rows.clone())?, &choices[rows]);
            let vocab_size = logits.dim(1)?;
            let shape = [choices.len(), vocab_size];
            chosen.extend(write(&logits, &shape, |logits| sample::run(&self.cpu, logits, vocab_size, choices))?);
        }
        self.chosen.replace(chosen);
        Ok(())
    }

    fn chosen(&self) -> Result<Vec<Chosen>> {
        Ok(self.chosen.borrow().clone())
    }
}
