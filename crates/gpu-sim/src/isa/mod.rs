//! The instruction set. A kernel is decoded once, each instruction into a closure over its registers.

mod access;
mod bulk;
mod collective;
mod convert;
mod copy_async;
mod decoder;
mod dependency;
mod float;
mod integer;
mod logic;
mod mbarrier;
mod tensor;
mod warpgroup;

use std::collections::HashMap;
use std::ops::Range;

use decoder::{Decoder, Symbols};

use crate::Result;
use crate::machine::{Op, RegisterId, op};
use crate::ptx::{Module, Operand, Space, Variable};

pub enum Action {
    Run(Op),
    /// Runs once all the lanes in the mask `members` have arrived, and synchronises them.
    Together {
        members: RegisterId,
        op: Op,
    },
    /// Sets the predicate `done`. Where that is false, the other warps run first.
    Poll {
        done: RegisterId,
        op: Op,
    },
    Jump(usize),
    Barrier {
        id: RegisterId,
        threads: Option<RegisterId>,
    },
    Exit,
}

pub struct Instruction {
    /// A predicate, and whether it is negated.
    pub guard: Option<(RegisterId, bool)>,
    pub action: Action,
    /// All that it names, but for the accumulators of a `wgmma`.
    pub registers: Vec<RegisterId>,
    pub line: u32,
}

/// The value of a constant or a special register, such as `%tid`. 0, 1 and 2 stand for x, y and z.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    Thread(usize),
    Block(usize),
    BlockSize(usize),
    GridSize(usize),
    Lane,
}

pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    pub rows: usize,
    pub presets: Vec<(RegisterId, Preset)>,
    /// The presets that change from block to block, with their axes.
    pub block_index_rows: Vec<(RegisterId, usize)>,
    pub params: Vec<Range<usize>>,
    pub static_shared_bytes: usize,
    pub local_bytes: usize,
    /// Whether it has barriers for a part of the block, or uses the async proxy.
    pub is_pipelined: bool,
    pub max_threads: Option<u32>,
    /// How many blocks of `max_threads` the kernel asks to fit a multiprocessor.
    pub min_blocks: u32,
    pub required_block: Option<[u32; 3]>,
}

impl Kernel {
    /// `globals` has the addresses of the module's variables in global memory.
    pub fn decode(module: &Module, name: &str, globals: &HashMap<String, u64>) -> Result<Self> {
        let entry = module.parse_entry(name)?;
        let named = |variable: &&Variable| {
            entry.statements.iter().flat_map(|statement| &statement.operands).any(|operand| {
                let base = if let Operand::Offset(base, _) = operand { base } else { operand };
                matches!(base, Operand::Name(name) if *name == variable.name)
            })
        };
        let mut variables: Vec<_> = entry.variables.iter().chain(module.variables.iter().filter(named)).collect();
        // Dynamic shared memory starts after the static arrays.
        variables.sort_by_key(|variable| variable.size == 0);

        let mut symbols = Symbols::new(entry.registers);
        symbols.addresses.extend(globals.iter().map(|(name, &address)| (name.as_str(), (Space::Global, address))));
        let mut lay_out = |space| {
            let mut spans = Vec::new();
            let mut end = 0usize;
            for variable in variables.iter().filter(|variable| variable.space == space) {
                let start = end.next_multiple_of(variable.align);
                symbols.addresses.insert(&variable.name, (space, start as u64));
                end = start + variable.size;
                spans.push(start..end);
            }
            (spans, end)
        };
        let (params, _) = lay_out(Space::Param);
        let (_, static_shared_bytes) = lay_out(Space::Shared);
        let (_, local_bytes) = lay_out(Space::Local);

        let mut code = Vec::new();
        for statement in &entry.statements {
            let line = statement.line;
            let instruction = Decoder::new(statement, &mut symbols).run(action);
            code.push(instruction.map_err(|error| error.at(format_args!("kernel {name}, PTX line {line}")))?);
        }
        let line = code.last().map_or(0, |last| last.line);
        code.push(Instruction { guard: None, action: Action::Exit, registers: Vec::new(), line });

        let presets: Vec<_> = symbols.presets.into_iter().map(|(preset, row)| (row, preset)).collect();
        let block_index = |&(row, preset)| if let Preset::Block(axis) = preset { Some((row, axis)) } else { None };
        Ok(Self {
            name: name.to_owned(),
            code,
            rows: symbols.rows,
            block_index_rows: presets.iter().filter_map(block_index).collect(),
            presets,
            params,
            static_shared_bytes,
            local_bytes,
            is_pipelined: symbols.is_pipelined,
            max_threads: entry.max_threads,
            min_blocks: entry.min_blocks.unwrap_or(1).max(1),
            required_block: entry.required_block,
        })
    }
}

fn action(d: &mut Decoder) -> Result<Action> {
    let op = match d.name {
        "bra" => {
            d.flag("uni");
            let [Operand::Label(target)] = d.operands()? else { bail!(InvalidPtx, "unknown label") };
            return Ok(Action::Jump(*target));
        }
        "ret" | "exit" => {
            d.flag("uni");
            return Ok(Action::Exit);
        }
        "bar" | "barrier" => return collective::barrier(d),
        "shfl" => return collective::shuffle(d),
        "vote" => return collective::vote(d),
        "redux" => return collective::reduce(d),
        "mma" => return tensor::mma(d),
        "ldmatrix" => return tensor::load_matrix(d),
        "stmatrix" => return tensor::store_matrix(d),
        "wgmma" => return warpgroup::decode(d),
        "setmaxnreg" => return warpgroup::set_register_limit(d),
        "mbarrier" => return mbarrier::decode(d),
        "elect" => return collective::elect(d),
        "activemask" => collective::active_mask(d),
        "trap" => Ok(op(|_, _| bail!(LaunchFailed, "trap: the kernel aborted"))),
        "membar" | "fence" => mbarrier::fence(d),
        "ld" => access::load(d),
        "st" => access::store(d),
        "atom" | "red" => access::atomic(d),
        "cvta" => access::convert_address(d),
        "cp" => copy_async::decode(d),
        "griddepcontrol" => dependency::control(d),
        "prefetch" => dependency::prefetch(d),
        "cvt" => convert::decode(d),
        "mov" => logic::mov(d),
        "selp" => logic::select(d),
        "setp" | "set" => logic::compare(d),
        "and" | "or" | "xor" | "not" | "lop3" | "shl" | "shr" | "shf" | "bfe" | "bfi" | "prmt" | "popc" | "clz"
        | "bfind" | "brev" => logic::bits(d),
        _ if d.ends_in_float() => float::decode(d),
        _ => integer::decode(d),
    };
    op.map(Action::Run)
}
