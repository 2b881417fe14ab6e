//! The tools that a request offers, and which of them the model may or must call.

use paceline_text::{CallRules, Tool, ToolFormat};
use serde_json::{Map, Value, json};

use super::{Fields, required_string};
use crate::error::{ApiError, excerpt};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    None,
    Auto,
    Required,
}

pub struct Tools {
    /// As templates take them. The prompt has all, whatever the choice, so that it stays in the prefix cache.
    pub definitions: Vec<Value>,
    pub mode: Mode,
    pub parallel: bool,
    callable: Vec<Tool>,
}

impl Tools {
    /// Each of `definitions` has a `function`.
    pub fn new(definitions: Vec<Value>, parallel: bool) -> Result<Self, ApiError> {
        if definitions.len() > MAX_TOOLS {
            return Err(ApiError::field("tools", format_args!("has more than {MAX_TOOLS} entries")));
        }
        let mut callable: Vec<Tool> = Vec::new();
        for (index, function) in definitions.iter().map(|tool| &tool["function"]).enumerate() {
            let (path, parameters) = (format!("tools[{index}]"), &function["parameters"]);
            let is_usable =
                |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(|c: char| c.is_control());
            let Some(name) = function["name"].as_str().filter(is_usable) else {
                return Err(ApiError::field(
                    &path,
                    format_args!("needs a name of 1 to {MAX_NAME_BYTES} bytes, on one line"),
                ));
            };
            if callable.iter().any(|tool| tool.name == name) {
                return Err(ApiError::field(&path, format_args!("repeats the name {:?}", excerpt(name))));
            }
            if !parameters.is_null() && !parameters.is_object() {
                return Err(ApiError::field(&path, "needs an object as the schema of its arguments"));
            }
            callable.push(Tool { name: name.to_owned(), parameters: parameters.clone() });
        }
        Ok(Self { definitions, mode: Mode::Auto, parallel, callable })
    }

    /// Takes the spellings of both chat completions and responses.
    pub fn from_openai(fields: &Fields) -> Result<Self, ApiError> {
        let given: Vec<Value> = fields.get("tools", "a list of objects")?.unwrap_or_default();
        let define = |(index, tool): (usize, Value)| match &tool["type"] {
            _ if !tool.is_object() => Err(ApiError::wrong(&format!("tools[{index}]"), "an object", &tool)),
            kind if !kind.is_null() && kind != "function" => {
                Err(ApiError::wrong(&format!("tools[{index}].type"), "\"function\"", kind)
                    .with_code("unsupported_parameter"))
            }
            _ if tool["function"].is_object() => Ok(tool),
            _ => Ok(function(&tool, "parameters")),
        };
        let definitions = given.into_iter().enumerate().map(define).collect::<Result<_, _>>()?;
        let tools = Self::new(definitions, fields.boolean("parallel_tool_calls")?.unwrap_or(true))?;

        let choice = fields.value("tool_choice")?;
        let wrong = || fields.wrong("tool_choice", "\"none\", \"auto\", \"required\" or a function");
        let mode = |mode: &Value| match mode.as_str() {
            Some("none") => Ok(Mode::None),
            Some("required") => Ok(Mode::Required),
            _ if mode == "auto" || mode.is_null() => Ok(Mode::Auto),
            _ => Err(wrong()),
        };
        match choice["type"].as_str() {
            Some("function") => tools.named(name_in(&choice)?),
            Some("allowed_tools") => {
                let allowed = choice.get("allowed_tools").unwrap_or(&choice);
                let names = allowed["tools"].as_array().ok_or_else(wrong)?.iter().map(name_in);
                tools.only(&names.collect::<Result<Vec<_>, _>>()?)?.with_mode(mode(&allowed["mode"])?)
            }
            _ => tools.with_mode(mode(&choice)?),
        }
    }

    pub fn with_mode(self, mode: Mode) -> Result<Self, ApiError> {
        if mode == Mode::Required && self.callable.is_empty() {
            return Err(ApiError::field("tool_choice", "asks for a call, but there are no `tools` to call"));
        }
        Ok(Self { mode, ..self })
    }

    /// The reply is one call of this tool.
    pub fn named(self, name: &str) -> Result<Self, ApiError> {
        Ok(Self { mode: Mode::Required, parallel: false, ..self.only(&[name])? })
    }

    /// `None` if the reply may hold no call.
    pub fn rules(&mut self, format: ToolFormat) -> Option<CallRules> {
        let tools =
            Some(std::mem::take(&mut self.callable)).filter(|tools| self.mode != Mode::None && !tools.is_empty());
        Some(CallRules { format, tools: tools?.into(), several: self.parallel })
    }

    fn only(mut self, names: &[&str]) -> Result<Self, ApiError> {
        if let Some(name) = names.iter().find(|&name| self.callable.iter().all(|tool| tool.name != *name)) {
            return Err(ApiError::field(
                "tool_choice",
                format_args!("names {:?}, which is not in `tools`", excerpt(name)),
            ));
        }
        self.callable.retain(|tool| names.contains(&tool.name.as_str()));
        Ok(self)
    }
}

/// A definition for a tool whose name, description and schema stand side by side.
pub fn function(tool: &Value, schema_key: &str) -> Value {
    let keys = [("name", "name"), ("description", "description"), ("parameters", schema_key)].into_iter();
    let given = keys.filter(|(_, from)| !tool[from].is_null());
    let function: Map<String, Value> = given.map(|(key, from)| (key.to_owned(), tool[from].clone())).collect();
    json!({"type": "function", "function": function})
}

fn name_in(choice: &Value) -> Result<&str, ApiError> {
    required_string(choice.get("function").unwrap_or(choice), "name", "tool_choice")
}
