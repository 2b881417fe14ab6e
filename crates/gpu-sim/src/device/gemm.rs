//! cuBLAS's matmul, computed natively: `C = alpha * op(A) * op(B) + beta * C`, in column-major order.

use super::work::Work;
use super::{Device, Handle};
use crate::memory::GlobalMemory;
use crate::number::little_endian;
use crate::{Counters, Float, Result, Rounding};

#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    pub float: Float,
    pub transposed: bool,
    /// Elements from one stored column to the next.
    pub leading: usize,
    /// Elements from one matrix of the batch to the next.
    pub stride: i64,
}

#[derive(Clone, Copy)]
pub struct Gemm {
    /// The call, for the report.
    pub name: &'static str,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub alpha: f32,
    pub beta: f32,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
}

impl Matrix {
    /// The length and the number of the stored columns, if `op` of the matrix has this shape.
    fn stored(self, rows: usize, columns: usize) -> (usize, usize) {
        if self.transposed { (columns, rows) } else { (rows, columns) }
    }

    fn column(self, item: usize, column: usize) -> u64 {
        let elements = self.stride.wrapping_mul(item as i64).wrapping_add((column * self.leading) as i64);
        self.address.wrapping_add_signed(elements.wrapping_mul(self.float.bytes() as i64))
    }

    /// `op` of one matrix of the batch, in column-major order.
    fn load(self, global: &GlobalMemory, item: usize, rows: usize, columns: usize) -> Result<Vec<f32>> {
        let ((len, count), mut values) = (self.stored(rows, columns), Vec::with_capacity(rows * columns));
        for column in (0..count).filter(|_| len > 0) {
            let bytes = global.read(self.column(item, column), len * self.float.bytes())?;
            let halves = bytes.as_chunks::<2>().0.iter().map(|half| little_endian(half) as u32);
            match self.float {
                Float::BF16 => values.extend(halves.map(|raw| Float::BF16.decode_f32(raw))),
                Float::F16 => values.extend(halves.map(|raw| Float::F16.decode_f32(raw))),
                _ => values.extend(bytes.as_chunks().0.iter().map(|word| f32::from_le_bytes(*word))),
            }
        }
        if self.transposed {
            let stored = &values;
            return Ok((0..columns).flat_map(|j| (0..rows).map(move |i| stored[i * columns + j])).collect());
        }
        Ok(values)
    }
}

impl Gemm {
    fn operands(&self) -> [(char, Matrix, (usize, usize)); 3] {
        let &Self { m, n, k, a, b, c, .. } = self;
        [('A', a, a.stored(m, k)), ('B', b, b.stored(k, n)), ('C', c, (m, n))]
    }

    pub(super) fn run(&self, global: &mut GlobalMemory, counters: Option<&mut Counters>) -> Result {
        (0..self.batch)
            .try_for_each(|item| self.run_item(global, item))
            .map_err(|error| error.at(format_args!("{}", self.name)))?;
        if let Some(counters) = counters {
            let [a, b, c] =
                self.operands().map(|(_, x, (len, count))| (self.batch * len * count * x.float.bytes()) as u64);
            counters.global_bytes_read = a + b + if self.beta == 0.0 { 0 } else { c };
            counters.global_sector_bytes_read = counters.global_bytes_read;
            counters.global_bytes_written = c;
        }
        Ok(())
    }

    fn run_item(&self, global: &mut GlobalMemory, item: usize) -> Result {
        let &Self { m, n, k, alpha, beta, a, b, c, .. } = self;
        let (left, right) = (a.load(global, item, m, k)?, b.load(global, item, k, n)?);
        let old = if beta == 0.0 { vec![0.0; m * n] } else { c.load(global, item, m, n)? };
        for (j, old) in old.chunks(m).enumerate() {
            let mut sums = vec![0f32; m];
            for (column, factor) in left.chunks(m).zip(&right[j * k..]) {
                sums.iter_mut().zip(column).for_each(|(sum, value)| *sum += value * factor);
            }
            let size = c.float.bytes();
            for ((bytes, sum), old) in global.write(c.column(item, j), m * size)?.chunks_mut(size).zip(sums).zip(old) {
                let raw = c.float.encode((alpha * sum + beta * old).into(), Rounding::Nearest);
                bytes.copy_from_slice(&raw.to_le_bytes()[..size]);
            }
        }
        Ok(())
    }
}

impl Device {
    pub fn gemm(&mut self, gemm: Gemm, stream: Handle) -> Result {
        let [a, b, c] = [gemm.a, gemm.b, gemm.c].map(|matrix| matrix.float);
        let supported = a == b && matches!(a, Float::BF16 | Float::F16 | Float::F32) && (c == a || c == Float::F32);
        ensure!(supported, NotSupported, "no matmul takes {a:?} and {b:?} to {c:?}");
        let empty = gemm.m == 0 || gemm.n == 0 || gemm.batch == 0;
        for (name, matrix, (len, count)) in gemm.operands() {
            let Matrix { address, leading, float, .. } = matrix;
            ensure!(leading >= len.max(1), InvalidValue, "the leading dimension of {name} is {leading}, below {len}");
            let aligned = address.is_multiple_of(float.bytes() as u64);
            ensure!(aligned, InvalidValue, "{name} at {address:#x} is misaligned for {float:?}");
            for item in (0..gemm.batch).filter(|_| !empty && len * count > 0) {
                let span = ((count - 1) * leading + len) * float.bytes();
                self.check_range(matrix.column(item, 0), span)
                    .map_err(|error| error.at(format_args!("matrix {name}")))?;
            }
        }
        if empty {
            return Ok(());
        }
        let apart = gemm.batch == 1 || gemm.c.stride.unsigned_abs() >= gemm.m as u64;
        ensure!(apart, InvalidValue, "the results of the batch overlap, at a stride of {}", gemm.c.stride);
        self.enqueue(stream, Work::Gemm(gemm))
    }
}
