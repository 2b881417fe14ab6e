//! Splits PTX into words and punctuation.

use crate::Result;

#[derive(Clone)]
pub struct Lexer<'a> {
    rest: &'a str,
    /// The line of the token that was taken last.
    pub line: u32,
}

/// Dots belong to words, so an opcode with its modifiers is one token.
fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.')
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, line: u32) -> Self {
        Self { rest: text, line }
    }

    pub fn remaining(&self) -> &'a str {
        self.rest
    }

    fn advance(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    pub fn skip_line(&mut self) {
        self.advance(self.rest.find('\n').unwrap_or(self.rest.len()));
    }

    fn skip_blanks(&mut self) {
        loop {
            let len = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => self.rest.find("*/").map_or(self.rest.len(), |at| at + 2),
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                _ => return,
            };
            self.line += self.advance(len).bytes().filter(|&byte| byte == b'\n').count() as u32;
        }
    }

    /// The next token, which is empty at the end.
    pub fn take(&mut self) -> &'a str {
        self.skip_blanks();
        let mut len = 0;
        loop {
            len += match &self.rest.as_bytes()[len..] {
                [byte, ..] if is_word(*byte) => 1,
                [b':', b':', ..] => 2,
                _ => break,
            };
        }
        if self.rest.starts_with('"') {
            len = self.rest[1..].find('"').map_or(self.rest.len(), |at| at + 2);
        }
        self.advance(len.max(self.rest.chars().next().map_or(0, char::len_utf8)))
    }

    pub fn peek(&self) -> &'a str {
        self.clone().take()
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.take() == token
    }

    pub fn expect(&mut self, token: &str) -> Result {
        let found = self.take();
        ensure!(found == token, InvalidPtx, "syntax error: expected `{token}`, found `{found}`");
        Ok(())
    }

    pub fn skip_past(&mut self, token: &str) {
        while ![token, ""].contains(&self.take()) {}
    }

    pub fn integer(&mut self) -> Result<u64> {
        let negative = self.eat("-");
        let token = self.take();
        let digits = token.trim_end_matches('U');
        let value = match digits.as_bytes() {
            [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
            [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2),
            [b'0', ..] => u64::from_str_radix(digits, 8),
            _ => digits.parse(),
        };
        let value = value.map_err(|_| error!(InvalidPtx, "syntax error: expected an integer, found `{token}`"))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// One or more items with commas between them.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }
}
