//! The widths that weights are quantised to, and the tools' formats that store them.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Fp8,
    Int4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    CompressedTensors,
    Fp8,
    Awq,
    Gptq,
}

impl Width {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Fp8 { "fp8" } else { "int4" }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::CompressedTensors => "compressed-tensors",
            Self::Fp8 => "fp8",
            Self::Awq => "awq",
            Self::Gptq => "gptq",
        })
    }
}
