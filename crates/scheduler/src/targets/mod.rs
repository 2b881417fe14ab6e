//! The operator's targets at work: the limits that they put on a step, and the first tokens that are owed.

mod pacer;
mod promises;

pub(crate) use self::pacer::{Pacer, Slack};
pub(crate) use self::promises::Promises;
