//! Whether and how long the model may think.

use serde_json::Value;

use super::{Fields, MAX_COUNT};
use crate::error::ApiError;

/// The cap that each effort stands for, in tokens.
const EFFORTS: [(&str, Option<usize>); 7] = [
    ("none", Some(0)),
    ("minimal", Some(256)),
    ("low", Some(1024)),
    ("medium", Some(8192)),
    ("high", None),
    ("xhigh", None),
    ("max", None),
];

pub struct Thinking {
    /// `None` leaves it to the template.
    pub enabled: Option<bool>,
    pub budget: Option<usize>,
    pub hidden: bool,
    effort: Option<&'static str>,
}

impl Thinking {
    /// The effort is the field `effort_name` of `holder`.
    pub fn new(fields: &Fields, holder: &Fields, effort_name: &str) -> Result<Self, ApiError> {
        let known = |given: String| {
            let effort = EFFORTS.into_iter().find(|(name, _)| *name == given);
            effort.ok_or_else(|| holder.wrong(effort_name, "none, minimal, low, medium, high, xhigh or max"))
        };
        let (effort, effort_budget) = holder.string(effort_name)?.map(known).transpose()?.unzip();
        let given_budget = fields.integer("thinking_token_budget", -1..=MAX_COUNT as i128)?;
        Ok(Self {
            enabled: effort.map(|effort| effort != "none"),
            budget: given_budget.map_or(effort_budget.flatten(), |budget| budget.try_into().ok()),
            hidden: fields.boolean("include_reasoning")? == Some(false),
            effort,
        })
    }

    /// For the chat template.
    pub fn variables(&self) -> impl Iterator<Item = (String, Value)> {
        let enabled = self.enabled.map(|enabled| ("enable_thinking".into(), enabled.into()));
        enabled.into_iter().chain(self.effort.map(|effort| ("reasoning_effort".into(), effort.into())))
    }
}
