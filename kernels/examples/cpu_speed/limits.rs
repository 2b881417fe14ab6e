//! What this machine can do at best, measured with loops that do nothing else.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use paceline_kernels::Isa;

/// Of a busy loop in one sample, which then takes about a millisecond, as a kernel's does.
const TURNS: usize = 250_000;
const SAMPLE_BYTES: usize = 16 << 20;
const SAMPLES: usize = 4;
const LINE: usize = 64;

/// What a kernel can be bound by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    ReadBytes,
    /// Bytes that are read and then written.
    RewrittenBytes,
    /// Multiply-adds with the instruction of the 16-bit matmul.
    Bf16Products,
    F32Products,
    ByteProducts,
}

pub struct Machine {
    isa: Isa,
    /// For each thread. Together they are larger than any cache.
    memory: Vec<Vec<u8>>,
    next_byte: usize,
}

impl Machine {
    pub fn new(isa: Isa, threads: usize, bytes: usize) -> Self {
        let own = (bytes / threads).next_multiple_of(SAMPLE_BYTES).max(2 * SAMPLE_BYTES);
        Self { isa, memory: (0..threads).map(|_| huge_pages(own)).collect(), next_byte: 0 }
    }

    /// For each second on all threads together, of some samples of each way to use the resource.
    pub fn best_rate(&mut self, resource: Resource) -> f64 {
        let busy_loop = match resource {
            Resource::ReadBytes => return self.sample_memory::<false>(),
            Resource::RewrittenBytes => return self.sample_memory::<true>(),
            _ => busy_loop(self.isa, resource),
        };
        // SAFETY: the loop is of an instruction set that the machine has.
        self.best_of(4 * SAMPLES, |_| unsafe { busy_loop() })
    }

    /// Which number of streams is quickest, and whether prefetching helps, depends on the processor.
    fn sample_memory<const WRITES: bool>(&mut self) -> f64 {
        let ways: [fn(&mut [u8]) -> usize; 6] = [
            touch::<1, 0, WRITES>,
            touch::<4, 0, WRITES>,
            touch::<1, 4096, WRITES>,
            touch::<1, 16384, WRITES>,
            touch::<2, 8192, WRITES>,
            touch::<4, 4096, WRITES>,
        ];
        ways.into_iter().map(|way| self.best_of(SAMPLES, way)).fold(0.0, f64::max)
    }

    /// `work` gets memory that is in no cache, and returns how much it did.
    fn best_of(&mut self, samples: usize, work: impl Fn(&mut [u8]) -> usize + Sync) -> f64 {
        let (first, threads, arrivals, work) = (self.next_byte, self.memory.len(), &AtomicUsize::new(0), &work);
        self.next_byte += samples * SAMPLE_BYTES;
        // A sample lasts until the last thread has done its part, as a kernel's job does.
        let meet = move |meeting: usize| {
            arrivals.fetch_add(1, Ordering::SeqCst);
            while arrivals.load(Ordering::SeqCst) < meeting * threads {
                thread::yield_now();
            }
            Instant::now()
        };
        let sample = move |memory: &mut Vec<u8>| {
            let mut start = meet(1);
            let once = |sample: usize| {
                let at = (first + sample * SAMPLE_BYTES) % memory.len();
                let done = work(&mut memory[at..][..SAMPLE_BYTES]);
                let end = meet(sample + 2);
                (end - std::mem::replace(&mut start, end)).as_secs_f64() / (threads * done) as f64
            };
            (0..samples).map(once).collect::<Vec<f64>>()
        };
        let by_thread: Vec<Vec<f64>> = thread::scope(|scope| {
            let workers: Vec<_> = self.memory.iter_mut().map(|memory| scope.spawn(move || sample(memory))).collect();
            workers.into_iter().map(|worker| worker.join().expect("the loops do not panic")).collect()
        });
        let rate = |sample: usize| by_thread.iter().map(|times| times[sample]).fold(0.0, f64::max).recip();
        (0..samples).map(rate).fold(0.0, f64::max)
    }
}

