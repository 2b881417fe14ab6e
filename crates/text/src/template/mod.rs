//! Jinja chat templates, which render as in transformers. They have no loader, so they cannot read files.
//!
//! minijinja runs them. Templates are written for Jinja2 and so for Python's values, and the modules here supply
//! what minijinja lacks or does otherwise.

mod arguments;
mod filters;
mod format;
mod globals;
mod json;
mod limits;
mod methods;
mod objects;
mod operators;
mod pprint;
mod print;
mod program;
mod sources;
mod strings;
mod syntax;
mod text_filters;

use anyhow::{Context, Result};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};
use serde_json::{Map, Value};

pub use self::json::dumps;
pub use self::limits::{SAMPLE_FUEL, fuel_for};
use self::objects::RequestValue;
use self::program::Program;
use self::sources::{DEFAULT, TOOL_USE};
use crate::TextError;
use crate::files::ModelFiles;

pub struct Templates {
    environment: Environment<'static>,
    default: Option<Program>,
    tool_use: Option<Program>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// The template raised an error, or could not use a value.
    Refused(String),
    OverLimit(String),
}

impl From<Failure> for TextError {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(message) | Failure::OverLimit(message)) = failure;
        Self::Invalid(message)
    }
}

impl Templates {
    /// `chosen` is a file or a template, and replaces the model's own.
    pub fn new(files: &ModelFiles, chosen: Option<&str>) -> Result<Self> {
        let (origin, sources) = sources::find(files, chosen)?;
        let compile = |wanted: &'static str| {
            let found = sources.iter().rfind(|(name, _)| name == wanted);
            let program = found.map(|(_, source)| Program::new(wanted, source)).transpose();
            program.with_context(|| format!("the chat template in {origin} cannot be parsed"))
        };
        Ok(Self { environment: environment(), default: compile(DEFAULT)?, tool_use: compile(TOOL_USE)? })
    }

    pub fn default_source(&self) -> Option<&str> {
        self.default.as_ref().map(Program::source)
    }

    /// The template for requests with tools.
    pub fn source_for_tools(&self) -> &str {
        self.tool_use.as_ref().map(Program::source).or(self.default_source()).unwrap_or_default()
    }

    /// Whether the model's own templates tell it of a request's tools.
    pub fn describe_tools(&self) -> bool {
        self.tool_use.is_some() || self.default.as_ref().is_some_and(|program| program.reads("tools"))
    }

    /// The template for a request, with the variables that all of its renderings share.
    pub fn renderer(&self, variables: &Map<String, Value>, has_tools: bool) -> Result<Renderer<'_>, TextError> {
        let Some(program) = self.tool_use.as_ref().filter(|_| has_tools).or(self.default.as_ref()) else {
            let message =
                "this model has no chat template; use /v1/completions, or start the server with --chat-template";
            return Err(TextError::Invalid(message.into()));
        };
        Ok(Renderer { environment: &self.environment, program, variables: Serde(variables).into() })
    }
}

pub struct Renderer<'a> {
    environment: &'a Environment<'static>,
    program: &'a Program,
    variables: minijinja::Value,
}

impl Renderer<'_> {
    pub fn source(&self) -> &str {
        self.program.source()
    }

    pub fn render(
        &self,
        messages: &[Value],
        tools: Option<&[Value]>,
        add_generation_prompt: bool,
        fuel: u64,
    ) -> Result<String, Failure> {
        let messages = RequestValue::list(messages);
        let tools = tools.map_or_else(|| ().into(), RequestValue::list);
        let variables = context! { messages, tools, add_generation_prompt, ..self.variables.clone() };
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel));
        let mut prompt = String::new();
        let result = self.program.run(&environment, variables, &mut prompt);
        limits::check_text(prompt.len()).and(result).map(|()| prompt).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => Failure::OverLimit(match error.detail() {
                Some(detail) => format!("the chat template {detail}"),
                None => format!("the chat template took more than the {fuel} instructions that this request allows"),
            }),
            _ => Failure::Refused(format!("the chat template failed: {error}")),
        })
    }
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    environment.set_formatter(print::emit);
    environment.set_unknown_method_callback(methods::call);
    operators::add_to(&mut environment);
    filters::add_to(&mut environment);
    text_filters::add_to(&mut environment);
    globals::add_to(&mut environment);
    environment
}
