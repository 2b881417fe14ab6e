//! Jinja chat templates, set up as transformers sets them up. They have no loader, so they cannot read files.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Template};
use paceline_core::read_text_file;
use serde_json::{Map, Value};

use crate::TextError;
use crate::files::Files;
use crate::tojson::tojson;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// Instructions for one rendering: a second or so, and far more than the longest conversation takes.
const FUEL: u64 = 50_000_000;
/// Twice the largest body.
const MAX_PROMPT_BYTES: usize = 32 << 20;

pub struct Templates {
    environment: Environment<'static>,
    default_source: Option<String>,
    tool_use_source: Option<String>,
}

impl Templates {
    /// `chosen` is a file or a template, and replaces the model's own.
    pub fn new(files: &Files, chosen: Option<&str>) -> Result<Self> {
        let (origin, sources) = find_sources(files, chosen)?;
        let mut environment = environment()?;
        let (mut default_source, mut tool_use_source) = (None, None);
        for (name, source) in sources.into_iter().filter(|(name, _)| name == DEFAULT || name == TOOL_USE) {
            let added = environment.add_template_owned(name.clone(), without_generation_tags(&source));
            added.with_context(|| format!("the chat template in {origin} cannot be parsed"))?;
            *(if name == DEFAULT { &mut default_source } else { &mut tool_use_source }) = Some(source);
        }
        Ok(Self { environment, default_source, tool_use_source })
    }

    pub fn default_source(&self) -> Option<&str> {
        self.default_source.as_deref()
    }

    /// The template for requests with tools.
    pub fn source_for_tools(&self) -> &str {
        self.tool_use_source.as_deref().or(self.default_source()).unwrap_or_default()
    }

    /// Whether the model's own templates tell it of a request's tools.
    pub fn describe_tools(&self) -> bool {
        // The analysis misses the read in `set tools = tools or []`.
        let reads_tools = |template: Template| {
            template.undeclared_variables(false).contains("tools") || template.source().contains("set tools")
        };
        self.tool_use_source.is_some() || self.environment.get_template(DEFAULT).is_ok_and(reads_tools)
    }

    pub fn render(&self, variables: &Map<String, Value>, has_tools: bool) -> Result<String, TextError> {
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| has_tools);
        let Some(template) = for_tools.or_else(|| self.environment.get_template(DEFAULT).ok()) else {
            let message =
                "this model has no chat template; use /v1/completions, or start the server with --chat-template";
            return Err(TextError::Invalid(message.into()));
        };
        let mut prompt = Bounded::default();
        match template.render_captured_to(Serde(variables), &mut prompt) {
            Ok(_) => Ok(String::from_utf8_lossy(&prompt.bytes).into_owned()),
            Err(_) if prompt.is_full => {
                Err(TextError::Invalid(format!("the chat template wrote more than {} MiB", MAX_PROMPT_BYTES >> 20)))
            }
            Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                Err(TextError::Invalid(format!("the chat template took more than its limit of {FUEL} instructions")))
            }
            Err(error) => Err(TextError::Invalid(format!("the chat template failed: {error}"))),
        }
    }
}

#[derive(Default)]
struct Bounded {
    bytes: Vec<u8>,
    is_full: bool,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.is_full = self.bytes.len() + bytes.len() > MAX_PROMPT_BYTES;
        if self.is_full { Err(io::ErrorKind::FileTooLarge.into()) } else { self.bytes.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where the templates come from, and each one's name and source.
fn find_sources(files: &Files, chosen: Option<&str>) -> Result<(String, Vec<(String, String)>)> {
    let from_file = |path: &Path| Ok((path.display().to_string(), vec![(DEFAULT.into(), read_text_file(path)?)]));
    let own_file = files.folder.join("chat_template.jinja");
    match chosen {
        Some(path) if Path::new(path).is_file() => from_file(Path::new(path)),
        Some(source) => {
            ensure!(
                source.contains("{{") || source.contains("{%"),
                "--chat-template {source:?} is neither a file nor a template"
            );
            Ok(("--chat-template".into(), vec![(DEFAULT.into(), source.into())]))
        }
        None if own_file.exists() => from_file(&own_file),
        None => {
            let (file, entry) = match &files.chat_template["chat_template"] {
                Value::Null => ("tokenizer_config.json", &files.tokenizer_config["chat_template"]),
                entry => ("chat_template.json", entry),
            };
            let origin = files.folder.join(file).display().to_string();
            let sources = named_sources(entry).with_context(|| format!("cannot use {origin}"))?;
            Ok((origin, sources))
        }
    }
}

fn named_sources(entry: &Value) -> Result<Vec<(String, String)>> {
    let named = |item: &Value| Some((item["name"].as_str()?.to_owned(), item["template"].as_str()?.to_owned()));
    match entry {
        Value::Null => Ok(Vec::new()),
        Value::String(source) => Ok(vec![(DEFAULT.into(), source.clone())]),
        Value::Array(items) => {
            items.iter().map(named).collect::<Option<_>>().context("a chat_template lacks `name` or `template`")
        }
        _ => bail!("chat_template is neither a string nor a list"),
    }
}

fn environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| {
        Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| {
        let now = jiff::fmt::strtime::format(format, &jiff::Zoned::now());
        now.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    Ok(environment)
}

/// `{% generation %}` only marks the assistant's text for training. It becomes a block that does
/// nothing, so that the whitespace around it is treated the same.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, piece)| {
        let tag = piece.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}
