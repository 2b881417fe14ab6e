//! `minProperties` and `maxProperties`, as a choice of the optional keys that are there.

use serde_json::Value;

use super::super::Rewriter;
use super::super::cases::Case;
use super::super::facts::Sizes;
use super::super::rule::{Id, Kinds, Rule};
use super::Object;

const MAX_CHOICES: usize = 256;

impl Rewriter<'_> {
    pub(super) fn write_counted(&mut self, object: Object, sizes: Sizes, case: &Case) -> Result<Vec<Value>, String> {
        let is_count =
            |id: &Id| matches!(*self.rules.get(*id), Rule::MinSize(Kinds::OBJECT, _) | Rule::MaxSize(Kinds::OBJECT, _));
        let Some(origin) = case.facts.iter().copied().find(is_count) else { return Ok(vec![object.into_schema()]) };
        let bytes = Value::from(object.properties.clone()).to_string().len()
            + Value::from(object.unlisted.clone()).to_string().len();
        let mut undecided = vec![object];
        let mut schemas = Vec::new();
        let mut needs_distinct_keys = false;
        while let Some(mut object) = undecided.pop() {
            self.work.spend_on_written(bytes / 2)?;
            let optional = object.optional();
            let required = object.required.len() as u64;
            let listed = required + optional.len() as u64;
            let is_open = !object.unlisted.is_empty();
            let is_bounded = sizes.most.is_some_and(|most| is_open || listed > most);
            if sizes.most.is_some_and(|most| required > most) {
                continue;
            }
            // A key that is not listed may be written twice, so only one of them counts.
            if listed + u64::from(is_open) < sizes.least {
                needs_distinct_keys |= is_open;
                continue;
            }
            if required >= sizes.least && !is_bounded {
                schemas.push(object.into_schema());
            } else if let Some(name) = optional.first().map(|name| name.to_string()) {
                let mut without = object.clone();
                without.properties[&name] = false.into();
                object.required.push(name);
                undecided.extend([without, object]);
            } else {
                let mut schema = object.into_schema();
                sizes.write(&mut schema, "minProperties", "maxProperties");
                schemas.push(schema);
            }
            if schemas.len() > MAX_CHOICES {
                return Err(
                    self.refusal(origin, &format!("it leaves over {MAX_CHOICES} choices of optional properties"))
                );
            }
        }
        match schemas.is_empty() && needs_distinct_keys {
            true => Err(self.refusal(origin, "a grammar cannot keep keys apart that the schema does not name")),
            false => Ok(schemas),
        }
    }
}
