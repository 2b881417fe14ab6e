//! Calls as the text that a model would have written, for templates that do not write them.

use serde_json::{Value, json};

use super::xml::{FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN};
use super::{HERMES_CLOSE, MISTRAL_ARGUMENTS, ToolFormat};
use crate::template::dumps;

impl ToolFormat {
    /// Each of `calls` has a `function`, with its `name` and `arguments`.
    pub(super) fn write(self, calls: &[Value], separator: &str) -> String {
        let calls = calls.iter().map(|call| self.write_one(&call["function"])).collect::<Vec<_>>().join(separator);
        if self == Self::MistralList { format!("{}[{calls}]", self.opener()) } else { calls }
    }

    fn write_one(self, function: &Value) -> String {
        let opener = self.opener();
        let name = function["name"].as_str().unwrap_or_default();
        let arguments = &function["arguments"];
        let object = || dumps(&json!({"name": name, self.arguments_key(): arguments}));
        match self {
            Self::Hermes => format!("{opener}\n{}\n{HERMES_CLOSE}", object()),
            Self::Llama | Self::MistralList => object(),
            Self::MistralNamed => format!("{opener}{name}{MISTRAL_ARGUMENTS}{}", dumps(arguments)),
            Self::QwenXml => {
                format!("{opener}\n{FUNCTION_OPEN}{name}>\n{}{FUNCTION_CLOSE}\n{HERMES_CLOSE}", parameters(arguments))
            }
        }
    }
}

fn parameters(arguments: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| dumps(value), str::to_owned);
    let parameter = |(key, value)| format!("{PARAMETER_OPEN}{key}>\n{}\n{PARAMETER_CLOSE}\n", text(value));
    match arguments.as_object() {
        Some(fields) => fields.iter().map(parameter).collect(),
        None => text(arguments) + "\n",
    }
}
