//! Blocks that go to the host and come back in other places must have the same bytes.

use candle_core::{DType, Device, Result, Tensor};
use paceline_core::{BlockCopy, BlockId};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{Pair, Side, download, upload};
use crate::KvCache;

/// Turns the order of the blocks round, in one call, through slots that are partly neighbours.
pub fn compare(pair: &mut Pair, block_bytes: usize, caches: usize, blocks: usize) -> Result<()> {
    let slot = |block: usize| (block + block / 3 + 2) % (2 * blocks);
    let saves: Vec<_> =
        (0..blocks).map(|block| BlockCopy { block: BlockId(block as u32), slot: slot(block) }).collect();
    let turned = |(save, block): (&BlockCopy, usize)| BlockCopy { block: BlockId(block as u32), ..*save };
    let restores: Vec<_> = saves.iter().zip((0..blocks).rev()).map(turned).collect();
    let mut bytes = vec![0u8; caches * blocks * block_bytes];
    StdRng::seed_from_u64(1).fill(&mut bytes[..]);
    let contents = Tensor::from_vec(bytes, (caches, blocks, block_bytes), &Device::Cpu)?;

    pair.compare_sides("offload", (caches, blocks), 0.0, |Side { kernels, is_reference }| {
        if is_reference {
            return download(&contents.flip(&[1])?.flatten_to(1)?);
        }
        let cache =
            |index| upload(kernels, &contents.get(index)?, DType::U8).map(|memory| KvCache { memory, block_bytes });
        let pool = (0..caches).map(cache).collect::<Result<Vec<_>>>()?;
        let host = kernels.host_cache(block_bytes, caches, 2 * blocks)?;
        kernels.copy_blocks(&pool, &host, &saves, &restores)?;
        Ok(pool.iter().map(|cache| download(&cache.memory)).collect::<Result<Vec<_>>>()?.concat())
    })
}
