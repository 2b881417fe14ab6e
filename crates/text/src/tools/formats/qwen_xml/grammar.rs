//! The rules of a grammar for the parameters of Qwen's XML calls.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::types::{PlainString, lists_its_arguments};
use super::{PARAMETER_CLOSE, PARAMETER_OPEN};
use crate::grammar::{Source, literal, schema};
use crate::tools::tool::Tool;

/// No tag that could end a value early stands inside it.
const WITHOUT_TAGS: &str = r"~/(?s:.*)(<\/parameter>|<\/function>|<parameter=)(?s:.*)/";

/// What stands between a function's tags.
pub fn parameters(tool: &Tool, source: &mut Source) -> Result<String, String> {
    let close = literal(&format!("\n{PARAMETER_CLOSE}\n"));
    if !tool.strict {
        let open = source.terminal(&format!(r"{} /[^>\n]{{1,128}}/ {}", literal(PARAMETER_OPEN), literal(">\n")))?;
        return Ok(format!("({open} {})*", source.terminal(&format!("(/(?s:.*)/ & {WITHOUT_TAGS}) {close}"))?));
    }
    let arguments = schema::for_arguments(&tool.parameters, &mut source.size)?;
    if !(tool.parameters.is_null() || lists_its_arguments(&tool.parameters)) || arguments.get("anyOf").is_some() {
        return Ok(format!(r#"{} "\n""#, source.json(arguments)?));
    }
    let required: HashSet<&str> =
        arguments["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let mut parameters = String::new();
    for (key, property) in arguments["properties"].as_object().into_iter().flatten() {
        let is_required = required.contains(key.as_str());
        let value = match PlainString::of(&tool.parameters, key) {
            _ if property == false && !is_required => continue,
            Some(string) => source.terminal(&format!("({}) {close}", bare_text(&string)))?,
            None => format!("{} {close}", source.json(standalone(property, &arguments))?),
        };
        let open = literal(&format!("{PARAMETER_OPEN}{key}>\n"));
        parameters += &format!("({open} {value}){} ", if is_required { "" } else { "?" });
    }
    Ok(parameters)
}

fn bare_text(string: &PlainString) -> String {
    let mut alternatives: Vec<String> = string.choices.iter().map(|choice| literal(choice)).collect();
    if alternatives.is_empty() {
        let most = string.max_length.map_or_else(String::new, |most| most.to_string());
        alternatives.push(format!("/(?s:.{{{},{most}}})/ & {WITHOUT_TAGS}", string.min_length));
    }
    if string.may_be_null {
        alternatives.extend(["null", "None"].map(literal));
    }
    alternatives.join(" | ")
}

/// The schema of one of the properties of `object`, with the options and definitions that it needs.
/// The work is linear in the result, which counts towards the request's limit before the next property is copied.
fn standalone(property: &Value, object: &Value) -> Value {
    let mut schema = json!({"allOf": [property], "x-guidance": object["x-guidance"]});
    let mut unread = vec![property];
    while let Some(value) = unread.pop() {
        match value {
            Value::Array(items) => unread.extend(items),
            Value::Object(fields) => unread.extend(fields.values()),
            _ => {}
        }
        if let Some(name) = value["$ref"].as_str().and_then(|pointer| pointer.strip_prefix("#/$defs/"))
            && let Some(definition) = object["$defs"].get(name)
            && schema["$defs"].get(name).is_none()
        {
            schema["$defs"][name] = definition.clone();
            unread.push(definition);
        }
    }
    schema
}
