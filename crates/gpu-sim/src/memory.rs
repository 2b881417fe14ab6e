//! Global memory: allocations far apart at addresses that are never reused, each with a map of its written bytes.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use crate::Result;

/// Each allocation has a slot of `1 << SLOT_BITS` addresses to itself. Slot 0 holds the windows below.
const SLOT_BITS: u32 = 38;
pub const MAX_DEVICES: usize = 16;
/// Each device has `1 << DEVICE_BITS` slots to itself.
const DEVICE_BITS: u32 = 21;
/// Where an allocation starts in its slot: aligned to CUDA's promised 256 bytes and no more.
const START: u64 = (1 << 33) + 256;
/// The generic addresses of shared and local memory, and of the parameters.
pub const SHARED_WINDOW: u64 = 1 << 32;
pub const LOCAL_WINDOW: u64 = 2 << 32;
pub const PARAM_WINDOW: u64 = 3 << 32;

/// Zeroed bytes that cost nothing until they are touched.
pub struct Pages(NonNull<u8>, usize, Owner);

#[derive(PartialEq)]
enum Owner {
    Itself,
    /// Other `Pages`, which outlive these.
    Host,
}

// SAFETY: the mapping belongs to this value, or to another of the same device.
unsafe impl Send for Pages {}

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping disturbs no other memory.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
            Some(start) => Ok(Self(start, len, Owner::Itself)),
            None => bail!(OutOfMemory, "the host cannot map {len} bytes"),
        }
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.0.as_ptr() as usize;
        start..start + self.1
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping has this length and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.1) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.1) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.2 == Owner::Itself {
            // SAFETY: `new` made this mapping, and nothing borrows it any more.
            unsafe { libc::munmap(self.0.as_ptr().cast(), self.1) };
        }
    }
}

struct Allocation {
    bytes: Pages,
    /// A bit for each byte, or `None` when all are written.
    written: Option<Pages>,
    touched: bool,
}

/// The bytes of a bitmap that hold the bits in `range`, each with its share of them.
#[inline(always)]
fn bitmap_parts(range: Range<usize>) -> impl Iterator<Item = (usize, u8)> {
    (range.start / 8..range.end.div_ceil(8)).map(move |index| {
        let low = range.start.saturating_sub(index * 8);
        let high = (range.end - index * 8).min(8);
        (index, ((1u32 << high) - (1 << low)) as u8)
    })
}

impl Allocation {
    #[inline(always)]
    fn is_written(&self, range: Range<usize>) -> bool {
        let Some(map) = &self.written else { return true };
        bitmap_parts(range).fold(0, |missing, (index, bits)| missing | bits & !map[index]) == 0
    }

    #[inline(always)]
    fn mark_written(&mut self, range: Range<usize>) {
        self.touched = true;
        if range.len() == self.bytes.len() {
            self.written = None;
        } else if let Some(map) = &mut self.written {
            bitmap_parts(range).for_each(|(index, bits)| map[index] |= bits);
        }
    }
}

/// A copy of some global memory, which remembers the bytes that were never written.
pub struct Snapshot {
    /// Unwritten bytes are 0xFF, a NaN in every format.
    pub bytes: Vec<u8>,
    unwritten: Vec<usize>,
}

pub struct GlobalMemory {
    /// The slots of earlier devices.
    skipped: usize,
    /// Slot `skipped + n` is at index `n - 1`.
    slots: Vec<Option<Box<Allocation>>>,
}

#[inline(always)]
fn split(address: u64) -> (usize, usize) {
    (((address >> SLOT_BITS) as usize).wrapping_sub(1), (address % (1 << SLOT_BITS)).wrapping_sub(START) as usize)
}

/// Identifies the allocation that an address belongs to.
#[inline(always)]
pub fn allocation_of(address: u64) -> usize {
    split(address).0
}

impl GlobalMemory {
    pub fn new(device: usize) -> Self {
        Self { skipped: device << DEVICE_BITS, slots: Vec::new() }
    }

    #[inline(always)]
    fn split(&self, address: u64) -> (usize, usize) {
        let (slot, offset) = split(address);
        (slot.wrapping_sub(self.skipped), offset)
    }

    /// Gives pinned memory an address on the device.
    ///
    /// # Safety
    /// That address must be freed before `host` is.
    pub unsafe fn map(&mut self, host: &Pages) -> Result<u64> {
        self.add(Allocation { bytes: Pages(host.0, host.1, Owner::Host), written: None, touched: true })
    }

    fn add(&mut self, allocation: Allocation) -> Result<u64> {
        ensure!(self.slots.len() + 1 < 1 << DEVICE_BITS, OutOfMemory, "the device has run out of addresses");
        self.slots.push(Some(Box::new(allocation)));
        Ok((((self.skipped + self.slots.len()) as u64) << SLOT_BITS) + START)
    }

    pub fn allocate(&mut self, len: usize) -> Result<u64> {
        ensure!(len < 1 << (SLOT_BITS - 1), OutOfMemory, "{len} bytes are too many for one allocation");
        self.add(Allocation { bytes: Pages::new(len)?, written: Some(Pages::new(len / 8 + 1)?), touched: false })
    }

