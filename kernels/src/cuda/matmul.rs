//! Chooses a matmul. 16-bit weights take our own kernel for up to 16 tokens, where reading them is all that counts, and
//! cuBLAS above that. Quantised weights take the [tiled](super::tiled) kernel.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use std::sync::Arc;

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::cublas::result::gemm_ex;
use candle_core::cuda_backend::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType,
};
use candle_core::{DType, Result, Tensor};

use super::device::{CudaGpu, Module};
use super::launch::{Address, Argument, Kernel, address, arguments};
use super::memory::Scratch;
use super::packing::STRIP;
use super::row_threads;
use super::tiled::{Product, Tiled};
use super::weights::{self, Kind, Stored, Weights};
use crate::matrix::Opaque;
use crate::{Activation, Linear, Matrix, Setup, Source};

const OWN_KERNEL_ROWS: usize = 16;
/// As in `cuda/matmul.cuh`.
const MAX_WARPS: usize = 8;
const INPUTS_PER_TURN: usize = 128;

pub struct Matmul {
    /// Each for up to 8 and up to 16 tokens.
    plain: [Kernel; 2],
    gated: [Kernel; 2],
    logits: [Kernel; 2],
    add_bias: Kernel,
    gate: Kernel,
    pub tiled: Tiled,
    input_room: Scratch,
    max_rows: usize,
    dtype: DType,
    gpu: Arc<CudaGpu>,
}

/// Where a matmul's results go, and what happens to them on the way.
#[derive(Clone, Copy)]
pub struct Output {
    pub start: Address,
    pub width: usize,
    pub bias: Address,
    /// They stay `f32`.
    pub logits: bool,
    pub gate: Option<Activation>,
}

impl Output {
    pub fn plain(start: Address, width: usize) -> Self {
        Self { start, width, bias: 0, logits: false, gate: None }
    }
}

/// The `Activation` of `cuda/element.cuh`.
pub fn factors(activation: Option<Activation>) -> [f32; 2] {
    const GELU: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * LOG2_E;
    if activation == Some(Activation::GeluTanh) { [GELU, GELU * 0.044_715] } else { [LOG2_E, 0.0] }
}

/// Whether a warp of the tiled kernel can take the same outputs of the gate and of the up projection.
pub fn fuses_gate(linear: &Linear) -> bool {
    linear.parts.len() == 1 && linear.outputs().is_multiple_of(2 * STRIP)
}

impl Matmul {
    pub fn new(gpu: &Arc<CudaGpu>, &Setup { dtype, max_rows, .. }: &Setup) -> Result<Self> {
        let module = gpu.module(Module::Common, dtype)?;
        let load = |name: &str| Kernel::load(gpu, &module, name);
        let both =
            |name: &str| Ok::<_, candle_core::Error>([load(&format!("{name}_8"))?, load(&format!("{name}_16"))?]);
        Ok(Self {
            plain: both("matmul")?,
            gated: both("matmul_gated")?,
            logits: both("matmul_logits")?,
            add_bias: load("add_bias")?,
            gate: load("gate")?,
            tiled: Tiled::new(gpu, dtype)?,
            input_room: Scratch::default(),
            max_rows,
            dtype,
            gpu: Arc::clone(gpu),
        })
    }

    pub fn load(&self, sources: &[Source]) -> Result<Vec<Matrix>> {
        let mut input_bytes = 0;
        for &source in sources {
            let Source::Quantised(quantised) = source else { continue };
            let (kind, reorders) = (Kind::of(source), quantised.input_order().is_some());
            self.tiled.prepare(kind)?;
            input_bytes = self.tiled.input_room(kind, reorders, self.max_rows, source.shape().1).max(input_bytes);
        }
        let matrix = |stored: Stored| {
            let (outputs, inputs) = (stored.weights.outputs as usize, stored.weights.inputs as usize);
            Matrix { outputs, inputs, bytes: stored.bytes, stored: Opaque::new(stored) }
        };
        let input_room = self.input_room.at_least(&self.gpu, input_bytes)?;
        Ok(weights::load(&self.gpu, self.dtype, sources, &input_room)?.into_iter().map(matrix).collect())
    }

