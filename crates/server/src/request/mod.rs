//! From a body to a request that nothing downstream needs to check again.

mod body;
mod fields;
mod generation;
mod messages;
mod prompt;
mod sampling;
mod standing;
mod unsupported;

pub use body::{blocking, with_fields};
pub use fields::Fields;
pub use generation::{Ask, Caller, Generation, MAX_TOP_LOGPROBS};
pub use messages::chat_prompt;
pub use prompt::{Limit, PromptInput, completion_prompts, token_ids};
pub use standing::key_name;
