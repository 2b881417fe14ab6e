//! Writes a request's wishes as a grammar in llguidance's Lark, within limits of size.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::{JsonCompileOptions, regex_to_lark};
use serde_json::{Map, Value, json};

use super::Shape;
use crate::tools::{HERMES_CLOSE, MISTRAL_ARGUMENTS};
use crate::{CallRules, ModelText, Tokenizer, ToolFormat};

/// For all of a request's schemas together, or its choices.
const MAX_BYTES: usize = 1 << 20;
const MAX_SCHEMA_VALUES: usize = 50_000;
const MAX_SCHEMA_DEPTH: usize = 64;
/// For a regular expression or a grammar.
const MAX_PATTERN_BYTES: usize = 64 << 10;

pub fn write(answer: Option<Shape>, calls: Option<&CallRules>, text: &ModelText) -> Result<TopLevelGrammar, String> {
    let (mut starts, mut rules, mut parts, mut size) = (Vec::new(), String::new(), Vec::new(), Size::default());
    if let Some(calls) = calls {
        starts.push("calls");
        rules = call_rules(calls, text.tools.separator(), &text.tokenizer);
        for (index, tool) in calls.tools.iter().enumerate() {
            parts.push((format!("arguments_{index}"), json_part(arguments_schema(&tool.parameters), &mut size)?));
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
        Shape::Json(schema) => return json_part(schema, size),
        Shape::Regex(text) | Shape::Lark(text) if text.len() > MAX_PATTERN_BYTES => {
            return Err(format!("it is too large, with {} bytes; the limit is {MAX_PATTERN_BYTES}", text.len()));
        }
        Shape::Regex(pattern) => format!("start: /{}/", regex_to_lark(&pattern, "dw")),
        Shape::Choice(choices) => {
            size.add(&json!(choices), 0)?;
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

/// JSON is written on one line, as templates write it. The model has no white space to pad a reply with.
fn json_part(schema: Value, size: &mut Size) -> Result<GrammarWithLexer, String> {
    size.add(&schema, 0)?;
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    let (item_separator, key_separator) = (", ".into(), ": ".into());
    JsonCompileOptions { item_separator, key_separator, whitespace_flexible: false, ..Default::default() }
        .apply_to(&mut schema);
    Ok(GrammarWithLexer::from_json_schema(schema))
}

/// Arguments are an object. A schema that just lists them gets no others, which its function would not take.
fn arguments_schema(parameters: &Value) -> Value {
    const PLAIN_KEYS: [&str; 8] =
        ["type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"];
    let mut schema = parameters.as_object().cloned().unwrap_or_else(Map::new);
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| parameters["properties"].get(name).is_some());
    let mut required = parameters["required"].as_array().into_iter().flatten();
    if schema.keys().all(|key| PLAIN_KEYS.contains(&key.as_str())) && required.all(is_listed) {
        schema.insert("additionalProperties".into(), false.into());
    }
    schema.insert("type".into(), "object".into());
    schema.into()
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

#[derive(Default)]
struct Size {
    bytes: usize,
    values: usize,
}

impl Size {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), String> {
        self.values += 1;
        match value {
            _ if depth > MAX_SCHEMA_DEPTH => {
                return Err(format!("it is nested more than {MAX_SCHEMA_DEPTH} levels deep"));
            }
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().try_for_each(|item| self.add(item, depth + 1))?,
            Value::Object(fields) => {
                self.bytes += fields.keys().map(String::len).sum::<usize>();
                fields.values().try_for_each(|field| self.add(field, depth + 1))?;
            }
            _ => {}
        }
        match self.values > MAX_SCHEMA_VALUES || self.bytes > MAX_BYTES {
            true => {
                Err(format!("it is too large; the limits are {MAX_SCHEMA_VALUES} values and {MAX_BYTES} bytes of text"))
            }
            false => Ok(()),
        }
    }
}
