//! Reads model files, templates and other text files.

use std::borrow::Cow;
use std::io;
use std::path::Path;

/// Reads a file that is in UTF-8, or in UTF-16 with a byte order mark. Any line ending becomes `\n`.
/// Malformed bytes are an error, and errors name the file.
pub fn read_text_file(path: &Path) -> io::Result<String> {
    let named = |error: io::Error| io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()));
    std::fs::read(path).and_then(|bytes| decode(&bytes)).map_err(named)
}

/// Turns `\r\n` and `\r` into `\n`.
pub fn normalize_line_endings(text: &str) -> Cow<'_, str> {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n").into() } else { text.into() }
}

fn decode(bytes: &[u8]) -> io::Result<String> {
    // `decode` switches to UTF-16 by itself if the byte order mark says so.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is neither UTF-8 nor UTF-16 text"));
    }
    Ok(normalize_line_endings(&text).into_owned())
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn byte_order_marks_choose_the_encoding() {
        for bytes in [&b"\xC3\xA9"[..], b"\xEF\xBB\xBF\xC3\xA9", b"\xFF\xFE\xE9\0", b"\xFE\xFF\0\xE9"] {
            assert_eq!(decode(bytes).unwrap(), "é");
        }
    }

    #[test]
    fn malformed_bytes_are_an_error() {
        for bytes in [&b"caf\xE9"[..], b"\xEF\xBB\xBF\xC3", b"\xFF\xFE\0\xD8a\0", b"\xFF\xFEa\0b"] {
            assert!(decode(bytes).is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn every_line_ending_becomes_a_line_feed() {
        assert_eq!(decode(b"a\r\nb\rc\n\r\n").unwrap(), "a\nb\nc\n\n");
    }
}
