//! The keys that an object may have beyond those that it lists.

use serde_json::{Map, Value};

use super::super::cases::Case;
use super::super::facts::Sizes;
use super::super::rule::{Goal, Id, Kinds, Rule, extend};
use super::super::strings::ANY_KEY;
use super::super::{Rewriter, Use};
use super::Members;

/// Keys that the same rules apply to.
#[derive(Clone)]
struct Region {
    keys: Goal,
    values: Goal,
    /// Some keyword allows these keys, rather than none forbidding them.
    is_invited: bool,
}

impl Rewriter<'_> {
    pub(in super::super) fn may_have_unlisted_keys(&mut self, case: &Case) -> Result<bool, String> {
        let members = self.members(case)?;
        for region in self.regions(&members)? {
            if !self.open_cases(&region.keys, &mut Vec::new())?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Keys that are named one by one, as in an `enum` under `propertyNames`, are added to the listed ones.
    pub(super) fn write_unlisted(&mut self, members: &mut Members, sizes: Sizes) -> Result<Map<String, Value>, String> {
        // A small model that may add keys often does so until it runs out of tokens. Empty `properties` mean no
        // arguments, but any answer.
        let lists_keys = members.listing.is_some() && (self.purpose == Use::Arguments || !members.listed.is_empty());
        let is_closed = lists_keys && sizes.least <= members.listed.len() as u64;
        let mut regions = Vec::new();
        let mut names = Vec::new();
        for region in self.regions(members)?.into_iter().filter(|region| region.is_invited || !is_closed) {
            if !self.open_cases(&region.keys, &mut names)?.is_empty() {
                regions.push(region);
            }
        }
        for name in names.iter().filter_map(Value::as_str) {
            members.listed.entry(name.into()).or_default();
        }

        let mut unlisted = Map::new();
        for region in regions {
            let Some(values) = self.write(&region.values)? else { continue };
            // llguidance holds a listed key to the patterns that it matches. Only a bare `true` does it no harm.
            let mut cases = self.open_cases(&region.keys, &mut Vec::new())?;
            let only_rules_out_listed = |id: &Id| match &*self.rules.get(*id) {
                Rule::Values(names, _) => {
                    names.iter().filter_map(Value::as_str).all(|name| members.listed.contains_key(name))
                }
                _ => false,
            };
            cases.iter_mut().for_each(|case| case.facts.retain(|id| !only_rules_out_listed(id)));
            let Some(mut pattern) = self.key_pattern(&cases)? else { continue };
            if pattern != ANY_KEY || values != true {
                let mut taken = Vec::new();
                for name in members.listed.keys().map(|name| Value::from(&**name)) {
                    if self.may_be_any(&cases, &name)? {
                        taken.push(name);
                    }
                }
                if !taken.is_empty() {
                    let listed = self.rules.add(Rule::values(taken), members.listing.unwrap_or(Id::TRUE));
                    cases.iter_mut().for_each(|case| case.facts.push(!listed));
                    let Some(narrower) = self.key_pattern(&cases)? else { continue };
                    pattern = narrower;
                }
            }
            unlisted.insert(pattern, values);
        }
        Ok(unlisted)
    }

    fn may_be_any(&mut self, cases: &[Case], key: &Value) -> Result<bool, String> {
        for case in cases {
            if case.facts.iter().try_fold(true, |all, &fact| self.holds(fact, key).map(|holds| all && holds))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The cases of `keys` that do not name their strings. The strings of the others go to `names`.
    fn open_cases(&mut self, keys: &[Id], names: &mut Vec<Value>) -> Result<Vec<Case>, String> {
        let mut open = Vec::new();
        for case in self.cases(keys)?.iter().filter(|case| case.kinds.has(Kinds::STRING) && case.unenforced.is_none()) {
            match self.constants(case, Kinds::STRING, usize::MAX)? {
                Some(constants) => names.extend(constants),
                None => open.push(self.with(case, &[])?),
            }
        }
        Ok(open)
    }

    /// Splits all keys by each family in turn, and drops those that can have no value.
    fn regions(&mut self, members: &Members) -> Result<Vec<Region>, String> {
        let mut regions = vec![Region { keys: Goal::new(), values: Goal::new(), is_invited: false }];
        for (index, &(keys, values)) in members.families.iter().enumerate() {
            let mut halves = Vec::new();
            for mut outside in regions {
                let mut inside = Region { is_invited: true, ..outside.clone() };
                extend(&mut inside.keys, keys);
                extend(&mut inside.values, values);
                extend(&mut outside.keys, !keys);
                for half in [inside, outside] {
                    let mut names = Vec::new();
                    let open = self.open_cases(&half.keys, &mut names)?;
                    // Most patterns share no key. Unless that is seen early, the regions double with each.
                    let has_keys =
                        !names.is_empty() || (!open.is_empty() && (index < 2 || self.key_pattern(&open)?.is_some()));
                    if has_keys && self.may_be_met(&half.values)? {
                        halves.push(half);
                    }
                }
            }
            regions = halves;
        }
        Ok(regions)
    }
}
