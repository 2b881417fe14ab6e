//! How much of the machine to use when the operator does not say.

use sysinfo::System;

/// Enough for some hundred thousand tokens of a small model, without crowding a shared machine.
const USUAL_BYTES: u64 = 4 << 30;

/// One for each physical core that the process may use: a core's two threads share its arithmetic units.
pub fn default_threads() -> usize {
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    // A small virtual machine's "sibling" threads are often cores of their own.
    usable.min(System::physical_core_count().unwrap_or(usable).max(4))
}

/// The memory that this process could still take, within its container's limit.
pub fn available_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    // A container's own free figure counts the page cache, which the weight file has just filled.
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    in_container.map_or(system.available_memory(), |left| left.min(system.available_memory()))
}

/// 4 GiB of blocks, or one whole context if that is more, but at most half of `available` bytes.
pub fn default_blocks(block_bytes: u64, context_blocks: u64, available: u64) -> usize {
    (USUAL_BYTES / block_bytes).max(context_blocks).min(available / 2 / block_bytes) as usize
}

#[cfg(test)]
mod tests {
    use super::default_blocks;

    #[test]
    fn the_pool_holds_a_context_if_memory_allows() {
        const MIB: u64 = 1 << 20;
        assert_eq!(default_blocks(MIB, 512, 64_000 * MIB), 4096);
        assert_eq!(default_blocks(MIB, 8192, 64_000 * MIB), 8192);
        assert_eq!(default_blocks(MIB, 8192, 1000 * MIB), 500);
    }
}
