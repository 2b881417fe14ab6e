//! Which of an operation's candidates runs on a GPU, for each shape and bucket of rows.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Format, Heads, IndexHeads, LatentHeads, RecurrentShape};

/// The most rows of each bucket. The last also takes all larger batches.
pub const ROW_BUCKETS: [usize; 9] = [8, 16, 32, 64, 128, 256, 512, 1024, 2048];

/// Every operation's last candidate: no tensor cores, no asynchronous copies and no library.
pub const PLAIN: &str = "plain";

pub fn row_bucket(rows: usize) -> usize {
    ROW_BUCKETS.into_iter().find(|&most| rows <= most).unwrap_or(ROW_BUCKETS[ROW_BUCKETS.len() - 1])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// A matmul with 16-bit weights.
    Matmul,
    MatmulFp8,
    MatmulInt4,
    MatmulInt8,
    /// MXFP4 and NVFP4.
    MatmulFp4,
    /// Attention, with the rotary embeddings and the cache write before it.
    Attention,
    /// Gated DeltaNet or Mamba-2, with the convolution before it and the gated norm after it.
    Recurrent,
    /// Latent attention, with the projections of its queries and of its results.
    LatentAttention,
    /// The scores by which positions are selected for attention.
    Indexer,
    /// A mixture of experts, with its router.
    Experts,
    Sampling,
}

impl Operation {
    pub const ALL: [Self; 11] = [
        Self::Matmul,
        Self::MatmulFp8,
        Self::MatmulInt4,
        Self::MatmulInt8,
        Self::MatmulFp4,
        Self::Attention,
        Self::Recurrent,
        Self::LatentAttention,
        Self::Indexer,
        Self::Experts,
        Self::Sampling,
    ];

    /// The name that `--backend` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Matmul => "matmul",
            Self::MatmulFp8 => "matmul_fp8",
            Self::MatmulInt4 => "matmul_int4",
            Self::MatmulInt8 => "matmul_int8",
            Self::MatmulFp4 => "matmul_fp4",
            Self::Attention => "attention",
            Self::Recurrent => "recurrent",
            Self::LatentAttention => "latent_attention",
            Self::Indexer => "indexer",
            Self::Experts => "experts",
            Self::Sampling => "sampling",
        }
    }

    /// All candidates that some GPU has for some shape, in the order of preference.
    pub fn candidates(self) -> Vec<&'static str> {
        let library = LIBRARY_ALGORITHMS.as_slice();
        match self {
            Self::Matmul => [&["stream"], library, &["tiled", PLAIN]].concat(),
            // Where `fp8_cores` exists, the library needs a second kernel for the scales.
            Self::MatmulFp8 => [&["fp8_cores"], library, &["tiled", "stream", PLAIN]].concat(),
            Self::MatmulInt4 => vec!["wgmma", "tiled", PLAIN],
            Self::MatmulInt8 => vec!["tiled", PLAIN],
            // The library copies the weights for each call, which pays only for many rows.
            Self::MatmulFp4 => [&["wgmma", "tiled"], library, &[PLAIN]].concat(),
            Self::Recurrent => vec!["chunked", PLAIN],
            Self::Attention => vec!["flash_wgmma", "flash", PLAIN],
            Self::LatentAttention => vec!["flash", PLAIN],
            Self::Indexer => vec!["tiled", PLAIN],
            Self::Experts => vec!["wgmma", "fp8_cores", "tiled", PLAIN],
            Self::Sampling => vec!["bisect", PLAIN],
        }
    }
}

/// The algorithms that cuBLASLt's heuristics rank highest.
pub(crate) const LIBRARY_ALGORITHMS: [&str; 4] =
    ["cublasLtMatmul", "cublasLtMatmul_2", "cublasLtMatmul_3", "cublasLtMatmul_4"];

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// All that the choice of a candidate depends on, beside the rows and the [`crate::Setup`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Matmul(MatmulShape),
    Attention(Heads),
    Recurrent(RecurrentShape),
    LatentAttention(LatentHeads),
    Indexer(IndexHeads),
    Experts(ExpertsShape),
    Sampling { vocab_size: usize },
}

