//! candle sets up a generator with every device. Drawing from it is not implemented, so it needs no state.

use super::{Out, put};
use crate::Handle;

const GENERATOR: Handle = 0x200;
const NOT_INITIALIZED: u32 = 101;

fn check(generator: Handle) -> u32 {
    if generator == GENERATOR { 0 } else { NOT_INITIALIZED }
}

#[unsafe(no_mangle)]
extern "C" fn curandCreateGenerator(out: Out<Handle>, _kind: u32) -> u32 {
    put(out, GENERATOR).map_or(NOT_INITIALIZED, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn curandSetStream(generator: Handle, _stream: Handle) -> u32 {
    check(generator)
}

#[unsafe(no_mangle)]
extern "C" fn curandSetPseudoRandomGeneratorSeed(generator: Handle, _seed: u64) -> u32 {
    check(generator)
}

#[unsafe(no_mangle)]
extern "C" fn curandDestroyGenerator(generator: Handle) -> u32 {
    check(generator)
}
