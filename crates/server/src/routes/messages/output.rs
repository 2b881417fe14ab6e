//! A reply as one of Anthropic's messages, and as the events that build it.

use axum::Json;
use axum::response::{IntoResponse, Response};
use paceline_core::EndReason;
use paceline_engine::{Timeline, Update};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::reply::{Block, Blocks, Change, Context, Events, Usage, Writer};

/// Clients send a thinking block back only if it is signed. Nothing here checks it.
const SIGNATURE: &str = "unsigned";

pub struct MessageWriter {
    context: Context,
    blocks: Blocks,
    begun: bool,
}

#[derive(Serialize)]
struct Message<'a> {
    #[serde(flatten)]
    rest: Value,
    content: Vec<ContentBlock<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock<'a> {
    Thinking {
        thinking: &'a str,
        signature: &'a str,
    },
    Text {
        text: &'a str,
    },
    /// `input` keeps the model's text, since parsing would round its numbers.
    ToolUse {
        id: String,
        name: &'a str,
        input: Option<&'a RawValue>,
    },
}

impl Writer for MessageWriter {
    const ID_PREFIX: &str = "msg_";
    type Settings = ();

    fn new(context: Context, (): ()) -> Self {
        Self { blocks: Blocks::new(Usage::new(&context.generation)), context, begun: false }
    }

    fn whole(mut self, choices: Vec<Update>, timeline: &Timeline) -> Response {
        choices.into_iter().for_each(|update| _ = self.blocks.take(update));
        let mut rest = self.message();
        (rest["stop_reason"], rest["stop_sequence"]) =
            (self.stop_reason().into(), self.blocks.stop_string.clone().into());
        rest["timings"] = json!(self.context.timings(timeline));
        let content = (0..self.blocks.all().len()).map(|index| self.block(index, true)).collect();
        Json(Message { rest, content }).into_response()
    }

    fn update(&mut self, mut update: Update, events: &mut Events) {
        let timeline = update.timeline.take();
        let changes = self.blocks.take(update);
        if !std::mem::replace(&mut self.begun, true) {
            let mut message = self.message();
            message["content"] = json!([]);
            send(json!({"type": "message_start", "message": message}), events);
        } else if changes.is_empty() && timeline.is_none() {
            send(json!({"type": "ping"}), events);
        }
        changes.into_iter().for_each(|change| self.send_change(change, events));
        if let Some(timeline) = timeline {
            let delta = json!({"stop_reason": self.stop_reason(), "stop_sequence": self.blocks.stop_string});
            let usage = self.usage();
            let timings = self.context.timings(&timeline);
            send(json!({"type": "message_delta", "delta": delta, "usage": usage, "timings": timings}), events);
            send(json!({"type": "message_stop", "timings": timings}), events);
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        send(json!({"type": "ping"}), events);
    }

    fn fail(&mut self, error: ApiError, events: &mut Events) {
        send(error.for_anthropic().body(), events);
    }
}

impl MessageWriter {
    fn send_change(&self, change: Change, events: &mut Events) {
        let add = |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        let event = match change {
            Change::Open(index) => {
                json!({"type": "content_block_start", "index": index, "content_block": self.block(index, false)})
            }
            Change::Add(index, text) => match self.blocks.all()[index] {
                Block::Reasoning(_) => add(index, json!({"type": "thinking_delta", "thinking": text})),
                Block::Text(_) => add(index, json!({"type": "text_delta", "text": text})),
                Block::Call { .. } => add(index, json!({"type": "input_json_delta", "partial_json": text})),
            },
            Change::Close(index) => {
                if let Block::Reasoning(_) = self.blocks.all()[index] {
                    send(add(index, json!({"type": "signature_delta", "signature": SIGNATURE})), events);
                }
                json!({"type": "content_block_stop", "index": index})
            }
        };
        send(event, events);
    }

    /// Unless it is `whole`, as it is when it opens.
    fn block(&self, index: usize, whole: bool) -> ContentBlock<'_> {
        let pick = |full, empty| if whole { full } else { empty };
        match &self.blocks.all()[index] {
            Block::Reasoning(text) => {
                ContentBlock::Thinking { thinking: pick(text.as_str(), ""), signature: pick(SIGNATURE, "") }
            }
            Block::Text(text) => ContentBlock::Text { text: pick(text, "") },
            Block::Call { name, arguments } => {
                let input = serde_json::from_str(pick(arguments, "{}")).ok();
                ContentBlock::ToolUse { id: self.context.call_id("toolu_", &[index]), name, input }
            }
        }
    }

    fn message(&self) -> Value {
        let generation = &self.context.generation;
        json!({
            "id": *generation.request.reply_id, "type": "message", "role": "assistant",
            "model": generation.presentation.model, "stop_reason": null, "stop_sequence": null, "usage": self.usage(),
        })
    }

    /// Anthropic's `input_tokens` leaves out those from the cache.
    fn usage(&self) -> Value {
        let Usage { prompt, cached, output, reasoning } = self.blocks.usage;
        json!({
            "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
            "output_tokens": output, "output_tokens_details": {"thinking_tokens": reasoning},
        })
    }

    fn stop_reason(&self) -> &'static str {
        match self.blocks.end {
            Some(EndReason::Length) => "max_tokens",
            Some(EndReason::ToolCalls) => "tool_use",
            _ if self.blocks.stop_string.is_some() => "stop_sequence",
            _ => "end_turn",
        }
    }
}

fn send(event: Value, events: &mut Events) {
    events.named(event["type"].as_str().unwrap_or_default(), &event);
}
