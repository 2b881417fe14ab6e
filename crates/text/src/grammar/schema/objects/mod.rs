//! Objects, as a goal for each listed key and for each family of other keys.

mod counts;
mod unlisted;

use std::collections::HashSet;
use std::rc::Rc;

use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use super::Rewriter;
use super::cases::Case;
use super::rule::{Goal, Id, Kinds, Rule, extend};
use super::strings::ANY_KEY;

/// Each takes four of the parser's items, which `MAX_EARLEY_ITEMS` limits.
const MAX_OPTIONAL: usize = 2000;

#[derive(Default)]
pub struct Property {
    goal: Goal,
    is_required: bool,
}

#[derive(Default)]
pub struct Members {
    pub listed: IndexMap<Rc<str>, Property>,
    /// The `keys` and `values` of each `Rule::Members`.
    families: Vec<(Id, Id)>,
    /// The schema's `properties`, if it has any.
    listing: Option<Id>,
}

/// An object as llguidance takes it, but for the number of its keys.
#[derive(Clone, Default)]
struct Object {
    /// A key that must not be there has `false`.
    properties: Map<String, Value>,
    required: Vec<String>,
    /// The schemas of other keys, by patterns that share no key.
    unlisted: Map<String, Value>,
}

impl Object {
    fn optional(&self) -> Vec<&String> {
        let required: HashSet<&String> = self.required.iter().collect();
        let is_optional = |(name, schema): &(&String, &Value)| **schema != false && !required.contains(name);
        self.properties.iter().filter(is_optional).map(|(name, _)| name).collect()
    }

    fn into_schema(mut self) -> Value {
        if self.unlisted.is_empty() {
            self.properties.retain(|_, schema| *schema != false);
        }
        // Beside listed keys, llguidance's additional keys may spell a listed one with escapes, and give it any value.
        let additional = self.properties.is_empty().then(|| self.unlisted.shift_remove(ANY_KEY));
        let mut schema = json!({"type": "object"});
        schema["properties"] = self.properties.into();
        schema["required"] = self.required.into();
        schema["additionalProperties"] = additional.flatten().unwrap_or(false.into());
        if !self.unlisted.is_empty() {
            schema["patternProperties"] = self.unlisted.into();
        }
        schema
    }
}

impl Rewriter<'_> {
    /// The goals are not yet those of the families that the keys belong to.
    pub(super) fn members(&mut self, case: &Case) -> Result<Members, String> {
        let mut members = Members::default();
        let facts = self.facts(case, Kinds::OBJECT)?;
        // Keys come in the order of `properties`, wherever `required` stands.
        for (id, rule) in &facts {
            if let Rule::Property(name, values) = &**rule {
                self.work.spend_on(name)?;
                let property = members.listed.entry(Rc::clone(name)).or_default();
                self.work.spend(2 + property.goal.len() / 16)?;
                extend(&mut property.goal, values.negated_if(!id.is_positive()));
                property.is_required |= !id.is_positive();
            }
        }
        for (id, rule) in facts {
            match &*rule {
                Rule::Required(name) => {
                    self.work.spend_on(name)?;
                    let property = members.listed.entry(Rc::clone(name)).or_default();
                    match id.is_positive() {
                        true => property.is_required = true,
                        false => extend(&mut property.goal, Id::FALSE),
                    }
                }
                Rule::Members { keys, values } => members.families.push((*keys, *values)),
                Rule::Listed => members.listing = members.listing.or(Some(id)),
                _ => {}
            }
        }
        Ok(members)
    }

    fn goal_of(&mut self, members: &Members, name: &str) -> Result<Goal, String> {
        let mut goal = members.listed[name].goal.clone();
        let key = Value::from(name);
        for &(keys, values) in &members.families {
            if !self.holds(!keys, &key)? {
                extend(&mut goal, values);
            }
        }
        Ok(goal)
    }

    pub(super) fn required_goals(&mut self, case: &Case) -> Result<Vec<(Rc<str>, Goal)>, String> {
        let members = self.members(case)?;
        let required = members.listed.iter().filter(|(_, property)| property.is_required);
        required.map(|(name, _)| Ok((Rc::clone(name), self.goal_of(&members, name)?))).collect()
    }

    pub(super) fn may_be_object(&mut self, case: &Case) -> Result<bool, String> {
        let required = self.required_goals(case)?;
        let mut sizes = self.sizes(case, Kinds::OBJECT)?;
        for (_, goal) in &required {
            if !self.may_be_met(goal)? {
                return Ok(false);
            }
        }
        sizes.least = sizes.least.max(required.len() as u64);
        Ok(!sizes.is_empty())
    }

    pub(super) fn write_objects(&mut self, case: &Case) -> Result<Vec<Value>, String> {
        let mut members = self.members(case)?;
        let sizes = self.sizes(case, Kinds::OBJECT)?;
        let mut object = Object { unlisted: self.write_unlisted(&mut members, sizes)?, ..Default::default() };
        for (name, property) in &members.listed {
            let goal = self.goal_of(&members, name)?;
            match self.write(&goal)? {
                None if property.is_required => return Ok(Vec::new()),
                schema => _ = object.properties.insert(name.to_string(), schema.unwrap_or(false.into())),
            }
            if property.is_required {
                object.required.push(name.to_string());
            }
        }
        let optional = object.optional().len();
        if optional > MAX_OPTIONAL {
            let place = self.rules.place(members.listing.or(case.facts.first().copied()).unwrap_or(Id::TRUE));
            return Err(format!("{place} has {optional} optional properties; the limit is {MAX_OPTIONAL}"));
        }
        self.write_counted(object, sizes, case)
    }
}
