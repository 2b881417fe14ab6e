//! The flags that `bench` and `plan` share.

mod goal;
mod load;
pub mod parse;
mod server;

pub use goal::GoalFlags;
pub use load::{LoadFlags, Scenario};
pub use server::{FindTokenizer, ServerFlags};
