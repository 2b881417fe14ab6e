//! Turns a request's JSON schema into a self-contained one that llguidance enforces.
//!
//! `read` turns keywords into rules. `cases` resolves their logic into cases, each a list of facts about one value.
//! `write` writes each case with the few keywords that llguidance has. Any step may leave out valid values, as
//! docs/structured.md lists; none may let an invalid value in.

mod arrays;
mod automaton;
mod bounds;
mod cases;
mod facts;
mod formats;
mod negation;
mod numbers;
mod objects;
mod pattern;
mod read;
mod references;
mod rule;
mod size;
mod strings;
#[cfg(test)]
mod tests;
mod unique;
mod write;

use std::collections::HashMap;
use std::rc::Rc;
use std::thread;

use llguidance::JsonCompileOptions;
use serde_json::{Value, json};

use self::automaton::Automaton;
use self::cases::Case;
use self::rule::{Goal, Id, Rule, Rules};
pub use self::size::Size;
use self::size::Work;
use self::write::Written;

/// Of references and choices within one another.
const MAX_DEPTH: usize = 4000;
/// Only the pages that are touched take memory.
const STACK_BYTES: usize = 256 << 20;

/// `size` counts all of a request's schemas.
pub fn for_answer(schema: &Value, size: &mut Size) -> Result<Value, String> {
    size.add(schema)?;
    rewrite(schema, Use::Answer, size)
}

/// Arguments are an object.
pub fn for_arguments(parameters: &Value, size: &mut Size) -> Result<Value, String> {
    size.add(parameters)?;
    let mut schema = parameters.as_object().cloned().unwrap_or_default();
    schema.insert("type".into(), "object".into());
    rewrite(&schema.into(), Use::Arguments, size)
}

pub fn any_object() -> Value {
    on_one_line(json!({"type": "object"}))
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Answer,
    Arguments,
}

fn rewrite(schema: &Value, purpose: Use, size: &mut Size) -> Result<Value, String> {
    let work = &mut size.work;
    let rewrite = move || {
        let (mut rules, root) = read::read(schema, work)?;
        let mut goal = vec![root];
        if purpose == Use::Arguments {
            goal.push(rules.add(Rule::Listed, root));
        }
        Rewriter::new(rules, purpose, work).write_document(&goal)
    };
    let schema = thread::scope(|scope| {
        let builder = thread::Builder::new().name("schema".into()).stack_size(STACK_BYTES);
        let thread = builder.spawn_scoped(scope, rewrite).map_err(|error| format!("no thread starts: {error}"))?;
        thread.join().map_err(|_| "it cannot be turned into a grammar".to_string())?
    })?;
    Ok(on_one_line(schema))
}

/// As templates write JSON. The model has no white space to pad a reply with.
fn on_one_line(mut schema: Value) -> Value {
    let options = JsonCompileOptions {
        item_separator: ", ".into(),
        key_separator: ": ".into(),
        whitespace_flexible: false,
        ..Default::default()
    };
    options.apply_to(&mut schema);
    schema
}

struct Rewriter<'a> {
    rules: Rules,
    purpose: Use,
    work: &'a mut Work,
    depth: usize,
    automaton: Automaton,
    /// `None` while a goal's cases are being found.
    cases: HashMap<Goal, Option<Rc<[Case]>>>,
    written: Written,
}

impl<'a> Rewriter<'a> {
    fn new(rules: Rules, purpose: Use, work: &'a mut Work) -> Self {
        Self {
            rules,
            purpose,
            work,
            depth: 0,
            automaton: Automaton::default(),
            cases: HashMap::new(),
            written: Written::default(),
        }
    }

    /// Takes a step of a recursion, which may have no end in a schema that refers to itself.
    fn deeper<T>(&mut self, at: Id, step: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        self.work.spend(1)?;
        if self.depth == MAX_DEPTH {
            let place = self.rules.place(at);
            return Err(format!("it is too complex: references and choices lead over {MAX_DEPTH} deep, to {place}"));
        }
        self.depth += 1;
        let result = step(self);
        self.depth -= 1;
        result
    }

    fn refusal(&self, at: Id, reason: &str) -> String {
        format!("{} cannot be enforced: {reason}", self.rules.place(at))
    }
}
