//! Loads, stores and atomics.

use super::decoder::{Decoder, Int, Type};
use crate::Result;
use crate::machine::{Access, Machine, Mask, Op, RegisterId, WarpRegister, lanes, op};
use crate::memory::{LOCAL_WINDOW, PARAM_WINDOW, SHARED_WINDOW};
use crate::number::{Float, Rounding, little_endian};
use crate::ptx::{Operand, Space};

#[derive(Clone, Copy)]
pub struct Address {
    base: RegisterId,
    offset: u64,
    space: Space,
    /// What a load from here counts as.
    read: Access,
}

fn window(space: Space) -> u64 {
    match space {
        Space::Shared => SHARED_WINDOW,
        Space::Local => LOCAL_WINDOW,
        Space::Param => PARAM_WINDOW,
        _ => 0,
    }
}

impl Address {
    pub fn decode(d: &mut Decoder, operand: &Operand, mut space: Space) -> Result<Self> {
        let Operand::Offset(base, offset) = operand else {
            bail!(InvalidPtx, "expected an address, found {operand:?}")
        };
        if let (Operand::Name(name), Space::Generic) = (&**base, space) {
            space = d.variable(name)?.0;
        }
        Ok(Self { base: d.source(base)?, offset: *offset, space, read: Access::Read })
    }

    /// Each lane's address, checked for alignment.
    #[inline(always)]
    pub fn resolve(self, machine: &Machine, mask: Mask, align: usize) -> Result<WarpRegister> {
        let width = if matches!(self.space, Space::Global | Space::Generic) { u64::MAX } else { u32::MAX.into() };
        let mut addresses = *machine.get(self.base);
        let mut all = 0;
        for address in &mut addresses {
            *address = address.wrapping_add(self.offset) & width;
            all |= *address;
        }
        let misaligned = |address: u64| address & (align as u64 - 1) != 0;
        if misaligned(all)
            && let Some(lane) = lanes(mask).find(|&lane| misaligned(addresses[lane]))
        {
            bail!(MisalignedAddress, "misaligned access of {align} bytes at {:#x} by lane {lane}", addresses[lane]);
        }
        Ok(addresses)
    }

    /// Takes from `mask` the lanes that point into the same space as its first, and returns them with that space.
    #[inline(always)]
    pub fn take_space(self, addresses: &WarpRegister, mask: &mut Mask) -> Option<(Space, Mask)> {
        let first = lanes(*mask).next()?;
        if self.space != Space::Generic {
            return Some((self.space, std::mem::take(mask)));
        }
        let space_of = |lane: usize| match addresses[lane] >> 32 << 32 {
            SHARED_WINDOW => Space::Shared,
            LOCAL_WINDOW => Space::Local,
            PARAM_WINDOW => Space::Param,
            _ => Space::Global,
        };
        let alike = lanes(*mask).filter(|&lane| space_of(lane) == space_of(first)).fold(0, |all, lane| all | 1 << lane);
        *mask &= !alike;
        Some((space_of(first), alike))
    }
}

/// Takes the modifiers that only steer caches and ordering. Here every write is visible at once.
pub fn skip_hints(d: &mut Decoder) {
    const HINTS: &str = "ca cg cs lu cv wb wt volatile weak relaxed acquire release acq_rel cta gpu sys \
        L1::no_allocate L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L2::64B L2::128B L2::256B";
    while d.take(|name| HINTS.split(' ').find(|hint| *hint == name)).is_some() {}
}

fn local<'a>(machine: &'a mut Machine, lane: usize, address: u64, len: usize) -> Result<&'a mut [u8]> {
    let at = address as u32 as usize;
    let size = machine.warp.local.len() / 32;
    ensure!(at + len <= size, IllegalAddress, "out-of-bounds local access of {len} bytes at {at} of {size}");
    Ok(&mut machine.warp.local[lane * size + at..][..len])
}

/// Calls `$f::<element bytes, total bytes>`, so that the loops over bytes have fixed lengths.
macro_rules! with_sizes {
    ($d:ident, $f:ident($address:ident, $rows:ident, $int:ident)) => {
        with_sizes!($d, $f($address, $rows, $int), 1 1, 1 2, 1 4, 2 2, 2 4, 2 8, 4 4, 4 8, 4 16, 8 8, 8 16)
    };
    ($d:ident, $f:ident($address:ident, $rows:ident, $int:ident), $($element:literal $total:literal),*) => {
        match ($int.bits as usize / 8, $int.bits as usize / 8 * $rows.len()) {
            $(($element, $total) => Ok($f::<$element, $total>($address, $rows, $int)),)*
            _ => Err($d.unknown()),
        }
    };
}

