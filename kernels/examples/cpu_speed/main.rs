//! Times the CPU kernels on real models' shapes, as a share of this machine's bandwidth or arithmetic limit.
//!
//! `cargo run --release --example cpu_speed [FILTER]`. `PACELINE_ISA` chooses the instruction set.

mod attention;
mod limits;
mod matmuls;
mod recurrent;

use std::time::{Duration, Instant};

use candle_core::{DType, Device, Error, Result, Tensor};
use paceline_core::{BlockCopy, BlockId};
use paceline_kernels::{Isa, Kernels, KvCache, Processor, Setup};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::limits::{Machine, Resource};

const BLOCK_SIZE: usize = 16;
/// Kernels and limits alike go round this much memory, so that no cache holds it.
const MEMORY_BYTES: usize = 512 << 20;
/// A shared machine's speed drifts, so a kernel and its limits are measured in turns.
const ROUNDS: usize = 15;
const ROUND_TIME: Duration = Duration::from_millis(40);
const SAMPLE_TIME: Duration = Duration::from_millis(1);

struct Bench {
    processor: Processor,
    machine: Machine,
    filter: String,
}

/// What one call needs at least, of the memory and of the multipliers.
type Needs = [(Resource, usize); 2];

fn main() -> Result<()> {
    let isa = std::env::var("PACELINE_ISA").map_or(Ok(Isa::detect()), |name| name.parse()).map_err(Error::msg)?;
    let threads = std::thread::available_parallelism()?.get();
    let processor = Processor::Cpu { isa, threads };
    // Refuses an instruction set that the machine lacks.
    processor.kernels(setup())?;
    println!("{processor}. The limit is in GB, or in G multiply-adds, a second.");
    let machine = Machine::new(isa, threads, MEMORY_BYTES);
    let bench = &mut Bench { processor, machine, filter: std::env::args().nth(1).unwrap_or_default() };
    matmuls::dense(bench)?;
    attention::all(bench)?;
    matmuls::experts(bench)?;
    recurrent::all(bench)
}

fn setup() -> Setup {
    Setup::new(DType::BF16, BLOCK_SIZE)
}

fn random(rows: usize, width: usize) -> Result<Tensor> {
    let mut rng = StdRng::seed_from_u64(0);
    Tensor::from_iter((0..rows * width).map(|_| rng.random_range(-1f32..1.0)), &Device::Cpu)?.reshape((rows, width))
}

/// A page that was never written is one page of zeros, which would stay in the cache.
fn written_cache(kernels: &dyn Kernels, block_bytes: usize, blocks: usize) -> Result<KvCache> {
    let cache = kernels.kv_cache(block_bytes, blocks)?;
    let copies: Vec<_> = (0..blocks as u32).map(|block| BlockCopy { block: BlockId(block), slot: 0 }).collect();
    kernels.copy_blocks(std::slice::from_ref(&cache), &kernels.host_cache(block_bytes, 1, 1)?, &[], &copies)?;
    Ok(cache)
}

/// Near the best, since neighbours on the machine can only slow a run.
fn high_rate(mut rates: Vec<f64>) -> f64 {
    rates.sort_by(|a, b| b.total_cmp(a));
    rates[rates.len() / 20]
}

impl Bench {
    fn wants(&self, name: &str) -> bool {
        name.contains(&self.filter)
    }

    /// `run` does one layer's work, and gets the number of the call.
    fn report(&mut self, name: &str, needs: Needs, run: impl Fn(usize) -> Result<()>) -> Result<()> {
        let mut limits = [0f64; 2];
        let mut rates = Vec::new();
        let mut calls = 0;
        for _ in 0..ROUNDS {
            for ((resource, _), limit) in needs.iter().zip(&mut limits) {
                *limit = limit.max(self.machine.best_rate(*resource));
            }
            let round = Instant::now();
            while round.elapsed() < ROUND_TIME {
                let (start, first) = (Instant::now(), calls);
                while start.elapsed() < SAMPLE_TIME {
                    run(calls)?;
                    calls += 1;
                }
                rates.push((calls - first) as f64 / start.elapsed().as_secs_f64());
            }
        }
        let seconds = high_rate(rates).recip();
        let [memory, arithmetic] = [0, 1].map(|index| needs[index].1 as f64 / limits[index] / seconds);
        let (share, bound, limit) =
            if memory > arithmetic { (memory, "bandwidth", limits[0]) } else { (arithmetic, "arithmetic", limits[1]) };
        println!("{name:40} {:9.0} µs a layer {:5.0}% of {bound} ({:.0})", seconds * 1e6, 100.0 * share, limit / 1e9);
        Ok(())
    }
}
