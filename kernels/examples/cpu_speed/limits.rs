//! What this machine can do at best, measured with loops that do nothing else.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::thread;
use std::time::Instant;

use paceline_kernels::Isa;

const TURNS: usize = 2_000_000;
const READ_BYTES: usize = 512 << 20;

/// For each second, on all threads together.
pub struct Limits {
    pub bytes: f64,
    /// Multiply-adds, with the instructions of the 16-bit matmul and of the INT4 one.
    pub float_products: f64,
    pub integer_products: f64,
}

impl Limits {
    pub fn measure(isa: Isa, threads: usize) -> Self {
        let memory = huge_pages();
        let read = |thread: usize| {
            let own = memory.chunks(READ_BYTES / threads).nth(thread).unwrap_or_default();
            // One read brings a whole line. Which number of streams is quickest depends on the processor.
            move |streams: usize| {
                let len = own.len() / streams;
                let lines = (0..len).step_by(64).flat_map(|at| (0..streams).map(move |stream| own[stream * len + at]));
                black_box(lines.fold(0, u8::wrapping_add));
                own.len()
            }
        };
        let bytes = [1, 2, 4, 8].map(|streams| best_rate(threads, |thread| read(thread)(streams)));
        let (float, integer) = loops(isa);
        Self {
            bytes: bytes.into_iter().fold(0.0, f64::max),
            // SAFETY: the loops are of an instruction set that the machine has.
            float_products: best_rate(threads, |_| unsafe { float() }),
            // SAFETY: as above.
            integer_products: best_rate(threads, |_| unsafe { integer() }),
        }
    }
}

fn huge_pages() -> Vec<u8> {
    let mut memory: Vec<u8> = Vec::with_capacity(READ_BYTES);
    #[cfg(target_os = "linux")]
    // SAFETY: the range is ours, and this advice does not change its contents.
    unsafe {
        let start = memory.as_mut_ptr().add(memory.as_ptr().align_offset(4096));
        libc::madvise(start.cast(), READ_BYTES - 4096, libc::MADV_HUGEPAGE);
    }
    memory.resize(READ_BYTES, 1);
    memory
}

/// `work` returns how much it did.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let once = |_| {
        let start = Instant::now();
        let work = &work;
        let done: usize = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
            workers.into_iter().map(|worker| worker.join().expect("the loops do not panic")).sum()
        });
        done as f64 / start.elapsed().as_secs_f64()
    };
    (0..12).map(once).fold(0.0, f64::max)
}

type Loop = unsafe fn() -> usize;

/// Repeats `$body` on 12 registers in turn, which hides its latency. Each time counts as `$products`.
#[cfg(target_arch = "x86_64")]
macro_rules! busy_loop {
    ($features:literal, $products:literal, $($body:literal),+) => {{
        #[target_feature(enable = $features)]
        unsafe fn run() -> usize {
            // SAFETY: it touches only registers that it names as overwritten.
            unsafe {
                std::arch::asm!(
                    "vzeroall", "2:", ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11", $($body,)+ ".endr", "dec rcx", "jnz 2b", "vzeroupper",
                    inout("rcx") TURNS => _,
                    clobber_abi("C"),
                );
            }
            TURNS * 12 * $products
        }
        run as Loop
    }};
}

/// The portable kernels have no instruction to time, so only bandwidth bounds them.
fn loops(isa: Isa) -> (Loop, Loop) {
    #[cfg(target_arch = "x86_64")]
    if isa != Isa::Portable {
        let float = match isa {
            Isa::Avx512Bf16 => busy_loop!("avx512bf16", 32, r"vdpbf16ps zmm\n, zmm14, zmm15"),
            Isa::Avx512 => busy_loop!("avx512f", 16, r"vfmadd231ps zmm\n, zmm14, zmm15"),
            _ => busy_loop!("avx2,fma", 8, r"vfmadd231ps ymm\n, ymm14, ymm15"),
        };
        let integer = match isa != Isa::Avx2 && std::arch::is_x86_feature_detected!("avx512vnni") {
            true => busy_loop!("avx512vnni", 64, r"vpdpbusd zmm\n, zmm14, zmm15"),
            false => busy_loop!("avx2", 32, "vpmaddubsw ymm13, ymm14, ymm15", r"vpaddw ymm\n, ymm\n, ymm13"),
        };
        return (float, integer);
    }
    (|| usize::MAX >> 16, || usize::MAX >> 16)
}
