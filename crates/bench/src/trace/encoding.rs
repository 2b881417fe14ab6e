//! Decodes a trace, which a spreadsheet may have saved in any encoding.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{BIG5, Encoding, WINDOWS_1252};

/// How much the detector reads past the first non-ASCII byte. It is too slow for the whole of a large dataset.
const SAMPLE_BYTES: usize = 256 << 10;
/// The detector takes its prior as a top-level domain. A table of numbers has few letters to judge by, and the names
/// and months that a trace may use are all Western European.
const WESTERN_EUROPE: &[u8] = b"uk";

/// A byte order mark overrides the detector's guess.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let sample_len = bytes.len().min(Encoding::ascii_valid_up_to(bytes) + SAMPLE_BYTES);
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes[..sample_len], sample_len == bytes.len());
    let guess = detector.guess(Some(WESTERN_EUROPE), Utf8Detection::Allow);
    // It mistakes a column of `µs`, or of `p. m.` with a no-break space, for Big5, which would change the times.
    let encoding = if guess == BIG5 { WINDOWS_1252 } else { guess };
    encoding.decode(bytes).0
}
