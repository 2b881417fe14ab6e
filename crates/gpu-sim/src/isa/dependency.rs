//! `griddepcontrol`, and the prefetches that a dependent kernel issues before its wait.

use super::Decoder;
use super::access::{Address, skip_hints};
use crate::Result;
use crate::machine::{Op, lanes, op};
use crate::ptx::Space;

pub fn control(d: &mut Decoder) -> Result<Op> {
    Ok(match d.require(&["wait", "launch_dependents"])? {
        "wait" => op(|machine, mask| {
            machine.warp.waited |= mask;
            Ok(())
        }),
        _ => op(|machine, mask| {
            machine.warp.triggered_early |= mask & !machine.warp.waited != 0;
            Ok(())
        }),
    })
}

/// A prefetch changes no value, so only its address is checked.
pub fn prefetch(d: &mut Decoder) -> Result<Op> {
    d.flag("global");
    d.require(&["L1", "L2", "L2::evict_last", "L2::evict_normal"])?;
    let [address] = d.operands()?;
    let address = Address::decode(d, address, Space::Global)?;
    Ok(op(move |machine, mask| {
        let addresses = address.resolve(machine, mask, 1)?;
        lanes(mask).try_for_each(|lane| machine.global.check_bounds(addresses[lane], 1))
    }))
}

/// `cp.async.bulk.prefetch`.
pub fn prefetch_range(d: &mut Decoder) -> Result<Op> {
    d.require_all(&["prefetch", "L2", "global"])?;
    skip_hints(d);
    let [address, len] = d.operands()?;
    let address = Address::decode(d, address, Space::Global)?;
    let len = d.source(len)?;
    Ok(op(move |machine, mask| {
        let addresses = address.resolve(machine, mask, 16)?;
        lanes(mask).try_for_each(|lane| {
            let len = machine.get(len)[lane] as u32 as usize;
            ensure!(len.is_multiple_of(16), IllegalInstruction, "illegal operand: a bulk prefetch of {len} bytes");
            machine.global.check_bounds(addresses[lane], len)
        })
    }))
}
