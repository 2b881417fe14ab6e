//! `mbarrier`, and the fences.

use super::access::Address;
use super::{Action, Decoder, Preset};
use crate::Result;
use crate::machine::{Landing, Machine, Mask, Op, lanes, op};
use crate::ptx::{Operand, Space};

const BARRIER_BYTES: usize = 8;

pub fn address(d: &mut Decoder, operand: &Operand) -> Result<Address> {
    d.symbols.is_pipelined = true;
    Address::decode(d, operand, Space::Shared)
}

/// Each lane in `mask`, with the address of its barrier.
pub fn each(barrier: Address, machine: &Machine, mask: Mask) -> Result<impl Iterator<Item = (usize, usize)> + use<>> {
    let addresses = barrier.resolve(machine, mask, BARRIER_BYTES)?;
    Ok(lanes(mask).map(move |lane| (lane, addresses[lane] as usize)))
}

pub fn decode(d: &mut Decoder) -> Result<Action> {
    d.require(&["b64"])?;
    d.require(&["shared", "shared::cta"])?;
    d.one_of(&["acquire", "release"]);
    d.flag("cta");
    let arrives = d.flag("arrive");
    let [zero, one] = [0, 1].map(|value| d.preset(Preset::Constant(value)));
    let name = d.one_of(&["init", "inval", "expect_tx", "try_wait", "test_wait"]);
    let (barrier, bytes, count) = match (arrives, name, &d.statement.operands[..]) {
        (false, Some("init"), [barrier, count]) => return initialise(d, barrier, count).map(Action::Run),
        (false, Some("inval"), [barrier]) => return invalidate(d, barrier).map(Action::Run),
        (false, Some("try_wait" | "test_wait"), [done, barrier, parity, ..]) => return wait(d, done, barrier, parity),
        (false, Some("expect_tx"), [barrier, bytes]) => (barrier, d.source(bytes)?, zero),
        (true, Some("expect_tx"), [Operand::Name("_"), barrier, bytes]) => (barrier, d.source(bytes)?, one),
        (true, None, [Operand::Name("_"), barrier]) => (barrier, zero, one),
        (true, None, [Operand::Name("_"), barrier, count]) => (barrier, zero, d.source(count)?),
        _ => return Err(d.unknown()),
    };
    let barrier = address(d, barrier)?;
    Ok(Action::Run(op(move |machine, mask| {
        each(barrier, machine, mask)?.try_for_each(|(lane, at)| {
            let amounts = [bytes, count].map(|row| machine.get(row)[lane] & 0xffff_ffff);
            machine.barriers.arrive(machine.shared, at, amounts, &mut Vec::new())
        })
    })))
}

fn initialise(d: &mut Decoder, barrier: &Operand, count: &Operand) -> Result<Op> {
    let barrier = address(d, barrier)?;
    let count = d.source(count)?;
    Ok(op(move |machine, mask| {
        each(barrier, machine, mask)?.try_for_each(|(lane, at)| {
            let count = machine.get(count)[lane] & 0xffff_ffff;
            machine.barriers.initialise(machine.shared, at, count, lane)
        })
    }))
}

fn invalidate(d: &mut Decoder, barrier: &Operand) -> Result<Op> {
    let barrier = address(d, barrier)?;
    Ok(op(move |machine, mask| {
        each(barrier, machine, mask)?.try_for_each(|(_, at)| machine.barriers.invalidate(machine.shared, at))
    }))
}

fn wait(d: &mut Decoder, done: &Operand, barrier: &Operand, parity: &Operand) -> Result<Action> {
    d.require(&["parity"])?;
    let done = d.target(done)?;
    let barrier = address(d, barrier)?;
    let parity = d.source(parity)?;
    let op = op(move |machine, mask| {
        let mut outcomes = [0; 32];
        // A whole warp usually asks the same question.
        let mut latest = (None, false);
        for (lane, at) in each(barrier, machine, mask)? {
            let parity = machine.get(parity)[lane];
            if latest.0 != Some((at, parity)) {
                latest = (Some((at, parity)), machine.barriers.try_wait(machine.shared, at, parity)?);
            }
            outcomes[lane] = latest.1.into();
        }
        machine.set(done, &outcomes, mask);
        Ok(())
    });
    Ok(Action::Poll { done, op })
}

/// `cp.async.mbarrier.arrive.noinc`: a lane's copies so far land with the barrier's phase.
pub fn arrive_after_copies(d: &mut Decoder) -> Result<Op> {
    d.require_all(&["arrive", "noinc", "b64"])?;
    d.require(&["shared", "shared::cta"])?;
    let [barrier] = d.operands()?;
    let barrier = address(d, barrier)?;
    Ok(op(move |machine, mask| {
        let mut landings = Vec::new();
        for (lane, at) in each(barrier, machine, mask)? {
            for copy in machine.warp.copies.iter_mut().filter(|copy| copy.in_flight >> lane & 1 == 1) {
                landings.push(Landing { at: copy.targets[lane] as usize, len: copy.len, is_async: false });
                copy.in_flight &= !(1 << lane);
            }
            machine.barriers.arrive(machine.shared, at, [0, 1], &mut landings)?;
        }
        machine.warp.copies.retain(|copy| copy.in_flight != 0);
        Ok(())
    }))
}

/// Every write is visible at once, except to the async proxy.
pub fn fence(d: &mut Decoder) -> Result<Op> {
    if d.flag("mbarrier_init") {
        d.require_all(&["release", "cluster"])?;
    } else if !d.flag("proxy") {
        d.one_of(&["sc", "acq_rel"]);
        d.require(&["cta", "gl", "gpu", "sys"])?;
    } else if d.flag("tensormap::generic") {
        d.require(&["acquire", "release"])?;
        d.require(&["cta", "gpu", "sys"])?;
    } else {
        d.require(&["async"])?;
        if d.one_of(&["shared::cta", "shared::cluster", "global"]) != Some("global") {
            return Ok(op(|machine, _| {
                machine.shared.fence_proxy();
                Ok(())
            }));
        }
    }
    Ok(op(|_, _| Ok(())))
}
