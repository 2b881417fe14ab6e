//! PTX as text. Loading a module only finds its kernels and variables; `parser` reads one kernel.

mod lexer;
mod parser;
mod registers;
mod statement;

use std::collections::HashMap;

use lexer::Lexer;
pub use parser::Entry;
pub use statement::{Operand, Statement};

use crate::Result;

const FROM_SM_90: [&str; 6] =
    ["griddepcontrol.", "cp.async.bulk.", "stmatrix.", "elect.", "mbarrier.try_wait.", "fence.proxy.async"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Param,
    Global,
    Shared,
    Local,
    Generic,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "param" => Self::Param,
            // Constant memory differs only in speed.
            "global" | "const" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            _ => return None,
        })
    }
}

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub space: Space,
    pub align: usize,
    /// Zero for the `extern` array that names dynamic shared memory.
    pub size: usize,
    pub initial: Vec<u8>,
}

fn type_bytes(name: &str) -> Option<usize> {
    let bits: usize = name.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?.parse().ok()?;
    [8, 16, 32, 64].contains(&bits).then_some(bits / 8)
}

impl Variable {
    /// Reads what follows the state space in a declaration.
    fn parse(lexer: &mut Lexer, space: Space) -> Result<Self> {
        let align = if lexer.eat(".align") { lexer.integer()? as usize } else { 1 };
        let kind = lexer.take();
        let element = type_bytes(kind).ok_or_else(|| error!(InvalidPtx, "unknown type `{kind}`"))?;
        // Attributes such as `.ptr .global .align 1` describe what a pointer points to.
        while lexer.peek().starts_with('.') {
            if lexer.take().ends_with(".align") {
                lexer.integer()?;
            }
        }
        let name = lexer.take().to_owned();
        let mut size = element;
        while lexer.eat("[") {
            size *= if lexer.peek() == "]" { 0 } else { lexer.integer()? as usize };
            lexer.expect("]")?;
        }
        let mut initial = Vec::new();
        if lexer.eat("=") {
            let braced = lexer.eat("{");
            for value in lexer.list(|lexer| parser::literal(lexer)?.bits(element))? {
                initial.extend(&value.to_le_bytes()[..element]);
            }
            if braced {
                lexer.expect("}")?;
            }
        }
        Ok(Self { name, space, align: align.max(element), size: size.max(initial.len()), initial })
    }
}

pub struct Module {
    text: String,
    /// The two numbers in `.version 8.4`.
    pub version: (u32, u32),
    /// The number in `.target sm_80`.
    pub target: u32,
    /// As with `sm_90a`, which no later device runs.
    pub is_for_target_only: bool,
    /// The offset and line at which each kernel's parameters start.
    entries: HashMap<String, (usize, u32)>,
    pub variables: Vec<Variable>,
}

impl Module {
    pub fn scan(text: &str) -> Result<Self> {
        let mut module = Self {
            text: text.to_owned(),
            version: (0, 0),
            target: 0,
            is_for_target_only: false,
            entries: HashMap::new(),
            variables: Vec::new(),
        };
        let mut lexer = Lexer::new(text, 1);
        module.scan_tokens(&mut lexer).map_err(|error| error.at(format_args!("PTX line {}", lexer.line)))?;
        ensure!(module.target != 0, InvalidPtx, "the module is not PTX with a `.target`");
        Ok(module)
    }

    fn scan_tokens(&mut self, lexer: &mut Lexer) -> Result {
        let mut depth = 0;
        loop {
            match lexer.take() {
                "" => return Ok(()),
                "{" | "(" => depth += 1,
                "}" | ")" => depth -= 1,
                ".version" => {
                    let text = lexer.take();
                    let version =
                        text.split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
                    self.version = version.ok_or_else(|| error!(InvalidPtx, "there is no PTX version {text}"))?;
                }
                ".target" => {
                    let name = lexer.take();
                    self.is_for_target_only = name.ends_with('a');
                    let target = name.strip_prefix("sm_").and_then(|number| number.trim_end_matches('a').parse().ok());
                    self.target = target.ok_or_else(|| error!(InvalidPtx, "this device cannot run target {name}"))?;
                }
                ".entry" => {
                    let name = lexer.take().to_owned();
                    self.entries.insert(name, (self.text.len() - lexer.remaining().len(), lexer.line));
                }
                space @ (".global" | ".const" | ".shared") if depth == 0 => {
                    self.variables.push(Variable::parse(lexer, Space::named(&space[1..]).expect("a space"))?);
                }
                word if word.starts_with("cvt.") || word.starts_with("mma.") => {
                    let available = self.target >= 89 || !(word.contains(".e4m3") || word.contains(".e5m2"));
                    ensure!(available, InvalidPtx, "`{word}` needs sm_89, and the target is sm_{}", self.target);
                }
                word if word.starts_with("wgmma.") || word.starts_with("setmaxnreg.") => {
                    ensure!(self.target == 90 && self.is_for_target_only, InvalidPtx, "`{word}` needs sm_90a");
                }
                word if FROM_SM_90.iter().any(|start| word.starts_with(start)) => {
                    ensure!(
                        self.target >= 90,
                        InvalidPtx,
                        "`{word}` needs sm_90, and the target is sm_{}",
                        self.target
                    );
                }
                _ => {}
            }
        }
    }

    pub fn has_entry(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn parse_entry(&self, name: &str) -> Result<Entry<'_>> {
        let (offset, line) = self.entries[name];
        let mut lexer = Lexer::new(&self.text[offset..], line);
        parser::entry(&mut lexer).map_err(|error| error.at(format_args!("kernel {name}, PTX line {}", lexer.line)))
    }
}
