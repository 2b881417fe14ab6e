//! How the matmul of `cuda/tiled.cuh` is cut into blocks and warps.
//!
//! Every block reads all the inputs of its range, and blocks that share outputs read each other's sums. So wide and
//! deep blocks read least, while narrow or shallow ones keep more multiprocessors busy.

use crate::cuda::packing::{STRIP, UNIT};
use crate::cuda::split_k::PARTIAL_BYTES;

/// The tokens of a warp in each kernel, with the most warps that it takes.
pub const VARIANTS: [(usize, usize); 4] = [(8, 16), (16, 16), (32, 8), (64, 8)];
/// The least that a supported GPU gives a block.
const MAX_SHARED_BYTES: usize = 99 << 10;
const STAGES: usize = 4;
const WARP_OUTPUTS: usize = 2 * STRIP;
const MAX_SPLITS: usize = 16;

// The cost model, estimated from data sheets. Its unit of time is what a multiprocessor takes to read one byte.
const MULTIPLY_ADDS_PER_BYTE: f64 = 64.0;
const PIPELINE_FILL: f64 = 16e3;
const SPLIT_K_SYNC: f64 = 32e3;
const SPLIT_K_READ: f64 = 4e3;
/// How much more than its share of the bandwidth a multiprocessor can use while others idle.
const HEADROOM: f64 = 1.25;

/// Up to 16 tokens, inputs and partial sums should add at most this share to the bytes of the weights.
const EXTRA_READS_SHARE: f64 = 0.065;
/// Those reads come from L2, so the limit is lifted where it would cost as much as idling this many multiprocessors.
const MOST_IDLE_MULTIPROCESSORS: f64 = 8.0;

/// What a kernel keeps of a strip's unit, and of an input.
#[derive(Clone, Copy)]
pub struct Widths {
    pub codes_bytes: usize,
    pub record_bytes: usize,
    pub input_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Problem {
    pub widths: Widths,
    pub outputs: usize,
    pub inputs: usize,
    pub group_units: usize,
    /// The most that a block takes.
    pub tokens: usize,
    /// Blocks along the tokens, and how many of them are likely to have any.
    pub row_blocks: usize,
    pub likely_row_blocks: usize,
    pub multiprocessors: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// An index into [`VARIANTS`].
    pub variant: usize,
    /// A block's warps, and below the grid's blocks, along the outputs, the tokens and the inputs.
    pub warps: [usize; 3],
    pub blocks: [usize; 3],
    pub warp_units: usize,
    pub shared_bytes: usize,
}

/// The tokens that a block has room for, if it should take that many.
pub fn block_tokens(tokens: usize) -> usize {
    tokens.next_power_of_two().clamp(8, 128)
}

impl Problem {
    pub fn tiling(&self) -> Tiling {
        let splits = |across| (1..=MAX_SPLITS).map_while(move |splits| self.candidate(across, splits));
        let all: Vec<Tiling> = [1, 2, 4, 8, 16].into_iter().flat_map(splits).collect();
        let least = |among: &mut dyn Iterator<Item = &Tiling>, cost: &dyn Fn(&Tiling) -> f64| {
            *among.min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("the narrowest block always fits")
        };
        let quickest = least(&mut all.iter(), &|tiling| self.time(tiling));
        if self.tokens > 16 {
            return quickest;
        }
        let waste = |tiling: &Tiling| self.waste(tiling).max(EXTRA_READS_SHARE);
        let least_waste = waste(&least(&mut all.iter(), &waste));
        let frugal = least(&mut all.iter().filter(|tiling| waste(tiling) <= least_waste), &|tiling| self.time(tiling));
        let price = (1.0 - self.time(&quickest) / self.time(&frugal)) * self.multiprocessors as f64;
        if price < MOST_IDLE_MULTIPROCESSORS { frugal } else { quickest }
    }

    fn candidate(&self, across: usize, splits: usize) -> Option<Tiling> {
        let variant = VARIANTS.iter().position(|&(tokens, _)| tokens >= self.tokens).unwrap_or(VARIANTS.len() - 1);
        let (tokens, max_warps) = VARIANTS[variant];
        let Widths { codes_bytes, record_bytes, input_bytes } = self.widths;
        let tall = self.tokens.div_ceil(tokens);
        let units = self.inputs.div_ceil(UNIT);
        let columns = self.outputs.div_ceil(WARP_OUTPUTS);
        let narrowest = (tokens / 16).max(1);
        if across < narrowest || across > columns.next_power_of_two().max(narrowest) {
            return None;
        }
        let staged = STAGES * (across * 2 * (codes_bytes + record_bytes) + tall * tokens * UNIT * input_bytes);
        let sums = across * tall * WARP_OUTPUTS * tokens * 4;
        let deepest = (max_warps / (across * tall)).min(MAX_SHARED_BYTES / staged).min(1 + MAX_SHARED_BYTES / sums);
        if deepest == 0 {
            return None;
        }
        // Warps that share a group would each read its scales.
        let whole = if self.group_units <= STAGES { self.group_units } else { 1 };
        let warp_units = units.div_ceil(splits * deepest).max(STAGES).next_multiple_of(whole).min(units);
        let deep = units.div_ceil(warp_units).div_ceil(splits);
        let blocks = [columns.div_ceil(across), self.row_blocks, units.div_ceil(deep * warp_units)];
        let fits = splits == 1 || blocks.iter().product::<usize>() * sums <= self.multiprocessors * PARTIAL_BYTES;
        let shared_bytes = (deep * staged).max((deep - 1) * sums);
        fits.then_some(Tiling { variant, warps: [across, tall, deep], blocks, warp_units, shared_bytes })
    }

    fn time(&self, &Tiling { variant, warps: [across, tall, deep], blocks, warp_units, .. }: &Tiling) -> f64 {
        let outputs = (across * WARP_OUTPUTS).min(self.outputs) as f64;
        let inputs = (deep * warp_units * UNIT) as f64;
        let arithmetic = (tall * VARIANTS[variant].0) as f64 / MULTIPLY_ADDS_PER_BYTE;
        let weights = outputs * inputs * arithmetic.max(self.bytes_per_weight() / HEADROOM);
        let from_l2 = |bytes: f64| bytes / 2.0;
        let block = weights + from_l2((self.tokens * self.widths.input_bytes) as f64 * inputs);
        let waves = (blocks[0] * self.likely_row_blocks * blocks[2]).div_ceil(self.multiprocessors);
        let all_weights = (self.likely_row_blocks * self.outputs * self.inputs) as f64 * self.bytes_per_weight();
        let at_least = all_weights / self.multiprocessors as f64;
        let each_split = SPLIT_K_READ + from_l2((4 * self.tokens) as f64 * outputs);
        let split_k = if blocks[2] > 1 { SPLIT_K_SYNC + blocks[2] as f64 * each_split } else { 0.0 };
        waves as f64 * PIPELINE_FILL + at_least.max(waves as f64 * block) + split_k
    }

    /// The bytes read beside the weights, over those of the codes.
    fn waste(&self, &Tiling { blocks: [columns, _, splits], .. }: &Tiling) -> f64 {
        let inputs = columns * self.tokens * self.inputs * self.widths.input_bytes;
        let sums = if splits > 1 { splits * self.tokens.next_multiple_of(2) * self.outputs * 4 } else { 0 };
        (inputs + sums) as f64 / ((self.outputs * self.inputs) as f64 * self.bytes_per_weight())
    }

    fn bytes_per_weight(&self) -> f64 {
        self.widths.codes_bytes as f64 / (STRIP * UNIT) as f64
    }
}
