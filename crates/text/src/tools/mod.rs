//! Tool calls, in the formats that models write them in.

mod json;
mod parser;
mod prompt;
mod reader;
#[cfg(test)]
mod tests;
mod write;
pub(crate) mod xml;

use std::str::FromStr;
use std::sync::Arc;

use serde_json::Value;

pub(crate) use self::parser::CallParser;
pub(crate) use self::prompt::ToolSupport;

pub(crate) const HERMES_CLOSE: &str = "</tool_call>";
pub(crate) const MISTRAL_ARGUMENTS: &str = "[ARGS]";
const MISTRAL_ID: &str = "[CALL_ID]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, which Qwen writes too.
    Hermes,
    /// `{"name": …, "parameters": {…}}`, at the start of a reply or after `<|python_tag|>`.
    Llama,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}]`
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{…}`. Replies are read in both of Mistral's forms, whichever the template has.
    MistralNamed,
    /// `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`, from Qwen3-Coder on.
    QwenXml,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// A JSON schema, or null.
    pub parameters: Value,
    /// Whether a grammar holds its arguments to that schema.
    pub strict: bool,
}

/// The calls that a reply may hold.
#[derive(Clone, Debug)]
pub struct CallRules {
    pub format: ToolFormat,
    pub tools: Arc<[Tool]>,
    /// If not, the reply ends with its first call.
    pub several: bool,
    /// Whether a call is sent while it is written, and not only when it is whole.
    pub streamed: bool,
    /// Whether the reply may be free text around any number of calls.
    pub amid_text: bool,
}

fn find_tool<'a>(rules: &'a CallRules, name: &str) -> Option<&'a Tool> {
    rules.tools.iter().find(|tool| tool.name == name)
}

impl ToolFormat {
    /// Mistral's templates take only ids of nine letters and digits.
    pub const SHORT_ID_LEN: usize = 9;

    pub fn is_mistral(self) -> bool {
        matches!(self, Self::MistralList | Self::MistralNamed)
    }

    fn detect(template: &str) -> Option<Self> {
        if [Self::QwenXml.opener(), xml::FUNCTION_OPEN, xml::PARAMETER_OPEN].iter().all(|tag| template.contains(tag)) {
            return Some(Self::QwenXml);
        }
        let llama = ["<|python_tag|>", "ipython", "\"parameters\": ", "\\\"parameters\\\": "];
        match [Self::MistralList, Self::Hermes].into_iter().find(|format| template.contains(format.opener())) {
            None => llama.iter().any(|sign| template.contains(sign)).then_some(Self::Llama),
            found => found,
        }
    }

    pub(crate) fn opener(self) -> &'static str {
        match self {
            Self::Hermes | Self::QwenXml => "<tool_call>",
            Self::Llama => "<|python_tag|>",
            Self::MistralList | Self::MistralNamed => "[TOOL_CALLS]",
        }
    }

    fn has_closer(self) -> bool {
        matches!(self, Self::Hermes | Self::QwenXml)
    }

    pub(crate) fn arguments_key(self) -> &'static str {
        if self == Self::Llama { "parameters" } else { "arguments" }
    }

    pub(crate) fn has_marker(self, text: &[u8]) -> bool {
        let others: &[&str] = match self {
            Self::Hermes | Self::QwenXml => &[HERMES_CLOSE],
            Self::Llama => &[],
            Self::MistralList | Self::MistralNamed => &[MISTRAL_ARGUMENTS, MISTRAL_ID],
        };
        others.iter().chain([&self.opener()]).any(|marker| marker.as_bytes() == text)
    }
}

/// By vLLM's names.
impl FromStr for ToolFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "hermes" => Ok(Self::Hermes),
            "llama3_json" | "llama4_json" => Ok(Self::Llama),
            "mistral" => Ok(Self::MistralList),
            "qwen3_coder" | "qwen3_xml" => Ok(Self::QwenXml),
            _ => Err("the tool-call parsers are hermes, llama3_json, mistral and qwen3_coder"),
        }
    }
}
