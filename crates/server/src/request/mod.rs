//! From a body to a request that nothing downstream needs to check again.

mod body;
mod compiling;
mod conversation;
mod fields;
mod generation;
mod incoming;
mod messages;
mod prepare;
mod prompt;
mod reply_size;
mod sampling;
mod standing;
mod structured;
mod thinking;
mod tools;
mod unsupported;

pub use compiling::compile;
pub use conversation::Conversation;
pub use fields::Fields;
pub use generation::{Ask, Dialect, Generation, MAX_TOP_LOGPROBS};
pub use incoming::Incoming;
pub use messages::{PART_SEPARATOR, chat_conversation, normalize, required_string, text_of, without_billing_header};
pub use prepare::{Lanes, Preparation, blocking};
pub use prompt::{Limit, PromptInput, completion_prompts, token_ids};
pub use sampling::MAX_COUNT;
pub use structured::{Constraint, PendingGrammar, constraint, grammar, response_format};
pub use thinking::Thinking;
pub use tools::{MAX_TOOLS, Mode, Offer, Tools, usable_name};
pub use unsupported::{refuse_any, refuse_calls};