/// One byte brings a whole line.
fn touch<const STREAMS: usize, const AHEAD: usize, const WRITES: bool>(memory: &mut [u8]) -> usize {
    // Streams that lie a power of 2 apart would compete for the same sets of the caches.
    let len = memory.len() / STREAMS - 17 * LINE;
    let mut sum = 0u8;
    for at in (0..len).step_by(LINE) {
        for at in (0..STREAMS).map(|stream| stream * len + at) {
            #[cfg(target_arch = "x86_64")]
            if AHEAD > 0 {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                // SAFETY: a prefetch reads nothing, whatever the address.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(memory.as_ptr().wrapping_add(at + AHEAD).cast()) };
            }
            sum = sum.wrapping_add(memory[at]);
            if WRITES {
                memory[at] = sum;
            }
        }
    }
    black_box(sum);
    STREAMS * len
}

fn huge_pages(bytes: usize) -> Vec<u8> {
    let mut memory: Vec<u8> = Vec::with_capacity(bytes);
    #[cfg(target_os = "linux")]
    // SAFETY: the range is ours, and this advice does not change its contents.
    unsafe {
        let start = memory.as_mut_ptr().add(memory.as_ptr().align_offset(4096));
        libc::madvise(start.cast(), bytes - 4096, libc::MADV_HUGEPAGE);
    }
    memory.resize(bytes, 1);
    memory
}

type Loop = unsafe fn() -> usize;

/// Repeats `$body` on the registers `$n` in turn, which hides its latency. Each turn counts as `$products`.
#[cfg(target_arch = "x86_64")]
macro_rules! busy_loop {
    ($features:literal, $n:literal, $products:expr, $($body:literal),+) => {{
        #[target_feature(enable = $features)]
        unsafe fn run() -> usize {
            // SAFETY: it touches only registers that it names as overwritten.
            unsafe {
                std::arch::asm!(
                    "vzeroall", "2:", concat!(".irp n, ", $n), $($body,)+ ".endr", "dec rcx", "jnz 2b", "vzeroupper",
                    inout("rcx") TURNS => _,
                    clobber_abi("C"),
                );
            }
            TURNS * $n.split(',').count() * $products
        }
        run as Loop
    }};
    (zmm, $features:literal, $products:expr, $body:literal) => {
        busy_loop!($features, "0,1,2,3,4,5,6,7,8,9,10,11,12,13,16,17,18,19,20,21,22,23,24,25", $products, $body)
    };
    (ymm, $features:literal, $products:expr, $($body:literal),+) => {
        busy_loop!($features, "0,1,2,3,4,5,6,7,8,9,10,11,12", $products, $($body),+)
    };
}

/// The portable kernels have no instruction to time, so only bandwidth bounds them.
fn busy_loop(isa: Isa, resource: Resource) -> Loop {
    #[cfg(target_arch = "x86_64")]
    if isa != Isa::Portable {
        let has_vnni = isa != Isa::Avx2 && std::arch::is_x86_feature_detected!("avx512vnni");
        return match (resource, isa) {
            (Resource::ByteProducts, _) if has_vnni => {
                busy_loop!(zmm, "avx512vnni", 64, r"vpdpbusd zmm\n, zmm14, zmm15")
            }
            (Resource::ByteProducts, _) => {
                busy_loop!(ymm, "avx2", 32, "vpmaddubsw ymm13, ymm14, ymm15", r"vpaddw ymm\n, ymm\n, ymm13")
            }
            (Resource::Bf16Products, Isa::Avx512Bf16) => {
                busy_loop!(zmm, "avx512bf16", 32, r"vdpbf16ps zmm\n, zmm14, zmm15")
            }
            (_, Isa::Avx2) => busy_loop!(ymm, "avx2,fma", 8, r"vfmadd231ps ymm\n, ymm14, ymm15"),
            _ => busy_loop!(zmm, "avx512f", 16, r"vfmadd231ps zmm\n, zmm14, zmm15"),
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (isa, resource);
    || usize::MAX >> 16
}
