//! Qwen4's residual streams.

mod ngrams;

use std::f32::consts::LOG2_E;

use candle_core::{Result, Tensor};

use super::Cpu;
use super::math::{exp2, sum_of};
use super::memory::{read, write};
use super::pool::Disjoint;
use super::rowwise::Scaling;
use crate::{Batch, Norm, StreamOp, StreamShape};

/// `tokens` gives each row's.
pub fn run(
    cpu: &Cpu,
    shape: StreamShape,
    op: StreamOp,
    batch: &Batch,
    tokens: impl Fn() -> Result<Vec<u32>>,
) -> Result<()> {
    let job = Job { cpu, shape };
    match op {
        StreamOp::Spread { streams, embeddings } => job.spread(streams, embeddings),
        StreamOp::AddNorm { out, streams, delta, norm } => job.add_norm(out, streams, delta, norm),
        StreamOp::Activate { out, projected } => job.activate(out, projected),
        StreamOp::Mix { out, streams, normed, gates, projected } => job.mix(out, streams, normed, gates, projected),
        StreamOp::EmbedNgrams { out, table, hashes, state } => {
            ngrams::embed(out, table, hashes, state, batch, &tokens()?)
        }
        StreamOp::AddValues { out, streams, queries, projected, key_norm, norm } => {
            job.add_values(out, streams, queries, projected, [key_norm, norm])
        }
        StreamOp::AddConvolved { streams, input, weights, dilation, state } => {
            job.add_convolved(streams, input, weights, dilation, state, batch)
        }
    }
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp2(-LOG2_E * x))
}

#[derive(Clone, Copy)]
struct Job<'a> {
    cpu: &'a Cpu,
    shape: StreamShape,
}

