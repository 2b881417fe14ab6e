//! The flags that say how messages become a prompt, and tokens a reply.

use clap::Args;
use paceline_text::{ReasoningFormat, TextOptions, ToolFormat};

#[derive(Args)]
pub struct TextFlags {
    /// A Jinja template or its file, in place of the model's own
    #[arg(long)]
    chat_template: Option<String>,
    /// Let text such as <|im_end|> in user and tool messages become control tokens
    #[arg(long)]
    allow_control_tokens: bool,
    /// How the model writes tool calls: hermes, llama3_json, mistral or qwen3_coder [default: as its chat template shows]
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<ToolFormat>,
    /// How the model marks its thinking: qwen3, deepseek_r1 or mistral [default: as its chat template shows]
    #[arg(long, value_name = "NAME")]
    reasoning_parser: Option<ReasoningFormat>,
}

impl TextFlags {
    pub fn options(&self, tokenizer_optional: bool) -> TextOptions {
        TextOptions {
            chat_template: self.chat_template.clone(),
            allow_control_tokens: self.allow_control_tokens,
            tokenizer_optional,
            tool_format: self.tool_call_parser,
            reasoning_format: self.reasoning_parser,
            ..TextOptions::default()
        }
    }
}
