//! Rotary position embeddings, with a head's first half paired with its second, as in transformers.

use super::Cpu;
use super::rowwise::Scaling;
use crate::{Batch, Heads, PositionScaling};

pub fn fill_rotations(out: &mut [f32], frequencies: &[f32], scaling: PositionScaling, batch: &Batch) {
    let half = frequencies.len();
    for (row, position) in batch.segments().iter().flat_map(|segment| segment.rows_and_positions()) {
        let (cosines, sines) = out[2 * half * row..][..2 * half].split_at_mut(half);
        let scale = scaling.at(position);
        for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            *sine = sin * scale;
            *cosine = cos * scale;
        }
    }
}

/// Norms each query and each key of `qkv` on its own.
pub fn norm_heads(cpu: &Cpu, qkv: &mut [f32], heads: Heads, query: Scaling, key: Scaling) {
    let isa = cpu.isa;
    cpu.pool.for_rows(qkv, heads.qkv_width(), |_, row| {
        let mut normed = vec![0.0; heads.size];
        isa.vectorize(
            #[inline(always)]
            || {
                for (head, values) in row.chunks_exact_mut(heads.size).take(heads.query + heads.kv).enumerate() {
                    let norm = if head < heads.query { query } else { key };
                    norm.apply(&mut normed, values, |out, value| *out = value);
                    values.copy_from_slice(&normed);
                }
            },
        );
    });
}

/// A batch's queries, keys and values, with each row's rotation.
#[derive(Clone, Copy)]
pub struct Projections<'a> {
    pub qkv: &'a [f32],
    pub query_rotations: &'a [f32],
    pub key_rotations: &'a [f32],
    pub heads: Heads,
}

impl Projections<'_> {
    #[inline(always)]
    pub fn rotated_query(&self, out: &mut [f32], row: usize, head: usize, scale: f32) {
        self.rotate(out, self.query_rotations, row, head, scale);
    }

    #[inline(always)]
    pub fn rotated_key(&self, out: &mut [f32], row: usize, kv_head: usize) {
        self.rotate(out, self.key_rotations, row, self.heads.query + kv_head, 1.0);
    }

    #[inline(always)]
    pub fn value(&self, row: usize, kv_head: usize) -> &[f32] {
        self.head(row, self.heads.query + self.heads.kv + kv_head)
    }

    #[inline(always)]
    fn head(&self, row: usize, head: usize) -> &[f32] {
        &self.qkv[row * self.heads.qkv_width() + head * self.heads.size..][..self.heads.size]
    }

    #[inline(always)]
    fn rotate(&self, out: &mut [f32], rotations: &[f32], row: usize, head: usize, scale: f32) {
        let half = self.heads.size / 2;
        let (first, second) = self.head(row, head)[..2 * half].split_at(half);
        let (cosines, sines) = rotations[row * 2 * half..][..2 * half].split_at(half);
        let (out_first, out_second) = out[..2 * half].split_at_mut(half);
        for i in 0..half {
            out_first[i] = (first[i] * cosines[i] - second[i] * sines[i]) * scale;
            out_second[i] = (second[i] * cosines[i] + first[i] * sines[i]) * scale;
        }
    }
}
