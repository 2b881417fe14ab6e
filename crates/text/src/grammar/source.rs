//! Writes a request's wishes as a grammar in llguidance's Lark, within limits of size.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::json;

use super::Shape;
use super::schema::{self, Size};
use crate::tools::{HERMES_CLOSE, MISTRAL_ARGUMENTS};
use crate::{CallRules, ModelText, Tokenizer, ToolFormat};

/// For a regular expression or a grammar.
const MAX_PATTERN_BYTES: usize = 64 << 10;

pub fn write(answer: Option<Shape>, calls: Option<&CallRules>, text: &ModelText) -> Result<TopLevelGrammar, String> {
    let (mut starts, mut rules, mut parts, mut size) = (Vec::new(), String::new(), Vec::new(), Size::default());
    if let Some(calls) = calls {
        starts.push("calls");
        rules = call_rules(calls, text.tools.separator(), &text.tokenizer);
        for (index, tool) in calls.tools.iter().enumerate() {
            let arguments = schema::for_arguments(&tool.parameters)?;
            size.add(&arguments)?;
            parts.push((format!("arguments_{index}"), GrammarWithLexer::from_json_schema(arguments)));
        }
    }
    if let Some(answer) = answer {
        starts.push("@answer");
        parts.push(("answer".into(), answer_part(answer, &mut size)?));
    }
    let mut grammar = TopLevelGrammar::from_lark(format!("start: {}\n{rules}", starts.join(" | ")));
    grammar.grammars.extend(parts.into_iter().map(|(name, part)| GrammarWithLexer { name: Some(name), ..part }));
    Ok(grammar)
}

fn answer_part(shape: Shape, size: &mut Size) -> Result<GrammarWithLexer, String> {
    let lark = match shape {
        Shape::Json(schema) => {
            let schema = schema::for_answer(schema)?;
            size.add(&schema)?;
            return Ok(GrammarWithLexer::from_json_schema(schema));
        }
        Shape::Regex(text) | Shape::Lark(text) if text.len() > MAX_PATTERN_BYTES => {
            return Err(format!("it is too large, with {} bytes; the limit is {MAX_PATTERN_BYTES}", text.len()));
        }
        Shape::Regex(pattern) => format!("start: /{}/", regex_to_lark(&pattern, "dw")),
        Shape::Choice(choices) => {
            size.add(&json!(choices))?;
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
    Ok(GrammarWithLexer::from_lark(lark))
}

fn call_rules(calls: &CallRules, separator: &str, tokenizer: &Tokenizer) -> String {
    let format = calls.format;
    let marker = |text| tokenizer.control_token(text).map_or_else(|| literal(text), |token| format!("<[{}]>", token.0));
    let (open, close, before_arguments) = (marker(format.opener()), marker(HERMES_CLOSE), marker(MISTRAL_ARGUMENTS));
    let quoted = |text: &str| literal(&json!(text).to_string());
    // The lexer never steps back, so the pieces are cut as it cuts the JSON of an answer that may stand here too.
    let object = format!(r#""{{" {} ": " tool "}}""#, quoted("name"));
    let (first, call, last) = match format {
        ToolFormat::Hermes => (String::new(), format!(r#"{open} "\n" {object} "\n" {close}"#), ""),
        ToolFormat::Llama => (String::new(), object, ""),
        ToolFormat::MistralList => (format!(r#"{open} " "? "[""#), object, r#""]""#),
        ToolFormat::MistralNamed => (String::new(), format!("{open} tool"), ""),
    };
    let tool = |(index, name): (usize, &str)| match format {
        ToolFormat::MistralNamed => format!("{} {before_arguments} @arguments_{index}", literal(name)),
        _ => format!(r#"{} ", " {} ": " @arguments_{index}"#, quoted(name), quoted(format.arguments_key())),
    };
    let tools: Vec<String> = calls.tools.iter().map(|tool| tool.name.as_str()).enumerate().map(tool).collect();
    let more = if calls.several { format!("({} call)*", literal(separator)) } else { String::new() };
    format!("calls: {first} call {more} {last}\ncall: {call}\ntool: {}\n", tools.join(" | "))
}

fn literal(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}
