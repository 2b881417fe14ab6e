//! Our own kernel for up to 16 tokens, where reading the weights is all that counts, and cuBLAS above that.

use std::sync::Arc;

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::cublas::result::gemm_ex;
use candle_core::cuda_backend::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType,
};
use candle_core::{DType, Result, Tensor};

use super::device::{CudaGpu, uninitialised};
use super::launch::{Address, Kernel, address, arguments};
use super::{expect_aligned_rows, row_threads};
use crate::kernels::pieces;
use crate::{Gpu, Linear, Matrix, MatrixSource};

const OWN_KERNEL_ROWS: usize = 16;
/// As in `cuda/matmul.cuh`.
const MAX_WARPS: usize = 8;
const INPUTS_PER_TURN: usize = 128;
/// The values that loading holds on the host at a time.
const LOAD_VALUES: usize = 4 << 20;

pub struct Matmul {
    /// Each for up to 8 and up to 16 tokens.
    plain: [Kernel; 2],
    gated: [Kernel; 2],
    logits: [Kernel; 2],
    add_bias: Kernel,
    gated_silu: Kernel,
    dtype: DType,
    gpu: Arc<CudaGpu>,
}

struct Operands {
    input: Address,
    weights: Address,
    bias: Address,
    rows: usize,
    inputs: usize,
}

impl Matmul {
    pub fn new(gpu: &Arc<CudaGpu>, dtype: DType) -> Result<Self> {
        let module = gpu.module(dtype)?;
        let load = |name: &str| Kernel::load(gpu, &module, name);
        let both =
            |name: &str| Ok::<_, candle_core::Error>([load(&format!("{name}_8"))?, load(&format!("{name}_16"))?]);
        Ok(Self {
            plain: both("matmul")?,
            gated: both("matmul_gated")?,
            logits: both("matmul_logits")?,
            add_bias: load("add_bias")?,
            gated_silu: load("gated_silu")?,
            dtype,
            gpu: Arc::clone(gpu),
        })
    }

    pub fn load(&self, source: &dyn MatrixSource) -> Result<Matrix> {
        let (outputs, inputs) = source.shape();
        expect_aligned_rows(inputs)?;
        let data = uninitialised(&self.gpu.device, self.dtype, &[outputs, inputs])?;
        for rows in pieces(outputs, LOAD_VALUES.div_ceil(inputs)) {
            let part = source.read(rows.clone())?.to_device(&self.gpu.device)?.to_dtype(self.dtype)?;
            self.gpu.copy(&data.narrow(0, rows.start, rows.len())?, &part)?;
        }
        Ok(Matrix { data, keys: None, outputs, inputs })
    }

    pub fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        let (operands, outputs) = (self.operands(input, linear)?, linear.matrix.outputs);
        let (kernels, out_dtype) = match (out.dtype(), &linear.bias) {
            (DType::F32, None) => (&self.logits, DType::F32),
            _ => (&self.plain, self.dtype),
        };
        let out = address(out, out_dtype, &[operands.rows, outputs])?;
        if operands.rows <= OWN_KERNEL_ROWS {
            return operands.multiply(kernels, outputs.div_ceil(16), out, outputs);
        }
        self.cublas(&operands, out, out_dtype, outputs)?;
        if linear.bias.is_some() {
            self.add_bias.launch((operands.rows, 1), row_threads(outputs)?, arguments![out, operands.bias, outputs])?;
        }
        Ok(())
    }

    pub fn gated(&self, out: &Tensor, gate_up: &Tensor, input: &Tensor, linear: &Linear) -> Result<()> {
        let (operands, width) = (self.operands(input, linear)?, linear.matrix.outputs / 2);
        let out = address(out, self.dtype, &[operands.rows, width])?;
        if operands.rows <= OWN_KERNEL_ROWS {
            return operands.multiply(&self.gated, width.div_ceil(8), out, width);
        }
        let gate_up = address(gate_up, self.dtype, &[operands.rows, 2 * width])?;
        self.cublas(&operands, gate_up, self.dtype, 2 * width)?;
        self.gated_silu.launch((operands.rows, 1), row_threads(width)?, arguments![out, gate_up, operands.bias, width])
    }

    fn operands(&self, input: &Tensor, Linear { matrix, bias }: &Linear) -> Result<Operands> {
        let (rows, &Matrix { outputs, inputs, .. }) = (input.dim(0)?, matrix);
        Ok(Operands {
            input: address(input, self.dtype, &[rows, inputs])?,
            weights: address(&matrix.data, self.dtype, &[outputs, inputs])?,
            bias: bias.as_ref().map_or(Ok(0), |bias| address(bias, DType::F32, &[outputs]))?,
            rows,
            inputs,
        })
    }

    /// cuBLAS reads by columns, so to it this is `outᵀ = weights · inputᵀ`.
    fn cublas(&self, operands: &Operands, out: Address, out_dtype: DType, outputs: usize) -> Result<()> {
        let kind = |dtype| match dtype {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            DType::F16 => cudaDataType::CUDA_R_16F,
            _ => cudaDataType::CUDA_R_32F,
        };
        let (rows, inputs, outputs) = (operands.rows as i32, operands.inputs as i32, outputs as i32);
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
                operands.weights as _,
                kind(self.dtype),
                inputs,
                operands.input as _,
                kind(self.dtype),
                inputs,
                (&raw const zero).cast(),
                out as _,
                kind(out_dtype),
                outputs,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }
}

impl Operands {
    fn multiply(&self, kernels: &[Kernel; 2], blocks: usize, out: Address, outputs: usize) -> Result<()> {
        let threads = 32 * self.inputs.div_ceil(INPUTS_PER_TURN).min(MAX_WARPS);
        let arguments = arguments![out, self.input, self.weights, self.bias, self.rows, outputs, self.inputs];
        kernels[usize::from(self.rows > 8)].launch((blocks, 1), threads, arguments)
    }
}
