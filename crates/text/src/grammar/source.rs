//! Writes a request's wishes as a grammar in llguidance's Lark, within limits of size.

use llguidance::api::TopLevelGrammar;
use llguidance::regex_to_lark;
use serde_json::json;

use super::Shape;
use super::lark::{Source, literal};
use super::schema;
use crate::tools::CallGrammar;
use crate::{CallRules, ModelText};

/// For a regular expression or a grammar.
const MAX_PATTERN_BYTES: usize = 64 << 10;

pub fn write(answer: Option<Shape>, calls: Option<&CallRules>, text: &ModelText) -> Result<TopLevelGrammar, String> {
    let mut source = Source::default();
    let mut starts = Vec::new();
    if let Some(calls) = calls {
        let body = calls.format.write_grammar(&mut CallGrammar {
            source: &mut source,
            tokenizer: &text.tokenizer,
            tools: &calls.tools,
            separator: calls.several.then(|| text.tools.separator()),
            amid_text: calls.amid_text,
        })?;
        source.rule("calls", &body);
        starts.push("calls".into());
    }
    if let Some(answer) = answer {
        starts.push(write_answer(answer, &mut source)?);
    }
    source.rule("start", &starts.join(" | "));
    Ok(source.finish())
}

fn write_answer(shape: Shape, source: &mut Source) -> Result<String, String> {
    let lark = match shape {
        Shape::Json(schema) => {
            let schema = schema::for_answer(&schema, &mut source.size)?;
            return source.json(schema);
        }
        Shape::Regex(text) | Shape::Lark(text) if text.len() > MAX_PATTERN_BYTES => {
            return Err(format!("it is too large, with {} bytes; the limit is {MAX_PATTERN_BYTES}", text.len()));
        }
        Shape::Regex(pattern) => format!("start: /{}/", regex_to_lark(&pattern, "dw")),
        Shape::Choice(choices) => {
            source.size.add(&json!(choices))?;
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
    Ok(source.lark(lark))
}
