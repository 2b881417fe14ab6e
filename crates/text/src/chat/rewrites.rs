//! Ways to reshape a conversation that a template refuses, or renders only in part.
//!
//! Each keeps every text, and what it does to a message depends only on that message's neighbours. So earlier turns
//! stay as they were when a conversation grows, and the prefix cache still hits.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::message::{self, append, calls, calls_mut, is_result, role, take_calls, text};
use crate::template::dumps;
use crate::tools::ToolSupport;

const BLANK_LINE: &str = "\n\n";
const IN_PLACE_OF_NOTHING: &str = "...";

/// In the order in which they apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rewrite {
    EmptyBrokenArguments,
    GiveResultsToolRole,
    NameResults,
    JoinFirstSystems,
    MoveLateSystems,
    MoveFirstSystem,
    JoinAssistants,
    WriteCallsAsText,
    WriteCallsBesideTextAsText,
    SplitTextFromCalls,
    SplitCalls,
    PairCallsWithResults,
    JoinUsers,
    StartWithUser,
    AnswerBeforeUser,
    FillEmptyTexts,
    AddEmptyThinking,
    WriteArgumentsAsText,
    NullEmptyTexts,
    WrapTextsInParts,
}

impl Rewrite {
    pub fn apply(self, messages: Vec<Value>, tools: &ToolSupport) -> Vec<Value> {
        let has_calls = |message: &Value| !calls(message).is_empty();
        let has_text = |message: &Value| !text(message).trim().is_empty();
        let first_turn = messages.iter().take_while(|message| role(message) == "system").count();
        match self {
            Self::EmptyBrokenArguments => {
                change_arguments(messages, |arguments| (!arguments.is_object()).then(|| json!({})))
            }
            Self::WriteArgumentsAsText => {
                change_arguments(messages, |arguments| (!arguments.is_string()).then(|| dumps(arguments).into()))
            }
            Self::GiveResultsToolRole => set(messages, "role", |message| is_result(message).then(|| "tool".into())),
            Self::NameResults => name_results(messages),
            Self::JoinFirstSystems => join(messages, |index, _, _| index < first_turn),
            Self::MoveLateSystems => move_systems(messages, first_turn),
            Self::MoveFirstSystem => move_systems(messages, 0),
            Self::JoinAssistants => {
                join(messages, |_, last, next| role(last) == "assistant" && role(next) == "assistant")
            }
            Self::JoinUsers => join(messages, |_, last, next| role(last) == "user" && role(next) == "user"),
            Self::WriteCallsAsText => tools.as_plain_turns(messages),
            Self::WriteCallsBesideTextAsText => change_turns(messages, |turn| {
                if has_calls(&turn[0]) && has_text(&turn[0]) { tools.as_plain_turns(turn) } else { turn }
            }),
            Self::SplitTextFromCalls => change_turns(messages, |mut turn| {
                if has_calls(&turn[0]) && has_text(&turn[0]) {
                    let calls = take_calls(&mut turn[0]);
                    turn.insert(1, calling(calls));
                }
                turn
            }),
            Self::SplitCalls => change_turns(messages, |mut turn| {
                let rest = turn.split_off(1);
                turn.into_iter().flat_map(one_for_each_call).chain(rest).collect()
            }),
            Self::PairCallsWithResults => change_turns(messages, pair_calls_with_results),
            Self::StartWithUser => {
                let mut messages = messages;
                if messages.get(first_turn).is_none_or(|first| role(first) != "user") {
                    messages.insert(first_turn, message::new("user", ""));
                }
                messages
            }
            Self::AnswerBeforeUser => messages.into_iter().fold(Vec::new(), |mut turns, next| {
                if role(&next) == "user" && turns.last().is_some_and(|last| is_result(last) || has_calls(last)) {
                    turns.push(message::new("assistant", ""));
                }
                turns.push(next);
                turns
            }),
            Self::FillEmptyTexts => set(messages, "content", |message| {
                (!has_text(message) && !has_calls(message)).then(|| IN_PLACE_OF_NOTHING.into())
            }),
            Self::AddEmptyThinking => set(messages, "reasoning_content", |message| {
                (role(message) == "assistant" && message["reasoning_content"].is_null()).then(|| "".into())
            }),
            Self::NullEmptyTexts => {
                set(messages, "content", |message| (!has_text(message) && has_calls(message)).then_some(Value::Null))
            }
            Self::WrapTextsInParts => {
                set(messages, "content", |message| Some(json!([{"type": "text", "text": text(message)}])))
            }
        }
    }
}

fn calling(calls: Vec<Value>) -> Value {
    let mut message = message::new("assistant", "");
    message["tool_calls"] = calls.into();
    message
}

