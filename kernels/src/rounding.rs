//! Rounding that vectorises on every instruction set.

/// Adding this leaves the nearest integer in the lowest bits.
pub const ROUNDER: f32 = 12_582_912.0;
