//! Writes a request's structured output and tool calls as one grammar, in llguidance's Lark.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::ModelText;
use crate::grammar::{GrammarSource, Source, literal, schema};
use crate::tools::{CallGrammar, CallRules};

/// For a regular expression or a grammar.
const MAX_PATTERN_BYTES: usize = 64 << 10;

/// What an answer must look like.
#[derive(Clone, Debug)]
pub enum StructuredOutput {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    Lark(String),
}

impl ModelText {
    /// A grammar for a reply that is an `answer`, or is `calls`. An error says why it cannot be used.
    pub fn write_grammar(
        &self,
        answer: Option<StructuredOutput>,
        calls: Option<&CallRules>,
    ) -> Result<GrammarSource, String> {
        let mut source = Source::default();
        let mut starts = Vec::new();
        if let Some(calls) = calls {
            let body = calls.format.write_grammar(&mut CallGrammar {
                source: &mut source,
                tokenizer: &self.tokenizer,
                tools: &calls.tools,
                separator: calls.parallel.then(|| self.tools.separator()),
                allows_text: calls.allows_text,
            })?;
            source.rule("calls", &body);
            starts.push("calls".into());
        }
        if let Some(answer) = answer {
            starts.push(write_answer(answer, &mut source)?);
        }
        source.rule("start", &starts.join(" | "));
        Ok(GrammarSource(source.finish()))
    }
}

fn write_answer(shape: StructuredOutput, source: &mut Source) -> Result<String, String> {
    let lark = match shape {
        StructuredOutput::Json(schema) => {
            let schema = schema::for_answer(&schema, &mut source.size)?;
            return source.json(schema);
        }
        StructuredOutput::Regex(text) | StructuredOutput::Lark(text) if text.len() > MAX_PATTERN_BYTES => {
            return Err(format!("it is too large, with {} bytes; the limit is {MAX_PATTERN_BYTES}", text.len()));
        }
        StructuredOutput::Regex(pattern) => format!("start: /{}/", regex_to_lark(&pattern, "dw")),
        StructuredOutput::Choice(choices) => {
            source.size.add(&json!(choices))?;
            format!(
                "start: CHOICE\nCHOICE: {}",
                choices.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | ")
            )
        }
        StructuredOutput::Lark(text)
            if text.lines().any(|line| line.replace([' ', '\t'], "").starts_with("root::=")) =>
        {
            return Err("it is in GBNF; write it in Lark, with a rule named `start`".into());
        }
        StructuredOutput::Lark(text) => text,
    };
    Ok(source.lark(lark))
}