fn modifiers(d: &mut Decoder) -> Result<(Space, usize, Int)> {
    skip_hints(d);
    let count = if d.flag("v2") {
        2
    } else if d.flag("v4") {
        4
    } else {
        1
    };
    Ok((d.take(Space::named).unwrap_or(Space::Generic), count, d.any_type()?.raw()))
}

pub fn load(d: &mut Decoder) -> Result<Op> {
    let read = if d.flag("nc") { Access::ConstantRead } else { Access::Read };
    let (space, count, int) = modifiers(d)?;
    let [targets, address] = d.operands()?;
    let targets = d.vector(targets, count, Decoder::target)?;
    let address = Address::decode(d, address, space)?;
    let address = Address { read, ..address };
    with_sizes!(d, sized_load(address, targets, int))
}

fn sized_load<const E: usize, const N: usize>(address: Address, targets: Vec<RegisterId>, int: Int) -> Op {
    op(
        #[inline(always)]
        move |machine, mask| {
            let addresses = address.resolve(machine, mask, N)?;
            let mut data = [[0; N]; 32];
            let mut rest = mask;
            // Parameters and lengths are read by a whole warp from one address.
            let uniform = addresses.iter().fold(0, |differences, address| differences | address ^ addresses[0]) == 0;
            while let Some((space, mask)) = address.take_space(&addresses, &mut rest) {
                let broadcast = uniform && matches!(space, Space::Param | Space::Global);
                for lane in lanes(if broadcast { 1 } else { mask }) {
                    let at = addresses[lane] as u32 as usize;
                    match space {
                        Space::Shared => data[lane] = machine.shared.read(at, lane)?,
                        Space::Local => data[lane].copy_from_slice(local(machine, lane, addresses[lane], N)?),
                        Space::Param => match machine.params.get(at..at + N) {
                            Some(bytes) => data[lane].copy_from_slice(bytes),
                            None => bail!(IllegalAddress, "out-of-bounds read of parameter byte {at}"),
                        },
                        _ => data[lane].copy_from_slice(machine.global.read(addresses[lane], N)?),
                    }
                }
                if broadcast {
                    data = [data[0]; 32];
                }
                if space == Space::Global {
                    machine.track(address.read, &addresses, N, mask)?;
                }
                match (&mut machine.counters, space) {
                    (Some(counters), Space::Global) => counters.global_read(&addresses, mask, |_| N as u64),
                    (Some(counters), Space::Shared) => counters.shared_access(&addresses, mask, N),
                    _ => {}
                }
            }
            for (index, &target) in targets[..N / E].iter().enumerate() {
                let mut values = [0; 32];
                for (value, bytes) in values.iter_mut().zip(&data) {
                    *value = int.extend(little_endian(&bytes[index * E..][..E]));
                }
                machine.set(target, &values, mask);
            }
            Ok(())
        },
    )
}

pub fn store(d: &mut Decoder) -> Result<Op> {
    let (space, count, int) = modifiers(d)?;
    let [address, sources] = d.operands()?;
    let sources = d.vector(sources, count, Decoder::source)?;
    let address = Address::decode(d, address, space)?;
    if address.space == Space::Param {
        return Err(d.unknown());
    }
    with_sizes!(d, sized_store(address, sources, int))
}

fn sized_store<const E: usize, const N: usize>(address: Address, sources: Vec<RegisterId>, _: Int) -> Op {
    op(
        #[inline(always)]
        move |machine, mut rest| {
            let addresses = address.resolve(machine, rest, N)?;
            let mut data = [[0; N]; 32];
            for (index, &source) in sources[..N / E].iter().enumerate() {
                for (bytes, value) in data.iter_mut().zip(machine.get(source)) {
                    bytes[index * E..][..E].copy_from_slice(&value.to_le_bytes()[..E]);
                }
            }
            while let Some((space, mask)) = address.take_space(&addresses, &mut rest) {
                for lane in lanes(mask) {
                    match space {
                        Space::Shared => {
                            machine.shared.write(addresses[lane] as u32 as usize, data[lane], lane, false)?
                        }
                        Space::Local => local(machine, lane, addresses[lane], N)?.copy_from_slice(&data[lane]),
                        _ => machine.global.write(addresses[lane], N)?.copy_from_slice(&data[lane]),
                    }
                }
                if space == Space::Global {
                    machine.track(Access::Write, &addresses, N, mask)?;
                }
                match (&mut machine.counters, space) {
                    (Some(counters), Space::Global) => counters.global_write(&addresses, mask, N),
                    (Some(counters), Space::Shared) => counters.shared_access(&addresses, mask, N),
                    _ => {}
                }
            }
            Ok(())
        },
    )
}