impl Job<'_> {
    /// Calls `task` with each row's number, its `width` values in `out`, its streams and their shares.
    fn for_rows(
        self,
        out: &Tensor,
        width: usize,
        streams: &Tensor,
        task: impl Fn(usize, &mut [f32], &mut [f32], &mut [f32]) + Sync,
    ) -> Result<()> {
        let rows = out.dim(0)?;
        let shape = self.shape;
        write(out, &[rows, width], |out| {
            write(streams, &[rows, shape.row_width()], |streams| {
                let out = Disjoint::new(out);
                self.cpu.pool.for_rows(streams, shape.row_width(), |row, streams| {
                    let (streams, shares) = streams.split_at_mut(shape.all());
                    // SAFETY: each row belongs to one task.
                    task(row, unsafe { out.slice(row * width..(row + 1) * width) }, streams, shares);
                });
            })
        })?
    }

    fn spread(self, streams: &Tensor, embeddings: &Tensor) -> Result<()> {
        let width = self.shape.width;
        self.for_rows(embeddings, width, streams, |_, embedding, streams, _| {
            streams.chunks_exact_mut(width).for_each(|stream| stream.copy_from_slice(embedding));
        })
    }

    fn add_norm(self, out: &Tensor, streams: &Tensor, delta: Option<&Tensor>, norm: &Norm) -> Result<()> {
        let isa = self.cpu.isa;
        let width = self.shape.width;
        let rows = out.dim(0)?;
        let delta = delta.map(|delta| read::<f32>(delta, &[rows, width])).transpose()?;
        let delta = delta.as_deref();
        let weights = &*read::<f32>(&norm.weight, &[self.shape.all()])?;
        let epsilon = norm.epsilon;
        self.for_rows(out, self.shape.all(), streams, |row, out, streams, shares| {
            let delta = delta.map_or(&[][..], |delta| &delta[row * width..][..width]);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (index, stream) in streams.chunks_exact_mut(width).enumerate() {
                        let share = shares[index];
                        stream.iter_mut().zip(delta).for_each(|(sum, term)| *sum += share * term);
                        let norm = Scaling { weight: &weights[index * width..], epsilon };
                        norm.apply(&mut out[index * width..], stream, |out, value| *out = value);
                    }
                },
            );
        })
    }

    fn activate(self, out: &Tensor, projected: &Tensor) -> Result<()> {
        let (rows, rank) = out.dims2()?;
        let stride = projected.dim(1)?;
        let projected = read::<f32>(projected, &[rows, stride])?;
        let count = self.shape.count as f32;
        write(out, &[rows, rank], |out: &mut [f32]| {
            for (out, projected) in out.chunks_exact_mut(rank).zip(projected.chunks_exact(stride)) {
                out.iter_mut().zip(projected).for_each(|(out, value)| *out = value / count * sigmoid(value / count));
            }
        })
    }

    fn mix(
        self,
        out: &Tensor,
        streams: &Tensor,
        normed: &Tensor,
        gates: &Tensor,
        projected: Option<&Tensor>,
    ) -> Result<()> {
        let isa = self.cpu.isa;
        let StreamShape { count, width } = self.shape;
        let all = self.shape.all();
        let rows = out.dim(0)?;
        let normed = &*read::<f32>(normed, &[rows, all])?;
        let gates = &*read::<f32>(gates, &[rows, all])?;
        let stride = projected.map_or(Ok(0), |projected| projected.dim(1))?;
        let projected = projected.map(|projected| read::<f32>(projected, &[rows, stride])).transpose()?;
        let projected = projected.as_deref();
        let each = (count as f32).recip();
        self.for_rows(out, width, streams, |row, out, _, shares| {
            isa.vectorize(
                #[inline(always)]
                || {
                    out.fill(0.0);
                    for start in (row * all..).step_by(width).take(count) {
                        for ((out, value), gate) in out.iter_mut().zip(&normed[start..]).zip(&gates[start..]) {
                            *out += sigmoid(*gate) * value * each;
                        }
                    }
                },
            );
            let projected = projected.map_or(&[][..], |projected| &projected[(row + 1) * stride - count..][..count]);
            shares.iter_mut().zip(projected).for_each(|(share, value)| *share = 2.0 * sigmoid(value * each));
        })
    }

    fn add_values(
        self,
        out: &Tensor,
        streams: &Tensor,
        queries: &Tensor,
        projected: &Tensor,
        norms: [&Norm; 2],
    ) -> Result<()> {
        let isa = self.cpu.isa;
        let width = self.shape.width;
        let all = self.shape.all();
        let rows = out.dim(0)?;
        let queries = &*read::<f32>(queries, &[rows, all])?;
        let projected = &*read::<f32>(projected, &[rows, all + width])?;
        let key_weights = &*read::<f32>(&norms[0].weight, &[all])?;
        let weights = &*read::<f32>(&norms[1].weight, &[all])?;
        let [key_epsilon, epsilon] = norms.map(|norm| norm.epsilon);
        self.for_rows(out, all, streams, |row, out, streams, _| {
            let (keys, value) = projected[row * (all + width)..][..all + width].split_at(all);
            let mut terms = vec![0.0; width];
            isa.vectorize(
                #[inline(always)]
                || {
                    for start in (0..all).step_by(width) {
                        terms.copy_from_slice(&queries[row * all + start..][..width]);
                        let key_norm = Scaling { weight: &key_weights[start..], epsilon: key_epsilon };
                        key_norm.apply(&mut terms, &keys[start..][..width], |query, key| *query *= key);
                        let score = sum_of(&terms, |term| term) / (width as f32).sqrt();
                        let gate = sigmoid(score.abs().max(1e-6).sqrt().copysign(score));
                        for ((term, sum), value) in terms.iter_mut().zip(&mut streams[start..]).zip(value) {
                            *term = gate * value;
                            *sum += *term;
                        }
                        let norm = Scaling { weight: &weights[start..], epsilon };
                        norm.apply(&mut out[start..], &terms, |out, value| *out = value);
                    }
                },
            );
        })
    }
}
