//! `mma`, `ldmatrix` and `stmatrix`. In their fragments, lane `4 * group + member` holds a part of row or column `group`.

use super::access::Address;
use super::{Action, Decoder, Preset};
use crate::Result;
use crate::machine::{Machine, Mask, Op, RegisterId, op};
use crate::number::{Float, little_endian};
use crate::ptx::Space;

pub fn whole_warp(d: &mut Decoder, op: Op) -> Action {
    Action::Together { members: d.preset(Preset::Constant(Mask::MAX.into())), op }
}

#[inline(always)]
pub fn check_whole(mask: Mask) -> Result {
    ensure!(mask == Mask::MAX, IllegalInstruction, "partial warp: lanes {:#010x} miss a matrix instruction", !mask);
    Ok(())
}

pub fn mma(d: &mut Decoder) -> Result<Action> {
    d.require_all(&["sync", "aligned", "row", "col", "f32", "f32"])?;
    let shape = d.require(&["m16n8k16", "m16n8k32"])?;
    let a_type = d.take(Float::named);
    let b_type = d.take(Float::named);
    let [targets, a, b, c] = d.operands()?;
    let rows = [
        d.vector(targets, 4, Decoder::target)?,
        d.vector(a, 4, Decoder::source)?,
        d.vector(b, 2, Decoder::source)?,
        d.vector(c, 4, Decoder::source)?,
    ];
    let op = match (shape, a_type.filter(|_| a_type == b_type)) {
        ("m16n8k16", Some(Float::BF16)) => multiply::<2>(rows, |raw| Float::BF16.decode_f32(raw)),
        ("m16n8k16", Some(Float::F16)) => multiply::<2>(rows, |raw| Float::F16.decode_f32(raw)),
        ("m16n8k32", Some(Float::E4M3)) => multiply::<4>(rows, |raw| Float::E4M3.decode_f32(raw)),
        _ => return Err(d.unknown()),
    };
    Ok(whole_warp(d, op))
}

/// The `E` elements of a register, each by lane.
#[inline(always)]
fn unpack<const E: usize>(machine: &Machine, row: RegisterId, decode: &impl Fn(u32) -> f32) -> [[f32; 32]; E] {
    let mut elements = [[0.0; 32]; E];
    for (index, values) in elements.iter_mut().enumerate() {
        for (value, &raw) in values.iter_mut().zip(machine.get(row)) {
            *value = decode(raw as u32 >> (32 / E * index));
        }
    }
    elements
}

/// Element `e` of a register is at depth `E * member + e` in one half of k. A's registers are the upper and lower
/// eight rows of the first half, then of the second; B's are the two halves; C's are columns `2 * member` and the
/// next in the upper rows, then in the lower.
fn multiply<const E: usize>(
    [d, a, b, c]: [Vec<RegisterId>; 4],
    decode: impl Fn(u32) -> f32 + Send + Sync + 'static,
) -> Op {
    op(
        #[inline(always)]
        move |machine, mask| {
            check_whole(mask)?;
            // Indexed as `[half of k][element][member][column]`.
            let mut right = [[[[0f32; 8]; 4]; E]; 2];
            for (half, &row) in right.iter_mut().zip(&b) {
                for (by_member, values) in half.iter_mut().zip(unpack::<E>(machine, row, &decode)) {
                    (0..32).for_each(|lane| by_member[lane % 4][lane / 4] = values[lane]);
                }
            }
            let mut results = [[0; 32]; 4];
            for lower in 0..2 {
                let mut sums = [[0f32; 8]; 8];
                for (half, right) in right.iter().enumerate() {
                    for (left, right) in unpack::<E>(machine, a[2 * half + lower], &decode).iter().zip(right) {
                        accumulate(&mut sums, left, right);
                    }
                }
                for odd in 0..2 {
                    let addends = machine.get(c[2 * lower + odd]);
                    let sums = sums.as_flattened();
                    for (lane, result) in results[2 * lower + odd].iter_mut().enumerate() {
                        *result = (f32::from_bits(addends[lane] as u32) + sums[2 * lane + odd]).to_bits().into();
                    }
                }
            }
            d.iter().zip(&results).for_each(|(&row, values)| machine.set(row, values, mask));
            if let Some(counters) = &mut machine.counters {
                counters.mma += 1;
            }
            Ok(())
        },
    )
}

