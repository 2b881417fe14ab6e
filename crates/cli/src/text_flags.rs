//! The flags that say how messages become a prompt, and tokens a reply.

use clap::Args;
use paceline_text::TextOptions;

#[derive(Args)]
pub struct TextFlags {
    /// A Jinja template or its file, in place of the model's own
    #[arg(long)]
    chat_template: Option<String>,
    /// Let text such as <|im_end|> in user and tool messages become control tokens
    #[arg(long)]
    allow_control_tokens: bool,
}

impl TextFlags {
    pub fn options(&self, tokenizer_optional: bool) -> TextOptions {
        TextOptions {
            chat_template: self.chat_template.clone(),
            allow_control_tokens: self.allow_control_tokens,
            tokenizer_optional,
        }
    }
}
