//! The recurrent layers of Qwen3.5-0.8B and Nemotron-3-Nano, with their convolutions and gated norms.

use std::sync::Arc;

use candle_core::{DType, Result};
use paceline_core::{BlockId, State, StateWrite, States, TokenId};
use paceline_kernels::{
    Batch, CONVOLUTION_TAPS, LayerState, Norm, OutputGate, Recurrence, RecurrentBuffers, RecurrentShape, Rule, Token,
};

use crate::limits::Resource;
use crate::{Bench, MEMORY_BYTES, random, setup, written_cache};

const BLOCK_BYTES: usize = 32 << 10;
const DELTA: RecurrentShape =
    RecurrentShape { rule: Rule::GatedDelta, key_heads: 16, key_size: 128, value_heads: 16, value_size: 128 };
const MAMBA: RecurrentShape =
    RecurrentShape { rule: Rule::Mamba2, key_heads: 8, key_size: 128, value_heads: 64, value_size: 64 };

pub fn all(bench: &mut Bench) -> Result<()> {
    for (name, shape) in [("DeltaNet", DELTA), ("Mamba-2", MAMBA)] {
        for (sequences, tokens) in [(1, 1), (16, 1), (1, 128)] {
            let name = format!("recurrent {name}, {sequences} x {tokens} rows");
            if bench.wants(&name) {
                one(bench, &name, shape, sequences, tokens)?;
            }
        }
    }
    Ok(())
}

fn one(bench: &mut Bench, name: &str, shape: RecurrentShape, sequences: usize, tokens: usize) -> Result<()> {
    let kernels = bench.processor.kernels(setup())?;
    let state_bytes = shape.state_len() * size_of::<f32>();
    let blocks = state_bytes.div_ceil(BLOCK_BYTES);
    let batch = |index: usize| {
        let mut batch = Batch::default();
        for state in index * sequences..(index + 1) * sequences {
            let state: State = (state * blocks..(state + 1) * blocks).map(|block| BlockId(block as u32)).collect();
            batch.push(vec![Token::Known(TokenId(0)); tokens], 1, &[]);
            let writes = vec![StateWrite { after: tokens, state: state.clone() }];
            batch.set_states(Arc::new(States { read: Some(state), writes }));
        }
        batch
    };
    let batches: Vec<Batch> = (0..MEMORY_BYTES / (sequences * state_bytes)).map(batch).collect();
    let cache = &written_cache(&*kernels, BLOCK_BYTES, batches.len() * sequences * blocks)?;
    let rows = sequences * tokens;
    let vector = |len| random(1, len)?.flatten_all();
    let layer = Recurrence {
        shape,
        interleaved: false,
        convolution: &random(CONVOLUTION_TAPS, shape.convolved_width())?,
        convolution_bias: None,
        rates: &vector(shape.value_heads)?.affine(0.04, -0.05)?,
        step_bias: &vector(shape.value_heads)?,
        step_limits: [0.0, f32::INFINITY],
        skip: None,
        norm: &Norm { weight: vector(shape.norm_len())?, epsilon: 1e-6 },
        gate: OutputGate::Silu,
    };
    let buffers = RecurrentBuffers {
        out: &kernels.buffer(DType::F32, rows, shape.value_width())?,
        projected: &random(rows, shape.projected_width())?,
        convolved: &kernels.buffer(DType::F32, rows, shape.convolved_width())?,
    };
    // A token decays each value of the state, adds to it and reads it. The delta rule also recalls from it.
    let products = rows * shape.key_size * shape.value_width() * if shape.rule == Rule::GatedDelta { 4 } else { 3 };
    let needs = [(Resource::RewrittenBytes, sequences * state_bytes), (Resource::F32Products, products)];
    bench.report(name, needs, |call| {
        kernels.recur(buffers, layer, LayerState { cache, first_line: 0 }, &batches[call % batches.len()])
    })
}
