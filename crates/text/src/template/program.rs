//! A compiled template, in which some of minijinja's instructions have become calls of [`super::operators`].
//!
//! minijinja has no hook for operators, so this uses its compiler, whose interface may change in any release.

use std::collections::BTreeMap;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions};
use minijinja::{AutoEscape, Environment, Error, Value};

use super::operators::{ADD, ATTRIBUTE, CONCATENATE, ITEM, ITERATED, KEEP, MODULO, SLICED, VARIADIC};
use super::{methods, syntax};

const GATHERED: [&str; 2] = ["varargs", "kwargs"];

pub struct Program {
    source: String,
    body: Instructions<'static>,
    blocks: BTreeMap<&'static str, Instructions<'static>>,
}

impl Program {
    pub fn new(name: &'static str, source: &str) -> Result<Self, Error> {
        // The instructions borrow it, and a server compiles its templates once.
        let respelt: &'static str = syntax::respell(source)?.leak();
        let mut generator = CodeGenerator::new(name, respelt);
        generator.compile_stmt(&machinery::parse(respelt, name, syntax::config()?)?);
        let (body, blocks) = generator.finish();
        let blocks = blocks.iter().map(|(&name, block)| (name, rewritten(block))).collect();
        Ok(Self { source: source.to_owned(), body: rewritten(&body), blocks })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn reads(&self, variable: &str) -> bool {
        let mut instructions = self.blocks.values().chain([&self.body]).flat_map(listed);
        instructions.any(|instruction| matches!(instruction, Instruction::Lookup(name) if name == variable))
    }

    pub fn run(&self, environment: &Environment, variables: Value, text: &mut String) -> Result<(), Error> {
        let mut output = machinery::make_string_output(text);
        machinery::eval(environment, &self.body, variables, &self.blocks, &mut output, AutoEscape::None).map(drop)
    }
}

fn listed(instructions: &Instructions<'static>) -> Vec<Instruction<'static>> {
    (0..).map_while(|index| instructions.get(index).cloned()).collect()
}

fn rewritten(original: &Instructions<'static>) -> Instructions<'static> {
    let old = listed(original);
    let mut groups: Vec<_> = (0..old.len()).map(|index| replacement(&old[..index], &old[index])).collect();
    bind_parameters(&old, &mut groups);

    let mut starts = vec![0];
    for group in &groups {
        starts.push(starts[starts.len() - 1] + group.len() as u32);
    }
    let mut new = Instructions::new(original.name(), original.source());
    for (index, group) in (0..).zip(groups) {
        for mut instruction in group {
            if let Instruction::Jump(target)
            | Instruction::JumpIfFalse(target)
            | Instruction::JumpIfFalseOrPop(target)
            | Instruction::JumpIfTrueOrPop(target)
            | Instruction::Iterate(target)
            | Instruction::BuildMacro(_, target, _) = &mut instruction
            {
                *target = starts[*target as usize];
            }
            new.add_with_line(instruction, original.get_line(index).unwrap_or(1) as u16);
        }
    }
    new
}

fn call(operator: &'static str, operands: u16) -> Instruction<'static> {
    Instruction::CallFunction(operator, Some(operands))
}

fn replacement(before: &[Instruction], instruction: &Instruction<'static>) -> Vec<Instruction<'static>> {
    let names_a_method = |key: &Value| key.as_str().is_some_and(methods::is_name);
    match instruction {
        Instruction::Add => vec![call(ADD, 2)],
        Instruction::Rem => vec![call(MODULO, 2)],
        Instruction::StringConcat => vec![call(CONCATENATE, 2)],
        Instruction::Slice => vec![Instruction::Slice, call(SLICED, 1)],
        Instruction::GetAttr(name) if methods::is_name(name) => {
            vec![Instruction::LoadConst((*name).into()), call(ATTRIBUTE, 2)]
        }
        Instruction::GetItem if matches!(before.last(), Some(Instruction::LoadConst(key)) if names_a_method(key)) => {
            vec![call(ITEM, 2)]
        }
        Instruction::PushLoop(_) | Instruction::UnpackList(_) => vec![call(ITERATED, 1), instruction.clone()],
        // The namespace lies on top of the value.
        Instruction::SetAttr(_) => vec![Instruction::Swap, call(KEEP, 1), Instruction::Swap, instruction.clone()],
        _ => vec![instruction.clone()],
    }
}

/// Lets a parameter's default read earlier parameters, and gives a macro that reads `varargs` or `kwargs` both.
fn bind_parameters(old: &[Instruction<'static>], groups: &mut [Vec<Instruction<'static>>]) {
    // A macro's body is followed by the variables that it takes from outside, its parameters, and `BuildMacro`.
    let mut is_variadic = false;
    for (index, pair) in old.array_windows().enumerate() {
        match pair {
            [Instruction::Enclose(name), _] => is_variadic |= GATHERED.contains(name),
            [Instruction::LoadConst(parameters), Instruction::BuildMacro(_, body, _)] => {
                let body = *body as usize;
                // The body starts by storing its arguments, the last first.
                let stored = old[body..].iter().filter_map(|instruction| match instruction {
                    Instruction::StoreLocal(name) => Some(*name),
                    _ => None,
                });
                let stored: Vec<&str> = stored.take(parameters.len().unwrap_or(0)).collect();
                let stores = stored.iter().map(|name| Instruction::StoreLocal(name));
                groups[body].splice(..0, stores.chain(stored.iter().rev().map(|name| Instruction::Lookup(name))));
                if std::mem::take(&mut is_variadic) {
                    let parameters = stored.into_iter().rev().chain(GATHERED);
                    groups[index] = vec![Instruction::LoadConst(parameters.collect())];
                    groups[index + 1].push(call(VARIADIC, 1));
                    groups[body].splice(..0, GATHERED.into_iter().rev().map(Instruction::StoreLocal));
                }
            }
            _ => {}
        }
    }
}
