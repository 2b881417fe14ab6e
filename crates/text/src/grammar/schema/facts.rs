//! Judges the facts of a case: which kinds and which constants they leave.

use std::rc::Rc;

use serde_json::Value;

use super::Rewriter;
use super::cases::Case;
use super::rule::{Id, Kinds, Rule};

/// The sizes that a string, an array or an object may have.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub least: u64,
    pub most: Option<u64>,
}

impl Sizes {
    pub fn has(self, size: u64) -> bool {
        size >= self.least && self.most.is_none_or(|most| size <= most)
    }

    pub fn is_empty(self) -> bool {
        !self.has(self.least)
    }

    pub fn limit(&mut self, most: u64) {
        self.most = Some(self.most.map_or(most, |known| known.min(most)));
    }

    pub fn write(self, schema: &mut Value, least_keyword: &str, most_keyword: &str) {
        if self.least > 0 {
            schema[least_keyword] = self.least.into();
        }
        // llguidance counts in 32 bits, and no reply gets that far.
        if let Some(most) = self.most.filter(|&most| most < i32::MAX as u64) {
            schema[most_keyword] = most.into();
        }
    }
}

impl Rewriter<'_> {
    /// Those that are about `kind`.
    pub(super) fn facts(&mut self, case: &Case, kind: Kinds) -> Result<Vec<(Id, Rc<Rule>)>, String> {
        self.work.spend(1 + case.facts.len())?;
        let facts = case.facts.iter().map(|&id| (id, self.rules.get(id)));
        Ok(facts.filter(|(_, rule)| rule.subject().has(kind)).collect())
    }

    /// The kinds that are not plainly ruled out.
    pub(super) fn possible_kinds(&mut self, case: &Case) -> Result<Kinds, String> {
        let mut kinds = Kinds::NONE;
        for kind in case.kinds.each() {
            let is_possible = match (self.constants(case, kind, 1)?, kind) {
                (Some(constants), _) => !constants.is_empty(),
                (None, Kinds::NUMBER) => self.may_be_number(case)?,
                (None, Kinds::ARRAY) => self.may_be_array(case)?,
                (None, Kinds::OBJECT) => self.may_be_object(case)?,
                (None, _) => !self.sizes(case, kind)?.is_empty(),
            };
            kinds = if is_possible { kinds | kind } else { kinds };
        }
        Ok(kinds)
    }

    /// Up to `most` of the case's values of this kind, if it names them one by one.
    pub(super) fn constants(&mut self, case: &Case, kind: Kinds, most: usize) -> Result<Option<Vec<Value>>, String> {
        let facts = self.facts(case, kind)?;
        let lists = facts.iter().filter_map(|(id, rule)| match &**rule {
            Rule::Values(values, _) if id.is_positive() => Some(values),
            _ => None,
        });
        let candidates: Box<dyn Iterator<Item = &Value>> = match (lists.min_by_key(|values| values.len()), kind) {
            (Some(values), _) => Box::new(values.iter()),
            (None, Kinds::NULL | Kinds::BOOLEAN) => {
                Box::new([&Value::Null, &Value::Bool(true), &Value::Bool(false)].into_iter())
            }
            (None, _) => return Ok(None),
        };
        let mut constants = Vec::new();
        for candidate in candidates {
            self.work.spend(1)?;
            if Kinds::of(candidate) == kind
                && self.count_holding(facts.iter().map(|fact| fact.0), candidate)? == facts.len()
            {
                constants.push(candidate.clone());
                if constants.len() == most {
                    break;
                }
            }
        }
        Ok(Some(constants))
    }

    pub(super) fn sizes(&mut self, case: &Case, kind: Kinds) -> Result<Sizes, String> {
        let mut sizes = Sizes { least: 0, most: None };
        for (id, rule) in self.facts(case, kind)? {
            match (&*rule, id.is_positive()) {
                (Rule::MinSize(_, 0), false) => return Ok(Sizes { least: 1, most: Some(0) }),
                (Rule::MinSize(_, size), false) => sizes.limit(size - 1),
                (Rule::MinSize(_, size), true) => sizes.least = sizes.least.max(*size),
                (Rule::MaxSize(_, size), true) => sizes.limit(*size),
                (Rule::MaxSize(_, size), false) => sizes.least = sizes.least.max(size.saturating_add(1)),
                (Rule::Item(index, _), false) => sizes.least = sizes.least.max(*index as u64 + 1),
                _ => {}
            }
        }
        Ok(sizes)
    }

    /// Whether a scalar surely follows `id`. Where validators differ, neither a rule nor its negation holds.
    pub(super) fn holds(&mut self, id: Id, value: &Value) -> Result<bool, String> {
        self.deeper(id, |this| {
            let rule = this.rules.get(id);
            let is_positive = id.is_positive();
            let text = value.as_str().unwrap_or_default();
            let number = value.as_f64().unwrap_or_default();
            this.work.spend_on(text)?;
            let is_followed = match &*rule {
                _ if !rule.subject().has(Kinds::of(value)) => true,
                Rule::All(parts) | Rule::Any(parts) => {
                    let count = this.count_holding(parts.iter().map(|part| part.negated_if(!is_positive)), value)?;
                    let needs_all = matches!(*rule, Rule::All(_)) == is_positive;
                    return Ok(if needs_all { count == parts.len() } else { count > 0 });
                }
                Rule::One(parts) => {
                    let met = this.count_holding(parts.iter().copied(), value)?;
                    let open = parts.len() - this.count_holding(parts.iter().map(|&part| !part), value)?;
                    return Ok(if is_positive { met == 1 && open == 1 } else { met > 1 || open == 0 });
                }
                Rule::Between { narrow, wide } => return this.holds(if is_positive { *narrow } else { !*wide }, value),
                Rule::Kinds(kinds) => kinds.has(Kinds::of(value)),
                Rule::Values(values, _) => values.contains(value),
                Rule::Bound(bound) => bound.allows(number),
                Rule::MultipleOf(step) => step.divides(number),
                Rule::MinSize(_, size) => text.chars().count() as u64 >= *size,
                Rule::MaxSize(_, size) => text.chars().count() as u64 <= *size,
                Rule::Pattern(_) => this.matches(id.negated_if(!is_positive), text)?,
                Rule::Format(pattern, None) => this.matches(*pattern, text)?,
                Rule::Format(_, Some(name)) => this.has_format(name, text)?,
                _ => unreachable!("the other rules are not about scalars"),
            };
            Ok(is_followed == is_positive)
        })
    }

    fn count_holding(&mut self, rules: impl Iterator<Item = Id>, value: &Value) -> Result<usize, String> {
        rules.map(|id| self.holds(id, value).map(usize::from)).sum()
    }
}
