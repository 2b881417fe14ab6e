//! Qwen's XML calls, from Qwen3-Coder on:
//!
//! ```text
//! <tool_call>
//! <function=water>
//! <parameter=bed>
//! 7
//! </parameter>
//! </function>
//! </tool_call>
//! ```

mod grammar;
mod reader;
mod types;
mod value;

use serde_json::Value;

use self::reader::FunctionReader;
use super::hermes::{CLOSE, Hermes, OPEN};
use crate::grammar::literal;
use crate::template::dumps;
use crate::tools::format::{Call, Markers, ToolFormat};
use crate::tools::grammar::{ANY_TEXT, CallGrammar};
use crate::tools::reader::CallReader;

const FUNCTION_OPEN: &str = "<function=";
const FUNCTION_CLOSE: &str = "</function>";
const PARAMETER_OPEN: &str = "<parameter=";
const PARAMETER_CLOSE: &str = "</parameter>";
/// For a name, a key, or the tags at the end of a value with the white space between them.
const MAX_MARKUP_BYTES: usize = 512;

#[derive(Debug)]
pub struct QwenXml;

impl ToolFormat for QwenXml {
    fn names(&self) -> &'static [&'static str] {
        &["qwen3_coder", "qwen3_xml"]
    }

    fn is_used_by(&self, template: &str) -> bool {
        [OPEN, FUNCTION_OPEN, PARAMETER_OPEN].iter().all(|tag| template.contains(tag))
    }

    fn markers(&self) -> &'static Markers {
        // Qwen's models often leave `<tool_call>` out.
        &const { Markers { closer: Some(CLOSE), body_opener: Some(FUNCTION_OPEN), ..Markers::opened_by(OPEN) } }
    }

    fn reader(&self) -> Option<Box<dyn CallReader>> {
        Some(Box::<FunctionReader>::default())
    }

    fn separator(&self, is_trained: bool) -> &'static str {
        Hermes.separator(is_trained)
    }

    fn write_calls(&self, calls: &[Call], separator: &str) -> String {
        let write = |Call { name, arguments }: &Call| {
            format!("{OPEN}\n{FUNCTION_OPEN}{name}>\n{}{FUNCTION_CLOSE}\n{CLOSE}", write_parameters(arguments))
        };
        Vec::from_iter(calls.iter().map(write)).join(separator)
    }

    fn write_grammar(&self, grammar: &mut CallGrammar) -> Result<String, String> {
        grammar.add_tool_rule(|grammar, tool| {
            let parameters = self::grammar::parameters(tool, grammar.source)?;
            Ok(format!("{} {parameters}", literal(&format!("{}>\n", tool.name))))
        })?;
        let function = literal(FUNCTION_OPEN);
        let rest = format!(r#"tool {} "\n" {}"#, literal(FUNCTION_CLOSE), grammar.marker(CLOSE));
        if grammar.allows_text {
            grammar.add_text_rule(ANY_TEXT);
            let opened = grammar.text_up_to("opened", OPEN);
            let bare = grammar.text_up_to("bare", FUNCTION_OPEN);
            return Ok(format!(r#"(({opened} "\n"? {function} | {bare}) {rest})* TEXT?"#));
        }
        Ok(grammar.calls(&format!(r#"{} "\n" {function} {rest}"#, grammar.marker(OPEN))))
    }
}

fn write_parameters(arguments: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| dumps(value), str::to_owned);
    let parameter = |(key, value)| format!("{PARAMETER_OPEN}{key}>\n{}\n{PARAMETER_CLOSE}\n", text(value));
    match arguments.as_object() {
        Some(fields) => fields.iter().map(parameter).collect(),
        None => text(arguments) + "\n",
    }
}
