//! The formats of tool calls, one to a file.

mod hermes;
mod llama;
mod mistral;
mod qwen_xml;

pub use self::hermes::Hermes;
pub use self::llama::Llama;
pub use self::mistral::Mistral;
pub use self::qwen_xml::QwenXml;
use super::format::ToolFormat;

/// A template gets the first that it uses, so a format stands before those whose markers it shares.
pub const ALL: &[&dyn ToolFormat] = &[&QwenXml, &Mistral::List, &Hermes, &Llama];

/// For a template that shows no format.
pub const DEFAULT: &dyn ToolFormat = &Hermes;

pub fn detect(template: &str) -> Option<&'static dyn ToolFormat> {
    ALL.iter().copied().find(|format| format.is_used_by(template))
}

pub fn by_name(name: &str) -> Result<&'static dyn ToolFormat, String> {
    let found = ALL.iter().find(|format| format.names().iter().any(|known| known.eq_ignore_ascii_case(name)));
    found.copied().ok_or_else(|| {
        let mut names: Vec<&str> = ALL.iter().map(|format| format.names()[0]).collect();
        names.sort_unstable();
        let last = names.pop().unwrap_or_default();
        format!("the tool-call parsers are {} and {last}", names.join(", "))
    })
}
