//! Turns a request's JSON schema into a self-contained one that llguidance enforces.

mod size;

use llguidance::JsonCompileOptions;
use serde_json::{Map, Value, json};

pub use self::size::Size;

/// JSON is written on one line, as templates write it. The model has no white space to pad a reply with.
pub fn for_answer(schema: Value) -> Result<Value, String> {
    Size::default().add(&schema)?;
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    let (item_separator, key_separator) = (", ".into(), ": ".into());
    JsonCompileOptions { item_separator, key_separator, whitespace_flexible: false, ..Default::default() }
        .apply_to(&mut schema);
    Ok(schema)
}

/// Arguments are an object. A schema that just lists them gets no others, which its function would not take.
pub fn for_arguments(parameters: &Value) -> Result<Value, String> {
    const PLAIN_KEYS: [&str; 8] =
        ["type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"];
    let mut schema = parameters.as_object().cloned().unwrap_or_else(Map::new);
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| parameters["properties"].get(name).is_some());
    let mut required = parameters["required"].as_array().into_iter().flatten();
    if schema.keys().all(|key| PLAIN_KEYS.contains(&key.as_str())) && required.all(is_listed) {
        schema.insert("additionalProperties".into(), false.into());
    }
    schema.insert("type".into(), "object".into());
    for_answer(schema.into())
}
