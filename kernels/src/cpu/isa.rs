use std::fmt;
use std::str::FromStr;

/// An instruction set that the CPU kernels are compiled for. One is chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// Plain Rust, for any processor.
    Portable,
    Avx2,
    Avx512,
    /// AVX-512 with its bf16 dot product, which rounds a matmul's inputs to bf16.
    Avx512Bf16,
}

impl Isa {
    const ALL: [Self; 4] = [Self::Portable, Self::Avx2, Self::Avx512, Self::Avx512Bf16];

    /// Those that this machine can run.
    pub fn supported() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_supported())
    }

    /// The one to use on this machine. The bf16 dot product doubles the multiplications per cycle on
    /// AMD cores; it is not known to beat the two FMA units of Intel's, so there it is opt-in.
    pub fn detect() -> Self {
        Self::supported().filter(|&isa| isa != Self::Avx512Bf16 || is_amd()).last().unwrap_or(Self::Portable)
    }

    pub fn is_supported(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            match self {
                Self::Portable => true,
                Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
                Self::Avx512 => has!("avx512f") && has!("avx512bw") && has!("avx512vl"),
                Self::Avx512Bf16 => Self::Avx512.is_supported() && has!("avx512bf16"),
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            self == Self::Portable
        }
    }

    /// Runs `body` compiled for this instruction set, so that its loops vectorise. The closure and all
    /// that it calls must be `#[inline(always)]`. Results are the same on every instruction set.
    #[inline(always)]
    pub(crate) fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
            fn avx512<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            match self {
                Self::Portable => {}
                // SAFETY: kernels take their `Isa` from `Cpu`, which checked that it is supported.
                Self::Avx2 => return unsafe { avx2(body) },
                // SAFETY: as above.
                Self::Avx512 | Self::Avx512Bf16 => return unsafe { avx512(body) },
            }
        }
        body()
    }
}

pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth"
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        false
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
        })
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|isa| isa.to_string().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("expected one of {}", Self::ALL.map(|isa| isa.to_string()).join(", ")))
    }
}
