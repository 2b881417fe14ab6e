//! The bytes that one token stands for. The library decodes only to text, which loses parts of characters.

use serde_json::Value;
use tokenizers::Decoder;

#[derive(Clone, Copy, Debug)]
pub enum Spelling {
    /// Each byte is written as one printable character, as in GPT-2.
    ByteLevel,
    /// Tokens are text. With `byte_fallback`, `<0x41>` stands for a byte, as in SentencePiece.
    Text { byte_fallback: bool },
}

impl Spelling {
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Self {
        let decoder = serde_json::to_value(tokenizer.get_decoder()).unwrap_or_default();
        if has_stage(&decoder, "ByteLevel") {
            Self::ByteLevel
        } else {
            Self::Text { byte_fallback: has_stage(&decoder, "ByteFallback") }
        }
    }

    /// `name` is the token as the vocabulary spells it.
    pub fn bytes(self, name: String, tokenizer: &tokenizers::Tokenizer) -> Vec<u8> {
        match self {
            // An added token can be plain text, with characters that stand for no byte.
            Self::ByteLevel => name.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| name.into_bytes()),
            Self::Text { byte_fallback } => match fallback_byte(&name).filter(|_| byte_fallback) {
                Some(byte) => vec![byte],
                None => in_context(name, tokenizer).into_bytes(),
            },
        }
    }
}

fn has_stage(decoder: &Value, kind: &str) -> bool {
    decoder["type"] == kind
        || decoder["decoders"].as_array().is_some_and(|all| all.iter().any(|one| has_stage(one, kind)))
}

/// Printable Latin-1 stands for itself; the other 68 bytes are numbered in order from U+0100.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
}

fn fallback_byte(name: &str) -> Option<u8> {
    u8::from_str_radix(name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?, 16).ok()
}

/// Decodes after another token, since decoders drop the space before a text's first word.
fn in_context(name: String, tokenizer: &tokenizers::Tokenizer) -> String {
    const BEFORE: &str = "a";
    let Some(decoder) = tokenizer.get_decoder() else { return format!(" {name}") };
    let text = decoder.decode(vec![BEFORE.to_owned(), name]).unwrap_or_default();
    text.strip_prefix(BEFORE).unwrap_or(&text).to_owned()
}