    pub fn free(&mut self, address: u64) {
        let (slot, _) = self.split(address);
        self.slots[slot] = None;
    }

    #[inline(always)]
    fn find(&self, address: u64, len: usize, verb: &str) -> Result<(&Allocation, Range<usize>)> {
        let (slot, offset) = self.split(address);
        match self.slots.get(slot) {
            Some(Some(found)) if offset.saturating_add(len) <= found.bytes.len() => Ok((found, offset..offset + len)),
            _ => Err(self.bad_address(address, len, verb)),
        }
    }

    #[inline(always)]
    fn find_mut(&mut self, address: u64, len: usize) -> Result<(&mut Allocation, Range<usize>)> {
        let (_, range) = self.find(address, len, "write")?;
        let (slot, _) = self.split(address);
        Ok((self.slots[slot].as_mut().expect("found above"), range))
    }

    #[cold]
    fn bad_address(&self, address: u64, len: usize, verb: &str) -> Box<crate::Error> {
        let (slot, offset) = self.split(address);
        let device = allocation_of(address) >> DEVICE_BITS;
        let access = format!("global {verb} of {len} bytes");
        match self.slots.get(slot) {
            Some(Some(found)) => {
                let offset = offset as isize;
                let size = found.bytes.len();
                error!(IllegalAddress, "out-of-bounds {access} at offset {offset} of an allocation of {size} bytes")
            }
            Some(None) => error!(IllegalAddress, "use after free: {access} at {address:#x}"),
            None if device < MAX_DEVICES && device != self.skipped >> DEVICE_BITS => {
                error!(IllegalAddress, "another device's memory: {access} at {address:#x}, which is device {device}'s")
            }
            None => error!(IllegalAddress, "out-of-bounds {access} at {address:#x}, which is in no allocation"),
        }
    }

    pub fn check_bounds(&self, address: u64, len: usize) -> Result {
        self.find(address, len, "access").map(drop)
    }

    #[inline(always)]
    pub fn read(&self, address: u64, len: usize) -> Result<&[u8]> {
        let (found, range) = self.find(address, len, "read")?;
        let offset = range.start;
        let size = found.bytes.len();
        ensure!(
            found.is_written(range.clone()),
            LaunchFailed,
            "unwritten global memory: read of {len} bytes at offset {offset} of an allocation of {size} bytes"
        );
        Ok(&found.bytes[range])
    }

    /// The bytes to write to, which count as written from now on.
    #[inline(always)]
    pub fn write(&mut self, address: u64, len: usize) -> Result<&mut [u8]> {
        let (found, range) = self.find_mut(address, len)?;
        found.mark_written(range.clone());
        Ok(&mut found.bytes[range])
    }

    pub fn fill(&mut self, address: u64, len: usize, value: u8) -> Result {
        // Zeroing a fresh allocation must not make its pages resident.
        let already_so = value == 0 && !self.find(address, len, "write")?.0.touched;
        let bytes = self.write(address, len)?;
        if !already_so {
            bytes.fill(value);
        }
        Ok(())
    }

    /// Copying unwritten bytes is no fault; using them is.
    pub fn snapshot(&self, address: u64, len: usize) -> Result<Snapshot> {
        let (found, range) = self.find(address, len, "read")?;
        let mut copy = Snapshot { bytes: found.bytes[range.clone()].to_vec(), unwritten: Vec::new() };
        if !found.is_written(range.clone()) {
            copy.unwritten = (0..len).filter(|at| !found.is_written(range.start + at..range.start + at + 1)).collect();
            copy.unwritten.iter().for_each(|&at| copy.bytes[at] = 0xff);
        }
        Ok(copy)
    }

    pub fn restore(&mut self, address: u64, copy: &Snapshot) -> Result {
        self.write(address, copy.bytes.len())?.copy_from_slice(&copy.bytes);
        if copy.unwritten.is_empty() {
            return Ok(());
        }
        let (found, range) = self.find_mut(address, copy.bytes.len())?;
        let map = match &mut found.written {
            Some(map) => map,
            all_written => {
                let map = all_written.insert(Pages::new(found.bytes.len() / 8 + 1)?);
                map.fill(0xff);
                map
            }
        };
        copy.unwritten.iter().map(|at| range.start + at).for_each(|at| map[at / 8] &= !(1 << (at % 8)));
        Ok(())
    }
}

/// The bytes of a pinned buffer at a host address.
pub fn pinned(buffers: &mut [Pages], address: usize, len: usize) -> Result<&mut [u8]> {
    let buffer = buffers.iter_mut().find(|buffer| buffer.addresses().contains(&address));
    let bytes = buffer.and_then(|buffer| {
        let offset = address - buffer.addresses().start;
        buffer.get_mut(offset..offset + len)
    });
    bytes.ok_or_else(|| error!(IllegalAddress, "out-of-bounds copy: {len} bytes at {address:#x} are not all pinned"))
}
