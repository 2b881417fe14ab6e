//! Arrays, as a goal for each of the first items and one for the rest.

use serde_json::{Value, json};

use super::Rewriter;
use super::cases::Case;
use super::facts::Sizes;
use super::rule::{Goal, Id, Kinds, Rule, extend};

/// An item that an array must contain starts at one of this many places.
pub const CONTAINED_WITHIN: usize = 8;

pub struct Items {
    pub first: Vec<Goal>,
    pub rest: Goal,
    pub sizes: Sizes,
    pub unique: Option<Id>,
}

impl Items {
    pub fn at(&self, index: usize) -> &Goal {
        self.first.get(index).unwrap_or(&self.rest)
    }
}

impl Rewriter<'_> {
    fn items(&mut self, case: &Case) -> Result<Items, String> {
        let facts = self.facts(case, Kinds::ARRAY)?;
        let sizes = self.sizes(case, Kinds::ARRAY)?;
        let ends = facts.iter().map(|(_, rule)| match **rule {
            Rule::Item(index, _) => index + 1,
            Rule::ItemsFrom(index, _) => index,
            _ => 0,
        });
        let first = vec![Goal::new(); ends.max().unwrap_or(0)];
        self.work.spend(first.len())?;
        let mut items = Items { first, rest: Goal::new(), sizes, unique: None };
        for (id, rule) in facts {
            match *rule {
                Rule::Item(index, item) => extend(&mut items.first[index], item.negated_if(!id.is_positive())),
                Rule::ItemsFrom(index, item) => {
                    self.work.spend((1 + items.first.len()) * (1 + items.rest.len() / 16))?;
                    items.first[index..].iter_mut().chain([&mut items.rest]).for_each(|goal| extend(goal, item));
                }
                Rule::Unique => items.unique = Some(id),
                _ => {}
            }
        }
        Ok(items)
    }

    pub(super) fn may_be_array(&mut self, case: &Case) -> Result<bool, String> {
        let items = self.items(case)?;
        for goal in items.first.iter().chain([&items.rest]).take(items.sizes.least as usize) {
            if !self.may_be_met(goal)? {
                return Ok(false);
            }
        }
        Ok(!items.sizes.is_empty())
    }

    pub(super) fn first_item(&mut self, case: &Case) -> Result<Goal, String> {
        Ok(self.items(case)?.at(0).clone())
    }

    pub(super) fn write_arrays(&mut self, case: &Case) -> Result<Vec<Value>, String> {
        let mut items = self.items(case)?;
        if let Some(unique) = items.unique.filter(|_| items.sizes.most.is_none_or(|most| most > 1)) {
            return self.write_unique(&items, unique);
        }
        let mut written = Vec::new();
        for goal in
            items.first.iter().chain([&items.rest]).take(items.sizes.most.map_or(usize::MAX, |most| most as usize))
        {
            match self.write(goal)? {
                Some(item) => written.push(item),
                None => break,
            }
        }
        let rest = if written.len() > items.first.len() { written.pop() } else { None };
        if rest.is_none() {
            items.sizes.limit(written.len() as u64);
        }
        Ok(array(written, rest, items.sizes).into_iter().collect())
    }
}

/// `None` if no size is left.
pub fn array(first: Vec<Value>, rest: Option<Value>, sizes: Sizes) -> Option<Value> {
    let mut schema = json!({"type": "array"});
    if !first.is_empty() {
        schema["prefixItems"] = first.into();
    }
    schema["items"] = rest.unwrap_or(false.into());
    sizes.write(&mut schema, "minItems", "maxItems");
    (!sizes.is_empty()).then_some(schema)
}
