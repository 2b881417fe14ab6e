//! Limits on a request's schemas together: their size, the work of rewriting them, and the size of the result.

use serde_json::Value;

const MAX_BYTES: usize = 1 << 20;
const MAX_VALUES: usize = 50_000;
const MAX_DEPTH: usize = 64;
/// A step is about one look-up in a table.
const MAX_STEPS: usize = 20_000_000;
const MAX_REWRITTEN_BYTES: usize = 4 << 20;
/// Parsed JSON takes many times the memory of its text.
const STEPS_FOR_WRITTEN_BYTE: usize = 4;

#[derive(Default)]
pub struct Size {
    bytes: usize,
    values: usize,
    rewritten_bytes: usize,
    pub(super) work: Work,
}

impl Size {
    pub fn add(&mut self, value: &Value) -> Result<(), String> {
        self.add_at(value, 0)
    }

    /// Counts text that goes to llguidance. A definition that is copied for several parameters counts each time.
    pub fn add_rewritten(&mut self, text: &str) -> Result<(), String> {
        self.rewritten_bytes += text.len();
        match self.rewritten_bytes > MAX_REWRITTEN_BYTES {
            true => Err(format!("it is too complex: rewritten, it has over {MAX_REWRITTEN_BYTES} bytes")),
            false => Ok(()),
        }
    }

    fn add_at(&mut self, value: &Value, depth: usize) -> Result<(), String> {
        self.values += 1;
        match value {
            _ if depth > MAX_DEPTH => return Err(format!("it is nested more than {MAX_DEPTH} levels deep")),
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().try_for_each(|item| self.add_at(item, depth + 1))?,
            Value::Object(fields) => {
                self.bytes += fields.keys().map(String::len).sum::<usize>();
                fields.values().try_for_each(|field| self.add_at(field, depth + 1))?;
            }
            _ => {}
        }
        match self.values > MAX_VALUES || self.bytes > MAX_BYTES {
            true => Err(format!("it is too large; the limits are {MAX_VALUES} values and {MAX_BYTES} bytes of text")),
            false => Ok(()),
        }
    }
}

#[derive(Default)]
pub struct Work {
    steps: usize,
}

impl Work {
    pub fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps = self.steps.saturating_add(steps);
        match self.steps > MAX_STEPS {
            true => Err(format!("it is too complex: rewriting it takes over {MAX_STEPS} steps")),
            false => Ok(()),
        }
    }

    /// For text that is hashed, compared or copied.
    pub fn spend_on(&mut self, text: &str) -> Result<(), String> {
        self.spend(1 + text.len() / 8)
    }

    pub fn spend_on_written(&mut self, bytes: usize) -> Result<(), String> {
        self.spend(STEPS_FOR_WRITTEN_BYTE * bytes)
    }
}
