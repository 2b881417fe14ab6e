//! Looks for a marker such as `</think>` in text that comes a character at a time.

/// Holds back what may be the start of the marker, and the white space before it. A marker's first
/// character does not occur in it again, so a match that fails never hides the start of another.
#[derive(Debug, Default)]
pub struct MarkerScanner {
    held: String,
    /// Bytes of the marker that `held` ends with.
    matched: usize,
}

impl MarkerScanner {
    /// Appends to `text` what is no longer held. Returns whether `letter` completes `marker`; [`Self::take`] is due then.
    pub fn push(&mut self, letter: char, marker: &str, text: &mut String) -> bool {
        if self.has_begun() && !marker[self.matched..].starts_with(letter) {
            self.release(text);
        }
        self.held.push(letter);
        if marker[self.matched..].starts_with(letter) {
            self.matched += letter.len_utf8();
        } else if !letter.is_whitespace() {
            self.release(text);
        }
        self.matched == marker.len()
    }

    pub fn has_begun(&self) -> bool {
        self.matched > 0
    }

    pub fn release(&mut self, text: &mut String) {
        text.push_str(&self.held);
        self.held.clear();
        self.matched = 0;
    }

    pub fn take(&mut self) -> String {
        std::mem::take(self).held
    }
}

/// `text` in pieces of about `lengths` bytes, over and over.
#[cfg(test)]
pub fn cut<'a>(mut text: &'a str, lengths: &[usize]) -> impl Iterator<Item = &'a str> {
    lengths.iter().cycle().map_while(move |&length| {
        let piece;
        (piece, text) = text.split_at(text.ceil_char_boundary(length));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}
