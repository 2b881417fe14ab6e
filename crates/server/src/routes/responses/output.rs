//! A reply as a response's output items, and as the events that build them.

use axum::Json;
use axum::response::{IntoResponse, Response};
use paceline_core::{EndReason, Part};
use paceline_engine::{Timeline, Update};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::reply::{Blocks, Change, Context, Events, Usage, Writer};
use crate::request::Fields;

pub struct ResponseWriter {
    context: Context,
    blocks: Blocks,
    /// The response as it is before its first token.
    blank: Value,
    events_sent: usize,
    /// Of the item that was opened last.
    item_id: String,
}

impl Writer for ResponseWriter {
    const ID_PREFIX: &str = "resp_";

    fn new(context: Context, fields: &Fields) -> Self {
        let generation = &context.generation;
        let mut blank = json!({
            "id": *generation.request.reply_id, "object": "response", "created_at": context.created,
            "model": generation.presentation.model, "service_tier": generation.request.tier.name(),
            "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
            "store": false, "previous_response_id": null, "truncation": "disabled",
        });
        let sampling = &generation.request.sampling;
        let as_written = |number: f32| json!(number.to_string().parse::<f64>().ok());
        let echoed = json!({
            "instructions": null, "max_output_tokens": null, "metadata": {}, "reasoning": null, "user": null,
            "text": {"format": {"type": "text"}}, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
            "temperature": as_written(sampling.temperature), "top_p": as_written(sampling.top_p),
        });
        for (name, default) in echoed.as_object().into_iter().flatten() {
            blank[name] = fields.value(name).ok().filter(|given| !given.is_null()).unwrap_or_else(|| default.clone());
        }
        Self { blocks: Blocks::new(Usage::new(generation)), context, blank, events_sent: 0, item_id: String::new() }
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
                Change::Add(index, text) => self.send_text(index, "delta", json!({"delta": text}), events),
                Change::Close(index) => self.close(index, events),
            }
        }
        if let Some(timeline) = timeline {
            let response = self.ended(&timeline);
            self.send(self.status(), json!({"timings": response["timings"], "response": response}), events);
        }
    }

    fn fail(&mut self, error: ApiError, events: &mut Events) {
        self.begin(events);
        let (mut response, error) = (self.blank.clone(), &error.body()["error"]);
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
        match &mut part {
            Some(part) => (item["content"], part["text"]) = (json!([]), json!("")),
            None => item["arguments"] = "".into(),
        }
        self.send("output_item.added", json!({"output_index": index, "item": item}), events);
        if let Some(part) = part {
            self.send_about(index, "content_part.added", json!({"content_index": 0, "part": part}), events);
        }
    }

    fn close(&mut self, index: usize, events: &mut Events) {
        let item = self.item(index);
        match item.pointer("/content/0") {
            Some(part) => {
                self.send_text(index, "done", json!({"text": part["text"]}), events);
                self.send_about(index, "content_part.done", json!({"content_index": 0, "part": part}), events);
            }
            None => {
                self.send_text(index, "done", json!({"name": item["name"], "arguments": item["arguments"]}), events)
            }
        }
        self.send("output_item.done", json!({"output_index": index, "item": item}), events);
    }

    /// An event about an item's text, or its arguments.
    fn send_text(&mut self, index: usize, stage: &str, mut event: Value, events: &mut Events) {
        let subject = match self.blocks.parts()[index] {
            Part::Reasoning(_) => {
                event["content_index"] = 0.into();
                "reasoning_text"
            }
            Part::Text(_) => {
                (event["content_index"], event["logprobs"]) = (0.into(), json!([]));
                "output_text"
            }
            Part::Call { .. } => "function_call_arguments",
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
        let status = if index + 1 == self.blocks.parts().len() { self.status() } else { "completed" };
        match &self.blocks.parts()[index] {
            Part::Reasoning(text) => json!({
                "type": "reasoning", "id": id("rs_"), "status": status, "summary": [],
                "content": [{"type": "reasoning_text", "text": text}],
            }),
            Part::Text(text) => json!({
                "type": "message", "id": id("msg_"), "status": status, "role": "assistant",
                "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}],
            }),
            Part::Call { name, arguments } => json!({
                "type": "function_call", "id": id("fc_"), "status": "completed",
                "call_id": self.context.call_id("call_", &[index]), "name": name, "arguments": arguments,
            }),
        }
    }

    fn ended(&mut self, timeline: &Timeline) -> Value {
        let (mut response, Usage { prompt, cached, output, reasoning }) = (self.blank.take(), self.blocks.usage);
        response["status"] = self.status().into();
        if self.blocks.end == Some(EndReason::Length) {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["output"] = (0..self.blocks.parts().len()).map(|index| self.item(index)).collect();
        response["usage"] = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output, "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + output,
        });
        response["timings"] = json!(self.context.timings(timeline));
        response
    }
}
