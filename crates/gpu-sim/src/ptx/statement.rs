//! One instruction of a kernel, as it was parsed.

use crate::Result;

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    Register(usize),
    Integer(u64),
    /// `0f3F800000`
    Single(u32),
    /// `0d3FF0000000000000` or `1.0`
    Double(f64),
    /// A variable, a special register or `_`.
    Name(&'a str),
    /// The index of a statement.
    Label(usize),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `[base + offset]`, or `variable + offset`
    Offset(Box<Operand<'a>>, u64),
    /// `[map, {x, y}]`
    Tensor(Box<[Operand<'a>; 2]>),
    /// `!p`
    Not(Box<Operand<'a>>),
    /// `d|p`
    Pair(Box<[Operand<'a>; 2]>),
}

impl Operand<'_> {
    /// A literal as a value of this size.
    pub fn bits(&self, bytes: usize) -> Result<u64> {
        Ok(match (self, bytes) {
            (&Self::Integer(value), _) => value,
            (&Self::Single(bits), 8) => f64::from(f32::from_bits(bits)).to_bits(),
            (&Self::Single(bits), _) => bits.into(),
            (&Self::Double(value), 8) => value.to_bits(),
            (&Self::Double(value), _) => (value as f32).to_bits().into(),
            _ => bail!(InvalidPtx, "expected a value, found {self:?}"),
        })
    }
}

pub struct Statement<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}
