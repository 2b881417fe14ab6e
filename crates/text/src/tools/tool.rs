//! A function that a request offers to the model.

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// A JSON schema, or null.
    pub parameters: Value,
    /// Whether a grammar holds its arguments to that schema.
    pub strict: bool,
}

pub fn is_offered(tools: &[Tool], name: &str) -> bool {
    tools.iter().any(|tool| tool.name == name)
}