/// The new value of a word, from its type, its old value and the instruction's two operands.
type Update = fn(Int, u64, u64, u64) -> u64;

fn atomic_update(name: &str, kind: Type) -> Option<Update> {
    Some(match (name, kind) {
        ("add", Type::Float(Float::F32)) => |_, old, b, _| {
            let value = |raw| Float::F32.decode(Float::F32.flush(raw));
            Float::F32.flush(Float::F32.encode(value(old) + value(b), Rounding::Nearest))
        },
        (_, Type::Float(_) | Type::Packed(_)) => return None,
        ("add", _) => |_, old, b, _| old.wrapping_add(b),
        ("min", _) => |int, old, b, _| if int.rank(b) < int.rank(old) { b } else { old },
        ("max", _) => |int, old, b, _| if int.rank(b) > int.rank(old) { b } else { old },
        ("inc", _) => |int, old, b, _| if old >= b & int.mask { 0 } else { old + 1 },
        ("and", _) => |_, old, b, _| old & b,
        ("or", _) => |_, old, b, _| old | b,
        ("xor", _) => |_, old, b, _| old ^ b,
        ("exch", _) => |_, _, b, _| b,
        ("cas", _) => |int, old, b, c| if old == b & int.mask { c } else { old },
        _ => return None,
    })
}

pub fn atomic(d: &mut Decoder) -> Result<Op> {
    let space = d.take(Space::named).unwrap_or(Space::Generic);
    let kind = d.any_type()?;
    skip_hints(d);
    let update = d.take(|name| atomic_update(name, kind)).ok_or_else(|| d.unknown())?;
    let (target, address, b, c) = match (d.name, &d.statement.operands[..]) {
        ("red", [address, b]) => (&Operand::Name("_"), address, b, b),
        ("atom", [target, address, b]) => (target, address, b, b),
        ("atom", [target, address, b, c]) => (target, address, b, c),
        _ => return Err(d.unknown()),
    };
    let target = d.target(target)?;
    let address = Address::decode(d, address, space)?;
    let b = d.source(b)?;
    let c = d.source(c)?;
    let len = kind.raw().bits as usize / 8;
    Ok(op(move |machine, mask| {
        let addresses = address.resolve(machine, mask, len)?;
        let b = *machine.get(b);
        let c = *machine.get(c);
        let mut old = [0; 32];
        let mut rest = mask;
        while let Some((space, mask)) = address.take_space(&addresses, &mut rest) {
            for lane in lanes(mask) {
                let word = match space {
                    Space::Shared => machine.shared.atomic(addresses[lane] as u32 as usize, len, lane)?,
                    Space::Global => {
                        machine.global.read(addresses[lane], len)?;
                        machine.global.write(addresses[lane], len)?
                    }
                    _ => bail!(IllegalAddress, "out-of-bounds atomic: it is in neither global nor shared memory"),
                };
                old[lane] = little_endian(word);
                word.copy_from_slice(&update(kind.raw(), old[lane], b[lane], c[lane]).to_le_bytes()[..len]);
            }
            if space == Space::Global {
                machine.track(Access::Write, &addresses, len, mask)?;
            }
            match (&mut machine.counters, space) {
                (Some(counters), Space::Global) => counters.global_write(&addresses, mask, len),
                (Some(counters), _) => counters.shared_access(&addresses, mask, len),
                _ => {}
            }
        }
        machine.set(target, &old, mask);
        Ok(())
    }))
}

pub fn convert_address(d: &mut Decoder) -> Result<Op> {
    let space = d.take(Space::named).ok_or_else(|| d.unknown())?;
    d.require(&["u64"])?;
    let shift = if d.flag("to") { window(space).wrapping_neg() } else { window(space) };
    d.map(move |[address]| address.wrapping_add(shift))
}
