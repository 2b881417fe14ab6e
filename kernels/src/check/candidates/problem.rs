//! What a candidate is tried on, and the smaller stand-ins that the simulator gets through.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Epilogue, ExpertsShape, Format, Heads, IndexHeads, LatentHeads, MatmulShape, ROW_BUCKETS, Shape};

/// No kernel has a variant of its own for more rows.
pub const SIMULATED_ROWS: usize = 128;
/// The first bucket in which attention has a kernel for prompts.
pub const PROMPT_ROWS: usize = 32;
/// The widest group that checkpoints use, other than a whole row.
pub const BLOCK: usize = 128;

/// A shape, and what else decides which of a candidate's kernels run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Problem {
    pub shape: Shape,
    /// Whether any matrix of this shape has its inputs in another order, as GPTQ's `desc_act` makes it.
    pub reordered: bool,
    /// Of experts that are not stored as the first is.
    pub other_formats: Vec<Option<Format>>,
}

impl Problem {
    pub fn new(shape: Shape) -> Self {
        Self { shape, reordered: false, other_formats: Vec::new() }
    }

    /// Notes a matrix of the experts that has this many inputs.
    pub fn add_expert_format(&mut self, format: Option<Format>, inputs: usize) {
        let Shape::Experts(shape) = self.shape else { return };
        let format = resized(format, inputs, shape.hidden);
        if format != shape.format && !self.other_formats.contains(&format) {
            self.other_formats.push(format);
        }
    }

    /// A problem and a bucket of rows that run the same kernels, at a size for the simulator.
    pub fn scaled_down(&self, rows: usize) -> (Self, usize) {
        let mut small = self.clone();
        match &mut small.shape {
            Shape::Matmul(shape) => {
                let halves = if shape.epilogue == Epilogue::Gated { 2 } else { 1 };
                let inputs = shrunk(shape.inputs, 2 * BLOCK);
                shape.outputs = halves * shrunk(shape.outputs / halves, BLOCK);
                shape.format = resized(shape.format, shape.inputs, inputs);
                shape.inputs = inputs;
            }
            Shape::Experts(shape) => {
                let hidden = shrunk(shape.hidden, BLOCK);
                for format in small.other_formats.iter_mut().chain([&mut shape.format]) {
                    *format = resized(*format, shape.hidden, hidden);
                }
                let inner = shrunk(shape.inner, BLOCK);
                *shape = ExpertsShape {
                    experts: shape.experts.min(4),
                    chosen: shape.chosen.min(2),
                    hidden,
                    inner,
                    ..*shape
                };
            }
            Shape::Recurrent(shape) => {
                shape.value_heads = shape.sharing().min(2);
                shape.key_heads = 1;
            }
            Shape::Sampling { vocab_size } => *vocab_size = shrunk(*vocab_size, 2 * BLOCK),
            Shape::LatentAttention(heads) => {
                // Above 32 heads, another kernel runs.
                heads.query = if heads.query > 32 { 33 } else { heads.query.min(2) };
                heads.unrotated = heads.unrotated.min(32 + heads.unrotated % 32);
                heads.value = heads.value.min(16 + heads.value % 16);
            }
            Shape::Indexer(heads) => heads.query = heads.query.min(9),
            Shape::Attention(heads) => *heads = Heads { query: heads.sharing(), kv: 1, ..*heads },
        }
        let rows = match self.shape {
            _ if self.check_depends_on_rows() => rows.min(SIMULATED_ROWS),
            Shape::Attention(_) if rows >= PROMPT_ROWS => PROMPT_ROWS,
            _ => ROW_BUCKETS[0],
        };
        (small, rows)
    }

    /// The checks of attention and sampling bring their own batches.
    pub fn check_depends_on_rows(&self) -> bool {
        matches!(self.shape, Shape::Matmul(_) | Shape::Experts(_))
    }
}

/// About `size`, and as ragged as before.
fn shrunk(width: usize, size: usize) -> usize {
    width.min(size + width % BLOCK)
}

/// The format of a matrix with `to` inputs in a model whose matrices with `from` inputs have `format`.
pub fn resized(format: Option<Format>, from: usize, to: usize) -> Option<Format> {
    let mut format = format.filter(|_| to.is_multiple_of(Format::ALIGNMENT))?;
    let (Format::Fp8 { group } | Format::Int4 { group, .. } | Format::Int8 { group, .. } | Format::Fp4 { group, .. }) =
        &mut format;
    if *group > BLOCK && *group >= from {
        *group = to;
    }
    Some(format)
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (format, inputs) = match self.shape {
            Shape::Attention(Heads { query, kv, size }) => {
                return write!(out, "{query} heads of {size} on {kv} KV heads");
            }
            Shape::Recurrent(shape) => return shape.fmt(out),
            Shape::LatentAttention(LatentHeads { query, rank, rotated, .. }) => {
                return write!(out, "{query} heads on a latent of {rank} and a key of {rotated}");
            }
            Shape::Indexer(IndexHeads { query, size, .. }) => return write!(out, "{query} heads of {size}"),
            Shape::Sampling { vocab_size } => return write!(out, "a vocabulary of {vocab_size}"),
            Shape::Matmul(MatmulShape { outputs, inputs, format, epilogue, bias }) => {
                let ending = match epilogue {
                    Epilogue::Activations => "",
                    Epilogue::Gated => ", gated",
                    Epilogue::Logits => ", to logits",
                };
                write!(out, "{outputs} x {inputs}{ending}{}", if bias { ", with a bias" } else { "" })?;
                (format, inputs)
            }
            Shape::Experts(ExpertsShape { experts, chosen, hidden, inner, format, gated, bias, sigmoid }) => {
                write!(out, "{chosen} of {experts}, {inner} x {hidden}")?;
                let notes = [(!gated, ", no gate"), (bias, ", with biases"), (sigmoid, ", sigmoid scores")];
                notes.into_iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| out.write_str(note))?;
                (format, hidden)
            }
        };
        let Some(format) = format else { return Ok(()) };
        let width = format.name();
        match format.group() {
            group if group >= inputs => write!(out, ", {width} by rows"),
            group => write!(out, ", {width} in groups of {group}"),
        }
    }
}
