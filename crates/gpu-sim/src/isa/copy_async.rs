//! `cp.async` and its waits. A copy lands only when its own thread waits for it.

use super::access::{Address, skip_hints};
use super::{Decoder, Preset, bulk, mbarrier};
use crate::Result;
use crate::machine::{Access, AsyncCopy, Machine, Mask, Op, RegisterId, lanes, op};
use crate::ptx::{Operand, Space};

pub fn decode(d: &mut Decoder) -> Result<Op> {
    d.require(&["async"])?;
    if d.flag("bulk") {
        return bulk::decode(d);
    }
    if d.flag("mbarrier") {
        return mbarrier::arrive_after_copies(d);
    }
    match d.require(&["ca", "cg", "commit_group", "wait_group", "wait_all"])? {
        "commit_group" => Ok(op(|machine, mask| {
            commit(machine, mask);
            Ok(())
        })),
        "wait_all" => Ok(op(|machine, mask| {
            commit(machine, mask);
            wait(machine, mask, 0);
            Ok(())
        })),
        "wait_group" => {
            let &[Operand::Integer(newest)] = d.operands()? else { return Err(d.unknown()) };
            Ok(op(
                #[inline(always)]
                move |machine, mask| {
                    wait(machine, mask, newest as u32);
                    Ok(())
                },
            ))
        }
        level => {
            d.require(&["shared", "shared::cta"])?;
            d.require(&["global"])?;
            skip_hints(d);
            let (to, from, len, wanted) = match &d.statement.operands[..] {
                [to, from, Operand::Integer(len)] => (to, from, *len, d.preset(Preset::Constant(*len))),
                [to, from, Operand::Integer(len), wanted] => (to, from, *len, d.source(wanted)?),
                _ => return Err(d.unknown()),
            };
            let to = Address::decode(d, to, Space::Shared)?;
            let from = Address::decode(d, from, Space::Global)?;
            match (level, len) {
                ("ca", 4) => Ok(copy::<4>(to, from, wanted)),
                ("ca", 8) => Ok(copy::<8>(to, from, wanted)),
                (_, 16) => Ok(copy::<16>(to, from, wanted)),
                _ => Err(d.unknown().at(format_args!("it cannot copy {len} bytes"))),
            }
        }
    }
}

/// Reads `wanted` bytes in each lane, and fills the rest of the `N` with zeros.
fn copy<const N: usize>(to: Address, from: Address, wanted: RegisterId) -> Op {
    op(
        #[inline(always)]
        move |machine, mask| {
            let wanted = machine.get(wanted).map(|len| len as u32 as usize);
            let reading = lanes(mask).filter(|&lane| wanted[lane] > 0).fold(0, |all, lane| all | 1 << lane);
            let to = to.resolve(machine, mask, N)?;
            let from = from.resolve(machine, reading, N)?;
            for lane in lanes(mask) {
                let mut bytes = [0; N];
                match wanted[lane] {
                    0 => {}
                    len if len == N => bytes.copy_from_slice(machine.global.read(from[lane], N)?),
                    len if len < N => bytes[..len].copy_from_slice(machine.global.read(from[lane], len)?),
                    len => bail!(IllegalInstruction, "illegal operand: cp.async of {N} bytes with a source of {len}"),
                }
                machine.shared.write(to[lane] as usize, bytes, lane, true)?;
            }
            machine.track(Access::Read, &from, N, reading)?;
            if let Some(counters) = &mut machine.counters {
                counters.global_read(&from, mask, |lane| wanted[lane] as u64);
                counters.shared_access(&to, mask, N);
            }
            let targets = to.map(|at| at as u32);
            let groups = machine.warp.committed_groups;
            machine.warp.copies.push(AsyncCopy { targets, len: N, in_flight: mask, groups });
            Ok(())
        },
    )
}

fn commit(machine: &mut Machine, mask: Mask) {
    lanes(mask).for_each(|lane| machine.warp.committed_groups[lane] += 1);
}

/// Lands every committed group but the `newest`.
#[inline(always)]
fn wait(machine: &mut Machine, mask: Mask, newest: u32) {
    let Machine { warp, shared, .. } = machine;
    for copy in &mut warp.copies {
        for lane in lanes(copy.in_flight & mask) {
            if warp.committed_groups[lane] - copy.groups[lane] > newest {
                shared.land(copy.targets[lane] as usize, copy.len, lane);
                copy.in_flight &= !(1 << lane);
            }
        }
    }
    warp.copies.retain(|copy| copy.in_flight != 0);
}
