//! What the prefix index knows a block by.

use std::hash::{Hash, Hasher};

use paceline_core::{PlacedImage, TokenId};
use smallvec::SmallVec;

/// A cryptographic hash of a cache salt, any adapter, and every token and image up to the end of a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockHash([u8; 32]);

impl BlockHash {
    pub fn root(cache_salt: &str) -> Self {
        Self(blake3::hash(cache_salt.as_bytes()).into())
    }

    /// For a root. An adapter changes every key and value.
    pub fn with_adapter(self, id: u64) -> Self {
        Self(blake3::derive_key("paceline adapter", &[&self.0[..], &id.to_le_bytes()].concat()))
    }

    /// For the hash before the block in which an image starts. Its tokens are the same for any content.
    pub fn with_image(self, placed: &PlacedImage) -> Self {
        let parts = [&self.0[..], &placed.image.hash, &placed.positions.start.to_le_bytes()];
        Self(blake3::derive_key("paceline image", &parts.concat()))
    }

    pub fn child(self, parts: [&[TokenId]; 2]) -> Self {
        let words: SmallVec<[[u8; 4]; 64]> =
            parts[0].iter().chain(parts[1]).map(|token| token.0.to_le_bytes()).collect();
        Self(blake3::keyed_hash(&self.0, words.as_flattened()).into())
    }

    /// For the block that holds the same tokens in a group of layers.
    pub fn in_group(mut self, group: usize) -> Self {
        self.0.iter_mut().zip(group.to_le_bytes()).for_each(|(byte, other)| *byte ^= other);
        self
    }

    /// Enough of it for uses where a collision does no harm.
    pub fn short(self) -> u64 {
        u64::from_le_bytes(*self.0.first_chunk().expect("32 bytes"))
    }
}

impl Hash for BlockHash {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.short());
    }
}
