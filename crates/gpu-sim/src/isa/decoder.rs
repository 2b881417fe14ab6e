//! Takes an instruction's modifiers and operands apart. A modifier that nobody takes is an error.

use std::collections::HashMap;

use super::{Action, Instruction, Preset};
use crate::machine::{Op, RegisterId, lanewise};
use crate::number::{Float, Rounding};
use crate::ptx::{Operand, Space, Statement};
use crate::{Error, Result};

/// An integer or bit type.
#[derive(Clone, Copy)]
pub struct Int {
    pub bits: u32,
    pub mask: u64,
    /// The top bit if the type is signed, else 0.
    pub sign: u64,
}

impl Int {
    pub fn new(bits: u32, signed: bool) -> Self {
        Self { bits, mask: u64::MAX >> (64 - bits), sign: u64::from(signed) << (bits - 1) }
    }

    /// The value in 64 bits.
    #[inline(always)]
    pub fn extend(self, raw: u64) -> u64 {
        self.rank(raw).wrapping_sub(self.sign)
    }

    /// A number that sorts as the value does.
    #[inline(always)]
    pub fn rank(self, raw: u64) -> u64 {
        (raw & self.mask) ^ self.sign
    }

    #[inline(always)]
    pub fn value(self, raw: u64) -> i128 {
        i128::from(self.rank(raw)) - i128::from(self.sign)
    }
}

#[derive(Clone, Copy)]
pub enum Type {
    Int(Int),
    Float(Float),
    /// Two in a register, such as `f16x2`.
    Packed(Float),
}

impl Type {
    fn named(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self::Int(Int::new(1, false)));
        }
        if let Some(half) = name.strip_suffix("x2") {
            return Float::named(half).filter(|half| half.bits() <= 16).map(Self::Packed);
        }
        Float::named(name).map(Self::Float).or_else(|| {
            let bits = name.strip_prefix(['b', 'u', 's'])?.parse().ok()?;
            [8, 16, 32, 64].contains(&bits).then(|| Self::Int(Int::new(bits, name.starts_with('s'))))
        })
    }

    /// The type as plain bits.
    pub fn raw(self) -> Int {
        match self {
            Self::Int(int) => int,
            Self::Float(float) => Int::new(float.bits(), false),
            Self::Packed(half) => Int::new(2 * half.bits(), false),
        }
    }
}

/// What a kernel's instructions share.
pub struct Symbols<'a> {
    pub rows: usize,
    pub presets: HashMap<Preset, RegisterId>,
    pub addresses: HashMap<&'a str, (Space, u64)>,
    pub is_pipelined: bool,
    /// The row for results that are thrown away.
    sink: RegisterId,
}

impl Symbols<'_> {
    pub fn new(registers: usize) -> Self {
        Self {
            rows: registers + 1,
            presets: HashMap::new(),
            addresses: HashMap::new(),
            is_pipelined: false,
            sink: registers,
        }
    }
}

pub struct Decoder<'a, 'k> {
    pub name: &'a str,
    pub statement: &'a Statement<'a>,
    pub symbols: &'a mut Symbols<'k>,
    modifiers: Vec<&'a str>,
    registers: Vec<RegisterId>,
    /// The type taken last, which decides how literals are read.
    literal_type: Type,
}

fn special_register(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    Some(match (name, ["x", "y", "z"].iter().position(|known| *known == axis)) {
        ("%tid", Some(axis)) => Preset::Thread(axis),
        ("%ctaid", Some(axis)) => Preset::Block(axis),
        ("%ntid", Some(axis)) => Preset::BlockSize(axis),
        ("%nctaid", Some(axis)) => Preset::GridSize(axis),
        ("%laneid", None) => Preset::Lane,
        ("WARP_SZ", None) => Preset::Constant(32),
        _ => return None,
    })
}

impl<'a, 'k> Decoder<'a, 'k> {
    pub fn new(statement: &'a Statement<'a>, symbols: &'a mut Symbols<'k>) -> Self {
        let mut modifiers: Vec<_> = statement.opcode.split('.').collect();
        Self {
            name: modifiers.remove(0),
            statement,
            symbols,
            modifiers,
            registers: Vec::new(),
            literal_type: Type::Int(Int::new(32, false)),
        }
    }

    pub fn run(mut self, decode: fn(&mut Self) -> Result<Action>) -> Result<Instruction> {
        let guard = self.statement.guard.as_ref().map(|guard| self.predicate(guard)).transpose()?;
        let action = decode(&mut self)?;
        if !self.modifiers.is_empty() {
            return Err(self.unknown());
        }
        Ok(Instruction { guard, action, registers: self.registers, line: self.statement.line })
    }

    pub fn unknown(&self) -> Box<Error> {
        error!(InvalidPtx, "unknown instruction `{}`", self.statement.opcode)
    }

