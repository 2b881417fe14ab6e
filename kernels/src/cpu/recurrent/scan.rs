//! The recurrence. A task is one value head of one sequence. It takes one strip after another through all the
//! sequence's tokens, so a strip stays in the L1 cache, and prefetches the next strip meanwhile. A state that is only
//! overwritten, as in decoding, is changed where it lies.
//!
//! A token costs one sweep over the strip, which also yields what the state recalls for the next token's key. Sums run
//! over the even and the odd lines apart, to hide the latency of an addition.

use paceline_core::States;

use super::{Job, sigmoid};
use crate::Rule;
use crate::cpu::lanes::{self, Lanes};
use crate::cpu::memory::THREAD_SCRATCH;
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::Prefetcher;
use crate::cpu::state::StateLines;
use crate::cpu::tile::{F32x16, LANES};
use crate::cpu::{Cpu, Isa};

/// Below this, softplus is not the identity.
const LINEAR_STEP: f32 = 20.0;
/// Less of a state counts as none, which keeps slow subnormal numbers out of it.
const LEAST_DECAY: f32 = 1e-20;

/// The lines of one turn of a loop, and the sums that they go to in turn.
const UNROLLED: usize = 8;
const CHAINS: usize = 2;

/// One value head's tokens of one sequence.
struct Task<'a> {
    queries: &'a [f32],
    keys: &'a [f32],
    /// They become the results.
    values: &'a mut [F32x16],
    /// Each token's decay, and the factor of its update.
    steps: &'a [[f32; 2]],
    skip: f32,
    /// Room for one strip.
    strip: &'a mut [F32x16],
    states: &'a States,
    lines: &'a StateLines<'a>,
    first_line: usize,
}

pub fn run(cpu: &Cpu, convolved: &mut [f32], job: &Job, lines: &StateLines) {
    let isa = cpu.isa;
    let shape = job.shape;
    let starts = shape.channels();
    let key_len = shape.key_width() * job.rows;
    let (first, second) =
        convolved.split_at_mut(if starts.values == 0 { starts.keys } else { starts.values } * job.rows);
    let (values, queries, keys) = match shape.rule {
        Rule::GatedDelta => (second, &first[..key_len], &first[key_len..]),
        Rule::Mamba2 => (first, &second[key_len..], &second[..key_len]),
    };
    let values = Disjoint::new(values);
    cpu.pool.run(job.segments.len() * shape.value_heads, |task| {
        let (segment, states) = job.segments[task / shape.value_heads];
        let head = task % shape.value_heads;
        let tokens = segment.rows.len();
        let part = |head: usize, size: usize| {
            (head * job.rows + segment.rows.start) * size..(head * job.rows + segment.rows.end) * size
        };
        THREAD_SCRATCH.with_borrow_mut(|scratch| {
            let (strip, steps) = scratch.take(shape.key_size * LANES + 2 * tokens).split_at_mut(shape.key_size * LANES);
            let steps = steps.as_chunks_mut().0;
            steps.iter_mut().zip(segment.rows.clone()).for_each(|(step, row)| *step = step_of(job, row, head));
            let task = Task {
                queries: &queries[part(head / shape.sharing(), shape.key_size)],
                keys: &keys[part(head / shape.sharing(), shape.key_size)],
                // SAFETY: a head's rows of a segment belong to one task.
                values: unsafe { values.slice(part(head, shape.value_size)) }.as_chunks_mut().0,
                steps,
                skip: job.skip.map_or(0.0, |skip| skip[head]),
                strip: strip.as_chunks_mut().0,
                states,
                lines,
                first_line: head * shape.strips() * shape.key_size,
            };
            match shape.rule {
                Rule::GatedDelta => task.run_with::<true>(isa),
                Rule::Mamba2 => task.run_with::<false>(isa),
            }
        });
    });
}

fn step_of(job: &Job, row: usize, head: usize) -> [f32; 2] {
    let columns = job.shape.columns();
    let projection = |first| job.projections(row, first + head)[0];
    let input = projection(columns.steps) + job.step_bias[head];
    let [least, most] = job.step_limits;
    let step = if input > LINEAR_STEP { input } else { input.exp().ln_1p() }.clamp(least, most);
    let decay = (job.rates[head] * step).exp();
    let factor = if job.shape.rule == Rule::GatedDelta { sigmoid(projection(columns.betas)) } else { step };
    [if decay < LEAST_DECAY { 0.0 } else { decay }, factor]
}

