//! The tools that a request offers, and which of them the model may or must call.

use std::collections::HashSet;

use paceline_text::{CallRules, Tool, ToolFormat};
use serde_json::{Map, Value, json};

use super::{Fields, required_string};
use crate::error::{ApiError, excerpt};

pub const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    None,
    Auto,
    Required,
}

/// One tool of a request.
pub struct Offer {
    /// As templates take it, with a `function`.
    pub definition: Value,
    /// Where it stands in the request, for errors.
    pub path: String,
    pub is_strict: bool,
    /// Whether the template is to describe it.
    pub is_described: bool,
    pub is_callable: bool,
}

impl Offer {
    /// Takes the spellings of both chat completions and responses.
    pub fn from_openai(tool: Value, path: String) -> Result<Self, ApiError> {
        match &tool["type"] {
            _ if !tool.is_object() => Err(ApiError::wrong(&path, "an object", &tool)),
            kind if !kind.is_null() && kind != "function" => {
                Err(ApiError::wrong(&format!("{path}.type"), "\"function\"", kind).with_code("unsupported_parameter"))
            }
            _ if tool["function"].is_object() => {
                let is_strict = tool["function"]["strict"] == true;
                Ok(Self { definition: tool, path, is_strict, is_described: true, is_callable: true })
            }
            _ => Ok(Self::from_flat(&tool, "parameters", path)),
        }
    }

    /// For a tool whose name, description and schema stand side by side.
    pub fn from_flat(tool: &Value, schema_key: &str, path: String) -> Self {
        let keys = [("name", "name"), ("description", "description"), ("parameters", schema_key)].into_iter();
        let given = keys.filter(|(_, from)| !tool[from].is_null());
        let function: Map<String, Value> = given.map(|(key, from)| (key.to_owned(), tool[from].clone())).collect();
        let definition = json!({"type": "function", "function": function});
        Self { definition, path, is_strict: tool["strict"] == true, is_described: true, is_callable: true }
    }

    pub fn name(&self) -> Result<&str, ApiError> {
        usable_name(&self.definition["function"]["name"], &self.path)
    }

    pub fn repeated(&self) -> ApiError {
        ApiError::field(&self.path, format_args!("repeats the name {:?}", excerpt(self.name().unwrap_or_default())))
    }
}

/// `path` is that of the tool.
pub fn usable_name<'a>(name: &'a Value, path: &str) -> Result<&'a str, ApiError> {
    let is_usable = |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
    let unusable = || ApiError::field(path, format_args!("needs a name of 1 to {MAX_NAME_BYTES} bytes, on one line"));
    name.as_str().filter(is_usable).ok_or_else(unusable)
}

pub struct Tools {
    /// As templates take them. The prompt has all, whatever the choice, so that it stays in the prefix cache.
    pub definitions: Vec<Value>,
    mode: Mode,
    parallel: bool,
    callable: Vec<Tool>,
}

impl Tools {
    pub fn new(offers: Vec<Offer>) -> Result<Self, ApiError> {
        if offers.len() > MAX_TOOLS {
            return Err(Self::too_many());
        }
        let mut tools = Self { definitions: Vec::new(), mode: Mode::Auto, parallel: true, callable: Vec::new() };
        let mut names = HashSet::new();
        for offer in offers {
            let name = offer.name()?.to_owned();
            if !names.insert(name.clone()) {
                return Err(offer.repeated());
            }
            let parameters = offer.definition["function"]["parameters"].clone();
            if !parameters.is_null() && !parameters.is_object() {
                return Err(ApiError::field(&offer.path, "needs an object as the schema of its arguments"));
            }
            tools.callable.extend(offer.is_callable.then_some(Tool { name, parameters, strict: offer.is_strict }));
            tools.definitions.extend(offer.is_described.then_some(offer.definition));
        }
        Ok(tools)
    }

    pub fn too_many() -> ApiError {
        ApiError::field("tools", format_args!("has more than {MAX_TOOLS} entries"))
    }

    /// Those of a chat completion.
    pub fn from_openai(fields: &Fields) -> Result<Self, ApiError> {
        let given: Vec<Value> = fields.get("tools", "a list of objects")?.unwrap_or_default();
        let offer = |(index, tool)| Offer::from_openai(tool, format!("tools[{index}]"));
        let offers = given.into_iter().take(MAX_TOOLS + 1).enumerate().map(offer).collect::<Result<_, _>>()?;
        Self::new(offers)?.with_openai_choice(fields, &fields.value("tool_choice")?)
    }

    pub fn with_openai_choice(self, fields: &Fields, choice: &Value) -> Result<Self, ApiError> {
        let tools = self.with_parallel(fields.boolean("parallel_tool_calls")?.unwrap_or(true));
        let wrong = || fields.wrong("tool_choice", "\"none\", \"auto\", \"required\" or a function");
        let mode = |mode: &Value| match mode.as_str() {
            Some("none") => Ok(Mode::None),
            Some("required") => Ok(Mode::Required),
            _ if mode == "auto" || mode.is_null() => Ok(Mode::Auto),
            _ => Err(wrong()),
        };
        match choice["type"].as_str() {
            Some("function") => tools.named(name_in(choice)?),
            Some("allowed_tools") => {
                let allowed = choice.get("allowed_tools").unwrap_or(choice);
                let names = allowed["tools"].as_array().ok_or_else(wrong)?.iter().map(name_in);
                tools.only(&names.collect::<Result<_, _>>()?)?.with_mode(mode(&allowed["mode"])?)
            }
            _ => tools.with_mode(mode(choice)?),
        }
    }

    pub fn with_parallel(self, parallel: bool) -> Self {
        Self { parallel, ..self }
    }

    pub fn with_mode(self, mode: Mode) -> Result<Self, ApiError> {
        if mode == Mode::Required && self.callable.is_empty() {
            return Err(ApiError::field("tool_choice", "asks for a call, but there are no `tools` to call"));
        }
        Ok(Self { mode, ..self })
    }

    /// The reply is one call of this tool.
    pub fn named(self, name: &str) -> Result<Self, ApiError> {
        Ok(Self { mode: Mode::Required, parallel: false, ..self.only(&[name].into())? })
    }

    pub fn is_required(&self) -> bool {
        self.mode == Mode::Required
    }

    /// `None` if the reply may hold no call. A reply with a `shaped_answer` has no free text, so all its calls are
    /// held to their schemas.
    pub fn rules(&mut self, format: &'static dyn ToolFormat, streamed: bool, shaped_answer: bool) -> Option<CallRules> {
        let mut tools = std::mem::take(&mut self.callable);
        let allows_text = !self.is_required() && !shaped_answer;
        tools.iter_mut().for_each(|tool| tool.strict |= !allows_text);
        (self.mode != Mode::None && !tools.is_empty()).then(|| CallRules {
            format,
            tools: tools.into(),
            parallel: self.parallel,
            streamed,
            allows_text,
        })
    }

    fn only(mut self, names: &HashSet<&str>) -> Result<Self, ApiError> {
        if let Some(name) = names.iter().find(|&name| self.callable.iter().all(|tool| tool.name != *name)) {
            return Err(ApiError::field(
                "tool_choice",
                format_args!("names {:?}, which is not in `tools`", excerpt(name)),
            ));
        }
        self.callable.retain(|tool| names.contains(tool.name.as_str()));
        Ok(self)
    }
}

fn name_in(choice: &Value) -> Result<&str, ApiError> {
    required_string(choice.get("function").unwrap_or(choice), "name", "tool_choice")
}
