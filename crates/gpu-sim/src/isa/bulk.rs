//! TMA: `cp.async.bulk`, for a range of bytes or for a box of a tensor. A load lands with its mbarrier's phase, and a
//! store holds its shared memory until the wait for its group.

use std::ops::Range;

use super::access::Address;
use super::{Decoder, dependency, mbarrier};
use crate::machine::{Access, CHUNK, Landing, Machine, Mask, Op, RegisterId, lanes, op};
use crate::memory::PARAM_WINDOW;
use crate::ptx::{Operand, Space};
use crate::tensor_map::{TENSOR_MAP_BYTES, swizzled};
use crate::{Result, TensorMap};

/// The side of a copy that is in global memory.
enum Region {
    Range { start: Address, len: RegisterId },
    Box { map: RegisterId, corner: Vec<RegisterId> },
}

/// What one lane copies. In shared memory the rows follow each other.
struct Rows {
    row_bytes: usize,
    /// The bytes of a row that are inside the tensor.
    inside: Range<usize>,
    /// Where those are, for each row that is inside it.
    starts: Vec<Option<u64>>,
    span: usize,
    /// What a load gives for the rest, repeated to 8 bytes.
    filling: [u8; 8],
}

pub fn decode(d: &mut Decoder) -> Result<Op> {
    if d.statement.opcode.contains(".prefetch") {
        return dependency::prefetch_range(d);
    }
    d.symbols.is_pipelined = true;
    if d.flag("commit_group") {
        return Ok(op(|machine, _| {
            machine.warp.stores.commit();
            Ok(())
        }));
    }
    if d.flag("wait_group") {
        d.flag("read");
        let &[Operand::Integer(newest)] = d.operands()? else { return Err(d.unknown()) };
        return Ok(op(move |machine, _| {
            machine.warp.stores.wait(machine.shared, newest);
            Ok(())
        }));
    }
    d.require(&["global"])?;
    // A block is a cluster of its own.
    d.require(&["shared::cta", "shared::cluster"])?;
    let rank = if d.flag("tensor") { Some(d.require(&["1d", "2d", "3d", "4d", "5d"])?) } else { None };
    d.flag("tile");
    let is_store = d.require(&["bulk_group", "mbarrier::complete_tx::bytes"])? == "bulk_group";
    let [first, second, rest @ ..] = &d.statement.operands[..] else { return Err(d.unknown()) };
    let (shared, global) = if is_store { (second, first) } else { (first, second) };
    let shared = Address::decode(d, shared, Space::Shared)?;
    let (region, rest) = match (rank, global, rest) {
        (Some(rank), Operand::Tensor(parts), _) => {
            let rank = usize::from(rank.as_bytes()[0] - b'0');
            (Region::Box { map: d.source(&parts[0])?, corner: d.vector(&parts[1], rank, Decoder::source)? }, rest)
        }
        (None, _, [len, rest @ ..]) => {
            (Region::Range { start: Address::decode(d, global, Space::Global)?, len: d.source(len)? }, rest)
        }
        _ => return Err(d.unknown()),
    };
    match (is_store, rest) {
        (true, []) => Ok(op(move |machine, mask| store(machine, mask, &region, shared))),
        (false, [barrier]) => {
            let barrier = mbarrier::address(d, barrier)?;
            Ok(op(move |machine, mask| load(machine, mask, &region, shared, barrier)))
        }
        _ => Err(d.unknown()),
    }
}

impl Region {
    fn shared_alignment(&self) -> usize {
        if matches!(self, Self::Box { .. }) { 128 } else { CHUNK }
    }

    fn rows(&self, machine: &Machine, lane: usize) -> Result<Rows> {
        match self {
            Self::Range { start, len } => {
                let len = machine.get(*len)[lane] as u32 as usize;
                ensure!(len.is_multiple_of(CHUNK), IllegalInstruction, "illegal operand: a bulk copy of {len} bytes");
                let starts = vec![Some(start.resolve(machine, 1 << lane, CHUNK)?[lane])];
                Ok(Rows { row_bytes: len, inside: 0..len, starts, span: CHUNK, filling: [0; 8] })
            }
            Self::Box { map, corner } => {
                let corner: Vec<i64> = corner.iter().map(|&row| (machine.get(row)[lane] as i32).into()).collect();
                box_rows(&read_map(machine, machine.get(*map)[lane])?, &corner)
            }
        }
    }
}

