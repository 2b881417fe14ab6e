//! Makes a value break a schema, as `not`, `oneOf` and `else` ask. It is enough to break one of its rules.

use serde_json::Value;

use super::Rewriter;
use super::arrays::CONTAINED_WITHIN;
use super::cases::Case;
use super::rule::{Id, Kinds, Rule};

/// Once a goal has this many cases, each negation is met in one way only.
const ENOUGH_CASES: usize = 64;

impl Rewriter<'_> {
    /// `case` has one kind. Every way is sound, so the choice among them only decides which valid values are kept.
    pub(super) fn negate(&mut self, case: &Case, negation: Id, found: &mut Vec<Case>) -> Result<(), String> {
        let mut ways = Vec::new();
        self.gather_ways(case, negation, &mut ways)?;
        if let Some(best) = self.best_way(case, &ways)? {
            ways = vec![best];
        }
        let before = found.len();
        for way in ways {
            let next = match self.is_open_ended(way) {
                true => {
                    let mut next = self.with(case, &[])?;
                    next.unenforced = Some(way);
                    next
                }
                false => self.with(case, &[way])?,
            };
            self.solve(next, found)?;
            if found.len() > ENOUGH_CASES && found[before..].iter().any(|case| case.unenforced.is_none()) {
                break;
            }
        }
        Ok(())
    }

    /// That some key which is not listed breaks a rule.
    fn is_open_ended(&self, way: Id) -> bool {
        !way.is_positive() && matches!(*self.rules.get(way), Rule::Members { .. })
    }

    fn gather_ways(&mut self, case: &Case, way: Id, ways: &mut Vec<Id>) -> Result<(), String> {
        self.deeper(way, |this| {
            let rule = this.rules.get(way);
            match &*rule {
                _ if way.is_positive() => ways.push(way),
                _ if !rule.subject().has(case.kinds) => {}
                Rule::All(parts) => parts.iter().try_for_each(|&part| this.gather_ways(case, !part, ways))?,
                Rule::Between { wide, .. } => this.gather_ways(case, !*wide, ways)?,
                Rule::Listed => {}
                Rule::Kinds(kinds) if kinds.has(case.kinds) => {}
                Rule::ItemsFrom(first, items) => {
                    this.work.spend(32 * CONTAINED_WITHIN)?;
                    for index in *first..first + CONTAINED_WITHIN {
                        ways.push(!this.rules.add(Rule::Item(index, *items), way));
                    }
                }
                Rule::Members { keys, values } => {
                    for name in this.members(case)?.listed.into_keys() {
                        if this.holds(*keys, &Value::from(&*name))? {
                            this.work.spend(32)?;
                            ways.push(!this.rules.add(Rule::Property(name, *values), way));
                        }
                    }
                    if *values != Id::TRUE && this.may_have_unlisted_keys(case)? {
                        ways.push(way);
                    }
                }
                _ => ways.push(way),
            }
            Ok(())
        })
    }

    /// A way that the case takes anyhow, or else one that only forbids a key which it does not list.
    fn best_way(&mut self, case: &Case, ways: &[Id]) -> Result<Option<Id>, String> {
        if ways.len() < 2 {
            return Ok(None);
        }
        for &way in ways {
            if self.is_open_ended(way) {
                continue;
            }
            let other = self.with(case, &[!way])?;
            if self.possible_kinds(&other)? == Kinds::NONE {
                return Ok(Some(way));
            }
        }
        if case.kinds != Kinds::OBJECT {
            return Ok(None);
        }
        let listed = self.members(case)?.listed;
        let is_unlisted = |rule: &Rule| matches!(rule, Rule::Required(name) if !listed.contains_key(name));
        Ok(ways.iter().copied().find(|&way| !way.is_positive() && is_unlisted(&self.rules.get(way))))
    }
}