fn set(mut messages: Vec<Value>, key: &str, mut new_value: impl FnMut(&Value) -> Option<Value>) -> Vec<Value> {
    for message in &mut messages {
        if let Some(value) = new_value(message) {
            message[key] = value;
        }
    }
    messages
}

fn change_arguments(mut messages: Vec<Value>, new_value: impl Fn(&Value) -> Option<Value>) -> Vec<Value> {
    for call in messages.iter_mut().flat_map(calls_mut) {
        if let Some(arguments) = new_value(&call["function"]["arguments"]) {
            call["function"]["arguments"] = arguments;
        }
    }
    messages
}

fn name_results(messages: Vec<Value>) -> Vec<Value> {
    let mut names = HashMap::new();
    set(messages, "name", |message| {
        names.extend(calls(message).iter().map(|call| (call["id"].to_string(), call["function"]["name"].clone())));
        names
            .get(&message["tool_call_id"].to_string())
            .filter(|_| is_result(message) && message["name"].is_null())
            .cloned()
    })
}

/// Joins a message to the one before it where `belongs` says so of its index and the two.
fn join(messages: Vec<Value>, belongs: impl Fn(usize, &Value, &Value) -> bool) -> Vec<Value> {
    let mut joined: Vec<Value> = Vec::new();
    for (index, mut next) in messages.into_iter().enumerate() {
        let Some(last) = joined.last_mut().filter(|last| belongs(index, last, &next)) else {
            joined.push(next);
            continue;
        };
        append(last, BLANK_LINE, text(&next));
        let more_calls = take_calls(&mut next);
        if !more_calls.is_empty() {
            let mut calls = take_calls(last);
            calls.extend(more_calls);
            last["tool_calls"] = calls.into();
        }
        for (key, value) in next.as_object_mut().map_or_else(Map::new, std::mem::take) {
            if last.get(&key).is_none() {
                last[key] = value;
            }
        }
    }
    joined
}

/// The text of each system message from `start` on joins the user's message or the result next to it. A turn of its own
/// after a result would make many templates rewrite earlier turns, whose thinking or list of tools depends on it.
fn move_systems(messages: Vec<Value>, start: usize) -> Vec<Value> {
    let takes_text = |message: &Value| role(message) == "user" || is_result(message);
    let mut turns = Vec::<Value>::new();
    let mut last_was_system = false;
    for (index, mut next) in messages.into_iter().enumerate() {
        let is_moved = index >= start && role(&next) == "system";
        match turns.last_mut().filter(|last| takes_text(last)) {
            Some(last) if is_moved => append(last, BLANK_LINE, text(&next)),
            Some(last) if last_was_system && takes_text(&next) => {
                append(last, BLANK_LINE, text(&next));
                next["content"] = last["content"].take();
                *last = next;
                last_was_system = false;
            }
            _ => {
                turns.push(if is_moved { message::new("user", text(&next)) } else { next });
                last_was_system = is_moved;
            }
        }
    }
    turns
}

/// A turn is a message of the assistant, and what follows up to its next.
fn change_turns(messages: Vec<Value>, change: impl Fn(Vec<Value>) -> Vec<Value>) -> Vec<Value> {
    let mut turns: Vec<Vec<Value>> = Vec::new();
    for message in messages {
        match turns.last_mut().filter(|_| role(&message) != "assistant") {
            Some(turn) => turn.push(message),
            None => turns.push(vec![message]),
        }
    }
    turns.into_iter().flat_map(change).collect()
}

/// Splits a message into one for each of its calls. The first keeps the text.
fn one_for_each_call(mut first: Value) -> Vec<Value> {
    let calls = first.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|calls| !calls.is_empty());
    let later = calls.map_or_else(Vec::new, |calls| calls.split_off(1));
    [first].into_iter().chain(later.into_iter().map(|call| calling(vec![call]))).collect()
}

fn pair_calls_with_results(mut turn: Vec<Value>) -> Vec<Value> {
    let rest = turn.split_off(1 + turn[1..].iter().take_while(|message| is_result(message)).count());
    let results = turn.split_off(1);
    let mut pairs: Vec<Vec<Value>> = turn.into_iter().flat_map(one_for_each_call).map(|call| vec![call]).collect();
    let places: HashMap<String, usize> =
        (0..).zip(&pairs).map(|(place, pair)| (pair[0]["tool_calls"][0]["id"].to_string(), place)).collect();
    let has_ids = places.len() == pairs.len();
    for (index, result) in results.into_iter().enumerate() {
        let by_id = places.get(&result["tool_call_id"].to_string()).filter(|_| has_ids);
        let place = by_id.copied().unwrap_or(index.min(pairs.len() - 1));
        pairs[place].push(result);
    }
    pairs.into_iter().flatten().chain(rest).collect()
}