    pub fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        let ((input, rows, bias), width) = (self.operands(input, linear)?, linear.outputs());
        let logits = out.dtype() == DType::F32 && linear.bias.is_none();
        let start = address(out, if logits { DType::F32 } else { self.dtype }, &[rows, width])?;
        let out = Output { logits, ..Output::plain(start, width) };
        if bias == 0 || !uses_cublas(linear, rows)? {
            return self.parts(linear, input, rows, Output { bias, ..out });
        }
        self.parts(linear, input, rows, out)?;
        self.add_bias.launch((rows, 1), row_threads(width)?, arguments![start, bias, width])
    }

    pub fn gated(
        &self,
        out: &Tensor,
        gate_up: &Tensor,
        input: &Tensor,
        linear: &Linear,
        gate: Activation,
    ) -> Result<()> {
        let ((input, rows, bias), width) = (self.operands(input, linear)?, linear.outputs() / 2);
        let out = Output { bias, gate: Some(gate), ..Output::plain(address(out, self.dtype, &[rows, width])?, width) };
        let is_fused = match linear.parts[0].stored.get::<Stored>()?.kind {
            Kind::Floats => linear.parts.len() == 1 && rows <= OWN_KERNEL_ROWS,
            _ => fuses_gate(linear),
        };
        if is_fused {
            return self.parts(linear, input, rows, out);
        }
        let gate_up = address(gate_up, self.dtype, &[rows, 2 * width])?;
        self.parts(linear, input, rows, Output::plain(gate_up, 2 * width))?;
        self.gate(out, gate_up, rows)
    }

    /// Applies the bias and the gate of `out`, where the matmul could not.
    pub fn gate(&self, out: Output, gate_up: Address, rows: usize) -> Result<()> {
        let arguments = arguments![out.start, gate_up, out.bias, out.width, Argument::of(factors(out.gate))];
        self.gate.launch((rows, 1), row_threads(out.width)?, arguments)
    }

    /// The input, its rows, and the bias.
    fn operands(&self, input: &Tensor, linear: &Linear) -> Result<(Address, usize, Address)> {
        let rows = input.dim(0)?;
        let bias = linear.bias.as_ref().map_or(Ok(0), |bias| address(bias, DType::F32, &[linear.outputs()]))?;
        Ok((address(input, self.dtype, &[rows, linear.parts[0].inputs])?, rows, bias))
    }

    fn parts(&self, linear: &Linear, input: Address, rows: usize, out: Output) -> Result<()> {
        let mut first_output = 0;
        for part in &linear.parts {
            self.part(part, first_output, input, rows, out)?;
            first_output += part.outputs;
        }
        Ok(())
    }

    pub fn part(&self, matrix: &Matrix, first_output: usize, input: Address, rows: usize, out: Output) -> Result<()> {
        let &Stored { kind, weights, ref input_room, .. } = matrix.stored.get()?;
        if kind != Kind::Floats {
            let weights = weights.starting_at(first_output);
            return self.tiled.multiply(&Product { kind, weights, routing: None, input, input_room, rows, out });
        }
        let (first, &Matrix { outputs, inputs, .. }) = (first_output as Address, matrix);
        let start = out.start + first * if out.logits { 4 } else { 2 };
        if rows > OWN_KERNEL_ROWS {
            return self.cublas(weights, input, rows, Output { start, ..out });
        }
        let (kernels, blocks, outputs) = match out {
            Output { gate: Some(_), .. } => (&self.gated, out.width.div_ceil(8), out.width),
            Output { logits: true, .. } => (&self.logits, outputs.div_ceil(16), outputs),
            _ => (&self.plain, outputs.div_ceil(16), outputs),
        };
        let (bias, gate) = (if out.bias == 0 { 0 } else { out.bias + 4 * first }, Argument::of(factors(out.gate)));
        let arguments = arguments![start, input, weights.data, bias, rows, outputs, inputs, out.width, gate];
        let threads = 32 * inputs.div_ceil(INPUTS_PER_TURN).min(MAX_WARPS);
        kernels[usize::from(rows > 8)].launch((blocks, 1), threads, arguments)
    }

    /// cuBLAS reads by columns, so to it this is `outᵀ = weights · inputᵀ`.
    fn cublas(&self, weights: Weights, input: Address, rows: usize, out: Output) -> Result<()> {
        let kind = |dtype| match dtype {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            DType::F16 => cudaDataType::CUDA_R_16F,
            _ => cudaDataType::CUDA_R_32F,
        };
        let (rows, inputs, outputs) = (rows as i32, weights.inputs as i32, weights.outputs as i32);
        let (one, zero) = (1f32, 0f32);
        self.gpu.bound_stream()?;
        // SAFETY: the addresses are of tensors with these shapes and types, and the factors are read at once.
        unsafe {
            gemm_ex(
                *self.gpu.blas.handle(),
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                outputs,
                rows,
                inputs,
                (&raw const one).cast(),
                weights.data as _,
                kind(self.dtype),
                inputs,
                input as _,
                kind(self.dtype),
                inputs,
                (&raw const zero).cast(),
                out.start as _,
                kind(if out.logits { DType::F32 } else { self.dtype }),
                out.width as i32,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }
}

fn uses_cublas(linear: &Linear, rows: usize) -> Result<bool> {
    let has_floats = |any, part: &Matrix| Ok(any || part.stored.get::<Stored>()?.kind == Kind::Floats);
    linear.parts.iter().try_fold(false, has_floats).map(|any| any && rows > OWN_KERNEL_ROWS)
}
