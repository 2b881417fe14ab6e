//! Data sets of conversations: ShareGPT's messages, and MT-Bench's lists of questions.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::text::excerpt;
use crate::workload::{Role, Turn};

const LIST_KEYS: [&str; 6] = ["conversations", "conversation", "turns", "messages", "items", "prompt"];
const SYSTEM_KEYS: [&str; 2] = ["system", "system_prompt"];
const ROLE_KEYS: [&str; 3] = ["from", "role", "speaker"];
const TEXT_KEYS: [&str; 3] = ["value", "content", "text"];
/// The keys of entries that hold both a question and its answer.
const PAIR_KEYS: [(&str, &str); 3] = [("human", "assistant"), ("user", "assistant"), ("input", "output")];
/// Tool calls and their results are sent as plain text, since data sets give them no ids.
const ROLES: [(Role, &[&str]); 3] = [
    (Role::System, &["system", "developer"]),
    (Role::User, &["human", "user", "prompter", "observation", "tool", "function", "function_response"]),
    (Role::Assistant, &["gpt", "assistant", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"]),
];
const API_ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

pub struct Recorded {
    pub turns: Vec<Turn>,
    /// Whether assistant turns before the first user turn were dropped.
    pub began_with_assistant: bool,
}

/// Whether `messages` are in the API's format, and so are sent unchanged. An unknown role counts as the API's, since
/// the server may know it.
pub fn are_api_messages(messages: &[Value]) -> bool {
    let is_of_data_set = |message: &Value| match message["role"].as_str() {
        Some(name) => !API_ROLES.contains(&name) && role(&message["role"]).is_ok(),
        None => true,
    };
    !messages.iter().any(is_of_data_set)
}

/// Reads a row's conversation, or returns `None` if the row has no list of turns.
pub fn read(row: &Map<String, Value>) -> Option<Result<Recorded>> {
    let entries = LIST_KEYS.iter().find_map(|key| row.get(*key)?.as_array())?;
    let system = SYSTEM_KEYS.iter().find_map(|key| row.get(*key)?.as_str());
    Some(read_entries(system, entries))
}

fn read_entries(system: Option<&str>, entries: &[Value]) -> Result<Recorded> {
    let mut recorded = Recorded { turns: Vec::new(), began_with_assistant: false };
    recorded.push(Role::System, system.unwrap_or_default().into());
    for entry in entries {
        let pair = PAIR_KEYS.iter().find(|(question, _)| entry[question].is_string());
        if let Some(name) = first_of(entry, &ROLE_KEYS) {
            recorded.push(role(name)?, text(entry)?);
        } else if let Some((question, answer)) = pair {
            recorded.push_question(plain(&entry[question])?);
            recorded.push(Role::Assistant, plain(&entry[answer])?);
        } else {
            recorded.push_question(text(entry)?);
        }
    }
    ensure!(recorded.has_user_turn(), "it has no user turn");
    Ok(recorded)
}

impl Recorded {
    fn has_user_turn(&self) -> bool {
        self.turns.iter().any(|turn| turn.role == Role::User)
    }

    /// Drops an empty turn and joins consecutive turns of one role, since many servers refuse both.
    fn push(&mut self, role: Role, text: String) {
        if text.trim().is_empty() {
            return;
        }
        if role == Role::Assistant && !self.has_user_turn() {
            self.began_with_assistant = true;
            return;
        }
        match self.turns.last_mut() {
            Some(Turn { role: last_role, text: Some(earlier) }) if *last_role == role => {
                earlier.extend(["\n\n", &text]);
            }
            _ => self.turns.push(Turn { role, text: Some(text) }),
        }
    }

    /// Adds a user turn. After another user turn, it first adds a placeholder for the server's reply.
    fn push_question(&mut self, text: String) {
        if !text.trim().is_empty() && self.turns.last().is_some_and(|turn| turn.role == Role::User) {
            self.turns.push(Turn { role: Role::Assistant, text: None });
        }
        self.push(Role::User, text);
    }
}

fn first_of<'a>(entry: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    keys.iter().find_map(|key| entry.get(key))
}

fn role(name: &Value) -> Result<Role> {
    let spelling = name.as_str().unwrap_or_default().trim().to_lowercase().replace('-', "_");
    let known = ROLES.iter().find(|(_, names)| names.contains(&spelling.as_str()));
    known.map(|&(role, _)| role).with_context(|| {
        format!("the role {} is not one such as human, gpt, user, assistant or system", excerpt(&name.to_string()))
    })
}

fn text(entry: &Value) -> Result<String> {
    let content = if entry.is_string() { Some(entry) } else { first_of(entry, &TEXT_KEYS) };
    match (content.filter(|content| !content.is_null()), entry.get("tool_calls")) {
        (None, Some(calls)) if calls.is_array() => Ok(calls.to_string()),
        _ => plain(content.context("a turn has no `value`, `content` or `text`")?),
    }
}

fn plain(content: &Value) -> Result<String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts: Option<Vec<&str>> = parts.iter().map(|part| part.as_str().or(part["text"].as_str())).collect();
            Ok(texts.context("a turn has a part that is not text")?.join("\n"))
        }
        _ => bail!("a turn is not text"),
    }
}

#[cfg(test)]
mod tests;