/// One matrix. Each part of a [`crate::Linear`] has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatmulShape {
    /// In a gated matrix, this counts both the gate's and the up projection's.
    pub outputs: usize,
    pub inputs: usize,
    /// How the weights are quantised; `None` for 16-bit weights.
    pub format: Option<Format>,
    pub epilogue: Epilogue,
    pub bias: bool,
}

/// What becomes of a matmul's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Epilogue {
    /// They are stored in 16 bits. A gated layer whose matrix has several parts uses this too.
    Activations,
    /// The gate's activation times the up projection is stored in 16 bits.
    Gated,
    /// They are stored in `f32`.
    Logits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExpertsShape {
    pub experts: usize,
    pub chosen: usize,
    pub hidden: usize,
    /// The inputs of a down projection.
    pub inner: usize,
    /// The format of the first expert's first matrix, which stands for all.
    pub format: Option<Format>,
    pub gated: bool,
    /// Whether the experts have biases.
    pub bias: bool,
    /// Whether the scores are sigmoids, and not a softmax.
    pub sigmoid: bool,
}

impl ExpertsShape {
    pub fn gate_up_outputs(self) -> usize {
        if self.gated { 2 * self.inner } else { self.inner }
    }
}

impl Shape {
    pub fn operation(self) -> Operation {
        match self {
            Self::Matmul(MatmulShape { format: None, .. }) => Operation::Matmul,
            Self::Matmul(MatmulShape { format: Some(Format::Fp8 { .. }), .. }) => Operation::MatmulFp8,
            Self::Matmul(MatmulShape { format: Some(Format::Int4 { .. }), .. }) => Operation::MatmulInt4,
            Self::Matmul(MatmulShape { format: Some(Format::Int8 { .. }), .. }) => Operation::MatmulInt8,
            Self::Matmul(MatmulShape { format: Some(Format::Fp4 { .. }), .. }) => Operation::MatmulFp4,
            Self::Attention(_) => Operation::Attention,
            Self::Recurrent(_) => Operation::Recurrent,
            Self::LatentAttention(_) => Operation::LatentAttention,
            Self::Indexer(_) => Operation::Indexer,
            Self::Experts(_) => Operation::Experts,
            Self::Sampling { .. } => Operation::Sampling,
        }
    }
}

/// A call runs the first candidate that supports it among: the one that is forced, the one that is selected, and then
/// those that are not dropped, in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backends {
    pub forced: Vec<(Operation, String)>,
    pub selected: Vec<Selection>,
    pub dropped: Vec<(Operation, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub shape: Shape,
    /// One of [`ROW_BUCKETS`].
    pub rows: usize,
    pub candidate: String,
}

impl Backends {
    pub fn forcing(operation: Operation, candidate: &str) -> Self {
        Self { forced: vec![(operation, candidate.into())], ..Self::default() }
    }

    /// The names to try, in order. Some may come twice.
    pub fn preferences(&self, shape: Shape, rows: usize) -> impl Iterator<Item = &str> {
        let operation = shape.operation();
        let bucket = row_bucket(rows);
        let forced = self.forced.iter().filter(move |(of, _)| *of == operation).map(|(_, name)| name.as_str());
        let selected = self.selected.iter().filter(move |entry| entry.rows == bucket && entry.shape == shape);
        let is_kept = move |name: &&str| !self.dropped.iter().any(|(of, other)| *of == operation && other == name);
        let others = operation.candidates().into_iter().map(|name| -> &str { name }).filter(is_kept);
        forced.chain(selected.map(|entry| entry.candidate.as_str())).chain(others)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forced_candidate_comes_before_a_selected_one_and_a_dropped_one_never() {
        let shape = MatmulShape { outputs: 8, inputs: 8, format: None, epilogue: Epilogue::Logits, bias: false };
        let shape = Shape::Matmul(shape);
        let backends = Backends {
            forced: vec![(Operation::Sampling, "bisect".into()), (Operation::Matmul, PLAIN.into())],
            selected: vec![Selection { shape, rows: 16, candidate: "tiled".into() }],
            dropped: vec![(Operation::Matmul, "stream".into())],
        };
        let first_three = |rows| backends.preferences(shape, rows).take(3).collect::<Vec<_>>();
        assert_eq!(first_three(9), [PLAIN, "tiled", "cublasLtMatmul"]);
        assert_eq!(first_three(8), [PLAIN, "cublasLtMatmul", "cublasLtMatmul_2"]);
    }
}
