//! Barriers, and the instructions in which lanes exchange values.

use super::tensor::whole_warp;
use super::{Action, Decoder};
use crate::Result;
use crate::machine::{Machine, Mask, Op, RegisterId, lanes, op};
use crate::ptx::Operand;

/// What a lane gets from one that takes no part: undefined on a GPU, and here a NaN in every format.
const UNDEFINED: u64 = 0x7fff_7fff;

/// An instruction for the lanes in `members`, a mask that must name each lane that runs it.
fn together(members: RegisterId, f: impl Fn(&mut Machine, Mask) + Send + Sync + 'static) -> Action {
    let op = op(
        #[inline(always)]
        move |machine, mask| {
            let masks = machine.get(members);
            let named = (0..32).fold(0, |all, lane| all | masks[lane] as Mask & 1 << lane);
            let strays = mask & !named;
            ensure!(strays == 0, IllegalInstruction, "illegal operand: lanes {strays:#010x} are not in their mask");
            f(machine, mask);
            Ok(())
        },
    );
    Action::Together { members, op }
}

pub fn barrier(d: &mut Decoder) -> Result<Action> {
    let waits = d.require(&["sync", "arrive"])? == "sync";
    if waits && d.flag("warp") {
        let [members] = d.operands()?;
        return Ok(together(d.source(members)?, |_, _| {}));
    }
    d.flag("cta");
    d.flag("aligned");
    d.symbols.is_pipelined |= d.statement.operands.len() == 2;
    match &d.statement.operands[..] {
        [id] if waits => Ok(Action::Barrier { id: d.source(id)?, threads: None }),
        [id, threads] if waits => Ok(Action::Barrier { id: d.source(id)?, threads: Some(d.source(threads)?) }),
        [id, _] => arrive(d, id),
        _ => Err(d.unknown()),
    }
}

fn arrive(d: &mut Decoder, id: &Operand) -> Result<Action> {
    let id = d.source(id)?;
    let op = op(move |machine, mask| {
        let id = machine.get(id)[mask.trailing_zeros() as usize] as u32 as usize;
        machine.barriers.events += 1;
        let Some(arrivals) = machine.barriers.named.get_mut(id) else {
            bail!(IllegalInstruction, "illegal operand: no such barrier")
        };
        arrivals.threads += 32;
        machine.shared.release(&mut arrivals.knowledge);
        Ok(())
    });
    Ok(whole_warp(d, op))
}

/// The lowest lane is elected.
pub fn elect(d: &mut Decoder) -> Result<Action> {
    d.require(&["sync"])?;
    let [targets, members] = d.operands()?;
    let (leader, Some(is_leader)) = d.target_pair(targets)? else { return Err(d.unknown()) };
    Ok(together(d.source(members)?, move |machine, mask| {
        let first = mask.trailing_zeros();
        machine.set(leader, &[first.into(); 32], mask);
        machine.set(is_leader, &std::array::from_fn(|lane| (lane == first as usize).into()), mask);
    }))
}

pub fn shuffle(d: &mut Decoder) -> Result<Action> {
    d.require_all(&["sync", "b32"])?;
    // Each takes the lane, the operand, the segment mask and the bound, and gives the source lane and its validity.
    match d.require(&["up", "down", "bfly", "idx"])? {
        "up" => shuffle_by(d, |lane, b, _, bound| (lane - b, lane - b >= bound)),
        "down" => shuffle_by(d, |lane, b, _, bound| (lane + b, lane + b <= bound)),
        "bfly" => shuffle_by(d, |lane, b, _, bound| (lane ^ b, lane ^ b <= bound)),
        _ => shuffle_by(d, |lane, b, segment, bound| {
            let source = lane & segment | b & !segment;
            (source, source <= bound)
        }),
    }
}

fn shuffle_by(
    d: &mut Decoder,
    pick: impl Fn(i32, i32, i32, i32) -> (i32, bool) + Send + Sync + 'static,
) -> Result<Action> {
    let [targets, a, b, c, members] = d.operands()?;
    let (target, predicate) = d.target_pair(targets)?;
    let a = d.source(a)?;
    let b = d.source(b)?;
    let c = d.source(c)?;
    let members = d.source(members)?;
    Ok(together(
        members,
        #[inline(always)]
        move |machine, mask| {
            let [a, b, c, members] = [a, b, c, members].map(|row| machine.get(row));
            let mut values = [0; 32];
            let mut in_range = [0; 32];
            for lane in 0..32 {
                let segment = c[lane] as i32 >> 8 & 31;
                let clamp = c[lane] as i32 & 31;
                let bound = lane as i32 & segment | clamp & !segment;
                let (source, valid) = pick(lane as i32, b[lane] as i32 & 31, segment, bound);
                let source = if valid { source as usize & 31 } else { lane };
                values[lane] = if (mask & members[lane] as Mask) >> source & 1 == 1 { a[source] } else { UNDEFINED };
                in_range[lane] = valid.into();
            }
            machine.set(target, &values, mask);
            if let Some(predicate) = predicate {
                machine.set(predicate, &in_range, mask);
            }
        },
    ))
}

pub fn vote(d: &mut Decoder) -> Result<Action> {
    d.require(&["sync"])?;
    let mode = d.require(&["all", "any", "uni", "ballot"])?;
    d.require(&[if mode == "ballot" { "b32" } else { "pred" }])?;
    let count: fn(Mask, Mask) -> u64 = match mode {
        "all" => |ayes, voters| (ayes == voters).into(),
        "any" => |ayes, _| (ayes != 0).into(),
        "uni" => |ayes, voters| (ayes == 0 || ayes == voters).into(),
        _ => |ayes, _| ayes.into(),
    };
    let [target, predicate, members] = d.operands()?;
    let target = d.target(target)?;
    let predicate = d.predicate(predicate)?;
    let members = d.source(members)?;
    Ok(together(members, move |machine, mask| {
        let ayes = machine.holds(predicate) & mask;
        let results = machine.get(members).map(|members| count(ayes & members as Mask, mask & members as Mask));
        machine.set(target, &results, mask);
    }))
}

pub fn reduce(d: &mut Decoder) -> Result<Action> {
    d.require(&["sync"])?;
    let int = d.int_type()?;
    let combine: fn(i64, i64) -> i64 = match d.require(&["add", "min", "max", "and", "or", "xor"])? {
        "add" => i64::wrapping_add,
        "min" => i64::min,
        "max" => i64::max,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        _ => |a, b| a ^ b,
    };
    let (target, [source, members]) = d.rows()?;
    Ok(together(members, move |machine, mask| {
        let value = |lane: usize| int.extend(machine.get(source)[lane]) as i64;
        let total = |members: u64| lanes(mask & members as Mask).map(value).reduce(combine).unwrap_or(0) as u64;
        let results = machine.get(members).map(total);
        machine.set(target, &results, mask);
    }))
}

pub fn active_mask(d: &mut Decoder) -> Result<Op> {
    d.require(&["b32"])?;
    let (target, []) = d.rows()?;
    Ok(op(move |machine, mask| {
        machine.set(target, &[mask.into(); 32], mask);
        Ok(())
    }))
}
