//! Replies that follow a grammar, by llguidance.

mod guide;
mod lark;
pub(crate) mod schema;
mod vocabulary;
mod workers;

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use parking_lot::Mutex;

use self::guide::MaskTime;
pub(crate) use self::guide::{AllowedTokens, Guide};
pub(crate) use self::lark::{Source, literal};
use self::workers::Workers;
use crate::{Cancellation, ModelText, Tokenizer};

/// The compiler recurses for each property and each reference. Only the pages that it touches take memory.
pub const COMPILE_STACK_BYTES: usize = 256 << 20;
/// The parser keeps four items for each optional property of an object, and a schema may have 2,000.
const MAX_EARLEY_ITEMS: usize = 8200;
const TRIAL_TOKENS: usize = 3;
/// The most of the library's message that is passed on, since it may quote the whole grammar.
const MAX_CAUSE_BYTES: usize = 240;

/// A grammar that is written out, and not compiled yet.
pub struct GrammarSource(pub(crate) TopLevelGrammar);

/// One request's compiled grammar.
pub struct Grammar {
    /// Its clones share what the lexer has learnt.
    start: Mutex<Matcher>,
    first: AllowedTokens,
    mask_time: MaskTime,
    workers: Workers,
    /// Whose turn its masks take on the workers.
    client: Arc<str>,
    vocab_size: usize,
}

pub(crate) struct Compiler {
    factory: ParserFactory,
    workers: Workers,
    vocab_size: usize,
}

impl ModelText {
    /// This may take minutes, and needs [`COMPILE_STACK_BYTES`]. `vocab_size` is the model's, and never changes.
    pub fn compile_source(
        &self,
        source: GrammarSource,
        vocab_size: usize,
        client: Arc<str>,
    ) -> Result<Arc<Grammar>, String> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer, vocab_size).map_err(cause));
        compiler.as_ref().map_err(String::clone)?.compile(source.0, client).map(Arc::new).map_err(cause)
    }
}

impl Compiler {
    fn new(tokenizer: &Arc<Tokenizer>, vocab_size: usize) -> anyhow::Result<Self> {
        let mut factory = ParserFactory::new_simple(&vocabulary::environment(tokenizer, vocab_size))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = MAX_EARLEY_ITEMS;
        Ok(Self { factory, workers: Workers::start()?, vocab_size })
    }

    fn compile(&self, source: TopLevelGrammar, client: Arc<str>) -> anyhow::Result<Grammar> {
        let vocab_size = self.vocab_size;
        let mut matcher = Matcher::new(Ok(self.factory.create_parser(source)?));
        Cancellation::check()?;
        let first = AllowedTokens::after(&mut matcher, vocab_size)?;
        try_out(matcher.clone(), first.clone(), vocab_size)?;
        let workers = self.workers.clone();
        Ok(Grammar { start: Mutex::new(matcher), first, mask_time: MaskTime::default(), workers, client, vocab_size })
    }
}

/// Takes a few steps, so that most grammars that would fail during a reply are refused before it.
fn try_out(mut matcher: Matcher, mut allowed: AllowedTokens, vocab_size: usize) -> anyhow::Result<()> {
    for _ in 0..TRIAL_TOKENS {
        Cancellation::check()?;
        let Some(index) = allowed.words.iter().position(|&word| word != 0) else { break };
        matcher.consume_token(32 * index as u32 + allowed.words[index].trailing_zeros())?;
        allowed = AllowedTokens::after(&mut matcher, vocab_size)?;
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
