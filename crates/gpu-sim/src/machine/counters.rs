//! What a kernel asks of the tensor cores and of memory.

use std::ops::Range;

use super::{Access, Mask, WarpRegister, lanes};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub mma: u64,
    pub warpgroup_mma: u64,
    pub bulk_copies: u64,
    pub global_bytes_read: u64,
    pub global_sector_bytes_read: u64,
    pub global_bytes_written: u64,
    pub shared_accesses: u64,
    pub bank_conflicts: u64,
}

const SECTOR: u64 = 32;
const BANKS: usize = 32;

/// The distinct bytes and sectors of one warp instruction. Accesses are aligned, so none spans two sectors.
fn footprint(addresses: &WarpRegister, mask: Mask, len: impl Fn(usize) -> u64) -> (u64, u64) {
    let mut spans = [(0, 0); 32];
    let mut count = 0;
    for lane in lanes(mask).filter(|&lane| len(lane) > 0) {
        spans[count] = (addresses[lane], addresses[lane] + len(lane));
        count += 1;
    }
    spans[..count].sort_unstable();
    let mut bytes = 0;
    let mut sectors = 0;
    let mut covered = 0;
    let mut last_sector = u64::MAX;
    for &(start, end) in &spans[..count] {
        bytes += end.saturating_sub(start.max(covered));
        sectors += u64::from(start / SECTOR != last_sector);
        (covered, last_sector) = (end.max(covered), start / SECTOR);
    }
    (bytes, sectors)
}

impl Counters {
    pub(crate) fn global_read(&mut self, addresses: &WarpRegister, mask: Mask, len: impl Fn(usize) -> u64) {
        let (bytes, sectors) = footprint(addresses, mask, len);
        self.global_bytes_read += bytes;
        self.global_sector_bytes_read += sectors * SECTOR;
    }

    pub(crate) fn global_write(&mut self, addresses: &WarpRegister, mask: Mask, len: usize) {
        self.global_bytes_written += footprint(addresses, mask, |_| len as u64).0;
    }

    pub(crate) fn global_range(&mut self, access: Access, Range { start, end }: Range<u64>) {
        if access == Access::Write {
            self.global_bytes_written += end - start;
        } else {
            self.global_bytes_read += end - start;
            self.global_sector_bytes_read += (end.div_ceil(SECTOR) - start / SECTOR) * SECTOR;
        }
    }

    /// A phase serves 128 bytes: a warp of words, half a warp of 8-byte or a quarter of 16-byte accesses. It takes
    /// as many wavefronts as the most distinct words that it needs from one bank.
    pub(crate) fn shared_access(&mut self, addresses: &WarpRegister, mask: Mask, len: usize) {
        self.shared_accesses += 1;
        let width = len.max(4);
        let phase_lanes = 4 * BANKS / width;
        for first in (0..32).step_by(phase_lanes) {
            // Aligned accesses cover the same group of banks or none in common, so each counts as one wide word.
            let mut seen = [0; 32];
            let mut count = 0;
            let mut per_bank = [0u8; BANKS];
            for lane in lanes(mask & (Mask::MAX >> (32 - phase_lanes) << first)) {
                let word = addresses[lane] as u32 >> width.ilog2();
                let bank = &mut per_bank[word as usize & (phase_lanes - 1)];
                if *bank == 0 || !seen[..count].contains(&word) {
                    *bank += 1;
                    seen[count] = word;
                    count += 1;
                }
            }
            self.bank_conflicts += u64::from(per_bank.into_iter().max().unwrap_or(0).saturating_sub(1));
        }
    }
}
