//! A reply as a response's output items, and as the events that build them.

use axum::Json;
use axum::response::{IntoResponse, Response};
use paceline_core::{EndReason, Sampling};
use paceline_engine::{Timeline, Update};
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::custom_input::CustomInput;
use super::tools::ToolNames;
use crate::error::ApiError;
use crate::reply::{Block, Blocks, Change, Context, Events, Usage, Writer};
use crate::request::Fields;
use crate::response_store::{Piece, Stored};

/// The fields that differ between the turns of a conversation. The others are stored once for all of them.
const RESULT_FIELDS: [&str; 9] = [
    "id",
    "created_at",
    "status",
    "incomplete_details",
    "previous_response_id",
    "output",
    "usage",
    "timings",
    "metadata",
];

pub struct Settings {
    pub tool_names: ToolNames,
    /// The key that the response is stored under.
    pub owner: String,
    /// The conversation so far, if the response is to be stored.
    pub to_store: Option<Vec<Piece>>,
    pub echoed: Map<String, Value>,
}

fn echoed_defaults(sampling: &Sampling) -> Map<String, Value> {
    let as_written = |number: f32| json!(number.to_string().parse::<f64>().ok());
    let defaults = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "reasoning": null, "user": null,
        "text": {"format": {"type": "text"}}, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        "temperature": as_written(sampling.temperature), "top_p": as_written(sampling.top_p),
        "previous_response_id": null,
    });
    defaults.as_object().cloned().unwrap_or_default()
}

/// The fields of a request that its response repeats.
pub fn echoed_fields(fields: &Fields) -> Map<String, Value> {
    let given =
        |(name, _): (String, Value)| Some((name.clone(), fields.value(&name).ok().filter(|given| !given.is_null())?));
    echoed_defaults(&Sampling::default()).into_iter().filter_map(given).collect()
}

pub struct ResponseWriter {
    context: Context,
    settings: Settings,
    blocks: Blocks,
    /// The response as it is before its first token.
    blank: Value,
    events_sent: usize,
    /// Of the item that was opened last.
    item_id: String,
    /// If that item is a call of a custom tool.
    custom_input: Option<CustomInput>,
}

impl Writer for ResponseWriter {
    const ID_PREFIX: &str = "resp_";
    type Settings = Settings;

    fn new(context: Context, mut settings: Settings) -> Self {
        let generation = &context.generation;
        let mut blank = json!({
            "id": *generation.request.reply_id, "object": "response", "created_at": context.created,
            "model": generation.presentation.model, "service_tier": generation.request.tier.name(),
            "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
            "store": settings.to_store.is_some(), "truncation": "disabled",
        });
        for (name, default) in echoed_defaults(&generation.request.sampling) {
            blank[&name] = settings.echoed.remove(&name).unwrap_or(default);
        }
        let blocks = Blocks::new(Usage::new(generation));
        Self { context, settings, blocks, blank, events_sent: 0, item_id: String::new(), custom_input: None }
    }

    fn whole(mut self, choices: Vec<Update>, timeline: &Timeline) -> Response {
        choices.into_iter().for_each(|update| _ = self.blocks.take(update));
        Json(self.ended(timeline)).into_response()
    }

    fn update(&mut self, mut update: Update, events: &mut Events) {
        self.begin(events);
        let timeline = update.timeline.take();
        for change in self.blocks.take(update) {
            match change {
                Change::Open(index) => self.open(index, events),
                Change::Add(index, text) => self.add(index, text, events),
                Change::Close(index) => self.close(index, events),
            }
        }
        if let Some(timeline) = timeline {
            let response = self.ended(&timeline);
            self.send(self.status(), json!({"timings": response["timings"], "response": response}), events);
        }
    }

    /// Codex counts only events as signs of life, not comments.
    fn keep_alive(&mut self, events: &mut Events) {
        match self.events_sent {
            0 => self.begin(events),
            _ => self.send("in_progress", json!({"response": self.blank}), events),
        }
    }

    fn fail(&mut self, error: ApiError, events: &mut Events) {
        self.begin(events);
        let mut response = self.blank.clone();
        let error = &error.body()["error"];
        let code = if error["type"] == "server_error" { "server_error" } else { "invalid_prompt" };
        response["status"] = "failed".into();
        response["error"] = json!({"code": code, "message": error["message"]});
        self.send("failed", json!({"response": response}), events);
    }
}

impl ResponseWriter {
    fn begin(&mut self, events: &mut Events) {
        if self.events_sent == 0 {
            for kind in ["created", "in_progress"] {
                self.send(kind, json!({"response": self.blank}), events);
            }
        }
    }

    fn open(&mut self, index: usize, events: &mut Events) {
        let mut item = self.item(index);
        item["status"] = "in_progress".into();
        self.item_id = item["id"].as_str().unwrap_or_default().to_owned();
        let mut part = item.pointer_mut("/content/0").map(Value::take);
        self.custom_input = (item["type"] == "custom_tool_call").then(CustomInput::default);
        match &mut part {
            Some(part) => (item["content"], part["text"]) = (json!([]), json!("")),
            None => item[if self.custom_input.is_some() { "input" } else { "arguments" }] = "".into(),
        }
        self.send("output_item.added", json!({"output_index": index, "item": item}), events);
        if let Some(part) = part {
            self.send_about(index, "content_part.added", json!({"content_index": 0, "part": part}), events);
        }
    }

