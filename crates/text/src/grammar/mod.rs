//! Replies that follow a grammar, by llguidance.

mod calls;
mod guide;
mod schema;
mod source;
mod vocabulary;
mod xml;

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use parking_lot::Mutex;
use serde_json::Value;

pub(crate) use self::guide::{Allowed, Guide};
use self::guide::{TimeCredit, Workers};
use crate::{CallRules, ModelText, Tokenizer};

const COMPILE_TIME: Duration = Duration::from_secs(5);
/// A compilation cannot be stopped. While this many run on past their time, no other begins.
const MAX_OVERDUE: usize = 2;
/// The compiler recurses for each property and each reference. Only the pages that it touches take memory.
const COMPILE_STACK_BYTES: usize = 256 << 20;
/// Each optional property of an object takes four.
const MAX_OPEN_WAYS: usize = 8200;
const TRIAL_TOKENS: usize = 3;
/// The most of the library's message that is passed on, since it may quote the whole grammar.
const MAX_CAUSE_BYTES: usize = 240;

/// What an answer must look like.
#[derive(Clone, Debug)]
pub enum Shape {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    Lark(String),
}

#[derive(Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("{0}")]
    Unusable(String),
    #[error("the server is busy with other requests' grammars; try again shortly")]
    Busy,
}

/// One request's compiled grammar.
pub struct Grammar {
    /// Its clones share what the lexer has learnt.
    start: Mutex<Matcher>,
    first: Allowed,
    credit: TimeCredit,
    workers: Workers,
    vocab_size: usize,
}

pub(crate) struct Compiler {
    factory: Arc<ParserFactory>,
    workers: Workers,
    overdue: Mutex<Vec<thread::JoinHandle<()>>>,
    vocab_size: usize,
}

impl ModelText {
    /// A grammar for a reply that is an `answer`, or is `calls`. `vocab_size` is the model's, and never changes.
    pub fn compile(
        &self,
        answer: Option<Shape>,
        calls: Option<&CallRules>,
        vocab_size: usize,
    ) -> Result<Arc<Grammar>, GrammarError> {
        let source = source::write(answer, calls, self).map_err(GrammarError::Unusable)?;
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer, vocab_size).map_err(cause));
        compiler.as_ref().map_err(|cause| GrammarError::Unusable(cause.clone()))?.compile(source).map(Arc::new)
    }
}

impl Compiler {
    fn new(tokenizer: &Arc<Tokenizer>, vocab_size: usize) -> anyhow::Result<Self> {
        let mut factory = ParserFactory::new_simple(&vocabulary::environment(tokenizer, vocab_size))?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.max_items_in_row) = (false, MAX_OPEN_WAYS);
        Ok(Self { factory: Arc::new(factory), workers: Workers::start()?, overdue: Mutex::default(), vocab_size })
    }

    fn compile(&self, source: TopLevelGrammar) -> Result<Grammar, GrammarError> {
        let mut overdue = self.overdue.lock();
        overdue.retain(|thread| !thread.is_finished());
        if overdue.len() >= MAX_OVERDUE {
            return Err(GrammarError::Busy);
        }
        drop(overdue);

        let (factory, vocab_size, (sender, receiver)) = (Arc::clone(&self.factory), self.vocab_size, mpsc::channel());
        let compile = move || {
            let mut matcher = Matcher::new(Ok(factory.create_parser(source)?));
            let first = Allowed::after(&mut matcher, vocab_size)?;
            try_out(matcher.clone(), first.clone(), vocab_size)?;
            Ok((matcher, first))
        };
        let builder = thread::Builder::new().name("grammar".into()).stack_size(COMPILE_STACK_BYTES);
        let thread =
            builder.spawn(move || _ = sender.send(compile().map_err(cause))).map_err(|_| GrammarError::Busy)?;
        let Ok(compiled) = receiver.recv_timeout(COMPILE_TIME) else {
            self.overdue.lock().push(thread);
            return Err(GrammarError::Unusable(format!("it is too complex to compile in {COMPILE_TIME:?}")));
        };
        let (start, first) = compiled.map_err(GrammarError::Unusable)?;
        let (credit, workers) = (TimeCredit::default(), self.workers.clone());
        Ok(Grammar { start: Mutex::new(start), first, credit, workers, vocab_size })
    }
}

/// Takes a few steps, so that most grammars that would fail during a reply are refused before it.
fn try_out(mut matcher: Matcher, mut allowed: Allowed, vocab_size: usize) -> anyhow::Result<()> {
    for _ in 0..TRIAL_TOKENS {
        let Some(index) = allowed.words.iter().position(|&word| word != 0) else { break };
        matcher.consume_token(32 * index as u32 + allowed.words[index].trailing_zeros())?;
        allowed = Allowed::after(&mut matcher, vocab_size)?;
    }
    Ok(())
}

/// The library's message on one line, without its advice, which clients cannot follow.
fn cause(error: anyhow::Error) -> String {
    let message = error.to_string().replace("NoExtensionBias", "no text matches it");
    let is_limit =
        ["too many", "Too many", "items; max is", "fuel exhausted"].iter().any(|sign| message.contains(sign));
    let message = if is_limit { format!("it is too complex: {message}") } else { message };
    let noise = ["<non-verbose/>", "<backtrace>", ". Enable '", "; consider ", "; try "];
    let end = noise.iter().filter_map(|noise| message.find(noise)).min().unwrap_or(message.len());
    let line = message[..end].split_whitespace().collect::<Vec<_>>().join(" ");
    if line.len() <= MAX_CAUSE_BYTES {
        return line;
    }
    // The cause may stand before or after what is quoted.
    let half = MAX_CAUSE_BYTES / 2;
    format!("{}…{}", &line[..line.floor_char_boundary(half)], &line[line.ceil_char_boundary(line.len() - half)..])
}
