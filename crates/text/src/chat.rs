//! A conversation as prompt tokens.

use paceline_core::TokenId;
use serde_json::{Map, Value};

use crate::control::unused_marks;
use crate::{ModelText, TextError};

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

impl ModelText {
    /// `limit` is as for [`crate::Tokenizer::encode`].
    pub fn encode_chat(&self, mut chat: Chat, limit: usize) -> Result<Vec<TokenId>, TextError> {
        let all_text = serde_json::to_string(&(&chat.messages, &chat.tools, &chat.variables)).unwrap_or_default();
        let mut marks = unused_marks(&all_text);
        let mut next_mark =
            || marks.next().ok_or_else(|| invalid("the messages use the reserved code points U+FDD0 to U+FDEF"));

        let mut control_mark = None;
        if let Some(control_tokens) = self.control_tokens.as_ref().filter(|tokens| tokens.occur_in(&chat.messages)) {
            let mark = *control_mark.insert(next_mark()?);
            let untrusted =
                chat.messages.iter_mut().filter(|message| !TRUSTED_ROLES.iter().any(|role| message["role"] == *role));
            untrusted.for_each(|message| control_tokens.mark(message, mark));
        }
        let add_special_tokens = chat.add_special_tokens;
        let text = match chat.ending {
            Ending::InsideLastMessage => self.render_up_to_last_text(chat, next_mark()?)?,
            _ => self.render(chat)?,
        };
        self.tokenizer.encode_marked(&text, control_mark, add_special_tokens, limit)
    }

    fn render(&self, chat: Chat) -> Result<String, TextError> {
        let has_tools = chat.tools.is_some();
        let mut variables = self.named_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(chat.variables);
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
