//! The hot operations of a decoder, once for CPUs and once for CUDA, behind one trait: [`Kernels`].
//!
//! This crate is the inside of the `paceline` program, not an interface of its own: any release may change it.
//!
//! On a CPU, a row's result does not depend on the other rows or on the number of threads: every
//! sum runs in an order that the row alone decides.
#![allow(unsafe_code)]

mod attention;
mod backend;
mod batch;
mod cache;
pub mod check;
mod choice;
mod collectives;
mod columns;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub mod e2m1;
pub mod e4m3;
mod encoding;
mod experts;
mod fp4_scales;
mod gpu;
mod guesses;
mod indexer;
mod kernels;
mod latent;
mod layer;
mod lora;
mod matrix;
mod ngram_hashes;
mod offloaded;
mod per_layer;
mod processor;
mod quantiser;
mod recurrent;
mod rounding;
mod setup;
mod source;
mod state;
mod streams;

pub use attention::{
    Attention, AttentionLayer, CacheScales, HeadNorms, Heads, LayerCache, NewKv, PositionScaling, QkvLayout, Rotary,
    Rotations,
};
pub use backend::{
    Backends, Epilogue, ExpertsShape, MatmulShape, Operation, PLAIN, ROW_BUCKETS, Selection, Shape, row_bucket,
};
pub use batch::{Batch, Features, Token};
pub use cache::{HostCache, KvCache};
pub use choice::{Choice, Chosen};
pub use collectives::{Collectives, Communicator, Gather};
pub use columns::{Columns, PartRotary};
pub use cpu::Isa;
pub use encoding::{Combination, Encoding, LayerNorm, Nonlinearity, RowTerms};
pub use experts::{Experts, MixInputs, Mixture, Router, Routing, Scoring};
pub use gpu::{Gpu, GpuMemory};
pub use guesses::{ChosenTokens, Guessing};
pub use indexer::{Budget, IndexHeads, IndexLayer, IndexStyle, Indexer};
pub use kernels::Kernels;
pub use latent::{LatentAttention, LatentHeads, LatentLayer, LatentUp};
pub use layer::{Activation, AddNorm, Mlp, Norm, PostNorm, Term};
pub use lora::{AdapterLimits, AdapterPacker, LoraPair, LoraSite, PackedAdapter};
pub use matrix::{Elsewhere, Linear, Matrix};
pub use ngram_hashes::{MAX_NGRAM, MAX_NGRAM_HEADS, NgramHashes, NgramSeed};
pub use offloaded::{Home, OffloadSpeed, Offloaded, OffloadedUse};
pub use per_layer::PerLayerGate;
pub use processor::{Processor, connect, exit_at_once, is_out_of_memory, open_gpu};
pub use quantiser::Quantiser;
pub use recurrent::{CONVOLUTION_TAPS, OutputGate, Recurrence, RecurrentBuffers, RecurrentShape, Rule};
pub use setup::Setup;
pub use source::{Codes, Format, MatrixSource, QuantisedSource, Source, Weight};
pub use state::{LayerState, STATE_LINE, STATE_LINE_BYTES};
pub use streams::{MAX_NGRAM_HISTORY, MAX_STREAMS, StreamOp, StreamShape};