    /// Takes the first modifier that `parse` knows.
    pub fn take<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, parse(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|name| names.contains(&name).then_some(name))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub fn require(&mut self, names: &[&str]) -> Result<&'a str> {
        self.one_of(names).ok_or_else(|| self.unknown())
    }

    pub fn require_all(&mut self, names: &[&str]) -> Result {
        names.iter().try_for_each(|name| self.require(&[name]).map(drop))
    }

    /// Takes `.rn` and its kin, or with the suffix `i` `.rni` and its kin.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take(|name| match name.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn ends_in_float(&self) -> bool {
        matches!(self.modifiers.last().and_then(|name| Type::named(name)), Some(Type::Float(_) | Type::Packed(_)))
    }

    pub fn any_type(&mut self) -> Result<Type> {
        self.literal_type = self.take(Type::named).ok_or_else(|| self.unknown())?;
        Ok(self.literal_type)
    }

    pub fn int_type(&mut self) -> Result<Int> {
        if let Type::Int(int) = self.any_type()? { Ok(int) } else { Err(self.unknown()) }
    }

    pub fn operands<const N: usize>(&self) -> Result<&'a [Operand<'a>; N]> {
        let Statement { opcode, operands, .. } = self.statement;
        let count = operands.len();
        operands[..].try_into().map_err(|_| error!(InvalidPtx, "unknown instruction `{opcode}` with {count} operands"))
    }

    pub fn preset(&mut self, preset: Preset) -> RegisterId {
        let Symbols { rows, presets, .. } = self.symbols;
        *presets.entry(preset).or_insert_with(|| std::mem::replace(rows, *rows + 1))
    }

    pub fn variable(&self, name: &str) -> Result<(Space, u64)> {
        self.symbols.addresses.get(name).copied().ok_or_else(|| error!(InvalidPtx, "unknown name `{name}`"))
    }

    pub fn source(&mut self, operand: &Operand) -> Result<RegisterId> {
        let preset = match operand {
            Operand::Register(_) => return self.target(operand),
            Operand::Name(name) => match special_register(name) {
                Some(preset) => preset,
                None => Preset::Constant(self.variable(name)?.1),
            },
            Operand::Offset(base, offset) if let Operand::Name(name) = **base => {
                Preset::Constant(self.variable(name)?.1.wrapping_add(*offset))
            }
            literal => Preset::Constant(literal.bits(self.literal_type.raw().bits as usize / 8)?),
        };
        Ok(self.preset(preset))
    }

    pub fn target(&mut self, operand: &Operand) -> Result<RegisterId> {
        self.accumulator(operand).inspect(|&row| self.registers.push(row))
    }

    /// A target that may be used again while a `wgmma` still adds to it.
    pub fn accumulator(&mut self, operand: &Operand) -> Result<RegisterId> {
        match operand {
            Operand::Register(row) => Ok(*row),
            Operand::Name("_") => Ok(self.symbols.sink),
            _ => bail!(InvalidPtx, "expected a declared register, found {operand:?}"),
        }
    }

    /// The two targets of `d|p`, where `|p` is optional.
    pub fn target_pair(&mut self, operand: &Operand) -> Result<(RegisterId, Option<RegisterId>)> {
        match operand {
            Operand::Pair(pair) => Ok((self.target(&pair[0])?, Some(self.target(&pair[1])?))),
            single => Ok((self.target(single)?, None)),
        }
    }

    /// A predicate, and whether it is negated.
    pub fn predicate(&mut self, operand: &Operand) -> Result<(RegisterId, bool)> {
        if let Operand::Not(inner) = operand {
            Ok((self.source(inner)?, true))
        } else {
            Ok((self.source(operand)?, false))
        }
    }

    /// The `len` parts of a vector, through `Self::source` or `Self::target`. A scalar is a vector of one.
    pub fn vector(
        &mut self,
        operand: &Operand,
        len: usize,
        row: fn(&mut Self, &Operand) -> Result<RegisterId>,
    ) -> Result<Vec<RegisterId>> {
        let parts = if let Operand::Vector(parts) = operand { parts } else { std::slice::from_ref(operand) };
        ensure!(
            parts.len() == len,
            InvalidPtx,
            "`{}` takes {len} registers, not {}",
            self.statement.opcode,
            parts.len()
        );
        parts.iter().map(|part| row(self, part)).collect()
    }

    /// The rows of an instruction with one target and `N` sources.
    pub fn rows<const N: usize>(&mut self) -> Result<(RegisterId, [RegisterId; N])> {
        let operands = &self.statement.operands;
        if operands.len() != N + 1 {
            return Err(self.unknown().at(format_args!("it has {} operands", operands.len())));
        }
        let mut sources = [0; N];
        for (row, operand) in sources.iter_mut().zip(&operands[1..]) {
            *row = self.source(operand)?;
        }
        Ok((self.target(&operands[0])?, sources))
    }

    /// An instruction that sets its first operand to `f` of the others.
    pub fn map<const N: usize>(&mut self, f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static) -> Result<Op> {
        let (target, sources) = self.rows()?;
        Ok(lanewise(target, sources, f))
    }
}
