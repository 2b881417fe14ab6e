//! Defects that a test plants in kernels and library calls, by name.

use crate::Result;
use crate::machine::ByteSet;
use crate::memory::GlobalMemory;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// Its output is wrong.
    Break,
    Fault,
    Hang,
    /// The driver or the library does not launch it.
    Refuse,
}

impl Defect {
    pub const ALL: [Self; 4] = [Self::Break, Self::Fault, Self::Hang, Self::Refuse];

    pub fn variable(self) -> &'static str {
        match self {
            Self::Break => "GPU_SIM_BREAK",
            Self::Fault => "GPU_SIM_FAULT",
            Self::Hang => "GPU_SIM_HANG",
            Self::Refuse => "GPU_SIM_REFUSE",
        }
    }
}

/// Halves each byte. That puts a float of any format far off and cannot cancel out, while an index stays in range
/// and a counter that was reset stays zero.
pub fn spoil(global: &mut GlobalMemory, written: &ByteSet) -> Result {
    written.addresses().try_for_each(|address| global.write(address, 1).map(|byte| byte[0] >>= 1))
}
