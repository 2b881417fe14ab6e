//! The JSON of a call: where it ends, and what it says.

use std::collections::HashMap;

use serde_json::value::RawValue;

/// Follows the brackets and strings of an object, so that it is parsed only once, when it is whole.
#[derive(Clone, Copy, Debug, Default)]
pub struct ObjectScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

pub enum Scanned {
    More,
    Whole,
    /// The character has no place in JSON here.
    Foreign,
}

impl ObjectScanner {
    /// The first character is `{`.
    pub fn push(&mut self, letter: char) -> Scanned {
        match (self.in_string, letter) {
            (true, ..' ') => return Scanned::Foreign,
            (true, _) if self.escaped => self.escaped = false,
            (true, '\\') => self.escaped = true,
            (_, '"') => self.in_string = !self.in_string,
            (true, _) => {}
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') => self.depth -= 1,
            (false, _) if " \t\r\n,:+-.0123456789Etruefalsn".contains(letter) => {}
            (false, _) => return Scanned::Foreign,
        }
        if self.depth == 0 { Scanned::Whole } else { Scanned::More }
    }
}

/// The name in `{"name": …, "arguments": {…}}`, and the arguments as the model wrote them, if it wrote any.
pub fn name_and_arguments(json: &str) -> Option<(String, Option<String>)> {
    let fields: HashMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    let name = serde_json::from_str(fields.get("name")?.get()).ok()?;
    let Some(given) = fields.get("arguments").or(fields.get("parameters")).map(|arguments| arguments.get()) else {
        // Any other key might hold arguments, which would be lost.
        return fields.keys().all(|key| ["name", "id", "type"].contains(&key.as_str())).then_some((name, None));
    };
    // Some models write the object as a string, as the API does.
    let arguments = serde_json::from_str(given).unwrap_or_else(|_| given.to_owned());
    is_object(&arguments).then_some((name, Some(arguments)))
}

pub fn is_object(json: &str) -> bool {
    serde_json::from_str::<&RawValue>(json).is_ok_and(|value| value.get().starts_with('{'))
}
