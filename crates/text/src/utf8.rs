/// Turns bytes into text as they come, and holds back a character until it is whole.
#[derive(Debug, Default)]
pub struct Utf8Stream {
    pending: Vec<u8>,
    /// How many of `pending` came before this stream's own bytes.
    inherited: usize,
}

impl Utf8Stream {
    /// A stream that can finish a character that `earlier` ends in the middle of.
    pub fn after(earlier: &[u8]) -> Self {
        let mut stream = Self::default();
        stream.push(earlier, &mut String::new());
        Self { inherited: stream.pending.len(), ..stream }
    }

    /// Appends to `text`, with U+FFFD for bytes of its own that form no character.
    pub fn push(&mut self, bytes: &[u8], text: &mut String) {
        let mut all = std::mem::take(&mut self.pending);
        all.extend(bytes);
        let mut read = 0;
        for chunk in all.utf8_chunks() {
            text.push_str(chunk.valid());
            read += chunk.valid().len() + chunk.invalid().len();
            let unfinished = str::from_utf8(chunk.invalid()).is_err_and(|error| error.error_len().is_none());
            if unfinished && read == all.len() {
                self.pending = chunk.invalid().to_vec();
            } else if !chunk.invalid().is_empty() && read > self.inherited {
                text.push(char::REPLACEMENT_CHARACTER);
            }
        }
        self.inherited = self.inherited.saturating_sub(all.len() - self.pending.len());
    }

    /// Ends the stream.
    pub fn flush(&mut self, text: &mut String) {
        if std::mem::take(self).has_own_pending() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
    }

    fn has_own_pending(&self) -> bool {
        self.pending.len() > self.inherited
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(earlier: &[u8], pieces: &[impl AsRef<[u8]>]) -> String {
        let mut stream = Utf8Stream::after(earlier);
        let mut text = String::new();
        pieces.iter().for_each(|piece| stream.push(piece.as_ref(), &mut text));
        stream.flush(&mut text);
        text
    }

    #[test]
    fn a_character_that_the_prompt_began_is_finished_or_dropped() {
        let (start, last) = "a🦩".as_bytes().split_at(4);
        assert_eq!(read(start, &[last, b"!"]), "🦩!");
        assert_eq!(read(start, &[b"!"]), "!");
        assert_eq!(read(start, &[b""]), "");
        assert_eq!(read(start, &[b"!\xFF"]), "!\u{FFFD}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_cut_gives_the_lossy_decoding_of_the_whole(
            pieces in prop::collection::vec(prop::collection::vec(prop::sample::select("a🦩é€".as_bytes()), 0..4), 0..12),
        ) {
            prop_assert_eq!(read(b"", &pieces), String::from_utf8_lossy(&pieces.concat()).into_owned());
        }
    }
}
