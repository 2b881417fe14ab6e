//! What the parser, the grammar and the prompt need to know about a format of tool calls.

use std::fmt::Debug;

use serde_json::Value;

use super::grammar::CallGrammar;
use super::reader::CallReader;

/// One way in which models write tool calls. Each has a file in `formats`.
pub trait ToolFormat: Debug + Sync {
    /// Its names for `--tool-call-parser`, as in vLLM. Messages show the first.
    fn names(&self) -> &'static [&'static str];

    /// Whether a chat template with this source writes calls in this format.
    fn is_used_by(&self, template: &str) -> bool;

    /// Another format of the same name that suits the template better.
    fn variant_for(&self, _template: &str) -> Option<&'static dyn ToolFormat> {
        None
    }

    fn markers(&self) -> &'static Markers;

    /// Reads a call from after `body_opener`, or else from after `opener`. Without a reader, the parser still takes
    /// a JSON object with a name and arguments, or a list of them.
    fn reader(&self) -> Option<Box<dyn CallReader>> {
        None
    }

    /// What stands between two calls. `is_trained` says whether the model's own template writes calls.
    fn separator(&self, is_trained: bool) -> &'static str;

    /// Set where templates take only ids of this many letters and digits.
    fn id_length(&self) -> Option<usize> {
        None
    }

    /// Earlier calls as the model would have written them, for a template that does not write them.
    fn write_calls(&self, calls: &[Call], separator: &str) -> String;

    /// Returns the Lark expression for a reply with calls, and adds the rules that it uses to `grammar`.
    fn write_grammar(&self, grammar: &mut CallGrammar) -> Result<String, String>;
}

pub struct Call<'a> {
    pub name: &'a str,
    pub arguments: &'a Value,
}

/// The fixed texts around calls.
pub struct Markers {
    pub opener: &'static str,
    pub closer: Option<&'static str>,
    /// A tag after `opener` that also begins a call by itself. It starts with the same character as the two above.
    pub body_opener: Option<&'static str>,
    /// Further markers that the parser must see, though they may be control tokens.
    pub others: &'static [&'static str],
    /// Whether JSON at the start of a reply may be a call without `opener`.
    pub allows_bare_json: bool,
}

impl Markers {
    pub const fn opened_by(opener: &'static str) -> Self {
        Self { opener, closer: None, body_opener: None, others: &[], allows_bare_json: false }
    }

    pub fn contains(&self, text: &[u8]) -> bool {
        self.others.iter().chain(&self.closer).chain([&self.opener]).any(|marker| marker.as_bytes() == text)
    }
}
