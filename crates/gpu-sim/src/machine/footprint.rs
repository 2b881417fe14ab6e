//! The bytes of global memory that a kernel has read and written.

use std::collections::BTreeMap;
use std::ops::Range;

const CHUNK_BYTES: u64 = 1 << 15;

/// A set of addresses, as a bit for each byte in the chunks that have any.
#[derive(Default)]
pub struct ByteSet {
    /// Maps a chunk's first address to its index in `chunks`.
    index: BTreeMap<u64, usize>,
    chunks: Vec<[u64; CHUNK_BYTES as usize / 64]>,
    /// The entry of `index` that was used last. No chunk starts at address 0.
    latest: (u64, usize),
}

/// The chunk, the word in it and the bits of that word for bytes within one aligned run of 64.
#[inline(always)]
fn locate(address: u64, len: u64) -> (u64, usize, u64) {
    let offset = address % CHUNK_BYTES;
    (address - offset, offset as usize / 64, u64::MAX >> (64 - len) << (offset % 64))
}

impl ByteSet {
    /// Adds one aligned access of 1 to 64 bytes.
    #[inline(always)]
    pub fn insert(&mut self, address: u64, len: u64) {
        let (chunk, word, bits) = locate(address, len);
        if self.latest.0 != chunk {
            self.turn_to(chunk);
        }
        self.chunks[self.latest.1][word] |= bits;
    }

    fn turn_to(&mut self, chunk: u64) {
        let place = self.index.entry(chunk).or_insert_with(|| {
            self.chunks.push([0; _]);
            self.chunks.len() - 1
        });
        self.latest = (chunk, *place);
    }

    pub fn insert_range(&mut self, mut range: Range<u64>) {
        while !range.is_empty() {
            let len = (64 - range.start % 64).min(range.end - range.start);
            self.insert(range.start, len);
            range.start += len;
        }
    }

    /// Whether it has any byte of one aligned access of 1 to 64 bytes.
    pub fn meets(&self, address: u64, len: u64) -> bool {
        let (chunk, word, bits) = locate(address, len);
        self.index.get(&chunk).is_some_and(|&place| self.chunks[place][word] & bits != 0)
    }

    /// The first address of each chunk that holds something.
    pub fn chunk_starts(&self) -> impl Iterator<Item = u64> {
        self.index.keys().copied()
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        let words = self.index.iter().flat_map(|(&start, &place)| (start..).step_by(64).zip(&self.chunks[place]));
        words
            .filter(|&(_, &bits)| bits != 0)
            .flat_map(|(start, bits)| (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| start + bit))
    }
}

#[derive(Default)]
pub struct Footprint {
    pub kernel: String,
    pub reads: ByteSet,
    pub writes: ByteSet,
}