    fn add(&mut self, index: usize, text: String, events: &mut Events) {
        let text = self.custom_input.as_mut().map_or(text, |input| input.more(self.blocks.all()[index].text()));
        self.send_text(index, "delta", json!({"delta": text}), events);
    }

    fn close(&mut self, index: usize, events: &mut Events) {
        let item = self.item(index);
        match item.pointer("/content/0") {
            Some(part) => {
                self.send_text(index, "done", json!({"text": part["text"]}), events);
                self.send_about(index, "content_part.done", json!({"content_index": 0, "part": part}), events);
            }
            None if let Some(input) = &self.custom_input => {
                if !input.has_begun() {
                    self.send_text(index, "delta", json!({"delta": item["input"]}), events);
                }
                self.send_text(index, "done", json!({"input": item["input"]}), events);
            }
            None => {
                self.send_text(index, "done", json!({"name": item["name"], "arguments": item["arguments"]}), events)
            }
        }
        self.send("output_item.done", json!({"output_index": index, "item": item}), events);
    }

    /// An event about an item's text, or its arguments.
    fn send_text(&mut self, index: usize, stage: &str, mut event: Value, events: &mut Events) {
        let subject = match self.blocks.all()[index] {
            Block::Reasoning(_) => {
                event["content_index"] = 0.into();
                "reasoning_text"
            }
            Block::Text(_) => {
                (event["content_index"], event["logprobs"]) = (0.into(), json!([]));
                "output_text"
            }
            Block::Call { .. } if self.custom_input.is_some() => "custom_tool_call_input",
            Block::Call { .. } => "function_call_arguments",
        };
        self.send_about(index, &format!("{subject}.{stage}"), event, events);
    }

    fn send_about(&mut self, index: usize, kind: &str, mut event: Value, events: &mut Events) {
        (event["item_id"], event["output_index"]) = (self.item_id.as_str().into(), index.into());
        self.send(kind, event, events);
    }

    fn send(&mut self, kind: &str, mut event: Value, events: &mut Events) {
        let name = format!("response.{kind}");
        (event["type"], event["sequence_number"]) = (name.as_str().into(), self.events_sent.into());
        self.events_sent += 1;
        events.named(&name, &event);
    }

    fn status(&self) -> &'static str {
        if self.blocks.end == Some(EndReason::Length) { "incomplete" } else { "completed" }
    }

    fn item(&self, index: usize) -> Value {
        let id = |prefix| self.context.id(prefix, &[index]);
        let status = if index + 1 == self.blocks.all().len() { self.status() } else { "completed" };
        match &self.blocks.all()[index] {
            Block::Reasoning(text) => json!({
                "type": "reasoning", "id": id("rs_"), "status": status, "summary": [],
                "content": [{"type": "reasoning_text", "text": text}],
            }),
            Block::Text(text) => json!({
                "type": "message", "id": id("msg_"), "status": status, "role": "assistant",
                "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}],
            }),
            Block::Call { name, arguments } => self.call(index, name, arguments),
        }
    }

    fn call(&self, index: usize, name: &str, arguments: &str) -> Value {
        let tool = self.settings.tool_names.get(name);
        let (kind, prefix, key, value) = match tool.is_some_and(|tool| tool.is_custom) {
            true => ("custom_tool_call", "ctc_", "input", CustomInput::of(arguments)),
            false => ("function_call", "fc_", "arguments", arguments.to_owned()),
        };
        let status = if serde_json::from_str::<IgnoredAny>(arguments).is_ok() { "completed" } else { "incomplete" };
        let mut item = json!({
            "type": kind, "id": self.context.id(prefix, &[index]), "status": status,
            "call_id": self.context.call_id("call_", &[index]), "name": tool.map_or(name, |tool| &tool.name), key: value,
        });
        if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        item
    }

    fn ended(&mut self, timeline: &Timeline) -> Value {
        let (mut response, Usage { prompt, cached, output, reasoning }) = (self.blank.take(), self.blocks.usage);
        response["status"] = self.status().into();
        if self.blocks.end == Some(EndReason::Length) {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["output"] = (0..self.blocks.all().len()).map(|index| self.item(index)).collect();
        response["usage"] = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output, "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + output,
        });
        response["timings"] = json!(self.context.timings(timeline));
        response["store"] = self.store(&response).into();
        response
    }

    /// Before the client hears of the end, so that its next request finds the response. Returns whether it is kept.
    fn store(&mut self, response: &Value) -> bool {
        let Some(mut items) = self.settings.to_store.take() else { return false };
        let output = response["output"].as_array().into_iter().flatten();
        items.extend(output.map(|item| Piece::new(&item.to_string(), item["id"].as_str())));
        let all_fields = response.as_object().into_iter().flatten().map(|(name, value)| (name.clone(), value.clone()));
        let (result, echoed): (Map<_, _>, Map<_, _>) =
            all_fields.partition(|(name, _)| RESULT_FIELDS.contains(&&**name));
        let fields = [echoed, result].map(|fields| Piece::new(&Value::from(fields).to_string(), None));
        let id = &self.context.generation.request.reply_id;
        self.context.service.responses.insert(&self.settings.owner, id, Stored { fields, items })
    }
}
