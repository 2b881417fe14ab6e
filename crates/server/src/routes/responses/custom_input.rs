//! The text of a custom tool's input, from the JSON arguments that the model writes it in.

use serde_json::{Map, Value};

use super::tools::CUSTOM_INPUT;

/// Follows arguments as they grow.
#[derive(Default)]
pub struct CustomInput {
    /// The bytes of the arguments that have been read, once the input has begun.
    read: Option<usize>,
}

impl CustomInput {
    /// The whole input. Arguments of another shape are passed on as they are, for the client to refuse.
    pub fn of(arguments: &str) -> String {
        let mut input = Self::default();
        let text = input.more(arguments);
        if input.has_begun() {
            return text;
        }
        let fields: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
        let only = fields.values().next().filter(|_| fields.len() == 1);
        fields.get(CUSTOM_INPUT).or(only).and_then(Value::as_str).unwrap_or(arguments).to_owned()
    }

    pub fn has_begun(&self) -> bool {
        self.read.is_some()
    }

    /// What `arguments` adds to the input since the last call.
    pub fn more(&mut self, arguments: &str) -> String {
        let mut text = String::new();
        self.read = self.read.or_else(|| start_of_input(arguments));
        let Some(read) = &mut self.read else { return text };
        loop {
            let rest = &arguments[*read..];
            let plain = rest.find(['"', '\\']).unwrap_or(rest.len());
            text += &rest[..plain];
            *read += plain;
            let Some((letter, length)) = unescape(&rest[plain..]) else { return text };
            text.push(letter);
            *read += length;
        }
    }
}

fn start_of_input(arguments: &str) -> Option<usize> {
    let pieces = ["{", "\"", CUSTOM_INPUT, "\"", ":", "\""];
    let rest = pieces.into_iter().try_fold(arguments, |rest, piece| rest.trim_start().strip_prefix(piece))?;
    Some(arguments.len() - rest.len())
}

/// The letter that `text` begins with as an escape, and the escape's length. `None` while that is not whole.
fn unescape(text: &str) -> Option<(char, usize)> {
    const PAIR_BYTES: usize = 12;
    text.starts_with('\\').then_some(())?;
    let read = |length| Some((serde_json::from_str(&format!("\"{}\"", text.get(..length)?)).ok()?, length));
    let half_of_pair = (text.len() >= PAIR_BYTES).then_some((char::REPLACEMENT_CHARACTER, PAIR_BYTES / 2));
    [2, PAIR_BYTES / 2, PAIR_BYTES].into_iter().find_map(read).or(half_of_pair)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_add_up_to_the_input() {
        let arguments = r#"{ "input": "a\n\"é\" \ud83e\udda9\\", "more": 1}"#;
        let mut input = CustomInput::default();
        let pieces = arguments.char_indices().map(|(end, _)| input.more(&arguments[..end]));
        assert_eq!(pieces.collect::<String>(), "a\n\"é\" 🦩\\");
        assert_eq!(CustomInput::of(arguments), "a\n\"é\" 🦩\\");
    }

    #[test]
    fn arguments_of_another_shape_are_not_lost() {
        assert_eq!(CustomInput::of(r#"{"patch": "a"}"#), "a");
        assert_eq!(CustomInput::of(r#"{"a": 1, "b": 2}"#), r#"{"a": 1, "b": 2}"#);
    }
}
