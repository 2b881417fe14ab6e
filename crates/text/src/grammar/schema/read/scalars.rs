//! The keywords for types, constants, numbers and strings.

use serde_json::Value;

use super::super::bounds::{Bound, MAX_EXACT, Step};
use super::super::formats;
use super::super::pattern::Pattern;
use super::super::rule::{Id, Kinds, Rule};
use super::Reader;

impl<'a> Reader<'a> {
    pub(super) fn types(&mut self, types: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let names = types.as_array().map_or(std::slice::from_ref(types), Vec::as_slice);
        let mut kinds = Kinds::NONE;
        for name in names {
            let kind = match name.as_str() {
                Some("null") => Kinds::NULL,
                Some("boolean") => Kinds::BOOLEAN,
                Some("number" | "integer") => Kinds::NUMBER,
                Some("string") => Kinds::STRING,
                Some("array") => Kinds::ARRAY,
                Some("object") => Kinds::OBJECT,
                _ => return Err(self.expected("null, boolean, integer, number, string, array or object", name)),
            };
            kinds = kinds | kind;
        }
        let mut narrow = self.add(Rule::Kinds(kinds));
        if names.iter().any(|name| name == "integer") && names.iter().all(|name| name != "number") {
            let whole = self.add(Rule::MultipleOf(Step::ONE));
            narrow = self.add(Rule::All(vec![narrow, whole]));
        }
        // Only validators of OpenAPI 3.0 take null here.
        if schema["nullable"] == true {
            let null = self.add(Rule::Kinds(Kinds::NULL));
            let wide = self.add(Rule::Any(vec![narrow, null]));
            return Ok(self.add(Rule::Between { narrow, wide }));
        }
        Ok(narrow)
    }

    pub(super) fn constants(&mut self, values: &[Value]) -> Id {
        let (composite, scalar): (Vec<_>, Vec<_>) =
            values.iter().partition(|value| value.is_array() || value.is_object());
        let mut options: Vec<Id> = composite.into_iter().map(|value| self.composite_constant(value)).collect();
        if !scalar.is_empty() {
            options.insert(0, self.add(Rule::values(scalar.into_iter().cloned())));
        }
        if let [only] = options[..] { only } else { self.add(Rule::Any(options)) }
    }

    fn composite_constant(&mut self, value: &Value) -> Id {
        let mut rules = vec![Rule::Kinds(Kinds::of(value))];
        if let Value::Array(items) = value {
            let count = items.len() as u64;
            rules.extend([Rule::MinSize(Kinds::ARRAY, count), Rule::MaxSize(Kinds::ARRAY, count)]);
            for (index, item) in items.iter().enumerate() {
                rules.push(Rule::Item(index, self.constants(std::slice::from_ref(item))));
            }
        }
        if let Value::Object(fields) = value {
            for (name, field) in fields {
                rules.push(Rule::Property(name.as_str().into(), self.constants(std::slice::from_ref(field))));
                rules.push(Rule::Required(name.as_str().into()));
            }
            let listed = self.add(Rule::values(fields.keys().cloned().map(Value::from)));
            rules.push(Rule::Members { keys: !listed, values: Id::FALSE });
        }
        self.all(rules)
    }

    pub(super) fn bound(&mut self, value: &'a Value, schema: &'a Value) -> Result<Id, String> {
        // In draft 4, a flag beside a bound makes it exclusive.
        let (is_upper, is_exclusive) = match self.place.keyword {
            "minimum" => (false, schema["exclusiveMinimum"] == true),
            "maximum" => (true, schema["exclusiveMaximum"] == true),
            _ if value.is_boolean() => return Ok(Id::TRUE),
            keyword => (keyword == "exclusiveMaximum", true),
        };
        let value = value.as_f64().ok_or_else(|| self.expected("a number", value))?;
        let mut at = |value| self.add(Rule::Bound(Bound { value, is_upper, is_exclusive }));
        if value.abs() < MAX_EXACT {
            return Ok(at(value));
        }
        // It may have been rounded either way.
        let below = at(value.next_down());
        let above = at(value.next_up());
        let (narrow, wide) = if is_upper { (below, above) } else { (above, below) };
        Ok(self.add(Rule::Between { narrow, wide }))
    }

    pub(super) fn multiple_of(&mut self, value: &'a Value, _: &'a Value) -> Result<Id, String> {
        let step = value.as_f64().and_then(Step::new);
        let step = step.ok_or_else(|| self.expected("a number above 0, with at most 12 decimals", value))?;
        Ok(self.add(Rule::MultipleOf(step)))
    }

    /// A pattern that stands in many places, as a format's does, is read once.
    pub(super) fn pattern(&mut self, text: &str) -> Result<Id, String> {
        self.work.spend_on(text)?;
        if !self.patterns.contains_key(text) {
            let id = self.new_pattern(text)?;
            self.patterns.insert(text.into(), id);
        }
        Ok(self.patterns[text])
    }

    fn new_pattern(&mut self, text: &str) -> Result<Id, String> {
        let parts =
            Pattern::parse(text, self.work).map_err(|why| format!("{} cannot be enforced: {why}", self.place))?;
        let mut rules = vec![self.add(Rule::Kinds(Kinds::STRING))];
        for (pattern, is_negated) in parts {
            rules.push(self.add(Rule::Pattern(pattern)).negated_if(is_negated));
        }
        if let [_, only] = rules[..] {
            return Ok(only);
        }
        let options = vec![!rules[0], self.add(Rule::All(rules))];
        Ok(self.add(Rule::Any(options)))
    }

    pub(super) fn format(&mut self, name: &'a Value, _: &'a Value) -> Result<Id, String> {
        let Some(format) = formats::find(self.text(name)?) else { return Ok(Id::TRUE) };
        let pattern = self.pattern(&format!("^(?:{})$", format.pattern))?;
        let rule = self.add(Rule::Format(pattern, format.built_in));
        Ok(self.disputed(rule))
    }

    pub(super) fn all(&mut self, rules: impl IntoIterator<Item = Rule>) -> Id {
        let parts = rules.into_iter().map(|rule| self.add(rule)).collect();
        self.add(Rule::All(parts))
    }
}
