//! Mixtures of experts, replayed from a recording. The router's sums are exact, so both sides choose the same experts.

use candle_core::Result;

use super::matrices::Storage::{self, Floats, Quantised, Shuffled};
use super::matrices::{exact_in_fp8, linear};
use super::quantised::{FP8_BLOCKS, FP8_INPUTS, INT4_PLAIN, INT4_ZEROS, allowance};
use super::{Pair, download, poisoned, random, upload};
use crate::{Batch, Experts, Format, Source};

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    experts: usize,
    chosen: usize,
    width: usize,
    inner: usize,
    normalise: bool,
    /// The parts of the gate and up projection, for each expert in turn. The first is also how `down` is stored.
    storage: &'static [&'static [Storage]],
}

const SMALL: Case =
    Case { rows: 5, experts: 4, chosen: 2, width: 96, inner: 64, normalise: true, storage: &[&[Floats]] };
const MIXED: &[&[Storage]] =
    &[&[Shuffled(INT4_ZEROS), Shuffled(INT4_PLAIN)], &[Floats], &[Quantised(INT4_PLAIN), Floats]];

pub fn compare_all(pair: &mut Pair) -> Result<()> {
    let fp8: &[&[Storage]] = &[&[Quantised(FP8_BLOCKS)]];
    let int4: &[&[Storage]] = &[&[Quantised(INT4_ZEROS)]];
    let cases = [
        Case { rows: 1, ..SMALL },
        Case { rows: 11, width: 72, inner: 40, normalise: false, ..SMALL },
        Case { rows: 3, experts: 70, chosen: 8, width: 32, inner: 32, normalise: false, ..SMALL },
        Case { rows: 25, ..SMALL },
        // Some experts have more tokens than a block takes.
        Case { rows: 150, experts: 3, chosen: 3, width: 32, inner: 32, ..SMALL },
        Case { storage: fp8, width: 160, ..SMALL },
        Case { storage: fp8, rows: 40, ..SMALL },
        Case { storage: int4, ..SMALL },
        Case { storage: int4, rows: 20, experts: 2, chosen: 1, width: 2080, inner: 32, ..SMALL },
        Case { storage: MIXED, rows: 18, ..SMALL },
    ];
    cases.into_iter().try_for_each(|case| compare(pair, case))
}

/// For a layer that has matrices of these kinds.
pub fn tolerance(pair: &Pair, parts: &[Storage]) -> f32 {
    let has_fp8 = parts.iter().any(|part| matches!(part.format(), Some(Format::Fp8 { .. })));
    3.0 * (2.0 * pair.one_rounding() + allowance(pair, parts)) + f32::from(has_fp8) * FP8_INPUTS
}

fn compare(pair: &mut Pair, case: Case) -> Result<()> {
    let Case { rows, experts: count, chosen, width, inner, normalise, storage } = case;
    let tolerance = tolerance(pair, &storage.concat());
    pair.compare_sides("experts", case, tolerance, |side| {
        let kernels = side.kernels;
        let parts = |expert: usize| storage[expert % storage.len()];
        // The last two experts tie in every row.
        let router = random(count - 1, width, 1)?;
        let router = (candle_core::Tensor::cat(&[&router, &router.narrow(0, count - 2, 1)?], 0)? / 4.0)?;
        let gate_up = (0..count).map(|expert| linear(side, parts(expert), (2 * inner, width), expert as u64));
        let down = (0..count).map(|expert| linear(side, &parts(expert)[..1], (width, inner), (count + expert) as u64));
        let mixture = kernels.mixture(Experts {
            router: kernels.load_matrices(&[Source::Floats(&router)])?.remove(0),
            gate_up: gate_up.collect::<Result<_>>()?,
            down: down.collect::<Result<_>>()?,
            chosen,
            normalise,
        })?;
        let input = upload(kernels, &exact_in_fp8(rows, width)?, kernels.activation_dtype())?;
        let out = poisoned(kernels, input.dtype(), rows, width)?;
        let batch = Batch::blank(rows);
        let pass = || kernels.mix(&out, &input, &mixture);
        kernels.record(&batch, &pass)?;
        kernels.run(&batch, &pass)?;
        download(&out)
    })
}