impl Task<'_> {
    fn run_with<const DELTA: bool>(self, isa: Isa) {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,fma")]
            fn avx2<const DELTA: bool>(task: Task) {
                // SAFETY: this function has the instruction set.
                unsafe { task.run::<lanes::Avx2, DELTA>() }
            }
            #[target_feature(enable = "avx512f")]
            fn avx512<const DELTA: bool>(task: Task) {
                // SAFETY: as above.
                unsafe { task.run::<lanes::Avx512, DELTA>() }
            }
            match isa {
                Isa::Portable => {}
                // SAFETY: the `Isa` is from `Cpu`, which checked that it is supported.
                Isa::Avx2 => return unsafe { avx2::<DELTA>(self) },
                // SAFETY: as above.
                Isa::Avx512 | Isa::Avx512Bf16 => return unsafe { avx512::<DELTA>(self) },
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _: Isa = isa;
        // SAFETY: plain arrays need no instruction set.
        unsafe { self.run::<F32x16, DELTA>() }
    }

    /// # Safety
    /// It needs the instruction set of `L`.
    #[inline(always)]
    unsafe fn run<L: Lanes, const DELTA: bool>(self) {
        let Self { queries, keys, values, steps, skip, strip, states, lines, first_line } = self;
        let size = strip.len();
        let strips = values.len() / steps.len();
        let read = states.read.as_ref();
        let overwritten = read.filter(|&read| matches!(&states.writes[..], [write] if write.state == *read));
        for index in 0..strips {
            let first_line = first_line + index * size;
            // After the last strip comes another head's, or the convolution's inputs.
            let next = read.map(|read| lines.prefetch(read, first_line + size, size));
            let ahead = &mut Prefetcher::new(next.as_slice(), (usize::from(DELTA) + steps.len()) * size / UNROLLED);
            // SAFETY: the caller vouches for the instruction set. These lines are this head's, no row writes a state
            // that another row reads, and each write is to a state of its own.
            unsafe {
                let (strip, writes) = match overwritten.and_then(|state| lines.in_place(state, first_line, size)) {
                    Some(strip) => (strip, &[][..]),
                    None => {
                        lines.load(strip, read, first_line);
                        (&mut *strip, &states.writes[..])
                    }
                };
                let mut writes = writes.iter().peekable();
                let mut recalled = if DELTA { recall::<L>(strip, &keys[..size], ahead) } else { L::splat(0.0) };
                for (token, &[decay, factor]) in steps.iter().enumerate() {
                    let line = &mut values[token * strips + index];
                    let value = L::load(line);
                    let unknown = if DELTA { recalled.multiply_add(L::splat(-decay), value) } else { value };
                    let next = (token + 1).min(steps.len() - 1);
                    let vectors =
                        [&queries[token * size..][..size], &keys[token * size..][..size], &keys[next * size..][..size]];
                    let update = unknown.times(L::splat(factor));
                    let result;
                    [result, recalled] = sweep::<L, DELTA>(strip, vectors, decay, update, ahead);
                    value.multiply_add(L::splat(skip), result).store(line);
                    if let Some(write) = writes.next_if(|write| write.after == token + 1) {
                        lines.store(strip, &write.state, first_line);
                    }
                }
            }
        }
    }
}

/// `key · strip`, with the bits that [`sweep`] gives it.
#[inline(always)]
unsafe fn recall<L: Lanes>(strip: &[F32x16], key: &[f32], ahead: &mut Prefetcher) -> L {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let mut sums = [L::splat(0.0); CHAINS];
        for (lines, key) in strip.as_chunks::<UNROLLED>().0.iter().zip(key.as_chunks::<UNROLLED>().0) {
            ahead.advance(1);
            for at in 0..UNROLLED {
                sums[at % CHAINS] = L::load(&lines[at]).multiply_add(L::splat(key[at]), sums[at % CHAINS]);
            }
        }
        total(sums)
    }
}

/// Decays the strip and adds `key ⊗ update`. Returns the query times the new strip, and the next key times it.
#[inline(always)]
unsafe fn sweep<L: Lanes, const DELTA: bool>(
    strip: &mut [F32x16],
    [query, key, next_key]: [&[f32]; 3],
    decay: f32,
    update: L,
    ahead: &mut Prefetcher,
) -> [L; 2] {
    let keys = key.as_chunks::<UNROLLED>().0.iter().zip(next_key.as_chunks::<UNROLLED>().0);
    let turns = strip.as_chunks_mut::<UNROLLED>().0.iter_mut().zip(query.as_chunks::<UNROLLED>().0).zip(keys);
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let decay = L::splat(decay);
        let mut results = [L::splat(0.0); CHAINS];
        let mut recalled = results;
        for ((lines, query), (key, next_key)) in turns {
            ahead.advance(1);
            for (at, line) in lines.iter_mut().enumerate() {
                let new = update.multiply_add(L::splat(key[at]), L::load(line).times(decay));
                new.store(line);
                results[at % CHAINS] = new.multiply_add(L::splat(query[at]), results[at % CHAINS]);
                if DELTA {
                    recalled[at % CHAINS] = new.multiply_add(L::splat(next_key[at]), recalled[at % CHAINS]);
                }
            }
        }
        [total(results), total(recalled)]
    }
}

#[inline(always)]
unsafe fn total<L: Lanes>([even, odd]: [L; CHAINS]) -> L {
    // SAFETY: the caller vouches for the instruction set.
    unsafe { even.plus(odd) }
}