fn read_map(machine: &Machine, address: u64) -> Result<TensorMap> {
    ensure!(address.is_multiple_of(64), MisalignedAddress, "misaligned tensor map at {address:#x}");
    let in_params = address.checked_sub(PARAM_WINDOW).and_then(|at| machine.params.get(at as usize..));
    match in_params.and_then(|bytes| bytes.get(..TENSOR_MAP_BYTES)) {
        Some(bytes) => TensorMap::decode(bytes),
        None => TensorMap::decode(machine.global.read(address, TENSOR_MAP_BYTES)?),
    }
}

fn box_rows(map: &TensorMap, corner: &[i64]) -> Result<Rows> {
    let rank = map.sizes.len();
    ensure!(corner.len() == rank, IllegalInstruction, "illegal operand: {corner:?} in a tensor of rank {rank}");
    let element = map.element_bytes() as i64;
    let offset = corner[0] * element;
    ensure!(offset % CHUNK as i64 == 0, MisalignedAddress, "misaligned box, at byte {offset} of its rows");
    let row_bytes = map.box_sizes[0] as i64 * element;
    let [first, end] = [0, map.sizes[0] as i64 * element].map(|edge| (edge - offset).clamp(0, row_bytes));
    let start = |mut row: u64| {
        (1..rank).try_fold(map.address.wrapping_add_signed(offset + first), |address, axis| {
            let index = (row % map.box_sizes[axis]).checked_add_signed(corner[axis])?;
            row /= map.box_sizes[axis];
            (index < map.sizes[axis] && first < end).then(|| address + index * map.strides[axis - 1])
        })
    };
    Ok(Rows {
        row_bytes: row_bytes as usize,
        inside: first as usize..end as usize,
        starts: (0..map.box_sizes[1..].iter().product()).map(start).collect(),
        span: map.span(),
        filling: std::array::from_fn(|index| map.filling().to_le_bytes()[index % element as usize]),
    })
}

fn load(machine: &mut Machine, mask: Mask, region: &Region, shared: Address, barrier: Address) -> Result {
    let targets = shared.resolve(machine, mask, region.shared_alignment())?;
    for (lane, barrier) in mbarrier::each(barrier, machine, mask)? {
        let Rows { row_bytes, inside, starts, span, filling } = region.rows(machine, lane)?;
        let mut landings = Vec::new();
        for (index, start) in starts.into_iter().enumerate() {
            let mut row = filling.repeat(row_bytes / filling.len());
            if let Some(start) = start.filter(|_| !inside.is_empty()) {
                row[inside.clone()].copy_from_slice(machine.global.read(start, inside.len())?);
                machine.track_range(Access::Read, start, inside.len(), lane)?;
            }
            let at = targets[lane] as usize + index * row_bytes;
            for (at, chunk) in (at..).step_by(CHUNK).zip(row.as_chunks().0) {
                machine.shared.write_async(swizzled(at, span), chunk)?;
            }
            landings.push(Landing { at, len: row_bytes, is_async: true });
        }
        machine.barriers.add_copy(machine.shared, barrier, &mut landings)?;
    }
    count(machine, mask);
    Ok(())
}

fn store(machine: &mut Machine, mask: Mask, region: &Region, shared: Address) -> Result {
    let sources = shared.resolve(machine, mask, region.shared_alignment())?;
    let mut chunks = Vec::new();
    for lane in lanes(mask) {
        let Rows { row_bytes, inside, starts, span, .. } = region.rows(machine, lane)?;
        for (index, start) in starts.into_iter().enumerate() {
            let Some(start) = start.filter(|_| !inside.is_empty()) else { continue };
            let mut row = Vec::new();
            for at in (sources[lane] as usize + index * row_bytes..).step_by(CHUNK).take(inside.end.div_ceil(CHUNK)) {
                row.extend(machine.shared.read_async(swizzled(at, span), &mut chunks)?);
            }
            machine.global.write(start, inside.len())?.copy_from_slice(&row[inside.clone()]);
            machine.track_range(Access::Write, start, inside.len(), lane)?;
        }
    }
    machine.warp.stores.add(chunks, &[]);
    count(machine, mask);
    Ok(())
}

fn count(machine: &mut Machine, mask: Mask) {
    if let Some(counters) = &mut machine.counters {
        counters.bulk_copies += u64::from(mask.count_ones());
    }
}
