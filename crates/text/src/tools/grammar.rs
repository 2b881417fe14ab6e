//! The parts from which each format builds its grammar, in llguidance's Lark.

use serde_json::Value;

use super::tool::Tool;
use crate::Tokenizer;
use crate::grammar::{Source, literal, schema};

pub const ANY_TEXT: &str = "/(?s:.*)/";

pub struct CallGrammar<'a> {
    pub source: &'a mut Source,
    pub tokenizer: &'a Tokenizer,
    pub tools: &'a [Tool],
    /// `None` if a reply may have only one call.
    pub separator: Option<&'a str>,
    /// Whether calls stand in free text. Whatever the parser would take for the start of a call must then go on as one.
    pub allows_text: bool,
}

impl CallGrammar<'_> {
    /// Adds the rule `tool`, with an alternative from `write` for each tool.
    pub fn add_tool_rule(&mut self, write: impl Fn(&mut Self, &Tool) -> Result<String, String>) -> Result<(), String> {
        let mut alternatives = Vec::new();
        for tool in self.tools {
            alternatives.push(write(self, tool).map_err(|cause| format!("in the tool {:?}, {cause}", tool.name))?);
        }
        self.source.rule("tool", &alternatives.join(" | "));
        Ok(())
    }

    /// Adds the rule `object`: a call as JSON, with its arguments under `key`.
    pub fn add_object_rule(&mut self, key: &str) -> Result<(), String> {
        self.add_tool_rule(|grammar, tool| {
            Ok(format!(r#"{} ", " {} ": " {}"#, quoted(&tool.name), quoted(key), grammar.arguments(tool)?))
        })?;
        // The lexer never steps back, so the pieces are cut as it cuts the JSON of an answer that may stand here too.
        self.source.rule("object", &format!(r#""{{" {} ": " tool "}}""#, quoted("name")));
        Ok(())
    }

    /// Adds the terminal `TEXT`, for the free text around calls.
    pub fn add_text_rule(&mut self, pattern: &str) {
        self.source.rule("TEXT", pattern);
    }

    /// A tool's arguments as a JSON object.
    pub fn arguments(&mut self, tool: &Tool) -> Result<String, String> {
        let arguments = match tool.strict {
            true => schema::for_arguments(&tool.parameters, &mut self.source.size)?,
            false => schema::any_object(),
        };
        self.source.json(arguments)
    }

    /// `TEXT` up to and with the first `marker`. It adds a rule called `name`.
    pub fn text_up_to(&mut self, name: &str, marker: &str) -> String {
        self.source.rule(&format!("{name}[lazy]"), &format!("TEXT {}", literal(marker)));
        match self.tokenizer.control_token(marker) {
            Some(_) => format!("({name} | TEXT? {})", self.marker(marker)),
            None => name.to_owned(),
        }
    }

    /// One `call`, or as many as the reply may have.
    pub fn calls(&self, call: &str) -> String {
        self.separator.map_or_else(|| call.into(), |separator| format!("{call} ({} {call})*", literal(separator)))
    }

    /// The marker's control token if it has one, else its text.
    pub fn marker(&self, text: &str) -> String {
        self.tokenizer.control_token(text).map_or_else(|| literal(text), |token| format!("<[{}]>", token.0))
    }
}

fn quoted(text: &str) -> String {
    literal(&Value::from(text).to_string())
}
