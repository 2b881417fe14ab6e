//! The keywords for arrays and objects.

use serde_json::Value;

use super::super::arrays::CONTAINED_WITHIN;
use super::super::rule::{Id, Kinds, Rule};
use super::Reader;

impl<'a> Reader<'a> {
    pub(super) fn prefix_items(&mut self, list: &'a Value, _: &'a Value) -> Result<Id, String> {
        let items = self.children(list)?;
        Ok(self.all(items.into_iter().enumerate().map(|(index, item)| Rule::Item(index, item))))
    }

    pub(super) fn items(&mut self, items: &'a Value, schema: &'a Value) -> Result<Id, String> {
        if items.is_array() {
            return self.prefix_items(items, schema);
        }
        let prefix = schema["prefixItems"].as_array().filter(|_| self.draft_has("prefixItems"));
        let items = self.child(items, "")?;
        Ok(self.add(Rule::ItemsFrom(prefix.map_or(0, Vec::len), items)))
    }

    pub(super) fn additional_items(&mut self, items: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let Some(prefix) = schema["items"].as_array() else { return Ok(Id::TRUE) };
        let items = self.child(items, "")?;
        Ok(self.add(Rule::ItemsFrom(prefix.len(), items)))
    }

    pub(super) fn unique_items(&mut self, unique: &'a Value, _: &'a Value) -> Result<Id, String> {
        let is_unique = unique.as_bool().ok_or_else(|| self.expected("true or false", unique))?;
        Ok(if is_unique { self.add(Rule::Unique) } else { Id::TRUE })
    }

    pub(super) fn contains(&mut self, wanted: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let wanted = self.child(wanted, "")?;
        let count = |keyword| schema.get(keyword).map(|count| self.count(count)).transpose();
        let mut least = count("minContains")?.unwrap_or(1);
        let most = count("maxContains")?;
        if self.draft < 2019 {
            least = least.max(1);
        }
        let not_array = !self.add(Rule::Kinds(Kinds::ARRAY));
        let none = self.add(Rule::ItemsFrom(0, !wanted));
        let wide = if least == 0 { Id::TRUE } else { self.add(Rule::Any(vec![not_array, !none])) };
        if least <= 1 && most.is_none() {
            return Ok(wide);
        }
        // The wanted items stand together.
        let longest = most.map_or(least, |most| most.min(least.saturating_add(CONTAINED_WITHIN as u64)));
        let mut runs = vec![not_array];
        for length in (least..=longest).map(|length| length as usize) {
            for start in 0..if length == 0 { 1 } else { CONTAINED_WITHIN } {
                self.work.spend(length.saturating_mul(32))?;
                let end = start + length;
                let mut rules = vec![Rule::Kinds(Kinds::ARRAY), Rule::MinSize(Kinds::ARRAY, end as u64)];
                rules.extend((start..end).map(|index| Rule::Item(index, wanted)));
                if most.is_some() {
                    rules.extend((0..start).map(|index| Rule::Item(index, !wanted)));
                    rules.push(Rule::ItemsFrom(end, !wanted));
                }
                runs.push(self.all(rules));
            }
        }
        let narrow = self.add(Rule::Any(runs));
        Ok(self.add(Rule::Between { narrow, wide }))
    }

    pub(super) fn properties(&mut self, properties: &'a Value, _: &'a Value) -> Result<Id, String> {
        let mut rules = vec![Rule::Listed];
        for (name, schema) in self.map(properties)? {
            rules.push(Rule::Property(name.as_str().into(), self.child(schema, name)?));
        }
        Ok(self.all(rules))
    }

    pub(super) fn required(&mut self, names: &'a Value, _: &'a Value) -> Result<Id, String> {
        // Schemas written by hand often keep draft 3's flag on a property.
        if names.is_boolean() {
            return Ok(Id::TRUE);
        }
        let rules = self.list(names)?.iter().map(|name| Ok(Rule::Required(self.text(name)?.into())));
        let rules = rules.collect::<Result<Vec<_>, String>>()?;
        Ok(self.all(rules))
    }

    pub(super) fn pattern_properties(&mut self, patterns: &'a Value, _: &'a Value) -> Result<Id, String> {
        let mut rules = Vec::new();
        for (pattern, schema) in self.map(patterns)? {
            rules.push(Rule::Members { keys: self.pattern(pattern)?, values: self.child(schema, pattern)? });
        }
        Ok(self.all(rules))
    }

    pub(super) fn additional_properties(&mut self, values: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let rule = Rule::Members { keys: self.keys_beyond(&[schema])?, values: self.child(values, "")? };
        Ok(self.add(rule))
    }

    /// The keys that none of `schemas` lists or has a pattern for.
    pub(super) fn keys_beyond(&mut self, schemas: &[&'a Value]) -> Result<Id, String> {
        let keys = |keyword| schemas.iter().filter_map(move |schema| schema[keyword].as_object()?.keys().into());
        keys("properties").flatten().try_for_each(|name: &String| self.work.spend(16 + name.len()))?;
        let mut parts = vec![!self.add(Rule::values(keys("properties").flatten().cloned().map(Value::from)))];
        for pattern in keys("patternProperties").flatten() {
            parts.push(!self.pattern(pattern)?);
        }
        Ok(self.add(Rule::All(parts)))
    }

    pub(super) fn property_names(&mut self, names: &'a Value, _: &'a Value) -> Result<Id, String> {
        let keys = !self.child(names, "")?;
        Ok(self.add(Rule::Members { keys, values: Id::FALSE }))
    }

    pub(super) fn dependencies(&mut self, dependencies: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let object = self.add(Rule::Kinds(Kinds::OBJECT));
        let mut parts = Vec::new();
        for (name, then) in self.map(dependencies)? {
            let then = if then.is_array() { self.required(then, schema)? } else { self.child(then, name)? };
            let present = self.add(Rule::Required(name.as_str().into()));
            let met = self.add(Rule::All(vec![object, present, then]));
            parts.push(self.add(Rule::Any(vec![!object, met, !present])));
        }
        Ok(self.add(Rule::All(parts)))
    }
}
