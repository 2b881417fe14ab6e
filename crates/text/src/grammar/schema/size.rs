//! Limits on the size of schemas.

use serde_json::Value;

/// For all of a request's schemas together, or its choices.
const MAX_BYTES: usize = 1 << 20;
const MAX_SCHEMA_VALUES: usize = 50_000;
const MAX_SCHEMA_DEPTH: usize = 64;

#[derive(Default)]
pub struct Size {
    bytes: usize,
    values: usize,
}

impl Size {
    pub fn add(&mut self, value: &Value) -> Result<(), String> {
        self.add_at(value, 0)
    }

    fn add_at(&mut self, value: &Value, depth: usize) -> Result<(), String> {
        self.values += 1;
        match value {
            _ if depth > MAX_SCHEMA_DEPTH => {
                return Err(format!("it is nested more than {MAX_SCHEMA_DEPTH} levels deep"));
            }
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().try_for_each(|item| self.add_at(item, depth + 1))?,
            Value::Object(fields) => {
                self.bytes += fields.keys().map(String::len).sum::<usize>();
                fields.values().try_for_each(|field| self.add_at(field, depth + 1))?;
            }
            _ => {}
        }
        match self.values > MAX_SCHEMA_VALUES || self.bytes > MAX_BYTES {
            true => {
                Err(format!("it is too large; the limits are {MAX_SCHEMA_VALUES} values and {MAX_BYTES} bytes of text"))
            }
            false => Ok(()),
        }
    }
}
