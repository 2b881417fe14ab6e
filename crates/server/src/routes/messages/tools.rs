//! Anthropic's tools, and the blocks that load or withdraw one in the middle of a conversation.
//!
//! A deferred tool is described where it is loaded, so the start of the prompt stays in the prefix cache.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde_json::Value;

use crate::error::{ApiError, excerpt};
use crate::request::{Fields, MAX_TOOLS, Mode, Offer, Tools, required_string};

/// The starts of the types of the tools that Anthropic's servers run.
const HOSTED: [&str; 5] = ["advisor_", "code_execution_", "tool_search_tool_", "web_fetch_", "web_search_"];

pub struct ToolList {
    offers: IndexMap<String, Offer>,
    /// The names of the hosted tools, which are left out.
    hosted: HashSet<String>,
    /// The deferred tools that the conversation has described.
    loaded: HashSet<String>,
}

impl ToolList {
    pub fn read(fields: &Fields) -> Result<Self, ApiError> {
        let given: Vec<Value> = fields.get("tools", "a list of objects")?.unwrap_or_default();
        // Where a hosted tool was to find the deferred ones, nothing would ever load them.
        let may_defer =
            !given.iter().any(|tool| tool["type"].as_str().is_some_and(|kind| kind.starts_with("tool_search")));
        let mut list = Self { offers: IndexMap::new(), hosted: HashSet::new(), loaded: HashSet::new() };
        for (index, tool) in given.iter().enumerate() {
            list.add(tool, format!("tools[{index}]"), may_defer && tool["defer_loading"] == true)?;
        }
        Ok(list)
    }

    fn add(&mut self, tool: &Value, path: String, is_deferred: bool) -> Result<(), ApiError> {
        match (&tool["type"], &tool["input_schema"]) {
            (Value::String(kind), _) if HOSTED.iter().any(|start| kind.starts_with(start)) => {
                self.hosted.extend(tool["name"].as_str().map(str::to_owned));
            }
            (kind, _) if !kind.is_null() && kind != "custom" => {
                return Err(ApiError::wrong(&format!("{path}.type"), "\"custom\", with an `input_schema`", kind));
            }
            _ if self.offers.len() == MAX_TOOLS => return Err(Tools::too_many()),
            (_, Value::Object(_)) => {
                let offer = Offer { is_described: !is_deferred, ..Offer::from_flat(tool, "input_schema", path) };
                if self.offers.contains_key(offer.name()?) {
                    return Err(offer.repeated());
                }
                self.offers.insert(offer.name()?.to_owned(), offer);
            }
            (_, other) => return Err(ApiError::wrong(&format!("{path}.input_schema"), "a JSON schema", other)),
        }
        Ok(())
    }

    /// The text for a `tool_reference` block.
    pub fn load(&mut self, name: &str) -> String {
        let Some(offer) = self.offers.get_mut(name) else { return format!("The tool {name} is not available.") };
        offer.is_callable = true;
        match !offer.is_described && self.loaded.insert(name.to_owned()) {
            true => format!("The tool {name} is now available: {}", offer.definition["function"]),
            false => format!("The tool {name} is available."),
        }
    }

    /// The text for a `tool_addition` block with this `tool`.
    pub fn add_later(&mut self, tool: &Value, path: &str) -> Result<String, ApiError> {
        if tool["type"] != "tool_definition" {
            return Ok(self.load(required_string(tool, "name", path)?));
        }
        let path = format!("{path}.definition");
        let name = required_string(&tool["definition"], "name", &path)?;
        self.offers.shift_remove(name);
        self.loaded.remove(name);
        self.add(&tool["definition"], path, true)?;
        Ok(self.load(name))
    }

    /// The text for a `tool_removal` block.
    pub fn withdraw(&mut self, name: &str) -> String {
        self.offers.get_mut(name).into_iter().for_each(|offer| offer.is_callable = false);
        format!("The tool {name} is no longer available.")
    }

    pub fn with_choice(self, fields: &Fields) -> Result<Tools, ApiError> {
        let choice = fields.object("tool_choice")?;
        let tools =
            Tools::new(self.offers.into_values().collect())?.with_parallel(!choice.flag("disable_parallel_tool_use")?);
        match choice.string("type")?.as_deref() {
            None | Some("auto") => Ok(tools),
            Some("none") => tools.with_mode(Mode::None),
            Some("any") => tools.with_mode(Mode::Required),
            Some("tool") => match choice.string("name")?.ok_or_else(|| choice.wrong("name", "a string"))? {
                name if self.hosted.contains(&name) => {
                    let hint = format!(" for {:?}: this server runs no tools of its own", excerpt(&name));
                    Err(ApiError::unsupported("tool_choice", &hint))
                }
                name => tools.named(&name),
            },
            Some(_) => Err(choice.wrong("type", "\"auto\", \"any\", \"tool\" or \"none\"")),
        }
    }
}
