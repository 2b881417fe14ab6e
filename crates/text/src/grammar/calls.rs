//! The rules of a grammar for tool calls, in each format.

use serde_json::Value;

use super::lark::{Source, literal};
use super::{schema, xml};
use crate::tools::xml::{FUNCTION_CLOSE, FUNCTION_OPEN};
use crate::tools::{HERMES_CLOSE, MISTRAL_ARGUMENTS};
use crate::{CallRules, Tokenizer, Tool, ToolFormat};

const ANY_TEXT: &str = "/(?s:.*)/";

pub struct CallGrammar<'a> {
    pub calls: &'a CallRules,
    pub tokenizer: &'a Tokenizer,
    pub separator: &'a str,
}

impl CallGrammar<'_> {
    /// Writes the rule `calls`.
    pub fn write(&self, source: &mut Source) -> Result<(), String> {
        let in_tool = |tool: &Tool, cause| format!("in the tool {:?}, {cause}", tool.name);
        let mut tools = Vec::new();
        for tool in self.calls.tools.iter() {
            tools.push(self.tool(tool, source).map_err(|cause| in_tool(tool, cause))?);
        }
        source.rule("tool", &tools.join(" | "));
        // The lexer never steps back, so the pieces are cut as it cuts the JSON of an answer that may stand here too.
        source.rule("object", &format!(r#""{{" {} ": " tool "}}""#, quoted("name")));
        if self.calls.amid_text {
            self.write_amid_text(source)
        } else {
            self.write_alone(source)
        }
        Ok(())
    }

    /// A tool's name, and its arguments.
    fn tool(&self, tool: &Tool, source: &mut Source) -> Result<String, String> {
        let format = self.calls.format;
        if format == ToolFormat::QwenXml {
            return Ok(format!("{} {}", literal(&format!("{}>\n", tool.name)), xml::parameters(tool, source)?));
        }
        let arguments = match tool.strict {
            true => schema::for_arguments(&tool.parameters, &mut source.size)?,
            false => schema::any_object(),
        };
        let arguments = source.json(arguments)?;
        Ok(match format {
            ToolFormat::MistralNamed => {
                format!("{} {} {arguments}", literal(&tool.name), self.marker(MISTRAL_ARGUMENTS))
            }
            _ => format!(r#"{} ", " {} ": " {arguments}"#, quoted(&tool.name), quoted(format.arguments_key())),
        })
    }

    fn write_alone(&self, source: &mut Source) {
        let open = self.marker(self.calls.format.opener());
        let (first, call, last) = match self.calls.format {
            ToolFormat::Hermes => {
                (String::new(), format!(r#"{open} "\n" object "\n" {}"#, self.marker(HERMES_CLOSE)), "")
            }
            ToolFormat::Llama => (String::new(), "object".into(), ""),
            ToolFormat::MistralList => (format!(r#"{open} " "? "[""#), "object".into(), r#""]""#),
            ToolFormat::MistralNamed => (String::new(), format!("{open} tool"), ""),
            ToolFormat::QwenXml => {
                (String::new(), format!(r#"{open} "\n" {} {}"#, literal(FUNCTION_OPEN), self.function()), "")
            }
        };
        source.rule("call", &call);
        source.rule("calls", &format!("{first} call {} {last}", self.more("call")));
    }

    /// Free text, in which whatever the parser would take for the start of a call must go on as one.
    fn write_amid_text(&self, source: &mut Source) {
        let format = self.calls.format;
        // Llama's calls need no marker at the start of a reply.
        let text = if format == ToolFormat::Llama { r"/(?s:.*)/ & ~/\s*\{(?s:.*)/" } else { ANY_TEXT };
        source.rule("TEXT", text);
        let mut text_up_to = |name: &str, marker: &str| {
            source.rule(&format!("{name}[lazy]"), &format!("TEXT {}", literal(marker)));
            match self.tokenizer.control_token(marker) {
                Some(_) => format!("({name} | TEXT? {})", self.marker(marker)),
                None => name.to_owned(),
            }
        };
        let opened = text_up_to("opened", format.opener());
        let calls = match format {
            ToolFormat::Hermes => format!(r#"({opened} "\n"? object "\n"? {})* TEXT?"#, self.marker(HERMES_CLOSE)),
            ToolFormat::Llama => format!("TEXT? | {opened}? object {}", self.more("object")),
            ToolFormat::MistralList => format!(r#"({opened} " "? "[" object {} "]")* TEXT?"#, self.more("object")),
            ToolFormat::MistralNamed => format!("({opened} tool)* TEXT?"),
            ToolFormat::QwenXml => {
                let bare = text_up_to("bare", FUNCTION_OPEN);
                format!(r#"(({opened} "\n"? {} | {bare}) {})* TEXT?"#, literal(FUNCTION_OPEN), self.function())
            }
        };
        source.rule("calls", &calls);
    }

    /// From a function's name to the end of its call.
    fn function(&self) -> String {
        format!(r#"tool {} "\n" {}"#, literal(FUNCTION_CLOSE), self.marker(HERMES_CLOSE))
    }

    fn more(&self, rule: &str) -> String {
        if self.calls.several { format!("({} {rule})*", literal(self.separator)) } else { String::new() }
    }

    fn marker(&self, text: &str) -> String {
        self.tokenizer.control_token(text).map_or_else(|| literal(text), |token| format!("<[{}]>", token.0))
    }
}

fn quoted(text: &str) -> String {
    literal(&Value::from(text).to_string())
}
