//! Reads one kernel into statements, with its registers and labels resolved.

use std::collections::HashMap;

use super::{Lexer, Operand, Space, Statement, Variable, registers};
use crate::Result;

#[derive(Default)]
pub struct Entry<'a> {
    /// The parameters in order, and the kernel's own shared and local arrays.
    pub variables: Vec<Variable>,
    pub max_threads: Option<u32>,
    pub min_blocks: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    pub statements: Vec<Statement<'a>>,
    pub registers: usize,
}

/// A pair of braces.
#[derive(Default)]
struct Scope<'a> {
    first_statement: usize,
    /// The first number and the count: `%r<8>` declares 8 registers, and a plain name has no count.
    registers: HashMap<&'a str, (usize, Option<usize>)>,
    labels: HashMap<&'a str, usize>,
}

pub fn entry<'a>(lexer: &mut Lexer<'a>) -> Result<Entry<'a>> {
    let mut entry = Entry::default();
    if lexer.eat("(") && !lexer.eat(")") {
        entry.variables =
            lexer.list(|lexer| lexer.expect(".param").and_then(|()| Variable::parse(lexer, Space::Param)))?;
        lexer.expect(")")?;
    }
    while !lexer.eat("{") {
        let directive = lexer.take();
        let sizes = lexer.list(Lexer::integer)?;
        let block = std::array::from_fn(|axis| sizes.get(axis).map_or(1, |&size| size as u32));
        match directive {
            ".maxntid" => entry.max_threads = Some(block.iter().product()),
            ".reqntid" => entry.required_block = Some(block),
            ".minnctapersm" => entry.min_blocks = Some(block[0]),
            ".maxnreg" => {}
            _ => bail!(InvalidPtx, "unknown directive `{directive}`"),
        }
    }
    body(lexer, &mut entry)?;
    entry.registers = registers::renumber(&mut entry.statements);
    Ok(entry)
}

fn body<'a>(lexer: &mut Lexer<'a>, entry: &mut Entry<'a>) -> Result {
    let mut scopes = vec![Scope::default()];
    while let Some(scope) = scopes.last_mut() {
        match lexer.take() {
            "" => bail!(InvalidPtx, "syntax error: the kernel has no end"),
            ";" => {}
            "{" => scopes.push(Scope { first_statement: entry.statements.len(), ..Scope::default() }),
            "}" => {
                resolve_labels(scope, &mut entry.statements);
                scopes.pop();
            }
            ".pragma" => lexer.skip_past(";"),
            ".loc" => lexer.skip_line(),
            ".reg" => {
                lexer.take();
                declare_registers(lexer, scope, &mut entry.registers)?;
            }
            word if word.starts_with(".reg.") => declare_registers(lexer, scope, &mut entry.registers)?,
            ".shared" => entry.variables.push(Variable::parse(lexer, Space::Shared)?),
            ".local" => entry.variables.push(Variable::parse(lexer, Space::Local)?),
            ".param" => entry.statements.push(failed_assertion(lexer)?),
            word if word.starts_with('.') => bail!(InvalidPtx, "unknown directive `{word}`"),
            label if lexer.eat(":") => drop(scope.labels.insert(label, entry.statements.len())),
            first => {
                let line = lexer.line;
                let guard = if first == "@" { Some(operand(lexer, &scopes)?) } else { None };
                let opcode = if first == "@" { lexer.take() } else { first };
                let operands =
                    if lexer.peek() == ";" { vec![] } else { lexer.list(|lexer| operand(lexer, &scopes))? };
                lexer.expect(";")?;
                entry.statements.push(Statement { line, guard, opcode, operands });
            }
        }
    }
    Ok(())
}

/// Parameters in a body set up a call. The only one known is that of a failed `assert`, which ends the kernel.
fn failed_assertion<'a>(lexer: &mut Lexer) -> Result<Statement<'a>> {
    while !matches!(lexer.take(), "call" | "call.uni" | "") {}
    ensure!(lexer.eat("__assertfail"), InvalidPtx, "unknown instruction `call`: functions must be inlined");
    let line = lexer.line;
    lexer.skip_past(";");
    Ok(Statement { line, guard: None, opcode: "trap", operands: vec![] })
}

fn declare_registers<'a>(lexer: &mut Lexer<'a>, scope: &mut Scope<'a>, declared: &mut usize) -> Result {
    lexer.list(|lexer| {
        let name = lexer.take();
        let mut count = None;
        if lexer.eat("<") {
            count = Some(lexer.integer()? as usize);
            lexer.expect(">")?;
        }
        scope.registers.insert(name, (*declared, count));
        *declared += count.unwrap_or(1);
        Ok(())
    })?;
    lexer.expect(";")
}

fn resolve_labels(scope: &Scope, statements: &mut [Statement]) {
    for operand in statements[scope.first_statement..].iter_mut().flat_map(|statement| &mut statement.operands) {
        if let Operand::Name(name) = operand
            && let Some(&target) = scope.labels.get(name)
        {
            *operand = Operand::Label(target);
        }
    }
}

fn find_register(name: &str, scope: &Scope) -> Option<usize> {
    if let Some(&(number, None)) = scope.registers.get(name) {
        return Some(number);
    }
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let index = name[prefix.len()..].parse::<usize>().ok()?;
    let &(first, count) = scope.registers.get(prefix)?;
    (index < count?).then_some(first + index)
}

pub fn literal<'a>(lexer: &mut Lexer) -> Result<Operand<'a>> {
    let mut ahead = lexer.clone();
    let sign = if ahead.eat("-") { -1.0 } else { 1.0 };
    let token = ahead.take();
    let float = match token.as_bytes() {
        [b'0', b'f' | b'F', ..] if sign > 0.0 => u32::from_str_radix(&token[2..], 16).ok().map(Operand::Single),
        [b'0', b'd' | b'D', ..] => {
            u64::from_str_radix(&token[2..], 16).ok().map(|bits| Operand::Double(sign * f64::from_bits(bits)))
        }
        _ if token.contains('.') => token.parse().ok().map(|value: f64| Operand::Double(sign * value)),
        _ => None,
    };
    let Some(float) = float else { return lexer.integer().map(Operand::Integer) };
    *lexer = ahead;
    Ok(float)
}

fn operand<'a>(lexer: &mut Lexer<'a>, scopes: &[Scope]) -> Result<Operand<'a>> {
    if lexer.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
        return literal(lexer);
    }
    let first = match lexer.take() {
        "!" => Operand::Not(Box::new(operand(lexer, scopes)?)),
        "{" => {
            let mut parts = lexer.list(|lexer| operand(lexer, scopes))?;
            lexer.expect("}")?;
            if parts.len() == 1 { parts.remove(0) } else { Operand::Vector(parts) }
        }
        "[" => {
            let address = operand(lexer, scopes)?;
            if lexer.eat(",") {
                let parts = [address, operand(lexer, scopes)?];
                return lexer.expect("]").map(|()| Operand::Tensor(Box::new(parts)));
            }
            lexer.expect("]")?;
            if matches!(address, Operand::Offset(..)) { address } else { Operand::Offset(Box::new(address), 0) }
        }
        name => match scopes.iter().rev().find_map(|scope| find_register(name, scope)) {
            Some(number) => Operand::Register(number),
            None => Operand::Name(name),
        },
    };
    Ok(if lexer.eat("+") || lexer.peek() == "-" {
        Operand::Offset(Box::new(first), lexer.integer()?)
    } else if lexer.eat("|") {
        Operand::Pair(Box::new([first, operand(lexer, scopes)?]))
    } else {
        first
    })
}
