//! Writes a request's wishes as a grammar in llguidance's Lark, within limits of size.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::Shape;
use super::calls::CallGrammar;
use super::schema::{self, Size};
use crate::{CallRules, ModelText};

/// For a regular expression or a grammar.
const MAX_PATTERN_BYTES: usize = 64 << 10;

pub fn write(answer: Option<Shape>, calls: Option<&CallRules>, text: &ModelText) -> Result<TopLevelGrammar, String> {
    let mut source = Source::default();
    let mut starts = Vec::new();
    if let Some(calls) = calls {
        CallGrammar { calls, tokenizer: &text.tokenizer, separator: text.tools.separator() }.write(&mut source)?;
        starts.push("calls".into());
    }
    if let Some(answer) = answer {
        starts.push(source.answer(answer)?);
    }
    source.rule("start", &starts.join(" | "));
    let mut grammar = TopLevelGrammar::from_lark(source.rules);
    grammar.grammars.extend(source.parts);
    Ok(grammar)
}

/// A grammar's rules, and the grammars that they refer to.
#[derive(Default)]
pub struct Source {
    rules: String,
    parts: Vec<GrammarWithLexer>,
    terminals: usize,
    size: Size,
}

impl Source {
    pub fn rule(&mut self, name: &str, body: &str) {
        self.rules += &format!("{name}: {body}\n");
    }

    /// Returns the name of a new terminal.
    pub fn terminal(&mut self, body: &str) -> String {
        self.terminals += 1;
        let name = format!("TERMINAL_{}", self.terminals);
        self.rule(&name, body);
        name
    }

    /// Returns a reference to JSON that is valid under `schema`.
    pub fn json(&mut self, schema: Value) -> Result<String, String> {
        self.size.add(&schema)?;
        Ok(self.part(GrammarWithLexer::from_json_schema(schema)))
    }

    fn part(&mut self, part: GrammarWithLexer) -> String {
        let name = format!("part_{}", self.parts.len());
        self.parts.push(GrammarWithLexer { name: Some(name.clone()), ..part });
        format!("@{name}")
    }

    fn answer(&mut self, shape: Shape) -> Result<String, String> {
        let lark = match shape {
            Shape::Json(schema) => return self.json(schema::for_answer(schema)?),
            Shape::Regex(text) | Shape::Lark(text) if text.len() > MAX_PATTERN_BYTES => {
                return Err(format!("it is too large, with {} bytes; the limit is {MAX_PATTERN_BYTES}", text.len()));
            }
            Shape::Regex(pattern) => format!("start: /{}/", regex_to_lark(&pattern, "dw")),
            Shape::Choice(choices) => {
                self.size.add(&json!(choices))?;
                format!(
                    "start: CHOICE\nCHOICE: {}",
                    choices.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | ")
                )
            }
            Shape::Lark(text) if text.lines().any(|line| line.replace([' ', '\t'], "").starts_with("root::=")) => {
                return Err("it is in GBNF; write it in Lark, with a rule named `start`".into());
            }
            Shape::Lark(text) => text,
        };
        Ok(self.part(GrammarWithLexer::from_lark(lark)))
    }
}

pub fn literal(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}
