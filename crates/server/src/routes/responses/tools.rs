//! The tools of a response as the plain functions that models know.
//!
//! A namespace's tools are offered one by one, and a custom tool as a function of one string.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::error::{ApiError, excerpt};
use crate::request::{Fields, MAX_TOOLS, Offer, Tools, required_string, usable_name};

/// The one argument of a custom tool.
pub const CUSTOM_INPUT: &str = "input";
/// The starts of the types of OpenAI's own tools. No open model is trained to call them, and this server runs none.
const BUILT_IN: [&str; 13] = [
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
];

/// A tool as the client knows it.
#[derive(Clone, Debug)]
pub struct ClientTool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// The tools by the names under which the model knows them.
#[derive(Default)]
pub struct ToolNames(HashMap<String, ClientTool>);

impl ToolNames {
    pub fn get(&self, name: &str) -> Option<&ClientTool> {
        self.0.get(name)
    }

    /// `call` has a `name`, and perhaps a `namespace`.
    pub fn for_model(&self, call: &Value, path: &str) -> Result<String, ApiError> {
        let name = required_string(call, "name", path)?;
        let qualified = call["namespace"].as_str().map(|namespace| qualify(namespace, name));
        Ok(qualified.filter(|qualified| self.0.contains_key(qualified)).unwrap_or_else(|| name.to_owned()))
    }
}

fn qualify(namespace: &str, name: &str) -> String {
    format!("{namespace}__{name}")
}

/// `lists` are the request's lists of tools, each with its path.
pub fn read(fields: &Fields, lists: &[(String, &Value)]) -> Result<(Tools, ToolNames), ApiError> {
    let mut found = Vec::new();
    for (path, list) in lists {
        gather(list, path, None, &mut found)?;
    }
    let mut uses: HashMap<String, usize> = HashMap::new();
    found.iter().for_each(|(tool, _)| *uses.entry(tool.name.clone()).or_default() += 1);

    let mut names = ToolNames::default();
    let mut offers = Vec::new();
    for (tool, mut offer) in found {
        let namespace = tool.namespace.as_deref().filter(|_| uses[&tool.name] > 1);
        let name = namespace.map_or_else(|| tool.name.clone(), |namespace| qualify(namespace, &tool.name));
        offer.definition["function"]["name"] = name.as_str().into();
        names.0.insert(name, tool);
        offers.push(offer);
    }
    let choice = choice_of_functions(fields.value("tool_choice")?, &names)?;
    Ok((Tools::new(offers)?.with_openai_choice(fields, &choice)?, names))
}

fn gather(
    list: &Value,
    path: &str,
    namespace: Option<&str>,
    found: &mut Vec<(ClientTool, Offer)>,
) -> Result<(), ApiError> {
    let Some(list) = list.as_array() else {
        return if list.is_null() { Ok(()) } else { Err(ApiError::wrong(path, "a list of objects", list)) };
    };
    for (index, tool) in list.iter().enumerate() {
        let path = format!("{path}[{index}]");
        let is_custom = tool["type"] == "custom";
        match tool["type"].as_str() {
            Some(kind) if is_built_in(kind) => {}
            Some("namespace") if namespace.is_none() => {
                let first = found.len();
                gather(&tool["tools"], &format!("{path}.tools"), Some(usable_name(&tool["name"], &path)?), found)?;
                if let (Some((_, offer)), Some(about)) = (found.get_mut(first), tool["description"].as_str()) {
                    let own = &mut offer.definition["function"]["description"];
                    *own = [about, own.as_str().unwrap_or_default()].join("\n").trim().into();
                }
            }
            _ if found.len() == MAX_TOOLS => return Err(Tools::too_many()),
            _ => {
                let offer = if is_custom { custom(tool, path) } else { Offer::from_openai(tool.clone(), path)? };
                let name = offer.name()?.to_owned();
                found.push((ClientTool { name, namespace: namespace.map(str::to_owned), is_custom }, offer));
            }
        }
    }
    Ok(())
}

fn is_built_in(kind: &str) -> bool {
    BUILT_IN.iter().any(|start| kind.starts_with(start))
}

/// The model is shown the tool's grammar. Inside a JSON string, that cannot be enforced.
fn custom(tool: &Value, path: String) -> Offer {
    let format = &tool["format"];
    let about_input = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax), Some(definition)) => format!("The tool's whole input, in this {syntax} grammar:\n{definition}"),
        _ => "The tool's whole input, as free text.".to_owned(),
    };
    let properties = json!({CUSTOM_INPUT: {"type": "string", "description": about_input}});
    let parameters = json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT]});
    let function = json!({"name": tool["name"], "description": tool["description"], "parameters": parameters});
    Offer::from_flat(&function, "parameters", path)
}

/// `choice`, naming only functions as the model knows them.
fn choice_of_functions(mut choice: Value, names: &ToolNames) -> Result<Value, ApiError> {
    let function = |tool: &Value| {
        let name = names.for_model(tool.get("function").unwrap_or(tool), "tool_choice")?;
        Ok::<_, ApiError>(json!({"type": "function", "name": name}))
    };
    match choice["type"].as_str() {
        Some("function" | "custom") => return function(&choice),
        Some(kind) if is_built_in(kind) => {
            let hint = format!(" for {:?}: this server runs no tools of its own", excerpt(kind));
            return Err(ApiError::unsupported("tool_choice", &hint));
        }
        _ => {}
    }
    if let Some(Value::Array(allowed)) = choice.get_mut("tools") {
        let is_namespace = |tool: &Value| tool["type"] == "namespace";
        let namespaces: HashSet<&str> =
            allowed.iter().filter(|tool| is_namespace(tool)).filter_map(|tool| tool["name"].as_str()).collect();
        let members =
            names.0.iter().filter(|(_, tool)| tool.namespace.as_deref().is_some_and(|name| namespaces.contains(name)));
        let single =
            allowed.iter().filter(|tool| !is_namespace(tool) && !tool["type"].as_str().is_some_and(is_built_in));
        *allowed =
            single.map(function).chain(members.map(|(name, _)| Ok(json!({"name": name})))).collect::<Result<_, _>>()?;
    }
    Ok(choice)
}