/// Adds the product of an 8 by 4 and a 4 by 8 matrix.
#[inline(always)]
fn accumulate(sums: &mut [[f32; 8]; 8], left: &[f32; 32], right: &[[f32; 8]; 4]) {
    for (sums, left) in sums.iter_mut().zip(left.as_chunks::<4>().0) {
        for (left, right) in left.iter().zip(right) {
            sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
        }
    }
}

/// Lane `8 * m + r` gives the address of row `r` of matrix `m`, and each matrix fills one register.
pub fn load_matrix(d: &mut Decoder) -> Result<Action> {
    d.require_all(&["sync", "aligned", "m8n8", "b16"])?;
    let count = usize::from(d.require(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
    let space = if d.one_of(&["shared", "shared::cta"]).is_some() { Space::Shared } else { Space::Generic };
    let transposed = d.flag("trans");
    let [targets, address] = d.operands()?;
    let targets = d.vector(targets, count, Decoder::target)?;
    let address = Address::decode(d, address, space)?;
    let givers = Mask::MAX >> (32 - 8 * count);
    let op = op(
        #[inline(always)]
        move |machine, mask| {
            check_whole(mask)?;
            let addresses = address.resolve(machine, givers, 16)?;
            let all_shared = address.take_space(&addresses, &mut { givers }) == Some((Space::Shared, givers));
            ensure!(all_shared, IllegalAddress, "out-of-bounds ldmatrix: an address is not in shared memory");
            for (matrix, &target) in targets.iter().enumerate() {
                let mut rows = [[0; 16]; 8];
                for (row, lane) in rows.iter_mut().zip(8 * matrix..) {
                    *row = machine.shared.read(addresses[lane] as u32 as usize, lane)?;
                }
                let mut values = [0; 32];
                if transposed {
                    for (lane, value) in values.iter_mut().enumerate() {
                        let element = |row: usize| little_endian(&rows[row][lane / 4 * 2..][..2]);
                        *value = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
                    }
                } else {
                    for (value, word) in values.iter_mut().zip(rows.as_flattened().as_chunks().0) {
                        *value = u32::from_le_bytes(*word).into();
                    }
                }
                machine.set(target, &values, mask);
            }
            if let Some(counters) = &mut machine.counters {
                counters.shared_access(&addresses, givers, 16);
            }
            Ok(())
        },
    );
    Ok(whole_warp(d, op))
}

/// The reverse of `load_matrix`.
pub fn store_matrix(d: &mut Decoder) -> Result<Action> {
    d.require_all(&["sync", "aligned", "m8n8", "b16"])?;
    d.require(&["shared", "shared::cta"])?;
    let count = usize::from(d.require(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
    let transposed = d.flag("trans");
    let [address, sources] = d.operands()?;
    let sources = d.vector(sources, count, Decoder::source)?;
    let address = Address::decode(d, address, Space::Shared)?;
    let givers = Mask::MAX >> (32 - 8 * count);
    let op = op(move |machine, mask| {
        check_whole(mask)?;
        let addresses = address.resolve(machine, givers, 16)?;
        for lane in 0..8 * count {
            let words = machine.get(sources[lane / 8]);
            let bytes: [u8; 16] = std::array::from_fn(|byte| {
                let (row, column) = if transposed { (byte / 2, lane % 8) } else { (lane % 8, byte / 2) };
                words[4 * row + column / 2].to_le_bytes()[column % 2 * 2 + byte % 2]
            });
            machine.shared.write(addresses[lane] as usize, bytes, lane, false)?;
        }
        if let Some(counters) = &mut machine.counters {
            counters.shared_access(&addresses, givers, 16);
        }
        Ok(())
    });
    Ok(whole_warp(d, op))
}
