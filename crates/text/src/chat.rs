//! A conversation as prompt tokens.

use paceline_core::TokenId;
use serde_json::{Map, Value, json};

use crate::control::{ControlTokens, unused_marks};
use crate::{ModelText, Phase, TextError};

/// Roles whose text is the application's or the model's own, and may hold control tokens.
const TRUSTED_ROLES: [&str; 2] = ["system", "assistant"];

#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// Objects with at least a `role` and a `content`, both strings.
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    pub ending: Ending,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
    pub add_special_tokens: bool,
}

impl Chat {
    /// What may hold the text of strangers. A call's arguments often quote it.
    fn untrusted(&mut self) -> impl Iterator<Item = &mut Value> {
        let of_messages = self.messages.iter_mut().filter_map(|message| {
            let trusted = TRUSTED_ROLES.iter().any(|role| message["role"] == *role);
            if trusted { message.get_mut("tool_calls") } else { Some(message) }
        });
        of_messages.chain(self.tools.iter_mut().flatten())
    }
}

/// Where the prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// At the start of a new turn of the assistant.
    #[default]
    NewTurn,
    AfterLastMessage,
    /// At the end of the last message's text, for the model to go on with it.
    InsideLastMessage,
}

#[derive(Clone, Debug)]
pub struct ChatPrompt {
    pub tokens: Vec<TokenId>,
    /// Where the prompt leaves the model's thinking.
    pub phase: Phase,
}

impl ModelText {
    /// `limit` is as for [`crate::Tokenizer::encode`].
    pub fn encode_chat(&self, mut chat: Chat, limit: usize) -> Result<ChatPrompt, TextError> {
        let all_text = serde_json::to_string(&(&chat.messages, &chat.tools, &chat.variables)).unwrap_or_default();
        let mut marks = unused_marks(&all_text);
        let mut next_mark =
            || marks.next().ok_or_else(|| invalid("the messages use the reserved code points U+FDD0 to U+FDEF"));

        self.tools.fit_ids(&mut chat.messages);
        let in_use = |tokens: &&ControlTokens| {
            tokens.occur_in(&chat.messages) || tokens.occur_in(chat.tools.as_deref().unwrap_or_default())
        };
        let mut control_mark = None;
        if let Some(control_tokens) = self.control_tokens.as_ref().filter(in_use) {
            let mark = *control_mark.insert(next_mark()?);
            chat.untrusted().for_each(|value| control_tokens.mark(value, mark));
        }
        self.tools.write_in(&mut chat, || self.shows_system_messages());

        let add_special_tokens = chat.add_special_tokens;
        let continued = chat.messages.last().filter(|_| chat.ending == Ending::InsideLastMessage);
        let continued = continued.map(|message| message["content"].as_str().unwrap_or_default().to_owned());
        let end_mark = continued.is_some().then(next_mark).transpose()?;
        let render = |chat| match end_mark {
            Some(mark) => self.render_up_to_last_text(chat, mark),
            None => self.render(chat),
        };
        let simpler = self.tools.simplified(&chat);
        let text = render(chat).or_else(|refusal| simpler.and_then(|chat| render(chat).ok()).ok_or(refusal))?;
        Ok(ChatPrompt {
            tokens: self.tokenizer.encode_marked(&text, control_mark, add_special_tokens, limit)?,
            phase: self
                .reasoning
                .as_ref()
                .map_or(Phase::Answer, |markers| markers.phase_after(&text, continued.as_deref())),
        })
    }

    fn shows_system_messages(&self) -> bool {
        const PROBE: &str = "Is this shown?";
        let messages = vec![json!({"role": "system", "content": PROBE}), json!({"role": "user", "content": "Hello"})];
        self.render(Chat { messages, ..Chat::default() }).is_ok_and(|text| text.contains(PROBE))
    }

    fn render(&self, chat: Chat) -> Result<String, TextError> {
        let has_tools = chat.tools.is_some();
        let mut variables = self.named_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(self.template_variables.clone());
        // As in vLLM, these two values leave the choice to the operator's default.
        let is_unset = |value: &Value| value.is_null() || value == "auto";
        let keeps_default =
            |name: &String, value: &Value| is_unset(value) && self.template_variables.contains_key(name);
        variables.extend(chat.variables.into_iter().filter(|(name, value)| !keeps_default(name, value)));
        variables.insert("messages".into(), chat.messages.into());
        variables.insert("tools".into(), chat.tools.into());
        variables.insert("add_generation_prompt".into(), (chat.ending == Ending::NewTurn).into());
        self.templates.render(&variables, has_tools)
    }

    fn render_up_to_last_text(&self, mut chat: Chat, mark: char) -> Result<String, TextError> {
        if let Some(Value::String(content)) = chat.messages.last_mut().and_then(|message| message.get_mut("content")) {
            // The space shows whether the template trims the text.
            content.extend([mark, ' ']);
        }
        let text = self.render(chat)?;
        let (before, after) = text
            .rsplit_once(mark)
            .ok_or_else(|| invalid("the chat template leaves out the last message, so it cannot be continued"))?;
        Ok(if after.starts_with(' ') { before } else { before.trim_end() }.to_owned())
    }
}

fn invalid(message: &str) -> TextError {
    TextError::Invalid(message.to_owned())
}
