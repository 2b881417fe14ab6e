//! Compilers name thousands of registers, and each takes 256 bytes a warp. Letting the short-lived ones share
//! numbers keeps a warp in the CPU's cache.

use std::collections::{HashMap, HashSet};

use super::{Operand, Statement};

fn visit(operand: &mut Operand, f: &mut impl FnMut(&mut usize)) {
    match operand {
        Operand::Register(number) => f(number),
        Operand::Vector(parts) => parts.iter_mut().for_each(|part| visit(part, f)),
        Operand::Pair(parts) | Operand::Tensor(parts) => parts.iter_mut().for_each(|part| visit(part, f)),
        Operand::Offset(inner, _) | Operand::Not(inner) => visit(inner, f),
        _ => {}
    }
}

/// Visits the registers that a statement reads, then those that it is sure to overwrite (`true`).
fn visit_statement(statement: &mut Statement, mut f: impl FnMut(&mut usize, bool)) {
    let overwrites =
        statement.guard.is_none() && !["bar", "wgmma"].iter().any(|name| statement.opcode.starts_with(name));
    statement.guard.iter_mut().for_each(|guard| visit(guard, &mut |number| f(number, false)));
    for (index, operand) in statement.operands.iter_mut().enumerate().rev() {
        let overwritten = overwrites && index == 0 && !matches!(operand, Operand::Offset(..) | Operand::Tensor(_));
        visit(operand, &mut |number| f(number, overwritten));
    }
}

struct Life {
    first: usize,
    last: usize,
    /// It is set and then used with no label in between, so no jump can carry its value anywhere else.
    temporary: bool,
}

/// Returns how many registers are left.
pub fn renumber(statements: &mut [Statement]) -> usize {
    let operands = statements.iter().flat_map(|statement| &statement.operands);
    let labels: HashSet<usize> =
        operands.filter_map(|o| if let Operand::Label(at) = o { Some(*at) } else { None }).collect();
    let mut lives = HashMap::new();
    let mut last_label = 0;
    for (at, statement) in statements.iter_mut().enumerate() {
        if labels.contains(&at) {
            last_label = at;
        }
        visit_statement(statement, |number, overwritten| {
            let life = lives.entry(*number).or_insert(Life { first: at, last: at, temporary: overwritten });
            life.last = at;
            life.temporary &= life.first >= last_label;
        });
    }

    let mut numbers = HashMap::new();
    let mut free = Vec::new();
    let mut count = 0;
    for (at, statement) in statements.iter_mut().enumerate() {
        let mut ended = Vec::new();
        visit_statement(statement, |number, _| {
            let life = &lives[number];
            *number = *numbers.entry(*number).or_insert_with(|| {
                life.temporary.then(|| free.pop()).flatten().unwrap_or_else(|| {
                    count += 1;
                    count - 1
                })
            });
            if life.temporary && life.last == at && !ended.contains(number) {
                ended.push(*number);
            }
        });
        free.append(&mut ended);
    }
    count
}
